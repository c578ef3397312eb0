"""The functions of flash-attention 2, on rocke's kernels. docs/drop-in.md is the manual.

They take PyTorch's tensors, with flash-attention's names, order and defaults. None of them waits
for the device, so all can be captured in a graph.
"""

from typing import Any

import rocke.torch  # noqa: F401  (it says what to install if PyTorch is missing)

# isort: split
import torch
from torch import Tensor

from rocke._arrays import check_gradient
from rocke.torch._attention import gradients, new_seed
from rocke.torch._library import check_constant
from rocke.torch._operations import call

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_MOST_SPLITS = 256
_TENSORS = ("q", "k", "v", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "seeds")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, seq, heads, dim]. The heads of `k` and `v` divide those of `q`.

    Args:
        dropout_p: the chance that a weight is dropped. It follows `torch.manual_seed`.
        causal: a query sees no key after its own position. The last query is at the last key.
        window_size: how many keys before and after its position a query sees; -1 is no limit.
        alibi_slopes: [heads] or [batch, heads].
        deterministic: the backward pass gives the same bits on every run.
        return_attn_probs: give (out, lse, an empty tensor). lse is [batch, heads, seq], and is
            +inf for a row that sees no key.
    """
    options = _options(softmax_scale, causal, window_size, softcap)
    tensors = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes}
    return _attend(tensors, options, dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of a tensor [batch, seq, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv, "batch, seq")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with keys and values in a tensor [batch, seq, 2, kv_heads, dim]."""
    k, v = _unpacked("kv", kv, "batch, seq")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on [tokens, heads, dim], for sequences of any lengths.

    Args:
        cu_seqlens_q: [batch + 1] integers: where each sequence starts, then where the last ends.
        cu_seqlens_k: likewise for `k` and `v`.
        max_seqlen_q: a bound that rocke's kernels do not need; likewise `max_seqlen_k`.
        return_attn_probs: as there, with an lse of [heads, tokens].
        block_table: [batch, pages of a sequence]. `k` and `v` are then caches [pages, page_size,
            kv_heads, dim], and there is no dropout or backward pass.
    """
    options = _options(softmax_scale, causal, window_size, softcap)
    tensors = {"q": q, "cu_seqlens_q": cu_seqlens_q, "alibi_slopes": alibi_slopes}
    if block_table is None:
        tensors |= {"k": k, "v": v, "cu_seqlens_k": cu_seqlens_k}
        return _attend(tensors, options, dropout_p, deterministic, return_attn_probs)
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but a paged cache takes no dropout.")
    tensors |= {"k_cache": k, "v_cache": v, "block_table": block_table}
    tensors["seqlens_k"] = cu_seqlens_k.diff()
    out, lse = _run("paged_attention", tensors, options | {"return_lse": return_attn_probs})
    return _with_probs(out, lse) if return_attn_probs else out


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` of a tensor [tokens, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with keys and values in a tensor [tokens, 2, kv_heads, dim]."""
    k, v = _unpacked("kv", kv, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any new keys and values to a cache, then attends to it. It has no backward pass.

    Args:
        q: [batch, seq, heads, dim].
        k_cache: [sequences, capacity, kv_heads, dim], or with `block_table` [pages, page_size,
            kv_heads, dim]; likewise `v_cache`.
        k: [batch, new tokens, kv_heads, dim], written from row `cache_seqlens` on; likewise `v`.
        rotary_cos: [positions, pairs]; with `rotary_sin`, it rotates `k` by the rows that it goes
            to. Query i is at cache_seqlens + i if there is `causal` or a window, and else all are
            at cache_seqlens.
        cache_seqlens: a number or [batch]: the rows in use before the call, any left padding among
            them. By default all.
        cache_batch_idx: [batch]: which of the cache's sequences each one uses.
        cache_leftpad: [batch]: the rows at the start of each sequence that are hidden.
        block_table: [batch, pages of a sequence].
        rotary_interleaved: whether a pair is two neighbours, and not one element from each half.
        num_splits: the parts that the keys are divided into. 0 leaves it to rocke, which is
            quickest. 1 gives the bits of `rocke.batch_invariant()`, which no division changes.
        return_softmax_lse: give (out, lse), with lse as [batch, heads, seq].
    """
    _check_cache_call(q, k_cache, k, v, rotary_cos, rotary_sin, cache_seqlens)
    for name, tensor in (("q", q), ("k", k), ("v", v), ("k_cache", k_cache), ("v_cache", v_cache)):
        if tensor is not None:
            check_gradient(tensor, name, k is not None and name.endswith("cache"))
    batch, length = q.shape[:2]
    options = _options(softmax_scale, causal, window_size, softcap)
    options |= _splitting(num_splits, q, k_cache) | {"return_lse": return_softmax_lse}
    with torch.no_grad():
        table = _table(q, k_cache, cache_batch_idx, block_table)
        capacity = table.shape[-1] * k_cache.shape[1]
        added = 0 if k is None else k.shape[1]
        lengths = _lengths(q, cache_seqlens, added, capacity)
        cache = {"k_cache": k_cache, "v_cache": v_cache, "block_table": table, "seqlens_k": lengths}
        tensors: dict[str, Any] = {"q": q.flatten(0, 1), "cu_seqlens_q": _starts(q)} | cache
        tensors["alibi_slopes"] = alibi_slopes
        if cache_leftpad is not None:
            _check_each("cache_leftpad", cache_leftpad, batch)
            shown = torch.arange(capacity, device=q.device) >= cache_leftpad[:, None]
            tensors["bias"] = shown[:, None, None]

        op = "paged_attention"
        if k is not None and v is not None:
            new = {"k": k.flatten(0, 1), "v": v.flatten(0, 1), "cos": rotary_cos, "sin": rotary_sin}
            pairing = {} if rotary_cos is None else {"interleaved": rotary_interleaved}
            advances = causal or max(window_size) >= 0 or length == 1
            if added == length and (advances or rotary_cos is None):
                op, tensors, options = "append_attention", tensors | new, options | pairing
            else:
                torch.ops.rocke.append_kv.default(
                    **new, **cache, **pairing, cu_seqlens_q=_starts(k)
                )
                if rotary_cos is not None:
                    steps = torch.arange(length, device=q.device) * int(advances)
                    turned = {"x": tensors["q"], "cos": rotary_cos, "sin": rotary_sin}
                    turned["positions"] = ((lengths - added)[:, None] + steps).flatten()
                    tensors["q"] = _run("rotary", turned, pairing)
        out, lse = _run(op, tensors, options)
    out = out.view(batch, length, *out.shape[1:])
    if not return_softmax_lse:
        return out
    return out, _signed(lse.view(q.shape[2], batch, length).transpose(0, 1).contiguous())


def _run(op: str, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    if "config" in options:
        return getattr(torch.ops.rocke, op).default(**tensors, **options)
    return call(op, tensors | options, *tensors.values())


def _options(
    softmax_scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float
) -> dict[str, Any]:
    check_constant("softmax_scale", softmax_scale)
    check_constant("softcap", softcap)
    if window_size is None or len(window_size) != 2 or any(side is None for side in window_size):
        raise ValueError(
            f"window_size is {window_size}, but must be (left, right); -1 is no limit."
        )
    if softcap is None:
        raise TypeError("softcap is None, but must be a number. 0 turns it off.")
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": [max(side, -1) for side in window_size],
        "softcap": softcap if softcap > 0 else None,
    }


def _unpacked(name: str, packed: Tensor, leading: str) -> tuple[Tensor, ...]:
    """`name` has a letter for each part."""
    if packed.dim() != leading.count(",") + 4 or packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}, but must be "
            f"[{leading}, {len(name)}, heads, dim]."
        )
    return tuple(packed.unbind(-3))


def _signed(lse: Tensor) -> Tensor:
    """flash-attention marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _with_probs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out, _signed(lse), out.new_empty(0)


def _attend(
    tensors: dict[str, Any],
    options: dict[str, Any],
    dropout_p: float,
    deterministic: bool,
    with_lse: bool,
) -> Any:
    check_constant("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be from 0 to 1.")
    tensors["seeds"], options["dropout"] = new_seed(tensors["q"], dropout_p), dropout_p or None
    recorded = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in tensors.values()
    )
    if recorded and deterministic:
        out, lse = _Deterministic.apply(*(tensors.get(name) for name in _TENSORS), options)
    else:
        out, lse = _run("attention", tensors, options | {"return_lse": with_lse or recorded})
    return _with_probs(out, lse) if with_lse else out


