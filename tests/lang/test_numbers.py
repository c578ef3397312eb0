"""Truth values, conversions and arithmetic give what NumPy gives."""

import numpy as np
import pytest

import rocke.lang as rk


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
