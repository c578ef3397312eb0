"""rocke's attention as an attention implementation of Hugging Face Transformers."""

import warnings
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rocke.torch._attention import attention

_lean: dict[type, bool] = {}


def register_attention(name: str = "rocke") -> str:
    """Lets a model take `attn_implementation=name`, and gives the name."""
    transformers = import_module("transformers")
    transformers.AttentionInterface.register(name, _attend)
    # Without a mask function of its name, an implementation is never told of padding.
    masks = transformers.AttentionMaskInterface
    masks.register(name, partial(_mask, masks()["sdpa"], masks()["eager"]))
    return name


def _mask(lean: Any, additive: Any, *args: Any, **keywords: Any) -> Any:
    make = lean if _takes_lean_masks(type(keywords.get("config"))) else additive
    return make(*args, **keywords)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_lean_masks(config: type) -> bool:
    """Whether models of this configuration do without a mask that is only causal, or take booleans.

    The others add the mask to their own scores, or work on it, and would then see later tokens.
    """
    if config not in _lean:
        models = [each for each in _model_classes() if each.config_class is config]
        ours = all(each._can_set_attn_implementation() for each in models)
        if not ours:
            warnings.warn(
                f"models of {config.__name__} compute their own attention, so it stays PyTorch's.",
                stacklevel=2,
            )
        _lean[config] = ours and (not models or any(each._supports_sdpa for each in models))
    return _lean[config]


def _model_classes() -> list[Any]:
    found = [import_module("transformers").PreTrainedModel]
    for each in found:
        found += each.__subclasses__()
    return found


def _attend(
    module: torch.nn.Module,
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
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, seq, dim] and gives [batch, seq, heads, dim]."""
    if dropout:
        raise ValueError(
            f"rocke's attention has no dropout, but was asked for {dropout}. "
            "Call model.eval(), or set the model's attention dropout to 0."
        )
    if keywords.get("output_attentions") or keywords.get("head_mask") is not None:
        raise ValueError(
            "rocke's attention never forms the weights, so it has no output_attentions or "
            'head_mask. Use attn_implementation="eager".'
        )
    queries, keys = query.shape[2], key.shape[2]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    is_causal = is_causal and _takes_lean_masks(type(getattr(module, "config", None)))
    window = None
    # A mask says everything. Without one, causal means that the first query is at the first key,
    # and keys past the last query are the empty end of a static cache.
    if attention_mask is None and is_causal and queries > 1:
        keys = min(keys, queries)
        key, value, window = key[:, :, :keys], value[:, :, :keys], (None, queries - keys)

    bias = None if attention_mask is None else attention_mask[..., :keys]
    if position_bias is not None:
        position_bias = position_bias[..., :keys]
        if bias is None:
            bias = position_bias
        elif bias.dtype == torch.bool:
            bias = torch.where(bias, position_bias, -torch.inf)
        else:
            bias = bias + position_bias
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = attention(q, k, v, window=window, scale=scaling, softcap=softcap, bias=bias, sinks=s_aux)
    return out, None
