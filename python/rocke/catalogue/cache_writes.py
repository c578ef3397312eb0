"""New keys and values into a paged cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.attention import (
    _CACHES,
    _TOKEN_SCALES,
    _Cached,
    _places,
    _row_scales,
    _saturated,
    _scale_of,
    _spans,
    _tables,
)
from rocke.catalogue.elementwise import rotary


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


def write_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    k_token_scale: Any = None,
    v_token_scale: Any = None,
) -> list[Real]:
    """The caches afterwards, and then any scales for each token."""
    pages, rows = np.divmod(slots, k_cache.shape[1])
    held = (pages >= 0) & (pages < len(k_cache))
    sides = (k, k_cache, k_scale, k_token_scale), (v, v_cache, v_scale, v_token_scale)
    results = [
        _written(real(new)[held], cache, (pages[held], rows[held]), *scales)
        for new, cache, *scales in sides
        if new is not None
    ]
    return [each[0] for each in results] + [each[1] for each in results if len(each) > 1]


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
    kv_indptr: Any = None,
    **scales: Any,
) -> list[Real]:
    """What `write_kv` lists, and then `q` rotated if there is one."""
    rotated = [real(x) for x in (k, q) if x is not None]
    slots = np.full(len(k), -1)
    tables, spans = _tables(block_table, kv_indptr), _spans(cu_seqlens_q, len(k))
    for pages, span, length in zip(tables, spans, map(int, seqlens_k)):
        positions = span.numbers + float(length - span.length)
        found, rows, held = _places(k_cache, pages, positions)
        slots[span.at] = np.where(held, found * k_cache.shape[1] + rows, -1)
        for x in rotated if cos is not None else ():
            angles = np.clip(positions, -1, len(cos)).astype(int)
            x[span.at] = rotary(x[span.at], cos, sin, angles, interleaved=interleaved)
    return write_kv(rotated[0], v, k_cache, v_cache, slots, **scales) + rotated[1:]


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
    yield WriteKv(batch=2, seqlen=40, seqlen_q=5, cache_dtype="fp8e4m3", token_scales=True)
