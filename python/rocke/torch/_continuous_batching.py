"""Transformers' continuous batching, `generate_batch`, on the paged kernels.

Its manager has no hook for a new attention. It takes one whose name has "flash" in it to need no
mask, and to be fit for a captured graph. So a model has such a name while a manager runs it.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocke import ops
from rocke.torch._attention import attention
from rocke.torch._library import device_for
from rocke.torch._operations import call

SUFFIX = "_paged_flash"

_PACKAGE = "transformers.generation.continuous_batching"
_FULL, _SLIDING = "full_attention", "sliding_attention"
_names: set[str] = set()


class Step(NamedTuple):
    """One layer's part in a step. With no `caches`, the keys and values were gathered already."""

    starts_k: Tensor
    window: int | None = None
    new: tuple[Tensor, ...] = ()  # the keys and values that the layer gave the cache
    caches: tuple[Tensor, ...] = ()  # [pages, page_size, heads, dim]
    table: Any = None  # with `slots`, it is flat and a page is a token
    slots: Tensor | None = None


def register_batching(name: str) -> bool:
    """Lets a manager take models with this attention. Gives whether it leaves out masks itself."""
    if not _names and find_spec(f"{_PACKAGE}.initialization") is not None:
        manager = import_module(f"{_PACKAGE}.continuous_api").ContinuousBatchingManager
        setup = import_module(f"{_PACKAGE}.initialization")
        _wrap(manager, "switch_to_cb_friendly_attn", _switch)
        _wrap(setup, "ensure_block_table_is_available", _allow_block_table)
        _wrap(setup, "ensure_decode_fast_path_is_available", _allow_block_table)
        _wrap(import_module(f"{_PACKAGE}.cache").PagedAttentionCache, "update", _update)
    _names.add(name + SUFFIX)
    return hasattr(import_module("transformers.masking_utils"), "PagedAttentionCache")


def _wrap(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    if (theirs := getattr(owner, name, None)) is not None:
        wrapper = wraps(theirs, updated=())(lambda *args, **more: ours(theirs, *args, **more))
        setattr(owner, name, wrapper)


def _switch(theirs: Any, manager: Any, model: Any, *args: Any, **keywords: Any) -> None:
    name = model.config._attn_implementation
    if f"{name}{SUFFIX}" in _names:
        for config in (model.config, model.config.get_text_config()):
            config._attn_implementation_internal = name + SUFFIX
        manager._original_attn_impl = name
    elif name not in _names:
        theirs(manager, model, *args, **keywords)


def _allow_block_table(theirs: Any, config: Any, *args: Any, **keywords: Any) -> None:
    """Transformers allows one only with flash-attention. Its windows and latents never have one."""
    each = _SLIDING if getattr(config, "sliding_window", None) else _FULL
    kinds = set(getattr(config, "layer_types", None) or [each])
    plain = kinds == {_FULL} and not hasattr(config, "kv_lora_rank")
    if config._attn_implementation not in _names or not plain:
        theirs(config, *args, **keywords)


def _update(theirs: Any, cache: Any, *args: Any, **keywords: Any) -> Any:
    """In later releases a layer updates the cache itself. The write waits for the attention."""
    if cache.config._attn_implementation not in _names or not hasattr(cache, "layer_to_allocator"):
        return theirs(cache, *args, **keywords)
    given = dict(zip(("key_states", "value_states", "layer_idx", "kwargs"), args), **keywords)
    new, layer, step = (
        (given["key_states"], given["value_states"]),
        given["layer_idx"],
        given["kwargs"],
    )
    allocator = cache.layer_to_allocator[layer]
    starts = step["cu_seq_lens_k"][allocator.layer_type]
    if allocator.layer_type != _FULL or not allocator.supports_block_table:
        step["rocke_step"] = Step(starts, getattr(allocator, "sliding_window", None))
        return theirs(cache, *args, **keywords)
    caches = allocator.get_cache_for_block_table(layer)
    found = _paged_step(step, allocator.index, starts, new, caches)
    if found.slots is None:
        # The two caches are one array, a page apart. Every other page of each is disjoint.
        found = found._replace(caches=tuple(each[::2] for each in caches), table=found.table // 2)
    step["rocke_step"] = found
    return new


def _paged_step(
    given: dict[str, Any], group: int, starts: Tensor, new: tuple[Tensor, ...], caches: Any
) -> Step:
    if given.get("block_table") is not None:
        return Step(starts, None, new, tuple(caches), given["block_table"][group])
    rows = tuple(each.flatten(0, 1)[:, None] for each in caches)
    return Step(starts, None, new, rows, given["read_index"][group], given["write_index"][group])


def find_step(module: Any, key: Tensor, value: Tensor, given: dict[str, Any]) -> Any:
    """The step, keys and values, or None if no manager made this call. Takes its keywords."""
    step = given.get("rocke_step")
    cache: Any = given.get("cache")
    if step is None and hasattr(cache, "layer_index_to_group_indices"):
        group, index = cache.layer_index_to_group_indices[layer := module.layer_idx]
        window = cache.sliding_windows[layer]  # 1 stands for none
        starts = given["cu_seq_lens_k"]
        starts = starts[_FULL if window == 1 else _SLIDING] if isinstance(starts, dict) else starts
        if window == 1:
            pools = (cache.key_cache[index], cache.value_cache[index])
            caches = [each.unflatten(0, (-1, cache.block_size)) for each in pools]
            step = _paged_step(given, group, starts, (key, value), caches)
        else:
            step = Step(starts, window)
            rows = cache.update(key, value, layer, given["read_index"], given["write_index"])
            key, value = (each.transpose(0, 1)[None] for each in rows)
    if step is None:
        return None
    for name in (
        *("rocke_step", "cu_seq_lens_k", "block_table", "read_index", "write_index"),
        *("max_seqlen_q", "max_seqlen_k", "logits_indices", "logits_processor_args"),
    ):
        given.pop(name, None)
    return step, key, value


def attend_in_step(
    step: Step, query: Tensor, key: Tensor, value: Tensor, starts_q: Tensor, **options: Any
) -> Tensor:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
    if step.new and (key is not step.new[0] or value is not step.new[1]):
        raise ValueError(
            "rocke's attention was given other keys or values than the layer put in the paged "
            'cache. For generate_batch, use attn_implementation="sdpa".'
        )
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    if step.slots is not None:
        for rows, cache in zip((k, v), step.caches):  # one by one, since the two may overlap
            ops.write_kv(rows, None, cache, None, step.slots, device=device_for(rows))
    if step.table is None or step.table.numel() == 0:  # the second, if nothing is read back
        window = None if step.window is None else step.window - 1, 0
        lengths = {"cu_seqlens_q": starts_q, "cu_seqlens_k": step.starts_k}
        out = attention(q, k, v, window=window, **lengths, **options)
        # The rows that pad a step belong to no sequence, and later layers still read them.
        tokens = torch.arange(len(q), device=q.device)[:, None, None]
        return out.where(tokens < starts_q[-1], 0)[None]
    tensors = {
        "q": q, "k_cache": step.caches[0], "v_cache": step.caches[1], "block_table": step.table,
        "cu_seqlens_q": starts_q, "seqlens_k": step.starts_k.diff(), "sinks": options.pop("sinks"),
    }  # fmt: skip
    op = "append_attention" if step.slots is None else "paged_attention"
    tensors |= {"k": k, "v": v} if step.slots is None else {"kv_indptr": step.starts_k}
    return call(op, tensors | options | {"causal": True}, *tensors.values())[0][None]
