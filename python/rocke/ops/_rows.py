"""Ops along rows: norms, softmax, reductions, quantisation and look-ups."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke._variants import variant
from rocke.ops._common import Launch, number_or_array, run


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    offset: float | None = None,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    group: int | None = None,
    scale: Array | None = None,
    scale_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axis.

    Args:
        offset: added to the weight in float32. Gemma's norms have 1.
        residual: added to x first. The sum goes to `residual_out`, which may be `residual` itself.
        out_dtype: with int8 or a float of 8 or 4 bits, the result is quantised as by
            `smooth_quant`, which explains `group`, `scale` and `scale_dtype`.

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
    offset: float | None = None,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    group: int | None = None,
    scale: Array | None = None,
    scale_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias. The keywords are those of `rms_norm`."""
    return run("layer_norm", locals())


def rms_norm_backward(
    dout: Array,
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    offset: float | None = None,
    residual: Array | None = None,
    dresidual: Array | None = None,
    frozen_weight: bool = False,
    dx: Array | None = None,
    dweight: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """The gradients of `rms_norm`, from `dout`, which is that of its result.

    Args:
        residual: as in the forward pass. It is quicker to give that pass's `residual_out` as x.
        dresidual: the gradient of `residual_out`. It is added to dx, which is the residual's too.
        frozen_weight: leave out dweight.
        out_dtype: the type of dx. By default each gradient has the type of its tensor.

    Returns:
        dx, or with a weight that is not frozen (dx, dweight).
    """
    return run("rms_norm_backward", locals())


def layer_norm_backward(
    dout: Array,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    offset: float | None = None,
    residual: Array | None = None,
    dresidual: Array | None = None,
    frozen_weight: bool = False,
    dx: Array | None = None,
    dweight: Array | None = None,
    dbias: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """As `rms_norm_backward`, for `layer_norm`.

    With `bias`, dbias comes last. Only its shape and type count, so leave a frozen one out.
    """
    return run("layer_norm_backward", locals())


def smooth_quant(
    x: Array,
    smooth: Array | None = None,
    *,
    function: str | None = None,
    y: Array | float | None = None,
    group: int | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    scale: Array | None = None,
    scale_dtype: Any = None,
    **how: Unpack[Launch],
) -> tuple[Array, Array]:
    """(q, scale) such that q * scale is nearest to x * smooth.

    Args:
        function: one of `elementwise`, such as "swiglu". Its result on x and `y` stands for x.
        group: the elements of a row that share a scale. By default all do, or 32 with E8M0.
        out_dtype: int8, which is the default, an 8-bit float, or "fp4". That gives uint8 with two
            elements in each, for `gemm` with a_format="fp4".
        scale: where the scales go. It may be stored by columns, which `gemm` reads fastest.
        scale_dtype: float32, which takes the largest magnitude to the type's largest, or "e8m0" for
            the MX formats. The default is that of `scale`, else E8M0 for fp4 and else float32.
    """
    scalar, y = number_or_array(y)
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


def softmax_backward(
    dout: Array,
    y: Array,
    axis: int = -1,
    *,
    log: bool = False,
    dx: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Array:
    """The gradient of the x of `softmax`, from its result `y` and that result's gradient."""
    if axis is None:
        raise TypeError("softmax_backward: axis is one axis, not None.")
    return run("softmax_backward", locals())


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
