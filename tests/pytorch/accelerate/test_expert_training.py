"""Transformers' experts in training mode."""

import copy

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
pytest.importorskip("transformers")

from helpers.autograd import assert_near  # noqa: E402
from helpers.tiny_models import tiny_model  # noqa: E402
from rocke.torch import accelerate  # noqa: E402


@pytest.mark.parametrize(
    ("kind", "dtype", "autocast", "op"),
    [
        ("mixtral", torch.float32, True, "fused_moe_backward"),
        ("gpt_oss", torch.float16, False, "fused_moe_backward"),
        ("deepseek_v3", torch.bfloat16, False, "fused_moe_backward"),
        ("qwen3_moe", torch.float32, False, "grouped_gemm_backward"),
    ],
    ids=str,
)
def test_the_gradients_are_those_of_the_models_own_code(place, ran, kind, dtype, autocast, op):
    model = tiny_model(kind, "eager").to(place, dtype).train()
    experts = model.model.layers[-1].mlp.experts
    plain = copy.deepcopy(experts).double()
    plain.config._experts_implementation = "eager"
    accelerate(model, only="experts")
    x, (weights, ids) = torch.randn(13, 64).to(place, dtype), torch.rand(13, 4).to(place).topk(2)
    results = []
    for module, held in ((experts, dtype), (plain, torch.float64)):
        leaves = [each.to(dtype).to(held, copy=True).requires_grad_() for each in (x, weights)]
        with torch.autocast(place.type, torch.bfloat16, autocast and module is experts):
            out = module(leaves[0], ids, leaves[1])
        results.append(
            [out, *torch.autograd.grad(out, [*leaves, *module.parameters()], x.to(held))]
        )
    assert ran[op] and results[0][0].dtype == dtype
    for ours, exact in zip(*results):
        assert_near(
            ours.bfloat16() if autocast else ours, exact, 8 if op.startswith("grouped") else 3
        )
