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
