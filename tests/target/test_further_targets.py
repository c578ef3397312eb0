"""A GPU of a known family is one row of the target table, and every family of kernels serves it."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, normal
from rocke import ops, reference


@pytest.mark.parametrize(("arch", "dtype"), [("gfx90a", BF16), ("gfx1100", F16), ("gfx1200", BF16)])
def test_each_family_is_right(arch, dtype):
    random, device = np.random.default_rng(0), f"emu:{arch}"

    def arrays(*shapes):
        return [normal(random, shape, dtype) for shape in shapes]

    a, b = arrays((40, 72), (72, 24))
    assert reference.gemm_error(ops.gemm(a, b, device=device), a, b) <= 1
    assert reference.softmax_error(ops.softmax(a, device=device), a) <= 1
    q, k, v = arrays(*[(1, 20, 1, 32)] * 3)
    assert reference.attention_error(ops.attention(q, k, v, device=device), q, k, v) <= 1
    x, w = arrays((1, 6, 6, 16), (16, 3, 3, 16))
    assert reference.conv_error(ops.conv2d(x, w, device=device), reference.conv, x, w) <= 1
