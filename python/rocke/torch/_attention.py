"""Attention and its gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocke.torch._gradients import Wanted, float16_scale, largest
from rocke.torch._library import autocast, check_constant
from rocke.torch._operations import call, gradient

_FORWARD_ONLY = ("q_scale", "k_scale", "v_scale", "q_factor", "k_factor", "v_factor", "quantize_q")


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
    key_ranges: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`rocke.ops.attention`, on [batch, seq, heads, dim], with gradients for q, k, v and sinks."""
    check_constant("scale", scale)
    check_constant("softcap", softcap)
    q, k, v = autocast(q, k, v)
    tensors = {"q": q, "k": k, "v": v, "bias": bias, "alibi_slopes": alibi_slopes, "sinks": sinks}
    tensors |= {"block_mask": block_mask, "key_ranges": key_ranges}
    tensors |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options = {
        "causal": causal,
        "window": None if window is None else [-1 if side is None else side for side in window],
        "scale": scale,
        "softcap": softcap,
        "block_size": [block_size] * 2 if isinstance(block_size, int) else block_size,
        "return_lse": return_lse or _needs_lse(q, k, v, sinks),
    }
    out, lse = call("attention", tensors | options, *tensors.values())
    return (out, lse) if return_lse else out


def _needs_lse(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@gradient("attention", regardless=["return_lse", "batch_invariant", "out_dtype"])
def _backward(
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    wanted: Wanted,
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    **rest: Any,
) -> dict[str, Tensor]:
    for name in _FORWARD_ONLY:
        if (value := rest.pop(name)) is not None and value is not False:
            raise NotImplementedError(f"rocke::attention has no gradient with {name}.")
    if q.dtype == torch.float32:
        raise NotImplementedError(
            "rocke::attention has no gradient in float32. Train in bfloat16 or float16, such as "
            "under torch.autocast."
        )
    if (ranges := rest.pop("key_ranges")) is not None:
        k, v, rest["bias"] = _without_padding(ranges, k, v, rest["bias"])
    if lse is None:  # the caller of torch.ops.rocke.attention did not ask for it
        lse = torch.ops.rocke.attention.default(q, k, v, **rest, return_lse=True)[1]
    deterministic = torch.are_deterministic_algorithms_enabled()
    backward = partial(
        torch.ops.rocke.attention_backward.default, **rest, deterministic=deterministic
    )
    grad = torch.zeros_like(out) if grad_out is None else grad_out
    dq, dk, dv = backward(grad.contiguous(), q, k, v, out, lse)
    if (d_lse := grad_lse) is not None:
        # A score's gradient is p (dout v' - sum(dout out)). With no values, and with d_lse and -1
        # as the first columns of dout and out, that is p d_lse.
        d_lse = d_lse.masked_fill(lse == -torch.inf, 0)
        factor = _lse_factor(d_lse, q, k, rest["scale"]) if q.dtype == torch.float16 else 1.0
        d_rows, rows = out.new_zeros((2, *out.shape))
        d_rows[..., 0], rows[..., 0] = d_lse.mT * factor, -1
        more = backward(d_rows, q, k, v.new_zeros(v.shape), rows, lse)
        dq, dk = dq + more[0].float() / factor, dk + more[1].float() / factor
    found = {"q": dq, "k": dk, "v": dv}
    if "sinks" in wanted:
        sinks = rest["sinks"]
        # A sink's weight multiplies no value, so it only scales its row's output down.
        weights = (sinks.float()[:, None] - lse).exp().nan_to_num(0.0, 0.0).mT
        by_row = (0 if d_lse is None else d_lse.mT) - (grad.float() * out.float()).sum(-1)
        found["sinks"] = (weights * by_row).flatten(0, -2).sum(0).sum_to_size(sinks.shape)
    return found


def _without_padding(
    ranges: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward pass takes no ranges. Their padding becomes zeros, which the bias hides."""
    keys = torch.arange(k.shape[1], device=k.device)
    shown = (keys >= ranges[:, :1]) & (keys < ranges[:, 1:])
    k, v = (x.where(shown[..., None, None], 0) for x in (k, v))
    shown = shown[:, None, None]
    if bias is None:
        return k, v, shown
    return k, v, bias & shown if bias.dtype == torch.bool else bias.where(shown, -torch.inf)


def _lse_factor(d_lse: Tensor, q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """What brings d_lse, and the dq and dk that come of it, as high into float16 as is safe."""
    # A row's weights sum to at most 1, but all the rows of a group of heads may meet in one key.
    in_key = largest(d_lse.abs().sum(-1)) * (q.shape[-2] // k.shape[-2]) * largest(q)
    in_query = largest(d_lse) * largest(k).clamp(min=1)
    return float16_scale(torch.maximum(in_key, in_query) * max(abs(scale or 1), 1))
