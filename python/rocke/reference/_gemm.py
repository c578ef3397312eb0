"""Matrix products."""

from typing import Any

import numpy as np

from rocke.reference._common import ACTIVATIONS, Real, real, worst_error


def gemm(
    a: Any,
    b: Any,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
) -> Real:
    """activation(alpha * a @ b + beta * c + bias). `c` is what `out` held before the call."""
    with np.errstate(invalid="ignore"):
        total: Real = alpha * (real(a) @ real(b))
        if beta != 0:
            total = total + beta * real(c)
        if bias is not None:
            total = total + real(bias)
        return total if activation is None else ACTIVATIONS[activation](total)


def gemm_error(
    result: Any,
    a: Any,
    b: Any,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
) -> float:
    """The worst error of `result`, as a fraction of what rounding allows: at most 1 if it is right.

    A matrix unit adds at least 8 products at a time to a float32 sum, and may truncate.
    """

    def size(array: Any) -> Real | None:
        return None if array is None else np.abs(real(array))

    exact = gemm(a, b, alpha=alpha, beta=beta, c=c, bias=bias, activation=activation)
    scale = gemm(size(a), size(b), alpha=abs(alpha), beta=abs(beta), c=size(c), bias=size(bias))
    slack = (np.shape(a)[-1] / 8 + 8) * 2.0**-23 * scale
    if activation not in (None, "relu"):
        # These have slopes up to 1.13, and are computed to 1e-6 of max(|x|, 1).
        slack = 1.13 * slack + 1e-6 * np.maximum(scale, 1)
    return worst_error(result, exact, slack)
