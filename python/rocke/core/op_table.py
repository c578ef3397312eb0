"""The op table, read with no native code. docs/ir.md describes its notation."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rocke.core.types import I1, Type, VectorType, find_type


def _is_wgmma_sums(given: Type, element: str) -> bool:
    count = given.count
    step = 4 if count < 16 or element == "f32" else 8
    return given.elem.name == element and count <= 128 and count % step == 0


_CLASSES: dict[str, Callable[[Type], bool]] = {
    "any": lambda t: t.name != "tensormap",
    "data": lambda t: t.is_data,
    "storable": lambda t: t.is_data and t.elem != I1,
    "int": lambda t: t.is_integer,
    "float": lambda t: t.is_float,
    "scalar": lambda t: t.is_data and t.count == 1,
    "vector": lambda t: t.count > 1,
    "global": lambda t: t.name.endswith(",global>"),
    "lds": lambda t: t.name.endswith(",lds>"),
    "wgmma_f32": lambda t: _is_wgmma_sums(t, "f32"),
    "wgmma_i32": lambda t: _is_wgmma_sums(t, "i32"),
}


@cache
def in_type_set(given: Type, type_set: str) -> bool:
    """Whether a type is in a set such as "int|f32" or "data b32"."""

    def holds(word: str) -> bool:
        if word in _CLASSES:
            return _CLASSES[word](given)
        if find_type(word):
            return given.name == word
        return _CLASSES["storable"](given) and given.bits == int(word[1:])

    return any(all(map(holds, choice.split())) for choice in type_set.split("|"))


def resolve(expression: str, bound: Mapping[str, Type]) -> Type | None:
    """A type of a signature, if the type variables that are bound decide it."""
    function, _, variable = expression.rstrip(")").rpartition("(")
    known = find_type(variable) or bound.get(variable)
    if known is None or not function:
        return known
    return VectorType(I1, known.count) if function == "bool" else known.elem


@dataclass(frozen=True)
class OpRow:
    name: str
    doc: str
    signature: str
    effect: str
    structural: bool
    whole_wave: str  # the feature of the targets on which all lanes must run it together
    rule: str
    operands: dict[str, str]  # the type of each
    attributes: dict[str, str]  # the domain of each
    result: str | None
    variables: dict[str, str]  # the set of types of each
    lowerings: list[dict[str, Any]]

    @property
    def needs_type(self) -> bool:
        """Whether the operands leave the result's type open."""
        return self.result in self.variables and self.result not in self.operands.values()

    def lowerings_on(self, features: Collection[str]) -> list[dict[str, Any]]:
        """Those that a target with these features may use, in order of preference."""
        needs = (each.get("on", "ptx" if "ptx" in each else None) for each in self.lowerings)
        return [each for each, need in zip(self.lowerings, needs) if not need or need in features]

    def lowering(
        self, features: Collection[str], bound: Mapping[str, Type]
    ) -> dict[str, Any] | None:
        for each in self.lowerings_on(features):
            if all(in_type_set(bound[name], types) for name, types in each.get("if", {}).items()):
                return each
        return None


def _row(name: str, entry: dict[str, Any]) -> OpRow:
    inputs, _, result = entry["sig"].partition(" -> ")
    typed = [part.split(": ") for part in inputs[1:-1].split(", ") if ": " in part]
    structural = entry.get("structural", False)
    return OpRow(
        name=name,
        doc=entry["doc"],
        signature=entry["sig"],
        effect=entry.get("effect", "pure"),
        structural=structural,
        whole_wave=entry.get("whole_wave", ""),
        rule=entry.get("rule", ""),
        operands={key: value for key, value in typed if key[0] != "#"},
        attributes={key[1:]: value for key, value in typed if key[0] == "#"},
        result=result or None,
        variables=entry.get("where", {}),
        lowerings=entry.get("lower", [] if structural else [entry]),
    )


@cache
def packaged_table() -> dict[str, OpRow]:
    """The table in ops.json, which is also the file that the C++ engine is built from."""
    text = Path(__file__).with_name("ops.json").read_text(encoding="utf-8")
    return {name: _row(name, entry) for name, entry in json.loads(text).items()}
