"""A language model's head, which in training gives its loss without storing its logits."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rocke.torch import _layers
from rocke.torch._accelerate.changes import Changes
from rocke.torch._accelerate.deferred_logits import deferred
from rocke.torch._accelerate.table import Row
from rocke.torch._gemm import linear
from rocke.torch._library import autocasting

_HOOK = "rocke.loss"


class Head(_layers.Replaced):
    """An nn.Linear whose result is deferred while its model is being trained on labels."""

    _rocke_part = "loss"
    _rocke_ops = "linear_cross_entropy if only the loss needs the logits, and otherwise gemm"
    _rocke_defers = False

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if len(args) != 1 or keywords or not _layers.takes(self, _layers._linear, args[0]):
            return type(self)._rocke_original.forward(self, *args, **keywords)
        x = args[0]
        if not (self._rocke_defers and _may_defer(self, x)):
            return linear(x, self.weight, self.bias)
        dtype = torch.get_autocast_dtype(x.device.type) if autocasting(x) else x.dtype
        return deferred(self, x, dtype)

    def _rocke_release(self) -> None:
        vars(self).pop("_rocke_defers", None)


def _may_defer(head: Any, x: Tensor) -> bool:
    plain = type(head.weight) is nn.Parameter and x.shape[-1] == head.weight.shape[1] > 0
    return plain and not _is_wrapped(head) and _layers.records_gradient(x, head.weight, head.bias)


def _is_wrapped(head: Any) -> bool:
    """A hook or a wrapper may gather or move the weight for the length of the head's call alone."""
    if head._forward_pre_hooks or head._forward_hooks or head._backward_hooks:
        return True
    return hasattr(head, "_hf_hook") or getattr(head, "_is_fsdp_managed_module", False)


def take(model: nn.Module, changes: Changes) -> list[Row]:
    """A row for each head of a Transformers model within `model`."""
    names = {module: name for name, module in model.named_modules()}
    callers = {module: place for module in names if (place := _place_of_labels(module))}
    heads = (
        each.get_output_embeddings() for each in callers if hasattr(type(each), "loss_function")
    )
    rows = []
    for head in dict.fromkeys(each for each in heads if each in names):
        if not isinstance(head, Head):
            if reason := _take_head(head, changes):
                rows.append(Row(names[head], head, "loss", False, reason))
                continue
            for caller, place in callers.items():
                if path := next((n for n, each in caller.named_modules() if each is head), None):
                    _hook(caller, path, place[0], changes)
        rows.append(Row(names[head], head, "loss", True, Head._rocke_ops))
    return rows


def _place_of_labels(module: nn.Module) -> tuple[int] | None:
    """Among the arguments of a model's forward, if it takes labels."""
    if not hasattr(module, "get_output_embeddings"):
        return None
    parameters = list(inspect.signature(type(module).forward).parameters)
    return (parameters.index("labels") - 1,) if "labels" in parameters else None


def _take_head(head: Any, changes: Changes) -> str | None:
    """Gives the reason if it cannot."""
    if not isinstance(head, nn.Linear):
        return f"the head is a {type(head).__name__}, not an nn.Linear"
    if _is_wrapped(head):
        return "the head has hooks, or is offloaded or sharded"
    if isinstance(head, _layers.Swapped):
        if head not in changes._layers:
            return "an earlier call has swapped the head; undo that first"
        changes.revert(head)
    if isinstance(head, _layers.Replaced):
        return "the head is quantized"
    if isinstance(found := _layers.recognize(head), str):
        return found
    changes.replace(head, Head)
    return None


def _hook(caller: nn.Module, path: str, place: int, changes: Changes) -> None:
    """Hooks are given their module, so they also serve a copy of it."""
    key, steps = f"{_HOOK}.{path}", tuple(path.split("."))
    changes.set(caller._forward_pre_hooks, key, partial(_before, steps, place))
    changes.set(caller._forward_pre_hooks_with_kwargs, key, True)
    changes.set(caller._forward_hooks, key, partial(_after, steps))
    changes.set(caller._forward_hooks_always_called, key, True)


def _before(path: tuple[str, ...], place: int, model: Any, args: Any, keywords: Any) -> None:
    labels = args[place] if place < len(args) else keywords.get("labels")
    if model.training and labels is not None and not _outputs_are_copied():
        _set_deferring(model, path, True)


def _outputs_are_copied() -> bool:
    """With either setting, DistributedDataParallel passes them all through an autograd.Function."""
    wrapper = nn.parallel.DistributedDataParallel._active_ddp_module
    return wrapper is not None and bool(wrapper.find_unused_parameters or wrapper.static_graph)


def _after(path: tuple[str, ...], model: Any, *_: Any) -> None:
    _set_deferring(model, path, False)


def _set_deferring(module: Any, path: tuple[str, ...], on: bool) -> None:
    for name in path:
        module = getattr(module, name, None)
    if isinstance(module, Head) and module._rocke_defers != on:
        module._rocke_defers = on
