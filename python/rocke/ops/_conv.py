"""Convolution, its gradients, pooling and im2col. Tensors are channels-last.

`stride`, `dilation` and `kernel_size` are one number, or one for each spatial axis. `padding` may
also have two for each axis: before it and after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from rocke._arrays import Array
from rocke.ops._common import Launch, run

if TYPE_CHECKING:
    from typing_extensions import Unpack

Sizes = int | Sequence[int]


class _Window(Launch, total=False):
    stride: Sizes | None
    padding: Sizes
    dilation: Sizes


class _Geometry(_Window, total=False):
    groups: int
    out_dtype: Any


def _run(op: str, arrays: dict[str, Any], options: dict[str, Any], keywords: Any) -> Array:
    for name in _Geometry.__optional_keys__ - Launch.__optional_keys__:
        if name in keywords:
            options[name] = keywords.pop(name)
    return run(op, arrays, options, keywords)["out"]


class _Convolution(Protocol):
    def __call__(
        self,
        x: Array,
        w: Array,
        *,
        bias: Array | None = None,
        residual: Array | None = None,
        activation: str | None = None,
        out: Array | None = None,
        **keywords: Unpack[_Geometry],
    ) -> Array: ...


def _convolution(name: str, input: str, taps: str) -> _Convolution:
    def convolve(
        x: Array,
        w: Array,
        *,
        bias: Array | None = None,
        residual: Array | None = None,
        activation: str | None = None,
        out: Array | None = None,
        **keywords: Unpack[_Geometry],
    ) -> Array:
        arrays = {"x": x, "w": w, "bias": bias, "residual": residual, "out": out}
        return _run(name, arrays, {"activation": activation}, keywords)

    convolve.__name__ = convolve.__qualname__ = name
    convolve.__doc__ = f"""activation(correlation of x with w + bias + residual), summed in float32.

    Args:
        x: [N, {input}, C], float16, bfloat16 or float32.
        w: [K, {taps}, C / groups], of the same type.
        bias: [K].
        residual: broadcast to the result's shape.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        keywords: stride=1, padding=0, dilation=1, groups=1 and out_dtype.
    """
    return convolve


conv1d = _convolution("conv1d", "W", "X")
conv2d = _convolution("conv2d", "H, W", "Y, X")
conv3d = _convolution("conv3d", "D, H, W", "Z, Y, X")


def conv_data_grad(
    dy: Array,
    w: Array,
    input_size: Sizes | None = None,
    *,
    out: Array | None = None,
    **keywords: Unpack[_Geometry],
) -> Array:
    """The gradient of a convolution's x, whose spatial axes have `input_size`, from its result's.

    This is also the transposed convolution of dy. The keywords are those of the convolution.
    """
    arrays = {"dy": dy, "w": w, "out": out}
    return _run("conv_data_grad", arrays, {"input_size": input_size}, keywords)


def conv_weight_grad(
    x: Array,
    dy: Array,
    kernel_size: Sizes | None = None,
    *,
    out: Array | None = None,
    **keywords: Unpack[_Geometry],
) -> Array:
    """The gradient of a convolution's w from its result's, summed in a fixed order."""
    arrays = {"x": x, "dy": dy, "out": out}
    return _run("conv_weight_grad", arrays, {"kernel_size": kernel_size}, keywords)


def max_pool(
    x: Array,
    kernel_size: Sizes,
    *,
    ceil_mode: bool = False,
    out: Array | None = None,
    **keywords: Unpack[_Window],
) -> Array:
    """The largest element of each window. The stride is `kernel_size` unless it is given."""
    options = {"kernel_size": kernel_size, "ceil_mode": ceil_mode}
    return _run("max_pool", {"x": x, "out": out}, options, keywords)


def avg_pool(
    x: Array,
    kernel_size: Sizes,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Array | None = None,
    **keywords: Unpack[_Window],
) -> Array:
    """The mean of each window. The stride is `kernel_size` unless it is given."""
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _run("avg_pool", {"x": x, "out": out}, options | {"kernel_size": kernel_size}, keywords)


def im2col(
    x: Array, kernel_size: Sizes, *, out: Array | None = None, **keywords: Unpack[_Window]
) -> Array:
    """Each window as a row: [N, output..., taps * C], in the order of a convolution's weights."""
    return _run("im2col", {"x": x, "out": out}, {"kernel_size": kernel_size}, keywords)
