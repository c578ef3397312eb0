"""Reads and writes by tiles of indices."""

import re

import numpy as np
import pytest

import rocke.lang as rk
from helpers.devices import shuffled


@rk.kernel
def gather(x, rows, columns, out, batch: int):
    out.store((0, 0), x[batch][rows.load((0, 0), (24, 40)), columns.load(0, 40)])


@pytest.mark.parametrize(
    ("shape", "batch", "index"),
    [((2, 5, 7), 1, "i4"), ((2, 5, 7), 1, "i8"), ((2, 5, 7), 2, "i4"), ((2, 0, 7), 1, "i4")],
)
def test_a_gather_reads_zero_outside(device, shape, batch, index):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape).astype(np.float32)[:, ::-1]
    rows, columns = rng.integers(-2, 7, (24, 40), index), rng.integers(-2, 9, 40, index)
    rows[0, 0], columns[1] = np.iinfo(index).min, np.iinfo(index).max - 2**31 + 1
    out = np.full((24, 40), np.nan, np.float32)
    gather(x, rows, columns, out, batch, device=device)
    padded = np.zeros((3, 10, 10), np.float32)
    padded[:2, : shape[1], :7] = x
    np.testing.assert_array_equal(out, padded[batch][rows.clip(-1, 9), columns.clip(-1, 9)])


def test_the_loads_of_a_gather_share_one_branch():
    @rk.kernel
    def kernel(x: rk.Tensor[rk.f32, 1], out: rk.Tensor[rk.f32, 1]):
        out.store(0, x[rk.arange(4096) * 3])

    assert len(re.findall(r"\bif\b", str(kernel.build("gfx942")))) == 1


@rk.kernel
def own_halves(x):
    i = rk.arange(1024)
    mine = rk.where(i < 8, rk.grid(2) * 8 + 7 - i, -1)
    x[mine] = x[mine] + 1


def test_a_skipped_element_of_a_written_tensor_is_not_read(device):
    x = np.arange(16, dtype=np.int32)
    own_halves(x, device=shuffled(device))
    np.testing.assert_array_equal(x, np.arange(16) + 1)


@rk.kernel
def through_a_buffer(x, order, out):
    buffer = rk.shared((16, 64), x.dtype)
    rows, places = rk.arange(16)[:, None], order.load(0, 64)
    buffer[rows, places] = x.load((0, 0), (16, 64))
    out[0].store((0, 0), buffer.load())
    buffer[15 - rows, rk.where(places < 8, places, -1)] = 1
    out[1].store((0, 0), buffer[rows, 65 - rk.arange(64)])


@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_a_shared_buffer_takes_tiles_of_indices_in_program_order(device, dtype):
    order = np.random.default_rng(1).permutation(64).astype(np.int32)
    x, out = np.arange(1024).reshape(16, 64).astype(dtype), np.zeros((2, 16, 64), dtype)
    through_a_buffer(x, order, out, device=shuffled(device))
    expected = np.zeros((16, 66), dtype)
    expected[:, order] = x
    np.testing.assert_array_equal(out[0], expected[:, :64])
    expected[:, :8] = 1
    np.testing.assert_array_equal(out[1], expected[:, 65:1:-1])
