"""A gradient penalty differentiates a backward pass."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

import rocke.torch  # noqa: E402
from helpers.fusion import learned  # noqa: E402


def ours(x, w, up, gain, bias):
    y = rocke.torch.layer_norm(rocke.torch.linear(x, w, activation="gelu"), gain, bias)
    return rocke.torch.linear(rocke.torch.rms_norm(y, gain), up, activation="swiglu")


def theirs(x, w, up, gain, bias):
    y = F.layer_norm(F.gelu(F.linear(x, w)), (12,), gain, bias)
    gate, value = F.linear(F.rms_norm(y, (12,), gain, 1e-6), up).chunk(2, -1)
    return F.silu(gate) * value


def penalty_gradients(function, args):
    first = torch.autograd.grad(function(*args).sum(), args, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), args)


def test_products_norms_and_activations_have_them(place):
    args = learned(place, (5, 8), (12, 8), (6, 12), (12,), (12,), dtype=torch.float32)
    exact = penalty_gradients(theirs, [t.detach().double().requires_grad_() for t in args])
    for given, wanted in zip(penalty_gradients(ours, args), exact):
        bound = 1e-4 * wanted.abs().max().item()
        torch.testing.assert_close(given.double(), wanted, rtol=0, atol=bound)
