"""Convolution, its gradients, pooling and im2col. Tensors are channels-last.

`stride`, `dilation` and `kernel_size` are one number, or one for each spatial axis. `padding` may
also have two for each axis: before it and after it.
"""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke._variants import variant
from rocke.ops._common import Launch, run

Sizes = int | Sequence[int]


class _Window(Launch, total=False):
    stride: Sizes | None
    padding: Sizes
    dilation: Sizes


class _Geometry(_Window, total=False):
    groups: int
    out_dtype: Any


class _Fusions(_Geometry, total=False):
    norm_mean: Array | None
    norm_variance: Array | None
    norm_weight: Array | None
    norm_bias: Array | None
    norm_eps: float | None
    epilogue: Any


_FUSIONS = _Fusions.__optional_keys__
_WINDOW, _GEOMETRY = _Window.__optional_keys__, _Geometry.__optional_keys__


def _convolve(
    op: str,
    /,
    x: Array,
    w: Array,
    *,
    bias: Array | None = None,
    residual: Array | None = None,
    activation: str | None = None,
    out: Array | None = None,
    **how: Unpack[_Fusions],
) -> Array:
    """epilogue(activation(norm(correlation of x with w + bias) + residual)), summed in float32.

    The norm is a batch norm in eval mode, and each part of it may be left out:
    (y - norm_mean) / sqrt(norm_variance + norm_eps) * norm_weight + norm_bias.

    Args:
        x: [N, {}, C], float16, bfloat16 or float32.
        w: [K, {}, C / groups], of the same type.
        bias: [K].
        residual: broadcast to the result's shape.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        how: also stride=1, padding=0, dilation=1, groups=1 and out_dtype; the norm's arrays, each
            [K], and norm_eps=1e-5; and epilogue, a kernel-language function of (x, row, column),
            whose row is the pixel and whose column is the filter.
    """
    if (epilogue := how.get("epilogue")) is not None and not isinstance(epilogue, str):
        if not hasattr(epilogue, "as_epilogue"):
            raise TypeError(
                f"epilogue is a kernel-language function or IR text, not {epilogue!r}. "
                "Decorate a def with @rocke.lang.kernel."
            )
        how["epilogue"] = epilogue.as_epilogue(0)
    given = {
        "x": x, "w": w, "bias": bias, "residual": residual, "activation": activation, "out": out,
        "how": how,
    }  # fmt: skip
    return run(op, given, _FUSIONS)


conv1d, conv2d, conv3d = (
    variant(_convolve, f"conv{rank}d", str(_convolve.__doc__).format(*axes))
    for rank, axes in enumerate([("W", "X"), ("H, W", "Y, X"), ("D, H, W", "Z, Y, X")], 1)
)


def conv_data_grad(
    dy: Array,
    w: Array,
    input_size: Sizes | None = None,
    *,
    out: Array | None = None,
    **how: Unpack[_Geometry],
) -> Array:
    """The gradient of a convolution's x, whose spatial axes have `input_size`, from its result's.

    This is also the transposed convolution of dy. The keywords are those of the convolution.
    """
    return run("conv_data_grad", locals(), _GEOMETRY)


def conv_weight_grad(
    x: Array,
    dy: Array,
    kernel_size: Sizes | None = None,
    *,
    out: Array | None = None,
    **how: Unpack[_Geometry],
) -> Array:
    """The gradient of a convolution's w from its result's, summed in a fixed order."""
    return run("conv_weight_grad", locals(), _GEOMETRY)


def max_pool(
    x: Array,
    kernel_size: Sizes,
    *,
    ceil_mode: bool = False,
    out: Array | None = None,
    **how: Unpack[_Window],
) -> Array:
    """The largest element of each window. The stride is `kernel_size` unless it is given."""
    return run("max_pool", locals(), _WINDOW)


def avg_pool(
    x: Array,
    kernel_size: Sizes,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Array | None = None,
    **how: Unpack[_Window],
) -> Array:
    """The mean of each window. The stride is `kernel_size` unless it is given."""
    return run("avg_pool", locals(), _WINDOW)


def im2col(
    x: Array, kernel_size: Sizes, *, out: Array | None = None, **how: Unpack[_Window]
) -> Array:
    """Each window as a row: [N, output..., taps * C], in the order of a convolution's weights."""
    return run("im2col", locals(), _WINDOW)
