"""Sampling, penalties, the largest elements and running sums."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, mismatch, real, worst_error
from rocke.catalogue._fields import FLOATS, NUMBERS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.rows import AlongAxis


def _each_row(value: Any, rows: int) -> Real:
    return np.broadcast_to(real(value), rows)


def _probabilities(x: Real, temperature: float, top_k: float, top_p: float, min_p: float) -> Real:
    x = np.fmax(x, -np.inf)
    if not temperature > 0 or not np.isfinite(x.max()):
        return real(np.arange(len(x)) == x.argmax())
    order = np.argsort(x, kind="stable")[::-1]
    least = x[order[int(top_k) - 1]] if 0 < top_k < len(x) else -np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        weights = np.where((x >= least) & (x > -np.inf), np.exp((x - x.max()) / temperature), 0)
    if top_p < 1:
        weights[order[1:][np.cumsum(weights[order])[:-1] >= top_p * weights.sum()]] = 0
    weights[weights < np.minimum(min_p, 1)] = 0
    return real(weights / weights.sum())


def sample_probabilities(
    logits: Any, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, min_p: Any = None
) -> Real:
    """The chance that `ops.sample` gives each token."""
    given = ((temperature, 1), (top_k, 0), (top_p, 1), (min_p, 0))
    columns = (_each_row(off if each is None else each, len(logits)) for each, off in given)
    return real(list(map(_probabilities, real(logits), *columns))).reshape(np.shape(logits))


def sample_error(
    tokens: Any, logits: Any, *, top_p: Any = None, min_p: Any = None, **keywords: Any
) -> float:
    """Infinite if a token should never be drawn, however the filters' edges are rounded.

    Otherwise it is how far the tokens' ranks are from even, in units of six standard deviations.
    """
    tokens = np.asarray(tokens)[:, None]
    if ((tokens < 0) | (tokens >= np.shape(logits)[1])).any():
        return math.inf
    top_p = None if top_p is None else real(top_p) + 1e-6
    min_p = None if min_p is None else real(min_p) * (1 - 1e-5)
    chances = sample_probabilities(logits, top_p=top_p, min_p=min_p, **keywords)
    own = np.take_along_axis(chances, tokens, 1)
    if (own == 0).any():
        return math.inf
    # Each lies in [0, 1] with a mean of a half, and a variance of at most a twelfth.
    ranks = (chances * ((chances > own) + (chances == own) / 2)).sum(1)
    return float(abs((ranks - 0.5).sum()) / (6 * math.sqrt(max(len(ranks), 1) / 12)))


def _counts(ids: Any, vocabulary: int) -> Real:
    counts = [np.bincount(row[(row >= 0) & (row < vocabulary)], None, vocabulary) for row in ids]
    return real(counts).reshape(len(ids), vocabulary)


def penalize(
    logits: Any,
    tokens: Any,
    *,
    prompt: Any = None,
    repetition: Any = 1.0,
    presence: Any = 0.0,
    frequency: Any = 0.0,
) -> Real:
    x = real(logits)
    repetition, presence, frequency = (
        _each_row(each, len(x))[:, None] for each in (repetition, presence, frequency)
    )
    repetition = np.where(np.isfinite(repetition) & (repetition > 0), repetition, 1)
    presence, frequency = (np.where(np.isfinite(each), each, 0) for each in (presence, frequency))
    counts = _counts(tokens, x.shape[1])
    seen = counts + (0 if prompt is None else _counts(prompt, x.shape[1])) > 0
    x = np.where(seen, np.where(x < 0, x * repetition, x / repetition), x)
    return real(np.where(counts > 0, x - frequency * counts - presence, x))


def penalize_error(result: Any, logits: Any, tokens: Any, **keywords: Any) -> float:
    negated = {k: -abs(real(v)) for k, v in keywords.items() if k in ("presence", "frequency")}
    exact = penalize(logits, tokens, **keywords)
    sizes = abs(exact) + 2 * penalize(np.zeros_like(exact), tokens, **negated)
    return worst_error(result, exact, 4 * ULP * np.nan_to_num(sizes, posinf=0))


def topk(x: Any, k: int) -> tuple[Any, Any]:
    """The values are in x's own type, since nothing is computed."""
    x = np.asarray(x)
    keys = x if x.dtype.kind in "iu" else real(x)  # float64 does not hold every 64-bit integer
    indices = x.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1][..., :k]
    return np.take_along_axis(x, indices, -1), indices


