"""The division of a paged batch's work by the lengths on the device."""

import numpy as np
import pytest

from helpers.arrays import BF16, HALVES, nans, normal, only_wrote_inside
from helpers.attention import pick, random_options, seeded, starts
from helpers.caches import check_paged, random_cache
from helpers.extremes import candidates
from rocke import ops, reference


def batch_of(random, queries, keys, heads, kv_heads, dims, dtype=BF16, stored=None):
    """Tokens before the first sequence and after the last belong to none."""
    cache = random_cache(random, keys, pick(random, 1, 7, 16), kv_heads, dims, stored or dtype)
    q = normal(random, (sum(queries) + 3, heads, dims[0]), dtype)
    return q, (*cache, starts(queries) + 1, np.int32(keys))


def decode_kernel(device, q, cache, **options):
    listed = candidates(ops.paged_attention, q[:1], *cache, device=device, **options)
    return next((c for c in listed if "slices" in c and "balance=tokens" not in c), None)


@pytest.mark.parametrize("seed", range(4))
def test_shares_may_cut_the_keys_anywhere(device, seed):
    random = seeded("shares", device, seed)
    count = (5, 150, 9, 3)[seed]
    queries = random.choice([0, 1, 1, 1, 3, 11 if count < 10 else 1], count)
    keys = random.choice([0, 1, 16, 33, 70, 420 if count < 10 else 2], count)
    queries[-1], keys[-1] = 1, 530
    dims = ((128, 128), (32, 32), (64, 96), (64, 64))[seed]
    stored = np.dtype("float8_e4m3fn") if seed == 3 else None
    heads = 2 * pick(random, 1, 3, 8)
    q, cache = batch_of(random, queries, keys, heads, 2, dims, pick(random, *HALVES), stored)
    cache[2][-1, 3] = -1
    options = random_options(random, count, heads, 11, 530)
    options.pop("bias", None)
    for kernel in filter(None, (decode_kernel(device, q, cache), "tile=32x32 pack=yes")):
        shares = pick(random, 2 * count + 1, 3 * count) if count < 10 else 7
        for balance in ("shares", "whole", "shares one_launch=yes")[
            : 3 if "slices" in kernel else 2
        ]:
            config = f"{kernel} one_launch=no balance={balance} splits={shares}"
            check_paged(device, q, cache, config, **options)


@pytest.mark.parametrize("seed", range(3))
def test_a_list_splits_the_long_sequences_of_a_mixed_batch(device, seed):
    random = seeded("list", device, seed)
    queries, keys = [1, 40, 0, 1, 75, 2, 9], [300, 900, 50, 0, 75, 1, 260]
    q, cache = batch_of(random, queries, keys, (4, 1, 3)[seed], 1, (64, 40), pick(random, *HALVES))
    options = random_options(random, len(keys), q.shape[1], 75, 900)
    best = ops.explain(ops.paged_attention, q, *cache, device=device, **options).config
    assert "balance=list" in best
    check_paged(device, q, cache, f"{best} {('few=4', 'few=0', 'splits=1')[seed]}", **options)


@pytest.mark.parametrize("longest", [60, 1700])
def test_about_as_many_shares_as_sequences(device, longest):
    random = seeded("apart", device)
    keys = [*random.integers(0, 60, 69), longest]
    q, cache = batch_of(random, [*random.integers(0, 3, 69), 1], keys, 2, 1, (32, 32))
    kernel = decode_kernel(device, q, cache) or "tile=16x32 pack=yes"
    check_paged(device, q, cache, f"{kernel} balance=shares splits=72")


def test_prefill_in_a_batch_with_no_more_tokens_than_sequences(device):
    random = seeded("padded")
    q, cache = batch_of(random, [37] + [0] * 59, [350] + [9] * 59, 2, 1, (32, 32))
    check_paged(device, q, cache)


