"""New keys and values into a paged cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.catalogue._fields import flag
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.attention import (
    _CACHES,
    _TOKEN_SCALES,
    _Cached,
    _Masked,
    _places,
    _row_scales,
    _saturated,
    _scale_of,
    _spans,
    _tables,
    paged_attention,
    paged_attention_error,
)
from rocke.catalogue.elementwise import _head_norm, rotary

_CHANGES = ("cos", "sin", "interleaved", "positions", "q_norm", "k_norm", "norm_eps", "norm_offset")
_SCALES = ("k_scale", "v_scale", *_TOKEN_SCALES)


def _written(rows: Real, cache: Any, at: Any, scale: Any, token_scale: Any) -> list[Real]:
    """A cache with these rows in it, and its scales for each token if it has them."""
    rows, results = rows / _scale_of(scale), [real(cache)]
    if token_scale is not None:
        own = _row_scales(rows, cache.dtype)
        rows = rows / own
        results.append(real(token_scale))
        results[1][at] = own[..., 0]
    results[0][at] = _saturated(rows, cache.dtype)
    return results


def _changed(
    k: Any,
    q: Any,
    places: Any,
    counts: Any,
    *,
    cos: Any = None,
    sin: Any = None,
    interleaved: bool = False,
    positions: Any = None,
    q_norm: Any = None,
    k_norm: Any = None,
    **norm: Any,
) -> list[Real]:
    """k and any q, with the tokens that count normalised and rotated."""
    results = []
    for given, weight in ((k, k_norm), (q, q_norm)):
        if given is None:
            continue
        x = _head_norm(given, weight, **norm)
        if cos is not None:
            rows = np.clip(places if positions is None else positions, -1, len(cos)).astype(int)
            x = rotary(x, cos, sin, rows, interleaved=interleaved)
        results.append(np.where(counts[:, None, None], x, real(given)))
    return results


def write_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    q: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    k_token_scale: Any = None,
    v_token_scale: Any = None,
    **changes: Any,
) -> list[Real]:
    """The caches afterwards, then any scales for each token, and then any `q` as it has become."""
    k, *queries = _changed(k, q, np.arange(len(k)), np.ones(len(k), bool), **changes)
    pages, rows = np.divmod(slots, k_cache.shape[1])
    held = (pages >= 0) & (pages < len(k_cache))
    sides = (k, k_cache, k_scale, k_token_scale), (v, v_cache, v_scale, v_token_scale)
    results = [
        _written(real(new)[held], cache, (pages[held], rows[held]), *scales)
        for new, cache, *scales in sides
        if new is not None
    ]
    return [each[0] for each in results] + [each[1] for each in results if len(each) > 1] + queries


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
    kv_indptr: Any = None,
    **options: Any,
) -> list[Real]:
    """What `write_kv` lists."""
    slots, places, counts = np.full(len(k), -1), np.zeros(len(k)), np.zeros(len(k), bool)
    tables, spans = _tables(block_table, kv_indptr), _spans(cu_seqlens_q, len(k))
    for pages, span, length in zip(tables, spans, map(int, seqlens_k)):
        places[span.at], counts[span.at] = span.numbers + float(length - span.length), True
        found, rows, held = _places(k_cache, pages, places[span.at])
        slots[span.at] = np.where(held, found * k_cache.shape[1] + rows, -1)
    changes = {name: options.pop(name) for name in _CHANGES if name in options}
    k, *queries = _changed(k, q, places, counts, **changes)
    return write_kv(k, v, k_cache, v_cache, slots, **options) + queries


def _appended(
    q: Any, k: Any, v: Any, paging: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, list[Real], dict[str, Any]]:
    """The rounded q that attends, what is written, and the options that are attention's."""
    own = {name: options[name] for name in (*_CHANGES, *_SCALES, "kv_indptr") if name in options}
    *written, queries = append_kv(k, v, *paging, q=q, **own)
    rest = {name: value for name, value in options.items() if name not in _CHANGES}
    return queries.astype(q.dtype), written, rest


def append_attention(q: Any, k: Any, v: Any, *paging: Any, **options: Any) -> tuple[Real, Real]:
    """The output and the log-sum-exp of `paged_attention` with `k` and `v`."""
    queries, written, rest = _appended(q, k, v, paging, options)
    caches = (new.astype(old.dtype) for new, old in zip(written[:2], paging))
    rest |= zip((name for name in _TOKEN_SCALES if rest.get(name) is not None), written[2:])
    return paged_attention(queries, *caches, *paging[2:], **rest)