class _Deterministic(torch.autograd.Function):  # type: ignore[misc]
    """The op's own gradient is deterministic only under torch.use_deterministic_algorithms."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.options = arguments
        ctx.wanted = [name for name, needs in zip(_TENSORS, ctx.needs_input_grad) if needs]
        out, lse = _run(
            "attention", dict(zip(_TENSORS, tensors)), ctx.options | {"return_lse": True}
        )
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        given = dict(zip(("out", "lse", *_TENSORS), ctx.saved_tensors)) | ctx.options
        found = gradients(dout, dlse, ctx.wanted, given, deterministic=True)
        return *(found.get(name) for name in _TENSORS), None


def _check_cache_call(
    q: Tensor,
    k_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    cache_seqlens: int | Tensor | None,
) -> None:
    for name, x in (("q", q), ("k_cache", k_cache), ("k", k), ("v", v)):
        if x is not None and x.dim() != 4:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but must be [batch, seq, heads, dim]."
            )
    if (k is None) != (v is None):
        raise ValueError("k and v go together. Give both or neither.")
    if (cos is None) != (sin is None):
        raise ValueError("rotary_cos and rotary_sin go together. Give both or neither.")
    if k is None or v is None:
        if cos is not None:
            raise ValueError("rotary_cos and rotary_sin need new keys and values, k and v.")
        return
    if cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which says where they go.")
    if k.shape[0] != q.shape[0] or k.shape[:2] != v.shape[:2]:
        raise ValueError(
            f"k and v have shapes {tuple(k.shape)} and {tuple(v.shape)}, but must have the same "
            f"tokens for each of the {q.shape[0]} sequences of q."
        )


def _check_each(name: str, tensor: Tensor, batch: int) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}.")
    if tensor.shape != (batch,):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be ({batch},).")


def _starts(x: Tensor) -> Tensor:
    batch, length = x.shape[:2]
    if length == 0:
        return x.new_zeros(batch + 1, dtype=torch.int32)
    return torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=x.device)


def _table(q: Tensor, k_cache: Tensor, chosen: Tensor | None, table: Tensor | None) -> Tensor:
    """A cache that is not paged has one page for each sequence."""
    batch = q.shape[0]
    if table is not None:
        if chosen is not None:
            raise ValueError("cache_batch_idx cannot go with block_table. Choose the table's rows.")
        return table
    if chosen is not None:
        _check_each("cache_batch_idx", chosen, batch)
        return chosen[:, None]
    if k_cache.shape[0] < batch:
        raise ValueError(f"k_cache holds {k_cache.shape[0]} sequences, but q has {batch}.")
    return torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]


def _lengths(q: Tensor, before: int | Tensor | None, added: int, capacity: int) -> Tensor:
    if isinstance(before, Tensor):
        _check_each("cache_seqlens", before, q.shape[0])
        return before + added if added else before
    before = capacity if before is None else before
    if not 0 <= before <= capacity - added:
        raise ValueError(
            f"cache_seqlens is {before}, but must be from 0 to {capacity - added}: the cache holds "
            f"{capacity} tokens of a sequence, and {added} are new."
        )
    return q.new_full(q.shape[:1], before + added, dtype=torch.int32)


def _splitting(num_splits: int, q: Tensor, k_cache: Tensor) -> dict[str, Any]:
    if not 0 <= num_splits <= _MOST_SPLITS:
        raise ValueError(f"num_splits is {num_splits}, but must be from 0 to {_MOST_SPLITS}.")
    if num_splits <= 1:
        return {"batch_invariant": True} if num_splits else {}
    # A tile that fits every target and head size.
    rows = 16 if q.shape[1] * q.shape[2] <= 16 * k_cache.shape[2] else 64
    keys = 32 if q.shape[3] * q.element_size() <= 512 else 16
    return {"config": f"tile={rows}x{keys} stages=1 part=128 pack=yes splits={num_splits}"}
