"""Kernels that Triton compiled give NumPy's answers, with no finding."""

import math

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import rocke
from emulator.building import TARGETS, TritonKernel

pytest.importorskip("triton")
from emulator import triton_kernels as kernels

i32 = np.int32
every_target = pytest.mark.parametrize("arch", TARGETS)


def launch(function, arch, grid, *args, options=None, **constants):
    kernel = TritonKernel(function, arch, args, constants, **(options or {}))
    kernel.launch(grid, args, seed=1)
    return kernel


def wide(array):
    return array.astype(np.float64)


def check_matmul(arch, rng, dtype, tile=(64, 64, 32), **options):
    m, n, k = 80, 112, 208
    a, b = rng.integers(-4, 5, (m, k)).astype(dtype), rng.integers(-4, 5, (k, n)).astype(dtype)
    c = np.full((m, n), 99, np.int32 if dtype == np.int8 else np.float32)
    grid = math.ceil(m / tile[0]), math.ceil(n / tile[1])
    sizes = dict(zip(("BM", "BN", "BK"), tile))
    args = a, b, c, i32(m), i32(n), i32(k)
    kernel = launch(kernels.matmul, arch, grid, *args, options=options, **sizes)
    assert_array_equal(c, wide(a) @ wide(b))
    return kernel


@every_target
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.int8])
def test_matmul(arch, rng, dtype):
    kernel = check_matmul(arch, rng, dtype)
    assert "v_mfma" in kernel.assembly or "v_wmma" in kernel.assembly