def append_attention_error(
    result: Any,
    q: Any,
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    cu_seqlens_q: Any,
    seqlens_k: Any,
    **options: Any,
) -> float:
    """The worst error of the output and of the new slots, given the caches afterwards."""
    paging = k_cache, v_cache, block_table, cu_seqlens_q, seqlens_k
    queries, written, rest = _appended(q, k, v, paging, options)
    scales = [rest[name] for name in _TOKEN_SCALES if rest.get(name) is not None]
    return max(
        _writing_error([k_cache, v_cache, *scales], written),
        paged_attention_error(result, queries, *paging, **rest),
    )


def _writing_error(results: Any, exact: list[Real]) -> float:
    return max(
        worst_error(got, x, 8 * ULP * np.nan_to_num(np.abs(x)).max(-1, keepdims=True))
        for got, x in zip(results, exact, strict=True)
    )


def write_kv_error(results: Any, *args: Any, **options: Any) -> float:
    """The worst error of what `write_kv` lists, given the caches as they were before."""
    return _writing_error(results, write_kv(*args, **options))


def append_kv_error(results: Any, *args: Any, **options: Any) -> float:
    """Likewise of what `append_kv` lists."""
    return _writing_error(results, append_kv(*args, **options))


class _Writing(_Cached):
    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = self.tokens(data, "qkv")
        for name in _CACHES:
            arrays[name] = data.normal(arrays[name].shape, self.cache_dtype or self.dtype, scale=0)
        for name in _TOKEN_SCALES if self.token_scales else ():
            arrays[name] = data.normal(arrays[name].shape, "f32", scale=0)
        return arrays

    def before_and_after(self, arrays: Arrays) -> tuple[dict[str, Any], list[Any]]:
        """The arguments as they were before the call, and the tensors that it updated."""
        updated = [name for name in (*_CACHES, *_TOKEN_SCALES) if name in arrays]
        before = {name: np.zeros_like(arrays[name]) for name in updated}
        return self.arguments(arrays) | before, [arrays[name] for name in updated]


class AppendKv(_Writing):
    """New tokens into a paged cache, with rotary embedding."""

    op = "append_kv"

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays, shape = super().inputs(data), (self.seqlen, self.head_dim // 2)
        return arrays | {"cos": data.normal(shape, "f32"), "sin": data.normal(shape, "f32")}

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        new = min(self.queries / max(self.seqlen, 1), 1)
        return self.shares_of_cache(arrays, new) | {"cos": new, "sin": new}

    def error(self, arrays: Arrays) -> float:
        before, after = self.before_and_after(arrays)
        return append_kv_error([*after, arrays["out"]], **before)


class AppendAttention(_Masked, _Cached):
    """New tokens into a paged cache, with rotary embedding, and attention over that cache."""

    op = "append_attention"
    head_norm: bool = flag(False, "an RMS norm of each head of q and k comes first")

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = self.tokens(data, "qkv") | self.terms(data, self.queries, self.seqlen)
        for name in ("cos", "sin"):
            arrays[name] = data.uniform((self.seqlen, self.head_dim // 2), "f32", -1, 1)
        for name in ("q_norm", "k_norm") if self.head_norm else ():
            arrays[name] = data.normal((self.head_dim,), self.dtype)
        return arrays

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        new = min(self.queries / max(self.seqlen, 1), 1)
        return self.shares_of_cache(arrays, self.share_seen(self.queries)) | {
            "cos": new,
            "sin": new,
        }

    def error(self, arrays: Arrays) -> float:
        return append_attention_error(arrays["out"], **self.arguments(arrays))


class WriteKv(_Writing):
    """New tokens into random slots of a paged cache."""

    op = "write_kv"

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = super().inputs(data)
        tokens, held = arrays["k"].shape[0], arrays["k_cache"].shape[0] * self.page_size
        kept = {name: arrays[name] for name in arrays if name[0] in "kv"}
        return kept | {
            "slots": data.made(
                (tokens,), "i64", lambda random: random.permutation(max(held, tokens))[:tokens]
            )
        }

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        new = min(len(arrays["k"]) / max(len(arrays["k_cache"]) * self.page_size, 1), 1)
        return {name: new for name in (*_CACHES, *_TOKEN_SCALES) if name in arrays}

    def error(self, arrays: Arrays) -> float:
        before, after = self.before_and_after(arrays)
        return write_kv_error(after, **before)


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield AppendKv(batch=2, seqlen=40, seqlen_q=5)
    yield AppendKv(batch=2, seqlen=40, cache_dtype="fp8e4m3", interleaved=True)
    yield AppendAttention(batch=2, seqlen=70, head_norm=True)
    yield AppendAttention(batch=2, seqlen=40, seqlen_q=5, interleaved=True)
    yield WriteKv(batch=2, seqlen=40, seqlen_q=5, cache_dtype="fp8e4m3", token_scales=True)
