"""Which names in Transformers' registries stand for a user's own code, which may do anything."""

import sys
from functools import partial
from typing import Any

_ATTENTION = {
    "modeling_utils": "ALL_ATTENTION_FUNCTIONS",
    "masking_utils": "ALL_MASK_ATTENTION_FUNCTIONS",
}
_EXPERTS = {
    "integrations.moe": "ALL_EXPERTS_FUNCTIONS",
    "integrations.finegrained_fp8": "ALL_FP8_EXPERTS_FUNCTIONS",
}


def why_unknown_attention(config: Any) -> str | None:
    return _why_unknown("attn_implementation", config._attn_implementation, _ATTENTION)


def why_unknown_experts(config: Any) -> str | None:
    return _why_unknown("experts_implementation", config._experts_implementation, _EXPERTS)


def _why_unknown(setting: str, name: str | None, registries: dict[str, str]) -> str | None:
    for module, registry in registries.items():
        function = getattr(sys.modules.get(f"transformers.{module}"), registry, {}).get(name)
        while isinstance(function, partial):
            function = function.func
        home = getattr(function, "__module__", None) or ""
        if function is not None and not home.startswith(("transformers.", "rocke.")):
            return f"its {setting}, {name!r}, is code that rocke does not know"
    return None
