"""Tiny models of Transformers through the back end."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from helpers import tiny_models  # noqa: E402
from helpers.fusion import Compiled  # noqa: E402
from rocke.torch import accelerate  # noqa: E402

# How many of each op a model of two layers must have.
WANTED = {
    "llama": {"attention": 2, "rotary": 4, "gemm": 9},
    "qwen3": {"attention": 2, "rotary": 4, "gemm": 9},
    "qwen3_moe": {"attention": 2, "route": 2, "fused_moe": 2},
    "gemma3": {"attention": 2, "rotary": 4, "gemm": 9},
    "deepseek_v3": {"attention": 2, "rotary": 4, "route": 1, "fused_moe": 1},
    "gpt_oss": {"attention": 2, "rotary": 4, "route": 2, "fused_moe": 2},
    "qwen3_next": {"attention": 1, "rotary": 2, "fused_moe": 2},
    "bert": {"attention": 2, "gemm": 10},
    "vit": {"attention": 2, "gemm": 9, "conv2d": 1},
    "resnet": {"conv2d": 12},
}


def logits(model, inputs):
    """Those of the tokens that are no padding."""
    with torch.no_grad():
        found = model(**inputs).logits
    return found[inputs["attention_mask"].bool()] if "attention_mask" in inputs else found


def without_near_ties(model):
    """A rounding must not change the choice of experts, so two of them lead by far."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "router.bias")):
            tensor[:2] += 3
    return model


@pytest.mark.parametrize("name", WANTED)
def test_a_model_matches_pytorch(name, place):
    changes = {"num_experts_per_tok": 4} if name in ("qwen3_moe", "qwen3_next") else {}
    model = without_near_ties(tiny_models.build(name, torch.bfloat16, place, **changes))
    inputs = tiny_models.sample_inputs(name, torch.bfloat16, place, padding="left")
    # Inductor takes up to a minute to build a model's rest for the host.
    compiled = Compiled(model, "inductor" if place.type == "cuda" or name == "llama" else "eager")
    given, usual = logits(compiled, inputs), logits(model, inputs)
    wide = {key: t.float() if t.is_floating_point() else t for key, t in inputs.items()}
    exact = logits(model.float(), wide)
    assert tiny_models.error(given, exact) <= max(2 * tiny_models.error(usual, exact), 2**-7)
    ops = [each.split(":")[0] for each in compiled.fused]
    assert {op: ops.count(op) for op in WANTED[name]} == WANTED[name]
    assert not {"mm", "addmm", "bmm", "_grouped_mm", "native_layer_norm"} & compiled.left.keys()


def test_convolutions_are_fused_as_much_after_accelerate(place):
    model = tiny_models.build("resnet", torch.float16, place)
    inputs = tiny_models.sample_inputs("resnet", torch.float16, place)
    alone, both = Compiled(model), Compiled(model)
    wanted = logits(alone, inputs)
    with accelerate(model):
        assert tiny_models.error(logits(both, inputs), wanted) < 2e-3
    assert both.fused == alone.fused


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_float32_model_is_not_narrowed(name, place):
    model, inputs = (
        tiny_models.build(name, device=place),
        tiny_models.sample_inputs(name, device=place),
    )
    compiled = Compiled(model)
    assert tiny_models.error(logits(compiled, inputs), logits(model, inputs)) < 2e-5
    assert sum(each.startswith("attention") for each in compiled.fused) == 2


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_experts_as_batched_products_are_found(name, place):
    changes = {"num_experts_per_tok": 4, "experts_implementation": "batched_mm"}
    model = tiny_models.build(name, torch.float16, place, **changes)
    inputs, compiled = tiny_models.sample_inputs(name, device=place, length=3), Compiled(model)
    assert tiny_models.error(logits(compiled, inputs), logits(model, inputs)) < 6e-3
    assert sum(each.startswith("fused_moe") for each in compiled.fused) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_transformers_generates_through_it(cache, place):
    model = tiny_models.build("qwen3", device=place, num_hidden_layers=1)
    inputs = tiny_models.sample_inputs("qwen3", device=place, length=5, padding="left")
    how = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache}
    wanted = model.generate(**inputs, **how, disable_compile=True)
    compiled = Compiled(model.forward)
    model.forward = compiled.compiled
    assert model.generate(**inputs, **how, disable_compile=True).equal(wanted)
    assert len(compiled.reports) <= 3
    assert any(each.startswith("write_kv") for each in compiled.fused) == (cache == "static")
