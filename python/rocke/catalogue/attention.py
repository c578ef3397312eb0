"""Attention, one sequence at a time with its whole matrix of scores.

The keywords are those of rocke.ops. Inside, arrays are [heads, tokens, dim].

A sequence may reach outside its tensors or its block table. The keys there are hidden, as are those
in a page that the cache lacks, and all other tokens keep their positions. A logit that a ragged
batch's bias does not reach is NaN.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np

from rocke._arrays import numpy_dtype
from rocke._native import Device, Tensor
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.catalogue._dropout import kept_weights
from rocke.catalogue._fields import FP8, HALVES, dtype_among, flag, share, size
from rocke.catalogue._problem import Arrays, Data, Problem

_STARTS = ("cu_seqlens_q", "cu_seqlens_k")
_CACHES = ("k_cache", "v_cache")
_TOKEN_SCALES = ("k_token_scale", "v_token_scale")
_FLUSHED = 2.0**-112  # kernels may flush a smaller weight
_SHORT_SUM = 2.0**-13  # what Hopper's sum of 128 products of 8-bit floats may lose


@dataclass
class _Sequence:
    queries: Any  # indexes the sequence's rows of q
    keys: Any
    q: Real
    k: Real  # repeated for each query head
    v: Real
    scale: float
    weights: Real
    lse: Real
    slopes: Real | float  # of the softcap
    drift: Real  # how far float32 may move a logit of each row
    kept: Real | float  # what dropout multiplies the weights by
    ahead: Real  # of a key, from a query's position


@dataclass
class _Span:
    """The tokens of a sequence that a tensor holds."""

    at: Any  # indexes them in the tensor
    numbers: Any  # counts them within the sequence
    length: int  # of the whole sequence
    shown: Any = True


def _spans(starts: Any, total: int) -> list[_Span]:
    spans = []
    for first, last in pairwise(map(int, starts)):
        start, end = (min(max(each, 0), total) for each in (first, last))
        numbers = np.arange(start, end) + float(-first)
        spans.append(_Span(slice(start, end), numbers, last - first))
    return spans


def _visible(ahead: Real, causal: bool, window: Any) -> Any:
    left, right = (np.inf if side in (None, -1) else side for side in window or (None, None))
    return (ahead >= -left) & (ahead <= (0 if causal else right))


def _bias_terms(bias: Any, queries: _Span, keys: _Span) -> Real:
    terms = np.where(bias, 0, -np.inf) if bias.dtype == bool else real(bias)
    for axis, span in ((1, queries), (2, keys)):
        if (length := terms.shape[axis]) != 1:
            padded = np.insert(terms, length, np.nan, axis)
            terms = padded.take(np.minimum(span.numbers, length).astype(int), axis)
    return terms


def _of_sequence(array: Any, index: int) -> Any:
    array = np.asarray(array)
    array = array.reshape((1,) * (4 - array.ndim) + array.shape)
    return array[index if len(array) > 1 else 0]


def _sequences(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    block_mask: Any = None,
    block_size: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    key_ranges: Any = None,
    dropout: float = 0.0,
    seed: Any = 0,
    offset: Any = 0,
    paged: list[_Span] | None = None,
    indices: Any = None,
    short_sums: bool = False,
) -> Iterator[_Sequence]:
    heads, dim = q.shape[-2:]
    scale = dim**-0.5 if scale is None else scale
    if cu_seqlens_q is None:
        sides = [
            [_Span(i, np.arange(n), n) for i in range(len(q))] for n in (q.shape[1], k.shape[1])
        ]
    else:
        sides = [
            _spans(cu_seqlens_q, len(q)),
            _spans(cu_seqlens_k, len(k)) if paged is None else paged,
        ]
    for index, (of_q, of_k) in enumerate(zip(*sides)):
        queries, keys = of_q.at, of_k.at
        own = real(q[queries]).swapaxes(0, 1)
        own_k, own_v = (
            real(x[keys]).swapaxes(0, 1).repeat(heads // x.shape[-2], 0) for x in (k, v)
        )
        rows, columns = own.shape[1], own_k.shape[1]
        if key_ranges is not None:
            first, end = key_ranges[index]
            of_k.shown = (of_k.numbers >= first) & (of_k.numbers < end)
            own_k, own_v = (np.where(of_k.shown[:, None], x, 0) for x in (own_k, own_v))
        logits = scale * own @ own_k.swapaxes(1, 2)
        lost = (dim / 8 + 8) * ULP + (_SHORT_SUM * max(dim / 128, 1) if short_sums else 0)
        drift = lost * abs(scale) * np.abs(own) @ np.abs(own_k).swapaxes(1, 2)
        slopes: Real | float = 1.0
        if softcap:
            logits, slopes = softcap * np.tanh(logits / softcap), 1 - np.tanh(logits / softcap) ** 2
            drift += 1e-6 * softcap
        positions = of_q.numbers + float(of_k.length - of_q.length)
        ahead = of_k.numbers - positions[:, None]
        seen = np.broadcast_to(_visible(ahead, causal, window) & of_k.shown, logits.shape)
        if indices is not None:
            counts = np.zeros((rows, columns + 1))
            named = np.where((indices[queries] >= 0), np.minimum(indices[queries], columns), -1)
            np.add.at(counts, (np.arange(rows)[:, None], named), 1)
            seen = seen & (counts[:, :-1] > 0)
            logits = logits + np.log(np.maximum(counts[:, :-1], 1))
        if alibi_slopes is not None:
            logits = logits - _of_sequence(real(alibi_slopes)[..., None, None], index) * abs(ahead)
        if bias is not None:
            term = _bias_terms(_of_sequence(bias, index), of_q, of_k)
            seen, logits = seen & (term != -np.inf), logits + term
        if block_mask is not None:
            height, width = np.broadcast_to(128 if block_size is None else block_size, 2)
            blocks = np.broadcast_to(
                _of_sequence(block_mask, index), (heads, -(-rows // height), -(-columns // width))
            )
            seen = seen & blocks.repeat(height, 1).repeat(width, 2)[:, :rows, :columns]
        logits = np.where(seen, logits, -np.inf)
        sink = -np.inf if sinks is None else real(sinks).reshape(-1, 1, 1)
        top = np.maximum(logits.max(2, keepdims=True, initial=-1e300), sink)
        weights = np.exp(logits - top)
        total = weights.sum(2, keepdims=True) + np.exp(sink - top)
        weights /= np.where(total == 0, 1, total)
        drift = np.where(weights > 1e-30, drift + 4 * ULP * np.abs(logits), 0)
        drift = drift.max(2, keepdims=True, initial=0) + (columns / 8 + 32) * ULP
        with np.errstate(divide="ignore"):
            lse = (top + np.log(total))[..., 0]
        kept: Real | float = 1.0
        if dropout:
            kept = kept_weights(weights.shape, index, dropout, seed, offset) / (1 - dropout or 1)
        yield _Sequence(
            queries, keys, own, own_k, own_v, scale, weights, lse, slopes, drift, kept, ahead
        )


def _rounded(values: Real, dtype: Any, lift: Real | float = 1.0) -> Real:
    """How far rounding to a type may move each of the values. float16 rounds them times `lift`."""
    limits = ml_dtypes.finfo(dtype)
    least = float(limits.smallest_subnormal) / 2 / lift if dtype == np.float16 else _FLUSHED
    moved: Real = np.abs(values) * float(limits.eps) / 2 + np.minimum(np.abs(values), least)
    return moved


def _weight_slack(s: _Sequence, dtype: Any) -> Real:
    return (_rounded(s.weights, dtype, 2.0**12) + 2 * s.drift * s.weights) * s.kept


def _row_scales(rows: Any, dtype: Any) -> Any:
    """What takes each row's largest element to the largest of an 8-bit type, in float32."""
    largest = np.fmax.reduce(np.abs(rows), -1, keepdims=True, initial=0).astype(np.float32)
    return np.maximum(largest / np.float32(ml_dtypes.finfo(dtype).max), np.finfo(np.float32).tiny)


