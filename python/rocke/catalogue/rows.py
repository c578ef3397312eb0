"""Ops along rows. Each `_error` is the worst error as a fraction of what rounding allows."""

from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import TINY, ULP, Real, real, worst_error
from rocke.catalogue._fields import flag, integer
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.elementwise import UNARY, Matrix, _sum_ulps, _with_slack, elementwise_error
from rocke.quantize import unpack

Axes = int | Sequence[int] | None


def bounded_norm(
    centre: bool, x: Any, weight: Any, bias: Any, eps: float | None, residual: Any, offset: float
) -> tuple[Real, Real]:
    """Layer norm if `centre`, else RMS norm, and how far float32's rounding may lead from it."""
    eps = (1e-5 if centre else 1e-6) if eps is None else eps
    weight = real(weight) + offset if offset else weight
    with np.errstate(all="ignore"):
        total = real(x) + (0 if residual is None else real(residual))
        count = max(total.shape[-1], 1)
        centred = total - centre * total.sum(-1, keepdims=True) / count
        factor = 1 / np.sqrt((centred**2).sum(-1, keepdims=True) / count + eps)
        factor = factor * (1 if weight is None else real(weight))
        shift = 0 if bias is None else real(bias)
        size = np.abs(centred) + centre * np.abs(total).sum(-1, keepdims=True) / count
        slack = ULP * (_sum_ulps(count) * size * np.abs(factor) + np.abs(shift))
        # The mean, and the row before its weight, may be subnormal.
        slack = slack + TINY * (
            centre * np.abs(factor) + (0 if weight is None else abs(real(weight)))
        )
        return centred * factor + shift, slack


def rms_norm(
    x: Any, weight: Any = None, *, eps: float = 1e-6, residual: Any = None, offset: float = 0
) -> Real:
    return bounded_norm(False, x, weight, None, eps, residual, offset)[0]


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    residual: Any = None,
    offset: float = 0,
) -> Real:
    return bounded_norm(True, x, weight, bias, eps, residual, offset)[0]


def _microscale_error(scale: Real, largest: Real, slack: Real, limit: float) -> float:
    """An MX scale gives the largest magnitude the exponent of the type's largest."""
    least, most = (
        np.exp2(np.frexp(np.maximum(each, 2.0**-200))[1] - np.frexp(limit)[1]).clip(2.0**-127)
        for each in (largest - slack, largest + slack)
    )
    return 0.0 if ((least <= scale) & (scale <= most)).all() else np.inf


