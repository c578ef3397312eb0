"""No gradient is cut to 16 bits on its way to a result that can hold it."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.nn import functional  # noqa: E402

import rocke.torch as rt  # noqa: E402
from helpers.autograd import assert_near  # noqa: E402


@pytest.fixture
def full(place):
    def make(value, *shape, dtype=torch.float16):
        return torch.full(shape, value, dtype=dtype, device=place, requires_grad=True)

    return make


def assert_gradients(function, reference, inputs, grad, roundings=2):
    result = function(*inputs)
    grad = torch.as_tensor(grad).to(result).expand(result.shape)
    wide = [each.detach().double().requires_grad_() for each in inputs]
    exact = torch.autograd.grad(reference(*wide), wide, grad.double())
    for given, wanted in zip(torch.autograd.grad(result, inputs, grad), exact):
        assert_near(given, wanted, roundings)


def wide_product(a, b):
    return rt.gemm(a, b, out_dtype=torch.float32)


def test_a_scaled_loss_reaches_float16_operands(full):
    a, b = full(1e-3, 1, 8), full(1e-3, 8, 4)
    (wide_product(a, b).sum() * 65536).backward()
    assert a.grad.flatten().tolist() == [pytest.approx(262.1, rel=1e-3)] * 8
    assert b.grad.flatten().tolist() == [pytest.approx(65.5, rel=2e-3)] * 32


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("value", "grad"), [(1e4, 1e-8), (1e-3, 1e6)])
def test_a_gradient_outside_float16s_range_is_kept(full, out_dtype, value, grad):
    inputs = full(value, 2, 4, 8), full(value, 8, 4)
    assert_gradients(lambda a, b: rt.gemm(a, b, out_dtype=out_dtype), torch.matmul, inputs, grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_digits_that_only_float32_has_are_kept(full, dtype):
    grad = torch.tensor([[4097.0, -4096], [-4096, 4097]])
    inputs = full(1, 2, 8, dtype=dtype), full(1, 8, 2, dtype=dtype)
    assert_gradients(wide_product, torch.matmul, inputs, grad)


def test_a_wide_bias_and_residual_get_sums_that_float16_lacks(full):
    a, b = full(0, 64, 8).detach(), full(0, 8, 8).detach()
    bias, residual = (full(0, 8, dtype=torch.float32) for _ in range(2))
    result = rt.gemm(a, b, bias=bias, residual=residual)
    result.backward(torch.full_like(result, 2047))
    assert bias.grad.tolist() == residual.grad.tolist() == [64 * 2047] * 8


def test_a_convolutions_wide_bias_gets_such_a_sum_too(full):
    bias = full(0, 8, dtype=torch.float32)
    result = rt.conv1d(full(0, 1, 8, 64).detach(), full(0, 8, 8, 1).detach(), bias)
    result.backward(torch.full_like(result, 2047))
    assert bias.grad.tolist() == [64 * 2047] * 8


def test_a_gates_gradient_may_pass_float16s_range(full):
    def gated(x, weight, bias):
        gate, value = functional.linear(x, weight, bias).chunk(2, -1)
        return functional.silu(gate) * value

    inputs = full(1e-3, 2, 8), full(1e-3, 16, 8), full(100, 16, dtype=torch.float32)
    assert_gradients(lambda *each: rt.linear(*each, activation="swiglu"), gated, inputs, 1e4, 8)


@pytest.mark.parametrize("name", ["linear", "conv1d"])
def test_an_activations_gradient_may_fall_below_float16s_range(full, name):
    more = (1,) * (name == "conv1d")
    x, weight = full(1e4, 2, 8, *more), full(1e4, 8, 8, *more)
    with torch.no_grad():
        x[:, 4:] = weight[:, :4] = 0  # so the activation's argument is the bias
    bias = full(-12, 8).detach()
    assert_gradients(
        lambda *each: getattr(rt, name)(*each, bias, activation="silu"),
        lambda *each: functional.silu(getattr(functional, name)(*each, bias.double())),
        (x, weight),
        1e-4,
    )


@pytest.mark.parametrize(("q_size", "k_size", "grad"), [(1e-2, 1e-2, 1e6), (1e4, 1e-4, 2e-8)])
def test_the_gradient_of_lse_may_be_outside_float16s_range(place, q_size, k_size, grad):
    q, k = ((torch.randn(1, 9, 2, 32) * size).to(place, torch.float16) for size in (q_size, k_size))
    assert_gradients(
        lambda k: rt.attention(q, k, k.detach(), scale=0.5, return_lse=True)[1],
        lambda k: (torch.einsum("bqhd,bkhd->bhqk", q.double(), k) / 2).logsumexp(-1),
        [k.requires_grad_()],
        grad,
        4,
    )


def test_wide_sinks_and_norm_weights_get_sums_that_float16_lacks(full):
    sinks, weight = full(0, 1, dtype=torch.float32), full(1, 32, dtype=torch.float32)
    zeros, ones = full(0, 1, 64, 1, 32).detach(), full(1, 1, 64, 1, 32).detach()
    out = rt.attention(zeros, zeros[:, :1], ones[:, :1], sinks=sinks)
    (out + rt.rms_norm(ones, weight, eps=0.0)).backward(torch.full_like(out, 2048))
    assert sinks.grad.item() == pytest.approx(-2048 * 64 * 32 / 4, rel=1e-3)
    assert weight.grad.tolist() == [pytest.approx(2048 * 64)] * 32
