"""Flat page lists, writes by slot, sparse keys, and the merging of partial results."""

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, HALVES, nans, normal, only_wrote_inside, strided
from helpers.attention import column, laid_out, pick, ramp, seeded, starts
from helpers.caches import check_paged, flattened, random_cache
from rocke import ops, reference

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_flat_table_gives_what_the_same_pages_do_in_rows(device, page_size):
    random = seeded("flat", page_size)
    queries, keys = [1, 0, 20, 1, 2], [150, 9, 40, 0, 2]
    *caches, table = random_cache(random, keys, page_size, 2, (64, 64), BF16)
    flat, indptr = flattened(table)
    q, rest = normal(random, (24, 4, 64), BF16), (starts(queries), np.int32(keys))
    out = check_paged(device, q, (*caches, flat, *rest), kv_indptr=indptr)
    assert reference.paged_attention_error(out, q, *caches, table, *rest) <= 1


def test_a_sequence_sees_only_its_own_entries_of_a_flat_table(device):
    _, k, v = ramp(1, 4)
    caches = (x.swapaxes(0, 1) for x in (k, v))  # pages of one token
    args = np.zeros((2, 1, 32), F16), *caches, np.int32([0, 1, 2, 3]), starts([1, 1])
    for indptr, answer in (
        ([0, 1, 4], [1, 3]),
        ([-9, 2, 2**40], [1.5, 3.5]),
        ([3, 1, 2], [0, 2]),
        ([4, 4, 9], [0, 0]),
    ):
        out = ops.paged_attention(
            *args, np.int32([2**31 - 1, 4]), kv_indptr=np.int64(indptr), device=device
        )
        assert column(out) == answer


@pytest.mark.parametrize(("dims", "flat"), [((64, 64), False), ((576, 512), True)])
def test_only_the_keys_that_indices_name_are_read(device, dims, flat):
    random = seeded("indices", dims)
    queries, keys = [1, 3, 0, 1], [300, 70, 5, 9]
    *caches, table = random_cache(random, keys, 24, 1, dims, BF16)
    indices = np.full((6, 50), -1, np.int64)  # the last token is of no sequence
    for row, length in zip(indices, [300, 70, 70, 70, 9, 9]):
        row[:length] = random.permutation(length)[:50]
    indices[0, ::7], indices[0, 1:4], indices[2] = -1, (300, 2**33, -5), -1
    unnamed = np.setdiff1d(np.arange(300), indices[0])
    for cache in caches:
        cache[table[0, unnamed // 24], unnamed % 24] = np.nan
    options = {"indices": indices, "sinks": normal(random, (3,), np.float32)}
    if flat:
        table, options["kv_indptr"] = flattened(table)
    q = normal(random, (6, 3, dims[0]), BF16)
    out = check_paged(device, q, (*caches, table, starts(queries), np.int32(keys)), **options)
    assert np.isfinite(out.astype(np.float32)).all()


def test_indices_leave_the_masks_in_force(device):
    _, k, v = ramp(1, 8)
    args = np.zeros((2, 1, 32), F16), k, v, np.int32([[0]]), starts([2]), np.int32([8])

    def means(indices, **options):
        named = np.int32(indices).reshape(2, -1)
        return column(ops.paged_attention(*args, indices=named, device=device, **options))

    assert means([[7, 0, 2], [7, -1, 0]]) == [2, 4.5]
    assert means([[7, 0, -1], [7, -1, 0]], causal=False) == [4.5, 4.5]
    assert means([[6, 0, 2], [7, 6, 0]], window=(1, 0)) == [7, 7.5]
    assert means([[-1] * 2500 + [3], [1] + [-1] * 2500]) == [4, 2]
    assert means([]) == [0, 0]


@pytest.mark.parametrize(
    ("dims", "stored", "aligned"),
    [
        ((128, 128), None, True),
        ((40, 7), None, False),
        ((128, 64), "float8_e4m3fn", True),
        ((72, 20), "float8_e4m3fnuz", False),
        ((576, None), "float8_e5m2", True),
    ],
)
def test_write_kv_matches_float64_and_skips_bad_slots(device, dims, stored, aligned):
    random = seeded("write", dims)
    dtype, heads = pick(random, *HALVES), 11 if dims[1] else 1
    slots = np.int64([7, -1, 0, 14, 15, 2**32 + 1, 3, -(2**40)])

    def both(make):
        return [dim and laid_out(random, make(dim), aligned) for dim in dims]

    new = both(lambda dim: normal(random, (8, heads, dim), dtype))
    new[0][2, 0] = 0
    caches = both(lambda dim: normal(random, (3, 5, heads, dim), np.dtype(stored or dtype)))
    options = {"k_scale": random.random(heads, np.float32) + 0.5} if aligned else {"v_scale": 0.3}
    scales = {
        f"{side}_token_scale": strided(np.ones((3, 5, heads), np.float32))
        for side, dim in zip("kv", dims)
        if stored and dim
    }
    updated = [x for x in (*caches, *scales.values()) if x is not None]
    before = [None if x is None else x.copy() for x in caches]
    ops.write_kv(*new, *caches, slots, **options, **scales, device=device)
    options |= {name: np.ones_like(x) for name, x in scales.items()}
    assert reference.write_kv_error(updated, *new, *before, slots, **options) <= 1
    assert all(map(only_wrote_inside, updated))


def test_write_kv_fills_the_two_parts_of_one_cache(device):
    cache, k, v = (
        np.zeros((2, 4, 1, 48), F16),
        np.ones((1, 1, 16), F16),
        np.full((1, 1, 32), 2, F16),
    )
    ops.write_kv(k, v, cache[..., 32:], cache[..., :32], np.int32([6]), device=device)
    assert cache[1, 2, 0].tolist() == [2] * 32 + [1] * 16 and cache.sum() == 80


def test_append_kv_takes_a_flat_table_and_writes_scales_by_token(device):
    random = seeded("append")
    k, v, q = (normal(random, (6, heads, 64), BF16) for heads in (2, 2, 4))
    caches, scales = np.zeros((2, 5, 3, 2, 64), E4M3), np.zeros((2, 5, 3, 2), np.float32)
    rest = np.int32([4, 1, 0, 2]), starts([4, 2]), np.int32([5, 7])  # the last token is past them
    cos, sin = normal(random, (2, 8, 24), np.float32)
    options = {"q": q, "cos": cos, "sin": sin, "kv_indptr": starts([2, 2])}
    names = ("k_token_scale", "v_token_scale")
    out = ops.append_kv(k, v, *caches, *rest, **options, **dict(zip(names, scales)), device=device)
    options |= dict(zip(names, np.zeros_like(scales)))
    before = np.zeros_like(caches)
    assert reference.append_kv_error([*caches, *scales, out], k, v, *before, *rest, **options) <= 1
    assert np.count_nonzero(scales) == 2 * 5 * 2


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 9, 4, 64), BF16), ((1, 5, 3, 7), F16), ((4, 2, 5, 3, 24), np.float32)]
)
def test_merging_ignores_the_outputs_of_empty_parts(device, shape, dtype):
    random = seeded("merge", shape)
    outs, lses = normal(random, shape, dtype), normal(random, shape[:-1], np.float32) * 5 + 300
    lses[random.random(lses.shape) < 0.3], lses[..., 0, :], lses[0, ..., 1, 0] = (
        -np.inf,
        -np.inf,
        np.inf,
    )
    outs[np.isinf(lses)] = np.nan
    outs, lses = laid_out(random, outs, shape[-1] == 64), lses.swapaxes(-1, -2)
    results = ops.merge_attention(outs, lses, out=nans(shape[1:], dtype), device=device)
    assert reference.merge_attention_error(results, outs, lses) <= 1
    assert not results[0][..., 0, :, :].any() and (results[1][..., 0] == -np.inf).all()
    assert only_wrote_inside(results[0])


