"""Kernels that clang compiled give NumPy's answers, with no finding."""

from functools import cache

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import rocke
from emulator.building import FOLDER, TARGETS, clang_assembly, is_cdna, wave_size

i32 = np.int32
BUILDS = [(arch, "-O2") for arch in (*TARGETS, "gfx90a")]
BUILDS += [("gfx942", "-O0"), ("gfx1201", "-O0")]
BUILDS += [("gfx950", "-mllvm -amdgpu-kernarg-preload-count=8")]


@cache
def load(arch, flags):
    binary = rocke.assemble(clang_assembly(FOLDER / "kernels.hip", arch, *flags.split()), arch)
    return rocke.open_emulator(arch, seed=2, max_instructions=10**8).load(binary)


class Build:
    def __init__(self, arch, flags):
        self.arch, self.wave, self.module = arch, wave_size(arch), load(arch, flags)

    def __call__(self, name, *args, grid=1, block=256, **more):
        self.module[name].launch(grid=grid, block=block, args=args, **more)


@pytest.fixture(params=BUILDS, ids=" ".join)
def launch(request):
    return Build(*request.param)


def softmax(x):
    e = np.exp(x.astype(np.float64))
    return e / e.sum(-1, keepdims=True)


def test_saxpy_with_a_tail(launch, rng):
    x, y = rng.standard_normal((2, 333), np.float32)
    expected = (3.0 * x.astype(np.float64) + y).astype(np.float32)
    launch("saxpy", x, y, np.float32(3), i32(333), grid=4, block=100)
    assert_array_equal(y, expected)


def test_coordinates_on_three_axes(launch):
    out = np.full((4, 3, 2, 3, 7, 5, 8), -1, i32)
    launch("coordinates", out, grid=(2, 3, 4), block=(5, 7, 3))
    assert_array_equal(out[..., :6], np.moveaxis(np.indices(out.shape[:6]), 0, -1))
    assert (out[..., 6:] == [21, 3]).all()


def test_tiled_matmul(launch, rng):
    a, b = rng.integers(-9, 10, (2, 48, 48)).astype(np.float32)
    c = np.full_like(a, np.nan)
    launch("tiled_matmul", a, b, c, i32(48), grid=(3, 3))
    assert_array_equal(c, a @ b)


def test_matmul_on_the_matrix_unit(launch, rng):
    a, b = rng.integers(-9, 10, (2, 16, 64)).astype(np.float16)
    c = np.full((16, 16), np.nan, np.float32)
    launch("atom_matmul", a, b, c, i32(64), block=launch.wave)
    assert_array_equal(c, a.astype(np.float32) @ b.T)


def test_attention(launch, rng):
    q, k, v = rng.standard_normal((3, 20, launch.wave), np.float32) / 2
    out = np.full_like(q, np.nan)
    launch("attention", q, k, v, out, i32(20), grid=5, block=4 * launch.wave)
    assert_allclose(out, softmax(q @ k.T) @ v, atol=2e-6)


def test_softmax(launch, rng):
    x = rng.standard_normal((3, 256), np.float32)
    out = np.full_like(x, np.nan)
    launch("softmax", x, out, grid=3)
    assert_allclose(out, softmax(x), rtol=1e-6)


def test_scan_in_dynamic_lds(launch, rng):
    x, out = rng.integers(-999, 999, (2, 256), i32)
    launch("block_scan", x, out, shared_bytes=1024)
    assert_array_equal(out, np.cumsum(x))


def test_scan_across_lanes(launch, rng):
    x, out = rng.integers(-999, 999, (2, 256), i32)
    launch("wave_scan", x, out)
    assert_array_equal(out, x.reshape(-1, launch.wave).cumsum(1).ravel())


def test_bitonic_sort(launch, rng):
    x = rng.integers(0, 2**64, 256, np.uint64)
    expected = np.sort(x)
    launch("bitonic_sort", x)
    assert_array_equal(x, expected)


def test_sort_in_scratch(launch, rng):
    x = rng.integers(-30000, 30000, (70, 25), np.int16)
    expected = np.sort(x)
    launch("insertion_sort", x, i32(25), block=70)
    assert_array_equal(x, expected)


def test_histogram(launch, rng):
    x, counts = rng.integers(0, 256, 5001, np.uint8), np.zeros(256, np.uint32)
    launch("histogram", x, counts, i32(x.size), grid=3)
    assert_array_equal(counts, np.bincount(x))


def test_atomics(launch, rng):
    x = rng.integers(-999, 999, 200, i32)
    words, longs = np.zeros(5, i32), np.zeros(2, np.int64)
    singles, doubles = np.zeros(2, np.float32), np.zeros(1)
    launch("atomics", x, words, longs, singles, doubles, grid=2, block=100)
    total = int(x.sum())
    assert list(words) == [x.min(), x[x < 0].max(), np.bitwise_xor.reduce(x), -total, total % 2**16]
    assert list(longs) == [total << 30, int(x.max()) << 30]
    assert [*singles, *doubles] == [total, x.max(), total]


def test_compaction_by_ballot(launch, rng):
    x, out, count = rng.integers(-999, 999, 512, i32), np.zeros(512, i32), np.zeros(1, i32)
    launch("keep_positive", x, out, count, grid=2)
    assert_array_equal(np.sort(out[: count[0]]), np.sort(x[x > 0]))


