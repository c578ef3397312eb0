"""The masks that Transformers builds for rocke's attention, and the models that never call it.

A causal mask is left out only where that can mean one thing. Anywhere else it is built, since a
model may compute with it, and is marked with its structure, so that the kernel need not read it.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rocke.torch._mask_structure import Structure, find_structure, for_any_padding

# In some releases these build no mask unless they are given one, and eager attention then sees
# later tokens. That must not pass for a mask that rocke left out.
_FORGETFUL = ("moshi", "moshi_depth", "kyutai_speech_to_text")

_names: set[str] = set()
_supports: dict[type, tuple[str, bool]] = {}


def register_masks(name: str) -> None:
    transformers = import_module("transformers")
    for function in (_support, _ignores_padded_rows):  # as a decorator, it would import Dynamo
        torch.compiler.assume_constant_result(function)
    masks = transformers.AttentionMaskInterface()
    boolean, masking = masks["sdpa"], import_module("transformers.masking_utils")
    is_tracing = import_module("transformers.utils.import_utils").is_tracing

    def make(*args: Any, **keywords: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        # An inference tensor does not count the writes to it, and a write must void the mark.
        with nullcontext() if compiling else torch.inference_mode(False):
            kind = type(keywords.get("config"))
            support, skips = _support(kind), keywords.get("allow_is_causal_skip", True)
            eager = {"allow_is_causal_skip": False} if support in ("eager", "unknown") else {}
            seen = boolean(*args, **keywords | eager)
            if seen is None and skips and not eager:
                if support == "flash" and _may_leave_out(**keywords):
                    return None
                never = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
                seen = boolean(*args, **keywords | never)
            if seen is None:
                return None
            mask = seen
            if support != "flash":
                zero = seen.new_zeros((), dtype=keywords.get("dtype", torch.float32))
                mask = zero.where(seen, torch.finfo(zero.dtype).min)
            if seen.shape[2] < seen.shape[3]:
                mask = mask.contiguous()  # or generate() would make a copy, which has no mark
            if not args:
                waits = not (is_tracing(seen) or seen.is_meta)
                found = find_structure(seen, keywords, masking, waits, _ignores_padded_rows(kind))
                mask._rocke_structure = found
                mask._rocke_version = mask._version if waits else None
            return mask

    # Without a mask function of its name, an implementation is never told of padding.
    masks.register(name, make)
    if not _names:
        base = transformers.PreTrainedModel
        base.get_correct_attn_implementation = _admitting(base.get_correct_attn_implementation)
    _names.add(name)


def structure_of(mask: Tensor, query: Tensor, key: Tensor) -> Structure | None:
    """A mask that a model derives from a marked one is another object, and has no mark."""
    found: Structure | None = getattr(mask, "_rocke_structure", None)
    if found is None or mask.shape != (key.shape[0], 1, query.shape[2], key.shape[2]):
        return None
    if mask._rocke_version is None:  # it is made within the graph
        return found
    if not torch.compiler.is_compiling() and mask._rocke_version != mask._version:
        return None
    return for_any_padding(found, mask) if is_in_graph(mask) else found


def is_in_graph(tensor: Tensor) -> bool:
    """Whether the calls on it are being compiled or captured, and so cannot wait for its values."""
    if torch.compiler.is_compiling():
        return True
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def is_causal_without_mask(module: Any) -> bool | None:
    """What the lack of a mask means to this layer. None if eager attention and sdpa disagree."""
    config = getattr(module, "config", None)
    # With no layer to ask, the interface's default holds.
    causal = getattr(module, "is_causal", module is None) and getattr(config, "is_causal", True)
    support = _support(type(config))
    if not causal or support == "eager":
        return False
    return None if support == "sdpa" else True


def as_eager_adds_it(mask: Tensor, module: Any) -> Tensor:
    """Eager attention's lowest number swamps the scores, so a hidden row gives the values' mean.

    In the kernel's float32 sum, float16's does not. Only some models read such rows of padding.
    """
    if mask.dtype != torch.float16 or _support(type(getattr(module, "config", None))) == "flash":
        return mask
    hidden = mask == torch.finfo(torch.float16).min
    return mask.float().masked_fill(hidden, torch.finfo(torch.float32).min)


def _may_leave_out(config: Any, q_length: int, kv_length: int, **keywords: Any) -> bool:
    """Whether the layers' `is_causal` and sizes will say just what the mask does."""
    # Some layers pass on this window even though their mask has none.
    window = getattr(config, "sliding_window", None)
    if isinstance(window, int) and 0 < window < kv_length:
        return False
    return q_length == 1 or (
        q_length == kv_length
        # Only a plain decoder's layers are sure to be marked causal when their mask is.
        and hasattr(config, "use_cache")
        and not getattr(config, "use_bidirectional_attention", False)
        # Layers that share a cache may be given only the last queries, and those rows of the mask.
        and not getattr(config, "num_kv_shared_layers", 0)
    )


