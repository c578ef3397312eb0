"""A tile is divided by what many of its elements share."""

import numpy as np
import pytest

import rocke.lang as rk
from helpers.devices import skip_unless_served

pytestmark = pytest.mark.parametrize("codegen", ["llvm", "direct"])


@rk.kernel
def by_rows(x, y, out):
    for row, column in rk.tiles(x.shape, (16, 64)):
        out.store((row, column), x.load((row, column), (16, 64)) / y.load(row, 16)[:, None])


def test_a_shared_reciprocal_gives_the_rounded_quotient(device, codegen):
    skip_unless_served(device, codegen)
    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 2**32, n, np.uint32).view(np.float32) for n in ((256, 256), 256))
    ends = np.float32([0, 1, 3, 1e-45, 1e-39, 2 - 2**-23, np.finfo(np.float32).max, np.inf, np.nan])
    x[:, :18] = y[:18] = np.concatenate([ends, -ends])
    out = np.zeros_like(x)
    by_rows(x, y, out, device=device, codegen=codegen)
    with np.errstate(all="ignore"):
        wanted = x / y[:, None]
    tiny = (abs(wanted) < 2.0**-100) & (x != 0)
    np.testing.assert_array_equal(out[~tiny], wanted[~tiny])
    np.testing.assert_array_max_ulp(out[tiny], wanted[tiny], 2)
    np.testing.assert_array_equal(
        np.signbit(out) | np.isnan(out), np.signbit(wanted) | np.isnan(out)
    )


@rk.kernel
def by_constants(x, out):
    tile = x.load(0, 64)
    for i, divisor in enumerate((3, 7, 100, -5)):
        out[i, 0].store(0, tile // divisor)
        out[i, 1].store(0, tile % divisor)


def test_integers_are_rounded_down(device, codegen):
    skip_unless_served(device, codegen)
    x = np.int32([-(2**31), 2**31 - 1, *range(-31, 31)])
    out = np.zeros((4, 2, 64), np.int32)
    by_constants(x, out, device=device, codegen=codegen)
    np.testing.assert_array_equal(out, [np.divmod(x, divisor) for divisor in (3, 7, 100, -5)])
