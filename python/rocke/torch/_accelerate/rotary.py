"""Rotary embedding in training.

An attention layer calls `apply_rotary_pos_emb` of its own file, so its class here has the same code
with another function of that name. The kernel has one angle for each pair, where most tables have
one for each element. So the module that makes the tables marks them with the way in which they
repeat their angles, which a probe has shown, and a table with no mark stays with the model's code.
"""

import copy
import inspect
from collections.abc import Callable, Hashable
from functools import cache, wraps
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from rocke.torch._accelerate.changes import Changes
from rocke.torch._accelerate.probes import (
    agrees,
    attempt,
    for_probing,
    mentions,
    probing,
)
from rocke.torch._accelerate.projections import projected
from rocke.torch._accelerate.rebinding import globals_of, until_patched, version_of, with_globals
from rocke.torch._accelerate.table import Row
from rocke.torch._layers import (
    FLOATS,
    ForTraining,
    Replaced,
    is_plain,
    records_gradient,
    same_gradients,
)
from rocke.torch._library import autocasting
from rocke.torch._operations import call

_FUNCTIONS = frozenset(("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave"))
# How a table is made of one with a column for each pair.
_REPEATS: dict[str, Callable[[Tensor], Tensor]] = {
    "halves": lambda table: torch.cat([table, table], -1),
    "neighbours": lambda table: table.repeat_interleave(2, -1),
    "none": lambda table: table,
}
# By the table's repeat and whether it covers the whole head, the pairs: "halves", "neighbours", or
# "parted" for neighbours that the result has in its two halves, as DeepSeek's does.
Forms = dict[tuple[str, bool], str]


