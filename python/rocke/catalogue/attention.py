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

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.catalogue._fields import FP8, HALVES, dtype_among, flag, share, size
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.elementwise import rotary

_STARTS = ("cu_seqlens_q", "cu_seqlens_k")
_CACHES = ("k_cache", "v_cache")
_FLUSHED = 2.0**-112  # kernels may flush a smaller weight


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
    paged: list[_Span] | None = None,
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
        logits = scale * own @ own_k.swapaxes(1, 2)
        drift = (dim / 8 + 8) * ULP * abs(scale) * np.abs(own) @ np.abs(own_k).swapaxes(1, 2)
        slopes: Real | float = 1.0
        if softcap:
            logits, slopes = softcap * np.tanh(logits / softcap), 1 - np.tanh(logits / softcap) ** 2
            drift += 1e-6 * softcap
        positions = of_q.numbers + float(of_k.length - of_q.length)
        ahead = of_k.numbers - positions[:, None]
        seen = np.broadcast_to(_visible(ahead, causal, window) & of_k.shown, logits.shape)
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
        yield _Sequence(queries, keys, own, own_k, own_v, scale, weights, lse, slopes, drift)


def _rounded(values: Real, dtype: Any, lift: Real | float = 1.0) -> Real:
    """How far rounding to a type may move each of the values. float16 rounds them times `lift`."""
    limits = ml_dtypes.finfo(dtype)
    least = float(limits.smallest_subnormal) / 2 / lift if dtype == np.float16 else _FLUSHED
    moved: Real = np.abs(values) * float(limits.eps) / 2 + np.minimum(np.abs(values), least)
    return moved


def _weight_slack(s: _Sequence, dtype: Any) -> Real:
    return _rounded(s.weights, dtype, 2.0**12) + 2 * s.drift * s.weights


def _forward(q: Any, k: Any, v: Any, **options: Any) -> tuple[Real, Real, Real, Real]:
    out, slack = np.zeros((2, *q.shape[:-1], v.shape[-1]))
    sinks = options.get("sinks")  # all that a token of no sequence sees
    lse, lse_slack = np.zeros((2, *q.shape[:-1]))
    lse += -np.inf if sinks is None else real(sinks)
    for s in _sequences(q, k, v, **options):
        out[s.queries] = (s.weights @ s.v).swapaxes(0, 1)
        slack[s.queries] = (_weight_slack(s, q.dtype) @ np.abs(s.v)).swapaxes(0, 1)
        lse[s.queries], lse_slack[s.queries] = s.lse.T, 2 * s.drift[..., 0].T
    return out, slack, lse.swapaxes(-1, -2), lse_slack.swapaxes(-1, -2)


def attention(q: Any, k: Any, v: Any, **options: Any) -> tuple[Real, Real]:
    """The output and the log-sum-exp."""
    return _forward(q, k, v, **options)[::2]


def attention_error(
    result: Any, q: Any, k: Any, v: Any, *, lse: Any = None, **options: Any
) -> float:
    """The worst error of `result` and any `lse`, as a fraction of what rounding allows.

    Scores are summed in float32, and weights are rounded to q's type.
    """
    out, slack, exact_lse, lse_slack = _forward(q, k, v, **options)
    error = worst_error(result, out, slack)
    return error if lse is None else max(error, worst_error(lse, exact_lse, lse_slack))


