"""Which modules `accelerate` takes for an MLP, and when it lets go of one."""

# ruff: noqa: E402
import copy

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch import nn
from torch.nn import functional

from helpers.autograd import assert_near
from rocke.torch import accelerate

SEEN = []


def mlp_class(function):
    class Layer(nn.Module):
        forward = function

        def __init__(self):
            super().__init__()
            self.gate, self.up, self.both = nn.Linear(16, 8), nn.Linear(16, 8), nn.Linear(16, 16)
            self.down, self.act, self.drop = nn.Linear(8, 16), nn.SiLU(), nn.Dropout(0.0)
            self.limit = None

    return Layer


def gated(self, x):
    inner = self.up(x) * self.act(self.gate(x))
    if self.limit is not None:
        inner = inner.clamp(max=self.limit)
    return self.down(self.drop(inner))


def halves(self, x):
    gate, up = self.both(x).chunk(2, dim=-1)
    return self.down(functional.gelu(gate, approximate="tanh") * up)


def other_halves(self, x):
    up, gate = self.both(x).chunk(2, dim=-1)
    return self.down(self.act(gate) * up)


def keeping(self, x):
    self.inner = self.act(self.up(x))
    return self.down(self.inner)


def telling(self, x):
    SEEN.append(inner := self.act(self.up(x)))
    return self.down(inner)


TAKEN = {
    "gated": mlp_class(gated),
    "halves": mlp_class(halves),
    "sequence": lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 16), nn.Dropout()),
}
KEPT = {
    "other halves": mlp_class(other_halves),
    "keeping": mlp_class(keeping),
    "telling": mlp_class(telling),
    "scaled": mlp_class(lambda self, x: self.down(2 * self.act(self.up(x)))),
    "by shape": mlp_class(lambda self, x: self.down(self.act(self.up(x))) if x.ndim == 2 else x),
    "limited": lambda: nn.Sequential(nn.Linear(16, 8), nn.Hardtanh(0, 1e4), nn.Linear(8, 16)),
    "dropout": lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 16)),
}


def assert_as_before(layer, plain, place):
    x, results = torch.randn(5, 16, device=place, requires_grad=True), []
    for each in (layer, plain):
        torch.manual_seed(1)
        out = each(x)
        wanted = [x, *each.parameters()]
        results.append([out, *torch.autograd.grad(out.square().sum(), wanted, allow_unused=True)])
    for given, wanted in zip(*results):
        if given is not None or wanted is not None:
            assert_near(given, wanted, roundings=64)


@pytest.mark.parametrize("name", TAKEN | KEPT)
def test_only_what_is_proved_to_be_an_mlp_is_taken(place, ran, name):
    layer = (TAKEN | KEPT)[name]().to(place)
    plain = copy.deepcopy(layer)
    assert ("" in accelerate(layer, only="mlp").swapped) == (name in TAKEN)
    assert_as_before(layer, plain, place)
    assert ran["gemm_activation_backward"] == (name in TAKEN)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return self.base(x) + x[:, :8]


CHANGES = {
    "hook": lambda m: m.act.register_forward_hook(lambda _, __, out: -out),
    "hook before": lambda m: m.down.register_forward_pre_hook(lambda _, args: -args[0]),
    "backward hook": lambda m: m.up.register_full_backward_hook(lambda _, dx, __: (-dx[0],)),
    "adapter": lambda m: setattr(m, "up", Adapter(m.up)),
    "activation": lambda m: setattr(m, "act", nn.Tanh()),
    "parametrization": lambda m: nn.utils.parametrize.register_parametrization(
        m.up, "weight", nn.Tanh()
    ),
    "forward": lambda m: setattr(m.act, "forward", torch.tanh),
    "dropout": lambda m: setattr(m.drop, "p", 0.5),
    "setting": lambda m: setattr(m, "limit", 0.01),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_or_after_keeps_its_effect(place, ran, name):
    plain = TAKEN["gated"]().to(place)
    early, late = copy.deepcopy(plain), copy.deepcopy(plain)
    accelerate(late, only="mlp")
    for each in (plain, early, late):
        CHANGES[name](each)
    assert not accelerate(early, only="mlp").swapped
    assert_as_before(late, plain, place)
    assert not ran
