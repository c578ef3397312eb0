"""What paged attention and MLA share: a batch in shuffled pages, its answer, and work lists."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from aiter_kernels.arrays import Array, read_only, unwritten
from rocke.catalogue._accuracy import Real, real, worst_error
from rocke.catalogue.attention import _sequences

# A persistent kernel is launched with one a compute unit. The last of these gets no work.
WORKGROUPS = 3


def matching(table: Mapping[str, Mapping[str, Any]], name: str) -> dict[str, Any]:
    """The entries under every regular expression that is found in `name`. Later ones win."""
    found = [entries for pattern, entries in table.items() if re.search(pattern, name)]
    return {key: value for entries in found for key, value in entries.items()}


def starts_of(counts: Sequence[int]) -> Array:
    return read_only(np.cumsum([0, *counts]), np.int32)


@dataclass(frozen=True)
class Batch:
    """Sequences of `lengths` keys, each of which ends in its `queries` new tokens."""

    queries: tuple[int, ...]
    lengths: tuple[int, ...]
    page: int = 1

    def __str__(self) -> str:
        return f"{self.queries} queries on {self.lengths} keys in pages of {self.page}"

    @property
    def page_counts(self) -> list[int]:
        return [-(-length // self.page) for length in self.lengths]

    @property
    def pages(self) -> Array:
        """Those of each sequence in turn. The cache has no others."""
        return read_only(np.random.default_rng(0).permutation(sum(self.page_counts)), np.int32)

    @property
    def pages_of_each(self) -> list[Array]:
        return np.split(self.pages, starts_of(self.page_counts)[1:-1])

    @property
    def table(self) -> Array:
        """A row of pages for each sequence."""
        table = np.zeros((len(self.lengths), max(self.page_counts)), np.int32)
        for row, pages in zip(table, self.pages_of_each):
            row[: len(pages)] = pages
        return read_only(table)

    @property
    def slots(self) -> list[Array]:
        """For each sequence, the cache's tokens in its pages, those past its end included."""
        return [
            (own[:, None] * self.page + np.arange(self.page)).ravel() for own in self.pages_of_each
        ]

    def random_keys(self, random: np.random.Generator, heads: int, dim: int) -> Real:
        """A cache as [tokens, heads, dim].

        One key of hundreds would vanish in the rounding of an 8-bit kernel. So those on either side
        of a sequence's end are larger, and a mask that is off by one changes some row's answer.
        """
        keys = random.standard_normal((sum(self.page_counts) * self.page, heads, dim))
        for slots, queries, length in zip(self.slots, self.queries, self.lengths):
            keys[slots[length - queries : length + 1]] *= 2.5
        return keys


@dataclass(frozen=True)
class Decode:
    """One new token in each of some sequences of one length."""

    sequences: int
    length: int
    heads: int
    kv_heads: int
    page: int
    fp8: bool = False  # the cache

    def __str__(self) -> str:
        cache = ", fp8" if self.fp8 else ""
        return f"{self.sequences} x {self.length} keys, {self.heads}/{self.kv_heads} heads{cache}"

    @property
    def batch(self) -> Batch:
        return Batch((1,) * self.sequences, (self.length,) * self.sequences, self.page)


class Rounding(NamedTuple):
    """How far a kernel may move a weight before it multiplies the values."""

    relative: float
    absolute: float  # as a fraction of the row's largest weight

    @classmethod
    def to(cls, dtype: np.dtype[Any], largest: float = 1, truncated: bool = False) -> "Rounding":
        """To a float, when the largest weight has been scaled to `largest`."""
        limits, step = ml_dtypes.finfo(dtype), 1 if truncated else 0.5
        return cls(step * float(limits.eps), step * float(limits.smallest_subnormal) / largest)


class Answer(NamedTuple):
    out: Real  # [tokens, heads, dim]
    slack: Real
    lse: Real  # [tokens, heads]
    lse_slack: Real

    def error(self, out: Array, lse: Array | None = None) -> float:
        error = worst_error(out, self.out, self.slack)
        return error if lse is None else max(error, worst_error(lse, self.lse, self.lse_slack))


