"""SSA values, and the operators that write ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

from rocke.core.types import I1, Type

if TYPE_CHECKING:
    from rocke import _native
    from rocke.core._builder import Builder, Operand

    Operator = Callable[["Value", Operand], "Value"]


def _check_constant(symbol: str, type: Type, number: Operand) -> None:
    """Past the signed range a constant stands for its bits, so its size would be misread."""
    if not isinstance(number, Integral) or not type.is_integer or type.elem == I1:
        return
    if symbol in ("<", "<=", ">", ">=", "//", "%") and int(number) >= 2 ** (type.elem.bits - 1):
        raise ValueError(f"{number} does not fit in {type.elem}, which {symbol} takes as signed.")
    if symbol in ("<<", ">>") and not 0 <= int(number) < type.elem.bits:
        raise ValueError(f"the shift is {number}, but must be from 0 to {type.elem.bits - 1}.")


def _binary(symbol: str, on_integers: str | None, on_floats: str | None = None) -> Operator:
    def apply(a: Value, b: Operand) -> Value:
        name = on_floats if a.type.is_float else on_integers if a.type.is_integer else None
        if name is None:
            instead = " Use // for whole numbers." if symbol == "/" and a.type.is_integer else ""
            raise TypeError(f"{a.type} has no operator {symbol}.{instead}")
        _check_constant(symbol, a.type, b)
        return a.builder.value(name, a, b)

    return apply


def _floored(symbol: str) -> Operator:
    """// and %, which round toward minus infinity as Python's do."""

    def apply(a: Value, b: Operand) -> Value:
        if not a.type.is_integer:
            raise TypeError(f"{a.type} has no operator {symbol}.")
        if isinstance(b, int) and b == 0:
            raise ZeroDivisionError(f"{a.type} {symbol} 0")
        if isinstance(b, int) and 0 < b < 2**a.type.elem.bits and b & (b - 1) == 0:
            return a >> (b.bit_length() - 1) if symbol == "//" else a & (b - 1)
        _check_constant(symbol, a.type, b)
        write = a.builder.value
        if isinstance(b, Value):  # or LLVM would drop the author's own test for zero
            b = write("select", b == 0, 1, b)
        rest = write("mod", a, b)
        crossed = (rest != 0) & ((rest ^ b) < 0)
        if symbol == "%":
            return write("select", crossed, rest + b, rest)
        quotient = write("div", a, b)
        return write("select", crossed, quotient - 1, quotient)

    return apply


def _reflected(apply: Operator, signed: str = "") -> Operator:
    def reflected(b: Value, a: Operand) -> Value:
        _check_constant(signed, b.type, a)
        return apply(b.builder.operand(a, b.type), b)

    return reflected


class Value:
    """A value that the kernel computes. A Python number beside it takes its type."""

    __array_ufunc__ = None  # so that np.float32(2) * value comes here

    def __init__(self, builder: Builder, native: _native.Value, type: Type) -> None:
        self.builder = builder
        self.native = native
        self.type = type

    __add__ = _binary("+", "add", "fadd")
    __sub__ = _binary("-", "sub", "fsub")
    __mul__ = _binary("*", "mul", "fmul")
    __truediv__ = _binary("/", None, "fdiv")
    __floordiv__ = _floored("//")
    __mod__ = _floored("%")
    __and__ = _binary("&", "and")
    __or__ = _binary("|", "or")
    __xor__ = _binary("^", "xor")
    __lshift__ = _binary("<<", "shl")
    __rshift__ = _binary(">>", "ashr")
    __lt__ = _binary("<", "cmp_lt", "fcmp_lt")
    __le__ = _binary("<=", "cmp_le", "fcmp_le")
    __gt__ = _binary(">", "cmp_gt", "fcmp_gt")
    __ge__ = _binary(">=", "cmp_ge", "fcmp_ge")
    __radd__ = _reflected(__add__)
    __rsub__ = _reflected(__sub__)
    __rmul__ = _reflected(__mul__)
    __rtruediv__ = _reflected(__truediv__)
    __rfloordiv__ = _reflected(__floordiv__, "//")
    __rmod__ = _reflected(__mod__, "%")
    __rand__ = _reflected(__and__)
    __ror__ = _reflected(__or__)
    __rxor__ = _reflected(__xor__)
    __rlshift__ = _reflected(__lshift__)
    __rrshift__ = _reflected(__rshift__)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return _binary("==", "cmp_eq", "fcmp_eq")(self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return _binary("!=", "cmp_ne", "fcmp_ne")(self, other)

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Value:
        return self.builder.value("fneg", self) if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.type.is_float:
            return self.builder.value("fabs", self)
        return self.builder.value("smax", self, -self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __getitem__(self, index: int) -> Value:
        """One element of a vector."""
        count, index = self.type.count, operator.index(index)
        if not -count <= index < count:
            raise IndexError(f"{self.type} has no element {index}.")
        if count == 1:
            return self
        return self.builder.value("slice", self, index % count, type=self.type.elem)

    def __bool__(self) -> NoReturn:
        test = "it" if self.type == I1 else "a comparison"
        raise TypeError(
            f"this {self.type} is known only when the kernel runs, so Python cannot branch on it. "
            f"Pass {test} to scf_if or select, and write & | ~ for and, or, not."
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            f"this {self.type} is known only when the kernel runs, but a Python integer is needed "
            "here. For a loop, use scf_for."
        )

    def __repr__(self) -> str:
        return f"<Value %{self.native.id}: {self.type}>"
