"""The choice of experts for each token."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import TINY, ULP, Real, real, worst_error
from rocke.catalogue._fields import FLOATS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.rows import softmax


def _scores(logits: Any, score: str) -> tuple[Real, Real]:
    """The scores, and their relative error in float32."""
    with np.errstate(all="ignore"):
        x = real(logits)
        logs = softmax(x, log=True) if score == "softmax" else -np.logaddexp(0, -x)
    return np.exp(logs), ULP * (16 + 2 * np.abs(np.nan_to_num(logs, neginf=0)))


def _best(merits: Real, count: int) -> Any:
    return np.argsort(-merits, axis=-1, kind="stable")[..., :count]


def _choice(merits: Real, order: Real, k: int, groups: int | None, top_groups: int | None) -> Any:
    ranking = _best(order, order.shape[-1])
    if groups is None or top_groups is None or top_groups == groups:
        return ranking[..., :k]
    size = merits.shape[-1] // groups
    grouped = np.fmax(merits, -np.inf).reshape(*merits.shape[:-1], groups, size)
    with np.errstate(invalid="ignore"):
        chosen = _best(np.sort(grouped)[..., -2:].sum(-1), top_groups)
    allowed = (ranking[..., None] // size == chosen[..., None, :]).any(-1)
    return np.take_along_axis(ranking, _best(real(allowed), k), -1)


def _weights(scores: Real, ids: Any, renormalize: bool, scale: float) -> Real:
    weights = np.take_along_axis(scores, ids, -1)
    return real(weights / (weights.sum(-1, keepdims=True) + 1e-20 if renormalize else 1) * scale)


def route(
    logits: Any,
    k: int,
    *,
    score: str = "softmax",
    bias: Any = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Real, Any]:
    scores, _ = _scores(logits, score)
    merits = scores if bias is None else scores + real(bias)
    ids = _choice(merits, real(logits) if bias is None else merits, k, groups, top_groups)
    return _weights(scores, ids, renormalize, scale), ids


def route_error(
    weights: Any,
    ids: Any,
    logits: Any,
    *,
    score: str = "softmax",
    bias: Any = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> float:
    """Infinite if an id is wrong. Merits that float32 cannot tell apart may be in either order."""
    ids = np.asarray(ids)
    scores, relative = _scores(logits, score)
    if ((ids < 0) | (ids >= scores.shape[-1])).any():
        return math.inf
    k = ids.shape[-1]
    merits = scores if bias is None else scores + real(bias)
    slack = np.nan_to_num(relative * scores + ULP * np.abs(merits), posinf=0)
    exact = _choice(merits, real(logits) if bias is None else merits, k, groups, top_groups)
    # Rounding explains the choice if it comes out when it is favoured, and its groups less so.
    favour = np.full(scores.shape, -1.0)
    if groups:
        size = scores.shape[-1] // groups
        favour[
            (np.arange(scores.shape[-1])[:, None] // size == ids[..., None, :] // size).any(-1)
        ] = 0
    np.put_along_axis(favour, ids, np.linspace(1, 0.5, k), -1)
    merits = merits + favour * slack
    near = _choice(merits, real(logits) if bias is None else merits, k, groups, top_groups)
    if not ((ids == exact).all(-1) | (ids == near).all(-1)).all():
        return math.inf
    wanted = _weights(scores, ids, renormalize, scale)
    relative = np.take_along_axis(relative, ids, -1)
    if renormalize:
        relative = relative + (relative * np.abs(wanted / (scale or 1))).sum(-1, keepdims=True)
    return worst_error(weights, wanted, relative * np.abs(wanted) + TINY * max(abs(scale), 1))


def _dlogits(
    dweights: Any,
    logits: Any,
    ids: Any,
    score: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Real, Real]:
    """With how far float32 arithmetic may be from it."""
    scores, relative = _scores(logits, score)
    chosen = np.asarray(ids)[..., None] == np.arange(scores.shape[-1])
    counts, given = chosen.sum(-2), scale * real(dweights)[..., None] * chosen

    def through(grad: Real, sign: int) -> Real:
        """With a sign of 1, on magnitudes, it gives the size of the terms."""
        if renormalize:
            total = (counts * scores).sum(-1, keepdims=True) + 1e-20
            grad = (grad + sign * counts * (grad * scores).sum(-1, keepdims=True) / total) / total
        if score == "softmax":
            return real(scores * (grad + sign * (grad * scores).sum(-1, keepdims=True)))
        return real(grad * scores * _scores(-real(logits), score)[0])

    doubt = 4 * relative.max(-1, keepdims=True, initial=0)
    return through(given.sum(-2), -1), doubt * through(abs(given).sum(-2), 1) + TINY


def route_backward(dweights: Any, logits: Any, ids: Any, **keywords: Any) -> Real:
    return _dlogits(dweights, logits, ids, **keywords)[0]


class Route(Problem):
    """Each token's best experts, and their weights."""

    op = "route"
    tokens: int = 32
    experts: int = 64
    k: int = flag(4, "experts for each token")
    dtype: str = flag("f32", type=dtype_among(*FLOATS))
    score: str = flag("softmax", choices=["softmax", "sigmoid"])
    bias: bool = flag(False, "add a bias for the choice")

    def inputs(self, data: Data) -> dict[str, Any]:
        logits = {"logits": data.normal((self.tokens, self.experts), self.dtype)}
        return logits | ({"bias": data.normal((self.experts,), "f32", 0.1)} if self.bias else {})

    def error(self, arrays: Arrays) -> float:
        return route_error(**self.arguments(arrays, "k"))


class RouteBackward(Problem):
    """The gradient of a router's logits."""

    op = "route_backward"
    tokens: int = 32
    experts: int = 64
    k: int = flag(4, "experts for each token")
    dtype: str = flag("f32", type=dtype_among(*FLOATS))
    score: str = flag("softmax", choices=["softmax", "sigmoid"])

    def inputs(self, data: Data) -> dict[str, Any]:
        shape = (self.tokens, self.k)
        return {
            "dweights": data.normal(shape, "f32"),
            "logits": data.normal((self.tokens, self.experts), self.dtype),
            "ids": data.uniform(shape, "i32", -2, self.experts),
        }

    def error(self, arrays: Arrays) -> float:
        return worst_error(arrays["dlogits"], *_dlogits(**self.arguments(arrays, "dlogits")))


def selftest_problems(device: Device) -> Iterator[Problem]:
    deepseek = Route(9, 256, 8, "f32", "sigmoid", True, groups=8, top_groups=4, renormalize=True)
    yield from (deepseek.replace(scale=2.5), Route(33, 60, 10, "bf16", bias=True, renormalize=True))
    yield RouteBackward(9, 60, 4, "bf16", renormalize=True, scale=2.5)
    if not device.emulated:
        yield deepseek.replace(tokens=4096)