def attend(
    batch: Batch,
    q: Real,
    k: Real,
    v: Real,
    rounding: Rounding,
    *,
    causal: bool,
    v_scales: Real | None = None,
    sinks: Real | None = None,
    rank: int = 0,
    ranks: int = 1,
) -> Answer:
    """Arrays are [tokens, heads, dim], and k and v are in the cache's order.

    `v_scales` are already in v: a kernel rounds each weight times its token's scale. With several
    `ranks`, the cache holds every so many keys of a longer sequence, from key `rank` on.
    """
    kv_heads = k.shape[1]
    group = q.shape[1] // kv_heads
    parts = []
    for own, slots, length in zip(
        np.split(q, np.cumsum(batch.queries)), batch.slots, batch.lengths
    ):
        held, tokens = slots[:length], len(own)
        last_seen = length * ranks - (np.arange(tokens, 0, -1) if causal else np.zeros(tokens))
        seen = np.arange(length) * ranks + rank <= last_seen.repeat(group)[:, None]
        # A group's heads become rows, since the reference copies the keys for each head.
        rows = own.reshape(tokens, kv_heads, group, -1).swapaxes(1, 2)
        rows = rows.reshape(1, tokens * group, kv_heads, -1)
        [s] = _sequences(rows, k[None, held], v[None, held], bias=seen)
        scales = 1.0 if v_scales is None else v_scales[held].swapaxes(0, 1).swapaxes(1, 2)
        least = rounding.absolute * (s.weights * scales).max(2, keepdims=True) / scales
        moved = np.maximum(rounding.relative * s.weights, np.minimum(least, s.weights))
        slack = (moved + 2 * s.drift * s.weights) @ np.abs(s.v)
        columns = np.concatenate([s.weights @ s.v, slack, s.lse[..., None], 2 * s.drift], 2)
        columns = columns.reshape(kv_heads, tokens, group, -1).swapaxes(0, 1)
        parts.append(columns.reshape(tokens, kv_heads * group, -1))
    out, slack, lse = np.split(np.concatenate(parts), [v.shape[2], 2 * v.shape[2]], 2)
    share = 1 if sinks is None else 1 / (1 + np.exp(sinks[:, None] - lse[..., :1]))
    return Answer(out * share, slack * share, (lse[..., :1] - np.log(share))[..., 0], lse[..., 1])


def merged(outs: Array, lses: Array) -> tuple[Real, Real]:
    """The output and log-sum-exp of all keys, from those of their parts along the first axis."""
    with np.errstate(invalid="ignore"):  # a part that was not written is NaN
        lse = np.logaddexp.reduce(real(lses))
    return (np.exp(real(lses) - lse)[..., None] * real(outs)).sum(0), lse


class Work(NamedTuple):
    """An item of a persistent kernel's list. Its ranges count from the start of the batch."""

    sequence: int
    partial: int  # its first row among the partial results, or -1 if it writes the final ones
    first_query: int
    end_query: int
    first_page: int
    end_page: int
    keys_after: int
    heads: int = 0  # the first in the low half, and the end in the high half


def split_work(batch: Batch, cut: int, tile: int) -> list[Work]:
    """Items of `tile` queries. A sequence of over `cut` keys is split there in two."""
    items: list[Work] = []
    first_pages = starts_of(batch.page_counts).tolist()
    for sequence, (first, end) in enumerate(pairwise(starts_of(batch.queries).tolist())):
        length, base = batch.lengths[sequence], first_pages[sequence]
        edges = [0, cut, length] if length > cut else [0, length]
        for query in range(first, end, tile):
            queries = query, min(query + tile, end)
            for start, stop in pairwise(edges):
                partial = tile * sum(item.partial >= 0 for item in items) if length > cut else -1
                pages = base + start // batch.page, base - (-stop // batch.page)
                items.append(Work(sequence, partial, *queries, *pages, length - stop))
    return items


class WorkList:
    """The arrays that deal items to workgroups, and those that take partial results."""

    def __init__(self, items: list[Work], tile: int, heads: int, dim: int) -> None:
        self.items = items
        self.starts = starts_of([len(items) // 2, len(items) - len(items) // 2, 0])
        # AITER makes room for one more item a workgroup.
        self.table = read_only(np.pad(items, [(0, WORKGROUPS - 1), (0, 0)]), np.int32)
        rows = max(item.partial for item in items) + tile
        self.outs = unwritten((rows, heads, dim), np.float32)
        self.lses = unwritten((rows, heads), np.float32)

    def merge_into(self, out: Array, lse: Array | None = None) -> None:
        """AITER does this in a second kernel, which it compiles from source."""
        partials: dict[tuple[int, int], set[int]] = {}
        for item in self.items:
            if item.partial >= 0:
                partials.setdefault((item.first_query, item.end_query), set()).add(item.partial)
        for (first, end), starts in partials.items():
            rows = np.add.outer(list(starts), np.arange(end - first))
            out[first:end], total = merged(self.outs[rows], self.lses[rows])
            if lse is not None:
                lse[first:end] = total
