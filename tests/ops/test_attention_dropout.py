"""Dropout: which weights it keeps, and that every kernel keeps the same."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, normal
from helpers.attention import checked_forward, pick, random_problem, seeded, some_configs
from rocke import ops
from rocke.catalogue._dropout import kept_weights


def _kept(device, batch, heads, queries, keys, dtype=F16, config=None, **options):
    """With equal scores and the identity for values, the output is the mask."""
    q, k = np.zeros((batch, queries, heads, 32), dtype), np.zeros((batch, keys, 1, 32), dtype)
    v = np.tile(np.eye(keys, dtype=dtype)[:, None], (batch, 1, 1, 1))
    out = ops.attention(q, k, v, config=config, device=device, **options)
    return out.astype(np.float32).swapaxes(1, 2) > 0


@pytest.mark.parametrize("dtype", [F16, np.float32])
def test_every_tile_keeps_the_weights_of_the_reference(device, dtype):
    options = {"dropout": 0.3, "seed": 2**63 + 5, "offset": -(2**40)}
    expected = [kept_weights((2, 70, 96), i, **options) for i in range(2)]
    rows = [
        np.zeros((2, n, heads, dim), dtype)
        for n, heads, dim in ((70, 2, 32), (96, 1, 32), (96, 1, 96))
    ]
    configs = some_configs(ops.attention, *rows, device=device, **options)
    for config in configs if dtype == F16 else configs[:1]:
        assert np.array_equal(_kept(device, 2, 2, 70, 96, dtype, config, **options), expected), (
            config
        )


def test_padding_and_windows_do_not_move_the_mask(device):
    ranges = np.array([[0, 50], [3, 61], [13, 64], [24, 40]], np.int32)
    got = _kept(device, 4, 1, 20, 64, dropout=0.5, seed=1, key_ranges=ranges, window=(29, 3))
    ahead = np.arange(64) - np.arange(44, 64)[:, None]
    for i, (first, end) in enumerate(ranges):
        seen = (ahead >= -29) & (ahead <= 3) & (np.arange(64) >= first) & (np.arange(64) < end)
        assert np.array_equal(got[i], kept_weights((1, 20, 64), i, 0.5, 1) & seen)


def test_seeded_problems_match_float64(device):
    for case in range(1 if device.startswith("emu") else 12):
        random = seeded("dropout", device, case)
        q, k, v, options = random_problem(random, pick(random, (64, 64), (40, 24), (128, 128)))
        options |= {"dropout": pick(random, 0.1, 0.5, 0.9), "seed": np.array([case])}
        checked_forward(device, q, k, v, **options)


def test_split_keys_have_one_mask(device):
    random = seeded("splits", device)
    q, k, v = (normal(random, (1, n, 2, 32), BF16) for n in (9, 300, 300))
    config = "tile=16x32 stages=1 splits=3"
    checked_forward(device, q, k, v, config, dropout=0.25, window=(201, 0))


def test_the_ends_of_the_range_keep_all_and_nothing(device):
    q = normal(seeded("ends"), (1, 20, 1, 32), F16)
    plain, lse = ops.attention(q, q, q, return_lse=True, device=device)
    assert np.array_equal(ops.attention(q, q, q, dropout=0.0, seed=3, device=device), plain)
    out, same = ops.attention(q, q, q, dropout=1.0, return_lse=True, device=device)
    assert not out.any()
    np.testing.assert_allclose(same, lse, rtol=1e-6)


def test_a_seed_of_its_own_frees_a_sequence_from_its_place(device):
    both = _kept(device, 2, 1, 16, 32, dropout=0.5, seed=np.array([7, 8]), offset=np.array([1, 2]))
    alone = _kept(device, 1, 1, 16, 32, dropout=0.5, seed=np.array([8]), offset=np.array([2]))
    assert np.array_equal(both[1], alone[0])
    assert np.array_equal(alone[0], kept_weights((1, 16, 32), 0, 0.5, 8, 2))


def _deviations(one, other, rate):
    """Of the covariance of two masks, in its standard deviations if they are independent."""
    return abs(np.mean((one - rate) * (other - rate))) / (rate * (1 - rate)) * np.sqrt(one.size)


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.5])
def test_the_rate_is_exact_and_the_decisions_are_independent(dropout):
    """A threshold of 8 bits would be 5 standard deviations off at 0.1."""
    shape, rate = (4, 512, 512), 1 - dropout
    kept = kept_weights(shape, 0, dropout, 1)
    assert abs(kept.mean() - rate) < 3 * np.sqrt(rate * dropout / kept.size)
    if dropout < 0.1:
        return
    for axis, steps in enumerate([(1, 2), (1, 8, 9, 16), (1, 2, 4, 8)]):
        assert all(_deviations(kept, np.roll(kept, by, axis), rate) < 4 for by in steps)
    for sequence, seed, offset in ((1, 1, 0), (0, 2, 0), (0, 1, 1)):
        other = kept_weights((1, 512, 512), sequence, dropout, seed, offset)
        assert all(_deviations(head, other[0], rate) < 4 for head in kept)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 1.5}, "dropout is 1.5, but must be from 0 to 1"),
        ({"dropout": np.nan}, "must be from 0 to 1"),
        ({"dropout": 0.1, "seed": np.zeros(3, np.int64)}, r"seed has shape \(3"),
        ({"dropout": 0.1, "offset": np.zeros(1, np.float32)}, "offset must be"),
        ({"dropout": 0.1, "config": "pack=yes"}, "dropout takes neither pack"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    q = np.zeros((2, 4, 2, 32), F16)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.attention(q, q, q, device="emu:gfx942", **options)
