"""Activations and gates, and the gradients of the other ops on each element."""

from typing import Any

import torch
from torch import Tensor

from rocke.torch._gradients import Wanted, summed
from rocke.torch._operations import call, gradient

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_GATES = ("swiglu", "geglu", "geglu_tanh")
_ACTIVATIONS = ("relu", "relu2", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", *_GATES)


def activation(
    name: str, x: Tensor, y: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """relu, relu2 (its square), gelu, gelu_tanh, silu, sigmoid or tanh of x, worked out in float32.

    The gates swiglu, geglu and geglu_tanh give activation(x) * y, with broadcasting. With no y they
    take the two halves of x's last axis.
    """
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation: name is one of {', '.join(_ACTIVATIONS)}, not {name!r}.")
    return call("elementwise", {"x": x, "y": y, "function": name, "out_dtype": out_dtype}, x, y)


def before_activation(name: str, grad: Tensor, argument: Tensor) -> Tensor:
    """The gradient of an activation's float32 argument, from that of its result."""
    if name not in _ACTIVATIONS:
        raise NotImplementedError(f"the activations with a gradient are {[*_ACTIVATIONS]}.")
    return torch.ops.rocke.activation_backward.default(grad, argument, function=name)[0]


def _unread_by_elementwise(values: dict[str, Any]) -> list[str]:
    return ["x", "y"] if values["function"] in ("add", "sub") else []


@gradient("elementwise", regardless=["out_dtype"], unread=_unread_by_elementwise)
def _elementwise_backward(
    grad_out: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    y: Tensor | None,
    function: str,
    scalar: float | None,
) -> dict[str, Tensor]:
    if grad_out.dtype not in FLOATS:
        raise NotImplementedError(
            f"rocke::elementwise has no gradient with out_dtype={grad_out.dtype}."
        )
    if x is None:
        found = summed(wanted, x=grad_out, y=grad_out)
        return found | {"y": -found["y"]} if function == "sub" and "y" in found else found
    only = f"d{next(iter(wanted))}" if y is not None and len(wanted) == 1 else None
    op = torch.ops.rocke.activation_backward.default
    dx, dy, _ = op(grad_out, x, y, function=function, scalar=scalar, only=only)
    return {"x": dx, "y": dy}


@gradient(
    "cast",
    regardless=["out_dtype", "saturate"],
    unread=lambda got: [] if got["saturate"] else ["x"],
)
def _cast_backward(grad_out: Tensor, wanted: Wanted, x: Tensor | None) -> dict[str, Tensor]:
    """What saturated has no gradient, as after torch.clamp."""
    dtype = wanted["x"][1]
    if x is None:
        return {"x": grad_out.to(dtype)}
    wide = torch.float64 if torch.float64 in (dtype, grad_out.dtype) else torch.float32
    beyond = x.to(wide).abs() > torch.finfo(grad_out.dtype).max
    return {"x": grad_out.to(wide).masked_fill(beyond, 0).to(dtype)}


@gradient("permute", regardless=["x"])
def _permute_backward(grad_out: Tensor, axes: list[int] | None) -> dict[str, Tensor]:
    rank = grad_out.ndim
    order = [int(axis) % rank for axis in axes] if axes else [*reversed(range(rank))]
    return {"x": grad_out.permute([order.index(axis) for axis in range(rank)])}
