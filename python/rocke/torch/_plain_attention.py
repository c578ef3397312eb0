"""Attention on PyTorch's ops, for the calls of an accelerated model that the kernels refuse."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rocke.torch._layers import FLOATS, records_gradient
from rocke.torch._library import autocasting
from rocke.torch._mask_structure import Window, band

_WIDEST_HEAD, _WIDEST_WITH_GRADIENT = 576, 256


def needs_pytorch(query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None) -> bool:
    """`others` are the sinks and the biases."""
    cast, widest = autocasting(query), max(query.shape[-1], value.shape[-1])
    if query.dtype not in FLOATS or not (cast or query.dtype == key.dtype == value.dtype):
        return True
    recorded = records_gradient(query, key, value, *others)
    return bool(widest > (_WIDEST_WITH_GRADIENT if recorded else _WIDEST_HEAD))


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    window: Window | None,
    sinks: list[Tensor],
    *,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    wants_weights: bool,
) -> tuple[Tensor, Any]:
    """From [batch, heads, seq, dim] to [batch, seq, heads, dim]. A sink is [..., queries, 1]."""
    queries, keys = query.shape[2], key.shape[2]
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    fused = not (softcap or sinks or wants_weights)
    causal = fused and window == (None, 0) and queries == keys and bias is None
    lowest = torch.finfo(query.dtype).min
    if window is not None and not causal:
        seen = band(window, keys - queries, queries, keys, query.device)
        hidden = False if bias is None or bias.dtype == torch.bool else lowest
        bias = seen if bias is None else bias.where(seen, hidden)
    if bias is not None and bias.is_floating_point():
        bias = bias.to(query.dtype).clamp(min=lowest)
    if fused:
        out = functional.scaled_dot_product_attention(
            query, key, value, bias, dropout, bool(causal), scale=scale
        )
        return out.transpose(1, 2).contiguous(), None
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores.where(bias, lowest) if bias.dtype == torch.bool else scores + bias
    columns = [each.to(scores.dtype).expand(*scores.shape[:-1], 1) for each in sinks]
    weights = torch.cat([scores, *columns], -1).softmax(-1)[..., :keys].to(value.dtype)
    weights = functional.dropout(weights, dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights
