"""Attention over a paged cache in Transformers' interface, for tokens packed as [1, tokens].

No mask is built. The model is handed a stand-in for each one that it asks for, and a layer that
passes it on unchanged gets the window that the mask would have had.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rocke.torch._layers import FLOATS
from rocke.torch._transformers import _INERT

NAME = "rocke_generate"
PAGE = 32  # tokens


@dataclass
class Paging:
    """The tensors that all layers share, and what their masks turned out to be."""

    table: Tensor
    starts: Tensor
    lengths: Tensor
    chunk: int | None = None  # of chunked attention, which is causal within its first chunk
    has_windows: bool = False
    masks: list[tuple[Tensor, Any, int | None]] = field(default_factory=list)


_paging: ContextVar[Paging] = ContextVar("paging")


@contextmanager
def paged(paging: Paging) -> Iterator[None]:
    transformers = import_module("transformers")
    transformers.AttentionInterface.register(NAME, _attend)
    transformers.AttentionMaskInterface.register(NAME, _stand_in)
    token = _paging.set(paging)
    try:
        yield
    finally:
        _paging.reset(token)


def _stand_in(
    q_length: int, kv_length: int, mask_function: Any, local_size: int | None = None, **others: Any
) -> Tensor:
    paging = _paging.get()
    mask = paging.table.new_zeros((), dtype=others.get("dtype")).expand(1, 1, q_length, kv_length)
    paging.masks.append((mask, mask_function, local_size))
    return mask


def _is_all_of(given: Any, mask: Tensor) -> bool:
    """A model may slice its mask, and keep everything."""
    same = given is mask or getattr(given, "_base", None) is mask._base
    return same and given.shape == mask.shape and not mask._version


def _is_same(given: Any, known: Any) -> bool:
    """Whether two functions have the same code and close over the same values."""
    if isinstance(known, tuple):
        alike = isinstance(given, tuple) and len(given) == len(known)
        return alike and all(map(_is_same, given, known))
    if not hasattr(known, "__code__"):
        return known is ... or (type(given) is type(known) and given == known)
    if getattr(given, "__code__", None) is not known.__code__:
        return False
    cells = zip(given.__closure__ or (), known.__closure__ or ())
    return all(_is_same(ours.cell_contents, theirs.cell_contents) for ours, theirs in cells)


def _window(paging: Paging, layer: str, mask: Any) -> list[int] | None:
    made = [each[1:] for each in paging.masks if _is_all_of(mask, each[0])]
    if not made:
        kind = "no mask" if mask is None else "a mask of its own"
        raise NotImplementedError(f"{layer} attends with {kind}, so it may not be causal")
    function, size = made[0]
    masking = import_module("transformers.masking_utils")
    if function is masking.causal_mask_function:
        return None
    if size and _is_same(function, masking.sliding_window_causal_mask_function(size)):
        paging.has_windows = True
        return [size - 1, 0]
    if size and _is_same(function, masking.chunked_causal_mask_function(size, ...)):
        paging.chunk = min(size, paging.chunk or size)
        return None
    raise NotImplementedError(
        f"the mask of {layer} is neither causal nor a sliding window; it may be bidirectional"
    )


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and gives [1, tokens, heads, dim]."""
    paging, layer = _paging.get(), type(module).__name__
    # The mask says what the first two do, as it does to eager attention.
    harmless = ("is_causal", "sliding_window", "deterministic", *_INERT)
    for name, given in others.items():
        if given is not None and given is not False and name not in harmless:
            raise NotImplementedError(f"{layer} passes {name} to its attention")
    if dropout:
        raise NotImplementedError(f"{layer} has dropout in training mode; call model.eval()")
    if value.dtype not in FLOATS:
        raise NotImplementedError(f"{layer} attends in {value.dtype}")
    window = _window(paging, layer, attention_mask)
    if query.shape[0] != 1 or not query.shape[2] == key.shape[2] == attention_mask.shape[2]:
        raise NotImplementedError(f"{layer} does not have one query and one key for each token")
    q, k, v = (each.to(value.dtype)[0].transpose(0, 1) for each in (query, key, value))
    caches = [each.new_empty(2, PAGE, *each.shape[1:]) for each in (k, v)]
    out = torch.ops.rocke.append_attention.default(
        q=q,
        k=k,
        v=v,
        k_cache=caches[0],
        v_cache=caches[1],
        block_table=paging.table,
        cu_seqlens_q=paging.starts,
        seqlens_k=paging.lengths,
        sinks=s_aux,
        causal=True,
        window=window,
        scale=scaling,
        softcap=softcap,
    )
    return (out[0] if isinstance(out, tuple) else out)[None], None