def _saturated(rows: Any, dtype: Any) -> Any:
    limit = float(ml_dtypes.finfo(dtype).max) if np.dtype(dtype).itemsize == 1 else np.inf
    return np.clip(rows, -limit, limit)


def _forward(
    q: Any,
    k: Any,
    v: Any,
    half: Any = np.float16,
    *,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    quantize_q: bool = False,
    key_type: Any = None,
    **options: Any,
) -> tuple[Real, Real, Real, Real]:
    """`half` is the type of the weights if q has 8 bits, and `key_type` that which k came from."""
    options["short_sums"] = quantize_q or q.itemsize == 1
    half = half if q.itemsize == 1 else q.dtype
    if quantize_q:
        narrow = k.dtype if key_type is None else key_type
        scales = _row_scales(q := q.astype(np.float32), narrow)
        q = real(_saturated(q / scales, narrow).astype(narrow)) * scales
    q = real(q) * real(1 if q_scale is None else q_scale)[..., None]
    k, v = real(k) * _scale_of(k_scale), real(v) * _scale_of(v_scale)
    out, slack = np.zeros((2, *q.shape[:-1], v.shape[-1]))
    sinks = options.get("sinks")  # all that a token of no sequence sees
    lse, lse_slack = np.zeros((2, *q.shape[:-1]))
    lse += -np.inf if sinks is None else real(sinks)
    for s in _sequences(q, k, v, **options):
        out[s.queries] = (s.weights * s.kept @ s.v).swapaxes(0, 1)
        slack[s.queries] = (_weight_slack(s, half) @ np.abs(s.v)).swapaxes(0, 1)
        lse[s.queries], lse_slack[s.queries] = s.lse.T, 2 * s.drift[..., 0].T
    return out, slack, lse.swapaxes(-1, -2), lse_slack.swapaxes(-1, -2)


