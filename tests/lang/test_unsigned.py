"""Unsigned values and tiles give what NumPy gives."""

import numpy as np
import pytest

import rocke.lang as rk
from helpers.devices import skip_unless_served

TYPES = {"u8": np.uint8, "u16": np.uint16, "u32": np.uint32, "u64": np.uint64}


@pytest.fixture(params=["llvm", "direct"])
def on(request, device):
    skip_unless_served(device, request.param)
    return {"device": device, "codegen": request.param}


def arithmetic(a, b, bits, minimum=rk.minimum, maximum=rk.maximum, where=rk.where):
    return [
        *(a + b, a - b, a * b, -a, ~a, abs(a), a // b, a % b, a // 7, a % 200, a // 4),
        *(a >> 3, a >> (b % bits), a << (b % bits), a < b, a > b, a >= 130, a <= b, a == 255),
        *(minimum(a, b), maximum(a, 200), where(a > b, a, 3) // 2),
    ]


def operands(dtype):
    rng = np.random.default_rng(0)
    most = np.iinfo(dtype).max
    a, b = rng.integers(0, most, (2, 64), dtype, endpoint=True)
    a[:4], b[:4] = [most, most, 255, 0], [0, 1, most, most]
    b[32:] >>= dtype(4 * a.itemsize)
    return a, b


@rk.kernel
def operated(x, y, out, TYPE: rk.Const[rk.DType], TILES: rk.Const[bool]):
    i = rk.arange(64) if TILES else rk.thread_id()
    a, b = x[i].to(TYPE), y[i].to(TYPE)
    for row, result in enumerate(arithmetic(a, b, a.dtype.bits)):
        out[row, i] = result


@pytest.mark.parametrize(
    ("name", "tiles"), [("u8", True), ("u16", False), ("u32", True), ("u64", False)]
)
def test_arithmetic_wraps_and_has_no_sign(on, name, tiles):
    a, b = operands(TYPES[name])
    with np.errstate(divide="ignore"):
        wanted = np.array(
            arithmetic(a, b, 8 * a.itemsize, np.minimum, np.maximum, np.where), np.uint64
        )
    out = np.zeros_like(wanted)
    operated(a, b, out, getattr(rk, name), tiles, **on)
    np.testing.assert_array_equal(out, wanted)


@rk.kernel
def carried(x, out, reals, rounds: int, TYPE: rk.Const[rk.DType]):
    tile = x.load(0, 64).to(TYPE)
    state, one = tile, tile[0]
    for _ in range(rounds):
        state, one = state * 5 ^ state >> 1, one // 3 * 2
    out[0].store(0, state)
    out[1].store(0, rk.concatenate([tile[::-2], tile.reshape(2, 32).max(axis=0)]) // 2)
    out[2, 0], out[2, 1], out[2, 2] = one, tile.max(), tile.sum()
    out[3].store(0, (tile.to(rk.f64) / 2).to(TYPE))
    out[4].store(0, tile.to(rk.i8, saturate=True))
    out[5].store(0, ((tile.to(rk.f32) - 100) * 2).to(TYPE, saturate=True))
    reals.store(0, tile.to(rk.f32))


@pytest.mark.parametrize("name", TYPES)
def test_the_type_lasts_through_loops_views_reductions_and_conversions(on, name):
    dtype = TYPES[name]
    x = operands(dtype)[0]
    out, reals = np.zeros((6, 64), np.uint64), np.zeros(64, np.float32)
    carried(x, out, reals, 2, getattr(rk, name), **on)
    state = x
    for _ in range(2):
        state = state * 5 ^ state >> 1
    total = x.sum(dtype=np.promote_types(dtype, np.uint32))
    doubled = (x.astype(np.float32) - 100) * 2
    assert out.tolist() == [
        state.tolist(),
        (np.concatenate([x[::-2], x.reshape(2, 32).max(0)]) // 2).tolist(),
        [x[0] // 3 * 2 // 3 * 2, x.max(), total] + [0] * 61,
        (x / 2).astype(dtype).tolist(),
        np.minimum(x, 127).tolist(),
        [min(max(int(v), 0), np.iinfo(dtype).max) for v in doubled],
    ]
    np.testing.assert_array_equal(reals, x.astype(np.float32))


@rk.kernel
def typed(small, middle, large, out):
    assert small.dtype == rk.i32 and small.dtype == rk.u8 and small[0].dtype == rk.i32
    assert middle.load(0, 4).dtype == rk.i64 and middle[0].to(middle.dtype).dtype == rk.i64
    assert large.dtype == rk.u64 and large.load(0, 4).dtype == rk.u64
    word = rk.f32(-2).bitcast(rk.u32)
    assert (word + rk.u8(1)).dtype == rk.u32 and (word + rk.thread_id()).dtype == rk.i64
    assert (word >> rk.arange(4)).dtype == rk.u32 and (rk.u8(1) * rk.i32(1)).dtype == rk.i32
    out.store(0, large.load(0, 4) * 0x9E3779B97F4A7C15 >> 33)
    out[4], out[5] = word >> 28, small[word]
    print(word, large[0])


def test_tensors_load_as_documented_and_types_mix_as_in_numpy(device, capsys):
    large, out = np.uint64([2**64 - 1, 1, 2, 2**63]), np.ones(6, np.int64)
    typed(np.ones(4, np.uint8), np.ones(4, np.uint32), large, out, device=device)
    assert out.tolist() == [*(large * 0x9E3779B97F4A7C15 >> 33).tolist(), 12, 0]
    assert capsys.readouterr().out.split() == [str(0xC0000000), str(2**64 - 1)]


def test_what_has_no_unsigned_meaning_is_refused():
    @rk.kernel
    def negative(x: rk.Tensor[rk.i32, 1]):
        x[0] = x[0].to(rk.u32) < -1

    @rk.kernel
    def mixed(x: rk.Tensor[rk.i32, 1]):
        x[0] = x[0].to(rk.u64) + x[1]

    with pytest.raises(ValueError, match="-1 does not fit in u32"):
        negative.build("gfx942")
    with pytest.raises(TypeError, match="both u64 and i32, and neither holds the other"):
        mixed.build("gfx942")
