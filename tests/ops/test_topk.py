"""The largest elements of each row."""

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, normal, strided
from rocke import ops, reference

F32 = np.float32


def assert_topk(x, k, **how):
    values, indices = ops.topk(x, k, **how)
    wanted_values, wanted = reference.topk(x, k)
    assert (values.dtype, indices.dtype) == (x.dtype, np.int64)
    assert np.array_equal(indices, wanted)
    assert values.tobytes() == wanted_values.tobytes()


def test_nan_is_largest_and_the_first_of_equals_comes_first(device):
    x = np.array([0.0, -np.inf, 2, np.nan, -0.0, 2, -np.nan, np.inf, 0.0], F32)
    assert ops.topk(x, 9, device=device)[1].tolist() == [3, 6, 7, 2, 5, 0, 4, 8, 1]
    assert_topk(x, 7, device=device)
    assert ops.topk(x, 0, device=device)[0].shape == (0,)


@pytest.mark.parametrize(
    ("length", "k", "dtype", "threads"),
    [(20000, 50, F32, 64), (5001, 600, BF16, 1024), (130, 130, F16, 256), (3000, 1, F32, 64)],
)
def test_any_k_of_random_equal_and_sorted_rows(device, length, k, dtype, threads):
    x = strided(normal(np.random.default_rng(k), (4, length), dtype))
    x[1], x[2], x[3] = -np.inf, np.sort(x[2].astype(F32)), np.round(x[3].astype(F32))
    assert_topk(x, k, device=device, config=f"threads={threads}")


@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint32, np.int64, np.uint64, np.float64, ml_dtypes.float8_e4m3fnuz, bool]
)
def test_every_bit_pattern_of_other_types(dtype):
    size = np.dtype(dtype).itemsize
    bits = np.random.default_rng(size).integers(0, 2 if dtype is bool else 256, (3, 300, size))
    bits[1, :, :-1], bits[1, :, -1], bits[2, :, 1:] = 0, 0 if dtype is bool else 128, 0
    assert_topk(bits.astype(np.uint8).view(dtype)[..., 0], 70, device="emu:gfx1201")


@pytest.mark.parametrize("strides", [(1, 2, -6), (500, 150, 1)])
def test_any_strides(device, strides):
    x = strided(normal(np.random.default_rng(0), (2, 3, 140), F32), strides, offset=1)
    assert_topk(x, 5, device=device)


@pytest.mark.parametrize(("shape", "k", "message"), [((4,), 5, "k is 5"), ((), 0, "no axes")])
def test_a_bad_call_is_named(shape, k, message):
    with pytest.raises(ValueError, match=message):
        ops.topk(np.ones(shape, F32), k, device="emu:gfx942")
