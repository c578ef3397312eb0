"""Ops along rows: norms, softmax, reductions, quantisation and look-ups."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke._variants import variant
from rocke.ops._common import Launch, run


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axis.

    Args:
        residual: added to x first. The sum goes to `residual_out`, which may be `residual` itself.
        out_dtype: with int8 or an 8-bit float, each row is quantised as by `smooth_quant`.

    Returns:
        The result, or a tuple of it, then any sum with the residual, then any scales.
    """
    return run("rms_norm", locals())


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias. The keywords are those of `rms_norm`."""
    return run("layer_norm", locals())


def smooth_quant(
    x: Array,
    smooth: Array | None = None,
    *,
    group: int | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> tuple[Array, Array]:
    """(q, scale) such that q * scale is nearest to x * smooth.

    q is int8, or the 8-bit float `out_dtype`. There is a float32 scale for each row, or for each
    `group` elements of one, which takes the largest magnitude to the type's largest.
    """
    return run("smooth_quant", locals())


def softmax(
    x: Array,
    axis: int = -1,
    *,
    log: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Array:
    """exp(x) / sum(exp(x)) along an axis, or with `log` its logarithm."""
    if axis is None:
        raise TypeError("softmax: axis is one axis, not None. For all elements, flatten x first.")
    return run("softmax", locals())


def _reduce(
    function: str,
    x: Array,
    axis: int | Sequence[int] | None = -1,
    *,
    keepdims: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Array:
    return run("reduce", locals())


_ALONG = "along one axis, several, or with None all. A NaN gives NaN."
sum = variant(_reduce, "sum", f"The sum {_ALONG}")
mean = variant(_reduce, "mean", f"The mean {_ALONG}")
max = variant(_reduce, "max", f"The largest element {_ALONG}")
min = variant(_reduce, "min", f"The smallest element {_ALONG}")


def argmax(
    x: Array,
    axis: int | None = -1,
    *,
    keepdims: bool = False,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """The int64 index of the largest element along an axis, or with None of the flattened x.

    Of equal elements it is the first, and NaN counts as the largest. x is compared exactly.
    """
    return run("argmax", locals())


def embedding(
    table: Array, ids: Array, *, out: Array | None = None, **how: Unpack[Launch]
) -> Array:
    """table[ids], for a table [rows, dim] of any type and int32 or int64 ids of any shape.

    An id outside the table gives a row of zeros. A negative one does not count from the end.
    """
    return run("embedding", locals())
