"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from rocke._invoke import invoke, operation
from rocke.torch._activations import GATES, before_activation, check_activation
from rocke.torch._gradients import Gradient, summed
from rocke.torch._library import autocast, check_constant, define, device_for, unobserved


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(alpha * a @ b + bias) + residual, as `rocke.ops.gemm`.

    The result has the wider operand's type; two 8-bit operands need `out_dtype`. A product with
    scales or 8-bit operands has no gradient.
    """
    if type(alpha) is not float:
        check_constant("alpha", alpha)
    a, b = autocast(a, b)
    call = _run if unobserved(a, b, bias, residual, scale_a, scale_b) else _GEMM
    return call(a, b, bias, residual, scale_a, scale_b, alpha, activation, out_dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """torch.nn.functional.linear, with an activation in the same kernel."""
    if x.ndim == 1:
        return linear(x[None], weight, bias, activation=activation)[0]
    return gemm(x, weight.t(), bias=bias, activation=activation)


def _result_type(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None and a.itemsize == b.itemsize == 1:
        raise TypeError(f"gemm: a and b hold {a.dtype} and {b.dtype}, so give out_dtype.")
    return out_dtype or (a if a.itemsize >= b.itemsize else b).dtype


def _run(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    alpha: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    if activation is not None:
        check_activation("gemm", activation)
    if a.itemsize == 1:
        out_dtype = _result_type(a, b, out_dtype)
    arrays = {
        "a": a,
        "b": b,
        "bias": bias,
        "residual": residual,
        "scale_a": scale_a,
        "scale_b": scale_b,
    }
    options = {"alpha": alpha, "activation": activation, "out_dtype": out_dtype}
    return invoke(operation("gemm"), arrays, options, device_for(a))["out"]


def _shapes(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    *_, activation, out_dtype = rest
    check_activation("gemm", activation)
    torch._check_value(
        a.ndim >= 2 and b.ndim >= 2 and a.shape[-1] == b.shape[-2],
        lambda: (
            f"gemm: a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}, but they "
            "must be [..., M, K] and [..., K, N]."
        ),
    )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1] // 2 if activation in GATES else b.shape[-1]
    return a.new_empty((*batch, a.shape[-2], columns), dtype=_result_type(a, b, out_dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, residual, scale_a, scale_b, ctx.alpha, ctx.activation, _ = inputs
    ctx.quantized = scale_a is not None or scale_b is not None or 1 in (a.itemsize, b.itemsize)
    ctx.residual = None if residual is None else (residual.shape, residual.dtype)
    ctx.save_for_backward(a, b, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.quantized:
        raise NotImplementedError("rocke::gemm has no gradient with scales or 8-bit operands.")
    a, b, bias = ctx.saved_tensors
    wants_a, wants_b, wants_bias, wants_residual = ctx.needs_input_grad[:4]

    def product(x: Tensor, y: Tensor, wide: bool, bias: Tensor | None = None) -> Tensor:
        return _GEMM(x, y, bias, None, None, None, ctx.alpha, None, torch.float32 if wide else None)

    def for_b(grad: Tensor, a: Tensor, wide: bool) -> Tensor:
        if b.ndim == 2:  # one long sum, in place of a matrix for each batch
            a, grad = a.flatten(0, -2), grad.flatten(0, -2)
        # In b's own layout, so that a weight's gradient needs no copy.
        return product(grad.mT, a, wide).mT if b.stride(-2) == 1 else product(a.mT, grad, wide)

    d_residual = summed(grad, *ctx.residual) if wants_residual else None
    arrived, batch = grad.dtype, grad.shape[:-2]
    if ctx.activation is not None:  # its argument was never stored, so it is worked out again
        grad = before_activation(ctx.activation, grad, product(a, b, True, bias))
    d_bias = summed(grad, bias.shape, bias.dtype) if wants_bias else None
    gradient = Gradient(grad, arrived, a.dtype)
    d_a = d_b = None
    if wants_a:
        d_a = gradient.times(b.mT, product, a.shape[:-2] != batch).sum_to_size(a.shape)
    if wants_b:
        d_b = gradient.times(a, for_b, b.ndim > 2 and b.shape[:-2] != batch).sum_to_size(b.shape)
    return d_a, d_b, d_bias, d_residual, *[None] * 5


_GEMM = define(
    "rocke::gemm(Tensor a, Tensor b, Tensor? bias, Tensor? residual, Tensor? scale_a, "
    "Tensor? scale_b, float alpha, str? activation, ScalarType? out_dtype) -> Tensor",
    _run,
    _shapes,
    _backward,
    _save,
)
