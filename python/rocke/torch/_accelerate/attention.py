"""Switching a built model to the attention of `register_attention`."""

import sys
from functools import cache
from typing import Any

from torch import nn

from rocke.torch._accelerate.changes import Changes
from rocke.torch._accelerate.probes import methods_naming
from rocke.torch._model_masks import why_not_switchable
from rocke.torch._registries import why_unknown_attention
from rocke.torch._transformers import register_attention

_NAME = "rocke"


def is_attention(module: nn.Module) -> bool:
    """Whether it calls Transformers' attention interface."""
    kind: Any = type(module)
    return _calls_interface(kind)


@cache
def _calls_interface(kind: Any) -> bool:
    if issubclass(
        kind, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    ):
        return False
    return bool(methods_naming(kind, frozenset(["ALL_ATTENTION_FUNCTIONS"])))


def take(model: nn.Module, changes: Changes) -> dict[nn.Module, str]:
    """Gives the reason for each attention layer that stays."""
    layers = [each for each in model.modules() if is_attention(each)]
    if not layers:
        return {}
    # A configuration's name chooses both the masks and the layers, so all its holders go together.
    configs: dict[int, Any] = {}
    refusals: dict[int, str] = {}

    def walk(module: nn.Module, refusal: str | None) -> None:
        if hasattr(module, "_can_set_attn_implementation"):
            refusal = why_not_switchable(module)
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            configs[id(config)] = config
            own = refusal or why_unknown_attention(config)
            own = own or (_withholds_mask(module) if is_attention(module) else None)
            if own is not None:
                refusals.setdefault(id(config), own)
        for child in module.children():
            walk(child, refusal)

    walk(model, "accelerate was not given the model that builds its mask")
    for key, config in configs.items():
        if key not in refusals and config._attn_implementation != _NAME:
            changes.register(_register)
            changes.set(config, "_attn_implementation_internal", _NAME)
    kept = {}
    for layer in layers:
        key = id(vars(layer).get("config"))
        if key in refusals or key not in configs:
            kept[layer] = refusals.get(key, "it has no configuration to name an implementation")
        elif not is_on_rocke(layer):
            changes.set(layer, "_rocke_falls_back", True)
    return kept


def is_on_rocke(layer: Any) -> bool:
    return "_rocke_falls_back" in vars(layer) and layer.config._attn_implementation == _NAME


def _withholds_mask(layer: Any) -> str | None:
    if hasattr(getattr(layer, "indexer", None), "block_size"):
        return "it gives its choice of blocks without the padding"
    return None


def _register() -> None:
    if _NAME not in sys.modules["transformers"].AttentionInterface():  # the user's may ignore more
        register_attention(_NAME)
