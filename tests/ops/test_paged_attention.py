"""Attention over a paged cache, and the cache's update."""

import mmap

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, HALVES, nans, normal, only_wrote_inside, strided
from helpers.attention import (
    column,
    laid_out,
    pick,
    ramp,
    random_options,
    seeded,
    some_configs,
    starts,
)
from helpers.caches import random_cache
from helpers.extremes import candidates
from rocke import ops, reference

FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")


def check(device, q, cache, config=None, **options):
    out = nans((*q.shape[:2], cache[1].shape[3]), q.dtype)
    _, lse = ops.paged_attention(
        q, *cache, out=out, return_lse=True, config=config, device=device, **options
    )
    assert reference.paged_attention_error(out, q, *cache, lse=lse, **options) <= 1, config
    assert only_wrote_inside(out)


@pytest.mark.parametrize(
    ("dims", "narrow"),
    [
        ((64, 64), False),
        ((128, 128), False),
        ((128, 128), True),
        ((40, 72), True),
        ((576, 512), False),
    ],
)
def test_mixed_batches_match_float64(device, dims, narrow):
    for round_ in range(1 if device.startswith("emu") else 5):
        random = seeded("paged", device, dims, narrow, round_)
        dtype, kv_heads = pick(random, *HALVES), 1 if dims[0] > 256 else 2
        heads = kv_heads * pick(random, 1, 3, 4, 7)
        queries, keys = [1, 0, pick(random, 5, 20), 1, 2], [pick(random, 130, 290), 9, 40, 0, 1]
        stored = np.dtype(getattr(ml_dtypes, pick(random, *FP8))) if narrow else dtype
        *caches, table = random_cache(
            random, keys, pick(random, 1, 5, 16, 256), kv_heads, dims, stored
        )
        cache = *(laid_out(random, x, True) for x in caches), table, starts(queries), np.int32(keys)
        options = random_options(random, len(keys), heads, max(queries), max(keys))
        if narrow:
            options |= {
                "k_scale": pick(random, 0.5, np.float32([0.4, 1.3])),
                "v_scale": pick(random, 3, np.float32([2])),
            }
        q = normal(random, (sum(queries), heads, dims[0]), dtype)
        listed = candidates(ops.paged_attention, q, *cache, device=device, **options)
        check(device, q, cache, pick(random, listed[0], pick(random, *listed)), **options)


def test_any_split_of_many_sequences_gives_the_same(device):
    random = seeded("splits")
    keys = [700, *random.integers(0, 40, 35)]
    cache = *random_cache(random, keys, 16, 1, (32, 32), BF16), starts([1] * 36), np.int32(keys)
    q, sinks = normal(random, (36, 3, 32), BF16), np.float32([0, 4, -np.inf])
    best = ops.explain(ops.paged_attention, q, *cache, device=device).config
    for splits in (1, 2, 11):
        check(device, q, cache, f"{best} splits={splits}", sinks=sinks)


def one_page(length):
    q, k, v = ramp(1, 16)
    return q[0], k, v, np.int32([[0]]), np.int32([0, 1]), np.int32([length])


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_unseen_slots_never_reach_the_output(device, garbage):
    q, k, v, *rest = one_page(3)
    k[0, 3:], v[0, 3:] = garbage, garbage
    assert column(ops.paged_attention(q, k, v, *rest, device=device)) == [2]
    k[0, 0], v[0, 0] = garbage, garbage
    assert column(ops.paged_attention(q, k, v, *rest, window=(1, 0), device=device)) == [2.5]


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_slots_that_the_bias_hides_from_all_queries_never_reach_the_output(device, dtype):
    _, k, v, table, _, lengths = one_page(4)
    k[0, 1], v[0, 1], v[0, 3] = np.nan, np.nan, np.inf
    # By head and query. The first query could see key 3, were it not for the causal mask.
    shown = np.bool_([[[1, 0, 0, 1], [1, 0, 0, 0]], [[1, 0, 0, 1], [0, 0, 1, 0]]])
    bias = shown if dtype is bool else np.where(shown, 0, -np.inf).astype(dtype)
    args = np.zeros((2, 2, 32), F16), k, v, table, np.int32([0, 2]), lengths
    assert column(ops.paged_attention(*args, bias=bias, device=device)) == [1, 1, 1, 3]


