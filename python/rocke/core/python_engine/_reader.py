"""Reads the text form, one line at a time, and checks each op's scope and signature."""

import re
from dataclasses import dataclass, field

from rocke.core.op_table import OpRow, in_type_set, packaged_table, resolve
from rocke.core.types import I1, I32, I64, Type, parse_type

MAX_TEXT_BYTES = 64 << 20
MAX_NESTING = 64

_STRING = r'"(?:[^"\\]|\\[0-9A-Fa-f]{2})*"'
_NAME = r'[^\s,:()\[\]{}=@"%]+'
_TYPE = r"ptr<\w+,\w+>|\w+"
_HEADER = re.compile(rf"kernel ({_STRING})((?: \w+=\w+)*) \((.*)\) \{{")
_PARAMETER = re.compile(rf"%({_NAME})(?: ({_STRING}))?: ({_TYPE})(?:, |$)")
_OP = re.compile(
    rf"(?:(?P<results>(?:%{_NAME} )+)= )?(?P<op>\w+)(?P<operands>(?: %{_NAME})*)"
    rf"(?: \[(?P<attributes>[-\w, ]+)\])?(?: :(?P<types>(?: (?:{_TYPE}))+))?"
    rf"(?: in (?P<array>{_STRING}) (?P<start>[0-9]+) (?P<bytes>[0-9]+))?"
    rf"(?: @(?P<file>{_STRING}):(?P<line>[0-9]+))?(?: \((?P<region>.*)\) \{{)?"
)
_END = re.compile(r"\}(?: \((.*)\) \{)?")
_SETTINGS = {"block": (0, 1024), "cluster": (1, 8), "waves": (0, 8), "lds": (0, 2**31 - 1)}
_REGIONS = {"for": 1, "while": 2, "if": 2}


@dataclass(eq=False)
class Var:
    type: Type
    text: str = ""  # how LLVM IR refers to it


@dataclass
class Region:
    arguments: list[Var]
    ops: list["Op"] = field(default_factory=list)
    yields: list[Var] = field(default_factory=list)


@dataclass
class Op:
    row: OpRow
    operands: list[Var]
    attributes: list[int]
    results: list[Var]
    place: tuple[bytes, int] | None
    array: tuple[bytes, int, int] | None = None  # in LDS: its name, start and size
    regions: list[Region] = field(default_factory=list)
    bound: dict[str, Type] = field(default_factory=dict)


@dataclass
class Kernel:
    name: bytes
    parameter_names: list[bytes]
    body: Region
    arch: str = ""
    block: int = 0
    cluster: int = 1
    waves: int = 0
    lds: int = 0


def read_kernel(text: str) -> Kernel:
    if len(text) > MAX_TEXT_BYTES:
        raise ValueError(f"kernel text has {len(text)} bytes; the limit is {MAX_TEXT_BYTES}.")
    reader = _Reader(text.removeprefix("\ufeff"))
    try:
        return reader.kernel()
    except ValueError as error:
        raise ValueError(f"kernel text, line {reader.line}: {error}") from None


def _unquote(text: str) -> bytes:
    return re.sub(rb"\\(..)", lambda found: bytes([int(found[1], 16)]), text[1:-1].encode())


def _types(values: list[Var]) -> list[Type]:
    return [value.type for value in values]


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem + ".")


