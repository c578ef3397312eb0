"""Code that a probe of results would mistake, or that changes after the probe."""

# ruff: noqa: E402
import copy
import sys
from functools import wraps

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
pytest.importorskip("transformers", exc_type=ImportError)

from torch import nn
from torch.nn import functional

import rocke.torch
from helpers.training import assert_gradients_match, labelled, step, trainee
from rocke.torch._accelerate.probes import undecorated


class Surrogate(nn.Module):
    def forward(self, x):
        return functional.gelu(x).detach() + x - x.detach()


class StoppedRMSNorm(nn.Module):
    eps = 1e-6

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt().detach()


class StoppedLayerNorm(StoppedRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


def assert_trains_as(model, plain, inputs):
    assert step(model, inputs) == pytest.approx(step(plain, inputs), rel=1e-4)
    assert_gradients_match(model, plain)


def test_a_gradient_that_is_not_the_derivative_is_kept(place, monkeypatch):
    model = trainee("llama", place)
    layer, size = model.model.layers[0], model.config.hidden_size
    layer.mlp.act_fn = Surrogate()
    layer.input_layernorm = StoppedLayerNorm(size).to(place)
    model.model.norm = StoppedRMSNorm(size).to(place)
    file = sys.modules[type(model).__module__]
    rotate = file.apply_rotary_pos_emb
    monkeypatch.setattr(
        file, "apply_rotary_pos_emb", lambda q, k, cos, sin: rotate(q, k.detach(), cos, sin)
    )
    plain = copy.deepcopy(model)
    rocke.torch.accelerate(model)
    assert_trains_as(model, plain, labelled("llama", place))


@pytest.mark.parametrize(
    ("name", "function"),
    [("llama", "apply_rotary_pos_emb"), ("qwen3_next", "torch_chunk_gated_delta_rule")],
)
def test_a_later_patch_is_followed(place, monkeypatch, name, function):
    model = trainee(name, place)
    plain, later = copy.deepcopy(model), copy.deepcopy(model)
    rocke.torch.accelerate(model, only=["rotary", "linear_attention"])
    file = sys.modules[type(model).__module__]
    before = undecorated(getattr(file, function))

    @wraps(before)
    def patched(*args, **keywords):
        first, second = before(*args, **keywords)
        return -first, second

    monkeypatch.setattr(file, function, patched)
    assert_trains_as(model, plain, labelled(name, place))
    rocke.torch.accelerate(later, only=["rotary", "linear_attention"])
    plain.zero_grad()
    assert_trains_as(later, plain, labelled(name, place))


@pytest.mark.parametrize(
    ("name", "function", "op"),
    [
        ("llama", "apply_rotary_pos_emb", "rotary"),
        ("qwen3_next", "torch_chunk_gated_delta_rule", "gated_delta_rule"),
    ],
)
def test_a_model_is_taken_as_its_code_is_now(place, ran, monkeypatch, name, function, op):
    """Whatever that code was when an earlier model was taken."""
    earlier, model = trainee(name, place), trainee(name, place)
    rocke.torch.accelerate(earlier, only=["rotary", "linear_attention"])
    file = sys.modules[type(model).__module__]
    before = undecorated(getattr(file, function))
    monkeypatch.setattr(file, function, wraps(before)(lambda *a, **k: before(*a, **k)))
    with rocke.torch.accelerate(model, only=["rotary", "linear_attention"]):
        model(**labelled(name, place))
    assert ran[op]
