"""Gathered, shifted, masked and streamed tiles."""

import re

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.arrays import nans
from helpers.devices import shuffled, skip_unless_served

X = np.arange(40 * 24, dtype=np.float32).reshape(40, 24)


def taken(x, rows, columns):
    rows, columns = np.broadcast_arrays(rows, columns)
    inside = (rows >= 0) & (rows < x.shape[0]) & (columns >= 0) & (columns < x.shape[1])
    return np.where(inside, x[rows * inside, columns * inside], 0)


@rk.kernel
def gather(x: rk.Tensor[2], picks: rk.Tensor[1], out: rk.Tensor[2], at: int, HOW: rk.Const[str]):
    rows, columns = picks.load(0, 32), rk.arange(32) + 4 * at - 4
    if HOW == "rows":
        tile = x[rows[:, None], columns]
    elif HOW == "turned":
        tile = x[rows, columns[:, None]].T
    elif HOW == "counted":
        tile = x[at + rk.arange(32)[:, None], columns]
    else:
        tile = x.T[columns[:, None], at + rk.arange(32)].T
    out.store((0, 0), tile)


@pytest.mark.parametrize("how", ["rows", "turned", "counted", "both"])
@pytest.mark.parametrize("step", [1, -1])
def test_tiles_of_indices_gather_runs(device, how, step):
    picks = np.random.default_rng(0).integers(-5, 45, 32)
    picks[0] = 2**32
    for at in (-2, 1, 3):
        out = nans((32, 32), np.float32)
        gather(X[::step], picks, out, at, how, device=device)
        rows = picks if how in ("rows", "turned") else at + np.arange(32)
        wanted = taken(X[::step], rows[:, None], np.arange(32) + 4 * at - 4)
        np.testing.assert_array_equal(out, wanted)


def test_a_gather_of_runs_is_wide():
    text = rocke.print_ir(gather.build("gfx942", picks="i32:u:4", HOW="rows"))
    assert set(re.findall(r"= load .* : (\w+) @", text)) == {"f32x4"}


@rk.kernel
def shifted(x: rk.Tensor[2], out: rk.Tensor[2], down: int, across: int):
    out.store((0, 0), x.load((down, across), (32, 32)))


def test_a_tile_may_start_anywhere_around_its_tensor(device):
    for down, across in [(-1, -3), (-32, 0), (0, -33), (-(2**31), 2), (9, -(2**31)), (35, 20)]:
        out = nans((32, 32), np.float32)
        shifted(X, out, down, across, device=device)
        wanted = taken(X, down + np.arange(32)[:, None], across + np.arange(32))
        np.testing.assert_array_equal(out, wanted)


def test_a_shifted_load_has_no_branch_where_descriptors_check_bounds():
    assert " if " not in rocke.print_ir(shifted.build("gfx942"))


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
@pytest.mark.parametrize("kind", ["elements", "rows", "columns", "none"])
def test_a_store_leaves_what_its_mask_excludes(device, kind, codegen):
    skip_unless_served(device, codegen)

    @rk.kernel
    def masked(x: rk.Tensor[2], out: rk.Tensor[2], KIND: rk.Const[str]):
        tile = x.load((0, 0), (64, 32), cache="stream")
        masks = (tile % 11 > 2, rk.arange(64)[:, None] % 3 == 0, rk.arange(32) < 7, x[0, 0] > 0)
        for name, mask in zip(("elements", "rows", "columns", "none"), masks):
            if name == KIND:
                out.store((0, 0), tile, mask=mask, cache="stream" if KIND == "rows" else None)

    out = nans(X.shape, np.float32)
    masked(X, out, kind, device=shuffled(device), codegen=codegen)
    masks = {
        "elements": X % 11 > 2,
        "rows": np.arange(40)[:, None] % 3 == 0,
        "columns": np.arange(24) < 7,
        "none": False,
    }
    np.testing.assert_array_equal(out, np.where(masks[kind], X, np.nan))


def test_a_cache_hint_is_honoured_or_refused():
    @rk.kernel
    def copy(x: rk.Tensor[1], out: rk.Tensor[1], CACHE: rk.Const[str]):
        out.store(0, x.load(0, 1024, cache=CACHE), cache=CACHE)

    text = rocke.print_ir(copy.build("gfx942", CACHE="stream"))
    assert "load_once" in text and "store_once" in text
    with pytest.raises(ValueError, match='cache is None, or "stream"'):
        copy.build("gfx942", CACHE="keep")


def test_a_loop_that_loads_a_round_ahead_reads_nothing_after_its_last(device):
    @rk.kernel
    def total(x: rk.Tensor[2], out: rk.Tensor[1], end: int):
        sums = rk.zeros(24)
        for row in range(end - 1, -1, -1):
            sums = sums * 0.5 + x[row].load(0, 24)
        out.store(0, sums)

    for end in (0, 1, 5):
        out = nans(24, np.float32)
        total(X, out, end, device=device)
        np.testing.assert_array_equal(out, 0.5 ** np.arange(end) @ X[:end])
