"""embedding, bit for bit."""

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, sparse, strided
from rocke import ops, reference


@pytest.mark.parametrize("seed", range(6))
def test_any_layout_of_table_ids_and_result(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    dtype, dim = (F16, BF16, np.float32)[seed % 3], int(random.choice([1, 7, 64, 200, 4104]))
    table = scattered(random, normal(random, (11, dim), dtype), aligned=seed % 2 == 0)
    ids = random.integers(0, 11, (3, 10), (np.int32, np.int64)[seed // 3])[::-1, ::2].T
    out = scattered(random, np.full((5, 3, dim), np.nan, dtype), aligned=seed % 2 == 0)
    assert ops.embedding(table, ids, out=out, device=device) is out
    assert out.tobytes() == table[ids].tobytes()
    assert only_wrote_inside(out)


@pytest.mark.parametrize(
    "dtype", [np.uint8, ml_dtypes.float8_e8m0fnu, BF16, np.float32, np.float64, np.uint64]
)
def test_every_bit_is_kept(device, dtype):
    codes = np.random.default_rng(0).integers(0, 256, (4, 64), np.uint8)
    codes[3] = [1, 0, 0x80, 0xFF, 0x81, 0x7F, 0xF0, 0x7F] * 8  # NaNs that an operation would change
    result = ops.embedding(codes.view(dtype), np.array([3, 0, 3]), device=device)
    assert (result.dtype, result.tobytes()) == (dtype, codes[[3, 0, 3]].tobytes())


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("config", [None, "lanes=2 rows=32 chunks=1 loop=yes"])
def test_an_id_outside_the_table_gives_zeros(device, dtype, config):
    table, limits = strided(np.full((3, 40), 5, F16)), np.iinfo(dtype)
    # The low half of the last is that of a valid id.
    ids = np.array([2, -1, 3, 0, limits.max, limits.min, 2 ** (limits.bits // 2) + 1], dtype)
    out = ops.embedding(table, ids, out=nans((7, 40), F16), config=config, device=device)
    assert out.tolist() == [[each] * 40 for each in (5, 0, 0, 5, 0, 0, 0)]
    assert np.array_equal(out, reference.embedding(table, ids))


def test_a_table_of_over_four_gibibytes(device):
    table = sparse(np.float32([[9] * 16, [8] * 16, [7] * 16]), (2**29 + 16, 1))
    assert ops.embedding(table, np.int32([2, 0, 1]), device=device)[:, 15].tolist() == [7, 9, 8]
    tall = np.ndarray((2**32 + 8, 1), np.uint8, table.base)
    tall[2**32 + 1] = 77
    assert ops.embedding(tall, np.int64([2**32 + 1, 1]), device=device).tolist() == [[77], [0]]


def test_empty_shapes_and_one_id_alone(device):
    table = normal(np.random.default_rng(0), (2, 65536 + 19), F16)
    assert np.array_equal(ops.embedding(table, np.array(1), device=device), table[1])
    ids = np.zeros(3, np.int32)
    assert ops.embedding(table, ids[:0], device=device).shape == (0, 65555)
    assert ops.embedding(table[:, :0], ids, device=device).shape == (3, 0)
    assert not ops.embedding(table[:0, :8], ids, out=nans((3, 8), F16), device=device).any()


TABLE, IDS = np.ones((4, 8), F16), np.zeros(4, np.int32)


@pytest.mark.parametrize(
    ("table", "ids", "keywords", "message"),
    [
        (TABLE[0], IDS, {}, r"table has shape \(8,\), but must be \[rows, dim\]"),
        (TABLE, IDS.astype(np.float32), {}, "ids must be int32 or int64, not float32"),
        (TABLE, IDS, {"out": np.ones((4, 8), np.float32)}, "float16"),
        (TABLE, IDS, {"out": TABLE}, "shares memory with table"),
        (TABLE, IDS, {"config": "split=2"}, "reductions take split"),
    ],
)
def test_refusals(table, ids, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.embedding(table, ids, device="emu:gfx942", **keywords)
