"""Attention."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from rocke import reference
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.cli.families._problem import Data, OpProblem, flag
from rocke.devices import Device

_CACHE_TYPES = ("fp8e4m3", "bf8e5m2", "fp8e4m3fnuz", "bf8e5m2fnuz")
_STARTS = ("cu_seqlens_q", "cu_seqlens_k")
_PAGING = ("k_cache", "v_cache", "block_table", "cu_seqlens_q", "seqlens_k")


@dataclass(frozen=True)
class _Heads(OpProblem):
    batch: int = 1
    heads: int = 4
    kv_heads: int | None = flag(None, "by default as many as --heads", type=flags.size)
    seqlen: int = flag(256, "the keys of a sequence")
    seqlen_q: int | None = flag(
        None, "its queries; by default --seqlen, or 1 with a cache", type=flags.size
    )
    head_dim: int = 128
    v_head_dim: int | None = flag(None, "by default --head-dim", type=flags.size)
    dtype: str = flag("f16", type=flags.dtype_among("f16", "bf16"))

    def rows(self, name: str) -> tuple[int, int]:
        """The heads and head size of q, k or v."""
        heads = self.heads if name == "q" or self.kv_heads is None else self.kv_heads
        return heads, self.head_dim if name != "v" or self.v_head_dim is None else self.v_head_dim


@dataclass(frozen=True)
class _Masked(_Heads):
    causal: bool = False
    window: int | None = flag(None, "how many earlier keys a query sees", type=flags.size)
    softcap: float = 0.0
    alibi: bool = flag(False, "with a slope for each head")
    bias: bool = flag(False, "with a term for each query and key")
    sinks: bool = flag(False, "with one more logit for each head")

    def options(self) -> dict[str, Any]:
        window = None if self.window is None else (self.window, -1)
        return {"causal": self.causal, "window": window, "softcap": self.softcap}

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

    def keywords(self, arrays: Arrays, *names: str) -> dict[str, Any]:
        """For the reference: the options, the terms, and those of `names` that there are."""
        given = {n: arrays[n] for n in ("alibi_slopes", "bias", "sinks", *names) if n in arrays}
        return _Masked.options(self) | given


@dataclass(frozen=True)
class Attention(_Masked):
    """Attention's forward pass, on [batch, seq, heads, dim]."""

    op = "attention"
    ragged: bool = flag(False, "cut the batch's tokens into sequences of random lengths")
    sparsity: float = flag(
        0.0, "the share of 128x128 blocks that a random mask hides", type=flags.share
    )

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
        flops: float = self.flops
        if self.ragged:
            one = partial(replace, self, batch=1, ragged=False, sparsity=0.0)
            lengths = zip(*(np.diff(arrays[name]).tolist() for name in _STARTS))
            flops = sum(one(seqlen_q=queries, seqlen=keys).flops for queries, keys in lengths)
        return flops * float(arrays["block_mask"].mean()) if self.sparsity else flops

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        return {} if self.seqlen_q is None else dict.fromkeys("kv", self.share_seen(self.seqlen_q))

    def error(self, arrays: Arrays) -> float:
        keywords = self.keywords(arrays, *"qkv", *_STARTS, "block_mask")
        return reference.attention_error(arrays["out"], **keywords)


def _random_starts(batch: int, total: int, random: np.random.Generator) -> list[int]:
    return [0, *sorted(random.integers(total + 1, size=max(batch - 1, 0))), total][: batch + 1]


@dataclass(frozen=True)
class AttentionBackward(Attention):
    """Attention's gradients."""

    op = "attention_backward"
    deterministic: bool = False

    def options(self) -> dict[str, Any]:
        return super().options() | {"deterministic": self.deterministic}

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = super().inputs(data)
        *batch, queries, heads, _ = arrays["q"].shape
        shape = (*batch, queries, heads, self.rows("v")[1])
        exact = cache(partial(reference.attention, **arrays, **super().options()))
        return arrays | {
            "dout": data.normal(shape, self.dtype),
            "out": data.made(shape, self.dtype, lambda _: exact()[0]),
            "lse": data.made((*batch, heads, queries), "f32", lambda _: exact()[1]),
        }

    def error(self, arrays: Arrays) -> float:
        gradients = [arrays[name] for name in ("dq", "dk", "dv")]
        keywords = self.keywords(arrays, "dout", *"qkv", *_STARTS, "block_mask")
        return reference.attention_backward_error(gradients, **keywords)


