"""Taking a gradient through kernels whose operands are narrower than it, without cutting it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A product of a gradient and an operand of its type. With the flag, the result is float32.
Product = Callable[[Tensor, Tensor, bool], Tensor]
# The shape and type of each argument that needs a gradient.
Wanted = dict[str, tuple[Sequence[int], torch.dtype]]


class Gradient:
    """A gradient in the form in which products with operands of `dtype` take it.

    Args:
        arrived: its type before any activation's derivative made it float32.
    """

    def __init__(self, grad: Tensor, arrived: torch.dtype, dtype: torch.dtype) -> None:
        self._rest: Tensor | None = None
        self._scale: Tensor | None = None
        if arrived != dtype and dtype == torch.bfloat16:
            # The range is there, and a second term holds the digits that the first lacks.
            self._rest = (grad.float() - grad.to(dtype)).nan_to_num(0, 0, 0).to(dtype).contiguous()
        elif arrived != dtype:
            dtype = torch.float32  # no one scale would bring all of its range into float16
        elif grad.dtype != dtype and dtype == torch.float16:
            self._scale = float16_scale(largest(grad))
            grad = grad * self._scale
        self._first = grad.to(dtype).contiguous()

    def times(self, operand: Tensor, product: Product, wide: bool = False) -> Tensor:
        if self._scale is not None:
            return product(self._first, operand, True) / self._scale
        if self._rest is not None:
            return product(self._first, operand, True) + product(self._rest, operand, True)
        return product(self._first, operand.to(self._first.dtype), wide)


def largest(tensor: Tensor) -> Tensor:
    """The largest finite magnitude, as a float32 that stays on the device."""
    if tensor.numel() == 0:
        return tensor.new_zeros((), dtype=torch.float32)
    return tensor.detach().abs().nan_to_num(0, 0).amax().float()


def float16_scale(bound: Tensor) -> Tensor:
    """The power of two that takes `bound` to between 2**14 and 2**15."""
    return (14 - bound.log2().floor()).clamp(-126, 100).exp2()


def summed(wanted: Wanted, **grads: Tensor) -> dict[str, Tensor]:
    """The gradients of those arguments that need one, from those of their broadcast forms."""
    return {
        name: (grad if grad.dtype == form[1] else grad.float()).sum_to_size(form[0])
        for name, grad in grads.items()
        if (form := wanted.get(name))
    }
