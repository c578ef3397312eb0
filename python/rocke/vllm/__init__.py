"""rocke inside vLLM. docs/vllm.md is the manual.

vLLM calls `register` in each of its processes, whether or not its user wants rocke. So this module
imports neither rocke's kernels nor vLLM's layers until they are asked for.
"""

import os
from typing import Any

from rocke._lazy import load

__all__ = ["register"]

_RELEASE = "0.36"
_SWITCH = "VLLM_ROCKE"
# The module and the function that put each part in place.
_PARTS = {
    "linear": ("_layers", "replace_linear_layers"),
    "quantized": ("_quantized", "add_kernels"),
    "norm": ("_norms", "replace_norms"),
    "activation": ("_layers", "replace_activations"),
    "experts": ("_experts", "replace_experts"),
}
_installed: set[str] = set()


def register() -> None:
    """Offers the attention back end ROCKE, and installs the parts that VLLM_ROCKE names."""
    import vllm

    parts = _chosen_parts()
    if not vllm.__version__.startswith(f"{_RELEASE}."):
        if parts:
            raise RuntimeError(
                f"{_SWITCH} is set, but rocke's plug-in is for vLLM {_RELEASE}, and this is "
                f"{vllm.__version__}. Unset it, or run: pip install 'rocke[vllm]'"
            )
        return
    _attention_backend()
    if not parts:
        return
    support = load("rocke.vllm._support")
    if reason := support.unsupported_device():
        raise RuntimeError(f"{_SWITCH} is set, but {reason}. Unset it.")
    # vLLM hashes these into the key of its compiled graphs, and hands them to remote workers.
    vllm.envs.environment_variables[_SWITCH] = lambda: ",".join(parts)
    for part in parts:
        if part not in _installed:
            module, function = _PARTS[part]
            getattr(load(f"rocke.vllm.{module}"), function)()
            _installed.add(part)
    kept = ", ".join([*(part for part in _PARTS if part not in parts), *support.NEVER_TAKEN])
    support.opening_lines.append(f"rocke is on for: {', '.join(parts)}. vLLM keeps: {kept}.")


def _chosen_parts() -> list[str]:
    text = os.environ.get(_SWITCH, "").strip().lower()
    if text in ("1", "all"):
        return list(_PARTS)
    names = set() if text == "0" else {name.strip() for name in text.split(",")} - {""}
    if unknown := names - _PARTS.keys():
        raise ValueError(
            f"{_SWITCH} names {min(unknown)!r}, but is 0, 1, or a list of {', '.join(_PARTS)}."
        )
    return [part for part in _PARTS if part in names]


def _attention_backend() -> Any:
    """The member ROCKE of vLLM's enumeration, which this adds if it is missing."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if "ROCKE" not in AttentionBackendEnum.__members__:
        register_backend("ROCKE", "rocke.vllm._attention.RockeAttentionBackend")
        # A spawned process unpickles its configuration before it loads any plug-in.
        AttentionBackendEnum.ROCKE.__reduce_ex__ = lambda protocol: (_attention_backend, ())
    return AttentionBackendEnum.ROCKE