@dataclass(frozen=True)
class _Cached(_Heads):
    page_size: int = 16
    cache_dtype: str | None = flag(
        None, "by default --dtype", type=flags.dtype_among(*_CACHE_TYPES)
    )

    @property
    def queries(self) -> int:
        return 1 if self.seqlen_q is None else self.seqlen_q

    def shares_of_cache(self, arrays: Arrays, share_of_tokens: float) -> dict[str, float]:
        filled = self.seqlen / (arrays["block_table"].shape[1] * self.page_size)
        return dict.fromkeys(_PAGING[:3], share_of_tokens * filled)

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


@dataclass(frozen=True)
class PagedAttention(_Masked, _Cached):
    """Attention over a paged cache."""

    op = "paged_attention"

    def inputs(self, data: Data) -> dict[str, Any]:
        return self.tokens(data, "q") | self.terms(data, self.queries, self.seqlen)

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        return self.shares_of_cache(arrays, self.share_seen(self.queries))

    def error(self, arrays: Arrays) -> float:
        inputs = [arrays[name] for name in ("out", "q", *_PAGING)]
        return reference.paged_attention_error(*inputs, **self.keywords(arrays))


@dataclass(frozen=True)
class AppendKv(_Cached):
    """New tokens into a paged cache, with rotary embedding."""

    op = "append_kv"
    interleaved: bool = False

    def options(self) -> dict[str, Any]:
        return {"interleaved": self.interleaved}

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = self.tokens(data, "qkv")
        for name in _PAGING[:2]:
            arrays[name] = data.normal(arrays[name].shape, self.cache_dtype or self.dtype, scale=0)
        shape = (self.seqlen, self.head_dim // 2)
        return arrays | {"cos": data.normal(shape, "f32"), "sin": data.normal(shape, "f32")}

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        new = min(self.queries / max(self.seqlen, 1), 1)
        return self.shares_of_cache(arrays, new) | {"cos": new, "sin": new}

    def error(self, arrays: Arrays) -> float:
        caches = [arrays[name] for name in _PAGING[:2]]
        inputs = [
            arrays["k"],
            arrays["v"],
            *map(np.zeros_like, caches),
            *(arrays[name] for name in _PAGING[2:]),
        ]
        rotary = {name: arrays[name] for name in ("q", "cos", "sin")}
        return reference.append_kv_error(
            [*caches, arrays["out"]], *inputs, **rotary, **self.options()
        )


PROBLEMS = (Attention, AttentionBackward, PagedAttention, AppendKv)


def _each_schedule(problem: OpProblem, device: Device) -> Iterator[OpProblem]:
    runnable = [c.config for c in problem.plan(device.arch).candidates if not c.obstacle]
    for config in {re.sub(r" (pack|splits|band)=\w+", "", c): c for c in runnable}.values():
        yield replace(problem, config=config)


def selftest_problems(device: Device) -> Iterator[OpProblem]:
    for kind in (Attention, AttentionBackward):
        small = kind(heads=2, kv_heads=1, seqlen=300, dtype="bf16", causal=True)
        yield from _each_schedule(small, device)
        yield kind(batch=2, heads=3, seqlen=77, seqlen_q=45, head_dim=40, window=20, softcap=5.0)
        yield kind(heads=1, seqlen=70, head_dim=192, v_head_dim=128)
        yield replace(small, batch=3, seqlen=70, head_dim=64, ragged=True, alibi=True)
        yield replace(small, head_dim=64, causal=False, sparsity=0.5, bias=True)
    decode = PagedAttention(batch=3, heads=8, kv_heads=2, seqlen=700, dtype="bf16", causal=True)
    yield from (decode, replace(decode, cache_dtype="fp8e4m3", page_size=5, seqlen_q=3))
    yield replace(decode, seqlen=100, seqlen_q=70, head_dim=64, bias=True, sinks=True)
    yield replace(decode, kv_heads=1, seqlen=100, head_dim=576, v_head_dim=512)
    yield AppendKv(batch=2, seqlen=40, seqlen_q=5)
    yield AppendKv(batch=2, seqlen=40, cache_dtype="fp8e4m3", interleaved=True)
    if device.emulated:
        return
    for stored in (None, "fp8e4m3"):
        yield from _each_schedule(replace(decode, seqlen_q=70, cache_dtype=stored), device)
    # Enough tiles that a persistent workgroup takes several.
    for kind in (Attention, AttentionBackward):
        yield kind(batch=10, heads=8, seqlen=400, causal=True)
    yield from (Attention(batch=10, heads=8, seqlen=400, head_dim=dim) for dim in (64, 128))
