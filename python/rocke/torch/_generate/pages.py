"""The keys and values of all layers, in pages that sequences take as they grow."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rocke.torch._generate.attention import PAGE

_FEWEST = 32  # pages

Form = tuple[Sequence[int], torch.dtype]


class Pages:
    def __init__(self, forms: Sequence[Form], device: torch.device) -> None:
        """`forms` has the shape of one token's entry in each cache, and its type."""
        self._forms, self._device = forms, device
        self.caches: list[Tensor] = []
        self._count = 0

    def assign(self, table: NDArray[np.int32], lengths: NDArray[np.int64]) -> bool:
        """Makes each row of `table` hold pages for so many tokens, and -1 after those.

        The pages that a row keeps keep their contents. True if the caches had to move.
        """
        wanted = np.arange(table.shape[1]) * PAGE < lengths[:, None]
        table[~wanted] = -1
        kept, needed = table[table >= 0], int(wanted.sum())
        moves = needed > self._count
        if moves:
            self._resize(max(needed, self._count * 5 // 4, _FEWEST), keep=bool(kept.size))
        free = np.ones(self._count, bool)
        free[kept] = False
        table[wanted & (table < 0)] = np.flatnonzero(free)[: needed - kept.size]
        return moves

    def _resize(self, count: int, keep: bool) -> None:
        # One cache moves at a time, so that two copies of all never exist.
        old, self.caches, self._count = self.caches if keep else [], [], 0
        for shape, dtype in self._forms:
            cache = torch.empty(count, PAGE, *shape, dtype=dtype, device=self._device)
            if old:
                cache[: len(old[0])] = old[0]
                del old[0]
            self.caches.append(cache)
        self._count = count
