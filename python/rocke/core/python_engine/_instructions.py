"""The instructions of each op that is not control flow."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rocke.core.arch import ArchTarget
from rocke.core.python_engine._reader import Op, Var
from rocke.core.python_engine._spelling import as_words, mangle, quote, spell
from rocke.core.types import F32, Type, find_type

_PLACEHOLDER = re.compile(r"\$(?:\{([^}]*)\}|(\w+))")

_OF_ATTRIBUTE: dict[str, Callable[[int], object]] = {
    "": lambda n: n,
    "cache": lambda n: "cg" if n == 16 else "ca",
    "vmcnt": lambda n: n // 16 * 0x4000 + 0xF70 + n % 16,
    "lgkmcnt": lambda n: 0xC07F + n * 0x100,
    "bits": lambda n: n * 8,
    "swizzle": lambda n: n * 0x400 + 0x1F,
    "row_ror": lambda n: 0x120 + n,
}
_OF_TYPE: dict[str, Callable[[Type], object]] = {
    "": spell,
    "mangled": mangle,
    "bits": lambda t: spell(as_words(t)),
    "bits.mangled": lambda t: mangle(as_words(t)),
    "amd": lambda t: "fp8" if "e4m3" in t.name else "bf8",
    "ptx": lambda t: "e4m3" if "e4m3" in t.name else "e5m2",
    "bytes": lambda t: t.bits // 8,
    "twice": lambda t: t.count * 2,
}


class Expansion:
    """One op's lines. Its temporaries' names begin with `prefix`."""

    def __init__(
        self, op: Op, prefix: str, target: ArchTarget, flavor: Mapping[str, str], lds: str
    ) -> None:
        self._op = op
        self._lds = lds
        self._prefix = prefix
        self._target = target
        self._flavor = flavor
        self._operands = dict(zip(op.row.operands, op.operands))

    def _fill(self, template: str, values: Mapping[str, str]) -> list[str]:
        """The casts that a line asks for, and then the line."""
        op = self._op
        casts: list[str] = []

        def replace(found: re.Match[str]) -> str:
            name, _, detail = (found[1] or found[2]).partition(".")
            if name in values and (wanted := find_type(detail)):
                cast = self._prefix + name
                casts.append(f"{cast} = bitcast {_typed(self._operands[name])} to {spell(wanted)}")
                return f"{spell(wanted)} {cast}"
            if name in values:
                return values[name]
            if name.startswith("_"):
                return self._prefix + name[1:]
            if name == "llvm":
                return self._flavor[detail]
            if name == "target" and detail == "scope":
                return "device" if "ptx" in self._target.features else "agent"
            if name == "target" and detail == "lds":
                return self._lds
            if name == "target":
                return str(getattr(self._target, detail))
            if name in op.bound:
                return str(_OF_TYPE[detail](op.bound[name]))
            return str(_OF_ATTRIBUTE[detail](op.attributes[list(op.row.attributes).index(name)]))

        line = _PLACEHOLDER.sub(replace, template)
        return [*casts, line]

    def by_table(self, lowering: Mapping[str, Any]) -> Iterable[str]:
        if "ptx" in lowering:
            return self._inline_ptx(lowering)
        values = {name: value.text for name, value in self._operands.items()}
        values.update(("r", result.text) for result in self._op.results)
        lines = lowering["llvm"]
        lines = [lines] if isinstance(lines, str) else lines
        own = (line.removeprefix(self._flavor["mark"]) for line in lines)
        kept = (line for line in own if not re.match(r"\w+ \d+: ", line))
        return [filled for line in kept for filled in self._fill(line, values)]

    def slice(self) -> Iterator[str]:
        (whole,), (part,), (first,) = self._op.operands, self._op.results, self._op.attributes
        if part.type.count == 1:
            yield f"{part.text} = extractelement {_typed(whole)}, i32 {first}"
        else:
            yield _shuffle(part.text, whole, "poison", range(first, first + part.type.count))

    def pack(self) -> Iterator[str]:
        (result,), parts = self._op.results, self._op.operands
        total, each = result.type.count, parts[0].type.count
        so_far = Var(result.type, "poison")
        for index, part in enumerate(parts):
            name = result.text if index == len(parts) - 1 else f"{self._prefix}{index}"
            if each == 1:
                yield f"{name} = insertelement {_typed(so_far)}, {_typed(part)}, i32 {index}"
            else:
                wide = f"{self._prefix}wide{index}"
                yield _shuffle(wide, part, "poison", [*range(each), *["poison"] * (total - each)])
                lanes = list(range(total))
                lanes[index * each : (index + 1) * each] = range(total, total + each)
                yield _shuffle(name, so_far, wide, lanes)
            so_far = Var(result.type, name)

    def _registers(self, value: Var, name: str, lines: list[str]) -> list[Var]:
        """A value as PTX takes it: an LDS address has 32 bits, and a vector is a list."""
        if value.type.name.endswith(",lds>"):
            lines.append(f"{name} = ptrtoint {_typed(value)} to i32")
            return [Var(Type("i32"), name)]
        if (held := _held_as(value.type)) != value.type:
            lines.append(f"{name} = bitcast {_typed(value)} to {spell(held)}")
            value = Var(held, name)
        if held.count == 1:
            return [value]
        lines += [
            f"{name}.{i} = extractelement {_typed(value)}, i32 {i}" for i in range(held.count)
        ]
        return [Var(held.elem, f"{name}.{i}") for i in range(held.count)]

    def _inline_ptx(self, lowering: Mapping[str, Any]) -> list[str]:
        lines: list[str] = []
        constraints: list[str] = []
        references: dict[str, str] = {}
        arguments: list[Var] = []

        def refer(name: str, more: list[str]) -> None:
            listed = ", ".join(f"${len(constraints) + i}" for i in range(len(more)))
            references[name] = listed if len(more) == 1 else f"{{{listed}}}"
            constraints.extend(more)

        returned, out = "void", self._prefix + "out"
        for result in self._op.results:
            held = _held_as(result.type)
            refer("r", ["=" + _constraint(held.elem)] * held.count)
            returned = ", ".join([spell(held.elem)] * held.count)
            returned = returned if held.count == 1 else f"{{{returned}}}"
        for name, operand in self._operands.items():
            registers = self._registers(operand, self._prefix + name, lines)
            tied = name == lowering.get("tied")
            refer(name, [str(i) if tied else _constraint(r.type) for i, r in enumerate(registers)])
            arguments += registers
        if self._op.row.effect in ("read", "write"):
            constraints.append("~{memory}")
        pinned = self._op.row.effect not in ("pure", "partial")
        text = quote(self._fill(lowering["ptx"], references)[-1].encode())
        assembly = f'{"sideeffect " * pinned}{text}, "{",".join(constraints)}"'
        call = f"call {returned} asm {assembly}({', '.join(map(_typed, arguments))})"
        lines.append(f"{out} = " * len(self._op.results) + call + " convergent" * pinned)
        for result in self._op.results:
            lines += _gather(result, out, returned)
        return lines


def _gather(result: Var, out: str, returned: str) -> Iterator[str]:
    held = _held_as(result.type)
    whole = Var(held, out if held.count == 1 else "poison")
    for i in range(held.count if held.count > 1 else 0):
        yield f"{out}.{i} = extractvalue {returned} {out}, {i}"
        part = Var(held.elem, f"{out}.{i}")
        yield f"{out}.upto{i} = insertelement {_typed(whole)}, {_typed(part)}, i32 {i}"
        whole = Var(held, f"{out}.upto{i}")
    yield f"{result.text} = bitcast {_typed(whole)} to {spell(result.type)}"


def _typed(value: Var) -> str:
    return f"{spell(value.type)} {value.text}"


def _shuffle(name: str, first: Var, second: str, lanes: Iterable[object]) -> str:
    picks = [f"i32 {lane}" for lane in lanes]
    mask = f"<{len(picks)} x i32> <{', '.join(picks)}>"
    return f"{name} = shufflevector {_typed(first)}, {spell(first.type)} {second}, {mask}"


def _held_as(given: Type) -> Type:
    return given if given.count == 1 or given.elem == F32 else as_words(given)


def _constraint(scalar: Type) -> str:
    if not scalar.is_data:
        return "l"
    by_size = {1: "b", 16: "h", 64: "l"}.get(scalar.bits, "r")
    return {"f32": "f", "f64": "d"}.get(scalar.name, by_size)
