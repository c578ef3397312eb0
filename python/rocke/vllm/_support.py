"""Which GPUs the plug-in takes, and its lines in vLLM's log."""

from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

from rocke import _native

logger = init_logger("vllm.rocke")  # only the loggers under vLLM's have its handlers
# vLLM sets its log up after it loads plug-ins, so what is said then waits for the first layer.
opening_lines: list[str] = []

NEVER_TAKEN = (
    "embeddings",
    "rotary embedding",
    "routing",
    "experts of integers or 4-bit floats",
    "sampling",
    "layers whose class is a model's own",
)


def unsupported_device() -> str | None:
    """Why rocke cannot run here. This opens no GPU, so vLLM can still fork."""
    if current_platform.is_cpu():  # such tensors go to rocke's default device
        return None
    if current_platform.is_rocm():
        from vllm.platforms.rocm import _GCN_ARCH

        arch = _GCN_ARCH.partition(":")[0]
    elif current_platform.is_cuda():
        arch = f"sm_{current_platform.get_device_capability().to_int()}"
    else:
        arch = current_platform.device_name
    known = _native.known_arches()
    if arch in known or f"{arch}a" in known:
        return None
    return f"rocke has no kernels for {arch}, only for {', '.join(known)}"


def takes(what: str, reason: str | None = None) -> bool:
    """Whether there is no `reason` to leave this to vLLM. The log says either once."""
    for line in opening_lines:
        logger.info_once(line)
    if reason is None:
        logger.info_once("rocke takes %s.", what)
    else:
        logger.info_once("rocke leaves %s to vLLM: %s.", what, reason)
    return reason is None


def replace_class(theirs: Any, ours: Any) -> None:
    """From now on, constructing vLLM's layer gives our subclass of it."""
    from vllm.model_executor.custom_op import maybe_get_oot_by_class

    if (other := maybe_get_oot_by_class(theirs)) is not theirs:
        opening_lines.append(f"rocke leaves {theirs.__name__} to {other.__module__}.")
        return
    theirs.register_oot(ours)
    del ours.name  # vLLM's options, such as custom_ops, go by the name that it inherits
