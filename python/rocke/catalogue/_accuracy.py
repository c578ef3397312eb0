"""What the references share: activations and the measure of error."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Real = NDArray[np.float64]

ULP = 2.0**-23  # of float32
TINY = 2.0**-149  # its least subnormal

erf = np.vectorize(math.erf, otypes=[np.float64])

ACTIVATIONS: dict[str, Callable[[Real], Real]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
}
# The activation with which each gates one half of its input by the other.
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def real(array: Any) -> Real:
    return np.asarray(array).astype(np.float64)


def activated(name: str, x: Real, slack: Real) -> tuple[Real, Real]:
    """An activation or a gate of x ± slack, and the slack of that."""
    if name in GATES:
        (gate, up), (gate_slack, up_slack) = np.split(x, 2, -1), np.split(slack, 2, -1)
        gate, gate_slack = activated(GATES[name], gate, gate_slack)
        return gate * up, gate_slack * (abs(up) + up_slack) + abs(gate) * up_slack
    if name == "relu2":
        slack = slack * (2 * abs(x) + slack) + ULP * x**2
    elif name != "relu":
        # These have slopes up to 1.13, and are computed to 1e-6 of max(|x|, 1).
        slack = 1.13 * slack + 1e-6 * np.maximum(abs(x), 1)
    return ACTIVATIONS[name](x), slack


def mismatch(result: Any, exact: Any) -> float:
    """The error of a result that must be exact: 0 or infinity."""
    return 0.0 if np.array_equal(real(result), real(exact)) else math.inf


def worst_error(result: Any, exact: Real, slack: Real | float) -> float:
    """The largest error, as a fraction of `slack` plus one rounding to the result's type.

    NaN must be where `exact` has it, and infinity where `exact` is out of range.
    """
    result = np.asarray(result)
    if result.shape != exact.shape:
        raise ValueError(f"the result has shape {result.shape}, but should have {exact.shape}.")
    limits = ml_dtypes.finfo(result.dtype)
    got = real(result)
    with np.errstate(invalid="ignore", over="ignore"):
        rounding = (np.abs(exact) + slack) * float(limits.eps) / 2
        allowed = slack + np.maximum(rounding, float(limits.smallest_subnormal))
        overflows = np.isinf(got) & (np.sign(got) * exact + allowed > float(limits.max))
        same = (got == exact) | (np.isnan(got) & np.isnan(exact)) | overflows
        errors = np.where(same, 0, np.abs(got - exact) / allowed)
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
