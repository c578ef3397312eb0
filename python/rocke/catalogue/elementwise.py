"""Ops on each element, and rotary embedding."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rocke._arrays import numpy_dtype
from rocke._native import Device
from rocke.catalogue._accuracy import (
    ACTIVATIONS,
    GATES,
    TINY,
    ULP,
    Real,
    erf,
    mismatch,
    real,
    worst_error,
)
from rocke.catalogue._fields import FLOATS, FP8, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem

UNARY: dict[str, Callable[[Real], Real]] = {
    **ACTIVATIONS,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": erf,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "abs": np.abs,
    "neg": np.negative,
}
BINARY: dict[str, Callable[[Real, Real], Real]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
}


def _operands(function: str, x: Any, y: Any) -> list[Real]:
    if y is None and function in GATES:
        return np.split(real(x), 2, axis=-1)
    return [real(x)] if y is None else [real(x), real(y)]


def elementwise(function: str, x: Any, y: Any = None) -> Real:
    operands = _operands(function, x, y)
    with np.errstate(all="ignore"):
        if function in GATES:
            return UNARY[GATES[function]](operands[0]) * operands[1]
        return real(BINARY[function](*operands) if y is not None else UNARY[function](*operands))


def _with_slack(function: str, x: Any, y: Any) -> tuple[Real, Real]:
    """The result, and how far float32 arithmetic may be from it."""
    exact = elementwise(function, x, y)
    first, *others = (np.nan_to_num(np.abs(each), posinf=0) for each in _operands(function, x, y))
    size = np.nan_to_num(np.abs(exact), posinf=0)
    if function in ("exp", "sigmoid", "silu", "swiglu"):
        # An exponent's own rounding grows with its size, and what is gated may be subnormal.
        exponent = first if function == "exp" else np.minimum(first, 200) + 6
        slack = (2 + exponent) * ULP * size + TINY * (others[0] if others else 1)
        if function != "exp":
            slack = np.minimum(slack, 1e-6 * np.maximum(first, 1) * (others[0] if others else 1))
    elif function in GATES or function in GATES.values():
        slack = 1e-6 * np.maximum(first, 1) * (others[0] if others else 1)
    elif function in ("tanh", "erf", "log"):
        slack = 1e-6 * np.maximum(size, 1)
    else:
        slack = (2 if function == "rsqrt" else 0.5) * ULP * size
    return exact, slack


def elementwise_error(result: Any, function: str, x: Any, y: Any = None) -> float:
    return worst_error(result, *_with_slack(function, x, y))


def _slopes(function: str, x: Real, y: Real) -> list[Any]:
    """The derivative by each operand. At a kink it is the one that PyTorch takes."""
    if function in GATES:
        return [_slopes(GATES[function], x, y)[0] * y, UNARY[GATES[function]](x)]

    def logistic(u: Real) -> Real:
        return np.exp(-np.logaddexp(0, -u))

    def gated(u: Real, rate: Any) -> Real:
        return real(logistic(u) * (1 + x * logistic(-u) * rate))

    linear, cubic = np.sqrt(8 / np.pi), 0.044715
    formulas: dict[str, Callable[[], list[Any]]] = {
        "relu": lambda: [1.0 - (x <= 0)],
        "relu2": lambda: [2 * np.maximum(x, 0)],
        "gelu": lambda: [(1 + erf(x / np.sqrt(2))) / 2 + x * np.exp(-x * x / 2) * linear / 4],
        "gelu_tanh": lambda: [gated(linear * (x + cubic * x**3), linear * (1 + 3 * cubic * x * x))],
        "silu": lambda: [gated(x, 1)],
        "sigmoid": lambda: [logistic(x) * logistic(-x)],
        "tanh": lambda: [np.cosh(x) ** -2],
        "erf": lambda: [2 / np.sqrt(np.pi) * np.exp(-x * x)],
        "exp": lambda: [np.exp(x)],
        "log": lambda: [1 / x],
        "sqrt": lambda: [0.5 / np.sqrt(x)],
        "rsqrt": lambda: [-0.5 / np.sqrt(x) / x],
        "abs": lambda: [np.sign(x)],
        "neg": lambda: [-1],
        "add": lambda: [1, 1],
        "sub": lambda: [1, -1],
        "mul": lambda: [y, x],
        "div": lambda: [1 / y, -x / y / y],
        "maximum": lambda: [(x > y) + (x == y) / 2, (x < y) + (x == y) / 2],
        "minimum": lambda: [(x < y) + (x == y) / 2, (x > y) + (x == y) / 2],
        "leaky_relu": lambda: [np.where(x > 0, 1, y), np.minimum(x, 0)],
    }
    return formulas[function]()


def _summed_to(terms: Real, like: Any) -> Real:
    """The sum over the axes along which `like` would be repeated to match the terms."""
    shape = (1,) * (terms.ndim - np.ndim(like)) + np.shape(like)
    axes = tuple(axis for axis, size in enumerate(shape) if size != terms.shape[axis])
    return real(terms.sum(axes)).reshape(np.shape(like))


def _sum_ulps(length: int) -> float:
    """Of a float32 sum: a tree, but for chains of at most one element in 32."""
    return 8 + float(np.log2(max(length, 1)) + np.sqrt(length / 32))


def _bounded_gradients(function: str, dout: Any, x: Any, y: Any) -> list[tuple[Real, Real]]:
    """dx and any dy, each with how far float32 arithmetic may be from it."""
    operands, grad = _operands(function, x, y), real(dout)
    size, other = np.abs(operands[0]), np.abs(operands[-1])
    # An exponent's own rounding grows with its size, and the activations' errors are absolute.
    exponent = {"exp": size, "sigmoid": size, "tanh": 2 * size, "erf": size**2}.get(function, 0)
    absolute: list[Any] = [3e-6 if function in GATES.values() else TINY, TINY]
    if function in GATES:
        absolute = [3e-6 * other, 1e-6 * np.maximum(size, 1)]
    found = []
    with np.errstate(all="ignore"):
        for slope, least in zip(_slopes(function, operands[0], operands[-1]), absolute):
            terms = grad * slope
            relative = ULP * (4 + 2 * np.minimum(exponent, 200))
            found.append((terms, np.nan_to_num(relative * abs(terms) + least * abs(grad))))
    if y is None and function in GATES:
        terms, slack = (np.concatenate(halves, -1) for halves in zip(*found))
        return [(terms, slack)]
    summed = []
    for (terms, slack), like in zip(found, (x, y)):
        if (count := terms.size // max(np.size(like), 1)) > 1:
            slack = slack + ULP * _sum_ulps(count) * abs(terms)
        summed.append((_summed_to(terms, like), _summed_to(slack, like)))
    return summed


def activation_backward(function: str, dout: Any, x: Any, y: Any = None) -> tuple[Real, ...]:
    """(dx,) or, with y, (dx, dy)."""
    return tuple(exact for exact, _ in _bounded_gradients(function, dout, x, y))


def activation_backward_error(
    dx: Any, dy: Any, function: str, dout: Any, x: Any, y: Any = None
) -> float:
    """Of those of dx and dy that are not None."""
    pairs = zip((dx, dy), _bounded_gradients(function, dout, x, y))
    return max(worst_error(result, *bounded) for result, bounded in pairs if result is not None)


def _head_norm(
    x: Any, norm_weight: Any = None, norm_eps: float | None = None, norm_offset: float | None = None
) -> Real:
    rows = real(x)
    if norm_weight is None:
        return rows
    mean = np.square(rows).mean(-1, keepdims=True) + (1e-6 if norm_eps is None else norm_eps)
    normalized: Real = rows / np.sqrt(mean) * (real(norm_weight) + (norm_offset or 0))
    return normalized


def rotary(
    x: Any, cos: Any, sin: Any, positions: Any = None, *, interleaved: bool = False, **norm: Any
) -> Real:
    result = _head_norm(x, **norm)
    rows, pairs = np.shape(cos)
    at = np.arange(result.shape[-3]) if positions is None else np.asarray(positions)
    at = np.where((at >= 0) & (at < rows), at, rows)
    c, s = (np.vstack([real(t), np.full((1, pairs), np.nan)])[at][..., None, :] for t in (cos, sin))
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * c - b * s, b * c + a * s
    return result


def rotary_error(
    result: Any,
    x: Any,
    cos: Any,
    sin: Any,
    positions: Any = None,
    *,
    interleaved: bool = False,
    **norm: Any,
) -> float:
    size = np.abs(_head_norm(x, **norm)).max(-1, keepdims=True, initial=0)
    largest = max(np.abs(real(table)).max(initial=0) for table in (cos, sin))
    exact = rotary(x, cos, sin, positions, interleaved=interleaved, **norm)
    if norm.get("norm_weight") is None:
        return worst_error(result, exact, 2 * ULP * size * largest)
    return worst_error(result, exact, 8 * ULP * size * max(largest, 1))


class Matrix(Problem):
    """The base of a problem whose input is one matrix, x."""

    m: int = flag(64, "rows")
    n: int = flag(4096, "columns")
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"x": data.normal((self.m, self.n), self.dtype)}


class Elementwise(Matrix):
    """A function of each element of one or two matrices."""

    op = "elementwise"
    function: str = flag("silu", choices=(*UNARY, *BINARY, *GATES))
    out_dtype: str | None = flag(None, type=dtype_among(*FLOATS))
    scalar = None  # y is a matrix

    def inputs(self, data: Data) -> dict[str, Any]:
        names = "x" if self.function in UNARY else "xy"
        return {name: data.normal((self.m, self.n), self.dtype) for name in names}

    def error(self, arrays: Arrays) -> float:
        return elementwise_error(arrays["out"], **self.arguments(arrays))


class ActivationBackward(Elementwise):
    """The gradients of a function of each element."""

    op = "activation_backward"

    def inputs(self, data: Data) -> dict[str, Any]:
        return super().inputs(data) | {"dout": data.normal((self.m, self.n), self.dtype)}

    def error(self, arrays: Arrays) -> float:
        x, y, dx, dy = map(arrays.get, ("x", "y", "dx", "dy"))
        error = activation_backward_error(dx, dy, self.function, arrays["dout"], x, y)
        if "activated" not in arrays:
            return error
        return max(error, elementwise_error(arrays["activated"], self.function, x, y))


class Cast(Matrix):
    """A conversion to another type."""

    op = "cast"
    out_dtype: str = flag("f32", type=dtype_among(*FLOATS, "f64", "i32", "i8", *FP8))

    def error(self, arrays: Arrays) -> float:
        exact = arrays["x"].astype(np.float32).astype(numpy_dtype(self.out_dtype))
        return mismatch(arrays["out"], exact)


class Permute(Matrix):
    """The transpose of a matrix."""

    op = "permute"

    def error(self, arrays: Arrays) -> float:
        return mismatch(arrays["out"], arrays["x"].transpose(self.options().get("axes")))


class Rotary(Problem):
    """Rotary position embedding of tokens at random positions."""

    op = "rotary"
    tokens: int = 64
    heads: int = 8
    head_dim: int = 128
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))
    head_norm: bool = flag(False, "an RMS norm of each head comes first")

    def inputs(self, data: Data) -> dict[str, Any]:
        count = self.tokens
        norm = {"norm_weight": data.normal((self.head_dim,), self.dtype)} if self.head_norm else {}
        return norm | {
            "x": data.normal((count, self.heads, self.head_dim), self.dtype),
            "cos": data.normal((count, self.head_dim // 2), "f32"),
            "sin": data.normal((count, self.head_dim // 2), "f32"),
            "positions": data.made((count,), "i32", lambda random: random.permutation(count)),
        }

    def error(self, arrays: Arrays) -> float:
        return rotary_error(arrays["out"], **self.arguments(arrays))


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (Elementwise(3, 1000, function=name) for name in ("gelu", "add", "swiglu"))
    yield ActivationBackward(3, 1000, function="swiglu", return_activated=True)
    yield from (Cast(3, 1000, "f32", "bf16"), Cast(3, 1001, "f16", "fp8e4m3"))
    yield from (Permute(136, 200), Permute(67, 129, "f32"))
    yield from (Rotary(9, 3, 64), Rotary(9, 3, 64, "f16", interleaved=True))
    if not device.emulated:
        yield Permute(4096)
