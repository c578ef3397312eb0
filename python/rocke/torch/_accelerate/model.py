"""Putting all that rocke has a form of on its kernels, in one call."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn

from rocke.torch import _layers
from rocke.torch._accelerate import (
    attention,
    embeddings,
    experts,
    layers,
    linear_attention,
    loss,
    mlp,
    mxfp4,
    quantized,
    rotary,
    weights,
)
from rocke.torch._accelerate.changes import Changes
from rocke.torch._accelerate.result import Acceleration, unwrapped
from rocke.torch._accelerate.table import Row, Table, left_on_pytorch

_PARTS = (
    "attention",
    "experts",
    "linear_attention",
    "quantized",
    "convolutions",
    "norms",
    "linear",
)
# The parts that only training has, in the order in which they are taken.
_TRAINING: dict[str, Callable[[nn.Module, Changes], Iterable[Row]]] = {
    "mlp": mlp.take,
    "rotary": rotary.take,
    "embeddings": embeddings.take,
    "loss": loss.take,
}
_LEFT_OUT = "only= leaves it out"


def accelerate(model: nn.Module, *, only: str | Collection[str] | None = None) -> Acceleration:
    """Runs a model on rocke's kernels, in place. Print the result to see what stays on PyTorch.

    The modules stay the same objects, with the same parameters, hooks and state_dict. The result
    has `undo`, which a with statement calls, and otherwise stands for the model.

    Args:
        only: the parts to take, of "attention", "experts", "linear_attention", "quantized",
            "convolutions", "norms" and "linear", and for training "mlp", "rotary", "embeddings"
            and "loss". By default, all.
    """
    model = unwrapped(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}.")
    known = (*_PARTS, *_TRAINING)
    parts = set(known if only is None else [only] if isinstance(only, str) else only)
    if unknown := parts.difference(known):
        raise ValueError(f"only has {unknown.pop()!r}, but the parts are {', '.join(known)}.")
    changes = Changes()
    try:
        rows = _take(model, parts, changes)
        training = [
            row._replace(detail=f"{row.detail}, but PyTorch where it records a gradient")
            for row in rows
            if row.on_rocke and (row.part == "quantized" or "quantised" in row.detail)
        ]
        for part, take in _TRAINING.items():
            training += take(model, changes) if part in parts else ()
    except BaseException:
        changes.undo(model)
        raise
    changes.attach(model)
    return Acceleration(model, changes, Table(rows, training))


def _take(model: nn.Module, parts: set[str], changes: Changes) -> list[Row]:
    kept = attention.take(model, changes) if "attention" in parts else {}
    if "experts" in parts:
        experts.take([each for each in model.modules() if experts.is_experts(each)], changes)
    if "quantized" in parts:
        kept |= quantized.take(model, changes) | mxfp4.take(model, changes)
    rows: list[Row] = []
    absorbed: set[nn.Module] = set()
    usual = _usual_type(model)
    found: tuple[str, bool, str] | None
    for name, module in model.named_modules():
        if module in absorbed:
            continue
        if attention.is_attention(module):
            ours = attention.is_on_rocke(module)
            found = "attention", ours, "attention" if ours else kept.get(module, _LEFT_OUT)
        elif experts.is_experts(module):
            found = "experts", *(experts.describe(module) or (False, _LEFT_OUT))
            if found[2].startswith("fused_moe") and found[1]:
                absorbed.update(module.children())
        elif _is_left_quantized(module):
            found = "quantized", False, kept.get(module, _LEFT_OUT)
        else:
            found = _take_layer(module, parts, changes, usual) or left_on_pytorch(module)
            if found is not None and found[:2] == ("linear_attention", True):
                absorbed.update(each for each in module.children() if isinstance(each, nn.Conv1d))
        if found is not None:
            rows.append(Row(name, module, *found))
    return rows


def _is_left_quantized(module: nn.Module) -> bool:
    narrow = weights.is_quantized(module) or mxfp4.is_mxfp4(module)
    return narrow and not isinstance(module, _layers.Replaced)


def _take_layer(
    module: Any, parts: set[str], changes: Changes, usual: Any
) -> tuple[str, bool, str] | None:
    """The module's part, whether it is on rocke, and its ops or else the reason."""
    if isinstance(module, _layers.ForTraining):
        return None
    if isinstance(module, loss.Head):
        return "linear", True, "gemm"
    if not isinstance(module, _layers.Replaced):
        part, found = _recognize(module)
        if found is None:
            return None
        if part not in parts or isinstance(found, str):
            return part, False, found if part in parts else _LEFT_OUT
        changes.replace(module, found)
    if isinstance(module, _layers.Swapped):
        op = _layers.OPS[type(module)._rocke_forward]
        part = "linear" if op == "gemm" else "norms"
    else:
        part, op = module._rocke_part, module._rocke_ops
    own = getattr(getattr(module, "weight", None), "dtype", usual)
    if own != usual and part != "quantized":
        op += f" for {str(own).removeprefix('torch.')} input, and PyTorch for any other"
    return part, True, op


def _usual_type(model: nn.Module) -> Any:
    types = Counter(each.dtype for each in model.parameters() if each.dtype in _layers.FLOATS)
    tables = (
        each.weight.dtype
        for each in model.modules()
        if isinstance(each, nn.Embedding) and not weights.is_quantized(each)
    )
    return next(tables, max(types, key=types.__getitem__, default=None))


_RECOGNIZERS: dict[str, Callable[[Any], Any]] = {
    "linear_attention": linear_attention.recognize,
    "convolutions": layers.recognize_convolution,
    "norms": layers.recognize_norm,
}


def _recognize(module: nn.Module) -> tuple[str, Any]:
    for part, recognize in _RECOGNIZERS.items():
        if (found := recognize(module)) is not None:
            return part, found
    name = type(module).__name__
    if isinstance(module, nn.Linear) or name == "Conv1D":
        return "linear", _layers.recognize(module)
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm)) or name.endswith(("RMSNorm", "LayerNorm")):
        return "norms", _layers.recognize(module)
    return "", None
