"""rocke's ops on tensors in vLLM's layouts. This module needs no vLLM."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rocke
import rocke.torch
from rocke import ops
from rocke.torch._library import device_for
from rocke.torch._operations import call

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class Cache(NamedTuple):
    """Keys and values as [pages, page_size, kv_heads, dim], and the scales of 8-bit ones."""

    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


@dataclass
class Batch:
    """A step's sequences. Under a CUDA graph the last ones may be padding, which has no query."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool = True


def split_cache(kv_cache: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Views of a cache [pages, kv_heads, page_size, key then value], in any order in memory."""
    rows = kv_cache.transpose(1, 2)
    return rows[..., :head_size], rows[..., head_size:]


def write_cache(key: Tensor, value: Tensor, cache: Cache, slots: Tensor) -> None:
    """Either the tokens or their slots may be padded beyond the others."""
    tokens = min(key.shape[0], slots.shape[0])
    key, value, slots = _first(tokens, key, value, slots)
    ops.write_kv(
        key, value, cache.k, cache.v, slots,
        k_scale=cache.k_scale, v_scale=cache.v_scale, device=device_for(key),
    )  # fmt: skip


@dataclass
class Attention:
    """The settings of one attention layer. `sliding_window` counts the query's own key."""

    scale: float
    sliding_window: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    invariant: bool = False

    def over_cache(self, query: Tensor, cache: Cache, batch: Batch, out: Tensor) -> None:
        query, out = _first(batch.num_actual_tokens, query, out)
        with rocke.batch_invariant() if self.invariant else nullcontext():
            ops.paged_attention(
                query, cache.k, cache.v, batch.block_table, batch.query_start_loc, batch.seq_lens,
                k_scale=cache.k_scale, v_scale=cache.v_scale, **self._keywords(batch.causal, out),
            )  # fmt: skip

    def within_batch(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, out: Tensor) -> None:
        """An encoder's attention, in both directions and with no cache."""
        q, k, v, out = _first(batch.num_actual_tokens, q, k, v, out)
        starts = batch.query_start_loc
        with rocke.batch_invariant() if self.invariant else nullcontext():
            ops.attention(
                q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, **self._keywords(False, out)
            )

    def _keywords(self, causal: bool, out: Tensor) -> dict[str, Any]:
        reach = None if self.sliding_window is None else self.sliding_window - 1
        return {
            "causal": causal,
            "window": None if reach is None else (reach, 0 if causal else reach),
            "scale": self.scale,
            "softcap": self.softcap or None,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "out": out,
            "device": device_for(out),
        }


def _first(count: int, *tensors: Tensor) -> list[Tensor]:
    """A slice costs host time, so none is made that would change nothing."""
    return [each if each.shape[0] == count else each[:count] for each in tensors]


def _traced(name: str, invariant: bool, **arguments: Any) -> Any:
    """Under torch.compile this is torch.ops.rocke.NAME."""
    tensors = [each for each in arguments.values() if isinstance(each, Tensor)]
    if invariant:
        arguments["batch_invariant"] = True
    return call(name, arguments, *tensors)


def product(x: Tensor, b: Tensor, *, invariant: bool = False, **keywords: Any) -> Tensor:
    """x[..., K] @ b[K, N], with the ports and options of `gemm`."""
    rows = _traced("gemm", invariant, a=x.reshape(-1, x.shape[-1]), b=b, **keywords)
    return rows.view(*x.shape[:-1], b.shape[1])


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    *,
    offset: float | None = None,
    invariant: bool = False,
) -> Any:
    """The result, or with `residual` a pair of it and the sum. `offset` is added to the weight."""
    out, total, _ = _traced(
        "rms_norm", invariant, x=x, weight=weight, residual=residual, eps=eps, offset=offset
    )
    return out if residual is None else (out, total)


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, invariant: bool = False
) -> Tensor:
    return _traced("layer_norm", invariant, x=x, weight=weight, bias=bias, eps=eps)[0]


def gated(function: str, x: Tensor) -> Tensor:
    """The activation of the first half of the last axis, times the second."""
    return _traced("elementwise", False, x=x, function=function)


def integer_codes(words: Tensor, bits: int, *, centred: bool) -> Tensor:
    """Unsigned codes in words [N, K * bits / 32], as the bytes of each row that `gemm` reads.

    They become signed if their zero is `centred`, and 8-bit ones always do.
    """
    rows = words.contiguous().view(torch.uint8)
    if bits == 8:
        return (rows ^ 0x80).view(torch.int8)
    return rows ^ 0x88 if centred else rows


def zero_points(words: Tensor, bits: int) -> Tensor:
    """Zero points in words [groups, N * bits / 32], as [groups, N] to go with `integer_codes`."""
    points = words.contiguous().view(torch.uint8)
    if bits == 8:
        return (points ^ 0x80).view(torch.int8)
    return torch.stack([points & 15, points >> 4], -1).flatten(-2)


def integer_product(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, **keywords: Any
) -> Tensor:
    """x times a weight from `integer_codes`, with scales and any zero points as [groups, N]."""
    nibbles = torch.int4 if zeros is None else torch.uint4
    return product(
        x, codes.t(), scale_b=scales, zero_b=zeros, block_b=[x.shape[-1] // scales.shape[0], 1],
        b_format=torch.int8 if codes.dtype == torch.int8 else nibbles, **keywords,
    )  # fmt: skip


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    out: Tensor,
    *,
    invariant: bool = False,
    **keywords: Any,
) -> None:
    """`fused_moe`. `expert_map` gives each expert's index on this GPU, or -1 if it is elsewhere."""
    if expert_map is not None:
        # A look-up outside the table gives 0, so a padding token's id of -1 stays -1.
        ids = _traced("embedding", False, table=(expert_map + 1)[:, None], ids=ids)[..., 0] - 1
    torch.ops.rocke.fused_moe.into(
        x=x, w_gate_up=gate_up, w_down=down, topk_weights=weights, topk_ids=ids, out=out,
        batch_invariant=invariant or None, **keywords,
    )  # fmt: skip
