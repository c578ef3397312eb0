"""The quantisers keep values of any size, or refuse them."""

import numpy as np
import pytest

import rocke
from helpers.arrays import F16
from helpers.products import E2M1, E3M2, E4M3, E5M2, INT4, seeded
from rocke import quantize, reference

# Every third binade of float32, and sizes that only float64 has.
EXPONENTS = [-1070, -200, *range(-149, 126, 3), 200, 1000]


def blocks(exponent):
    """A block of that size beside an ordinary one and one of zeros."""
    x = seeded().uniform(-1, 1, (32, 3)) * [2.0**exponent, 1, 0]
    return x.astype(np.float32).astype(float) if -149 <= exponent < 128 else x


def kept_exponents(restored, most_error):
    """Those that are not refused. Each must come back within `most_error` of its block's size."""
    kept = []
    for exponent in EXPONENTS:
        x = blocks(exponent)
        try:
            back = restored(x)
        except ValueError as error:
            assert "cannot hold" in str(error)
            continue
        allowed = np.maximum(most_error * abs(x).max(0), 2.0**-149 * (exponent >= -149))
        assert (abs(back - x) <= allowed).all(), exponent
        kept.append(exponent)
    return set(kept)


def within(low, high):
    return {each for each in EXPONENTS if low <= each <= high}


@pytest.mark.parametrize(
    ("dtype", "error"), [(E4M3, 2**-4), (E5M2, 2**-3), (np.int8, 2**-7), (E2M1, 1 / 4)], ids=str
)
def test_float32_scales_keep_all_of_float32(dtype, error):
    def restored(x):
        held, scales = quantize.scaled(x, dtype, (None, 1))
        return held.astype(float) * scales

    assert kept_exponents(restored, error) == within(-149, 127)


@pytest.mark.parametrize(
    ("dtype", "error"), [(E4M3, 1 / 8), (E3M2, 1 / 8), (E2M1, 1 / 4), (INT4, 1 / 7)], ids=str
)
def test_microscales_keep_what_e8m0_reaches(dtype, error):
    def restored(x):
        held, scales = quantize.microscaled(x, dtype, -2)
        return held.astype(float) * scales.astype(float)

    assert within(-124, 127) <= kept_exponents(restored, error) < within(-149, 127)


@pytest.mark.parametrize(
    ("scale_dtype", "low", "high", "steps"),
    [
        (None, -149, 18, 0.7),
        ("f16", -17, 18, 0.7),
        ("bf16", -125, 127, 0.7),
        ("e8m0", -122, 127, 1),
    ],
)
def test_int4_weights_are_kept_or_refused(scale_dtype, low, high, steps):
    def restored(x):
        return reference.gemm(np.eye(32), **quantize.int4(x, 32, scale_dtype))

    assert within(low, high) <= kept_exponents(restored, steps * 2 / 15)


def test_int4_weights_too_small_for_float16_scales(device):
    weights = np.full((128, 16), 1e-8)
    packed = quantize.int4(weights)
    out = rocke.ops.gemm(np.eye(128, dtype=F16), **packed, out_dtype="f32", device=device)
    np.testing.assert_allclose(out, weights, rtol=1e-6)
    assert quantize.int4(weights * 1e6)["scale_b"].dtype == F16
    with pytest.raises(ValueError, match="a scale of 6.67e-10, which float16 cannot hold"):
        quantize.int4(weights, scale_dtype="f16")
