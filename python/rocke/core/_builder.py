"""What every method of IRBuilder rests on: one op of the table, checked as it is written."""

import numbers
import operator
import os
import sys
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from rocke import _native
from rocke._files import as_utf8
from rocke._native import KernelDef
from rocke.core._values import Value
from rocke.core.op_table import OpRow, packaged_table, resolve
from rocke.core.types import F32, I1, I32, Type, VectorType, parse_type

Operand = Value | int | float

_HERE = os.path.dirname(__file__) + os.sep
_PROMISES = ("noalias", "readonly", "writeonly", "nocapture", "nonnull", "align", "dereferenceable")
_SETTINGS = {
    "max_workgroup_size": "block_size",
    "workgroup_size": "block_size",
    "waves_per_eu": "min_waves",
    "cluster_size": "cluster_size",
}


def type_name(given: Type) -> str:
    if not isinstance(given, Type):
        raise TypeError(f"expected a type such as F32 or VectorType(F16, 4), not {given!r}.")
    return given.name


class KernelAttrs(UserDict[str, int]):
    """The settings of a kernel, which are checked when they are assigned."""

    def __init__(self, builder: "Builder") -> None:
        super().__init__()
        self._builder = builder
        self._header = {"block_size": 0, "min_waves": 0, "cluster_size": 1}

    def __setitem__(self, key: str, value: int) -> None:
        if key not in _SETTINGS:
            raise ValueError(f"rocke has no kernel setting {key!r}. It has {', '.join(_SETTINGS)}.")
        most = 1024 if _SETTINGS[key] == "block_size" else 8
        if not 1 <= operator.index(value) <= most:
            raise ValueError(f"{key} is {value}, but must be from 1 to {most}.")
        self.data[key] = self._header[_SETTINGS[key]] = operator.index(value)
        self._builder.engine().configure(*self._header.values())


if TYPE_CHECKING:

    class OpenKernel(KernelDef):
        """What a builder adds to its KernelDef."""

        attrs: KernelAttrs
        refresh: Callable[[], None]


