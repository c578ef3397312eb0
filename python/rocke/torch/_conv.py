"""Convolution and its gradients. The functions take PyTorch's axes, and the ops channels last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocke._variants import variant
from rocke.torch._activations import before_activation
from rocke.torch._gradients import Gradient, Wanted, summed
from rocke.torch._library import autocast
from rocke.torch._operations import call, gradient

Sizes = int | Sequence[int]

_AXES = {"conv1d": 1, "conv2d": 2, "conv3d": 3}
_DOC = """torch.nn.functional.{}, with an activation in the same kernel.

The result is channels-last in memory. An operand that is not is copied first.
"""


def _convolve(
    name: str,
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
    axes = _AXES[name]

    def each_axis(what: str, sizes: Sizes) -> list[int]:
        given = [sizes] if isinstance(sizes, int) else list(sizes)
        if len(given) not in (1, axes):
            raise ValueError(f"{name}: {what} is {sizes}, but must be one number or {axes}.")
        return given * (axes // len(given))

    if x.ndim == axes + 1:
        batch = _convolve(
            name, x[None], weight, bias, stride, padding, dilation, groups, activation=activation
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
    geometry = {"stride": steps, "padding": sides, "dilation": gaps, "groups": groups}
    arguments = {"x": x, "w": weight, "bias": bias, "activation": activation, **geometry}
    return call(name, arguments, x, weight, bias).movedim(-1, 1)


conv1d, conv2d, conv3d = (variant(_convolve, name, _DOC.format(name)) for name in _AXES)


@gradient(*_AXES, regardless=["out_dtype"])
def _backward(
    grad_out: Tensor,
    wanted: Wanted,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    activation: str | None,
    stride: Sizes | None,
    padding: Sizes | None,
    dilation: Sizes | None,
    groups: int | None,
) -> dict[str, Tensor]:
    def run(name: str, wide: bool, *tensors: Tensor | None, **sizes: Any) -> Tensor:
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        op = getattr(torch.ops.rocke, name).default
        return op(*tensors, **sizes, **geometry, out_dtype=torch.float32 if wide else None)

    def for_x(dy: Tensor, w: Tensor, wide: bool) -> Tensor:
        return run("conv_data_grad", wide, dy, w, input_size=x.shape[1:-1])

    def for_w(dy: Tensor, x: Tensor, wide: bool) -> Tensor:
        return run("conv_weight_grad", wide, x, dy, kernel_size=w.shape[1:-1])

    grad = grad_out
    if activation is not None:  # its argument was never stored, so it is worked out again
        grad = before_activation(activation, grad, run(f"conv{x.ndim - 2}d", True, x, w, bias))
    found, narrow = summed(wanted, bias=grad), Gradient(grad, grad_out.dtype, x.dtype)
    if "x" in wanted:
        found["x"] = narrow.times(w, for_x)
    if "w" in wanted:
        found["w"] = narrow.times(x, for_w)
    return found
