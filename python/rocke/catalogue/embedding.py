"""Rows of a table by their ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import mismatch
from rocke.catalogue._fields import NUMBERS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem


def embedding(table: Any, ids: Any) -> Any:
    """In the table's own type, since nothing is computed."""
    table, ids = np.asarray(table), np.asarray(ids)
    inside = (ids >= 0) & (ids < len(table))
    result = np.zeros((*ids.shape, table.shape[1]), table.dtype)
    result[inside] = table[ids[inside]]
    return result


class Embedding(Problem):
    """The row of a table for each id."""

    op = "embedding"
    tokens: int = flag(64, "ids")
    rows: int = flag(1024, "of the table")
    dim: int = flag(4096, "elements of a row")
    dtype: str = flag("bf16", type=dtype_among(*NUMBERS))
    id_dtype: str = flag("i64", type=dtype_among("i32", "i64"))

    def inputs(self, data: Data) -> dict[str, Any]:
        def ids(random: np.random.Generator) -> Any:  # one past each end is outside
            return random.integers(-1, self.rows + 1, self.tokens)

        return {
            "table": data.uniform((self.rows, self.dim), self.dtype, -100, 100),
            "ids": data.made((self.tokens,), self.id_dtype, ids),
        }

    def error(self, arrays: Arrays) -> float:
        return mismatch(arrays["out"], embedding(arrays["table"], arrays["ids"]))

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        return {"table": min(len(np.unique(arrays["ids"])) / max(self.rows, 1), 1)}


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (Embedding(33, 10, 1024), Embedding(70, 5, 77, "f32", "i32"))
    if not device.emulated:
        yield Embedding(4096, 8192)
