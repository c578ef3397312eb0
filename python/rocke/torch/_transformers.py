"""rocke's attention as an attention implementation of Hugging Face Transformers."""

from collections.abc import Collection
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rocke.torch._attention import attention
from rocke.torch._continuous_batching import SUFFIX, attend_in_step, find_step, register_batching
from rocke.torch._layers import FLOATS
from rocke.torch._mask_structure import Structure
from rocke.torch._model_masks import (
    as_eager_adds_it,
    is_causal_without_mask,
    is_in_graph,
    register_masks,
    structure_of,
)
from rocke.torch._plain_attention import needs_pytorch, plain_attention

# Models hand each layer whatever keywords they were given. These are meant for other layers, or
# have had their effect on the queries, the keys and the mask already.
_INERT = frozenset((
    # What the model returns, and its loss.
    "debug_io", "debug_io_dir", "do_pooling", "labels", "logits_to_keep", "num_items_in_batch",
    "output_hidden_states", "output_router_logits", "prune_layers", "return_dict", "return_loss",
    "shift_labels", "skip_logits",
    # Positions and caches.
    "cache", "cache_params", "cache_position", "max_length_k", "max_length_q", "past_key_values",
    "position_embeddings", "position_ids", "rope_deltas", "seq_idx", "shared_kv_states",
    "use_cache",
    # What tokenizers and processors give, and the inputs of a model's other parts.
    "cross_attention_gate", "decoder_attention_mask", "decoder_input_ids", "decoder_inputs_embeds",
    "decoder_position_ids", "encoder_attention_mask", "encoder_hidden_states", "encoder_outputs",
    "grid_thw", "image_attention_mask", "image_grid_thw", "image_position_ids", "image_sizes",
    "input_features", "input_features_mask", "input_ids", "input_values", "inputs_embeds",
    "interpolate_pos_encoding", "length", "mm_token_type_ids", "offset_mapping",
    "pixel_attention_mask", "pixel_values", "pixel_values_videos", "second_per_grid_ts",
    "spatial_shapes", "special_tokens_mask", "token_type_ids", "video_grid_thw",
    "vision_feature_layer", "vision_feature_select_strategy",
))  # fmt: skip
_WAY_OUT = 'Use attn_implementation="eager".'


def register_attention(name: str = "rocke", *, ignore: Collection[str] = ()) -> str:
    """Lets a model take `attn_implementation=name`, and gives the name.

    Args:
        ignore: keywords of your own that reach the attention layers and mean nothing to them. Any
            other that rocke does not know is refused.
    """
    inert = _INERT.union([ignore] if isinstance(ignore, str) else ignore)
    interface = import_module("transformers").AttentionInterface
    interface.register(name, partial(_attend, inert))
    register_masks(name)
    if masked := register_batching(name):
        register_masks(name + SUFFIX)
    interface.register(name + SUFFIX, partial(_attend_in_batch, inert, masked))
    return name


def _attend_in_batch(
    inert: frozenset[str],
    masked: bool,
    /,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **given: Any,
) -> tuple[Tensor, Tensor | None]:
    """The attention while a manager of continuous batching has the model."""
    if (found := find_step(module, key, value, given)) is None:
        if masked:
            return _attend(inert, module, query, key, value, attention_mask, **given)
        raise ValueError(
            "rocke's attention was called outside continuous batching while a manager has the "
            "model, and so has no mask. Stop the manager first."
        )
    step, key, value = found
    names = {"scaling": "scale", "softcap": "softcap", "s_aux": "sinks"}
    options = {ours: given.pop(theirs, None) for theirs, ours in names.items()}
    starts = given.pop("cu_seq_lens_q")
    flags = {"dropout": given.pop("dropout", None) or None}
    flags["is_causal=False"] = given.pop("is_causal", None) is False or None
    given.pop("sliding_window", None)  # the cache has applied its own
    for name, setting in (given | flags).items():
        if setting is not None and name not in inert:
            raise ValueError(f"rocke's attention does not take {name} in continuous batching.")
    return attend_in_step(step, query, key, value, starts, **options), None


