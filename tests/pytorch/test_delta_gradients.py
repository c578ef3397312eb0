"""Autograd through the gated delta rule."""

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from helpers.autograd import assert_near, assert_same_gradients, randn  # noqa: E402
from rocke import reference  # noqa: E402
from rocke.torch import gated_delta_rule  # noqa: E402


def plain(q, k, v, g, beta, state=None):
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    decays = (g if g.ndim == 4 else g[..., None]).exp()[..., None]
    state, outs = 0 if state is None else state, []
    for t in range(v.shape[1]):
        state = state * decays[:, t]
        change = beta[:, t, :, None] * (v[:, t] - (k[:, t] * state).sum(2))
        state = state + k[:, t] * change[:, :, None]
        outs.append((q[:, t] * state).sum(2) / q.shape[3] ** 0.5)
    return torch.stack(outs, 1), state


def ours(q, k, v, g, beta, state=None, **keywords):
    keywords |= {"normalize": True, "initial_state": state, "return_state": True}
    return gated_delta_rule(q, k, v, g, beta, **keywords)


def joined(rule):
    """With both results as one, in the type of v."""
    return lambda *x: torch.cat([each.flatten().to(x[2].dtype) for each in rule(*x)])


def inputs(place, length, dtype=torch.float16, by_channel=False):
    sizes = ((1, 16), (1, 16), (2, 8))
    tokens = [randn(place, 1, length, *size, dtype=dtype) for size in sizes]
    gates = -0.1 * torch.rand(1, length, 2, *[16] * by_channel), torch.rand(1, length, 2)
    gates = [each.to(place, dtype).requires_grad_() for each in gates]
    return [*tokens, *gates, randn(place, 1, 2, 16, 8, dtype=dtype)]


def test_gradients_match_float64(place):
    assert_same_gradients(joined(ours), joined(plain), *inputs(place, 70))
    by_channel = inputs(place, 9, torch.float32, by_channel=True)
    assert_same_gradients(joined(ours), joined(plain), *by_channel, roundings=8)


@pytest.mark.parametrize("by_channel", [False, True])
def test_the_reference_matches_autograd(by_channel):
    given = inputs("cpu", 9, torch.float64, by_channel)
    results = plain(*given)
    dout, dlast = map(torch.randn_like, results)
    *tokens, first = (each.detach().numpy() for each in given)
    found = reference.gated_delta_rule_backward(
        dout.numpy(), *tokens, normalize=True, initial_state=first, dfinal_state=dlast.numpy()
    )
    for ours, exact in zip(found, torch.autograd.grad(results, given, (dout, dlast)), strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), exact)


@pytest.mark.parametrize("result", [0, 1])
def test_one_result_alone_and_a_gradient_with_no_strides(place, result):
    given = inputs(place, 9)
    wide = [each.detach().double().requires_grad_() for each in given]
    found = torch.autograd.grad(ours(*given)[result].sum(), given)
    exact = torch.autograd.grad(plain(*wide)[result].sum(), wide, materialize_grads=True)
    for each, wanted in zip(found, exact):
        assert_near(each, wanted)


def test_a_scaled_loss_does_not_overflow(place):
    given = inputs(place, 9)
    given[2] = (given[2].detach() / 64).requires_grad_()
    given[5] = (given[5].detach() / 64).requires_grad_()
    wide = [each.detach().double().requires_grad_() for each in given]
    grad = (65504 * torch.randn(1, 9, 2, 8).sign()).to(given[2])
    exact = torch.autograd.grad(plain(*wide)[0], wide, grad.double())
    for each, wanted in zip(torch.autograd.grad(ours(*given)[0], given, grad), exact):
        assert_near(each, wanted)


def test_opcheck_and_a_graph_of_any_length(place, compiled):
    given = inputs(place, 9)
    keywords = {"normalize": True, "return_state": True}
    torch.library.opcheck(torch.ops.rocke.gated_delta_rule.default, given, keywords)
    starts = torch.tensor([0, 2, 9], device=place)
    packed = partial(gated_delta_rule, normalize=True, cu_seqlens=starts)
    tokens = [each[0].detach().requires_grad_() for each in given[:5]]
    found, exact = (
        torch.autograd.grad(rule(*tokens).sum(), tokens)
        for rule in (compiled(packed, dynamic=True), packed)
    )
    assert all(map(torch.equal, found, exact))


def test_a_second_derivative_is_refused(place):
    given = inputs(place, 9)
    (dq,) = torch.autograd.grad(ours(*given)[0].sum(), given[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="gated_delta_rule_backward has no gradient"):
        dq.sum().backward()
