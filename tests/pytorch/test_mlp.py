"""rocke.torch.mlp, and the gradients of a product with several matrices."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

import rocke.torch  # noqa: E402
from helpers.fusion import Compiled, learned  # noqa: E402


def check(ours, theirs, *args):
    """Both functions have the same results and gradients, theirs in float64."""
    pair = Compiled(theirs)
    pair.compiled = ours
    pair.check_gradients(*args)


def our_gated(x, gate, up, down, gate_bias, up_bias, down_bias):
    biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    return rocke.torch.mlp(x, up, down, gate=gate, residual=x, **biases)


def their_gated(x, gate, up, down, gate_bias, up_bias, down_bias):
    inner = F.silu(F.linear(x, gate, gate_bias)) * F.linear(x, up, up_bias)
    return x + F.linear(inner, down, down_bias)


GATED = (3, 7, 19), (37, 19), (37, 19), (19, 37), (37,), (37,), (19,)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_gated_mlp_has_every_gradient(place, dtype):
    check(our_gated, their_gated, *learned(place, *GATED, dtype=dtype))


@pytest.mark.parametrize("trained", [{0}, {1}, {3}, {2, 5}], ids=str)
def test_any_part_may_be_frozen(place, trained):
    args = [t.requires_grad_(i in trained) for i, t in enumerate(learned(place, *GATED))]
    check(our_gated, their_gated, *args)


@pytest.mark.parametrize("shape", [(24,), (0, 24), (5, 24)], ids=str)
def test_a_plain_mlp_takes_any_rows(place, shape):
    x, up, down = learned(place, shape, (40, 24), (16, 40), dtype=torch.float32)
    ours = rocke.torch.mlp(x, up, down, activation="gelu")
    theirs = F.linear(F.gelu(F.linear(x, up)), down)
    found = [(out, *torch.autograd.grad(out.sum(), (x, up, down))) for out in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_it_follows_autocast_and_keeps_a_wide_residual_wide(place):
    args = learned(place, *GATED, dtype=torch.float32)
    with torch.autocast(place.type, torch.bfloat16):
        ours, theirs = our_gated(*args), their_gated(*args)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.1)


def test_a_second_derivative_is_refused(place):
    args = learned(place, *GATED)
    (grad,) = torch.autograd.grad(our_gated(*args).sum(), args[3], create_graph=True)
    with pytest.raises(NotImplementedError, match="no gradient"):
        grad.sum().backward()


def test_wrong_arguments_are_named(place):
    x, up, down, bias = learned(place, (2, 8), (16, 8), (8, 16), (16,))
    with pytest.raises(ValueError, match="gate_bias needs a gate"):
        rocke.torch.mlp(x, up, down, gate_bias=bias)
    with pytest.raises(ValueError, match="not 'relu'"):
        rocke.torch.mlp(x, up, down, gate=up, activation="relu")
    with pytest.raises(ValueError, match=r"gate has shape \(8, 16\)"):
        rocke.torch.mlp(x, up, down, gate=down)


def test_its_second_product_passes_pytorchs_own_checks(place):
    a, kept, b, bias = learned(place, (5, 16), (5, 32), (16, 8), (8,))
    args = a.detach(), kept, b, bias
    torch.library.opcheck(torch.ops.rocke.mlp_down.default, args, {"activation": "swiglu"})


@pytest.mark.parametrize("rows", [5, 70])
@pytest.mark.parametrize("transposed", [False, True])
def test_each_of_several_matrices_gets_its_gradient(place, rows, transposed):
    def ours(a, b, b1, b2, bias1):
        return torch.ops.rocke.gemm(a, b, b1=b1, b2=b2, bias1=bias1, alpha=0.5)

    def theirs(a, b, b1, b2, bias1):
        return torch.cat([a @ b * 0.5, a @ b1 * 0.5 + bias1, a @ b2 * 0.5], -1)

    a, *matrices, bias = learned(place, (rows, 24), (24, 16), (24, 9), (24, 8), (9,))
    if transposed:
        matrices = [each.detach().t().contiguous().t().requires_grad_() for each in matrices]
    check(ours, theirs, a, *matrices, bias)


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_a_frozen_layer_does_not_keep_its_input(place, activation):
    (x, w), kept = learned(place, (5, 24), (16, 24), dtype=torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape), lambda t: t):
        rocke.torch.linear(x, w.detach(), activation=activation)
    assert kept and x.shape not in kept
