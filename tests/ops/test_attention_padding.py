"""Padded batches: `key_ranges`, and a bias that is the same for all queries."""

import re

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, normal
from helpers.attention import checked_forward, column, pick, ramp, random_options, seeded, starts
from helpers.extremes import candidates
from rocke import ops


def _schedules(random, device, *args, **options):
    """The default and one other. On a GPU, one of each kind."""
    listed = candidates(ops.attention, *args, device=device, **options)
    kinds = {re.sub(r"tile=\w+| (stages|hold|speculate)=\w+", "", each): each for each in listed}
    return [None, pick(random, *listed)] if device.startswith("emu") else [None, *kinds.values()]


def _padded(random, ranges, queries, keys, dtype=BF16):
    q, k, v = (
        normal(random, (len(ranges), n, heads, 64), dtype)
        for n, heads in ((queries, 2), (keys, 1), (keys, 1))
    )
    for i, (first, end) in enumerate(ranges):
        outside = (np.arange(keys) < first) | (np.arange(keys) >= end)
        k[i, outside], v[i, outside] = np.nan, np.nan
    return q, k, v


@pytest.mark.parametrize("blocks", [False, True])
def test_padding_never_matters(device, blocks):
    random = seeded("ranges", device, blocks)
    ranges = np.array([[0, 131], [37, 280], [70, 75], [9, 9]], pick(random, np.int32, np.int64))
    q, k, v = _padded(random, ranges, 70, 280)
    options = random_options(random, 4, 2, 70, 280) | {"key_ranges": ranges}
    if blocks:
        options |= {"block_mask": random.random((3, 10)) < 0.6, "block_size": (25, 30)}
    for config in _schedules(random, device, q, k, v, **options):
        checked_forward(device, q, k, v, config, **options)


def test_each_job_of_a_persistent_workgroup_has_its_own_range(device):
    if not device.startswith("cuda"):
        pytest.skip("only Hopper has persistent workgroups")
    random = seeded("many ranges")
    ranges = np.sort(random.integers(301, size=(150, 2))).astype(np.int32)
    q, k, v = _padded(random, ranges, 200, 300)
    for config in _schedules(random, device, q, k, v, key_ranges=ranges):
        checked_forward(device, q, k, v, config, key_ranges=ranges)


def test_positions_are_those_of_the_padded_shape(device):
    def rows(first, end, **options):
        ranges = np.array([[first, end]], np.int64)
        return column(ops.attention(*ramp(5, 5), key_ranges=ranges, device=device, **options))

    assert rows(2, 5, causal=True) == [0, 0, 3, 3.5, 4]
    assert rows(0, 3, window=(1, 0)) == [1, 1.5, 2.5, 3, 0]
    assert rows(-(2**40), 2**40) == [3] * 5
    assert rows(4, 2) == rows(7, 9) == rows(-3, -1) == [0] * 5


def test_under_batch_invariance_padding_changes_no_bit(device):
    random = seeded("invariant ranges")
    ranges = np.array([[21, 160], [0, 170]], np.int32)
    q, k, v = _padded(random, ranges, 3, 170)
    with rocke.batch_invariant():
        padded = ops.attention(q, k, v, key_ranges=ranges, device=device)
        alone = ops.attention(q[:1], k[:1, 21:160], v[:1, 21:160], device=device)
    assert padded[:1].tobytes() == alone.tobytes()


def test_wrong_ranges_are_refused(device):
    q, k, v = ramp(2, 2)
    ranges = np.zeros((1, 2), np.int32)
    with pytest.raises(ValueError, match="key_ranges"):
        ops.attention(q, k, v, key_ranges=ranges[0], device=device)
    with pytest.raises(TypeError, match="key_ranges"):
        ops.attention(q, k, v, key_ranges=ranges.astype(F16), device=device)
    ragged = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts([2]))
    with pytest.raises(ValueError, match="key_ranges needs a dense batch"):
        ops.attention(q[0], k[0], v[0], key_ranges=ranges, **ragged, device=device)


@pytest.mark.parametrize("kind", [bool, np.float32])
def test_a_bias_for_each_key_matches_float64(device, kind):
    random = seeded("key bias", device, kind)
    q, k, v = _padded(random, [(0, 300)] * 3, 70, 300)
    bias = np.zeros((3, pick(random, 1, 2), 1, 300), np.float32)
    bias[0, ..., 150:], bias[1, ..., 67], bias[1, ..., 299] = -np.inf, -np.inf, 3
    bias[2] = normal(random, bias[2].shape, np.float32)
    k[0, 150:] = np.nan
    bias = bias >= 0 if kind is bool else bias
    for config in _schedules(random, device, q, k, v, bias=bias):
        checked_forward(device, q, k, v, config, bias=bias)
