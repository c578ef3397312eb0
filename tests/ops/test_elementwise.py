"""Functions of each element, casts, permutations and rotary embedding."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from rocke import ops, reference
from rocke.catalogue.elementwise import BINARY, GATES, UNARY

F32 = np.dtype(np.float32)


def test_every_function(device):
    random = np.random.default_rng(0)
    x, y = normal(random, (2, 400), F32) * np.geomspace(1e-3, 20, 400, dtype=F32)
    x[:3] = np.nan, 0, -0.0
    for function in (*UNARY, *BINARY, *GATES):
        other = None if function in UNARY else y
        result = ops.elementwise(function, x, other, device=device)
        assert reference.elementwise_error(result, function, x, other) <= 1, function
        assert reference.elementwise_error(result * 1.0001, function, x, other) > 1, function


@pytest.mark.parametrize("seed", range(4))
def test_random_broadcasts(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    shape = (*random.integers(1, 5, seed + 1), int(random.choice([3, 16, 40])))
    x, y = (
        scattered(random, normal(random, np.where(random.random(len(shape)) < p, 1, shape), dtype))
        for p, dtype in ((0, F16), (0.5, BF16))
    )
    out = scattered(random, np.full(shape, np.nan, F32), aligned=seed < 2)
    ops.sub(x, y, out=out, device=device)
    assert reference.elementwise_error(out, "sub", x, y) <= 1
    assert only_wrote_inside(out)


def test_halves_numbers_and_a_long_odd_array_in_place(device):
    x = normal(np.random.default_rng(1), (3, 96), BF16)
    assert reference.elementwise_error(ops.swiglu(x, device=device), "swiglu", x) <= 1
    long = strided(np.arange(70_001, dtype=F32))
    assert np.array_equal(ops.mul(long, 2, out=long, device=device), np.arange(70_001) * 2)
    assert ops.elementwise("neg", np.array(2, F32), device=device) == -2


def test_bfloat16_rounds_to_nearest_even(device):
    x = np.uint32([0x3F808000, 0x3F80C000, 0x3F818000, 0x7F800001]).view(F32)
    result = ops.cast(x, BF16, device=device)
    assert result[:3].view(np.uint16).tolist() == [0x3F80, 0x3F81, 0x3F82]
    assert np.isnan(result[3])


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_every_byte_of_each_fp8(device, name):
    dtype = getattr(ml_dtypes, f"float8_{name}")
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = codes.astype(F32)
    np.testing.assert_array_equal(ops.cast(codes, F32, device=device), values)
    finite = np.sort(values[np.isfinite(values)])
    x = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, np.float32([-1e-10, -0.0])])
    for saturate in (False, True):
        result = ops.cast(x, dtype, saturate=saturate, device=device)
        np.testing.assert_array_equal(result.view(np.uint8), x.astype(dtype).view(np.uint8))
    x[0] = 1e9
    assert ops.cast(x, dtype, saturate=True, device=device)[0] == finite[-1]
    assert not np.isfinite(ops.cast(x, dtype, device=device)[0])


def test_casts_of_integers(device):
    x = np.float32([-1e30, -1.9, 0, 2.9, 300, 1e30, np.nan, 0.5])
    assert ops.cast(x, "uint8", device=device).tolist() == [0, 0, 0, 2, 255, 255, 0, 0]
    assert ops.cast(x, "int32", device=device).tolist() == [
        -(2**31),
        -1,
        0,
        2,
        300,
        2**31 - 1,
        0,
        0,
    ]
    assert np.array_equal(ops.cast(x, "bool", device=device), x != 0)
    for source, to in (("uint8", "float16"), ("int64", "int8"), ("int32", "float64")):
        whole = np.array([0, 1, 200, 255, -3]).astype(source)
        assert np.array_equal(ops.cast(whole, to, device=device), whole.astype(to))


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"])
def test_every_code_of_the_smallest_floats(device, name):
    dtype = getattr(ml_dtypes, name)
    codes = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    assert ops.cast(codes, F32, device=device).tobytes() == codes.astype(F32).tobytes()
    values = np.sort(codes.astype(F32))
    ends = np.float32([1e9, -np.inf, np.nan, -np.nan, -1e-10])
    x = np.concatenate([values, (values[1:] + values[:-1]) / 2, ends])
    assert ops.cast(x, dtype, device=device).tobytes() == x.astype(dtype).tobytes()


@pytest.mark.parametrize(("dtype", "low"), [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)])
def test_casts_of_4_bit_integers(device, dtype, low):
    every = np.arange(low, low + 16)
    assert np.array_equal(ops.cast(every.astype(dtype), F32, device=device), every)
    whole = np.arange(-20, 20)
    within = whole.clip(low, low + 15).astype(dtype)
    assert ops.cast(whole.astype(F32), dtype, device=device).tobytes() == within.tobytes()
    assert ops.cast(whole, dtype, device=device).tobytes() == whole.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("source", "to"), [("int32", "int8"), ("int8", "uint32"), ("uint32", "int32")]
)
def test_integers_saturate_on_request(device, source, to):
    x = np.array([np.iinfo(source).min, 0, 100, np.iinfo(source).max], source)
    within = x.astype(np.int64).clip(np.iinfo(to).min, np.iinfo(to).max)
    assert np.array_equal(ops.cast(x, to, saturate=True, device=device), within)


def test_a_cast_rounds_once(device):
    """Each number is at a tie of the result's type, or nearer to one than float32 can tell."""
    nudges = np.array([-1, 0, 1])
    x = np.outer([1 + 2**-11, -1 - 3 * 2**-11, 65520, 2**-25, 1e300, 1e-300], 1 + nudges * 2**-40)
    x = np.append(x, [np.inf, -np.inf, np.nan])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(ops.cast(x, F16, device=device), x.astype(F16))
    for dtype, power in ((np.int32, 30), (np.int64, 62)):
        low, step = 2**power, 2 ** (power - 7)
        whole = np.outer([1, -1], low + step // 2 + nudges).astype(dtype)
        result = ops.cast(whole, BF16, device=device).astype(np.float64)
        assert np.array_equal(result, np.outer([1, -1], [low, low, low + step]))


def test_axes_may_be_any_sequence_on_the_host():
    x = np.arange(24, dtype=F32).reshape(2, 3, 4)
    for axes in (np.argsort([2, 1, 0]), range(2, -1, -1)):
        assert np.array_equal(ops.permute(x, axes, device="emu:gfx942"), x.T)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((3, 72, 136), (0, 2, 1), np.int16),
        ((67, 2, 45), (2, 1, 0), np.float64),
        ((144, 80), None, np.uint8),
        ((2, 3, 2, 3, 2, 3, 2, 5), (7, 2, 5, 0, 3, 6, 1, 4), np.float32),
        ((5, 4, 3, 16), (2, 0, 1, 3), np.float16),
    ],
)
def test_permutations(device, shape, axes, dtype):
    x = np.random.default_rng(2).integers(0, 250, shape).astype(dtype)
    assert np.array_equal(ops.permute(x, axes, device=device), x.transpose(axes))


