"""Ops along rows and on each element."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocke import reference
from rocke._arrays import numpy_dtype
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.cli.families._problem import Data, OpProblem, flag
from rocke.devices import Device
from rocke.reference._elementwise import BINARY, GATES, UNARY

FLOATS = ("f16", "bf16", "f32")
_QUANTIZED = ("i8", "fp8e4m3", "bf8e5m2", "fp8e4m3fnuz", "bf8e5m2fnuz")
_REDUCTIONS = ("sum", "mean", "max", "min")


@dataclass(frozen=True)
class _Matrix(OpProblem):
    m: int = flag(64, "rows")
    n: int = flag(4096, "columns")
    dtype: str = flag("bf16", type=flags.dtype_among(*FLOATS))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"x": data.normal((self.m, self.n), self.dtype)}


@dataclass(frozen=True)
class RmsNorm(_Matrix):
    """RMS norm of each row."""

    op = "rms_norm"
    residual: bool = flag(False, "add a residual first")
    out_dtype: str | None = flag(None, type=flags.dtype_among(*FLOATS, *_QUANTIZED))

    def inputs(self, data: Data) -> dict[str, Any]:
        shapes: dict[str, tuple[int, ...]] = {"x": (self.m, self.n), "weight": (self.n,)}
        shapes |= {"bias": (self.n,)} if self.op == "layer_norm" else {}
        shapes |= {"residual": (self.m, self.n)} if self.residual else {}
        return {name: data.normal(shape, self.dtype) for name, shape in shapes.items()}

    def options(self) -> dict[str, Any]:
        return {"out_dtype": self.out_dtype}

    def error(self, arrays: Arrays) -> float:
        given = {name: arrays.get(name) for name in ("x", "weight", "bias", "residual", "scale")}
        error = reference.norm_error(arrays["out"], layer=self.op == "layer_norm", **given)
        if not self.residual:
            return error
        total, x, residual = arrays["residual_out"], arrays["x"], arrays["residual"]
        return max(error, reference.elementwise_error(total, "add", x, residual))


@dataclass(frozen=True)
class LayerNorm(RmsNorm):
    """Layer norm of each row."""

    op = "layer_norm"


@dataclass(frozen=True)
class SmoothQuant(_Matrix):
    """Scales the columns, then quantises each row or group."""

    op = "smooth_quant"
    out_dtype: str = flag("i8", type=flags.dtype_among(*_QUANTIZED))
    group: int | None = flag(None, "elements that share a scale", type=flags.size)

    def inputs(self, data: Data) -> dict[str, Any]:
        return super().inputs(data) | {"smooth": data.normal((self.n,), self.dtype)}

    def options(self) -> dict[str, Any]:
        return {"out_dtype": self.out_dtype, "group": self.group}

    def error(self, arrays: Arrays) -> float:
        return reference.smooth_quant_error(*(arrays[k] for k in ("out", "scale", "x", "smooth")))


@dataclass(frozen=True)
class Softmax(_Matrix):
    """Softmax along an axis."""

    op = "softmax"
    axis: int = flag(1, choices=(0, 1))
    log: bool = False

    def options(self) -> dict[str, Any]:
        return {"axis": self.axis, "log": self.log}

    def error(self, arrays: Arrays) -> float:
        return reference.softmax_error(arrays["out"], arrays["x"], **self.options())


@dataclass(frozen=True)
class Reduce(_Matrix):
    """The sum, mean, maximum or minimum along an axis."""

    op = "reduce"
    function: str = flag("sum", choices=_REDUCTIONS)
    axis: int = flag(1, choices=(0, 1))

    def options(self) -> dict[str, Any]:
        return {"function": self.function, "axis": self.axis}

    def error(self, arrays: Arrays) -> float:
        return reference.reduce_error(arrays["out"], self.function, arrays["x"], self.axis)


@dataclass(frozen=True)
class Elementwise(_Matrix):
    """A function of each element of one or two matrices."""

    op = "elementwise"
    function: str = flag("silu", choices=(*UNARY, *BINARY, *GATES))

    def inputs(self, data: Data) -> dict[str, Any]:
        names = "x" if self.function in UNARY else "xy"
        return {name: data.normal((self.m, self.n), self.dtype) for name in names}

    def options(self) -> dict[str, Any]:
        return {"function": self.function}

    def error(self, arrays: Arrays) -> float:
        x, y = arrays["x"], arrays.get("y")
        return reference.elementwise_error(arrays["out"], self.function, x, y)


def _mismatch(result: Any, exact: Any) -> float:
    return 0.0 if np.array_equal(result.astype(float), exact.astype(float)) else float("inf")


@dataclass(frozen=True)
class Cast(_Matrix):
    """A conversion to another type."""

    op = "cast"
    out_dtype: str = flag("f32", type=flags.dtype_among(*FLOATS, "f64", "i32", *_QUANTIZED))

    def options(self) -> dict[str, Any]:
        return {"out_dtype": self.out_dtype}

    def error(self, arrays: Arrays) -> float:
        exact = arrays["x"].astype(np.float32).astype(numpy_dtype(self.out_dtype))
        return _mismatch(arrays["out"], exact)


@dataclass(frozen=True)
class Permute(_Matrix):
    """The transpose of a matrix."""

    op = "permute"

    def error(self, arrays: Arrays) -> float:
        return _mismatch(arrays["out"], arrays["x"].T)


@dataclass(frozen=True)
class Rotary(OpProblem):
    """Rotary position embedding of tokens at random positions."""

    op = "rotary"
    tokens: int = 64
    heads: int = 8
    head_dim: int = 128
    dtype: str = flag("bf16", type=flags.dtype_among(*FLOATS))
    interleaved: bool = False

    def inputs(self, data: Data) -> dict[str, Any]:
        count = self.tokens
        return {
            "x": data.normal((count, self.heads, self.head_dim), self.dtype),
            "cos": data.normal((count, self.head_dim // 2), "f32"),
            "sin": data.normal((count, self.head_dim // 2), "f32"),
            "positions": data.made((count,), "i32", lambda random: random.permutation(count)),
        }

    def options(self) -> dict[str, Any]:
        return {"interleaved": self.interleaved}

    def error(self, arrays: Arrays) -> float:
        tensors = (arrays[name] for name in ("out", "x", "cos", "sin", "positions"))
        return reference.rotary_error(*tensors, interleaved=self.interleaved)


PROBLEMS = (RmsNorm, LayerNorm, SmoothQuant, Softmax, Reduce, Elementwise, Cast, Permute, Rotary)


def selftest_problems(device: Device) -> Iterator[OpProblem]:
    yield from (RmsNorm(5, 4096), RmsNorm(9, 1000, "f16", True, "fp8e4m3"))
    yield from (LayerNorm(7, 769, "f32"), LayerNorm(3, 40000, residual=True, out_dtype="i8"))
    yield from (SmoothQuant(6, 512), SmoothQuant(6, 512, "f16", "fp8e4m3fnuz", 128))
    yield from (Softmax(33, 120), Softmax(2, 50257, "f32"), Softmax(70, 64, axis=0, log=True))
    yield from (Reduce(2, 70000, "f32"), Reduce(300, 72, function="max", axis=0))
    yield from (Elementwise(3, 1000, function=name) for name in ("gelu", "add", "swiglu"))
    yield from (Cast(3, 1000, "f32", "bf16"), Cast(3, 1001, "f16", "fp8e4m3"))
    yield from (Permute(136, 200), Permute(67, 129, "f32"))
    yield from (Rotary(9, 3, 64), Rotary(9, 3, 64, "f16", True))
    if not device.emulated:
        yield from (RmsNorm(4096), Softmax(4096), Reduce(4096, axis=0), Permute(4096))
