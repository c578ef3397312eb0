"""`fused_moe` against the experts of Transformers' models."""

import numpy as np
import pytest

from rocke import ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Few tokens have kernels of their own, unless a configuration asks for the grouped products.
pytestmark = pytest.mark.parametrize("config", [None, ";"])


def prepared(module, std):
    """The module in float64, with random weights that float16 holds, and some tokens."""
    torch.manual_seed(0)
    module.requires_grad_(False)
    for tensor in module.state_dict().values():
        tensor.normal_(std=std)
    return module.half().double(), torch.randn(11, 64).half().double()


def half(tensor):
    return tensor.numpy().astype(np.float16)


def assert_close(result, expected):
    assert np.linalg.norm(result - expected.numpy()) < 2e-3 * expected.norm()


def test_it_matches_gpt_oss(device, config):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 4}
    experts, x = prepared(GptOssExperts(transformers.GptOssConfig(**sizes)), 0.7)
    assert (x @ experts.gate_up_proj[0]).abs().gt(experts.limit).double().mean() > 0.1
    weights, ids = torch.rand(11, 4).topk(2)
    result = ops.fused_moe(
        *(
            half(x),
            half(experts.gate_up_proj).swapaxes(1, 2),
            half(experts.down_proj).swapaxes(1, 2),
        ),
        *(weights.numpy(), ids.numpy()),
        activation="swiglu_clamped",
        interleaved=True,
        bias_gate_up=half(experts.gate_up_proj_bias),
        bias_down=half(experts.down_proj_bias),
        device=device,
        config=config,
    )
    assert_close(result, experts(x, ids, weights.double()))


def test_it_matches_deepseek_v3_with_its_shared_experts(device, config):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 32}
    layer, x = prepared(
        DeepseekV3MoE(transformers.DeepseekV3Config(n_shared_experts=2, **sizes)), 0.2
    )
    _, weights, ids = layer.gate(x)
    shared = layer.shared_experts
    result = ops.fused_moe(
        *map(half, (x, layer.experts.gate_up_proj, layer.experts.down_proj)),
        *(weights.float().numpy(), ids.numpy()),
        shared_gate_up=half(torch.cat([shared.gate_proj.weight, shared.up_proj.weight])),
        shared_down=half(shared.down_proj.weight),
        device=device,
        config=config,
    )
    assert_close(result, layer(x))
