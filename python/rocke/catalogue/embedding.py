"""Rows of a table by their ids, and the gradient of the table."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, mismatch, real, worst_error
from rocke.catalogue._fields import FLOATS, NUMBERS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem


def embedding(table: Any, ids: Any) -> Any:
    """In the table's own type, since nothing is computed."""
    table, ids = np.asarray(table), np.asarray(ids)
    inside = (ids >= 0) & (ids < len(table))
    result = np.zeros((*ids.shape, table.shape[1]), table.dtype)
    result[inside] = table[ids[inside]]
    return result


def embedding_backward(
    dout: Any,
    ids: Any,
    rows: int,
    padding_idx: int | None = None,
    dresidual: Any = 0,
    factor: Any = 1,
) -> Real:
    """The sum of dout over the tokens of each row, plus factor * dresidual."""
    dout, ids = real(dout), np.asarray(ids)
    inside = (ids >= 0) & (ids < rows)
    result = np.zeros((rows, dout.shape[-1]))
    np.add.at(result, ids[inside], dout[inside])
    if padding_idx is not None:
        result[padding_idx] = 0
    return result + real(factor) * real(dresidual)


def embedding_backward_error(result: Any, **arguments: Any) -> float:
    """The worst error, as a fraction of what rounding allows."""
    terms = arguments.keys() & {"dout", "dresidual", "factor"}
    magnitudes: dict[str, Any] = {key: abs(real(arguments[key])) for key in terms}
    sizes = embedding_backward(**arguments | magnitudes)
    return worst_error(result, embedding_backward(**arguments), 16 * ULP * sizes)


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


class EmbeddingBackward(Problem):
    """The gradient of an embedding's table. Half of the tokens have one id."""

    op = "embedding_backward"
    tokens: int = flag(64, "ids")
    rows: int = flag(256, "of the table")
    dim: int = flag(512, "elements of a row")
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))
    id_dtype: str = flag("i64", type=dtype_among("i32", "i64"))
    tied: bool = flag(False, "adds another gradient of the table, times a factor")

    def inputs(self, data: Data) -> dict[str, Any]:
        def ids(random: np.random.Generator) -> Any:  # one past each end is outside
            drawn = random.integers(-1, self.rows + 1, self.tokens)
            return np.where(random.random(self.tokens) < 0.5, self.rows // 2, drawn)

        tensors = {
            "dout": data.normal((self.tokens, self.dim), self.dtype),
            "ids": data.made((self.tokens,), self.id_dtype, ids),
        }
        if self.tied:
            tensors["dresidual"] = data.normal((self.rows, self.dim), self.dtype)
            tensors["factor"] = data.normal((), "f32")
        return tensors

    def error(self, arrays: Arrays) -> float:
        return embedding_backward_error(arrays["dtable"], **self.arguments(arrays, "dtable"))


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (Embedding(33, 10, 1024), Embedding(70, 5, 77, "f32", "i32"))
    yield EmbeddingBackward(300, 9, 24, padding_idx=1)
    if not device.emulated:
        yield from (Embedding(4096, 8192), EmbeddingBackward(9000, 5000, 777))