def cumsum(x: Any, axis: int = -1) -> Any:
    """Integers and bools give 64-bit integers."""
    x = np.asarray(x)
    with np.errstate(invalid="ignore"):
        return np.cumsum(x if x.dtype.kind in "biu" else real(x), axis)


def cumsum_error(result: Any, x: Any, axis: int = -1) -> float:
    result, x = np.asarray(result), np.asarray(x)
    exact = cumsum(x, axis)
    if exact.dtype.kind in "iu":
        return 0.0 if np.array_equal(result, exact.astype(result.dtype)) else math.inf
    # The sums are trees within tiles, but the reference is one chain.
    length = x.shape[axis]
    relative = (8 + math.sqrt(length) / 16) * ULP
    if np.float64 in (x.dtype, result.dtype):
        relative = (8 + length / 2) * 2.0**-52
    return worst_error(
        result, exact, relative * np.nan_to_num(cumsum(abs(real(x)), axis), posinf=0)
    )


class _Logits(Problem):
    rows: int = 16
    vocabulary: int = 32000
    dtype: str = flag("f32", type=dtype_among(*FLOATS))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"logits": data.normal((self.rows, self.vocabulary), self.dtype, 3)}


class Sample(_Logits):
    """A token from each row of logits."""

    op = "sample"

    def error(self, arrays: Arrays) -> float:
        return sample_error(arrays["out"], **self.arguments(arrays, "seed", "offset"))


class Penalize(_Logits):
    """Penalties for the tokens that each row already has."""

    op = "penalize"
    tokens: int = flag(256, "generated ids of a row")
    prompt: int = flag(512, "ids of its prompt")
    repetition: float = flag(1.25, "as the op's keyword")

    def inputs(self, data: Data) -> dict[str, Any]:
        def history(length: int) -> Any:  # one past each end is outside
            shape = (self.rows, length)
            return data.made(shape, "i32", lambda r: r.integers(-1, self.vocabulary + 1, shape))

        arrays = super().inputs(data) | {"tokens": history(self.tokens)}
        return arrays | ({"prompt": history(self.prompt)} if self.prompt else {})

    def error(self, arrays: Arrays) -> float:
        return penalize_error(arrays["out"], **self.arguments(arrays))


class Topk(Problem):
    """The largest elements of each row, and their indices."""

    op = "topk"
    m: int = flag(16, "rows")
    n: int = flag(4096, "elements of a row")
    k: int = flag(8, "of those to take")
    dtype: str = flag("f32", type=dtype_among(*NUMBERS))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"x": data.uniform((self.m, self.n), self.dtype, -100, 100)}

    def error(self, arrays: Arrays) -> float:
        values, indices = topk(arrays["x"], self.k)
        return mismatch(arrays["values"], values) + mismatch(arrays["indices"], indices)


class Cumsum(AlongAxis):
    """Running sums along an axis."""

    op = "cumsum"
    dtype: str = flag("f32", type=dtype_among(*NUMBERS))

    def inputs(self, data: Data) -> dict[str, Any]:
        size = 100 if self.dtype[0] == "i" else 1
        return {"x": data.uniform((self.m, self.n), self.dtype, -size, size)}

    def error(self, arrays: Arrays) -> float:
        return cumsum_error(arrays["out"], arrays["x"], **self.keywords())


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (Sample(64, 300), Sample(3, 5001, "bf16", top_k=40, top_p=0.8, min_p=0.02, seed=7))
    yield Penalize(3, 9000, "bf16", 300, 700, presence=0.5, frequency=0.25)
    yield from (Topk(3, 5001, 100, "bf16"), Topk(2, 200, 200, "i64"))
    yield from (Cumsum(2, 9001, config="lanes=64 split=4"), Cumsum(300, 40, "i32", axis=0))
    if not device.emulated:
        yield from (Sample(64, 151936, temperature=0.7, top_p=0.9), Sample(8, 151936, top_k=50))
        yield from (Topk(64, 151936, 2048), Cumsum(1, 2**24), Cumsum(4096, 4096, "bf16"))
