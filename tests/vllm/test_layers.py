"""Single layers that no tiny model has, against vLLM's own definitions."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)


@pytest.fixture
def layers():
    """vLLM's modules of norms and activations, with the plug-in on."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation, layernorm
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    torch.manual_seed(0)
    config = VllmConfig()
    with set_current_vllm_config(config), config.kernel_config.ir_op_priority.set_priority():
        yield SimpleNamespace(**vars(layernorm) | vars(activation))


def with_random_weights(layer):
    for parameter in layer.parameters():
        parameter.data.normal_()
    return layer


def test_norms_and_gates_match(layers, calls):
    from vllm import ir

    x, residual = torch.randn(2, 3, 2, 64)
    norm = with_random_weights(layers.LayerNorm(64, eps=0.1))
    torch.testing.assert_close(norm(x), norm.forward_native(x))
    gemma = with_random_weights(layers.GemmaRMSNorm(64, eps=0.1))
    native = ir.ops.fused_add_rms_norm.impls["native"].impl_fn
    torch.testing.assert_close(gemma(x, residual), native(x, residual, gemma.weight + 1, 0.1))
    for approximate in ("none", "tanh"):
        gate = layers.GeluAndMul(approximate)
        torch.testing.assert_close(gate(x), gate.forward_native(x))
    counts = {op: len(each) for op, each in calls.items()}
    assert counts == {"layer_norm": 1, "rms_norm": 1, "elementwise": 2}


def test_a_norm_of_part_of_a_row_is_left(layers, calls):
    x = torch.randn(3, 64)
    given = layers.RMSNorm(64, eps=0.0, var_hidden_size=16)(x)
    torch.testing.assert_close(given, x * x[:, :16].square().mean(-1, True).rsqrt())
    assert not calls


@pytest.mark.parametrize(
    ("name", "limit", "alpha", "beta", "on_input"),
    [
        ("silu", 0.5, 1.0, 0.0, False),
        ("swigluoai_uninterleave", 0.5, 1.3, 1.0, False),
        ("gelu_tanh", None, 1.0, 0.0, True),
        ("relu2_no_mul", None, 1.0, 0.0, False),
    ],
)
def test_experts_have_vllms_activations(layers, name, limit, alpha, beta, on_input):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

    from rocke.vllm._experts import RockeExperts

    kind = MoEActivation(name)
    moe = SimpleNamespace(
        swiglu_limit=limit, swiglu_alpha=alpha, swiglu_beta=beta,
        activation_situ_beta=None, activation_situ_linear_beta=None,
    )  # fmt: skip
    x, weights = torch.randn(4, 64).half(), torch.rand(4, 1)
    first, down = (torch.randn(1, rows, 64).half() / 8 for rows in (64 << kind.is_gated, 64))
    out, ids = torch.empty_like(x), torch.ones(4, 1, dtype=torch.int32)
    expert_map = torch.tensor([-1, 0], dtype=torch.int32)
    experts = RockeExperts(moe, FusedMoEQuantConfig.make())
    experts.apply(out, x, first, down, weights, ids, kind, expert_map, on_input)

    if limit is not None:
        activation = layers.SiluAndMulWithClamp(limit, alpha, beta)
    else:
        activation = layers.GeluAndMul("tanh") if kind.is_gated else layers.ReLUSquaredActivation()
    wanted = activation.forward_native(x.float() @ first[0].float().T) @ down[0].float().T
    wanted = wanted if on_input else wanted * weights
    torch.testing.assert_close(out.float(), wanted, rtol=0, atol=2**-9 * wanted.abs().max().item())
