"""Attention and its gradients."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from rocke.torch._gradients import Wanted
from rocke.torch._library import autocast, check_constant
from rocke.torch._operations import call, gradient, when_recording

_FORWARD_ONLY = ("q_scale", "k_scale", "v_scale", "q_factor", "k_factor", "v_factor", "quantize_q")
_TERMS = ("bias", "alibi_slopes", "sinks")
SEEDS = 2**62  # how many a call of dropout draws from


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
    dropout: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """`rocke.ops.attention`, on [batch, seq, heads, dim], with a gradient for every float.

    With `dropout`, each call draws a seed from PyTorch's generator for the tensors' device.
    """
    check_constant("scale", scale)
    check_constant("softcap", softcap)
    check_constant("dropout", dropout)
    q, k, v = autocast(q, k, v)
    tensors = {"q": q, "k": k, "v": v, "bias": bias, "alibi_slopes": alibi_slopes, "sinks": sinks}
    tensors |= {"block_mask": block_mask, "key_ranges": key_ranges, "seeds": new_seed(q, dropout)}
    tensors |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options = {
        "causal": causal,
        "window": None if window is None else [-1 if side is None else side for side in window],
        "scale": scale,
        "softcap": softcap,
        "block_size": [block_size] * 2 if isinstance(block_size, int) else block_size,
        "dropout": dropout or None,
        "return_lse": return_lse,
    }
    out, lse = call("attention", tensors | options, *tensors.values())
    return (out, lse) if return_lse else out


def new_seed(like: Tensor, dropout: float) -> Tensor | None:
    """It stays on the device, so PyTorch repeats it under a checkpoint and renews it in a graph."""
    return torch.randint(SEEDS, (1,), device=like.device) if dropout else None


@when_recording("attention")
def _keeping_lse(given: dict[str, Any]) -> Any:
    if given.get("return_lse"):
        return NotImplemented
    return torch.ops.rocke.attention.default(**given | {"return_lse": True})[0], None


@gradient("attention", regardless=["return_lse", "batch_invariant", "out_dtype"])
def _backward(
    grad_out: Tensor | None, grad_lse: Tensor | None, wanted: Wanted, **given: Any
) -> dict[str, Tensor]:
    for name in _FORWARD_ONLY:
        if (value := given.pop(name)) is not None and value is not False:
            raise NotImplementedError(f"rocke::attention has no gradient with {name}.")
    if any(given[name].dtype != given["out"].dtype for name in "qkv"):
        raise NotImplementedError("rocke::attention has no gradient with a q, k or v of 8 bits.")
    return gradients(grad_out, grad_lse, wanted, given)


def gradients(
    dout: Tensor | None,
    dlse: Tensor | None,
    wanted: Collection[str],
    given: dict[str, Any],
    deterministic: bool = False,
) -> dict[str, Tensor]:
    """`given` has the arguments of the forward call, and its `out` and `lse`."""
    if dout is None:
        dout = torch.zeros_like(given["out"])
    elif dout.stride(-1) != 1 or 0 in dout.stride():  # the kernels would be slow to read it
        dout = dout.contiguous()
    given = {key: each for key, each in given.items() if each is not None}
    given |= {"dout": dout, "dlse": dlse}
    found = {
        name: torch.ops.rocke.attention_bias_backward.default(**given, of=name)
        for name in _TERMS
        if name in wanted
    }
    if any(name in wanted for name in "qkv"):
        ordered = deterministic or torch.are_deterministic_algorithms_enabled()
        made = torch.ops.rocke.attention_backward.default(**given, deterministic=ordered)
        found |= zip("qkv", made)
    return found
