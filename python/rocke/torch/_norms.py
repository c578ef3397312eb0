"""Norms over the last axis. Their gradients are written in PyTorch's own ops."""

from typing import Any

from torch import Tensor

from rocke import ops
from rocke.torch._library import check_constant, define, device_for, unobserved


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x**2) + eps) * weight, in x's type."""
    if type(eps) is not float:
        check_constant("eps", eps)
    return (_run_rms if unobserved(x, weight) else _RMS_NORM)(x, weight, eps)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, in x's type."""
    if type(eps) is not float:
        check_constant("eps", eps)
    return (_run_layer if unobserved(x, weight, bias) else _LAYER_NORM)(x, weight, bias, eps)


def _run_rms(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return ops.rms_norm(x, weight, eps=eps, device=device_for(x))


def _run_layer(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return ops.layer_norm(x, weight, bias, eps=eps, device=device_for(x))


def _shapes(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, *bias = ctx.saved_tensors
    centred = len(bias) == 1  # only layer_norm has that argument

    def centre(rows: Tensor) -> Tensor:
        return rows - rows.mean(-1, keepdim=True) if centred else rows

    x, grad = centre(x.float()), grad.float()
    inverse = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    unit = x * inverse
    d_unit = grad if weight is None else grad * weight
    d_x = inverse * (centre(d_unit) - unit * (d_unit * unit).mean(-1, keepdim=True))
    d_weight = (grad * unit).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
    d_bias = [None if each is None else grad.sum_to_size(each.shape) for each in bias]
    return d_x, d_weight, *d_bias, None


_RMS_NORM = define(
    "rocke::rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    _run_rms,
    _shapes,
    _backward,
    _save,
)
_LAYER_NORM = define(
    "rocke::layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    _run_layer,
    _shapes,
    _backward,
    _save,
)
