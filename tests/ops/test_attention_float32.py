"""Attention in float32, which narrows nothing."""

import numpy as np
import pytest

import rocke
from helpers.arrays import normal, only_wrote_inside
from helpers.attention import (
    checked_forward,
    laid_out,
    pick,
    random_options,
    random_problem,
    seeded,
    starts,
)
from helpers.extremes import candidates
from rocke import ops, reference

F32 = np.float32


@pytest.mark.parametrize("dims", [(32, 32), (13, 7), (128, 72)])
def test_random_features_match_float64(device, dims):
    for round_ in range(1 if device.startswith("emu") else 5):
        random = seeded("float32", device, dims, round_)
        *halves, options = random_problem(random, dims)
        q, k, v = (laid_out(random, normal(random, x.shape, F32), round_ % 2) for x in halves)
        config = pick(random, None, *candidates(ops.attention, q, k, v, device=device, **options))
        out, _ = checked_forward(device, q, k, v, config, **options)
        assert only_wrote_inside(out)


def test_the_error_is_that_of_plain_float32(device):
    random = seeded("plain")
    q, k, v = (normal(random, (1, n, 1, 64), F32) for n in (16, 500, 500))
    v += 1  # so that a sum which truncates drifts
    weights = np.exp((q[0, :, 0] @ k[0, :, 0].T) / F32(8))
    plain = weights / weights.sum(1, keepdims=True) @ v[0, :, 0]
    exact = reference.attention(q, k, v)[0][0, :, 0]
    out = ops.attention(q, k, v, device=device)[0, :, 0]
    assert out.dtype == plain.dtype == F32
    assert np.abs(out - exact).mean() < 2 * np.abs(plain - exact).mean()
    # The bound of the other tests would notice values with the 11 bits of TF32.
    coarse = (v.view(np.uint32) & 0xFFFFE000).view(F32)
    assert reference.attention_error(ops.attention(q, k, coarse, device=device), q, k, v) > 1


def test_the_value_of_a_single_key_keeps_every_bit(device):
    random = seeded("bits")
    v = normal(random, (8, 1, 1, 64), F32) * np.logspace(-28, 37, 64, dtype=F32)
    v[0, 0, 0, :2] = np.finfo(F32).max, np.finfo(F32).min
    q = np.zeros_like(v)
    assert np.array_equal(ops.attention(q, q, v, device=device), v)


@pytest.mark.parametrize("queries", [[1, 1, 1], [40, 1, 3]])
def test_a_paged_cache_matches_float64(device, queries):
    random = seeded("paged float32", device, queries)
    caches = [normal(random, (30, 16, 2, 64), F32) for _ in "kv"]
    q = normal(random, (sum(queries), 4, 64), F32)
    table = random.permutation(30).reshape(3, 10).astype(np.int32)
    args = q, *caches, table, starts(queries), np.array([150, 1, 77], np.int32)
    options = random_options(random, 3, 4, 40, 160)
    out, lse = ops.paged_attention(*args, return_lse=True, device=device, **options)
    assert reference.paged_attention_error(out, *args, lse=lse, **options) <= 1


def test_a_sequence_has_the_same_bits_in_any_batch(device):
    random = seeded("invariant float32")
    q, k, v = (normal(random, (3, 70, 1, 32), F32) for _ in "qkv")
    with rocke.batch_invariant():
        whole = ops.attention(q, k, v, causal=True, device=device)
        last = ops.attention(q[:1, -1:], k[:1], v[:1], causal=True, device=device)
    assert np.array_equal(whole[:1, -1:], last)


def test_nothing_is_narrowed_to_make_a_call_run(device):
    x = np.ones((1, 4, 1, 32), F32)
    with pytest.raises(TypeError, match="v must be float32 like the other inputs, not float16"):
        ops.attention(x, x, x.astype(np.float16), device=device)
