"""Embedding tables in training, whose gradient is summed in float32 and in a fixed order."""

from typing import Any

import torch
from torch import Tensor, nn

from rocke.torch._accelerate.changes import Changes
from rocke.torch._accelerate.probes import mentions
from rocke.torch._accelerate.table import Row
from rocke.torch._embedding import embedding
from rocke.torch._layers import FLOATS, ForTraining, Replaced, is_plain, obstacle, records_gradient

_OPTIONS = ("max_norm", "scale_grad_by_freq", "sparse")  # which the kernel lacks


class _Lookup(nn.Embedding):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        table = self.weight
        ours = self.training and records_gradient(table) and _option_of(self) is None
        ours = ours and is_plain(table) and table.dtype in FLOATS
        ours = ours and isinstance(input, Tensor) and is_plain(input) and not input.is_nested
        if not ours or input.dtype not in (torch.int32, torch.int64):
            return nn.Embedding.forward(self, input)
        # The kernel would give zeros for it.
        inside = (input >= 0) & (input < table.shape[0])
        torch._assert_async(inside.all(), "An id is outside the embedding's table.")
        return embedding(table, input, self.padding_idx)


class Embedding(ForTraining):
    forward = _Lookup.forward


class ExtendedEmbedding(ForTraining):
    """A subclass whose own forward scales the rows or shifts the ids."""

    _rocke_bases = (_Lookup,)


def _option_of(layer: Any) -> str | None:
    for name in _OPTIONS:
        if getattr(layer, name) is not None and getattr(layer, name) is not False:
            return f"it has {name}"
    return None


def take(model: nn.Module, changes: Changes) -> list[Row]:
    rows = []
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Embedding) or "weight" not in layer._parameters:
            continue
        reason = None if isinstance(layer, ForTraining) else _why_not(layer)
        if reason is None and not isinstance(layer, ForTraining):
            changes.replace(layer, Embedding if type(layer) is nn.Embedding else ExtendedEmbedding)
        if reason is None and not layer.weight.requires_grad:
            reason = "it is frozen, and only looks rows up"
        rows.append(Row(name, layer, "embeddings", reason is None, reason or "embedding"))
    return rows


def _why_not(layer: Any) -> str | None:
    forward = type(layer).forward
    if isinstance(layer, Replaced):
        return "it is swapped already"
    if forward is not nn.Embedding.forward and not mentions(forward, frozenset(["super"])):
        return "it has a forward of its own"
    return obstacle(layer) or _option_of(layer)