def test_a_merge_with_more_ways_than_parts_takes_the_largest_logits(device):
    random = seeded("ways")
    k, v, table = random_cache(random, [100], 16, 1, (32, 32), BF16)
    q, paging = normal(random, (1, 4, 32), BF16), (table, starts([1]), np.int32([100]))
    config = "tile=32x32 pack=yes balance=shares splits=100"
    out = ops.paged_attention(q, k, v, *paging, scale=1e33, config=config, device=device)
    keys, values = (x[table[0]].reshape(-1, 32)[:100].astype(float) for x in (k, v))
    np.testing.assert_array_equal(out[0], values[(q[0].astype(float) @ keys.T).argmax(1)])


def test_starts_that_decrease_stay_inside_the_tensors(device):
    random = seeded("decreasing")
    q, (*cache, _, lengths) = batch_of(random, [9] * 4, [300] * 4, 4, 1, (32, 32))
    for config in (None, "tile=32x32 pack=yes balance=shares splits=5"):
        out = nans(q.shape, q.dtype)
        wild = np.int32([2**31 - 1, 2**31 - 1, -5, -(2**31), 2**30])
        ops.paged_attention(q[:0], *cache, wild, lengths, config=config, device=device)
        ops.paged_attention(
            q, *cache, wild[[2, 3, 3, 4, 0]], lengths, out=out, config=config, device=device
        )
        assert only_wrote_inside(out)


@pytest.mark.parametrize(
    ("config", "count"),
    [
        ("balance=shares splits=7", 3),
        ("balance=shares splits=7", 70),
        ("balance=whole splits=400", 70),
        ("balance=list splits=4 few=1", 3),
        ("balance=list splits=4", 70),
    ],
)
def test_the_batch_ends_where_its_starts_decrease(device, config, count):
    """As when a captured batch is padded with zeros, or with the starts of an earlier step."""
    random = seeded("ended", count)
    queries, keys = random.choice([0, 1, 2], count), random.integers(1, 40, count)
    queries[1], keys[1] = 9, 200
    q, cache = batch_of(random, queries, keys, 2, 1, (32, 32))
    k, v, table, own, lengths = cache
    for padding in (np.zeros(count + 1, np.int32), own):
        out = nans(q.shape, q.dtype)
        padded = table[np.r_[:count, 1, :count]], np.r_[own, padding], np.r_[lengths, 9, lengths]
        how = {"config": f"tile=32x32 pack=yes {config}", "device": device}
        ops.paged_attention(q, k, v, *padded, out=out, **how)
        assert reference.paged_attention_error(out, q, *cache) <= 1
        assert only_wrote_inside(out)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_tens_of_thousands_of_sparse_queries_keep_their_kernel(arch):
    cache, one = np.zeros((4, 16, 1, 576), BF16), np.zeros((1, 4), np.int32)
    for tokens, dims, latent in ((16000, (64, 64), False), (20000, (576, 512), True)):
        q = np.broadcast_to(np.zeros(dims[0], BF16), (tokens, 48, dims[0]))
        caches = (cache[..., :dim] for dim in dims)
        indices = np.zeros((tokens, 512), np.int32)
        args = q, *caches, one, starts([tokens]), one[0, :1]
        config = ops.explain(ops.paged_attention, *args, indices=indices, arch=arch).config
        assert "balance=shares" in config
        assert ("latent=yes" in config) == latent


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("tile=16x32 slices=4", "balance=shares"),
        ("tile=32x32 slices=4 balance=shares stages=1", "16 rows"),
        ("tile=16x32 slices=4 balance=shares stages=2", "1 stage"),
        ("tile=16x32 few=4", "few needs a balance"),
        ("tile=16x32 balance=shares splits=5000", "splits is 5000"),
    ],
)
def test_a_division_that_cannot_work_is_refused(config, message):
    q, cache = batch_of(seeded("refused"), [1], [20], 2, 1, (32, 32))
    with pytest.raises(ValueError, match=message):
        ops.paged_attention(q, *cache, config=config, device="emu:gfx942")