def test_workgroups_that_wait_for_each_other(launch, rng):
    x, totals = rng.integers(1, 99, 6, i32), np.zeros(6, i32)
    launch("chained_sum", x, totals, grid=6, block=1)
    assert_array_equal(totals, np.cumsum(x))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_float_division_is_correctly_rounded(launch, rng, dtype):
    limits = np.finfo(dtype)
    x, y = np.frombuffer(rng.bytes(8192 * limits.bits // 8), dtype).reshape(2, -1).copy()
    edges = [0, -0.0, 1, -3, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
    x[:81], y[:81] = np.repeat(edges, 9), np.tile(edges, 9)
    out = np.zeros_like(x)
    launch(f"divide_{x.dtype}", x, y, out, grid=16)
    with np.errstate(all="ignore"):
        assert_array_equal(out, x / y)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_integer_division(launch, rng, dtype):
    limits = np.iinfo(dtype)
    x, y, out = rng.integers(0, limits.max, (3, 1024), dtype)
    y = y >> rng.integers(0, limits.bits, 1024, dtype) | dtype(1)
    launch(f"divide_{x.dtype}", x, y, out, grid=4)
    assert_array_equal(out, x // y)


def test_transcendentals(launch, rng):
    x = np.exp(rng.uniform(-95, 4, 256)).astype(np.float32)
    x[x < 1e-37] *= 2**20
    out = np.full((256, 8), np.nan, np.float32)
    launch("transcendentals", x, out)
    a = x.astype(np.float64)
    expected = [np.exp(a), 2**-a, np.log(a), np.log10(a), a**0.5, a**-0.5]
    expected += [np.sin(2 * np.pi * a), (3 * a) ** 0.5]
    assert_allclose(out.T, expected, rtol=2**-22)


def test_divergent_loops(launch):
    def count(n):
        return 0 if n == 1 else 1 + count(3 * n + 1 if n % 2 else n // 2)

    x, steps = np.arange(1, 257, dtype=np.uint64), np.zeros(256, i32)
    launch("collatz", x, steps)
    assert list(steps) == [count(n) for n in range(1, 257)]


def test_recursion(launch):
    x = np.arange(64, dtype=i32) % 8
    launch("recursion", x, block=64)
    assert list(x) == [0, 1, 1, 2, 3, 5, 8, 13] * 8


def test_one_pointer_reaches_scratch_lds_and_global_memory(launch, rng):
    x = rng.integers(-999, 999, 256, i32)
    expected = 3 * x + 3 + 2 * (x + (np.arange(256) + 1) % 3)
    launch("generic_pointers", x)
    assert_array_equal(x, expected)


def test_constant_table_and_struct_argument(launch):
    options = np.array((3, -7, 0.5), np.dtype("u1,i2,f8", align=True)).tobytes()
    out = np.zeros(8)
    launch("look_up", out, options, block=8)
    assert_array_equal(out, np.array([7, 11, 13, 17, 19, 2, 3, 5]) * -7 + 0.5)


def test_registers_indexed_at_run_time(launch, rng):
    x, out = rng.integers(0, 999, (256, 16), i32), np.zeros(256, i32)
    launch("index_registers", x, out, i32(11), i32(5))
    x[:, 5] = -1
    assert_array_equal(out, x[:, 11] * 1000 + x[np.arange(256), x[:, 0] & 15])


def test_packed_halves(launch, rng):
    x, out = rng.standard_normal((256, 2, 2)).astype(np.float16), np.zeros((256, 2), np.float16)
    launch("packed_halves", x, out)
    a, b = x.astype(np.float64).swapaxes(0, 1)
    assert_array_equal(out, np.maximum(a * b[:, ::-1] - b, a[:, :1]).astype(np.float16))


def test_bf16_rounds_to_nearest_even(launch):
    x = np.array([0x3F808000, 0x3F80C000, 0x3F818000, 0x7F800001], np.uint32)
    out = np.zeros(4, bfloat16)
    launch("to_bf16", x, out, block=4)
    assert list(out.view(np.uint16)[:3]) == [0x3F80, 0x3F81, 0x3F82]
    assert np.isnan(out.astype(np.float32)[3])


def test_a_descriptor_bounds_its_buffer(launch):
    x, out = np.array([1, 2, 3, 4, 5, 99, 99, 99], i32), np.full(8, -1, i32)
    launch("read_buffer", x, out, i32(20), block=8)
    assert list(out) == [1, 2, 3, 4, 5, 0, 0, 0]


def test_barriers_order_lds(launch):
    out = np.zeros(256, i32)
    launch("mirror_rounds", out)
    assert_array_equal(out, 100 * (255 - np.arange(256)) + 4950)


@pytest.mark.parametrize("build", [b for b in BUILDS if is_cdna(b[0])], ids=" ".join)
def test_direct_to_lds_loads_give_zero_past_the_bound(build):
    x, out = np.arange(1, 201, dtype=i32), np.full(256, -1, i32)
    Build(*build)("reverse_through_lds", x, out, i32(800))
    assert_array_equal(out[::-1], np.pad(x, (0, 56)))
