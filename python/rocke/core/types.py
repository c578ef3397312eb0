"""The types of IR values. Each is known by its spelling in the text form."""

import re
from collections.abc import Sequence
from functools import cache

MAX_VECTOR_COUNT = 256

_INTEGER_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64}
_FLOAT_BITS = {"f16": 16, "bf16": 16, "f32": 32, "f64": 64}
_STORED_BITS = {"tf32": 32, "fp8e4m3": 8, "bf8e5m2": 8, "fp8e4m3fnuz": 8, "bf8e5m2fnuz": 8}
_BITS = _INTEGER_BITS | _FLOAT_BITS | _STORED_BITS


class Type:
    """A scalar, or a handle such as a buffer descriptor."""

    count = 1

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def elem(self) -> "Type":
        """A vector's element; for any other type, the type itself."""
        return self

    @property
    def is_data(self) -> bool:
        return self.elem.name in _BITS

    @property
    def is_integer(self) -> bool:
        return self.elem.name in _INTEGER_BITS

    @property
    def is_float(self) -> bool:
        """Whether it has float arithmetic, which TF32 and the 8-bit floats lack."""
        return self.elem.name in _FLOAT_BITS

    @property
    def bits(self) -> int:
        if not self.is_data:
            raise TypeError(f"{self} is not a number or a vector of numbers.")
        return _BITS[self.elem.name] * self.count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Type) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


class VectorType(Type):
    """`count` scalars in one thread. A vector of one equals its element."""

    def __init__(self, elem: Type, count: int) -> None:
        self._elem = _scalar(elem, "a vector's element")
        if not 1 <= count <= MAX_VECTOR_COUNT:
            raise ValueError(f"a vector has 1 to {MAX_VECTOR_COUNT} elements, not {count}.")
        self.count = count
        super().__init__(elem.name if count == 1 else f"{elem.name}x{count}")

    @property
    def elem(self) -> Type:
        return self._elem


class PtrType(Type):
    """A pointer into "global" memory or "lds"."""

    def __init__(self, pointee: Type, space: str) -> None:
        self.pointee = _scalar(pointee, "what a pointer points to")
        if space not in ("global", "lds"):
            raise ValueError(f"a pointer's space is 'global' or 'lds', not {space!r}.")
        self.space = space
        super().__init__(f"ptr<{pointee.name},{space}>")


class SmemType(PtrType):
    """A pointer to a row-major array in LDS."""

    def __init__(self, elem: Type, shape: Sequence[int]) -> None:
        super().__init__(elem, "lds")
        self.shape = tuple(shape)
        if not self.shape or min(self.shape) < 1:
            raise ValueError(f"an LDS array has one or more positive sizes, not {self.shape}.")


def _scalar(given: Type, what: str) -> Type:
    if not isinstance(given, Type) or given.name not in _BITS:
        raise TypeError(f"{what} must be a scalar type such as F32, not {given!r}.")
    return given


@cache
def find_type(text: str) -> Type | None:
    """The type that is spelled "f32", "f16x8", "ptr<f32,global>", "buffer" or "tensormap"."""
    if text in _BITS or text in ("buffer", "tensormap"):
        return Type(text)
    if (match := re.fullmatch(r"ptr<(\w+),(global|lds)>", text)) and match[1] in _BITS:
        return PtrType(Type(match[1]), match[2])
    match = re.fullmatch(r"(\w+)x([0-9]{1,3})", text)
    if match and match[1] in _BITS and 2 <= int(match[2]) <= MAX_VECTOR_COUNT:
        return VectorType(Type(match[1]), int(match[2]))
    return None


def parse_type(text: str) -> Type:
    if (found := find_type(text)) is None:
        raise ValueError(f"{text!r} is not a type.")
    return found


I1, I8, I16, I32, I64 = map(Type, _INTEGER_BITS)
F16, BF16, F32, F64 = map(Type, _FLOAT_BITS)
TF32, FP8E4M3, BF8E5M2, FP8E4M3FNUZ, BF8E5M2FNUZ = map(Type, _STORED_BITS)
BUFFER, TENSOR_MAP = Type("buffer"), Type("tensormap")
