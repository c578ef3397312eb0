"""Running sums."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from rocke import ops, reference

F32 = np.float32


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "config"),
    [
        ((3, 5000), -1, F32, None),
        ((9001,), 0, BF16, "lanes=128 split=5"),
        ((2, 333, 40), 1, F16, None),
        ((700, 3), 0, np.float64, "lanes=4 down=yes split=64"),
        ((300, 1), 1, F32, None),
    ],
)
def test_floats_match_float64(device, shape, axis, dtype, config):
    x, out = strided(normal(np.random.default_rng(0), shape, dtype)), nans(shape, dtype)
    ops.cumsum(x, axis, out=out, device=device, config=config)
    assert reference.cumsum_error(out, x, axis) <= 1
    assert reference.cumsum_error((out - x).astype(dtype), x, axis) > 1
    ops.cumsum(x, axis, out=x, device=device, config=config)
    assert x.tobytes() == out.tobytes() and only_wrote_inside(out)


@pytest.mark.parametrize("axis", range(3))
def test_any_strides(device, axis):
    random = np.random.default_rng(axis)
    x = scattered(random, normal(random, (5, 19, 12), F32))
    out = scattered(random, np.full(x.shape, np.nan, F32))
    ops.cumsum(x, axis, out=out, device=device)
    assert reference.cumsum_error(out, x, axis) <= 1 and only_wrote_inside(out)


def test_batch_invariant_sums_have_the_bits_of_their_line_alone(device):
    x = normal(np.random.default_rng(2), (1100, 40), F32)
    with rocke.batch_invariant():
        together, alone = (ops.cumsum(each, 0, device=device) for each in (x, x[:, 7:8].copy()))
        with pytest.raises(ValueError, match="batch-invariant"):
            ops.cumsum(x, 0, device=device, config="lanes=64")
    assert together[:, 7].tobytes() == alone.tobytes()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.uint64])
def test_integers_are_summed_as_numpy_does(dtype):
    x = np.random.default_rng(1).integers(-(2**63), 2**63, (2, 600))
    x = x > 0 if dtype is bool else x.astype(dtype)
    how = {"device": "emu:gfx942", "config": "lanes=16 split=3"}
    sums = ops.cumsum(x, **how)
    assert sums.dtype == x.cumsum(1).dtype and np.array_equal(sums, x.cumsum(1))
    assert np.array_equal(ops.cumsum(x, out_dtype=np.int32, **how), sums.astype(np.int32))


def test_sums_are_wider_than_their_elements_and_nan_goes_only_forward(device):
    ones = np.ones(3000, ml_dtypes.float8_e5m2)
    assert np.array_equal(ops.cumsum(ones, device=device), np.arange(1, 3001, dtype=F32))
    x = np.ones((2, 5000), F32)
    x[0, 2500], x[1, 100] = np.nan, np.inf
    assert np.array_equal(ops.cumsum(x, device=device), x.cumsum(1), equal_nan=True)
    assert ops.cumsum(x[:, :0], device=device).shape == (2, 0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"axis": 2}, "no axis 2"),
        ({"axis": None}, "flatten x first"),
        ({"out_dtype": "i32"}, "are floats"),
        ({"config": "lanes=3"}, "lanes"),
    ],
)
def test_a_bad_call_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.cumsum(np.ones((2, 3), F32), **keywords, device="emu:gfx942")
