"""The gradients of the activations that GEMM and convolution fuse."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten

# Each function, and the gradient of its argument from (that of its result, the argument).
_PLAIN: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (functional.relu, partial(_aten.threshold_backward, threshold=0)),
    "gelu": (functional.gelu, _aten.gelu_backward),
    "gelu_tanh": (
        partial(functional.gelu, approximate="tanh"),
        partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "silu": (functional.silu, lambda grad, x: grad * (s := x.sigmoid()) * (1 + x * (1 - s))),
}
_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def before_activation(name: str, grad: Tensor, argument: Tensor) -> Tensor:
    """The gradient of an activation's float32 argument, from that of its result."""
    grad = grad.float()
    if name in _PLAIN:
        return _PLAIN[name][1](grad, argument)
    if name not in _GATES:
        raise NotImplementedError(f"the activations with a gradient are {[*_PLAIN, *_GATES]}.")
    function, gradient = _PLAIN[_GATES[name]]
    gate, value = argument.chunk(2, -1)
    return torch.cat([gradient(grad * value, gate), grad * function(gate)], -1)
