"""Control flow that only some of a workgroup's threads take."""

import numpy as np
import pytest

import rocke.lang as rk


def copy_one(x, out, i):
    if i >= 40:
        return
    if i % 2 == 0:
        out[i] = x[i]
        return None
    out[i] = -x[i]


@rk.kernel
def returning(x, out):
    block, thread = rk.grid(3), rk.thread_id()
    if block == 2:
        return
    copy_one(x, out[block], thread)
    total = x.load(0, 256).sum()
    if thread != 50:
        return
    out[block, thread] = total


def test_a_kernel_and_its_helpers_return_early(device):
    x, out = np.arange(256, dtype=np.int32), np.zeros((3, 256), np.int32)
    returning(x, out, device=device)
    row = np.where(x < 40, x * (-1) ** x, 0) + (x == 50) * x.sum()
    np.testing.assert_array_equal(out, [row, row, 0 * row])


def store(x, out, tile):
    out.store(0, tile)
    return tile


def scatter(x, out, tile):
    out[rk.arange(256)] = tile
    return tile


def atomic(x, out, tile):
    out.atomic_add(rk.arange(256), tile)
    return tile


def shared_store(x, out, tile):
    rk.shared(256, rk.i32).store(tile)
    return tile


def printed(x, out, tile):
    print(tile)
    return tile


def load(x, out, tile):
    return x.load(256, 256)


def gather(x, out, tile):
    return x[tile]


def shared_load(x, out, tile):
    return rk.shared(256, rk.i32).load()


def reduction(x, out, tile):
    return tile + tile.sum()


WORKS = [store, scatter, atomic, shared_store, printed, load, gather, shared_load, reduction]


def under(work):
    @rk.kernel
    def kernel(x: rk.Tensor[rk.i32, 1], out: rk.Tensor[rk.i32, 1], n: int, HOW: rk.Const[int]):
        tile, wave, thread = x.load(0, 256), rk.wave_id(), rk.thread_id()
        if HOW == 0:
            for _ in range(wave, n, 4):
                tile = work(x, out, tile)
        elif HOW == 1:
            while wave < n:
                tile, wave = work(x, out, tile), wave + 4
        elif (thread == 0, thread < n, wave == 0, wave == n, tile.max() > n, thread >= 0)[HOW - 2]:
            tile = work(x, out, tile)
        x[rk.thread_id()] = tile.registers()[0]

    return kernel


@pytest.mark.parametrize("work", WORKS)
@pytest.mark.parametrize("how", range(6))
def test_work_on_part_of_a_tile_is_refused(work, how):
    with pytest.raises(ValueError, match=r"test_threads.py:\d+: this needs every thread"):
        under(work).build("gfx942", HOW=how)


@pytest.mark.parametrize("work", WORKS)
def test_a_condition_on_a_reduction_is_the_same_in_all_waves(work):
    under(work).build("gfx942", HOW=6)


def test_a_reduction_within_one_wave_needs_all_its_lanes():
    @rk.kernel
    def kernel(x: rk.Tensor[1]):
        rk.waves(1)
        tile = x.load(0, 64)
        if rk.thread_id() == 0:
            x[0] = tile.sum()

    with pytest.raises(ValueError, match="needs every thread"):
        kernel.build("gfx942")


@rk.kernel
def enough(x, a, b, c, d, n: int):
    total = x.load(0, 256).sum(keepdims=True)
    if rk.thread_id() == 0 and n > 0:
        a.store(0, total)
    if rk.thread_id() < 16:
        b.atomic_add(rk.arange(16), x.load(0, 16))
    for i in range(rk.wave_id(), n, 4):
        part = x.load(i * 32, 32)
        c.store(i * 32, part - part.min())
    if rk.thread_id() < n:
        d[rk.thread_id()] = x.load(0, rk.thread_count()).registers()[0]


def test_threads_that_hold_a_whole_tile_may_work_on_it(device):
    x, out = np.arange(256, dtype=np.int32), np.zeros((4, 256), np.int32)
    enough(x, *out, 8, device=device)
    np.testing.assert_array_equal(out, [(x == 0) * x.sum(), x * (x < 16), x % 32, x * (x < 8)])


@rk.kernel
def first_sums(x, out, wanted: rk.i32):
    for i in range(x.shape[0] // 64):
        sums = x.load((i * 64, 0), (64, 64)).sum(0)
        rk.sync()
        if i < wanted:
            out[i].store(0, sums)


def test_a_sum_that_only_a_branch_uses_is_read_before_the_next_round_overwrites_it(device):
    x, out = np.arange(256 * 64, dtype=np.int32).reshape(256, 64), np.zeros((4, 64), np.int32)
    first_sums(x, out, 3, device=device)
    np.testing.assert_array_equal(out, [*x.reshape(4, 64, 64).sum(1)[:3], [0] * 64])