class _Reader:
    def __init__(self, text: str) -> None:
        self._lines = enumerate(text.split("\n"), 1)
        self._visible: dict[str, Var] = {}
        self.line = 0

    def _next(self) -> str:
        for number, line in self._lines:
            self.line = number
            if (text := line.strip()) and not text.startswith("//"):
                return text
        return ""

    def _match(self, pattern: re.Pattern[str], text: str, what: str) -> re.Match[str]:
        if (found := pattern.fullmatch(text)) is None:
            raise ValueError(f"expected {what} as print_ir writes it, found {text[:80]!r}.")
        return found

    def _define(self, name: str, value: Var) -> Var:
        _require(name not in self._visible, f"value %{name} is defined twice")
        self._visible[name] = value
        return value

    def _arguments(self, text: str) -> tuple[list[Var], list[bytes]]:
        values, labels, at = [], [], 0
        while at < len(text):
            if (found := _PARAMETER.match(text, at)) is None:
                raise ValueError(f"expected a name and a type, found {text[at : at + 80]!r}.")
            values.append(self._define(found[1], Var(parse_type(found[3]))))
            labels.append(_unquote(found[2] or '""'))
            at = found.end()
        return values, labels

    def kernel(self) -> Kernel:
        name, settings, parameters = self._match(_HEADER, self._next(), "a kernel").groups()
        arguments, labels = self._arguments(parameters)
        kernel = Kernel(_unquote(name), labels, Region(arguments))
        for key, value in (setting.split("=") for setting in settings.split()):
            low, high = _SETTINGS.get(key, (1, 0))
            _require(key == "arch" or low <= int(value) <= high, f"{key}={value} is not allowed")
            setattr(kernel, key, value if key == "arch" else int(value))
        _require(self._ops(kernel.body, 0) is None and not self._next(), "expected the end")
        return kernel

    def _ops(self, region: Region, depth: int) -> str | None:
        """Reads up to the closing brace, and gives the arguments of the region after it."""
        _require(depth <= MAX_NESTING, f"control flow is nested more than {MAX_NESTING} deep")
        while not (text := self._next()).startswith("}"):
            op = self._op(self._match(_OP, text, "an op"), depth)
            if op.row.name == "yield" and depth > 0:
                region.yields = op.operands
                return self._match(_END, self._next(), "'}' after yield")[1]
            _require(op.row.name != "yield", "yield must be the last op of a loop or branch")
            region.ops.append(op)
        _require(depth == 0, "a loop or branch ends with a yield")
        return self._match(_END, text, "'}'")[1]

    def _op(self, found: re.Match[str], depth: int) -> Op:
        if (row := packaged_table().get(found["op"])) is None:
            raise ValueError(f"unknown op {found['op']!r}.")
        used = [name[1:] for name in found["operands"].split()]
        for name in used:
            _require(name in self._visible, f"value %{name} is not defined here")
        names = [name[1:] for name in (found["results"] or "").split()]
        op = Op(
            row,
            [self._visible[name] for name in used],
            [int(each, 0) for each in (found["attributes"] or "").replace(",", " ").split()],
            [Var(parse_type(text)) for text in (found["types"] or "").split()],
            (_unquote(found["file"]), int(found["line"])) if int(found["line"] or 0) else None,
        )
        if found["array"]:
            op.array = _unquote(found["array"]), int(found["start"]), int(found["bytes"])
        _require(len(names) == len(op.results), "each result has one type")
        arguments, outer = found["region"], len(self._visible)
        while arguments is not None:
            op.regions.append(Region(self._arguments(arguments)[0]))
            arguments = self._ops(op.regions[-1], depth + 1)
            while len(self._visible) > outer:
                self._visible.popitem()
        _require(len(op.regions) == _REGIONS.get(row.name, 0), f"{row.name} has other regions")
        fits = _fits_flow(op) if op.regions else row.name == "yield" or _fits_row(op)
        _require(fits, f"this does not fit {row.name}{row.signature}")
        for name, result in zip(names, op.results):
            self._define(name, result)
        return op


def _fits_flow(op: Op) -> bool:
    operands, results = _types(op.operands), _types(op.results)
    given = [(_types(region.arguments), _types(region.yields)) for region in op.regions]
    if op.row.name == "if":
        return operands == [I1] and given == [([], results)] * 2
    if op.row.name == "while":
        return operands == results and given == [(results, [I1]), (results, results)]
    index = [I64 if operands[:1] == [I64] else I32]
    return operands == index * 3 + results and given == [(index + results, results)]


def _in_domain(value: int, domain: str) -> bool:
    low, dots, high = domain.partition("..")
    if dots:
        return int(low) <= value <= int(high)
    if domain in ("i32", "i64"):
        return -(2**31) <= value < 2**31 or (domain == "i64" and -(2**63) <= value < 2**64)
    return str(value) in domain.split("|")


def _fits_row(op: Op) -> bool:
    row, given = op.row, _types(op.operands + op.results)
    if len(op.results) != (row.result is not None) or len(op.attributes) != len(row.attributes):
        return False
    if row.name == "pack":
        part, whole, count = given[0], given[-1], len(op.operands)
        same = set(given[:-1]) == {part} and part.elem == whole.elem
        return same and count > 1 and whole.count == part.count * count
    wanted = [*row.operands.values(), *filter(None, [row.result])]
    if len(wanted) != len(given):
        return False
    for expression, actual in zip(wanted, given):
        if expression in row.variables and in_type_set(actual, row.variables[expression]):
            op.bound.setdefault(expression, actual)
        if resolve(expression, op.bound) != actual:
            return False
    if row.rule == "inside" and op.attributes[0] + given[1].count > given[0].count:
        return False
    return all(map(_in_domain, op.attributes, row.attributes.values()))