def _attend(
    inert: frozenset[str],
    /,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    *,
    sliding_window: int | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, seq, dim] and gives [batch, seq, heads, dim]."""
    _refuse_unknown(others, inert)
    on_pytorch = getattr(module, "_rocke_falls_back", False) and (
        bool(output_attentions)
        or needs_pytorch(query, key, value, s_aux, position_bias, attention_mask)
    )
    if not on_pytorch:
        _refuse_what_kernels_lack(module, query, output_attentions, deterministic)
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries, the same for the whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    size = 1 if block_indices is None else _block_size(module, attention_mask)
    starts = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        starts = _checked_starts(cu_seq_lens_q, cu_seq_lens_k, query, keys)

    extra = position_bias
    if indices is not None:
        extra = _combine(extra, _selected(indices, heads, keys))
    if block_indices is not None:
        blocks = _selected(block_indices, heads, -(-keys // size))
        extra = _combine(extra, blocks.repeat_interleave(size, -1)[..., :keys])

    # A mask says everything, as it does to eager attention.
    if attention_mask is None:
        window = _window_without_mask(module, is_causal, sliding_window, queries, keys)
        form, bias = Structure(window or (None, None)), None
    else:
        found = None if on_pytorch else structure_of(attention_mask, query, key)
        form = Structure() if found is None else found
        bias = form.bias
        if found is None or form.dense:
            _check_mask(attention_mask)
            bias = as_eager_adds_it(attention_mask, module)
    if form.keys is not None:
        key, value = key[:, :, : form.keys], value[:, :, : form.keys]
        extra = None if extra is None else extra[..., : form.keys]
    bias = _combine(bias, extra)
    if form.starts is not None:  # a start that both have makes a sequence of no tokens
        starts = form.starts if starts is None else torch.cat([starts, form.starts]).sort().values
    dense = on_pytorch or bias is not None or sinks is not None
    if starts is not None and (dense or form.key_ranges is not None):
        bias, starts = _combine(bias, _same_sequence(starts, query)), None

    window = None if form.window == (None, None) else form.window
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout": dropout}
    if on_pytorch:
        logits = [t[:, None, None] if t.ndim == 1 else t for t in (s_aux, sinks) if t is not None]
        options["wants_weights"] = bool(output_attentions)
        return plain_attention(query, key, value, bias, window, logits, **options)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options |= {"window": window, "bias": bias, "sinks": s_aux}
    if starts is not None:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = attention(q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, **options)
        return out.unflatten(0, (batch, queries)), None
    options |= {"key_ranges": form.key_ranges, "block_mask": form.block_mask}
    if sinks is None:
        return attention(q, k, v, **options), None
    # The kernel takes a sink for each head, and these differ by row. A sink only scales its row.
    out, lse = attention(q, k, v, return_lse=True, **options)
    logits = sinks[:, None] if sinks.ndim == 1 else sinks.squeeze(-1)
    return (out * (lse - logits).sigmoid().mT[..., None]).to(out.dtype).contiguous(), None


def _refuse_what_kernels_lack(
    module: Any, query: Tensor, weights: bool | None, deterministic: bool | None
) -> None:
    if query.dtype not in FLOATS:
        raise TypeError(
            f"rocke's attention takes float16, bfloat16 or float32, but {type(module).__name__} "
            f"gave it {query.dtype}. {_WAY_OUT}"
        )
    if weights:
        raise ValueError(
            f"rocke's attention never forms the weights, so it has no output_attentions. {_WAY_OUT}"
        )
    if deterministic and query.requires_grad and not torch.are_deterministic_algorithms_enabled():
        raise ValueError(
            "rocke's attention was given deterministic=True, but its gradients follow PyTorch's "
            "setting. Call torch.use_deterministic_algorithms(True)."
        )


def _refuse_unknown(keywords: dict[str, Any], inert: frozenset[str]) -> None:
    for name, value in keywords.items():
        if value is not None and name not in inert:
            raise ValueError(
                f"rocke's attention does not know the argument {name}, which may change its "
                f"result. {_WAY_OUT} If it cannot, call register_attention(ignore=[{name!r}])."
            )


def _check_mask(mask: Any) -> None:
    if not isinstance(mask, Tensor):
        given = f"a {type(mask).__name__}"
    elif mask.is_floating_point() or (mask.dtype == torch.bool and mask.ndim == 4):
        return
    else:
        given = f"{mask.dtype} of shape {tuple(mask.shape)}"
    raise ValueError(
        "rocke's attention takes an attention_mask of floats to add, or of booleans as "
        f"[batch, heads, queries, keys], but was given {given}. {_WAY_OUT}"
    )


def _window_without_mask(
    module: Any, is_causal: bool | None, sliding_window: int | None, queries: int, keys: int
) -> tuple[int | None, int | None] | None:
    if is_causal is None:
        is_causal = is_causal_without_mask(module)
    if is_causal is None and queries > 1:
        raise ValueError(
            f"rocke's attention was given no attention_mask by {type(module).__name__}, which is "
            "marked is_causal, so it is unclear whether a query sees later keys. Pass the model an "
            "attention_mask."
        )
    reach = sliding_window - 1 if sliding_window and sliding_window < max(queries, keys) else None
    if reach is None and (queries == 1 or not is_causal):
        return None
    if queries != keys and not (is_causal and queries == 1):
        raise ValueError(
            f"rocke's attention was given {queries} queries and {keys} keys with "
            f"{'is_causal' if is_causal else 'sliding_window'}, but no attention_mask to say where "
            f"the queries are among the keys. {_WAY_OUT}"
        )
    return reach, 0 if is_causal else reach


def _combine(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """One bias with the effect of two, each of which is booleans or floats to add."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -torch.inf)
    if second.dtype == torch.bool:
        return first.where(second, torch.finfo(first.dtype).min)
    return first + second


