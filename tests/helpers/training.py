"""Comparing a Transformers model's gradients with those of its float64 copy."""

import copy

import torch

from helpers.tiny_models import ROUTED, build, sample_inputs

NO_DROPOUT = {"bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}}
# Of a gradient's norm, by the narrowest type of the run.
BOUNDS = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def trainee(name, place, dtype=torch.float32, **changes):
    """In training mode. Every token takes all experts, so that no rounding changes its route."""
    more = {"num_experts_per_tok": 4} if name in ROUTED else NO_DROPOUT.get(name, {})
    more = more | ({"n_routed_experts": 4, "n_group": 1} if name == "deepseek_v3" else {})
    return build(name, dtype, place, **more | changes).train()


def labelled(name, place, dtype=torch.float32, padding="right", **sizes):
    inputs = sample_inputs(name, dtype, place, padding=padding, **sizes)
    if "pixel_values" in inputs:
        return inputs | {"labels": torch.arange(len(inputs["pixel_values"]), device=place)}
    return inputs | {"labels": inputs["input_ids"].where(inputs["input_ids"] > 0, -100)}


def exact_copy(model):
    """Of a model that is not accelerated yet."""
    exact = copy.deepcopy(model).double()
    if hasattr(exact, "set_experts_implementation"):
        exact.set_experts_implementation("eager")
    return exact


def step(model, inputs):
    """The loss. The inputs take the model's type."""
    dtype = next(model.parameters()).dtype
    is_real = {key: torch.is_tensor(x) and x.is_floating_point() for key, x in inputs.items()}
    loss = model(**{key: x.to(dtype) if is_real[key] else x for key, x in inputs.items()}).loss
    loss.backward()
    return loss.item()


def assert_gradients_match(model, exact, dtype=torch.float32):
    """A gradient that cancels to almost nothing is measured against a hundredth of the largest."""
    largest = max(each.grad.norm() for each in exact.parameters() if each.grad is not None)
    for (key, ours), theirs in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), key
        if ours.grad is not None:
            allowed = BOUNDS[dtype] * (theirs.grad.norm() + largest / 100)
            assert (ours.grad - theirs.grad).norm() <= allowed, key
