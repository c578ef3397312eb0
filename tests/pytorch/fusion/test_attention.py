"""Attention, its masks, rotary embedding and the cache write, as the back end finds them."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

from helpers.fusion import checked, normal  # noqa: E402

sdpa = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.bfloat16).min


def grid(q, k):
    rows, columns = (torch.arange(t.shape[2], device=q.device) for t in (q, k))
    return rows[:, None], columns[None]


def heads(place, queries, keys, kv_heads=4, dtype=torch.float16):
    shapes = [(2, 4, queries, 16), *[(2, kv_heads, keys, 16)] * 2]
    return normal(place, *shapes, dtype=dtype)


# Each of the query's index i, the key's j, and whether a key is no padding.
MASKS = {
    "causal": (9, 9, lambda i, j, real: j <= i, "causal"),
    "after a cache": (3, 9, lambda i, j, real: i + 7 > j, "causal"),
    "from the first key": (3, 9, lambda i, j, real: j <= i, "bias"),
    "a window": (9, 9, lambda i, j, real: (j <= i) & (i - j < 3), "causal, window=[2, -1]"),
    "both sides": (9, 9, lambda i, j, real: (j >= i - 1) & (j < i + 3), "window=[1, 2]"),
    "without the diagonal": (9, 9, lambda i, j, real: (j < i) | (j == 0), "bias"),
    "either side": (9, 9, lambda i, j, real: (j <= i) | (j > i + 4), "bias"),
    "a steeper slope": (9, 9, lambda i, j, real: j <= i + i, "bias"),
    "padding": (9, 9, lambda i, j, real: (j <= i) & real, "bias, causal"),
    "one query": (1, 9, lambda i, j, real: (j <= i + 8) & (j > i + 4), "window=[3, -1]"),
    "what always holds": (9, 9, lambda i, j, real: (i >= 0) & (j < 9) & (j <= i), "causal"),
    "all but the last key": (9, 9, lambda i, j, real: (j < 8) & (j <= i), "bias, causal"),
    "a triangle": (9, 9, lambda i, j, real: torch.ones_like(j < i).tril(1), "window=[-1, 1]"),
}


@pytest.mark.parametrize("case", MASKS)
def test_a_mask_of_positions_becomes_a_window(case, place):
    queries, keys, mask, wanted = MASKS[case]
    real = torch.arange(keys, device=place) < torch.tensor([5, 9], device=place).view(2, 1, 1, 1)

    def attend(q, k, v, real):
        return sdpa(q, k, v, mask(*grid(q, k), real))

    tensors = heads(place, queries, keys, dtype=torch.bfloat16)
    assert checked(attend, *tensors, real).fused == [f"attention: {wanted}"]


@pytest.mark.parametrize(("queries", "keys"), [(4, 9), (9, 4), (1, 6)])
def test_is_causal_counts_from_the_first_key(queries, keys, place):
    done = checked(lambda *qkv: sdpa(*qkv, is_causal=True, scale=0.4), *heads(place, queries, keys))
    assert [each.split(":")[0] for each in done.fused] == ["attention"]


def test_repeated_heads_are_not_copied(place):
    def attend(q, k, v):
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)).transpose(1, 2) * 2

    done = checked(attend, *heads(place, 5, 7, 2))
    assert done.fused == ["attention"] and "clone" not in done.left


def test_the_steps_of_sdpas_plain_back_end_are_put_together_again(place):
    def attend(q, k, v):
        return sdpa(q, k, v, is_causal=True, enable_gqa=True)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        done = checked(attend, *heads(place, 7, 7, 2))
    assert done.fused == ["attention: causal"] and "clone" not in done.left


def test_heads_that_are_repeated_as_a_whole_are_not_taken_for_groups(place):
    def attend(q, k, v):
        return sdpa(q, *(t[:, None].expand(2, 2, 2, 7, 16).reshape(2, 4, 7, 16) for t in (k, v)))

    assert checked(attend, *heads(place, 5, 7, 2)).fused == ["attention"]


def written_out(change):
    def attend(q, k, v, extra):
        scores = change(q @ k.mT / 4, *grid(q, k), extra)
        return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v

    return attend


SCORES = {
    "plain": (lambda s, i, j, extra: s, ["attention"]),
    "a bias": (lambda s, i, j, extra: extra + s, ["attention: bias"]),
    "filled": (lambda s, i, j, extra: s.masked_fill(~(j <= i), -torch.inf), ["attention: causal"]),
    "filled above": (
        lambda s, i, j, extra: s.masked_fill(j > i, -torch.inf),
        ["attention: causal"],
    ),
    "a soft cap": (lambda s, i, j, extra: (s / 2).tanh() * 2, ["attention: softcap=2.0"]),
    "very negative": (
        lambda s, i, j, extra: s + torch.where(j <= i, 0, LOWEST).to(s.dtype),
        ["attention: causal"],
    ),
    # The first row is all very negative, and so gets the mean of the values.
    "a row with no key": (
        lambda s, i, j, extra: s + torch.where(j < i, 0, LOWEST).to(s.dtype),
        ["attention: bias"],
    ),
    "a row that is all filled": (
        lambda s, i, j, extra: s.masked_fill(j >= i, LOWEST),
        ["attention: bias"],
    ),
    "a row that is all filled with a little": (
        lambda s, i, j, extra: s.masked_fill(j >= i, -4),
        None,
    ),
    "a row whose keys an earlier fill hides": (
        lambda s, i, j, extra: s.masked_fill(j < 2, -torch.inf).masked_fill(j > i, LOWEST),
        None,
    ),
    "a row whose keys another bias hides": (
        lambda s, i, j, extra: (
            s
            + torch.where(j < 2, -torch.inf, 0).to(s.dtype)
            + torch.where(j <= i, 0, LOWEST).to(s.dtype)
        ),
        ["attention: bias"],
    ),
    "booleans that are added": (lambda s, i, j, extra: s + (j <= i), ["attention: bias"]),
    "integers that are added": (
        lambda s, i, j, extra: s + torch.where(j <= i, 0, -10000),
        ["attention: bias"],
    ),
    "a factor after the bias": (
        lambda s, i, j, extra: (s + extra) * 2,
        None,
    ),
}


@pytest.mark.parametrize("case", SCORES)
def test_attention_that_is_written_out_is_found(case, place):
    change, wanted = SCORES[case]
    extra = torch.randn(2, 4, 6, 6).to(place, torch.bfloat16)
    tensors = heads(place, 6, 6, dtype=torch.bfloat16)
    fused = checked(written_out(change), *tensors, extra).fused
    assert fused == wanted if wanted else [each[:4] for each in fused] == ["gemm", "gemm"]


@pytest.mark.parametrize(("beta", "wanted"), [(1, "attention: bias, causal"), (0, "gemm")])
def test_scores_that_start_from_a_bias_are_found(beta, wanted, place):
    def attend(q, k, v, slopes):
        rows, columns = grid(q, k)
        scores = slopes.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, beta=beta, alpha=0.3)
        return scores.view(2, 4, 6, 6).masked_fill(columns > rows, -torch.inf).softmax(-1) @ v

    assert checked(attend, *heads(place, 6, 6), *normal(place, (8, 1, 6))).fused[0] == wanted


def test_attention_whose_weights_are_returned_stays_apart(place):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert checked(attend, *heads(place, 6, 6)).fused == ["gemm", "gemm"]


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def tables(angles, doubled=True):
    angles = torch.cat((angles, angles), -1) if doubled else angles
    return angles.cos(), angles.sin()


def by_halves(x, angles):
    (first, second), (cos, sin) = x.chunk(2, -1), tables(angles, doubled=False)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def partly(x, angles):
    return torch.cat((turned(x[..., :8], *tables(angles[..., :4])), x[..., 8:]), -1)


def by_neighbours(x, angles, join=lambda pieces: torch.stack(pieces, -1).flatten(-2)):
    first, second, (cos, sin) = x[..., ::2], x[..., 1::2], tables(angles, doubled=False)
    return join((first * cos - second * sin, second * cos + first * sin))


def neighbours_turned(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


ROTATIONS = {
    "neighbours": (by_neighbours, (5, 8), ["rotary: interleaved"]),
    "neighbours to halves": (
        lambda x, a: by_neighbours(x, a, lambda pieces: torch.cat(pieces, -1)),
        (5, 8),
        ["rotary"],
    ),
    "neighbours of whole heads": (
        lambda x, a: neighbours_turned(x, *tables(a.repeat_interleave(2, -1), doubled=False)),
        (5, 8),
        ["rotary: interleaved"],
    ),
    "neighbours with the tables of halves": (
        lambda x, a: neighbours_turned(x, *tables(a)),
        (5, 8),
        [],
    ),
    "whole heads": (lambda x, a: turned(x, *tables(a)), (5, 8), ["rotary"]),
    "halves": (by_halves, (1, 1, 5, 8), ["rotary"]),
    "a table for each sequence": (lambda x, a: turned(x, *tables(a)), (2, 1, 5, 8), ["rotary"]),
    "tokens before heads": (lambda x, a: turned(x, *tables(a)), (2, 4, 1, 8), ["rotary"]),
    "one position for each sequence": (by_halves, (2, 1, 1, 8), ["rotary"]),
    "a part of each head": (partly, (5, 8), ["rotary"]),
    "a norm first": (
        lambda x, a: turned(F.rms_norm(x, (16,), x[0, 0, 0], 1e-3), *tables(a)),
        (5, 8),
        ["rotary: norm_weight"],
    ),
    "halves that differ": (lambda x, a: turned(x, *tables(a, doubled=False)), (5, 16), []),
    "angles for each head": (lambda x, a: turned(x, *tables(a)), (4, 5, 8), []),
}


@pytest.mark.parametrize("case", ROTATIONS)
def test_rotary_embedding_is_found_where_it_is_one(case, place):
    function, angles, wanted = ROTATIONS[case]
    x, angles = normal(place, (2, 4, 5, 16), angles)
    assert checked(function, x, angles * 3).fused == wanted


def test_a_result_that_stays_in_float32_is_not_rounded(place):
    def program(x, angles):
        return (x.float() @ x.float().mT / 16).softmax(-1) @ x.float(), by_halves(x, angles)

    tensors = *normal(place, (2, 4, 5, 16)), torch.randn(5, 8, device=place)
    done = checked(program, *tensors)
    torch.testing.assert_close(done(*tensors), program(*tensors))
    assert done.fused == ["attention", "rotary"]


@pytest.mark.parametrize("rest", ["eager", "inductor"])
def test_a_static_cache_is_written_by_the_kernel_that_rotates(rest, place):
    def step(q, k, v, angles, keys, values, places):
        cos, sin = tables(angles)
        q, k = turned(q, cos, sin), turned(k, cos, sin)
        keys.index_copy_(2, places, k)
        values.index_copy_(2, places, v)
        seen = torch.arange(9, device=q.device) <= places[:, None]
        return sdpa(q, keys, values, seen, enable_gqa=True)

    caches = normal(place, (2, 2, 9, 16), (2, 2, 9, 16))
    places = torch.tensor([4, 5, 6], device=place)
    done = checked(step, *heads(place, 3, 3, 2), *normal(place, (3, 8)), *caches, places, rest=rest)
    assert done.fused == ["attention: bias", "write_kv: v, v_cache, q, cos"]
