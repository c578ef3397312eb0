"""PyTorch's scaled_dot_product_attention, on rocke's attention."""

import math
from typing import Any

import torch
from torch import Tensor

from rocke.torch._attention import attention
from rocke.torch._library import autocast

_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with its arguments and axes.

    Args:
        query: [..., heads, queries, dim], in float32, float16 or bfloat16.
        key: [..., heads, keys, dim]. The axes before the last two are broadcast.
        value: as `key`, with a head size of its own.
        attn_mask: broadcast to [..., heads, queries, keys] and added. If boolean, False hides a
            key. It may also come from `torch.nn.attention.bias`.
        dropout_p: the chance that a weight is dropped. It follows `torch.manual_seed`, but drops
            other weights than PyTorch's kernels would.
        is_causal: query i sees keys 0 to i, whatever the two lengths are.
        enable_gqa: the heads of `key` and `value` need only divide those of `query`.
    """
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be from 0 to 1.")
    query, key, value = autocast(query, key, value)
    _check_operands(query, key, value)
    queries, keys = query.shape[-2], key.shape[-2]
    at_last_key = False
    if attn_mask is not None and hasattr(attn_mask, "seq_len_kv"):
        at_last_key = _is_lower_right(attn_mask, queries, keys, is_causal)
        attn_mask, is_causal = None, not at_last_key

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = _with_common_axes([_with_rank(x, rank) for x in (query, key, value)], enable_gqa)
    batch = q.shape[:-3]
    shape = (*q.shape[:-1], v.shape[-1])[-rank:]
    if v.shape[-1] == 0:  # no element, but gradients
        return q.new_zeros(shape) + (q[..., :0].sum() + k[..., :0].sum() + v.sum())
    if q.shape[-1] == 0:  # all scores are empty sums
        q, k = (torch.nn.functional.pad(x, (0, 1)) for x in (q, k))
    mask = None if attn_mask is None else _as_bias(attn_mask, (*shape[:-1], keys), batch)
    if len(batch) > 1:
        q, k, v = (x.flatten(0, -4) for x in (q, k, v))

    window = None
    if is_causal and keys > queries:  # no query sees the rest
        k, v = k[:, :, :queries], v[:, :, :queries]
        mask = None if mask is None else mask[..., :queries]
    if is_causal and keys < queries:
        window, is_causal = (None, queries - keys), False
    out = attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        causal=is_causal or at_last_key,
        window=window,
        scale=scale,
        bias=mask,
        dropout=dropout_p,
    ).transpose(1, 2)
    return out if rank == 4 else out.contiguous().view(shape)


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.is_nested:
            raise NotImplementedError(
                f"{name} is a nested tensor. Use rocke.flash_attn.flash_attn_varlen_func."
            )
        if x.dim() < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be [..., tokens, dim].")
        if x.dtype not in _TYPES:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {x.dtype}.")
        if x.dtype != query.dtype:
            raise TypeError(f"{name} must be {query.dtype} like query, not {x.dtype}.")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"{_shapes(query, key, value)}, but key must have the head size of query and the "
            "length of value."
        )


def _shapes(*operands: Tensor) -> str:
    return "query, key and value have shapes {}, {} and {}".format(
        *(tuple(x.shape) for x in operands)
    )


def _is_lower_right(bias: Any, queries: int, keys: int, is_causal: bool) -> bool:
    """Of a `CausalBias`. Its module is not imported, since that would import the compiler."""
    if is_causal:
        raise ValueError("attn_mask is a causal bias, so is_causal must be False.")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there are "
            f"{queries} and {keys}."
        )
    return bool(bias.variant.name == "LOWER_RIGHT")


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """With at least an axis for the batch and one for the heads."""
    missing = max(rank, 4) - x.dim()
    return x[(None,) * missing] if missing else x


def _with_common_axes(operands: list[Tensor], enable_gqa: bool) -> list[Tensor]:
    """q, k and v with one batch shape, and with heads that rocke's attention can group."""
    q, k, v = operands
    if q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return operands
    common = []
    for sizes in zip(*(x.shape[: -3 if enable_gqa else -2] for x in operands)):
        others = [size for size in sizes if size != 1]
        if any(size != others[0] for size in others):
            raise ValueError(
                f"{_shapes(q, k, v)}, whose leading axes do not broadcast. Grouped heads need "
                "enable_gqa=True."
            )
        common.append(others[0] if others else 1)
    heads = q.shape[-3] if enable_gqa else common.pop()
    if any(x.shape[-3] != heads and (x.shape[-3] == 0 or heads % x.shape[-3]) for x in (k, v)):
        raise ValueError(f"{_shapes(q, k, v)}, but the heads of the others must divide query's.")
    kv_heads = k.shape[-3] if k.shape[-3] == v.shape[-3] else math.lcm(k.shape[-3], v.shape[-3])
    return [
        _with_heads(x, count if heads else 0).expand(*common, -1, -1, -1)
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    ]


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads or x.shape[-3] == 1:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _as_bias(mask: Tensor, scores: tuple[int, ...], batch: tuple[int, ...]) -> Tensor:
    """With four axes. Those that it is broadcast along stay so."""
    if mask.dtype != torch.bool and mask.dtype not in _TYPES:
        raise TypeError(f"attn_mask must be bool, float32, float16 or bfloat16, not {mask.dtype}.")
    pairs = zip(reversed(mask.shape), reversed(scores))
    if mask.dim() > len(scores) or any(own != 1 and own != size for own, size in pairs):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to {scores}."
        )
    mask = _with_rank(mask, len(scores))
    return mask.expand(*batch, -1, -1, -1).flatten(0, -4) if len(batch) > 1 else mask
