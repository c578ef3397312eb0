"""Mixture of experts."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, activated, mismatch, real, worst_error
from rocke.catalogue._fields import FLOATS, FP8, HALVES, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.gemm import product_error
from rocke.catalogue.rows import softmax, softmax_error
from rocke.quantize import expand

Indices = NDArray[np.intp]
_BLOCK = 128


def topk_softmax(logits: Any, k: int, *, renormalize: bool = False) -> tuple[Real, Indices]:
    ids = np.argsort(-real(logits), axis=-1, kind="stable")[..., :k]
    weights = np.take_along_axis(softmax(logits), ids, -1)
    return weights / weights.sum(-1, keepdims=True) if renormalize else weights, ids


def topk_softmax_error(weights: Any, ids: Any, logits: Any, *, renormalize: bool = False) -> float:
    """Infinite if any id is wrong."""
    exact, wanted = topk_softmax(logits, np.shape(ids)[-1], renormalize=renormalize)
    if not np.array_equal(ids, wanted):
        return np.inf
    if renormalize:
        chosen = np.take_along_axis(real(logits), wanted, -1)
        return softmax_error(weights, np.where(np.isnan(exact), np.nan, chosen))
    everything = softmax(logits).astype(weights.dtype)
    np.put_along_axis(everything, wanted, weights, -1)
    return softmax_error(everything, logits)


def moe_sort(topk_ids: Any, experts: int) -> tuple[Indices, Indices, Indices]:
    ids = np.ravel(topk_ids)
    keys = np.where((ids >= 0) & (ids < experts), ids, experts)
    order = np.argsort(keys, kind="stable")
    rows = np.where(keys < experts, np.argsort(order), -1).reshape(np.shape(topk_ids))
    return order, rows, np.bincount(keys, minlength=experts + 1)[:experts]


def _between(low: Real, high: Real) -> tuple[Real, Real]:
    return (low + high) / 2, (high - low) / 2


def _rounded(x: Real, slack: Real, dtype: Any) -> tuple[Real, Real]:
    """The middle and the half width of what x ± slack may round to."""
    slack = slack + ULP * np.abs(x)
    return _between(real((x - slack).astype(dtype)), real((x + slack).astype(dtype)))


def _float16_error(x: Real, slack: Real) -> Real:
    """What rounding rows to float16 may add. The op computes a row again if it loses more."""
    size = np.abs(x) + slack
    subnormal = np.minimum(2.0**-25, 2.0**-13 * size.max(-1, keepdims=True, initial=0))
    return real(np.maximum(2.0**-11 * size, subnormal))


def _quantized(x: Real, slack: Real, dtype: Any) -> tuple[Real, Real]:
    """The same for quantisation in blocks, where the scale is uncertain too."""
    limit = float(ml_dtypes.finfo(dtype).max)
    blocks, slack = (each.reshape(len(x), x.shape[1] // _BLOCK, _BLOCK) for each in (x, slack))
    size = np.abs(blocks)
    least, most = (np.maximum(size + side * slack, 0) for side in (-1, 1))
    small, large = (
        np.maximum(each.max(-1, keepdims=True), 2.0**-100) / limit * (1 + side * 2 * ULP)
        for each, side in ((least, -1), (most, 1))
    )
    low, high = (
        real(np.clip(each / scale, -limit, limit).astype(dtype))
        for each, scale in ((size - slack, large), (size + slack, small))
    )
    middle, half = _between(low * small, high * large)
    return (np.where(blocks < 0, -middle, middle)).reshape(x.shape), half.reshape(x.shape)


def _weights(w: Any, scale: Any, expert: int) -> Real:
    if scale is None:
        return real(w[expert])
    rows = 1 if scale.shape[1] == w.shape[1] else _BLOCK
    return real(w[expert]) * expand(scale[expert], w.shape[1:], (rows, _BLOCK))


def _layer(
    x: Any,
    w_gate_up: Any,
    w_down: Any,
    topk_weights: Any,
    topk_ids: Any,
    *,
    scale_gate_up: Any = None,
    scale_down: Any = None,
    quantize: bool | None = None,
    product_error: float | None = None,
    out_dtype: Any = None,
) -> tuple[Real, Real]:
    """With a `product_error`, what passes between the steps is rounded as the op rounds it."""
    rounds = product_error is not None
    quantizes = rounds and (w_down.itemsize == 1 if quantize is None else quantize)
    in_float16 = rounds and x.dtype == np.float16 and not quantizes

    def product(a: Real, slack: Real, w: Real) -> tuple[Real, Real]:
        if quantizes:
            a, slack = _quantized(a, slack, w_down.dtype)
        relative = (w.shape[1] / 8 + 8) * ULP + (product_error or 0)
        return a @ w.T, (slack + relative * (np.abs(a) + slack)) @ np.abs(w.T)

    def stored(y: Real, slack: Real) -> tuple[Real, Real]:
        if in_float16:
            return y, slack + _float16_error(y, slack)
        return _rounded(y, slack, ml_dtypes.bfloat16) if rounds else (y, slack)

    total, total_slack = np.zeros((2, *np.shape(x)))
    for expert in np.intersect1d(topk_ids, np.arange(len(w_down))):
        tokens, choices = np.nonzero(topk_ids == expert)
        rows = real(x[tokens])
        both = product(rows, np.zeros_like(rows), _weights(w_gate_up, scale_gate_up, expert))
        inner = stored(*activated("swiglu", *both))
        y, slack = product(*inner, _weights(w_down, scale_down, expert))
        if not in_float16 or out_dtype == np.float16:
            y, slack = stored(y, slack)
        weight = real(topk_weights[tokens, choices])[:, None]
        np.add.at(total, tokens, weight * y)
        np.add.at(total_slack, tokens, np.abs(weight) * (slack + topk_ids.shape[1] * ULP * abs(y)))
    return total, total_slack


def fused_moe(*arrays: Any, scale_gate_up: Any = None, scale_down: Any = None) -> Real:
    """What `ops.fused_moe` computes, with nothing rounded or quantised on the way."""
    return _layer(*arrays, scale_gate_up=scale_gate_up, scale_down=scale_down)[0]


def fused_moe_error(result: Any, *arrays: Any, product_error: float = 0, **keywords: Any) -> float:
    """The worst error as a fraction of what rounding allows; the arguments are those of the op.

    The op's steps round to 16 bits and may quantise. Both are followed here as intervals, so the
    bound is wide only where an element may round either way. `product_error` is as in `gemm_error`.
    """
    keywords |= {"product_error": product_error, "out_dtype": np.asarray(result).dtype}
    return worst_error(result, *_layer(*arrays, **keywords))


class _Routing(Problem):
    tokens: int = 32
    experts: int = 8
    k: int = flag(2, "experts for each token")

    def ids(self, data: Data) -> Any:
        """Now and then one names no expert."""
        shape = (self.tokens, self.k)
        return data.made(shape, "i32", lambda random: random.integers(-1, self.experts, shape))


class TopkSoftmax(_Routing):
    """The largest of each row's softmax, and their ids."""

    op = "topk_softmax"
    dtype: str = flag("f32", type=dtype_among(*FLOATS))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"logits": data.normal((self.tokens, self.experts), self.dtype)}

    def error(self, arrays: Arrays) -> float:
        return topk_softmax_error(**self.arguments(arrays, "k"))


