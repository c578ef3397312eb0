"""Sampling: which tokens can come, how often, and what a token depends on."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, normal, sparse, strided
from helpers.chi_squared import fits
from rocke import ops, reference

F32 = np.float32


def mixed_keywords(random, rows):
    return {
        "temperature": random.choice([0, 0.5, 1, 3], rows).astype(F32),
        "top_k": random.choice([0, 1, 3, 40, 700], rows).astype(np.int32),
        "top_p": random.choice([0, 0.3, 0.9, 1], rows),
        "min_p": random.choice([0, 0, 0.1, 0.6], rows).astype(F16),
    }


def drawn_from(row, draws, device, **keywords):
    tokens = ops.sample(np.broadcast_to(row, (draws, len(row))), **keywords, device=device)
    return np.bincount(tokens, minlength=len(row))


def test_tokens_come_as_often_as_they_should(device):
    random = np.random.default_rng(0)
    row = np.full(300, -np.inf, F32)
    row[random.choice(300, 24, replace=False)] = np.round(normal(random, 24, F32) * 2) / 2
    keywords = {"temperature": 1.5, "top_k": 18, "top_p": 0.8, "min_p": 0.05}
    counts = drawn_from(row, 1000, device, **keywords, seed=3)
    assert fits(counts, reference.sample_probabilities([row], **keywords)[0])
    assert not fits(counts, reference.sample_probabilities([row], **keywords | {"top_p": 1})[0])


@pytest.mark.parametrize(
    ("keywords", "kept"),
    [
        ({"top_k": 2}, [5, 127, 128, 200]),
        ({"top_p": 0.7}, [5, 128, 200]),
        ({"top_k": 2, "top_p": 0.5}, [5, 200]),
        ({"min_p": 0.3}, [5, 127, 128, 200]),
        ({"top_p": 0.0}, [5]),
    ],
)
def test_top_k_keeps_all_equals_and_top_p_the_last_of_them(device, keywords, kept):
    row = np.full(201, -30, F32)
    row[[5, 127, 128, 200, 7]] = np.log([2, 1, 1, 1, 0.5])
    assert np.flatnonzero(drawn_from(row, 48, device, **keywords)).tolist() == kept


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_token_depends_on_neither_batch_nor_layout_nor_configuration(device, dtype):
    random = np.random.default_rng(1)
    rows, vocabulary = 10, 2600
    logits = normal(random, (rows, vocabulary), dtype)
    keywords = mixed_keywords(random, rows)
    keys = {
        "seed": random.integers(-(2**63), 2**63, rows),
        "offset": np.arange(rows, dtype=np.int32),
    }
    tokens = ops.sample(logits, **keywords, **keys, device=device, config="threads=64")
    assert tokens.dtype == np.int32 and reference.sample_error(tokens, logits, **keywords) <= 1
    assert reference.sample_error(tokens[::-1], logits, **keywords) > 1
    some = random.permutation(rows)[:6]
    theirs = {name: array[some] for name, array in (keywords | keys).items()}
    strides, threads = ((1, 7), 256) if dtype == F32 else ((-2601, 1), 1024)
    moved = strided(logits[some], strides, offset=1)
    again = ops.sample(moved, **theirs, device=device, config=f"threads={threads}")
    assert np.array_equal(again, tokens[some])


def test_the_index_counts_only_where_rows_share_a_seed(device):
    logits = np.zeros((8, 1000), F16)

    def tokens(seed, offset=0):
        return ops.sample(logits, seed=seed, offset=offset, device=device).tolist()

    shared = tokens(5)
    assert len(set(shared)) > 6 and tokens(np.array([5])) == shared
    assert tokens(np.full(8, 5)) == [shared[0]] * 8
    others = [tokens(6), tokens(5 + 2**32), tokens(5, 1), tokens(5, 2**32)]
    assert len({*shared, *np.ravel(others)}) > 35


def test_a_seed_of_64_unsigned_bits_is_the_same_as_a_number_and_in_an_array():
    logits, large = np.zeros((8, 1000), F16), 2**64 - 3
    tokens = [
        ops.sample(logits, seed=each, offset=each, device="emu:gfx942").tolist()
        for each in (large, np.uint64(large), np.array([large], np.uint64), -3, 2**63 - 3)
    ]
    assert tokens[:4] == [tokens[0]] * 4 and tokens[4] != tokens[0]


def test_new_numbers_run_the_same_kernels():
    logits = np.zeros((4, 50000), F32)
    one = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0, "offset": 0}
    other = {"temperature": 2.0, "top_k": 9000, "top_p": 0.5, "min_p": 0.1, "seed": 9, "offset": 1}
    plans = [ops.explain(ops.sample, logits, **each, arch="sm_90a") for each in (one, other)]
    assert plans[0].specs == plans[1].specs


def test_any_logits_and_any_arrays_give_a_token_that_can_come(device):
    random = np.random.default_rng(2)
    logits = np.tile(normal(random, (8, 263), F32), (6, 1, 1))
    logits[:, 0], logits[:, 1], logits[:, 2, 130::50] = np.nan, -np.inf, np.inf
    logits[:, 3, :-1], logits[:, 4, ::2], logits[:, 5, :200] = np.nan, np.nan, -np.inf
    logits[:, 6] = np.where(logits[:, 6] > 0, 3e38, -3e38)
    logits = strided(logits.reshape(48, 263))
    bad = np.array([np.nan, np.inf, -np.inf, -1, 1e-42, 2, 0.5], F32)
    keywords = {name: random.choice(bad, 48) for name in ("temperature", "top_p", "min_p")}
    keywords["top_k"] = random.choice([-(2**63), -1, 0, 2, 262, 263, 2**32 + 1], 48)
    tokens = ops.sample(logits, **keywords, device=device)
    assert reference.sample_error(tokens, logits, **keywords) <= 1


def test_temperature_zero_is_argmax(device):
    logits = np.random.default_rng(3).integers(0, 200, (6, 1100)).astype(BF16)
    tokens = ops.sample(logits, temperature=0, top_k=5, top_p=0.1, device=device)
    assert np.array_equal(tokens, logits.astype(F32).argmax(1))
    assert ops.sample(logits[:0], device=device).shape == (0,)


def test_rows_may_be_gigabytes_apart():
    logits = sparse(np.eye(2, 130, 128, F32) * 99, (2**30 + 4, 1))
    assert ops.sample(logits, top_p=0.9, device="emu:gfx942").tolist() == [128, 129]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"temperature": -1.0}, "temperature is -1"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"min_p": np.nan}, "min_p is nan"),
        ({"top_k": -2}, "top_k is -2"),
        ({"top_k": np.ones(3, F32)}, "top_k must be int32"),
        ({"seed": np.ones(2, np.int64)}, "seed has shape .* each of the 3 rows"),
        ({"logits": np.ones((3, 0), F32)}, "vocabulary is empty"),
        ({"logits": np.ones(3, F32)}, r"\[rows, vocabulary\]"),
        ({"config": "threads=96"}, "threads is 96"),
    ],
)
def test_a_bad_call_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.sample(**{"logits": np.ones((3, 9), F32)} | keywords, device="emu:gfx942")