class Builder:
    def __init__(
        self, kernel_name: str, *, arch: str | None = None, capture_loc: bool | None = None
    ) -> None:
        """With `arch`, an op that the target lacks is refused when it is written; without, when
        the kernel is compiled. Each op records its line, unless `capture_loc` is False.
        """
        if not isinstance(kernel_name, str):
            raise TypeError(f"a kernel's name is a str, not {kernel_name!r}.")
        self.arch = None if arch is None else _native.canonical_arch(arch)
        self._engine = _native.Builder(kernel_name, self.arch or "")
        self._capture = capture_loc is not False
        self._parameters: dict[str, Value] = {}
        self._stale = False
        self._closed = ""  # why no op may be written now
        self._kernel = cast("OpenKernel", self._engine.snapshot())
        self._kernel.attrs = KernelAttrs(self)
        self._kernel.refresh = self._refresh

    @property
    def kernel(self) -> "OpenKernel":
        """The verified kernel. Its `attrs` take max_workgroup_size, waves_per_eu, cluster_size."""
        self._refresh()
        return self._kernel

    def _refresh(self) -> None:
        if self._stale:
            self._kernel.assign(self._engine.snapshot())
            self._stale = False

    def engine(self) -> _native.Builder:
        """The C++ builder, told which line of the author's is being written."""
        self._stale = True
        if self._capture:
            frame = sys._getframe(1)
            while frame.f_back is not None and frame.f_code.co_filename.startswith(_HERE):
                frame = frame.f_back
            self._engine.locate(as_utf8(frame.f_code.co_filename), frame.f_lineno or 0)
        return self._engine

    def _writer(self) -> _native.Builder:
        if self._closed:
            raise ValueError(f"no op can be written here: {self._closed}.")
        return self.engine()

    def _wrap(self, native: _native.Value) -> Value:
        return Value(self, native, parse_type(native.type))

    def operand(self, given: Operand, like: Type | None = None) -> Value:
        """A value as it is; a number as a constant of type `like`, else of i32 or f32."""
        if isinstance(given, Value):
            if given.builder is not self:
                raise ValueError(f"a value of another kernel is used in {self._kernel.name!r}.")
            return given
        if not isinstance(given, numbers.Real):
            raise TypeError(f"expected a value of the kernel or a number, not {given!r}.")
        whole = isinstance(given, numbers.Integral)
        return self.const(given, like or (I1 if isinstance(given, bool) else I32 if whole else F32))

    def const(self, value: float, type: Type) -> Value:
        """A constant. A vector has it in every element; an integer must fit, signed or not."""
        name = type_name(type)
        if not isinstance(value, numbers.Real) or not type.is_data:
            raise TypeError(f"{value!r} cannot be a constant of type {type}.")
        if not type.is_integer:
            if value == 0 and not type.is_float:
                return self._wrap(self._writer().zero(name))
            return self._wrap(self._writer().real(float(value), name))
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{value!r} is not an integer, so it cannot be {type}.")
        whole = int(value)
        if not -(2**63) <= whole < (2**64 if type.elem.bits == 64 else 2**63):
            raise ValueError(f"{whole} does not fit in {type.elem}.")
        return self._wrap(self._writer().integer(whole - (whole >= 2**63) * 2**64, name))

    def op(self, name: str, *arguments: Operand, type: Type | None = None) -> Value | None:
        """Any op of docs/ops.md but control flow: its operands, then its attributes."""
        if (row := packaged_table().get(name)) is None:
            raise ValueError(f"unknown op {name!r}. docs/ops.md lists them.")
        count = len(arguments) if name == "pack" else len(row.operands)
        if len(arguments) != count + len(row.attributes):
            raise TypeError(f"{name}{row.signature} cannot take {len(arguments)} arguments.")
        operands = self._operands(row, arguments[:count])
        attributes = [operator.index(each) for each in arguments[count:]]  # type: ignore[arg-type]
        if any(not -(2**63) <= each < 2**63 for each in attributes):
            raise ValueError(f"{name}{row.signature}: an attribute is out of range.")
        result = None if type is None else type_name(type)
        if type is not None and type.count == 1 and row.rule in ("wider", "narrower", "same_count"):
            result = VectorType(type, operands[0].type.count).name
        made = self._writer().op(name, [each.native for each in operands], attributes, result)
        return None if made is None else self._wrap(made)

    def value(self, name: str, *arguments: Operand, type: Type | None = None) -> Value:
        """As `op`, for an op that has a result."""
        if (result := self.op(name, *arguments, type=type)) is None:
            raise TypeError(f"{name} has no result.")
        return result

    def _operands(self, row: OpRow, given: Sequence[Operand]) -> list[Value]:
        kinds = list(row.operands.values()) or ["T"] * len(given)
        bound = {kind: each.type for kind, each in zip(kinds, given) if isinstance(each, Value)}
        values = []
        for kind, each in zip(kinds, given):
            like = resolve(kind, bound) or (F32 if row.variables.get(kind) == "float" else None)
            values.append(self.operand(each, like))
            bound.setdefault(kind, values[-1].type)
        return values

    def param(self, name: str, t: Type, **promises: Any) -> Value:
        """The kernel's next parameter: a number, a global pointer or a tensor map.

        The promises noalias, readonly, writeonly, nocapture, nonnull, align and dereferenceable
        are allowed. Each access states its own alignment, so none changes the code.
        """
        for word, promise in promises.items():
            if word not in _PROMISES and promise is not None and promise != "global":
                raise ValueError(f"parameter {name!r}: rocke cannot honour {word}=. Leave it out.")
        text = type_name(t)
        number = t.is_data and t.count == 1 and t != I1
        if not (number or text.endswith(",global>") or text == "tensormap"):
            raise TypeError(
                f"parameter {name!r} is {t}. A parameter is a number of 8 bits or more, a global "
                "pointer or a tensor map."
            )
        value = self._parameters[name] = self._wrap(self.engine().parameter(name, text))
        return value

    def get_param(self, name: str) -> Value:
        return self._parameters[name]