def _angles(table: Tensor, repeat: str) -> Tensor:
    if repeat == "halves":
        return table[..., : table.shape[-1] // 2]
    return table[..., ::2] if repeat == "neighbours" else table


def _count_writes(table: Tensor) -> int | None:
    """A write to a table voids its mark."""
    return None if torch.compiler.is_compiling() or table.is_inference() else table._version


class RotaryTables(ForTraining):
    @classmethod
    def _rocke_members(cls, original: Any) -> dict[str, Any]:
        @wraps(original.forward)
        def forward(self: Any, x: Any, *args: Any, **keywords: Any) -> Any:
            tables = original.forward(self, x, *args, **keywords)
            positions = args[0] if args else keywords.get("position_ids")
            if self.training and isinstance(positions, Tensor):
                repeat = self._rocke_repeats.get(positions.ndim)
                for table in tables if repeat else ():
                    table._rocke_repeat, table._rocke_writes = repeat, _count_writes(table)
            return tables

        return {"forward": forward}


def _probe_tables(layer: Any, leading: tuple[int, ...]) -> str | None:
    """The repeat that its tables have for positions of shape [*leading, batch, tokens]."""
    parameters = list(inspect.signature(type(layer).forward).parameters)[2:]
    if parameters not in (["position_ids"], ["position_ids", "layer_type"]):
        return None
    kinds = [(each,) for each in layer.layer_types] if parameters[1:] else [()]
    tables: list[Tensor] = []
    with probing() as random:
        twin = copy.copy(layer)
        twin._buffers = {name: random(*each.shape) for name, each in layer._buffers.items()}
        twin.training = True
        positions = (20 * random(*leading, 2, 5).abs()).long()
        for kind in kinds:
            cos, sin = type(layer).forward(twin, random(2, 5, 8), positions, *kind)
            tables += cos, sin
    if not all(each.shape[:-1] == (2, 5) for each in tables):
        return None
    return next(
        repeat
        for repeat, widen in _REPEATS.items()
        if all(agrees(widen(_angles(each, repeat)), each) for each in tables)
    )


class Rotating(ForTraining):
    @classmethod
    def _rocke_version_of(cls, original: Any) -> Hashable:
        return version_of([original.forward])

    @classmethod
    def _rocke_members(cls, original: Any) -> dict[str, Any]:
        scope = globals_of(original.forward)
        scope |= {name: _stand_in(scope[name], each) for name, each in _study(original).items()}
        ours = with_globals(original.forward, scope)

        @wraps(original.forward)
        def forward(self: Any, *args: Any, **keywords: Any) -> Any:
            if not self.training:
                return original.forward(self, *args, **keywords)
            if torch.compiler.is_compiling():
                return ours(self, *args, **keywords)
            with projected(self, args[0] if args else keywords.get("hidden_states")):
                return ours(self, *args, **keywords)

        return {"forward": until_patched(original, "forward", forward)}


def _stand_in(theirs: Any, forms: Forms) -> Callable[..., Any]:
    def apply(*args: Any, **keywords: Any) -> Any:
        if len(args) == 4 and not keywords and _takes(*args):
            q, k, cos, sin = args
            repeat = cos._rocke_repeat
            cos, sin = _angles(cos, repeat), _angles(sin, repeat)
            pairs = forms.get((repeat, 2 * cos.shape[-1] == q.shape[-1]))
            if pairs is not None and 2 * cos.shape[-1] <= q.shape[-1]:
                return _rotated(q, cos, sin, pairs), _rotated(k, cos, sin, pairs)
        return theirs(*args, **keywords)

    return apply


def _takes(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    """q and k are [batch, heads, tokens, dim], and the tables [batch or 1, tokens, columns]."""
    repeat = getattr(cos, "_rocke_repeat", None)
    if repeat is None or getattr(sin, "_rocke_repeat", None) != repeat or cos.shape != sin.shape:
        return False
    if any(_count_writes(each) not in (None, each._rocke_writes) for each in (cos, sin)):
        return False
    if cos.ndim != 3 or cos.dtype not in FLOATS or records_gradient(cos, sin):
        return False
    for x in (q, k):
        if not (isinstance(x, Tensor) and is_plain(x) and x.ndim == 4 and x.dtype in FLOATS):
            return False
        if x.shape[2:] != (cos.shape[1], q.shape[3]) or cos.shape[0] not in (1, x.shape[0]):
            return False
        # A wider table would widen the result, until autocast narrows it again for attention.
        if x.dtype != cos.dtype and not autocasting(x):
            return False
    return True


def _parted(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, pairs: str) -> Tensor:
    x = _parted(x.transpose(1, 2)) if pairs == "parted" else x.transpose(1, 2)
    rows = x if cos.shape[0] == 1 else x.flatten(0, 1)
    tensors = {"x": rows, "cos": cos.flatten(0, 1), "sin": sin.flatten(0, 1)}
    out = call("rotary", tensors | {"interleaved": pairs == "neighbours"}, *tensors.values())
    return out.view(x.shape).transpose(1, 2)


def _study(kind: Any) -> dict[str, Forms]:
    """Each function that its forward names. It raises if that forward cannot be given others."""
    scope = globals_of(kind.forward)
    with_globals(kind.forward, scope)
    names = (name for name in _FUNCTIONS if mentions(kind.forward, frozenset([name])))
    return {name: _forms_of(for_probing(scope[name])) for name in names}


@cache
def _forms_of(function: Any) -> Forms:
    cases = product(_REPEATS, (True, False))
    return {case: pairs for case in cases if (pairs := attempt(_probe_function, function, *case))}


def _probe_function(function: Any, repeat: str, whole: bool) -> str | None:
    with probing() as random:
        q, k, (cos, sin) = (
            random(2, 3, 5, 24),
            random(2, 1, 5, 24),
            random(2, 2, 5, 12 if whole else 4),
        )
        tables = _REPEATS[repeat](cos), _REPEATS[repeat](sin)
        given = function(q.clone(), k.clone(), *tables)
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]

    def rotated(x: Tensor, first: slice, second: slice) -> Tensor:
        out = x.clone()
        c, s = cos.clone(), sin.clone()  # autograd cannot keep what inference mode made
        out[..., first] = x[..., first] * c - x[..., second] * s
        out[..., second] = x[..., second] * c + x[..., first] * s
        return out

    halves = slice(pairs), slice(pairs, 2 * pairs)
    neighbours = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    forms: dict[str, Callable[[Tensor], Tensor]] = {
        "halves": lambda x: rotated(x, *halves),
        "neighbours": lambda x: rotated(x, *neighbours),
        "parted": lambda x: rotated(_parted(x), *halves),
    }

    def theirs(*both: Tensor) -> Tensor:
        return torch.cat(function(*both, *(each.clone() for each in tables)), 1)

    for name, form in forms.items():
        if all(agrees(out, form(x)) for out, x in zip(given, (q, k), strict=True)):
            alike = same_gradients(theirs, lambda *both: form(torch.cat(both, 1)), q, k)  # noqa: B023
            return name if alike else None
    return None


def _kind_of(layer: nn.Module) -> Any:
    return getattr(layer, "_rocke_original", type(layer))


def take(model: nn.Module, changes: Changes) -> list[Row]:
    layers = [
        each
        for each in model.modules()
        if mentions(_kind_of(each).forward, _FUNCTIONS) and _is_free(each, Rotating)
    ]
    known = {each: (attempt(_study, _kind_of(each)) or {}).values() for each in layers}
    rows = []
    for name, maker in model.named_modules():
        if "RotaryEmbedding" not in type(maker).__name__ or not _is_free(maker, RotaryTables):
            continue
        found = {2 + len(axes): attempt(_probe_tables, maker, axes) for axes in ((), (3,))}
        users = [
            each
            for each in layers
            if any(repeat in found.values() for forms in known[each] for repeat, _ in forms)
        ]
        if not users:
            continue
        for module in (maker, *users):
            if not isinstance(module, Replaced):
                changes.replace(module, RotaryTables if module is maker else Rotating)
        if "_rocke_repeats" not in vars(maker):
            changes.set(maker, "_rocke_repeats", found)
        detail = "rotary, where a layer hands its tables on as they are"
        rows.append(Row(name, maker, "rotary", True, detail))
    return rows


def _is_free(layer: nn.Module, ours: type) -> bool:
    return isinstance(layer, ours) or not (isinstance(layer, Replaced) or "forward" in vars(layer))
