"""Products of any size and type."""

import ml_dtypes
import numpy as np
import pytest

import rocke.lang as rk
from helpers.arrays import nans
from helpers.devices import shuffled


@rk.kernel
def product(
    a: rk.Tensor[2],
    b: rk.Tensor[2],
    c: rk.Tensor[2],
    M: rk.Const[int],
    N: rk.Const[int],
    K: rk.Const[int],
    LOOP: rk.Const[bool] = True,
):
    sums = c.load((0, 0), (M, N))
    for k in range(0, a.shape[1], K) if LOOP else (0, K):
        sums = rk.mma(a.load((0, k), (M, K)), b.load((k, 0), (K, N)), sums)
    c.store((0, 0), sums)


def check(device, tile, dtype, loop=True):
    m, n, k = tile
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape) for shape in ((m, 2 * k), (n, 2 * k)))
    c = np.ones((m, n), np.int32 if dtype == np.int8 else np.float32)
    product(a.astype(dtype), b.astype(dtype).T, c, *tile, loop, device=shuffled(device))
    np.testing.assert_array_equal(c, a @ b.T + 1)


@pytest.mark.parametrize(
    "tile",
    [(1, 64, 64), (64, 1, 32), (1, 1, 1), (4, 8, 16), (16, 16, 16), (3, 24, 10), (64, 80, 80)],
    ids=str,
)
def test_a_product_has_any_size(device, tile):
    check(device, tile, np.float16)


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize(
    "dtype", [np.float32, np.int8, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn], ids=str
)
def test_every_target_multiplies_every_type(device, dtype, loop):
    check(device, (64, 32, 32 if dtype == np.float32 else 128), dtype, loop)


def test_a_product_of_f32_keeps_all_its_bits(device):
    a, b = np.random.default_rng(0).standard_normal((2, 20, 20), np.float32)
    c = np.zeros((20, 20), np.float32)
    product(a, b, c, 20, 20, 10, device=device)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=4e-6)


def test_a_long_sum_of_8_bit_floats_keeps_its_small_terms(device):
    a, b = np.ones((2, 64, 2048), np.float32)
    a[:, 0] = b[:, 0] = 448
    c = np.zeros((64, 64), np.float32)
    fp8 = ml_dtypes.float8_e4m3fn
    product(a.astype(fp8), b.astype(fp8).T, c, 64, 64, 128, device=device)
    np.testing.assert_allclose(c, 448**2 + 2047, atol=128)


def test_padding_brings_no_nan_into_a_product(device):
    a, b = nans((2, 32, 32), np.float16)
    a[:5, :7] = b[:7, :3] = 1
    c = np.zeros((5, 3), np.float32)

    @rk.kernel
    def corner(a: rk.Tensor[2], b: rk.Tensor[2], c: rk.Tensor[2]):
        c.store((0, 0), a.load((0, 0), (5, 7)) @ b.load((0, 0), (7, 3)))

    corner(a, b, c, device=device)
    assert (c == 7).all()
