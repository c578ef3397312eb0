"""Autograd through the causal convolution."""

# ruff: noqa: E402
from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.nn import functional

from helpers.autograd import assert_near, assert_same_gradients, randn
from rocke.torch import causal_conv1d


def plain(x, w, bias=None):
    padded = functional.pad(x.mT, (w.shape[1] - 1, 0))
    return functional.silu(functional.conv1d(padded, w[:, None], bias, groups=len(w))).mT


ours = partial(causal_conv1d, activation="silu")


def test_gradients_match_float64(place):
    inputs = randn(place, 2, 19, 12), randn(place, 12, 4), randn(place, 12)
    assert_same_gradients(ours, plain, *inputs)
    assert_same_gradients(partial(torch.ops.rocke.causal_conv1d, activation="silu"), plain, *inputs)
    starts = torch.tensor([0, 2, 2, 19], device=place)
    assert_same_gradients(
        lambda x, w: ours(x[0], w, cu_seqlens=starts),
        lambda x, w: torch.cat([plain(part, w) for part in x[0].split([2, 17])]),
        *inputs[:2],
    )


def test_a_frozen_filter_and_a_gradient_with_no_strides(place):
    x, w = randn(place, 2, 19, 12), randn(place, 12, 4).detach()
    ours(x, w).sum().backward()
    wide = x.detach().double().requires_grad_()
    plain(wide, w.double()).sum().backward()
    assert_near(x.grad, wide.grad)


def test_sums_near_the_end_of_float16_do_not_overflow(place):
    x = torch.ones(1, 4, 4, dtype=torch.float16, device=place, requires_grad=True)
    w = x.new_full((4, 2), 0.5).requires_grad_()
    grad = x.new_tensor([60000, 60000, -60000, -30000])[None, :, None].expand_as(x)
    causal_conv1d(x, w).backward(grad)
    assert x.grad[0, :, 0].tolist() == [60000, 0, -44992, -15000]
    assert w.grad[0].tolist() == [-30000, 30000]


def test_it_follows_autocast(place):
    x, w = randn(place, 2, 19, 12, dtype=torch.float32), randn(place, 12, 4, dtype=torch.float32)
    with torch.autocast(place.type, torch.float16):
        out = ours(x, w)
    assert out.dtype == torch.float16
    assert torch.autograd.grad(out.sum(), w)[0].dtype == torch.float32


def test_a_state_and_second_derivatives_are_refused(place):
    x, w = randn(place, 2, 19, 12), randn(place, 12, 4)
    with pytest.raises(NotImplementedError, match="no gradient with state"):
        ours(x, w, state=x.new_zeros(2, 12, 3))
    (dx,) = torch.autograd.grad(ours(x, w).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="causal_conv1d_backward has no gradient"):
        dx.sum().backward()


def test_opcheck(place):
    inputs = randn(place, 2, 19, 12), randn(place, 12, 4), randn(place, 12)
    op = torch.ops.rocke.causal_conv1d
    for overload in (op.stateless, op.default):
        torch.library.opcheck(overload, inputs, {"activation": "silu"})
