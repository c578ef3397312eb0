"""The table of what runs where, and the reasons for the modules that rocke never takes."""

from collections import defaultdict
from typing import NamedTuple

from torch import nn

from rocke.torch._layers import holds_weights, recognize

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
_NOTES = (
    "PyTorch also runs each attention layer's rotation and cache, and makes the masks.",
    "A call that records a gradient stays on PyTorch wherever rocke has no backward pass.",
)


class Row(NamedTuple):
    name: str
    module: nn.Module
    part: str
    on_rocke: bool
    detail: str  # the ops, or else the reason


def left_on_pytorch(module: nn.Module) -> tuple[str, bool, str] | None:
    """The part and the reason for a module of no kind that rocke takes. None if it does nothing."""
    kind, leaf = type(module), next(module.children(), None) is None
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
    if isinstance(found := recognize(module), str) and not holds_weights(module):
        return "other", False, found
    if holds_weights(module):
        return "between", False, "its own code, which uses weights of its own"
    return "between", False, "its own code, such as residual sums and gates"


def _holds_attention(module: nn.Module) -> bool:
    return any("Attention" in type(each).__name__ for each in module.children())


def format_table(rows: list[Row]) -> str:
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
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<><", widths)
        ).rstrip()
        for row in cells
    ]
    attends = any(row.part == "attention" and row.on_rocke for row in rows)
    return "\n".join([*lines, *_NOTES[not attends :]])
