"""GEMM results, on each device."""

import numpy as np
import pytest

import rocke
from helpers.arrays import (
    BF16,
    F16,
    HALVES,
    nans,
    normal,
    only_wrote_inside,
    scattered,
    sparse,
    strided,
)
from helpers.products import one_in_turn, seeded
from rocke.ops import gemm, gemm_configs
from rocke.reference import gemm_error

halves = pytest.mark.parametrize("dtype", HALVES, ids=str)

# Beyond the dispatcher's own, so that every schedule, copy engine, atom and store is met.
_CDNA = [
    "tile=64x64x32 atom=32x32x8 schedule=single stages=1 swizzle=no pad=8 interleave=yes",
    "tile=64x96x32 waves=2x2 copy=direct persistent=yes dies=8 chunk=2 band=3",
    "tile=128x64x32 waves=2x2 schedule=pingpong stages=2",
    "tile=64x64x32 schedule=single stages=1 copy=direct swizzle=no store=elements",
]
_RDNA = [
    "tile=64x96x16 schedule=single stages=1 swizzle=no pad=8 store=direct",
    "tile=32x64x64 waves=1x2 persistent=yes band=2 interleave=yes",
]
_OTHERS = {
    "gfx942": _CDNA,
    "gfx950": [*_CDNA, "tile=128x128x32 waves=2x2 atom=32x32x16 schedule=pingpong copy=direct"],
    "gfx1151": _RDNA,
    "gfx1201": _RDNA,
    "sm_90a": [
        "tile=64x96x16 atom=16x8x16 schedule=single stages=1 swizzle=no pad=8 store=direct",
        "tile=64x64x64 atom=16x8x16 schedule=specialized copy=tma stages=3",
        "tile=128x192x64 waves=2x1 atom=64x192x16 schedule=specialized copy=tma store=direct",
    ],
}


def shipped(device, turn=0):
    """The largest tile, and every third of the others."""
    first, *others = gemm_configs(rocke.device(device).arch)
    return [first, *others[turn % 3 :: 3]]


def pipelines(device, turn):
    return shipped(device, turn) + _OTHERS.get(rocke.device(device).arch, [])


def check(a, b, out, device, config=None, **options):
    before = out.copy()
    assert gemm(a, b, out=out, device=device, config=config, **options) is out
    assert gemm_error(out, a, b, c=before, **options) <= 1, (config, a.strides, b.strides)
    assert only_wrote_inside(out)


@pytest.mark.parametrize("seed", range(4))
def test_every_pipeline_matches_numpy(device, seed):
    dtype = HALVES[seed % 2]
    for config in pipelines(device, seed):
        random = seeded(seed, config)
        aligned = seed < 3 or "copy=tma" in config
        m, n, k = random.integers(1, 40, 3) * 8 - (0 if seed < 2 else random.integers(0, 8, 3))
        a = scattered(random, normal(random, (m, k), dtype), aligned)
        b = scattered(random, normal(random, (k, n), dtype), aligned)
        check(a, b, scattered(random, nans((m, n), dtype), aligned), device, config)


@pytest.mark.parametrize("seed", range(16))
def test_the_dispatcher_takes_any_shape_strides_and_epilogue(device, seed):
    random = seeded(seed)
    dtype = HALVES[seed % 2]
    m, n, k = (random.choice([1, 7, 16, 64, 100, 137]) for _ in range(3))
    batch = tuple(random.integers(1, 4, seed % 4))

    def some_of(shape):
        return tuple(size if random.random() < 0.6 else 1 for size in shape)

    a = scattered(random, normal(random, (*batch, m, k), dtype))
    b = scattered(random, normal(random, (*some_of(batch), k, n), dtype))
    out = scattered(random, normal(random, (*batch, m, n), random.choice([dtype, np.float32])))
    bias = normal(random, some_of((*batch, m, n)), random.choice([dtype, np.float32]))
    check(
        a,
        b,
        out,
        device,
        alpha=random.choice([1, -0.25]),
        beta=random.choice([0, 1.5]),
        bias=scattered(random, bias) if seed % 3 else None,
        activation=[None, "relu", "gelu", "gelu_tanh", "silu"][seed % 5],
    )


def test_the_shipped_tiles_take_a_batch_and_the_whole_epilogue(device):
    random = seeded()
    a, b = normal(random, (2, 136, 72), BF16), normal(random, (2, 72, 264), BF16)
    bias = normal(random, 264, np.float32)
    for config in shipped(device, 1):
        out = strided(normal(random, (2, 136, 264), BF16))
        check(a, b, out, device, config, alpha=0.5, beta=-2, bias=bias, activation="silu")


def test_a_wrong_result_fails_the_bound():
    random = seeded()
    a, b = normal(random, (16, 2048), F16), normal(random, (2048, 16), F16)
    exact = rocke.reference.gemm(a, b)
    assert gemm_error(exact.astype(F16), a, b) <= 1
    assert gemm_error(rocke.reference.gemm(a[:, 1:], b[1:]).astype(F16), a, b) > 1
    assert gemm_error(np.where(np.eye(16), np.nan, exact).astype(F16), a, b) > 1
    summed_in_f16 = np.cumsum(a[:, :, None] * b[None], axis=1, dtype=F16)[:, -1]
    assert gemm_error(summed_in_f16, a, b) > 1


@halves
def test_the_tail_of_k_counts_once_in_every_tile(device, dtype):
    for config in gemm_configs(rocke.device(device).arch)[HALVES.index(dtype) :: 2]:
        for k in (1, 33, 72, 200):
            a, b = (strided(np.ones((128, k), dtype), (208, 1)) for _ in range(2))
            out = gemm(a, b.T, out=nans((128, 128), dtype), config=config, device=device)
            assert (out == k).all(), (config, k)


