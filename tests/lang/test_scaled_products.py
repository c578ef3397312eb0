"""Products of MX formats."""

import ml_dtypes
import numpy as np
import pytest

import rocke.lang as rk
from helpers.devices import skip_unless_served

TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def side(rng, kind, rows, k, scaled):
    """Its stored elements and scales, with k along the rows, and what they stand for."""
    if kind == "e2m1":
        codes = rng.integers(0, 16, (rows, k), np.uint8)
        stored = codes[:, ::2] | codes[:, 1::2] << 4
        values = np.concatenate([E2M1, -E2M1])[codes]
    else:
        stored = rng.standard_normal((rows, k)).astype(TYPES[kind])
        values = stored.astype(np.float64)
    scales = rng.integers(120, 150, (rows, k // 32), np.uint8)
    scales[3, 1] = 255
    factors = np.where(scales == 255, np.nan, 2.0 ** (scales.astype(int) - 127))
    return stored, scales, values * factors.repeat(32, 1) if scaled else values


def multiplier(formats, scaled, block_k, piped=False):
    a_format, b_format = (each if each == "e2m1" else None for each in formats)
    a_k, b_k = (block_k // 2 if each == "e2m1" else block_k for each in formats)
    groups = block_k // 32

    @rk.kernel
    def kernel(a, a_scales, b, b_scales, out):
        def add(sums, step, x, y):
            s = a_scales.load((0, step * groups), (64, groups)) if scaled[0] else None
            t = b_scales.load((step * groups, 0), (groups, 64)) if scaled[1] else None
            return rk.scaled_mma(x, s, y, t, sums, a_format, b_format)

        def windows(step):
            return a.window((0, step * a_k), (64, a_k)), b.window((step * b_k, 0), (b_k, 64))

        sums = rk.zeros((64, 64))
        if piped:
            for step, x, y in rk.pipeline(a.shape[1] // a_k, windows):
                sums = add(sums, step, x, y)
        else:
            for step in range(a.shape[1] // a_k):
                x, y = a.load((0, step * a_k), (64, a_k)), b.load((step * b_k, 0), (b_k, 64))
                sums = add(sums, step, x, y)
        out.store((0, 0), sums)

    return kernel


@pytest.mark.parametrize(
    ("formats", "scaled", "block_k", "how"),
    [
        (("e4m3", "e5m2"), (True, True), 128, "llvm"),
        (("e2m1", "e2m1"), (True, True), 128, "direct"),
        (("e2m1", "e4m3"), (True, False), 64, "llvm"),
        (("e4m3", "e2m1"), (True, True), 32, "llvm"),
        (("e4m3", "e2m1"), (True, True), 128, "piped"),
        (("bf16", "e2m1"), (False, True), 64, "llvm"),
        (("f16", "e2m1"), (False, True), 32, "llvm"),
        (("e5m2", "f16"), (False, False), 32, "llvm"),
    ],
)
def test_a_scaled_product_is_exact_but_for_its_sum(device, formats, scaled, block_k, how):
    skip_unless_served(device, how)
    rng = np.random.default_rng(0)
    a, a_scales, x = side(rng, formats[0], 60, 256, scaled[0])
    b, b_scales, y = side(rng, formats[1], 64, 256, scaled[1])
    if how == "piped":
        b, b_scales = b.view(np.int8), b_scales.view(np.int8)
    out = np.zeros((60, 64), np.float32)
    kernel = multiplier(formats, scaled, block_k, how == "piped")
    codegen = "direct" if how == "direct" else "llvm"
    kernel(a, a_scales, b.T, b_scales.T, out, device=device, codegen=codegen)
    expected = x @ y.T
    np.testing.assert_array_equal(np.isnan(out), np.isnan(expected))
    assert np.nanmax(abs(out - expected) / (abs(x) @ abs(y.T))) < 256 * 2**-24


def test_the_scaled_atom_is_used_where_there_is_one_and_its_loads_are_staged():
    kernel = multiplier(("e2m1", "e2m1"), (True, True), 128)
    forms = {"a": "u8:nu:16", "a_scales": "u8:nu:4", "b": "u8:un:16", "b_scales": "u8:un:4"}
    ops = str(kernel.build("gfx950", **forms))
    assert "mfma_scale" in ops
    assert "buffer_to_lds_16" in ops


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda x, s: rk.scaled_mma(x, s, x, s.T), "bytes whose a_format is given"),
        (lambda x, s: rk.scaled_mma(x, s, x, s.T, a_format="e3m2"), "is e2m1, e4m3 or e5m2"),
        (lambda x, s: rk.scaled_mma(x, s, x, s.T, a_format="e2m1"), "one scale for each 32"),
        (lambda x, s: rk.scaled_mma(x.to(rk.f16), s, x, None), "a_scales must be None"),
        (lambda x, s: rk.scaled_mma(x, s * 1.0, x, None, a_format="e4m3"), "E8M0 bytes"),
        (lambda x, s: rk.scaled_mma(x, s, x, None, None, "e4m3", "e2m1"), "64 elements along K"),
    ],
)
def test_what_does_not_fit_is_refused(work, message):
    @rk.kernel
    def kernel():
        work(rk.zeros((64, 64), rk.i8), rk.zeros((64, 2), rk.i8))

    with pytest.raises((TypeError, ValueError), match=rf"products.py:\d+: .*{message}"):
        kernel.build("gfx950")
