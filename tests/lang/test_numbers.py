"""Truth values, conversions and arithmetic give what NumPy gives."""

import numpy as np
import pytest

import rocke.lang as rk
from helpers.devices import skip_unless_served


@rk.kernel
def flagged(x, out, ON: rk.Const[bool], OFF: rk.Const = False):
    positive = x.load(0, 2) > 0
    out[0].store(0, ~(positive & ON))
    out[1].store(0, ~(positive | OFF))
    for i in range(ON + 1):
        out[2, i] = x[ON] + 2 * ON
    for i in range(ON):
        out[3, i] = 1


@pytest.mark.parametrize("on", [False, True])
def test_a_constant_flag_is_a_truth_value_and_counts_as_0_or_1(device, on):
    out = np.zeros((4, 2), np.int32)
    flagged(np.int32([0, 1]), out, on, device=device)
    assert out.tolist() == [[1, not on], [1, 0], [3 * on, 3 * on], [on, 0]]


@rk.kernel
def saturating(x, out):
    out.store(0, x.load(0, 16).to(out.dtype, saturate=True))


@pytest.mark.parametrize("source", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int8, np.int32, np.int64])
def test_saturation_keeps_to_the_tensors_range(device, source, dtype):
    x = np.array([0, -5, 2.75, 200, 300, 7e4, 2**24 + 1, 2**31 - 1, -(2**31), 2**40, -(2**40)])
    x = (x[:-2] if source == np.int32 else x).astype(source)
    out, limits = np.zeros(len(x), dtype), np.iinfo(dtype)
    saturating(x, out, device=device)
    assert out.tolist() == [min(max(round(v), limits.min), limits.max) for v in x.tolist()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_f64_saturates_without_passing_through_f32(device, dtype):
    x, out = np.float64([0.1, 1e300, -1e300, np.nan]), np.zeros(4, dtype)
    saturating(x, out, device=device)
    most = float(np.finfo(dtype).max)
    np.testing.assert_array_equal(out, x.clip(-most, most).astype(dtype))


@rk.kernel
def remainder(x, y, out):
    out.store(0, x.load(0, 1024) % y.load(0, 1024))


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
@pytest.mark.parametrize(
    ("dtype", "span"),
    [(np.float16, 15), (np.float32, 22), (np.float32, 127), (np.float64, 51), (np.float64, 1023)],
)
def test_a_remainder_of_floats_is_exact(device, codegen, dtype, span):
    skip_unless_served(device, codegen)
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], (2, 1024))
    x, y = (signs * 2 ** random.uniform(-span, span, (2, 1024))).astype(dtype)
    x[:8] = -40000, 6, -6, 5, -5, 1, np.inf, np.nan
    y[:8] = 3, -3, 3, np.inf, np.inf, 0, 2, 2
    out = np.empty_like(x)
    remainder(x, y, out, device=device, codegen=codegen)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out, x % y)


def test_a_remainder_is_exact_whatever_the_quotient(device):
    x = np.float32([1e30, 1e9, 1e30, -1e38, 1e38, 3.4e38, 1])
    y = np.float32([7, 2 * np.pi, 0.7, 3, 1e-30, 1e-44, 3e-45])
    out = np.empty_like(x)
    remainder(x, y, out, device=device)
    assert out[0] == 1
    np.testing.assert_array_equal(out, x % y)


@rk.kernel
def quotient(x, y, out):
    out.store(0, x.load(0, 8) // y.load(0, 8))


def test_a_quotient_of_infinities_is_numpys(device):
    x = np.float32([-5, 5, 5, np.inf, 1, -1e-30, 0, -1e38])
    y = np.float32([np.inf, -np.inf, np.inf, 2, 0, 1e30, -3, 1e-3])
    out = np.empty_like(x)
    quotient(x, y, out, device=device)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, x // y)


@rk.kernel
def powers(x, out):
    for i, base in enumerate((10, 3.0, -1, -2)):
        out[i].store(0, base ** x.load(0, 16))


def test_a_whole_power_is_exact(device):
    x, out = np.int32([*range(-3, 11), 201, -200]), np.zeros((4, 16), np.float32)
    powers(x, out, device=device)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, np.float32(np.float64([[10], [3], [-1], [-2]]) ** x))


@rk.kernel
def leaky(x, out):
    tile, one = x.load(0, 4), x[rk.thread_id()]
    out[0].store(0, tile * rk.where(tile > 0, 1, rk.where(tile < -1, 0.3, 0.1)))
    out[1, rk.thread_id()] = one * (1.0 if one > 0 else 0.1)
    out[2].store(0, tile * rk.where(tile > 0, 1.0, 0.1).to(rk.f32))


def test_a_choice_of_python_floats_keeps_its_digits_in_f64(device):
    x, out = np.float64([2, -1, -2]), np.zeros((3, 3))
    leaky(x, out, device=device)
    np.testing.assert_array_equal(out[:2], [[2, -0.1, -0.6], [2, -0.1, -0.2]])
    np.testing.assert_array_equal(out[2], np.float32([2, -0.1, -0.2]))


@rk.kernel
def of_tiny(x, powers, out):
    tile, power = x.load(0, 2), powers.load(0, 2)
    for i, result in enumerate(
        (rk.log(tile), rk.log2(tile), rk.rsqrt(tile), rk.exp(power), 2**power)
    ):
        out[i].store(0, result)


def test_functions_keep_subnormals(device):
    x, powers, out = np.float32([1e-38, 1e-44]), np.float32([-90, -130]), np.zeros((5, 2), "f4")
    of_tiny(x, powers, out, device=device)
    x, powers = np.float64(x), np.float64(powers)
    expected = np.log(x), np.log2(x), x**-0.5, np.exp(powers), 2**powers
    np.testing.assert_allclose(out, np.float32(expected), 2e-5)