def _selected(indices: Tensor, heads: int, count: int) -> Tensor:
    """Booleans from each query's choices, [batch, (groups of heads,) queries, any]. -1 is none."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    places = indices.long().where((indices >= 0) & (indices < count), count)
    chosen = places.new_zeros((*places.shape[:-1], count + 1), dtype=torch.bool)
    chosen = chosen.scatter(-1, places, True)[..., :count]
    groups = chosen.shape[1]
    return chosen if groups == 1 else chosen.repeat_interleave(heads // groups, 1)


def _block_size(module: Any, mask: Tensor | None) -> int:
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None or mask is None:
        lacking = "attention_mask to say which keys are padding" if size else "size of a block"
        raise ValueError(f"rocke's attention was given block_indices, but no {lacking}. {_WAY_OUT}")
    return int(size)


def _checked_starts(starts_q: Any, starts_k: Any, query: Tensor, keys: int) -> Tensor:
    """Where the sequences start that lie end to end in a batch. Only the first layer reads them."""
    batch, _, queries, _ = query.shape
    fit = starts_q is not None and starts_k is not None and queries == keys
    if fit and not is_in_graph(query):
        versions = [None if each.is_inference() else each._version for each in (starts_q, starts_k)]
        case = (batch, queries, id(starts_k), versions)
        if getattr(starts_q, "_rocke_fits", None) != case:
            starts = starts_q.tolist()
            fit = starts == starts_k.tolist() and starts[-1] == batch * queries
            fit = fit and starts == sorted(starts) and starts[0] == 0
            fit = fit and set(starts).issuperset(range(0, batch * queries, queries))
            starts_q._rocke_fits = case if fit else None
    if not fit:
        raise ValueError(
            "rocke's attention takes cu_seq_lens_q and cu_seq_lens_k that are equal and divide "
            f"each row into sequences, but these do not fit {batch} rows of {queries} queries and "
            f"{keys} keys. Leave them out, and mark the sequences by position_ids."
        )
    return starts_q.to(query.device, torch.int32)


def _same_sequence(starts: Tensor, query: Tensor) -> Tensor:
    """Booleans that keep those sequences apart."""
    batch, _, queries, _ = query.shape
    tokens = torch.arange(batch * queries, device=query.device).view(batch, 1, queries)
    sequence = torch.bucketize(tokens, starts.to(tokens), right=True)
    return sequence[..., None] == sequence[..., None, :]
