"""rocke.torch.generate follows a user's own code in a model from call to call, or refuses it."""

# ruff: noqa: E402
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers", exc_type=ImportError)

from helpers.own_code import doubling, register_own_attention
from helpers.tiny_models import build
from rocke.torch import generate
from rocke.torch._generate import session

STRENGTH = 1.0


@pytest.fixture
def model(place):
    return build("llama", torch.float32, place, num_hidden_layers=1, tie_word_embeddings=False)


def checked(model):
    ids = torch.tensor([[5, 9, 17, 33, 70]], device=model.device)
    given = generate(model, ids, max_new_tokens=2, eos_token_id=None).tolist()
    assert given == model.generate(ids, max_new_tokens=2, eos_token_id=None).tolist()
    return given


class Adapted(torch.nn.Module):
    """It keeps its settings as PEFT's layers do."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.scaling, self.active = layer, {"a": 1.0, "b": -9.0}, ["a"]

    def forward(self, x):
        return self.layer(x) * self.scaling[self.active[0]]


def test_settings_in_lists_and_dictionaries_are_followed(model):
    mlp = model.model.layers[0].mlp = Adapted(model.model.layers[0].mlp)
    first = checked(model)
    mlp.active[0] = "b"
    assert checked(model) != first
    mlp.scaling["b"] = 1.0
    assert checked(model) == first


def test_the_variables_of_hooks_are_followed(model, monkeypatch):
    mlp, own = model.model.layers[0].mlp, SimpleNamespace(sign=1)
    mlp.register_forward_hook(lambda module, inputs, out: out * STRENGTH * own.sign)
    first, engine = checked(model), session._sessions[model].engine
    assert checked(model) == first and session._sessions[model].engine is engine
    own.sign = -9
    assert checked(model) != first
    monkeypatch.setitem(globals(), "STRENGTH", -1 / 9)
    assert checked(model) == first
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, out: -out if type(module) is type(model.model.norm) else out
    ):
        assert checked(model) != first


def test_a_wrapped_forward_reads_the_weights_that_the_model_has_now(model):
    mlp = model.model.layers[0].mlp
    forward = mlp.forward
    mlp.forward = lambda x: 5 * forward(x)
    first = checked(model)
    mlp.down_proj.weight = torch.nn.Parameter(-mlp.down_proj.weight.detach())
    assert checked(model) != first


def test_a_users_own_attention_and_class_of_weights_are_refused(model):
    model.set_attn_implementation(register_own_attention())
    with pytest.raises(NotImplementedError, match="attn_implementation, 'negated'"):
        generate(model, [[5]])
    model.set_attn_implementation("sdpa")
    model.lm_head.weight = doubling(model.lm_head.weight)
    with pytest.raises(NotImplementedError, match="subclass Doubling"):
        generate(model, [[5]])
