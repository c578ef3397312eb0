"""The kinds of things in a kernel. They serve annotations and editors; the engine has the code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

__all__ = [
    "Const", "DType", "Shared", "Tensor", "Tile", "Value", "op", "target",
    "bf16", "e4m3", "e4m3fnuz", "e5m2", "e5m2fnuz", "f16", "f32", "f64",
    "i1", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "tf32",
]  # fmt: skip

T = TypeVar("T")
COMPILE_TIME = "compile-time"

# Const[int], Const[bool] or Const[str]: the kernel is compiled once for each value.
Const = Annotated[T, COMPILE_TIME]


def outside() -> NoReturn:
    raise RuntimeError("this works only inside a function decorated with rocke.lang.kernel.")


@dataclass(frozen=True)
class DType:
    """An element type. In a kernel, calling it converts."""

    name: str

    def __call__(self, x: Any) -> Any:
        outside()

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        outside()


i1, i8, i16, i32, i64 = map(DType, ("i1", "i8", "i16", "i32", "i64"))
u8, u16, u32, u64 = map(DType, ("u8", "u16", "u32", "u64"))
f16, bf16, f32, f64, tf32 = map(DType, ("f16", "bf16", "f32", "f64", "tf32"))
e4m3, e5m2 = DType("fp8e4m3"), DType("bf8e5m2")
e4m3fnuz, e5m2fnuz = DType("fp8e4m3fnuz"), DType("bf8e5m2fnuz")

if TYPE_CHECKING:
    _Operators = Any  # Python's arithmetic, comparisons and indexing
else:
    _Operators = object


class Value(_Operators):  # type: ignore[misc]
    """A number, or a short vector of them, that each thread has at run time."""

    dtype: DType

    def to(self, dtype: Any, saturate: bool = False) -> Any:
        """The nearest of another type. With `saturate`, what is too large becomes the largest."""
        outside()

    def bitcast(self, dtype: Any) -> Any:
        """The same bits as another type."""
        outside()


class Tile(Value):
    """One or two axes of elements, spread over the registers of the workgroup."""

    shape: tuple[int, ...]
    layout: Any
    T: "Tile"

    def sum(self, axis: int | None = None, keepdims: bool = False) -> Any:
        """Narrow types are summed in 32 bits. With no axis left, the result is a Value."""
        outside()

    def max(self, axis: int | None = None, keepdims: bool = False) -> Any:
        """A number wins over NaN."""
        outside()

    def min(self, axis: int | None = None, keepdims: bool = False) -> Any:
        outside()

    def any(self, axis: int | None = None, keepdims: bool = False) -> Any:
        outside()

    def all(self, axis: int | None = None, keepdims: bool = False) -> Any:
        outside()

    def reduce(
        self, function: Callable[[Any, Any], Any], axis: int | None = None, keepdims: bool = False
    ) -> Any:
        """`function` must be associative and commutative."""
        outside()

    def reshape(self, shape: Any) -> Any:
        outside()

    def transpose(self, axes: Any = None) -> Any:
        outside()

    def repeat(self, repeats: int, axis: int) -> Any:
        outside()

    def cumsum(self, axis: int | None = None, reverse: bool = False) -> Any:
        outside()

    def scan(self, function: Any, axis: int | None = None, reverse: bool = False) -> Any:
        outside()

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Any:
        outside()

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Any:
        outside()

    def mean(self, axis: int | None = None, keepdims: bool = False) -> Any:
        outside()

    def sort(self, axis: int | None = None, descending: bool = False) -> Any:
        outside()

    def argsort(self, axis: int | None = None, descending: bool = False) -> Any:
        outside()

    def broadcast_to(self, shape: Any) -> "Tile":
        outside()

    def relayout(self, layout: Any) -> "Tile":
        """The same elements, held as `layout` says."""
        outside()

    def registers(self) -> Value:
        """This thread's elements as a vector, in the order of the layout's slots."""
        outside()


@dataclass(frozen=True)
class TensorType:
    dtype: Any = None
    rank: int | None = None


class _Atomics:
    def atomic_add(
        self,
        index: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_min(
        self,
        index: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_max(
        self,
        index: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_and(
        self,
        index: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_or(
        self,
        index: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_xor(
        self,
        index: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_exchange(
        self,
        index: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_store(
        self,
        index: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_cas(
        self,
        index: Any,
        expected: Any,
        value: Any,
        mask: Any = None,
        order: str = "relaxed",
        scope: str | None = None,
    ) -> Any:
        outside()

    def atomic_load(self, index: Any, order: str = "relaxed", scope: str | None = None) -> Any:
        outside()


class Tensor(_Atomics, _Operators):  # type: ignore[misc]
    """An array in global memory, with any strides. Tensor[f16, 2] also fixes its type and rank.

    Integers index elements, tiles of integers gather and scatter, and fewer indices or slices give
    a view. Whatever is outside reads as zero and is not written.
    """

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: DType
    T: "Tensor"
    fits_tma: bool
    pointer: Value

    def __class_getitem__(cls, details: Any) -> Any:
        parts = details if isinstance(details, tuple) else (details,)
        ranks = [part for part in parts if isinstance(part, int)]
        dtypes = [part for part in parts if not isinstance(part, int)]
        if len(ranks) > 1 or len(dtypes) > 1:
            raise TypeError("write Tensor[dtype], Tensor[rank] or Tensor[dtype, rank].")
        return TensorType(next(iter(dtypes), None), next(iter(ranks), None))

    def load(
        self, at: Any, shape: Any, fill: Any = None, layout: Any = None, cache: str | None = None
    ) -> Tile:
        """The tile whose first element is at `at`. What is outside is `fill`, by default zero."""
        outside()

    def store(self, at: Any, tile: Tile, mask: Any = None, cache: str | None = None) -> None:
        """Converts the tile to this tensor's type, and writes the part that is inside."""
        outside()

    def window(self, at: Any, shape: Any) -> Any:
        """What `load` would read, for a pipeline to bring to LDS."""
        outside()


class Shared(_Atomics, _Operators):  # type: ignore[misc]
    """A buffer in LDS. Barriers are placed around its tiles; between its elements, call sync()."""

    pointer: Value

    def load(self, at: Any = None, shape: Any = None, layout: Any = None) -> Tile:
        outside()

    def store(self, tile: Tile, at: Any = None) -> None:
        outside()


class Target:
    """The GPU that the kernel is being built for. It is known at compile time."""

    name: str
    wave_size: int
    lds_bytes: int

    def has(self, feature: str) -> bool:
        outside()


class Ops:
    """The single ops of docs/ops.md: op.NAME(operands..., attributes..., result=type)."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"op.{name} works only inside a kernel.")


target, op = Target(), Ops()