def test_transpose_between_awkward_views(device):
    x = strided(normal(np.random.default_rng(3), (70, 90), F16), (-93, 1), offset=1)
    out = nans((90, 70), F16, (72, 1))
    ops.transpose(x, out=out, device=device, config="tile=32x64")
    assert np.array_equal(out, x.T)
    assert only_wrote_inside(out)


@pytest.mark.parametrize(
    ("dtype", "interleaved", "offset"), [(BF16, False, 0), (F16, True, 0), (F32, True, 1)]
)
def test_rotary(device, dtype, interleaved, offset):
    random = np.random.default_rng(4)
    x = strided(normal(random, (2, 5, 3, 48), dtype), offset=offset)
    angles = random.uniform(0, 7, (9, 16))
    tables = np.cos(angles).astype(F32), np.sin(angles).astype(F32)
    positions = np.array([[8, 0, 3, 3, 1], [2, -1, 9, 2**40, 4]])
    for given in (None, positions):
        result = ops.rotary(x, *tables, given, interleaved=interleaved, device=device)
        assert reference.rotary_error(result, x, *tables, given, interleaved=interleaved) <= 1
    assert np.isnan(result[1, 1:4, :, :32].astype(F32)).all()


X = np.ones((4, 2, 7), F16)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ops.add, (X, X[..., :3]), "do not broadcast"),
        (ops.add, (X,), "add takes two operands"),
        (ops.relu, (X, X), "relu takes one operand"),
        (ops.swiglu, (X,), "splits its last axis in halves"),
        (ops.elementwise, ("cosh", X), "must be one of relu"),
        (ops.cast, (X,), "needs a type"),
        (ops.cast, (X, "e8m0"), "float8_e8m0fnu can be copied, but not converted"),
        (ops.cast, (X, "tf32"), "to_tf32"),
        (partial(ops.relu, out_dtype="e8m0"), (X,), "not float8_e8m0fnu"),
        (ops.softmax, (X, None), "one axis, not None"),
        (ops.permute, (X, np.float32([0, 1, 2])), "flat sequence"),
        (ops.permute, (X, (0, 0, 1)), "each of x's 3 axes once"),
        (ops.transpose, (X, 0, 3), "x has 3 axes"),
        (ops.rotary, (X, X[:, 0], X[:, 0]), "only 7 elements to pair"),
        (ops.rotary, (X, X[0, :, :3], X[0, :, :3]), "cos has 2 positions"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(*arguments, device="emu:gfx942")


def test_float64_saturates_to_float32(device):
    out = ops.cast(np.float64([np.inf, -1e39, 0.1, np.nan]), "f32", saturate=True, device=device)
    largest = np.finfo(np.float32).max
    np.testing.assert_array_equal(out, np.float32([largest, -largest, 0.1, np.nan]))


def test_log_and_rsqrt_of_a_subnormal(device):
    x = np.float32([1e-38])
    assert ops.elementwise("log", x, device=device)[0] == pytest.approx(-87.49823, rel=1e-6)
    assert ops.elementwise("rsqrt", x, device=device)[0] == pytest.approx(1e19, rel=1e-6)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [("exp", 5.521e-42), ("sigmoid", 5.521e-42), ("silu", -5.245e-40), ("swiglu", -5.245e-10)],
)
def test_results_below_the_normal_numbers_are_kept(device, function, wanted):
    x, y = np.float32([-95]), np.float32([1e30]) if function in GATES else None
    assert ops.elementwise(function, x, y, device=device)[0] / wanted == pytest.approx(1, rel=1e-3)
