"""The results of attention over several sets of keys, as that over all of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.catalogue._fields import HALVES, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem


def merge_attention(outs: Any, lses: Any) -> tuple[Real, Real]:
    """The output and the log-sum-exp."""
    empty = np.isinf(lses)
    lses = np.where(empty, -np.inf, real(lses))
    top = lses.max(0, initial=-1e300)
    weights = np.exp(lses - top)
    total = weights.sum(0)
    weights /= np.where(total == 0, 1, total)
    outs = np.where(empty.swapaxes(-1, -2)[..., None], 0, real(outs))
    with np.errstate(divide="ignore"):
        return (weights.swapaxes(-1, -2)[..., None] * outs).sum(0), top + np.log(total)


def merge_attention_error(results: Any, outs: Any, lses: Any) -> float:
    """The worst error of (out, lse), as a fraction of what rounding allows."""
    out, lse = merge_attention(outs, lses)
    # An exponential is off by as many units as its argument is large, and none matters below -104.
    drift = (2 * len(lses) + 256) * ULP
    sizes = merge_attention(np.abs(real(outs)), lses)[0]
    return max(worst_error(results[0], out, drift * sizes), worst_error(results[1], lse, drift))


class MergeAttention(Problem):
    """The merging of attention's partial results."""

    op = "merge_attention"
    parts: int = flag(2, "sets of keys")
    tokens: int = 64
    heads: int = 8
    head_dim: int = 128
    dtype: str = flag("bf16", type=dtype_among(*HALVES, "f32"))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {
            "outs": data.normal((self.parts, self.tokens, self.heads, self.head_dim), self.dtype),
            "lses": data.normal((self.parts, self.heads, self.tokens), "f32", scale=3),
        }

    def error(self, arrays: Arrays) -> float:
        return merge_attention_error((arrays["out"], arrays["lse"]), arrays["outs"], arrays["lses"])


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (MergeAttention(tokens=9), MergeAttention(5, 3, 3, 37, "f32"))