def test_bad_pages_and_lengths_stay_inside_the_tensors(device):
    q, k, v, table, cu, lengths = one_page(16)
    for page in (-1, 1, 2**31 - 1):
        assert column(ops.paged_attention(q, k, v, table + page, cu, lengths, device=device)) == [0]
    assert column(
        ops.paged_attention(q, k, v, np.int64([[2**32]]), cu, lengths, device=device)
    ) == [0]
    for length, answer in ((2**31 - 1, 8.5), (-5, 0)):
        assert column(
            ops.paged_attention(q, k, v, table, cu, np.int32([length]), device=device)
        ) == [answer]


def test_the_keys_of_a_missing_page_are_hidden(device):
    q, cache = np.zeros((1, 1, 32), F16), np.ones((1, 4, 1, 32), F16)
    rest = np.int32([[0, -1]]), np.int32([0, 1]), np.int32([8])
    out, lse = ops.paged_attention(q, cache, cache, *rest, return_lse=True, device=device)
    assert column(out) == [1] and lse.item() == pytest.approx(np.log(4))


@pytest.mark.parametrize(("page_size", "stored"), [(1, BF16), (24, "float8_e5m2")])
def test_every_kernel_hides_missing_pages_and_keeps_positions(device, page_size, stored):
    random = seeded("missing", device, page_size)
    queries, keys = [1, 3, 2, 1], [600, 290, 70, 600]
    *caches, table = random_cache(random, keys, page_size, 1, (64, 64), np.dtype(stored))
    table = table.astype(np.int64)
    table[0, -1], table[2] = len(caches[0]), -1
    table[1, random.random(table.shape[1]) < 0.3] = pick(random, -7, 2**32)
    cache = *caches, table, starts(queries), np.int32([600, 290, 70, 607])
    q, options = normal(random, (7, 2, 64), BF16), {"alibi_slopes": np.float32([0, 0.01])}
    for config in some_configs(ops.paged_attention, q, *cache, device=device, **options):
        check(device, q, cache, config, window=(pick(random, None, 550), 0), **options)


def test_a_length_past_the_block_table_leaves_queries_where_they_are(device):
    _, k, v = ramp(1, 8)
    args = np.zeros((4, 1, 32), F16), k, v, np.int32([[0]]), np.int32([0, 4]), np.int32([10])
    assert column(ops.paged_attention(*args, device=device)) == [4, 4.5, 4.5, 4.5]
    assert column(ops.paged_attention(*args, window=(1, 0), device=device)) == [6.5, 7.5, 8, 0]


def test_append_drops_the_tokens_past_the_block_table_and_moves_no_other(device):
    def rows(numbers):
        return np.repeat(np.float16(numbers), 32).reshape(-1, 1, 32)

    caches = [rows(range(8)).reshape(2, 4, 1, 32) for _ in "kv"]
    new, table = rows(range(106, 110)), np.int32([[0, 1]])
    ops.append_kv(new, new, *caches, table, np.int32([0, 4]), np.int32([10]), device=device)
    assert [column(cache) for cache in caches] == [[0, 1, 2, 3, 4, 5, 106, 107]] * 2


@pytest.mark.parametrize(
    ("ends", "length", "positions"),
    [
        ([0, 4], 10, [6, 7, 8, 9]),
        ([0, 6], 8, [2, 3, 4, 5]),
        ([-2, 4], 7, [3, 4, 5, 6]),
        ([0, 4], 2, [np.nan, np.nan, 0, 1]),
        ([0, 4], 14, [10, 11, np.nan, np.nan]),
    ],
)
def test_append_rotates_by_the_position_in_the_whole_sequence(device, ends, length, positions):
    ones, before = np.ones((4, 1, 2), F16), np.zeros((2, 2, 4, 1, 2), F16)
    cos = np.arange(12, dtype=np.float32)[:, None]
    rest, caches = (np.int32([[1, 0]]), np.int32(ends), np.int32([length])), before.copy()
    options = {"q": ones, "cos": cos, "sin": 0 * cos}
    rotated = ops.append_kv(ones, ones, *caches, *rest, device=device, **options)
    np.testing.assert_array_equal(rotated[:, 0, 0], positions)
    results = *caches, rotated
    assert reference.append_kv_error(results, ones, ones, *before, *rest, **options) <= 1