def test_merged_parts_are_attention_over_all_their_keys(device):
    q, k, v = ramp(1, 8)
    cuts = slice(0, 6), slice(6, 6), slice(6, 8)
    parts = [ops.attention(q, k[:, s], v[:, s], return_lse=True, device=device) for s in cuts]
    out, lse = ops.merge_attention(*map(np.stack, zip(*parts)), device=device)
    assert column(out) == [4.5] and lse.item() == pytest.approx(np.log(8))


def test_wrong_arguments_are_refused_by_name():
    q, cache = np.zeros((2, 1, 32), F16), np.zeros((2, 4, 1, 32), F16)
    narrow, scales = cache.astype(E4M3), np.ones((2, 4, 1), np.float32)
    table, rest = np.int32([[0]]), (starts([2]), np.int32([2]))
    paged, slots = (q, cache, cache, table, *rest), np.int32([0, 1])
    for op, args, options, message in (
        (ops.paged_attention, paged, {"kv_indptr": starts([1])}, "flat, since there is kv_indptr"),
        (ops.paged_attention, paged, {"kv_indptr": starts([1, 1])}, "kv_indptr has shape"),
        (ops.paged_attention, paged, {"indices": table}, "a row for each of the 2 tokens"),
        (ops.paged_attention, paged, {"indices": slots[:, None], "bias": q[0, 0, :4]}, "combined"),
        (ops.paged_attention, paged, {"k_scale": scales}, "go in k_token_scale"),
        (ops.paged_attention, paged, {"v_token_scale": scales}, "v_cache of 8-bit floats"),
        (ops.paged_attention, paged, {"quantize_q": True}, "k_cache of 8"),
        (ops.paged_attention, paged, {"out_dtype": "bf16"}, "out_dtype must be float16"),
        (ops.write_kv, (q, q, cache, None, slots), {}, "v and v_cache go together"),
        (ops.write_kv, (q, None, cache, None, slots), {"v_scale": 2}, "but no v"),
        (ops.write_kv, (q, None, cache, None, slots[:1]), {}, "slots has shape"),
        (ops.write_kv, (q, None, narrow, None, slots), {"k_token_scale": scales[:1]}, "must have"),
        (ops.merge_attention, (cache, scales), {}, "heads come before the tokens"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            op(*args, **options, device="emu:gfx942")


def test_a_bias_over_a_flat_table_hides_garbage(device):
    _, k, v = ramp(1, 8)
    v[0, 1] = np.nan
    args = np.zeros((1, 1, 32), F16), k, v, np.zeros(1000, np.int32), starts([1]), np.int32([4])
    out = ops.paged_attention(
        *args, kv_indptr=np.int32([7, 8]), bias=np.bool_([1, 0, 0, 1]), device=device
    )
    assert column(out) == [2.5]