@halves
@pytest.mark.parametrize("k", [4096, 5120, 6144])
def test_a_long_sum_does_not_depend_on_the_wave_size(device, dtype, k):
    a, b = strided(np.ones((1, k), dtype)), strided(np.ones((k, 8), dtype))
    assert (gemm(a, b, out=nans((1, 8), dtype), device=device) == k).all()


@halves
@pytest.mark.parametrize("offset", [0, 1])
def test_misaligned_rows_and_bases(device, dtype, offset):
    a = strided(np.ones((16, 32), dtype), (1, 16), offset)
    b = strided(np.ones((32, 17), dtype), (48, 1), offset)
    out = gemm(a, b, out=nans((16, 17), dtype, offset=offset), device=device)
    assert (out == 32).all()
    assert only_wrote_inside(out)


@halves
def test_zero_sizes(device, dtype):
    def product(left, right, **options):
        return gemm(np.ones(left, dtype), np.ones(right, dtype), device=device, **options)

    assert (product((5, 0), (0, 7), out=nans((5, 7), dtype)) == 0).all()
    assert (product((2, 5, 0), (0, 7), bias=np.float32([3] * 7)) == 3).all()
    assert product((0, 8), (8, 7)).shape == (0, 7)
    assert product((0, 5, 8), (8, 7)).shape == (0, 5, 7)


@halves
@pytest.mark.parametrize("far", ["rows", "k", "batches", "many near rows"])
def test_tensors_past_4_gib(device, dtype, far):
    random = seeded(far)
    m = 2100 if far == "many near rows" else 3
    a, b = normal(random, (3, m, 16), dtype), normal(random, (3, 16, 8), dtype)
    out = np.full((3, m, 8), np.nan, dtype)
    step = 2**30 + 16  # elements: the second lies past 2 GiB and the third past 4
    if far == "rows":
        a, out = sparse(a, (16, step, 1)), sparse(out, (8, step, 1))
    elif far == "k":
        a, b = sparse(a, (8, 1, step // 4)), sparse(b, (8, step // 4, 1))
    elif far == "batches":
        a, b, out = sparse(a, (step, 16, 1)), sparse(b, (step, 8, 1)), sparse(out, (step, 8, 1))
    else:
        a, out = sparse(a, (16, 2**20, 1)), sparse(out, (8, 2**20, 1))
    assert gemm_error(gemm(a, b, out=out, device=device), a, b) <= 1


@halves
def test_bf16_results_round_to_nearest_even(device, dtype):
    bias = np.uint32([0x3F808000, 0x3F80C000, 0x3F818000, 0x7F800001]).view(np.float32)
    zeros = np.zeros((4, 4), dtype)
    out = gemm(zeros, zeros, bias=bias, out_dtype=BF16, device=device)
    assert (out[:, :3].view(np.uint16) == [0x3F80, 0x3F81, 0x3F82]).all()
    assert np.isnan(out[:, 3].astype(np.float32)).all()


def test_nan_and_infinity_reach_only_their_own_rows(device):
    a, b = np.ones((40, 40), F16), np.ones((40, 24), F16)
    a[3, 39], a[5, 0] = np.nan, np.inf
    out = gemm(a, b, activation="relu", device=device)
    assert np.isnan(out[3]).all()
    assert np.isposinf(out[5]).all()
    assert (np.delete(out, [3, 5], axis=0) == 40).all()


def test_the_stride_of_an_axis_of_length_one_means_nothing(device):
    random = seeded()
    a = strided(normal(random, (1, 40), F16), (7, 1))
    b = strided(normal(random, (40, 1), F16), (1, -3))
    check(a, b, nans((1, 1), F16, (5, 11)), device)


def test_repeated_rows_and_overlapping_inputs(device):
    row = normal(seeded(), 64, F16)
    a = np.broadcast_to(row[:24], (9, 24))
    b = np.lib.stride_tricks.sliding_window_view(row, 41)
    check(a, b, nans((9, 41), F16), device)


def test_more_batches_than_a_grid_axis_of_65535(device):
    one_in_turn(device, 3)
    if rocke.device(device).emulated:
        device = rocke.open_emulator(rocke.device(device).arch, sanitize=False)
    atom = "16x8x16" if rocke.device(device).arch == "sm_90a" else "16x16x16"
    config = f"tile=16x16x16 waves=1x1 atom={atom} schedule=single stages=1 store=direct"
    a = (np.arange(65540) % 1000).astype(F16).reshape(-1, 1, 1)
    out = gemm(a, a, out_dtype=np.float32, config=config, device=device)
    assert (out == a.astype(np.float32) ** 2).all()


def test_blocks_of_one_array_can_be_input_and_output(device):
    whole = normal(seeded(), (16, 48), F16)
    a, b, out = whole[:, :16], whole[:, 16:32], whole[:, 32:]
    before = out.copy()
    gemm(a, b, out=out, bias=out, device=device)
    assert gemm_error(out, a, b, bias=before) <= 1


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201"])
def test_no_kernel_depends_on_wave_order_or_on_bounds_of_the_scalar_offset(arch):
    random = seeded()
    a, b = normal(random, (264, 200), F16), normal(random, (136, 200), F16).T
    # The other tests have each target's own rule.
    device = rocke.open_emulator(arch, seed=7, check_scalar_offset=not arch.startswith("gfx9"))
    for config in shipped(device, 2):
        check(a, b, nans((264, 136), F16), device, config)
