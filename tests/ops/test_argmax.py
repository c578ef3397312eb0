"""argmax, against NumPy's."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, scattered, sparse
from rocke import ops, reference
from rocke.dispatch import dispatch

# One wave, several, a loop, and spans, of which the last ones are empty.
CONFIGS = [
    "lanes=32 rows=2 chunks=2 loop=yes",
    "lanes=256 rows=1 chunks=4",
    "lanes=8 rows=16 chunks=1 loop=yes split=3",
    "lanes=64 rows=1 chunks=1 loop=yes split=16",
]


@pytest.mark.parametrize("seed", range(6))
def test_any_axis_of_any_layout_gives_the_first_of_equals(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    shape = random.permutation([random.choice([1, 3]), 8, random.choice([7, 200, 1001])])
    # All are negative, so the zeros that stand for elements past the end would win, as would the
    # NaN around them.
    values = random.integers(-40, 0, shape).astype((F16, BF16, np.float32)[seed % 3])
    x = scattered(random, values, aligned=seed % 2 == 0)
    for axis in (-1, seed % 2, None):
        result = ops.argmax(x, axis, keepdims=seed < 3, device=device)
        wanted = np.argmax(values.astype(np.float32), axis, keepdims=seed < 3)
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("order", "CF")
def test_nan_infinities_and_zeros(device, config, order):
    cases = [  # the usual element, the others by column, and the answer
        (-np.inf, {}, 0),
        (np.nan, {}, 0),
        (0.0, {3: np.inf, 401: -np.nan, 402: np.nan, 999: np.nan}, 401),
        (-1.0, {300: -0.0, 301: 0.0, 900: 0.0}, 300),
        (-1.0, {300: 0.0, 301: -0.0, 900: -0.0}, 300),
        (0.0, {5: 1e-45, 777: 3e-45}, 777),
        (-np.inf, {999: -3e38}, 999),
        (3e38, {640: np.inf, 64: np.inf}, 64),
    ]
    x = np.empty((len(cases), 1000), np.float32, order)
    for row, (usual, others, _) in zip(x, cases):
        row[:] = usual
        row[list(others)] = list(others.values())
    wanted = [answer for _, _, answer in cases]
    assert ops.argmax(x, config=config, device=device).tolist() == wanted
    assert reference.argmax(x).tolist() == wanted


@pytest.mark.parametrize("dtype", [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)])
def test_integers_are_compared_exactly(device, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.full((3, 208), least, dtype)
    x[1, 150] = least + 1
    x[2, [9, 70, 130, 131]] = np.array([1, most - 1, most, most], dtype)
    config = CONFIGS[2] if x.itemsize in (1, 8) else None
    assert ops.argmax(x, config=config, device=device).tolist() == [0, 150, 130]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.float64, [1, 1 + 2**-52, -1e300]),
        (np.bool_, [False, True, True]),
        (ml_dtypes.float8_e4m3fn, [448, np.nan, -448]),
        (ml_dtypes.float8_e5m2fnuz, [57344, np.nan, 0]),
        (ml_dtypes.float4_e2m1fn, [-6, 0.5, 0]),
        (ml_dtypes.int4, [-8, 7, -1]),
    ],
)
def test_the_other_types(device, dtype, values):
    assert ops.argmax(np.array(values).astype(dtype), device=device) == 1


def test_one_long_row(device):
    length = 200_000 if rocke.device(device).emulated else 2**32 + 2**20
    x = np.zeros(length, np.int8)
    x[[length - 1000, length - 1]] = 1
    assert len(ops.explain(ops.argmax, x, device=device).specs) == 2
    assert ops.argmax(x, device=device) == length - 1000


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90a"])
@pytest.mark.parametrize(("rows", "length"), [(16, 128256), (1, 2**27)])
def test_few_long_rows_are_shared_by_many_threads(arch, rows, length):
    plan = dispatch(f"argmax x=f32[{rows},{length}] axis=-1", arch)
    config = dict(word.split("=") for word in plan.config.split())
    assert rows * int(config.get("split", 1)) * int(config["lanes"]) >= 8192


def test_a_strided_result_a_repeated_input_and_a_scalar(device):
    x = np.broadcast_to(np.float32([[1], [5], [2]]), (3, 4))
    memory = np.full(9, -7)
    ops.argmax(x, 0, out=memory[7::-2], device=device)
    assert memory.tolist() == [-7, 1] * 4 + [-7]
    assert ops.argmax(x, device=device).tolist() == [0, 0, 0]
    assert ops.argmax(x, None, device=device) == 4
    assert ops.argmax(np.array(3, np.float32), device=device) == 0
    assert ops.argmax(x[:0], device=device).shape == (0,)


@pytest.mark.parametrize("device", ["emu:gfx942", "emu:gfx1201"])
def test_rows_more_than_four_gibibytes_apart(device):
    x = sparse(np.float32([[1, 9, 3, 4], [5, 6, 7, 0]]), (2**30 + 16, 1))
    assert ops.argmax(x, device=device).tolist() == [1, 2]
    assert ops.argmax(x, 0, device=device).tolist() == [1, 0, 1, 0]


X = np.ones((4, 64), F16)


@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (X[:, :0], {}, "axis 1 is empty"),
        (X[:0], {"axis": None}, "axis 0 is empty"),
        (X, {"axis": 2}, "there is no axis 2"),
        (X, {"axis": (0, 1)}, "axis"),
        (X, {"out": np.zeros(4, np.int32)}, "int64"),
        (X, {"config": "split=0"}, "split is 0"),
        (X.astype(ml_dtypes.float8_e8m0fnu), {}, "floats, integers or bools"),
    ],
)
def test_refusals(x, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.argmax(x, device="emu:gfx942", **keywords)