def attention(q: Any, k: Any, v: Any, **options: Any) -> tuple[Real, Real]:
    """The output and the log-sum-exp."""
    return _forward(q, k, v, **options)[::2]


def attention_error(
    result: Any, q: Any, k: Any, v: Any, *, lse: Any = None, **options: Any
) -> float:
    """The worst error of `result` and any `lse`, as a fraction of what rounding allows.

    Scores are summed in float32, and weights are rounded to the type of the result.
    """
    out, slack, exact_lse, lse_slack = _forward(q, k, v, result.dtype, **options)
    error = worst_error(result, out, slack)
    return error if lse is None else max(error, worst_error(lse, exact_lse, lse_slack))


def _gaps(s: _Sequence, dout: Any, dlse: Any, dtype: Any) -> tuple[Real, Real, Real]:
    """What multiplies each weight to give its logit's gradient, the slack of that, and the same
    factor for a sink.
    """
    do = real(dout[s.queries]).swapaxes(0, 1)
    out, values = s.weights * s.kept @ s.v, s.v.swapaxes(1, 2)
    of_row = -(out * do).sum(2, keepdims=True)
    # The kernel has the output as the forward pass rounded it.
    out_slack = _weight_slack(s, dtype) @ np.abs(s.v) + _rounded(out, dtype)
    slack = (out_slack * np.abs(do)).sum(2, keepdims=True)
    if dlse is not None:
        given = real(dlse).swapaxes(-1, -2)[s.queries].T[..., None]
        given = np.where(s.lse[..., None] == -np.inf, 0, given)
        of_row, slack = of_row + given, slack + 4 * ULP * np.abs(given)
    slack = slack + (do.shape[2] / 8 + 8) * ULP * np.abs(do) @ np.abs(values) * s.kept
    return do @ values * s.kept + of_row, slack, of_row


