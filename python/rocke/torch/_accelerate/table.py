"""The table of what runs where, and the reasons for the modules that rocke never takes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from rocke.torch._layers import Replaced, holds_weights, recognize

_CONTAINERS = (nn.Identity, nn.ModuleDict, nn.ModuleList, nn.Sequential)
_COMPILE = 'backend="rocke" fuses'
# A part, words in the names of its classes, and why it stays.
_REASONS = (
    ("rotary", ("Rotary", "RoPE", "Rope"), "the layers apply its tables by their own code"),
    (
        "routers",
        ("Router", "Gating", "MoEGate", "MoeGate"),
        "it is small, and routes in its own way",
    ),
    ("dropout", ("Dropout", "DropPath"), "it draws PyTorch's random numbers, and only in training"),
    ("pooling", ("Pool1d", "Pool2d", "Pool3d"), "alone, it only moves memory"),
    ("norms", ("BatchNorm",), f"alone, it only moves memory; {_COMPILE} it"),
    ("norms", ("Norm",), "rocke takes only layer and RMS norms over the last axis"),
    ("convolutions", ("ConvTranspose",), "rocke takes no transposed convolution"),
)


class Row(NamedTuple):
    name: str
    module: nn.Module
    part: str
    on_rocke: bool
    detail: str  # the ops, or else the reason


def left_on_pytorch(module: nn.Module) -> tuple[str, bool, str] | None:
    """The part and the reason for a module of no kind that rocke takes. None if it does nothing."""
    kind = getattr(module, "_rocke_original", type(module))
    leaf = next(module.children(), None) is None
    if kind in _CONTAINERS or kind.forward is nn.Module.forward:
        return None
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return "embeddings", False, "it only looks rows up"
    if isinstance(module, nn.MultiheadAttention):
        return "attention", False, "it does not call Transformers' attention interface"
    if leaf and kind.__module__.endswith((".activation", ".activations")):
        return "activations", False, f"alone, it only moves memory; {_COMPILE} most"
    for part, words, reason in _REASONS:
        if (leaf or part == "routers") and any(word in kind.__name__ for word in words):
            return part, False, reason
    if kind.__name__.endswith("Attention") and not _holds_attention(module):
        return "attention", False, "it does not call Transformers' attention interface"
    if kind.__name__.endswith("Experts"):
        return "experts", False, "it does not call Transformers' experts interface"
    if leaf:
        return "other", False, "rocke has no form of it"
    found = None if isinstance(module, Replaced) else recognize(module)
    if isinstance(found, str) and not holds_weights(module):
        return "other", False, found
    if holds_weights(module):
        return "between", False, "its own code, which uses weights of its own"
    return "between", False, "its own code, such as residual sums and gates"


def _holds_attention(module: nn.Module) -> bool:
    return any("Attention" in type(each).__name__ for each in module.children())


@dataclass(frozen=True)
class Table:
    """It follows each module's mode."""

    usual: list[Row]
    training: list[Row]  # each takes the place of its module's usual row

    def rows(self) -> list[Row]:
        now = [*self.usual, *(row for row in self.training if row.module.training)]
        # A head whose loss stays on PyTorch keeps its row for the product.
        return list({(r.name, r.part == "loss" and not r.on_rocke): r for r in now}.values())

    def __str__(self) -> str:
        if not (rows := self.rows()):
            return "Nothing is accelerated."
        lines, ours = _lines(rows), {row.part for row in rows if row.on_rocke}
        if "attention" in ours:
            also = "cache" if "rotary" in ours else "rotation and cache"
            lines.append(f"PyTorch also runs each attention layer's {also}, and makes the masks.")
        if later := sorted({row.part for row in self.training if row.on_rocke} - ours):
            lines.append(f"In training mode, rocke also takes these parts: {', '.join(later)}.")
        else:
            lines.append("A call that the kernels cannot take stays on PyTorch.")
        return "\n".join(lines)


def _lines(rows: list[Row]) -> list[str]:
    groups: dict[tuple[bool, str, str, str], int] = defaultdict(int)
    for row in rows:
        kind = getattr(row.module, "_rocke_original", type(row.module)).__name__
        groups[not row.on_rocke, row.part, kind, row.detail] += 1
    cells = [("runs on", "part", "class", "modules", "ops, or the reason")]
    for kept, part, kind, detail in sorted(
        groups, key=lambda key: (key[0], key[1] == "between", key[1])
    ):
        count = str(groups[kept, part, kind, detail])
        cells.append(("PyTorch" if kept else "rocke", part, kind, count, detail))
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<><", widths)
        ).rstrip()
        for row in cells
    ]