def _quantized_error(result: Any, scale: Any, group: int | None, exact: Real, slack: Real) -> float:
    if scale is None:
        return worst_error(result, exact, slack)
    if exact.size == 0:
        return 0.0
    if result.dtype == np.uint8:
        result = unpack(np.atleast_2d(result), "fp4").reshape(exact.shape)
    micro, columns = scale.dtype == ml_dtypes.float8_e8m0fnu, exact.shape[-1]
    scale = np.reshape(scale, (*exact.shape[:-1], -1))
    group = group or (32 if micro else columns // scale.shape[-1])
    largest, doubt = (
        np.maximum.reduceat(each, np.arange(0, columns, group), -1) for each in (abs(exact), slack)
    )
    whole = result.dtype == np.int8
    limits = np.iinfo(np.int8) if whole else ml_dtypes.finfo(result.dtype)
    limit = float(limits.max)
    if micro:
        of_scale = _microscale_error(real(scale), largest, doubt, limit)
    else:
        wanted = np.where(largest == 0, 2.0**-100, largest) / limit
        of_scale = worst_error(scale, wanted, doubt / limit + ULP * wanted)
    factors = real(scale).repeat(group, -1)[..., :columns]
    exact, slack = (each / factors for each in (exact, slack + 2 * ULP * abs(exact)))
    if micro:
        exact = exact.clip(float(limits.min), limit)
    if whole:
        return max(of_scale, float((np.abs(result - exact) / (0.5 + slack)).max()))
    return max(of_scale, worst_error(result, exact, slack))


def norm_error(
    result: Any,
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    layer: bool,
    eps: float | None = None,
    offset: float = 0,
    residual: Any = None,
    scale: Any = None,
    group: int | None = None,
) -> float:
    """Of layer_norm if `layer`, else of rms_norm. `scale` is that of a quantised result."""
    exact, slack = bounded_norm(layer, x, weight, bias, eps, residual, offset)
    return _quantized_error(result, scale, group, exact, slack)


def smooth_quant_error(
    result: Any,
    scale: Any,
    x: Any,
    smooth: Any = None,
    *,
    function: str | None = None,
    y: Any = None,
    group: int | None = None,
) -> float:
    """`group` is needed only where the shapes leave it open."""
    exact, slack = _with_slack(function, x, y) if function else (real(x), real(0))
    factor = real(1 if smooth is None else smooth)
    exact = exact * factor
    slack = slack * abs(factor) + ULP * np.abs(exact) + (smooth is not None) * TINY
    return _quantized_error(result, scale, group, exact, slack)


def softmax(x: Any, axis: int = -1, *, log: bool = False) -> Real:
    with np.errstate(all="ignore"):
        shifted = real(x) - real(x).max(axis, keepdims=True, initial=-np.inf)
        logs: Real = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
        return logs if log else np.exp(logs)


def softmax_error(result: Any, x: Any, axis: int = -1, *, log: bool = False) -> float:
    logs = softmax(x, axis, log=True)
    # An exponent's own rounding grows with its size.
    relative = ULP * (_sum_ulps(logs.shape[axis]) + 2 * np.abs(np.nan_to_num(logs, neginf=0)))
    if log:
        return worst_error(result, logs, relative + 1e-6)
    return worst_error(result, np.exp(logs), relative * np.exp(logs) + TINY)


def reduce(function: str, x: Any, axis: Axes = -1, *, keepdims: bool = False) -> Real:
    """`function` is sum, mean, max or min."""
    axes = tuple(axis) if isinstance(axis, Sequence) else axis
    with np.errstate(all="ignore"):
        fold = getattr(np, "sum" if function == "mean" else function)
        result = real(fold(real(x), axes, keepdims=keepdims))
        if function != "mean":
            return result
        return real(result / fold(np.ones(np.shape(x)), axes, keepdims=keepdims))


def reduce_error(
    result: Any, function: str, x: Any, axis: Axes = -1, *, keepdims: bool = False
) -> float:
    exact = reduce(function, x, axis, keepdims=keepdims)
    if function in ("max", "min"):
        return worst_error(result, exact, 0)
    size = reduce(function, np.abs(real(x)), axis, keepdims=keepdims)
    return worst_error(result, exact, ULP * _sum_ulps(np.size(x) // max(exact.size, 1)) * size)


class RmsNorm(Matrix):
    """RMS norm of each row."""

    op = "rms_norm"
    residual: bool = flag(False, "add a residual first")

    def inputs(self, data: Data) -> dict[str, Any]:
        shapes: dict[str, tuple[int, ...]] = {"x": (self.m, self.n), "weight": (self.n,)}
        shapes |= {"bias": (self.n,)} if self.op == "layer_norm" else {}
        shapes |= {"residual": (self.m, self.n)} if self.residual else {}
        return {name: data.normal(shape, self.dtype) for name, shape in shapes.items()}

    def error(self, arrays: Arrays) -> float:
        given = self.arguments(arrays, "residual_out", "scale_dtype")
        error = norm_error(arrays["out"], layer=self.op == "layer_norm", **given)
        if not self.residual:
            return error
        total, x, residual = arrays["residual_out"], arrays["x"], arrays["residual"]
        return max(error, elementwise_error(total, "add", x, residual))


class LayerNorm(RmsNorm):
    """Layer norm of each row."""

    op = "layer_norm"


class SmoothQuant(Matrix):
    """Scales the columns, then quantises each row or group."""

    op = "smooth_quant"
    scalar = None  # y is a matrix

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = super().inputs(data) | {"smooth": data.normal((self.n,), self.dtype)}
        if self.options().get("function") not in (None, *UNARY):
            arrays["y"] = data.normal((self.m, self.n), self.dtype)
        return arrays

    def error(self, arrays: Arrays) -> float:
        return smooth_quant_error(arrays["out"], **self.arguments(arrays, "scale_dtype"))


class AlongAxis(Matrix):
    axis: int = flag(1, choices=(0, 1, -1, -2), type=integer)


class Softmax(AlongAxis):
    """Softmax along an axis."""

    op = "softmax"

    def error(self, arrays: Arrays) -> float:
        return softmax_error(arrays["out"], arrays["x"], **self.keywords())


class Reduce(AlongAxis):
    """The sum, mean, maximum or minimum along an axis."""

    op = "reduce"
    function: str = flag("sum", choices=("sum", "mean", "max", "min"))

    def error(self, arrays: Arrays) -> float:
        return reduce_error(arrays["out"], x=arrays["x"], **self.keywords())


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (RmsNorm(5, 4096), RmsNorm(9, 1000, "f16", True, out_dtype="fp8e4m3"))
    yield from (LayerNorm(7, 769, "f32"), LayerNorm(3, 40000, residual=True, out_dtype="i8"))
    yield from (SmoothQuant(6, 512), SmoothQuant(6, 512, "f16", out_dtype="fp8e4m3fnuz", group=128))
    yield RmsNorm(5, 2880, residual=True, out_dtype="fp8e4m3", group=128)
    yield SmoothQuant(6, 512, function="swiglu", out_dtype="fp4e2m1")
    yield from (Softmax(33, 120), Softmax(2, 50257, "f32"), Softmax(70, 64, axis=0, log=True))
    yield from (Reduce(2, 70000, "f32"), Reduce(300, 72, function="max", axis=0))
    if not device.emulated:
        yield from (RmsNorm(4096), Softmax(4096), Reduce(4096, axis=0))
