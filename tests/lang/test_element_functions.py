"""clamp, log1p, expm1, and single ops on whole tiles."""

import numpy as np
import pytest

import rocke.lang as rk


@rk.kernel
def clamped(x, low, high, out):
    tile, lows, highs = x.load(0, 256), low.load(0, 256), high.load(0, 256)
    out[0].store(0, rk.clamp(tile, lows, highs))
    out[1].store(0, rk.clamp(tile, -1, 2))
    out[2].store(0, rk.clamp(tile, None, highs))
    out[3].store(0, rk.clamp(tile, rk.clamp(5, 0, 1), None))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_clamp_is_numpys_clip(device, dtype):
    values = [-3, -1, 0, 5] + [np.nan, np.inf] * (dtype == np.float32)
    x, low, high = np.array(np.meshgrid(values, values, values), dtype).reshape(3, -1)
    out = np.zeros((4, len(x)), dtype)
    clamped(x, low, high, out, device=device)
    expected = [x.clip(low, high), x.clip(-1, 2), x.clip(None, high), x.clip(1, None)]
    np.testing.assert_array_equal(out, expected)


@rk.kernel
def near_zero(x, out):
    for start in rk.tiles(x.shape[0], 1024):
        out[0].store(start, rk.log1p(x.load(start, 1024)))
        out[1].store(start, rk.expm1(x.load(start, 1024)))


def test_log1p_and_expm1_keep_their_digits_near_zero(device):
    sizes = np.concatenate([np.geomspace(1e-37, 3e38, 2000), np.linspace(0, 4, 2001), [np.inf]])
    x = np.float32([*sizes, *-sizes, np.nan])
    out = np.zeros((2, len(x)), np.float32)
    near_zero(x, out, device=device)
    with np.errstate(all="ignore"):
        logarithm, power = np.float32([np.log1p(np.float64(x)), np.expm1(np.float64(x))])
    np.testing.assert_allclose(out[0], logarithm, rtol=1e-6)
    np.testing.assert_allclose(out[1, x < 4], power[x < 4], rtol=1e-6)
    np.testing.assert_allclose(out[1], power, rtol=1e-5)  # as exp, it loses a unit for each of |x|
    assert (np.signbit(out[:, x == 0]) == [False, True]).all()


@rk.kernel
def by_single_ops(x, out):
    tile = x.load((0, 0), (4, 256))
    out[0].store((0, 0), rk.op.popcount(tile))
    out[1].store((0, 0), rk.op.mul_hi(tile, rk.arange(256)))
    out[2].store((0, 0), rk.op.udiv(tile, 7))
    power = rk.op.uitofp(1 << (tile & 7), result=rk.f32)
    out[3].store((0, 0), (rk.op.rcp(power) * 128).to(rk.i32))


def test_an_op_of_single_numbers_takes_whole_tiles(device):
    x = np.random.default_rng(0).integers(0, 2**32, (4, 256))
    out = np.zeros((4, 4, 256), np.int32)
    by_single_ops(x.astype(np.int32), out, device=device)
    ones = sum(x >> bit & 1 for bit in range(32))
    np.testing.assert_array_equal(out, [ones, x * np.arange(256) >> 32, x // 7, 128 >> (x & 7)])


def test_an_op_between_lanes_takes_no_tile():
    @rk.kernel
    def wrong(x: rk.Tensor[rk.i32, 1]):
        x.store(0, rk.op.shuffle(x.load(0, 64), 0))

    with pytest.raises(TypeError, match="shuffle is no function of single numbers"):
        wrong.build("gfx942")
