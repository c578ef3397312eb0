"""Matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from rocke import quantize
from rocke.reference._common import ACTIVATIONS, Real, real, worst_error

_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


@dataclass(frozen=True, kw_only=True)
class _Product:
    """The keywords of the op. `c` is what `out` held, and `epilogue` a function of NumPy arrays."""

    alpha: float = 1.0
    beta: float = 0.0
    c: Any = None
    bias: Any = None
    activation: str | None = None
    residual: Any = None
    epilogue: Callable[..., Real] | None = None
    operands: Sequence[Any] = ()
    scale_a: Any = None
    scale_b: Any = None
    scale_out: Any = None
    zero_b: Any = None
    block_a: tuple[int, int] | None = None
    block_b: tuple[int, int] | None = None
    a_format: Any = None
    b_format: Any = None
    tf32: bool = False
    group_sizes: Any = None
    # The relative error of a product, where the hardware keeps less than float32 of it.
    product_error: float = 0.0

    def bounded(self, a: Any, b: Any) -> tuple[Real, Real]:
        """The result, and how far from it rounding may lead before the last one."""
        a = quantize.unpack(a, self.a_format, -1) if self.a_format else np.asarray(a)
        b = quantize.unpack(b, self.b_format, -2) if self.b_format else np.asarray(b)
        left = real(a) * _by_blocks(self.scale_a, a.shape, self.block_a, -1, 1)
        right = real(b) - _by_blocks(self.zero_b, b.shape, self.block_b, -2, 0)
        right = right * _by_blocks(self.scale_b, b.shape, self.block_b, -2, 1)
        x = self._linear(left, right, real)
        size = self._linear(abs(left), abs(right), lambda term: abs(real(term)))
        slack = size * self.precision(a, b, a.shape[-1])

        if self.activation in _GATES:
            (gate, up), (gate_slack, up_slack) = np.split(x, 2, -1), np.split(slack, 2, -1)
            gate, gate_slack = _activated(_GATES[self.activation], gate, gate_slack)
            x, slack = gate * up, gate_slack * (abs(up) + up_slack) + abs(gate) * up_slack
        elif self.activation is not None:
            x, slack = _activated(self.activation, x, slack)
        if self.residual is not None:
            x = x + real(self.residual)
            slack = slack + abs(x) * 2.0**-23
        if self.epilogue is not None:
            rest = (*np.indices(x.shape[-2:]), *map(real, self.operands))
            low, x, high = (self.epilogue(x + side * slack, *rest) for side in (-1, 0, 1))
            slack = np.maximum(abs(low - x), abs(high - x)) + 1e-6 * np.maximum(abs(x), 1)
        if self.scale_out is not None:
            x = x / real(self.scale_out)
            slack = slack / abs(real(self.scale_out)) + abs(x) * 2.0**-22
        if self.group_sizes is None:
            return x, slack
        grouped = np.arange(len(x))[:, None] < np.maximum(self.group_sizes, 0).sum()
        return np.where(grouped, x, 0), np.where(grouped, slack, 0)

    def _linear(self, a: Real, b: Real, term: Callable[[Any], Real]) -> Real:
        bias = term(0 if self.bias is None else self.bias)
        if self.group_sizes is None:
            total = term(self.alpha) * (a @ b) + bias
        else:
            total, start = np.zeros((len(a), b.shape[-1])), 0
            for size, matrix, row in zip(self.group_sizes, b, np.broadcast_to(bias, b.shape[::2])):
                rows = slice(start, start := start + max(int(size), 0))
                total[rows] = term(self.alpha) * (a[rows] @ matrix) + row
        return total + term(self.beta) * term(self.c) if self.beta != 0 else total

    def precision(self, a: Any, b: Any, terms: int) -> float:
        """A matrix unit adds at least 8 narrower products at a time to a sum, and may truncate."""
        additions = terms / (2 if a.dtype == np.float32 else 8) + 8
        error = additions * 2.0**-23 + self.product_error + self.tf32 * 2.0**-9
        for own, other, scale, k in ((a, b, self.scale_a, -1), (b, a, self.scale_b, -2)):
            if "int4" in own.dtype.name and np.ndim(scale) >= 2 and np.shape(scale)[k] > 1:
                # Such a weight may be rounded to 16 bits with its scale.
                error += 2.0**-11 if other.dtype == np.float16 else 2.0**-8
        return float(error)


def _by_blocks(table: Any, shape: tuple[int, ...], block: Any, k_axis: int, absent: int) -> Real:
    if table is None or np.ndim(table) < 2:
        return real(absent if table is None else table)

    def size(axis: int) -> int:
        usual = 32 if axis == k_axis and "e8m0" in table.dtype.name else 128
        count = int(table.shape[axis])
        return usual if -(-shape[axis] // usual) == count else shape[axis] // count

    return quantize.expand(table, shape, block or (size(-2), size(-1)))


def _activated(name: str, x: Real, slack: Real) -> tuple[Real, Real]:
    if name != "relu":
        # These have slopes up to 1.13, and are computed to 1e-6 of max(|x|, 1).
        slack = 1.13 * slack + 1e-6 * np.maximum(abs(x), 1)
    return ACTIVATIONS[name](x), slack


def gemm(a: Any, b: Any, **keywords: Any) -> Real:
    """What `ops.gemm` computes, or with `group_sizes=` what `ops.grouped_gemm` does.

    `c=` is what `out` held before the call, and `epilogue=` a function of NumPy arrays.
    """
    with np.errstate(invalid="ignore"):
        return _Product(**keywords).bounded(a, b)[0]


def gemm_error(result: Any, a: Any, b: Any, **keywords: Any) -> float:
    """The worst error of `result`, as a fraction of what rounding allows. Up to 1 is right."""
    with np.errstate(invalid="ignore"):
        exact, slack = _Product(**keywords).bounded(a, b)
    return _error(result, exact, slack)


def _error(result: Any, exact: Real, slack: Real) -> float:
    result = np.asarray(result)
    if result.dtype == np.int32:
        return 0.0 if np.array_equal(result, exact) else np.inf
    if result.dtype == np.int8:
        return worst_error(real(result), np.clip(exact, -128, 127), slack + 0.5)
    if result.itemsize == 1:
        largest = float(ml_dtypes.finfo(result.dtype).max)
        exact = np.clip(exact, -largest, largest)
    return worst_error(result, exact, slack)


def contract_error(result: Any, equation: str, a: Any, b: Any, **keywords: Any) -> float:
    """As `gemm_error`, for `ops.contract`."""
    product, a, b = _Product(**keywords), np.asarray(a), np.asarray(b)

    def total(term: Callable[[Any], Real]) -> Real:
        old = term(product.beta) * term(product.c) if product.beta != 0 else 0
        sums = np.einsum(equation, term(a), term(b), optimize=True)
        return real(term(product.alpha) * sums + old)

    exact = total(real)
    k = np.einsum(equation, np.ones(a.shape), np.ones(b.shape), optimize=True).max(initial=0)
    slack = total(lambda x: abs(real(x))) * product.precision(a, b, k)
    return _error(result, exact, slack)


def tf32_probe_error(result: Any, a: Any, b: Any, preparation: str) -> float:
    """As `gemm_error`, with only float32's allowance: the operands must be just what is said."""
    if preparation != "fp32":
        a, b = (quantize.to_tf32(x, nearest=preparation == "rne") for x in (a, b))
    return gemm_error(result, a, b)


def product_error(arch: str, a: Any, b: Any, fast_sums: bool = False) -> float:
    """For `gemm_error`. Hopper cuts the terms of a sum of 8-bit floats to 13 bits of fraction."""
    both_fp8 = all(np.asarray(x).dtype.name.startswith("float8") for x in (a, b))
    steps = max(np.shape(a)[-1] / 128, 1) if fast_sums else 1
    return 2.0**-10 * steps if both_fp8 and arch == "sm_90a" else 0.0
