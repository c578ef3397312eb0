"""What the forward and backward attention kernels share: problems, their arrays, and strides."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from aiter_kernels.arrays import Array, read_only

# A window lets a query see this many keys before and after its own position.
WINDOW = (70, 20)


class Mask(IntEnum):
    """As AITER's tables number them. The first causal one aligns starts, and the rest ends."""

    NONE = 0
    TOP_LEFT = 1
    BOTTOM_RIGHT = 2
    WINDOW = 3


@dataclass(frozen=True)
class Attention:
    """Arrays are [batch, token, head, dim]. If `ragged`, sequences follow on one token axis."""

    queries: tuple[int, ...]  # of each sequence
    keys: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    mask: Mask = Mask.NONE
    ragged: bool = False

    def __str__(self) -> str:
        lengths = " + ".join(f"{q}x{k}" for q, k in zip(self.queries, self.keys))
        if self.batch > 1 and not self.ragged:
            lengths = f"{self.batch} of {self.queries[0]}x{self.keys[0]}"
        return f"{lengths}, heads {self.heads}/{self.kv_heads} of {self.dim}"

    @property
    def batch(self) -> int:
        return len(self.queries)

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.dim)

    def tokens(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        """The axes of an array before its heads."""
        return (sum(lengths),) if self.ragged else (self.batch, lengths[0])

    def shapes(self) -> list[tuple[int, ...]]:
        """Of q, k, v and the output."""
        queries, keys = self.tokens(self.queries), self.tokens(self.keys)
        return [
            (*queries, self.heads, self.dim),
            (*keys, self.kv_heads, self.dim),
            (*keys, self.kv_heads, self.v_dim),
            (*queries, self.heads, self.v_dim),
        ]

    def lse_shape(self) -> tuple[int, ...]:
        *batch, tokens = self.tokens(self.queries)
        return (*batch, self.heads, tokens)

    def starts(self) -> tuple[Array | None, Array | None]:
        """Where each sequence's queries start, and its keys."""
        if not self.ragged:
            return None, None
        queries, keys = (np.cumsum((0, *lengths)) for lengths in (self.queries, self.keys))
        return read_only(queries, np.int32), read_only(keys, np.int32)

    def options(self) -> dict[str, Any]:
        """The problem, in the keywords of rocke's reference."""
        masks: dict[Mask, dict[str, Any]] = {
            Mask.NONE: {},
            Mask.TOP_LEFT: {"bias": np.tri(max(self.queries), max(self.keys), dtype=bool)},
            Mask.BOTTOM_RIGHT: {"causal": True},
            Mask.WINDOW: {"window": WINDOW},
        }
        return masks[self.mask] | dict(zip(("cu_seqlens_q", "cu_seqlens_k"), self.starts()))


class Strides(NamedTuple):
    """In bytes. That of the batch is 0 where sequences share the token axis."""

    head: int
    batch: int
    token: int

    @staticmethod
    def of(array: Array) -> "Strides":
        *batch, token, head, _ = array.strides
        return Strides(head, batch[0] if batch else 0, token)
