"""Convolution and its gradients. The functions take PyTorch's axes, and the ops channels last."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rocke import ops
from rocke.torch._activations import before_activation, check_activation
from rocke.torch._gradients import Gradient, summed
from rocke.torch._library import autocast, define, device_for, unobserved

Sizes = int | Sequence[int]

_FORWARD = {3: ops.conv1d, 4: ops.conv2d, 5: ops.conv3d}
# `padding` has two entries for each axis.
_GEOMETRY = ("stride", "padding", "dilation", "groups")
_GEOMETRY_SCHEMA = "int[] stride, int[] padding, int[] dilation, int groups"


class _Convolution(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
    ) -> Tensor: ...


def _convolution(axes: int) -> _Convolution:
    name = f"conv{axes}d"

    def each_axis(what: str, sizes: Sizes) -> list[int]:
        given = [sizes] if isinstance(sizes, int) else list(sizes)
        if len(given) not in (1, axes):
            raise ValueError(f"{name}: {what} is {sizes}, but must be one number or {axes}.")
        return given * (axes // len(given))

    def convolve(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
    ) -> Tensor:
        if x.ndim == axes + 1:
            batch = convolve(
                x[None], weight, bias, stride, padding, dilation, groups, activation=activation
            )
            return batch[0]
        if x.ndim != axes + 2 or weight.ndim != axes + 2:
            raise ValueError(
                f"{name}: x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, but each "
                f"must have {axes + 2} axes, with the channels second."
            )
        steps, gaps = each_axis("stride", stride), each_axis("dilation", dilation)
        if not isinstance(padding, str):
            totals = [2 * size for size in each_axis("padding", padding)]
        elif padding == "valid":
            totals = [0] * axes
        elif padding == "same" and steps == [1] * axes:
            totals = [gap * (taps - 1) for gap, taps in zip(gaps, weight.shape[2:])]
        else:
            raise ValueError(f'{name}: padding is numbers, "valid", or with a stride of 1 "same".')
        sides = [side for total in totals for side in (total // 2, total - total // 2)]
        x, weight = (each.movedim(1, -1).contiguous() for each in autocast(x, weight))
        call = _run if unobserved(x, weight, bias) else _CONV
        return call(x, weight, bias, activation, None, steps, sides, gaps, groups).movedim(-1, 1)

    convolve.__name__ = convolve.__qualname__ = name
    convolve.__doc__ = f"""torch.nn.functional.{name}, with an activation in the same kernel.

    The result is channels-last in memory. An operand that is not is copied first.
    """
    return convolve


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))


def _keywords(like: Tensor, options: Sequence[Any]) -> dict[str, Any]:
    return dict(zip((*_GEOMETRY, "out_dtype"), options), device=device_for(like))


def _run(
    x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None, dtype: Any, *geometry: Any
) -> Tensor:
    check_activation("conv", activation)
    if x.ndim not in _FORWARD:
        raise ValueError(f"conv: x has {x.ndim} axes, but must have 3, 4 or 5.")
    keywords = _keywords(x, (*geometry, dtype))
    return _FORWARD[x.ndim](x, w, bias=bias, activation=activation, **keywords)


def _shapes(
    x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None, dtype: Any, *geometry: Any
) -> Tensor:
    stride, padding, dilation, _ = geometry
    sizes = [
        (size + sum(padding[2 * i : 2 * i + 2]) - dilation[i] * (taps - 1) - 1) // stride[i] + 1
        for i, (size, taps) in enumerate(zip(x.shape[1:-1], w.shape[1:-1]))
    ]
    return x.new_empty((x.shape[0], *sizes, w.shape[0]), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, bias, ctx.activation, _, *ctx.geometry = inputs
    ctx.save_for_backward(x, w, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w, bias = ctx.saved_tensors
    wants_x, wants_w, wants_bias = ctx.needs_input_grad[:3]

    def for_x(dy: Tensor, w: Tensor, wide: bool) -> Tensor:
        return _DATA_GRAD(dy, w, x.shape[1:-1], *ctx.geometry, torch.float32 if wide else None)

    def for_w(dy: Tensor, x: Tensor, wide: bool) -> Tensor:
        return _WEIGHT_GRAD(x, dy, w.shape[1:-1], *ctx.geometry, torch.float32 if wide else None)

    arrived = grad.dtype
    if ctx.activation is not None:  # its argument was never stored, so it is worked out again
        argument = _CONV(x, w, bias, None, torch.float32, *ctx.geometry)
        grad = before_activation(ctx.activation, grad, argument)
    d_bias = summed(grad, bias.shape, bias.dtype) if wants_bias else None
    gradient = Gradient(grad, arrived, x.dtype)
    d_x = gradient.times(w, for_x) if wants_x else None
    d_w = gradient.times(x, for_w) if wants_w else None
    return d_x, d_w, d_bias, *[None] * 6


_CONV = define(
    "rocke::conv(Tensor x, Tensor w, Tensor? bias, str? activation, ScalarType? out_dtype, "
    f"{_GEOMETRY_SCHEMA}) -> Tensor",
    _run,
    _shapes,
    _backward,
    _save,
)
_DATA_GRAD = define(
    "rocke::conv_data_grad(Tensor dy, Tensor w, SymInt[] input_size, "
    f"{_GEOMETRY_SCHEMA}, ScalarType? out_dtype=None) -> Tensor",
    lambda dy, w, size, *rest: ops.conv_data_grad(dy, w, size, **_keywords(dy, rest)),
    lambda dy, w, size, stride, padding, dilation, groups, dtype=None: dy.new_empty(
        (dy.shape[0], *size, w.shape[-1] * groups), dtype=dtype
    ),
)
_WEIGHT_GRAD = define(
    "rocke::conv_weight_grad(Tensor x, Tensor dy, SymInt[] kernel_size, "
    f"{_GEOMETRY_SCHEMA}, ScalarType? out_dtype=None) -> Tensor",
    lambda x, dy, size, *rest: ops.conv_weight_grad(x, dy, size, **_keywords(x, rest)),
    lambda x, dy, size, stride, padding, dilation, groups, dtype=None: x.new_empty(
        (dy.shape[-1], *size, x.shape[-1] // groups), dtype=dtype
    ),
)
