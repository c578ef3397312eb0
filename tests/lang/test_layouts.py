"""Which layouts tiles get, where conversions stand, and how many runs of a program that takes."""

import re

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.arrays import nans

each_arch = pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90a"])
Halves = rk.Tensor[rk.f16]


def whole(shape, seed=0, dtype=np.float16):
    """Small integers, whose products and sums are exact."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def reruns(kernel, arch, **constants):
    current, values = kernel._specialized(constants)
    return current.native.reruns(arch, values)


def barriers(kernel, arch, **constants):
    """How many there are outside any loop or branch, and how many inside."""
    text = rocke.print_ir(kernel.build(arch, **constants))
    indents = re.findall(r"^( +)sync(?:_lds|_some)?\b", text, re.MULTILINE)
    return indents.count("  "), len(indents) - indents.count("  ")


@rk.kernel
def gemm(a: Halves, b: Halves, c: Halves):
    for row, column in rk.tiles(c.shape, (256, 128)):
        sums = rk.zeros((256, 128))
        for k in range(0, a.shape[1], 64):
            sums = rk.mma(a.load((row, k), (256, 64)), b.load((column, k), (128, 64)).T, sums)
        c.store((row, column), sums)


@each_arch
def test_a_staged_loop_takes_a_survey_a_record_and_one_more_run(arch):
    assert [why for why in reruns(gemm, arch) if why != "setup"] == ["plan", "layouts"]


def test_a_branch_and_a_sum_of_floats_take_no_second_run():
    @rk.kernel
    def summed(x: rk.Tensor[1], out: rk.Tensor[1]):
        total, tile = 0.0, x.load(0, 256)
        for i in range(x.shape[0]):
            if x[i] > 0:
                part = x[i] * 2
                total, tile = total + part, tile * part
        out.store(0, tile + total)

    assert reruns(summed, "gfx942") == []


def test_a_line_of_numbers_that_passes_tiles_along_settles_in_one_run(device):
    @rk.kernel
    def delayed(x: rk.Tensor[2], out: rk.Tensor[2]):
        line = [0.0] * 40
        for i in range(x.shape[0]):
            line = [x[i].load(0, 64), *line[:-1]]
            out[i].store(0, line[-1] + rk.zeros(64))

    x, out = whole((50, 64), 0, np.float32), nans((50, 64), np.float32)
    delayed(x, out, device=device)
    np.testing.assert_array_equal(out, np.pad(x, ((39, 0), (0, 0)))[:50])
    assert reruns(delayed, "gfx942").count("types") == 1


def test_a_long_chain_of_integers_settles_in_a_few_runs(device):
    @rk.kernel
    def delayed(x: rk.Tensor[rk.i32, 1], out: rk.Tensor[rk.i32, 1]):
        line = (0,) * 40
        for i in range(x.shape[0]):
            out[i] = line[-1] // 16
            line = (x[i], *(each + 16 for each in line[:-1]))

    x = np.random.default_rng(0).integers(-99, 99, 50).astype(np.int32)
    out = np.ones_like(x)
    delayed(x, out, device=device)
    np.testing.assert_array_equal(out, np.pad(x, (40, 0))[:50] // 16 + np.minimum(range(50), 39))
    assert len(reruns(delayed, "gfx942")) <= 6


@rk.kernel
def relay(x: Halves, w: Halves, out, rounds: int):
    """Each loop's tile is tied to the next loop's, and only the last has a demand."""
    rk.waves(4)
    rk.stages(0)
    tile = x.load((0, 0), (64, 16))
    for _ in tuple(range(20)):
        for _i in range(rounds):
            tile = 1 - tile
    out.store((0, 0), tile @ w.load((0, 0), (16, 16)).T)


@each_arch
def test_a_demand_passes_through_any_number_of_loops_in_one_run(arch):
    assert reruns(relay, arch) == ["plan", "layouts"]
    assert barriers(relay, arch) == (0, 0)


@rk.kernel
def both_sides(x: Halves, w: Halves, out, rounds: int, COMPUTED: rk.Const[int] = 0):
    """`kept` is the left operand of one product and the right one of another."""
    rk.stages(0)
    kept, sums = x.load((0, 0), (32, 32)), rk.zeros((32, 32))
    for i in range(rounds):
        tile = -kept if COMPUTED else kept
        sums = rk.mma(tile, w.load((32 * i, 0), (32, 32)).T, sums)
        sums = rk.mma(w.load((32 * i, 0), (32, 32)), (-kept if COMPUTED else kept).T, sums)
    out.store((0, 0), sums)


@pytest.mark.parametrize("computed", [0, 1])
def test_a_tile_that_a_loop_wants_in_two_layouts_is_converted_before_it(device, computed):
    x, w, out = whole((32, 32)), whole((64, 32), 1), nans((32, 32), np.float32)
    both_sides(x, w, out, 2, COMPUTED=computed, device=device)
    half = x.astype(float) @ (w[:32] + w[32:]).T * (-1 if computed else 1)
    np.testing.assert_array_equal(out, half + half.T)
    outside, inside = barriers(both_sides, rocke.device(device).arch, COMPUTED=computed)
    assert outside > 0
    assert inside == 0


@rk.kernel
def centred(x: Halves, w: Halves, out, rounds: int):
    rk.stages(0)
    shifts, sums = x.load((0, 0), (64, 64)).sum(axis=1), rk.zeros((64, 64))
    for _outer in range(2):
        for i in range(rounds):
            products = x.load((0, 0), (64, 64)) @ w.load((64 * i, 0), (64, 64)).T
            sums += products - shifts[:, None]
    out.store((0, 0), sums)


def test_a_reductions_result_is_converted_before_the_outermost_loop(device):
    x, w, out = whole((64, 64)), whole((128, 64), 1), nans((64, 64), np.float32)
    centred(x, w, out, 2, device=device)
    wide = x.astype(float)
    expected = wide @ (w[:64] + w[64:]).T - 2 * wide.sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(out, 2 * expected)
    assert barriers(centred, rocke.device(device).arch)[1] == 0


@each_arch
def test_the_demand_in_the_loop_wins_over_an_earlier_one(arch):
    @rk.kernel
    def twice(x: Halves, w: Halves, out, rounds: int):
        rk.stages(0)
        tile = x.load((0, 0), (64, 64))
        sums = w.load((0, 0), (64, 64)) @ tile.T
        for i in range(rounds):
            sums = rk.mma(tile, w.load((64 * i, 0), (64, 64)).T, sums)
            tile = -tile
        out.store((0, 0), sums)

    assert barriers(twice, arch)[1] == 0


@each_arch
def test_a_loops_sums_are_the_next_products_operand_where_they_lie(arch):
    @rk.kernel
    def layers(x: Halves, w: Halves, v: Halves, out):
        rk.stages(0)
        sums = rk.zeros((64, 64))
        for k in range(0, x.shape[1], 64):
            sums = rk.mma(x.load((0, k), (64, 64)), w.load((0, k), (64, 64)).T, sums)
        out.store((0, 0), sums.to(rk.f16) @ v.load((0, 0), (64, 64)).T)

    assert barriers(layers, arch) == (0, 0)


@rk.kernel
def gathers(
    order: rk.Tensor[rk.i32, 1],
    wide: rk.Tensor[2],
    narrow: rk.Tensor[2],
    out: rk.Tensor[2],
    WRITES: rk.Const[int] = 0,
    GATHERED: rk.Const[int] = 0,
):
    for start in range(0, order.shape[0], 64):
        rows = (order[start + rk.arange(64) // 2] if GATHERED else order.load(start, 64)) // 2
        if WRITES:
            order.store(start, rk.zeros(64, rk.i32))
        out.store((start, 0), wide[rows[:, None], rk.arange(128)])
        out.store((start, 128), narrow[rows[:, None], rk.arange(16)])


@pytest.mark.parametrize("gathered", [0, 1])
@pytest.mark.parametrize("writes", [0, 1])
def test_indices_for_two_gathers_are_read_twice_unless_they_change(device, writes, gathered):
    order = np.random.default_rng(0).integers(0, 100, 128).astype(np.int32)
    rows = (order.reshape(2, 64)[:, :32].repeat(2) if gathered else order) // 2
    wide, narrow = whole((50, 128), 1, np.float32), whole((50, 16), 2, np.float32)
    out = nans((128, 144), np.float32)
    gathers(order, wide, narrow, out, WRITES=writes, GATHERED=gathered, device=device)
    np.testing.assert_array_equal(out, np.hstack([wide[rows], narrow[rows]]))
    built = gathers.build(rocke.device(device).arch, WRITES=writes, GATHERED=gathered)
    assert (built.lds_bytes > 0) == writes


@rk.kernel
def lines(x: rk.Tensor[2], columns: rk.Tensor[2], rows: rk.Tensor[2]):
    rk.waves(1)
    sums = x.load((0, 0), (16, 48)).cumsum(axis=1).to(x.dtype)
    for i, at in enumerate((0, 5, 13, -1)):
        columns[i].store(0, sums[:, at])
        rows.store((i, 0), sums[at][None, :])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
def test_a_row_or_column_of_a_scan(device, dtype):
    x = whole((16, 48), 0, dtype)
    columns, rows = np.zeros((4, 16), dtype), np.zeros((4, 48), dtype)
    lines(x, columns, rows, device=device)
    np.testing.assert_array_equal(columns, x.cumsum(axis=1)[:, [0, 5, 13, -1]].T)
    np.testing.assert_array_equal(rows, x.cumsum(axis=1)[[0, 5, 13, -1]])


@each_arch
def test_the_last_column_of_a_scan_is_carried_without_lds(arch):
    @rk.kernel
    def running(x: rk.Tensor[2], out: rk.Tensor[2]):
        before = rk.zeros((16, 1))
        for start in range(0, x.shape[1], 64):
            sums = x.load((0, start), (16, 64)).cumsum(axis=1) + before
            out.store((0, start), sums)
            before = sums[:, -1:]

    assert running.build(arch).lds_bytes == 0