def test_a_query_is_nan_if_the_bias_does_not_reach_its_keys(device):
    _, k, v, table, _, lengths = one_page(4)
    v[0, 3] = np.nan
    args = np.zeros((3, 1, 32), F16), k, v, table, np.int32([0, 3]), lengths
    for shape, answers in (((2, 4), [1.5, 2]), ((3, 2), [1.5]), ((1, 3), [1.5, 2])):
        out = ops.paged_attention(*args, bias=np.ones(shape, bool), device=device)
        assert column(out[: len(answers)]) == answers and np.isnan(out[len(answers) :]).all()


@pytest.mark.parametrize(("size", "scale"), [(1e37, 1e-39), (1e-37, 1e35)])
def test_the_scales_of_a_cache_may_be_at_the_ends_of_float32(device, size, scale):
    random = seeded("scales", size)
    k, v = (normal(random, (2, 1, 90, 1, 64), np.float32) * 100).astype("float8_e5m2")
    q = (normal(random, (2, 1, 64), np.float32) * size).astype(BF16)
    cache = k, v, np.int32([[0]]), np.int32([0, 2]), np.int32([90])
    for config in (None, "tile=32x16 schedule=single stages=1 in_lds=yes"):
        check(device, q, cache, config, k_scale=np.float32([scale]), v_scale=scale / 10)


@pytest.mark.parametrize("page", [100, 524288, 1048576])
def test_a_cache_may_pass_four_gibibytes(device, page):
    if not device.startswith("emu"):
        torch = pytest.importorskip("torch")
        cache = torch.zeros((1048577, 16, 1, 128), dtype=torch.float16, device="cuda")
        move = lambda x: torch.tensor(x, device="cuda")  # noqa: E731
    else:
        memory = mmap.mmap(-1, 1048577 * 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        cache, move = np.frombuffer(memory, F16).reshape(-1, 16, 1, 128), np.asarray
    cache[0], cache[page] = 9, 7
    q, *rest = map(
        move, (np.zeros((1, 1, 128), F16), np.int32([[page]]), np.int32([0, 1]), np.int32([16]))
    )
    assert (ops.paged_attention(q, cache, cache, *rest, device=device) == 7).all()


@pytest.mark.parametrize(
    ("stored", "pairs", "interleaved"),
    [(F16, 0, False), (F16, 20, False), (ml_dtypes.float8_e4m3fn, 8, True)],
)
def test_append_rotates_and_writes_only_its_slots(device, stored, pairs, interleaved):
    random = seeded("append", pairs)
    queries, keys = [3, 0, 1, 12], [3, 5, 30, 19]
    *before, table = random_cache(random, keys, 7, 2, (40, 24), stored)
    table[3, 1] = 10**6
    q, k, v = (normal(random, (16, *shape), F16) for shape in ((6, 40), (2, 40), (2, 24)))
    v[0, 0, :2] = 6000, -6000
    options = {"k_scale": np.float32([0.5, 2]), "v_scale": 4.0}
    if pairs:
        angles = random.random((30, pairs), np.float32) * 6
        options |= {
            "q": q,
            "cos": np.cos(angles),
            "sin": np.sin(angles),
            "interleaved": interleaved,
        }
    caches, rest = [strided(x) for x in before], (table, starts(queries), np.int32(keys))
    rotated = ops.append_kv(k, v, *caches, *rest, device=device, **options)
    assert (
        reference.append_kv_error(caches + [rotated] * (pairs > 0), k, v, *before, *rest, **options)
        <= 1
    )
    assert all(map(only_wrote_inside, caches))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (1, np.zeros((16, 1, 32), F16), r"\[pages, page_size, kv_heads, dim\]"),
        (2, np.zeros((1, 16, 1, 32), np.int8), "or an 8-bit float"),
        (2, np.zeros((1, 16, 1, 32), "float8_e8m0fnu"), "or an 8-bit float"),
        (3, np.zeros((2, 1), np.int32), "the batch is 1"),
        (3, np.zeros((1, 0), np.int32), "no columns"),
        (5, np.float32([3]), "seqlens_k must be int32 or int64"),
    ],
)
def test_what_is_wrong_is_named(index, value, message):
    args = list(one_page(3))
    args[index] = value
    with pytest.raises((ValueError, TypeError), match=message):
        ops.paged_attention(*args, device="emu:gfx942")