@pytest.mark.parametrize(
    ("arch", "dtype", "options", "instruction"),
    [
        ("gfx942", ml_dtypes.float8_e4m3fnuz, {}, "fp8_fp8"),
        ("gfx950", ml_dtypes.float8_e4m3fn, {}, "ds_read_b64_tr_b8"),
        ("gfx1201", ml_dtypes.float8_e4m3fn, {}, "fp8_fp8"),
        ("gfx942", np.float32, {}, "v_mfma_f32_32x32x4_xf32"),
        ("gfx950", np.float32, {}, "v_mfma_f32_32x32x2_f32"),
        ("gfx950", np.float16, {"matrix_instr_nonkdim": 16}, "v_mfma_f32_16x16x32_f16"),
        ("gfx90a", np.float16, {}, "v_mfma_f32_32x32x8f16"),
        ("gfx1100", np.float16, {}, "v_wmma"),
        ("gfx1200", np.float16, {}, "v_wmma"),
    ],
)
def test_matmul_on_other_atoms(arch, rng, dtype, options, instruction):
    assert instruction in check_matmul(arch, rng, dtype, (64, 64, 64), **options).assembly


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize("formats", [("e4m3", "e5m2"), ("e2m1", "e2m1"), ("e4m3", "e2m1")])
def test_block_scaled_matmul(rng, formats, size):
    n, k = 64, 256
    types = {
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
        "e2m1": ml_dtypes.float4_e2m1fn,
    }
    args, values = [], []
    for name in formats:
        x = rng.integers(-4, 5, (n, k)).astype(types[name])
        scales = rng.integers(125, 130, (n, k // 32), np.uint8)
        bits = x.view(np.uint8)
        args += [bits[:, ::2] | bits[:, 1::2] << 4 if name == "e2m1" else bits, scales]
        values.append(wide(x) * np.repeat(2.0 ** (wide(scales) - 127), 32, 1))
    c = np.full((n, n), np.nan, np.float32)
    constants = {"N": n, "K": k, "A": formats[0], "B": formats[1]}
    options = {"matrix_instr_nonkdim": size}
    kernel = launch(kernels.scaled_matmul, "gfx950", 1, *args, c, options=options, **constants)
    assert f"v_mfma_scale_f32_{size}x{size}" in kernel.assembly
    if formats == ("e2m1", "e2m1"):  # as in rocke's MXFP4, a register holds several scales
        assert "op_sel:[1,1,0]" in kernel.assembly
    assert_array_equal(c, values[0] @ values[1].T)


@every_target
def test_causal_attention(arch, rng):
    length, d = 100, 32
    q, k, v = rng.standard_normal((3, length, d)).astype(np.float16)
    out = np.full((length, d), np.nan, np.float32)
    launch(
        kernels.causal_attention,
        arch,
        4,
        q,
        k,
        v,
        out,
        i32(length),
        np.float32(0.25),
        BLOCK=32,
        D=d,
    )
    p = np.tril(np.exp(wide(q) @ wide(k).T / 4))
    # The weights are rounded to fp16 before the second product.
    assert_allclose(out, p @ wide(v) / p.sum(1, keepdims=True), atol=2**-11 * np.abs(v).max())


@every_target
def test_softmax(arch, rng):
    x = rng.standard_normal((3, 777), np.float32)
    out = np.full_like(x, np.nan)
    launch(kernels.softmax, arch, 3, x, out, i32(777), BLOCK=1024)
    e = np.exp(wide(x))
    assert_allclose(out, e / e.sum(1, keepdims=True), rtol=2e-6)


@every_target
def test_layer_norm(arch, rng):
    x = rng.standard_normal((3, 400)).astype(bfloat16)
    out = np.full_like(x, np.nan)
    launch(kernels.layer_norm, arch, 3, x, out, i32(400), BLOCK=512)
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    assert_allclose(wide(out), expected, rtol=2**-8, atol=1e-6)


@every_target
def test_running_sum(arch, rng):
    x = rng.integers(-(2**40), 2**40, 1024)
    out = np.zeros_like(x)
    launch(kernels.running_sum, arch, 1, x, out, BLOCK=1024)
    assert_array_equal(out, np.cumsum(x))


@every_target
def test_linear_recurrence(arch, rng):
    gains, offsets = rng.random((2, 512), np.float32)
    out = np.full_like(gains, np.nan)
    launch(kernels.recurrence, arch, 1, gains, offsets, out, BLOCK=512)
    state = 0.0
    expected = [state := state * g + o for g, o in zip(wide(gains), wide(offsets))]
    assert_allclose(out, expected, rtol=2e-6)


@every_target
def test_sort(arch, rng):
    x = rng.standard_normal((2, 128), np.float32)
    out = np.full_like(x, np.nan)
    launch(kernels.sort, arch, 2, x, out, options={"num_warps": 2}, BLOCK=128)
    assert_array_equal(out, np.sort(x))


@every_target
def test_argmax(arch, rng):
    x = rng.standard_normal((8, 256)).astype(np.float16)
    out = np.full(8, -1, i32)
    launch(kernels.argmax, arch, 1, x, out, ROWS=8, WIDTH=256)
    assert_array_equal(out, x.argmax(1))


@every_target
def test_histogram(arch, rng):
    x, counts = rng.integers(0, 64, 2048, i32), np.zeros(64, i32)
    launch(kernels.histogram, arch, 4, x, counts, BLOCK=512, BINS=64)
    assert_array_equal(counts, np.bincount(x))


@every_target
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_float_atomics(arch, rng, dtype):
    x, sums = rng.integers(-8, 9, (16, 512)).astype(dtype), np.zeros(512, dtype)
    launch(kernels.column_sums, arch, 16, x, sums, WIDTH=512)
    assert_array_equal(wide(sums), wide(x).sum(0))


@every_target
def test_spin_lock_on_several_threads(arch, rng):
    args = x, sums, _ = rng.integers(-99, 99, (64, 256), i32), np.zeros(256, i32), np.zeros(1, i32)
    TritonKernel(kernels.locked_sums, arch, args, {"WIDTH": 256}).launch(64, args, threads=3)
    assert_array_equal(sums, x.sum(0))


@every_target
def test_the_last_workgroup_to_arrive_must_acquire(arch, rng):
    args = x, out, _ = wide(rng.integers(9, size=(5, 512))), np.zeros((6, 512)), np.zeros(1, i32)
    launch(kernels.last_arriver, arch, 5, *args, WIDTH=512, SEMANTICS="acq_rel")
    assert_array_equal(out[0], x.sum(0))
    with pytest.raises(rocke.KernelFault, match="^race.*no acquire fence"):
        launch(kernels.last_arriver, arch, 5, *args, WIDTH=512, SEMANTICS="release")


@every_target
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division(arch, rng, dtype):
    limits = np.iinfo(dtype)
    x, y = rng.integers(limits.min + 1, limits.max, (2, 256), dtype)
    y = y >> rng.integers(0, limits.bits - 1, 256, dtype) | 1
    quotients, remainders = np.zeros((2, 256), dtype)
    launch(kernels.divide, arch, 1, x, y, quotients, remainders, BLOCK=256)
    assert_array_equal(remainders, np.fmod(x, y))
    assert_array_equal(quotients, (x - np.fmod(x, y)) // y)


@every_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_transcendentals(arch, rng, dtype):
    x = (rng.standard_normal(128) * 10.0 ** rng.integers(-3, 1, 128)).astype(dtype)
    x[:8] *= 4096 if dtype == np.float64 else 1
    x = np.clip(x, -100, 100)
    out = np.full((8, 128), np.nan, dtype)
    # Fusing would spoil the math library's double-double sums.
    options = {"num_warps": 2, "enable_fp_fusion": False}
    launch(kernels.transcendentals, arch, 1, x, out, options=options, BLOCK=128)
    a, erf = wide(x), np.vectorize(math.erf)
    expected = [np.sin(a), np.cos(a * 2**20), np.log(abs(a)), erf(a)]
    expected += [np.tanh(a), np.arctan(a), abs(a) ** a, np.sqrt(abs(a))]
    assert_allclose(out, expected, rtol=4 * np.finfo(dtype).eps)


@every_target
def test_transpose(arch, rng):
    x = rng.integers(0, 256, (64, 64), np.uint8)
    out = np.zeros_like(x)
    launch(kernels.transpose, arch, 1, x, out, N=64)
    assert_array_equal(out, x.T)


@every_target
def test_fp8_conversions(arch, rng):
    fp8 = ml_dtypes.float8_e4m3fnuz if arch == "gfx942" else ml_dtypes.float8_e4m3fn
    x = (rng.uniform(-1, 1, 1024) * 2.0 ** rng.integers(-12, 8, 1024)).astype(np.float32)
    narrow, back = np.zeros(1024, fp8), np.zeros(1024, np.float16)
    launch(kernels.convert, arch, 1, x, narrow, BLOCK=1024)
    launch(kernels.convert, arch, 1, narrow, back, BLOCK=1024)
    assert_array_equal(wide(narrow), wide(x.astype(fp8)))
    assert_array_equal(back, wide(narrow))
