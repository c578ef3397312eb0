"""accelerate leaves a user's own code alone, and its result stands for the model."""

# ruff: noqa: E402
import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers", exc_type=ImportError)

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from helpers.own_code import doubling, register_own_attention
from helpers.tiny_models import build, sample_inputs
from rocke.torch import accelerate


@torch.no_grad()
def test_attention_and_experts_that_the_user_registered_stay(place):
    model = build("qwen3_moe", device=place, num_hidden_layers=1)
    inputs, experts = sample_inputs("qwen3_moe", device=place), ALL_EXPERTS_FUNCTIONS["batched_mm"]
    ALL_EXPERTS_FUNCTIONS.register("negated", lambda *args: -experts(*args))
    model.config._experts_implementation_internal = "negated"
    model.set_attn_implementation(register_own_attention())
    wanted = model(**inputs).logits
    kept = accelerate(model, only=["attention", "experts"]).kept
    assert "attn_implementation, 'negated'" in kept["model.layers.0.self_attn"]
    assert "experts_implementation, 'negated'" in kept["model.layers.0.mlp.experts"]
    torch.testing.assert_close(model(**inputs).logits, wanted)


@torch.no_grad()
def test_a_weight_that_becomes_a_subclass_later_keeps_its_own_ops(place):
    layer, x = torch.nn.Linear(16, 16, device=place), torch.randn(2, 16, device=place)
    wanted = 2 * layer(x)
    accelerate(layer)
    layer.weight = doubling(layer.weight)
    torch.testing.assert_close(layer(x), wanted)


@torch.no_grad()
def test_the_result_for_a_container_can_be_indexed_and_compiled(place):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16, device=place))
    result, x = accelerate(model), torch.randn(2, 16, device=place)
    assert len(result) == 1 and list(result) == [result[0]] == [model[0]]
    assert accelerate(model[0])
    torch.testing.assert_close(torch.compile(result, backend="eager", fullgraph=True)(x), model(x))
