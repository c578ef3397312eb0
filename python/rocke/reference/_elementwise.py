"""Ops on each element, and rotary embedding."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rocke.reference._common import ACTIVATIONS, Real, real, worst_error
from rocke.reference._rows import TINY, ULP

UNARY: dict[str, Callable[[Real], Real]] = {
    **{name: ACTIVATIONS[name] for name in ("relu", "gelu", "gelu_tanh", "silu")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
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
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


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


def elementwise_error(result: Any, function: str, x: Any, y: Any = None) -> float:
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
    return worst_error(result, exact, slack)


def rotary(x: Any, cos: Any, sin: Any, positions: Any = None, *, interleaved: bool = False) -> Real:
    result = real(x)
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
    result: Any, x: Any, cos: Any, sin: Any, positions: Any = None, *, interleaved: bool = False
) -> float:
    size = np.abs(real(x)).max(-1, keepdims=True, initial=0)
    size *= max(np.abs(real(table)).max(initial=0) for table in (cos, sin))
    exact = rotary(x, cos, sin, positions, interleaved=interleaved)
    return worst_error(result, exact, 2 * ULP * size)