def _support(config: Any) -> str:
    """The least that models of this configuration need of a mask, by the attention they support.

    "eager": they may add it to scores of their own, so it is always there and of floats.
    "sdpa": they may build on it or read its rows of padding, so it is as eager's, but marked.
    "flash": they only hand it on, so it is of booleans, or left out.
    "unknown": no model has this configuration.
    """
    return _known_support(config)[0]


def _ignores_padded_rows(config: Any) -> bool:
    """Flash attention gives zeros for a query that sees no key, so its models allow that."""
    return _known_support(config)[1]


def _known_support(config: Any) -> tuple[str, bool]:
    if config not in _supports:
        _supports[config] = _find_support(config)
    return _supports[config]


def _find_support(config: Any) -> tuple[str, bool]:
    transformers = import_module("transformers")
    classes = transformers.PreTrainedModel.__subclasses__()
    for each in classes:
        classes += each.__subclasses__()
    for kind in config.__mro__:
        models = [each for each in classes if each.config_class is kind]
        if not models or kind is transformers.PreTrainedConfig:
            continue
        ours = all(each._can_set_attn_implementation() for each in models)
        flash = any(each._supports_flash_attn for each in models)
        flash = flash and kind.model_type not in _FORGETFUL
        if not ours or not any(each._supports_sdpa for each in models):
            return "eager", flash
        return "flash" if flash else "sdpa", flash
    return "unknown", False


def _admitting(choose: Callable[..., str]) -> Callable[..., str]:
    """Every model calls `choose` before it builds its layers. Transformers has no hook there."""

    @wraps(choose)
    def admit(model: Any, *args: Any, **keywords: Any) -> str:
        name = choose(model, *args, **keywords)
        if name in _names:
            tables = _tables_of_layers(type(model))
            for table in tables:
                table.setdefault(name, table["eager"])
            ours = model._can_set_attn_implementation()
            if tables or not ours:
                warnings.warn(
                    f"{'some layers of ' * ours}models of {type(model.config).__name__} compute "
                    "their own attention, so it stays PyTorch's.",
                    stacklevel=1,
                )
        return name

    return admit


def why_not_switchable(model: Any) -> str | None:
    """Why a model that is built already cannot take another name for its attention."""
    if not model._can_set_attn_implementation():
        return "its model does not call Transformers' attention interface"
    if _tables_of_layers(type(model)):
        return "its model chose its layers by the name of their attention"
    if getattr(model.config, "output_attentions", False):
        return "its configuration asks for output_attentions"
    if model.config.model_type in _FORGETFUL:
        return "its model may give it no mask"
    return None


def _tables_of_layers(model: type) -> list[dict[str, type]]:
    """Older models look up the class of their attention layer by the implementation's name."""
    modules = {sys.modules.get(base.__module__) for base in model.__mro__}
    return [
        value
        for module in filter(None, modules)
        for value in vars(module).values()
        if type(value) is dict and isinstance(value.get("eager"), type)
    ]
