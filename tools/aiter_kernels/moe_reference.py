"""The steps of an expert in float64, each with a bound on how far a kernel may be from it.

The kernels quantise what the first product gives before they use it in the second. Allowing every
such value half a step of error would allow almost any answer, so the reference quantises too. Only
a value that is within its slack of a boundary may come out as either of two.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from aiter_kernels.moe_operands import FP4, INT8
from rocke.catalogue._accuracy import ULP, Real, activated, real

# The float32 roundings in scaling exact sums and adding up their blocks.
SCALING_ROUNDINGS = 32

# The largest fp8 of gfx942. Kernels that were brought to gfx950 unchanged still scale to it.
FNUZ_FULL_SCALE = 240


class Bounded(NamedTuple):
    value: Real
    slack: Real

    def times(self, factor: Any) -> "Bounded":
        """After one multiplication in float32."""
        value = self.value * factor
        return Bounded(value, self.slack * abs(factor) + abs(value) * ULP / 2)


def largest_of(dtype: np.dtype[Any]) -> int:
    return 127 if dtype == INT8 else int(ml_dtypes.finfo(dtype).max)


def exactly(value: Real) -> Bounded:
    return Bounded(value, np.zeros_like(value))


def product(x: Bounded, weights: Real, roundings: int) -> Bounded:
    """x [M, K] times weights [N, K], with so many roundings to float32 in each sum."""
    slack = x.slack + (abs(x.value) + x.slack) * roundings * ULP / 2
    return Bounded(x.value @ weights.T, slack @ abs(weights).T)


def activation(x: Bounded, name: str, gated: bool) -> Bounded:
    """The kernels' GELU is the approximation by tanh."""
    names = {"silu": ("silu", "swiglu"), "gelu": ("gelu_tanh", "geglu_tanh")}
    return Bounded(*activated(names[name][gated], *x))


def quantized(x: Bounded, dtype: np.dtype[Any], group: int, full_scale: int) -> Bounded:
    """x [M, K] after a round trip through `dtype`, with a scale for each `group` along K.

    The scale takes a group's largest magnitude to `full_scale`, or in FP4 as near below it as a
    power of two can. A type of 16 bits has no scale.
    """
    value, slack = (each.reshape(len(each), -1, group) for each in x)
    least, most = ((abs(value) + sign * slack).max(-1, keepdims=True) for sign in (-1, 1))
    drift = np.zeros_like(most)
    if dtype.itemsize == 2:
        scales = [np.ones_like(most)]
    elif dtype == FP4:
        scales = [np.exp2(np.ceil(np.log2(each / full_scale))) for each in (least, most)]
    else:
        scales = [most / full_scale]
        # The kernel's scale comes from its own largest value, through two reciprocals.
        drift = most / least - 1 + 4 * ULP
    slack = slack + (abs(value) + slack) * drift
    ends = [_rounded((value + sign * slack) / s, dtype) * s for s in scales for sign in (-1, 1)]
    low, high = np.min(ends, 0), np.max(ends, 0)
    slack = (high - low) / 2 + np.maximum(-low, high) * drift
    return Bounded(((low + high) / 2).reshape(x.value.shape), slack.reshape(x.value.shape))


def _rounded(x: Real, dtype: np.dtype[Any]) -> Real:
    if dtype == INT8:
        return np.trunc(x)
    largest = float(largest_of(dtype))
    return real(np.clip(x, -largest, largest).astype(dtype))
