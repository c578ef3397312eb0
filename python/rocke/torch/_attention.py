"""Attention and its gradients."""

from typing import Any

import torch
from torch import Tensor

from rocke import ops
from rocke.torch._gradients import float16_scale, largest
from rocke.torch._library import autocast, check_constant, define, device_for, unobserved

# What the forward and the backward op both take, after their own tensors.
_MASKS = ("bias", "alibi_slopes", "block_mask", "cu_seqlens_q", "cu_seqlens_k")
_OPTIONS = {
    "causal": "bool",
    "window": "SymInt[]?",
    "scale": "float?",
    "softcap": "float?",
    "block_size": "int[]?",
}
_SHARED = (*_MASKS, *_OPTIONS)
_SHARED_SCHEMA = ", ".join(f"{_OPTIONS.get(name, 'Tensor?')} {name}" for name in _SHARED)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int | tuple[int, int] | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`rocke.ops.attention`, on [batch, seq, heads, dim], with gradients for q, k, v and sinks."""
    check_constant("scale", scale)
    check_constant("softcap", softcap)
    q, k, v = autocast(q, k, v)
    masks = (bias, alibi_slopes, block_mask, cu_seqlens_q, cu_seqlens_k)
    sides = None if window is None else [-1 if side is None else side for side in window]
    block = (block_size, block_size) if isinstance(block_size, int) else block_size
    arguments = (q, k, v, sinks, *masks, causal, sides, scale, softcap, block)
    if unobserved(q, k, v, sinks, *masks):
        return _run(*arguments, return_lse=return_lse)
    out, lse = _ATTENTION(*arguments)
    return (out, lse) if return_lse else out


def _run(q: Tensor, k: Tensor, v: Tensor, *rest: Any, return_lse: bool = True) -> Any:
    keywords = dict(zip(("sinks", *_SHARED), rest))
    return ops.attention(q, k, v, **keywords, return_lse=return_lse, device=device_for(q))


def _shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    torch._check_value(
        q.ndim == k.ndim == v.ndim and q.ndim in (3, 4),
        lambda: (
            "attention: q, k and v must be [batch, seq, heads, dim], or [tokens, heads, dim] "
            "with cu_seqlens_q and cu_seqlens_k."
        ),
    )
    *batch, queries, heads, _ = q.shape
    lse = q.new_empty((*batch, heads, queries), dtype=torch.float32)
    return q.new_empty((*batch, queries, heads, v.shape[-1])), lse


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[-len(_OPTIONS) :]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[: -len(_OPTIONS)])


def _backward(ctx: Any, grad: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, q, k, v, sinks, *masks = ctx.saved_tensors
    for name, wanted in zip(_MASKS, ctx.needs_input_grad[4:]):
        if wanted:
            raise NotImplementedError(f"rocke::attention has no gradient for {name}. Detach it.")
    grad = torch.zeros_like(out) if grad is None else grad
    dq, dk, dv = _BACKWARD(grad.contiguous(), q, k, v, out, lse, *masks, *ctx.options, sinks)
    if d_lse is not None:
        # A score's gradient is p (dout v' - sum(dout out)). With no values, and with d_lse and -1
        # as the first columns of dout and out, that is p d_lse.
        d_lse = d_lse.masked_fill(lse == -torch.inf, 0)
        factor = _lse_factor(d_lse, q, k, ctx.options) if q.dtype == torch.float16 else 1.0
        d_rows, rows = out.new_zeros((2, *out.shape))
        d_rows[..., 0], rows[..., 0] = d_lse.mT * factor, -1
        no_values = v.new_zeros(v.shape)
        more = _BACKWARD(d_rows, q, k, no_values, rows, lse, *masks, *ctx.options, sinks)
        dq, dk = dq + more[0].float() / factor, dk + more[1].float() / factor
    d_sinks = None
    if ctx.needs_input_grad[3]:
        # A sink's weight multiplies no value, so it only scales its row's output down.
        weights = (sinks.float()[:, None] - lse).exp().nan_to_num(0.0, 0.0).mT
        by_row = (0 if d_lse is None else d_lse.mT) - (grad.float() * out.float()).sum(-1)
        d_sinks = (weights * by_row).flatten(0, -2).sum(0).sum_to_size(sinks.shape)
    return dq, dk, dv, d_sinks, *[None] * len(_SHARED)


def _lse_factor(d_lse: Tensor, q: Tensor, k: Tensor, options: tuple[Any, ...]) -> Tensor:
    """What brings d_lse, and the dq and dk that come of it, as high into float16 as is safe."""
    scale = dict(zip(_OPTIONS, options))["scale"]
    # A row's weights sum to at most 1, but all the rows of a group of heads may meet in one key.
    in_key = largest(d_lse.abs().sum(-1)) * (q.shape[-2] // k.shape[-2]) * largest(q)
    in_query = largest(d_lse) * largest(k).clamp(min=1)
    return float16_scale(torch.maximum(in_key, in_query) * max(abs(scale or 1), 1))


def _run_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return ops.attention_backward(
        *arguments[:6],
        **dict(zip((*_SHARED, "sinks"), arguments[6:])),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        device=device_for(arguments[0]),
    )


_ATTENTION = define(
    f"rocke::attention(Tensor q, Tensor k, Tensor v, Tensor? sinks, {_SHARED_SCHEMA}) "
    "-> (Tensor, Tensor)",
    _run,
    _shapes,
    _backward,
    _save,
)
_BACKWARD = define(
    "rocke::attention_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"{_SHARED_SCHEMA}, Tensor? sinks=None) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    lambda dout, q, k, v, *rest: tuple(each.new_empty(each.shape) for each in (q, k, v)),
)