class MoeSort(_Routing):
    """A stable sort of the tokens' choices by expert."""

    op = "moe_sort"

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"topk_ids": self.ids(data)}

    def error(self, arrays: Arrays) -> float:
        results = (arrays[name] for name in ("order", "rows", "sizes"))
        exact = moe_sort(arrays["topk_ids"], self.experts)
        return max(map(mismatch, results, exact))


class FusedMoe(_Routing):
    """A layer of gated experts, with random routing."""

    op = "fused_moe"
    quantize = None  # it follows from the weights' type
    hidden: int = 256
    inner: int = 128
    dtype: str = flag("bf16", type=dtype_among(*HALVES))
    weight_dtype: str | None = flag(None, "with block scales", type=dtype_among(*FP8))

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = {
            "x": data.normal((self.tokens, self.hidden), self.dtype),
            "topk_weights": data.normal((self.tokens, self.k), "f32"),
            "topk_ids": self.ids(data),
        }
        sizes = {"gate_up": (2 * self.inner, self.hidden), "down": (self.hidden, self.inner)}
        for name, (rows, columns) in sizes.items():
            shape, scale = (self.experts, rows, columns), max(columns, 1) ** -0.5
            if self.weight_dtype is None:
                arrays[f"w_{name}"] = data.normal(shape, self.dtype, scale)
                continue
            arrays[f"w_{name}"] = data.normal(shape, self.weight_dtype)
            blocks = (self.experts, -(-rows // 128), -(-columns // 128))
            arrays[f"scale_{name}"] = data.normal(blocks, "f32", scale)
        return arrays

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        chosen = len(np.unique(arrays["topk_ids"])) / self.experts
        return {name: chosen for name in arrays if name.startswith(("w_", "scale_"))}

    def error(self, arrays: Arrays) -> float:
        inexact = product_error(None, arrays["w_down"], arrays["w_down"])
        return fused_moe_error(arrays["out"], product_error=inexact, **self.arguments(arrays))


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (TopkSoftmax(9, 60, 4, "bf16", renormalize=True), MoeSort(300, 5, 3))
    yield FusedMoe(20, 3, hidden=72, inner=40, dtype="f16")
    yield FusedMoe(6, 2, hidden=128, weight_dtype="fp8e4m3")
    if not device.emulated:
        yield from (TopkSoftmax(4096, 256, 8), MoeSort(4096, 256, 8), FusedMoe(1))
        yield from (
            FusedMoe(2048, hidden=512, inner=384, weight_dtype=w) for w in (None, *FP8[::2])
        )