def _backward(dout: Any, q: Any, k: Any, v: Any, **options: Any) -> list[Real]:
    """For each of q, k and v, its gradient and that gradient's slack, stacked."""
    results = [np.zeros((2, *x.shape)) for x in (q, k, v)]
    for s in _sequences(q, k, v, **options):
        do = real(dout[s.queries]).swapaxes(0, 1)
        out, loose = s.weights @ s.v, _weight_slack(s, q.dtype)
        gap = do @ s.v.swapaxes(1, 2) - (out * do).sum(2, keepdims=True)
        ds = s.weights * gap * s.slopes
        # The kernel has the output as the forward pass rounded it.
        out_slack = loose @ np.abs(s.v) + _rounded(out, q.dtype)
        gap_slack = (out_slack * np.abs(do)).sum(2, keepdims=True)
        gap_slack = gap_slack + (do.shape[2] / 8 + 8) * ULP * np.abs(do) @ np.abs(s.v).swapaxes(
            1, 2
        )
        lift = 2.0**10 / max(np.nan_to_num(np.abs(ds)).max(initial=0), 2.0**6)
        ds_slack = _rounded(ds, q.dtype, lift) + s.weights * (gap_slack + 4 * s.drift * np.abs(gap))
        factors = (
            (s.queries, ds, ds_slack, s.scale * s.k),
            (s.keys, ds.swapaxes(1, 2), ds_slack.swapaxes(1, 2), s.scale * s.q),
            (s.keys, s.weights.swapaxes(1, 2), loose.swapaxes(1, 2), do),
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
    found = np.asarray(pages)[np.where(listed, entries, 0).astype(int)]
    return found, slots.astype(int), listed & (found >= 0) & (found < len(cache))


def _as_ragged(
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    cu_seqlens_q: Any,
    seqlens_k: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    causal: bool = True,
    **options: Any,
) -> dict[str, Any]:
    spans, start = [], 0
    keys, values = ([np.zeros((0, *cache.shape[2:]))] for cache in (k_cache, v_cache))
    for pages, length in zip(block_table, map(int, seqlens_k)):
        numbers = np.arange(min(length, len(pages) * k_cache.shape[1]))
        found, slots, held = _places(k_cache, pages, numbers)
        for rows, cache in ((keys, k_cache), (values, v_cache)):
            rows.append(np.zeros((len(numbers), *cache.shape[2:])))
            rows[-1][held] = cache[found[held], slots[held]]
        spans.append(_Span(slice(start, start + len(numbers)), numbers, length, held))
        start += len(numbers)
    return options | {
        "k": np.concatenate(keys) * _scale_of(k_scale),
        "v": np.concatenate(values) * _scale_of(v_scale),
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


def append_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    cu_seqlens_q: Any,
    seqlens_k: Any,
    *,
    q: Any = None,
    cos: Any = None,
    sin: Any = None,
    interleaved: bool = False,
    k_scale: Any = None,
    v_scale: Any = None,
) -> list[Real]:
    """The two caches afterwards, and then `q` rotated if there is one."""

    def rotated(x: Any, positions: Any) -> Real:
        if cos is None:
            return real(x)
        rows = np.clip(positions, -1, len(cos)).astype(int)
        return rotary(x, cos, sin, rows, interleaved=interleaved)

    results = [real(x) for x in (k_cache, v_cache, q) if x is not None]
    for pages, span, length in zip(block_table, _spans(cu_seqlens_q, len(k)), map(int, seqlens_k)):
        positions = span.numbers + float(length - span.length)
        if q is not None:
            results[2][span.at] = rotated(results[2][span.at], positions)
        found, slots, held = _places(k_cache, pages, positions)
        keys = rotated(k[span.at], positions) / _scale_of(k_scale)
        values = real(v[span.at]) / _scale_of(v_scale)
        for cache, result, rows in zip((k_cache, v_cache), results, (keys, values)):
            limit = float(ml_dtypes.finfo(cache.dtype).max) if cache.itemsize == 1 else np.inf
            result[found[held], slots[held]] = np.clip(rows[held], -limit, limit)
    return results


def append_kv_error(results: Any, *args: Any, **options: Any) -> float:
    """The worst error of what `append_kv` lists, given the caches as they were before."""
    pairs = zip(results, append_kv(*args, **options), strict=True)
    return max(
        worst_error(got, x, 8 * ULP * np.nan_to_num(np.abs(x)).max(-1, keepdims=True))
        for got, x in pairs
    )


class _Heads(Problem):
    return_lse = block_size = k_factor = v_factor = None
    batch: int = 1
    heads: int = 4
    kv_heads: int | None = flag(None, "by default as many as --heads", type=size)
    seqlen: int = flag(256, "the keys of a sequence")
    seqlen_q: int | None = flag(
        None, "its queries; by default --seqlen, or 1 with a cache", type=size
    )
    head_dim: int = 128
    v_head_dim: int | None = flag(None, "by default --head-dim", type=size)
    dtype: str = flag("f16", type=dtype_among(*HALVES))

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
            terms["bias"] = data.normal((queries, keys), self.dtype)
        if self.sinks:
            terms["sinks"] = data.normal((self.heads,), "f32")
        return terms


class Attention(_Masked):
    """Attention's forward pass, on [batch, seq, heads, dim]."""

    op = "attention"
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

    def error(self, arrays: Arrays) -> float:
        return attention_error(arrays["out"], **self.arguments(arrays))


def _random_starts(batch: int, total: int, random: np.random.Generator) -> list[int]:
    return [0, *sorted(random.integers(total + 1, size=max(batch - 1, 0))), total][: batch + 1]


class AttentionBackward(Attention):
    """Attention's gradients."""

    op = "attention_backward"

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = super().inputs(data)
        *batch, queries, heads, _ = arrays["q"].shape
        shape = (*batch, queries, heads, self.rows("v")[1])
        exact = lru_cache(partial(attention, **self.arguments(arrays, "deterministic")))
        return arrays | {
            "dout": data.normal(shape, self.dtype),
            "out": data.made(shape, self.dtype, lambda _: exact()[0]),
            "lse": data.made((*batch, heads, queries), "f32", lambda _: exact()[1]),
        }

    def error(self, arrays: Arrays) -> float:
        given = self.arguments(arrays, "lse", "deterministic")
        gradients = [given.pop(name) for name in ("dq", "dk", "dv")]
        return attention_backward_error(gradients, **given)


class _Cached(_Heads):
    page_size: int = 16
    cache_dtype: str | None = flag(None, "by default --dtype", type=dtype_among(*FP8))

    @property
    def queries(self) -> int:
        return 1 if self.seqlen_q is None else self.seqlen_q

    def shares_of_cache(self, arrays: Arrays, share_of_tokens: float) -> dict[str, float]:
        filled = self.seqlen / (arrays["block_table"].shape[1] * self.page_size)
        return dict.fromkeys((*_CACHES, "block_table"), share_of_tokens * filled)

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
        return arrays | {
            "block_table": data.made(
                (self.batch, each), "i32", lambda random: random.permutation(pages)
            ),
            "cu_seqlens_q": data.made(
                (self.batch + 1,), "i32", lambda _: np.arange(self.batch + 1) * queries
            ),
            "seqlens_k": data.made((self.batch,), "i32", lambda _: [self.seqlen] * self.batch),
        }


class PagedAttention(_Masked, _Cached):
    """Attention over a paged cache."""

    op = "paged_attention"

    def inputs(self, data: Data) -> dict[str, Any]:
        return self.tokens(data, "q") | self.terms(data, self.queries, self.seqlen)

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        return self.shares_of_cache(arrays, self.share_seen(self.queries))

    def error(self, arrays: Arrays) -> float:
        return paged_attention_error(arrays["out"], **self.arguments(arrays))


class AppendKv(_Cached):
    """New tokens into a paged cache, with rotary embedding."""

    op = "append_kv"

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = self.tokens(data, "qkv")
        for name in _CACHES:
            arrays[name] = data.normal(arrays[name].shape, self.cache_dtype or self.dtype, scale=0)
        shape = (self.seqlen, self.head_dim // 2)
        return arrays | {"cos": data.normal(shape, "f32"), "sin": data.normal(shape, "f32")}

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        new = min(self.queries / max(self.seqlen, 1), 1)
        return self.shares_of_cache(arrays, new) | {"cos": new, "sin": new}

    def error(self, arrays: Arrays) -> float:
        results = [arrays[name] for name in (*_CACHES, "out")]
        before = {name: np.zeros_like(arrays[name]) for name in _CACHES}
        return append_kv_error(results, **self.arguments(arrays) | before)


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
    decode = PagedAttention(batch=3, heads=8, kv_heads=2, seqlen=700, dtype="bf16", causal=True)
    yield from (decode, decode.replace(cache_dtype="fp8e4m3", page_size=5, seqlen_q=3))
    yield decode.replace(seqlen=100, seqlen_q=70, head_dim=64, bias=True, sinks=True)
    yield decode.replace(kv_heads=1, seqlen=100, head_dim=576, v_head_dim=512)
    yield AppendKv(batch=2, seqlen=40, seqlen_q=5)
    yield AppendKv(batch=2, seqlen=40, cache_dtype="fp8e4m3", interleaved=True)
    if device.emulated:
        return
    for stored in (None, "fp8e4m3"):
        yield from _each_schedule(decode.replace(seqlen_q=70, cache_dtype=stored), device)
    # Enough tiles that a persistent workgroup takes several.
    for kind in (Attention, AttentionBackward):
        yield kind(batch=10, heads=8, seqlen=400, causal=True)
    yield from (Attention(batch=10, heads=8, seqlen=400, head_dim=dim) for dim in (64, 128))