def _backward(dout: Any, q: Any, k: Any, v: Any, dlse: Any = None, **options: Any) -> list[Real]:
    """For each of q, k and v, its gradient and that gradient's slack, stacked."""
    results = [np.zeros((2, *x.shape)) for x in (q, k, v)]
    for s in _sequences(q, k, v, **options):
        do, loose = real(dout[s.queries]).swapaxes(0, 1), _weight_slack(s, q.dtype)
        gap, gap_slack, _ = _gaps(s, dout, dlse, q.dtype)
        ds = s.weights * gap * s.slopes
        lift = 2.0**10 / max(np.nan_to_num(np.abs(ds)).max(initial=0), 2.0**6)
        ds_slack = _rounded(ds, q.dtype, lift) + s.weights * (gap_slack + 4 * s.drift * np.abs(gap))
        factors = (
            (s.queries, ds, ds_slack, s.scale * s.k),
            (s.keys, ds.swapaxes(1, 2), ds_slack.swapaxes(1, 2), s.scale * s.q),
            (s.keys, (s.weights * s.kept).swapaxes(1, 2), loose.swapaxes(1, 2), do),
        )
        for result, (rows, left, slack, right) in zip(results, factors):
            for target, product in zip(result, (left @ right, slack @ np.abs(right))):
                heads = target.shape[-2]
                grouped = product.reshape(heads, len(product) // heads, *product.shape[1:])
                target[rows] = grouped.sum(1).swapaxes(0, 1)
    return results


def attention_backward(dout: Any, q: Any, k: Any, v: Any, **options: Any) -> tuple[Real, ...]:
    """(dq, dk, dv)."""
    return tuple(each[0] for each in _backward(dout, q, k, v, **options))


def attention_backward_error(
    results: Any, dout: Any, q: Any, k: Any, v: Any, **options: Any
) -> float:
    """The worst error of (dq, dk, dv), as a fraction of what rounding allows."""
    exact = _backward(dout, q, k, v, **options)
    return max(worst_error(got, *pair) for got, pair in zip(results, exact, strict=True))


def _scale_of(scale: Any) -> Real:
    return real(1 if scale is None else scale).reshape(-1, 1)


def _places(cache: Any, pages: Any, positions: Any) -> tuple[Any, Any, Any]:
    """The page and the slot of each position, and whether the table and the cache have them."""
    entries, slots = np.divmod(positions, cache.shape[1])
    listed = (entries >= 0) & (entries < len(pages))
    found = np.append(pages, -1)[np.where(listed, entries, 0).astype(int)]
    return found, slots.astype(int), listed & (found >= 0) & (found < len(cache))


def _tables(block_table: Any, kv_indptr: Any) -> Any:
    """The pages of each sequence."""
    if kv_indptr is None:
        return block_table
    return [block_table[span.at] for span in _spans(kv_indptr, len(block_table))]


def _as_ragged(
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    cu_seqlens_q: Any,
    seqlens_k: Any,
    *,
    kv_indptr: Any = None,
    k_token_scale: Any = None,
    v_token_scale: Any = None,
    causal: bool = True,
    **options: Any,
) -> dict[str, Any]:
    spans, start = [], 0
    keys, values = ([np.zeros((0, *cache.shape[2:]))] for cache in (k_cache, v_cache))
    sides = (keys, k_cache, k_token_scale), (values, v_cache, v_token_scale)
    tables = _tables(block_table, kv_indptr)
    for pages, length, own in zip(tables, map(int, seqlens_k), _spans(cu_seqlens_q, 2**62)):
        numbers = np.arange(min(length, len(pages) * k_cache.shape[1]))
        found, slots, held = _places(k_cache, pages, numbers)
        if options.get("indices") is not None:
            held &= np.isin(numbers, options["indices"][own.at])
        for rows, cache, scales in sides:
            at = found[held], slots[held]
            rows.append(np.zeros((len(numbers), *cache.shape[2:])))
            rows[-1][held] = cache[at]
            if scales is not None:
                rows[-1][held] *= real(np.broadcast_to(scales, cache.shape[:3])[at])[..., None]
        spans.append(_Span(slice(start, start + len(numbers)), numbers, length, held))
        start += len(numbers)
    return options | {
        "k": np.concatenate(keys),
        "v": np.concatenate(values),
        "key_type": k_cache.dtype,
        "causal": causal,
        "cu_seqlens_q": cu_seqlens_q,
        "paged": spans,
    }


def paged_attention(q: Any, *cache: Any, **options: Any) -> tuple[Real, Real]:
    """The output and the log-sum-exp."""
    return attention(q, **_as_ragged(*cache, **options))


def paged_attention_error(result: Any, q: Any, *cache: Any, **options: Any) -> float:
    """As `attention_error`."""
    return attention_error(result, q, **_as_ragged(*cache, **options))


class _Heads(Problem):
    return_lse = block_size = q_factor = k_factor = v_factor = None
    batch: int = 1
    heads: int = 4
    kv_heads: int | None = flag(None, "by default as many as --heads", type=size)
    seqlen: int = flag(256, "the keys of a sequence")
    seqlen_q: int | None = flag(
        None, "its queries; by default --seqlen, or 1 with a cache", type=size
    )
    head_dim: int = 128
    v_head_dim: int | None = flag(None, "by default --head-dim", type=size)
    dtype: str = flag("f16", type=dtype_among("f32", *HALVES, *FP8))

    def rows(self, name: str) -> tuple[int, int]:
        """The heads and head size of q, k or v."""
        heads = self.heads if name == "q" or self.kv_heads is None else self.kv_heads
        return heads, self.head_dim if name != "v" or self.v_head_dim is None else self.v_head_dim


class _Masked(_Heads):
    window: int | None = flag(None, "how many earlier keys a query sees", type=size)
    alibi: bool = flag(False, "with a slope for each head")
    bias: bool = flag(False, "with a term for each query and key")
    sinks: bool = flag(False, "with one more logit for each head")

    def options(self) -> dict[str, Any]:
        return super().options() | ({} if self.window is None else {"window": (self.window, -1)})

    def share_seen(self, queries: int) -> float:
        """Of a sequence's keys, by any of its queries."""
        return 1 if self.window is None else min((self.window + queries) / max(self.seqlen, 1), 1)

    def terms(self, data: Data, queries: int, keys: int) -> dict[str, Any]:
        """The tensors that change the scores, for sequences no longer than this."""
        terms = {}
        if self.alibi:
            slopes = np.geomspace(0.5, 2**-8, self.heads)
            terms["alibi_slopes"] = data.made((self.heads,), "f32", lambda _: slopes)
        if self.bias:
            terms["bias"] = data.normal((queries, keys), "f16" if self.dtype in FP8 else self.dtype)
        if self.sinks:
            terms["sinks"] = data.normal((self.heads,), "f32")
        return terms


class _Uncached(_Masked):
    ragged: bool = flag(False, "cut the batch's tokens into sequences of random lengths")
    sparsity: float = flag(0.0, "the share of 128x128 blocks that a random mask hides", type=share)

    def inputs(self, data: Data) -> dict[str, Any]:
        queries = self.seqlen if self.seqlen_q is None else self.seqlen_q
        lengths = {"q": queries, "k": self.seqlen, "v": self.seqlen}
        arrays = {}
        for name, length in lengths.items():
            tokens = (self.batch * length,) if self.ragged else (self.batch, length)
            arrays[name] = data.normal((*tokens, *self.rows(name)), self.dtype)
        longest = [arrays[name].shape[-3] for name in "qk"]
        if self.ragged:
            for name, total in zip(_STARTS, longest, strict=True):
                cut = partial(_random_starts, self.batch, total)
                arrays[name] = data.made((self.batch + 1,), "i32", cut)
        if self.sparsity:
            blocks = [-(-length // 128) for length in longest]
            arrays["block_mask"] = data.made(
                blocks, "i1", lambda random: random.random(blocks) >= self.sparsity
            )
        return arrays | self.terms(data, *longest)

    def flops_on(self, arrays: Arrays) -> float:
        flops = super().flops_on(arrays)
        if self.ragged:
            one = partial(self.replace, batch=1, ragged=False, sparsity=0.0)
            lengths = zip(*(np.diff(arrays[name]).tolist() for name in _STARTS))
            flops = sum(one(seqlen_q=q, seqlen=k).flops_on(arrays) for q, k in lengths)
        return flops * float(arrays["block_mask"].mean()) if self.sparsity else flops

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        return {} if self.seqlen_q is None else dict.fromkeys("kv", self.share_seen(self.seqlen_q))


class Attention(_Uncached):
    """Attention's forward pass, on [batch, seq, heads, dim]."""

    op = "attention"
    padded: bool = flag(False, "each sequence has a random range of the keys")

    def inputs(self, data: Data) -> dict[str, Any]:
        def ranges(random: np.random.Generator) -> Any:
            return np.sort(random.integers(self.seqlen + 1, size=(self.batch, 2)))

        arrays = super().inputs(data)
        if self.padded:
            arrays["key_ranges"] = data.made((self.batch, 2), "i32", ranges)
        return arrays

    def flops_on(self, arrays: Arrays) -> float:
        kept = np.diff(arrays["key_ranges"]).mean() / max(self.seqlen, 1) if self.padded else 1
        return super().flops_on(arrays) * float(kept)

    def error(self, arrays: Arrays) -> float:
        return attention_error(arrays["out"], **self.arguments(arrays))


def _random_starts(batch: int, total: int, random: np.random.Generator) -> list[int]:
    return [0, *sorted(random.integers(total + 1, size=max(batch - 1, 0))), total][: batch + 1]


class _Differentiated(_Uncached):
    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = super().inputs(data)
        *batch, queries, heads, _ = arrays["q"].shape
        shape = (*batch, queries, heads, self.rows("v")[1])
        exact = lru_cache(partial(attention, **self.arguments(arrays, "deterministic", "of")))
        return arrays | {
            "dout": data.normal(shape, self.dtype),
            "out": data.made(shape, self.dtype, lambda _: exact()[0]),
            "lse": data.made((*batch, heads, queries), "f32", lambda _: exact()[1]),
        }


class AttentionBackward(_Differentiated):
    """Attention's gradients."""

    op = "attention_backward"

    def error(self, arrays: Arrays) -> float:
        given = self.arguments(arrays, "lse", "deterministic")
        gradients = [given.pop(name) for name in ("dq", "dk", "dv")]
        return attention_backward_error(gradients, **given)


class _Cached(_Heads):
    page_size: int = 16
    cache_dtype: str | None = flag(None, "by default --dtype", type=dtype_among(*FP8))
    token_scales: bool = flag(False, "an 8-bit cache has a scale for each token and head")

    @property
    def queries(self) -> int:
        return 1 if self.seqlen_q is None else self.seqlen_q

    def shares_of_cache(self, arrays: Arrays, share_of_tokens: float) -> dict[str, float]:
        filled = self.seqlen / (arrays["block_table"].shape[1] * self.page_size)
        parts = (*_CACHES, *_TOKEN_SCALES, "block_table")
        return dict.fromkeys(filter(arrays.__contains__, parts), share_of_tokens * filled)

    def tokens(self, data: Data, names: str) -> dict[str, Any]:
        """Those of q, k and v that are named, and the caches with their shuffled pages."""
        queries = self.queries
        each = max(-(-self.seqlen // max(self.page_size, 1)), 1)
        pages = self.batch * each
        arrays = {
            name: data.normal((self.batch * queries, *self.rows(name)), self.dtype)
            for name in names
        }
        for name in "kv":
            arrays[f"{name}_cache"] = data.normal(
                (pages, self.page_size, *self.rows(name)), self.cache_dtype or self.dtype
            )
        for name in _TOKEN_SCALES if self.token_scales else ():
            arrays[name] = data.uniform(arrays["k_cache"].shape[:3], "f32", 0.5, 2)
        return arrays | {
            "block_table": data.made(
                (self.batch, each), "i32", lambda random: random.permutation(pages)
            ),
            "cu_seqlens_q": data.made(
                (self.batch + 1,), "i32", lambda _: np.arange(self.batch + 1) * queries
            ),
            "seqlens_k": data.made((self.batch,), "i32", lambda _: [self.seqlen] * self.batch),
        }


def _with_view(cache: Any, columns: int) -> tuple[Any, Any]:
    """A cache and a view of its first columns."""
    if columns > cache.shape[-1]:
        raise ValueError(f"latent values have at most {cache.shape[-1]} columns, not {columns}.")
    if isinstance(cache, np.ndarray):
        return cache, cache[..., :columns]
    # Tensors with no memory are views of each other only at an address other than 0.
    strides = [stride * numpy_dtype(cache.dtype).itemsize for stride in cache.strides]
    whole, view = (
        Tensor.from_host(cache, 256, cache.dtype, shape, strides, False)
        for shape in (cache.shape, (*cache.shape[:-1], columns))
    )
    return whole, view


class PagedAttention(_Masked, _Cached):
    """Attention over a paged cache."""

    op = "paged_attention"
    top_keys: int | None = flag(None, "each query sees this many random keys", type=size)
    latent: bool = flag(False, "the values are the keys' first --v-head-dim columns, as in MLA")

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = self.tokens(data, "q") | self.terms(data, self.queries, self.seqlen)
        if self.latent:
            if self.v_head_dim is None:
                raise ValueError(
                    "latent needs v_head_dim, the columns of a key that are its value."
                )
            arrays["k_cache"], arrays["v_cache"] = _with_view(arrays["k_cache"], self.v_head_dim)
        if self.top_keys is not None:
            shape = (self.batch * self.queries, self.top_keys)
            keys = np.arange(max(self.seqlen, self.top_keys))
            arrays["indices"] = data.made(
                shape,
                "i32",
                lambda random: [random.permutation(keys)[: shape[1]] for _ in range(shape[0])],
            )
        return arrays

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        named = 1 if self.top_keys is None else self.queries * self.top_keys / max(self.seqlen, 1)
        shares = self.shares_of_cache(arrays, min(self.share_seen(self.queries), named))
        return shares | ({"v_cache": 0} if self.latent else {})

    def error(self, arrays: Arrays) -> float:
        return paged_attention_error(arrays["out"], **self.arguments(arrays))


def _each_schedule(problem: Problem, device: Device) -> Iterator[Problem]:
    runnable = [c.config for c in problem.plan(device.arch).candidates if not c.obstacle]
    for config in {re.sub(r" (pack|splits|band)=\w+", "", c): c for c in runnable}.values():
        yield problem.replace(config=config)


def selftest_problems(device: Device) -> Iterator[Problem]:
    for kind in (Attention, AttentionBackward):
        small = kind(heads=2, kv_heads=1, seqlen=300, dtype="bf16", causal=True)
        yield from _each_schedule(small, device)
        yield kind(batch=2, heads=3, seqlen=77, seqlen_q=45, head_dim=40, window=20, softcap=5.0)
        yield kind(heads=1, seqlen=70, head_dim=192, v_head_dim=128)
        yield small.replace(batch=3, seqlen=70, head_dim=64, ragged=True, alibi=True)
        yield small.replace(head_dim=64, causal=False, sparsity=0.5, bias=True)
    dropping = {"batch": 2, "heads": 2, "seqlen": 70, "head_dim": 64, "dropout": 0.2}
    yield from (kind(**dropping) for kind in (Attention, AttentionBackward))
    decode = PagedAttention(batch=3, heads=8, kv_heads=2, seqlen=700, dtype="bf16", causal=True)
    yield from (decode, decode.replace(cache_dtype="fp8e4m3", page_size=5, seqlen_q=3))
    yield decode.replace(seqlen=100, seqlen_q=70, head_dim=64, bias=True, sinks=True)
    yield decode.replace(kv_heads=1, seqlen=100, head_dim=576, v_head_dim=512)
    yield decode.replace(kv_heads=1, seqlen=300, head_dim=576, v_head_dim=512, latent=True)
    narrow = decode.replace(seqlen=150, cache_dtype="fp8e4m3")
    yield narrow.replace(token_scales=True, top_keys=40)
    yield narrow.replace(seqlen_q=70, quantize_q=True)
    yield Attention(heads=2, seqlen=150, dtype="fp8e4m3", causal=True)
    yield Attention(batch=2, heads=2, seqlen=70, head_dim=64, dtype="f32", padded=True)
    if device.emulated:
        return
    for stored in (None, "fp8e4m3"):
        yield from _each_schedule(decode.replace(seqlen_q=70, cache_dtype=stored), device)
    yield decode.replace(dtype="f32")
    yield Attention(batch=10, heads=8, seqlen=400, head_dim=64, padded=True)
    # Enough tiles that a persistent workgroup takes several.
    for kind in (Attention, AttentionBackward):
        yield kind(batch=10, heads=8, seqlen=400, causal=True)
    yield from (Attention(batch=10, heads=8, seqlen=400, head_dim=dim) for dim in (64, 128))
