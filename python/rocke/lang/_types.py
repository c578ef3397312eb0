"""The kinds of things in a kernel. They serve annotations and editors; the engine has the code.

To a type checker, a run-time integer such as `x.shape[0]` is an int, and what depends on a tensor's
rank, such as `x[i]`, is Any.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, TypeAlias, TypeVar, overload

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from rocke.layout import Layout

__all__ = [
    "Const", "DType", "Shared", "Tile", "Value", "Window", "op", "target",
    "bf16", "e4m3", "e4m3fnuz", "e5m2", "e5m2fnuz", "f16", "f32", "f64",
    "i1", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "tf32",
]  # fmt: skip

T = TypeVar("T")
COMPILE_TIME = "compile-time"

# Const[int], Const[float], Const[bool], Const[str] or Const[Callable]: the kernel is compiled once
# for each value.
Const = Annotated[T, COMPILE_TIME]

Operand: TypeAlias = "Value | float"
Shape: TypeAlias = int | Sequence[int]
Origin: TypeAlias = "int | Value | Sequence[int | Value]"
Combine: TypeAlias = Callable[[Any, Any], Any]


def outside() -> NoReturn:
    raise RuntimeError("this works only inside a function decorated with rocke.lang.kernel.")


@dataclass(frozen=True)
class DType:
    """An element type. In a kernel, calling it converts."""

    name: str

    @overload
    def __call__(self, x: Tile) -> Tile: ...
    @overload
    def __call__(self, x: Operand) -> Value: ...
    def __call__(self, x: Operand) -> Value:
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

# Or a type of NumPy's or PyTorch's, or its name.
Type: TypeAlias = DType | Any


class Value:
    """A number, or a short vector of them, that each thread has at run time."""

    dtype: DType

    def to(self, dtype: Type, saturate: bool = False) -> Self:
        """The nearest of another type. With `saturate`, what is too large becomes the largest."""
        outside()

    def bitcast(self, dtype: Type) -> Self:
        """The same bits as another type."""
        outside()

    if TYPE_CHECKING:

        def _binary(self, other: Operand, /) -> Value: ...
        def _unary(self) -> Self: ...
        def __eq__(self, other: Operand, /) -> Value: ...  # type: ignore[override]
        def __ne__(self, other: Operand, /) -> Value: ...  # type: ignore[override]
        def __index__(self) -> int: ...
        def __float__(self) -> float: ...
        def __getitem__(self, index: Any, /) -> Self: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __rpow__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary
        __neg__ = __pos__ = __invert__ = __abs__ = _unary


if TYPE_CHECKING:

    class _Reduction:
        @overload
        def __call__(self, axis: None = None, keepdims: Literal[False] = False) -> Value: ...
        @overload
        def __call__(self, axis: int | None = None, keepdims: bool = False) -> Tile: ...
        def __call__(self, axis: int | None = None, keepdims: bool = False) -> Value: ...

    def _reduction(method: Callable[..., Value]) -> _Reduction: ...
else:

    def _reduction(method):
        """Tells a type checker that the result is a Tile if an axis is named, and else a Value."""
        return method


class Tile(Value):
    """Up to three axes of elements, spread over the registers of the workgroup."""

    shape: tuple[int, ...]
    layout: Layout
    T: Tile

    @_reduction
    def sum(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """Narrow types are summed in 32 bits. With no axis left, the result is a Value."""
        outside()

    @_reduction
    def mean(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """The sum over the count of elements, those that a load filled in included."""
        outside()

    @_reduction
    def max(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """The largest. A number wins over NaN."""
        outside()

    @_reduction
    def min(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """The smallest. A number wins over NaN."""
        outside()

    @_reduction
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """The index of the largest; of equals, the first. As in NumPy, a NaN wins."""
        outside()

    @_reduction
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """The index of the smallest; of equals, the first. As in NumPy, a NaN wins."""
        outside()

    @_reduction
    def any(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """Whether some element is true."""
        outside()

    @_reduction
    def all(self, axis: int | None = None, keepdims: bool = False) -> Value:
        """Whether every element is true."""
        outside()

    @overload
    def reduce(
        self, function: Combine, axis: None = None, keepdims: Literal[False] = False
    ) -> Value: ...
    @overload
    def reduce(
        self, function: Combine, axis: int | None = None, keepdims: bool = False
    ) -> Tile: ...
    def reduce(self, function: Combine, axis: int | None = None, keepdims: bool = False) -> Value:
        """`function` must be associative and commutative."""
        outside()

    def cumsum(self, axis: int | None = None, reverse: bool = False) -> Tile:
        """Each element plus all before it, or with `reverse` all after. With no axis it is flat."""
        outside()

    def scan(self, function: Combine, axis: int | None = None, reverse: bool = False) -> Tile:
        """As cumsum, with function(earlier, later) for the sum. It must be associative."""
        outside()

    def sort(self, axis: int = -1, descending: bool = False) -> Tile:
        """The elements in order along the axis. NaN comes last, also when descending."""
        outside()

    def argsort(self, axis: int = -1, descending: bool = False) -> Tile:
        """The indices that put the elements in order along the axis. Equals keep their order."""
        outside()

    def reshape(self, *shape: Shape) -> Tile:
        """The same elements in row-major order. One extent may be -1, for whatever is left."""
        outside()

    def transpose(self, axes: Sequence[int] | None = None) -> Tile:
        """The axes in this order, by default reversed."""
        outside()

    def repeat(self, repeats: int, axis: int | None = None) -> Tile:
        """Each element `repeats` times in a row along the axis, or of the flattened tile."""
        outside()

    def broadcast_to(self, shape: Shape) -> Tile:
        """The tile repeated along its axes of one element, and along new first axes."""
        outside()

    def relayout(self, layout: Layout) -> Tile:
        """The same elements, held as `layout` says."""
        outside()

    def registers(self) -> Value:
        """This thread's elements as a vector, in the order of the layout's slots."""
        outside()

    if TYPE_CHECKING:
        # Stated again, so that `value + tile` takes the tile's reflected operator.
        def _binary(self, other: Operand, /) -> Tile: ...
        def __eq__(self, other: Operand, /) -> Tile: ...  # type: ignore[override]
        def __ne__(self, other: Operand, /) -> Tile: ...  # type: ignore[override]
        def __matmul__(self, other: Tile, /) -> Tile: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __rpow__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary


class Window:
    """A tile's worth of a tensor, for a pipeline to bring to LDS."""


if TYPE_CHECKING:
    # Indices among which one of the first three is a T.
    _Having: TypeAlias = (
        T
        | tuple[T, Unpack[tuple[Any, ...]]]
        | tuple[Any, T, Unpack[tuple[Any, ...]]]
        | tuple[Any, Any, T, Unpack[tuple[Any, ...]]]
    )


class _Atomics:
    """The atomics of global memory and of LDS.

    The index names an element for each value, as in NumPy's add.at, and is not a tile's origin.
    With tiles it happens once for each element, and with single values once for the workgroup, or
    for each thread if the kernel names threads. All but atomic_store give the old values. Where the
    index is outside or `mask` is false, nothing happens and the old value is zero.

    order: "relaxed" by default, "acquire", "release" or "acq_rel".
    scope: who sees it in that order: "gpu", a tensor's default, or "workgroup".
    """

    def atomic_add(
        self,
        index: Any,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> Any:
        """Adds to the elements."""
        outside()

    def atomic_min(
        self,
        index: Any,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> Any:
        """Keeps the smaller of each element and its value."""
        outside()

    def atomic_max(
        self,
        index: Any,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> Any:
        """Keeps the larger of each element and its value."""
        outside()

    def atomic_exchange(
        self,
        index: Any,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> Any:
        """Writes the values, and gives what was there."""
        outside()

    def atomic_and(
        self,
        index: Any,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> Any:
        """The bitwise and of each element and its value, in place."""
        outside()

    def atomic_or(
        self,
        index: Any,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> Any:
        """The bitwise or of each element and its value, in place."""
        outside()

    def atomic_xor(
        self,
        index: Any,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> Any:
        """The bitwise xor of each element and its value, in place."""
        outside()

    def atomic_cas(
        self,
        index: Any,
        expected: Operand,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> Any:
        """Writes `value` if the element is `expected`, and gives the old one in either case."""
        outside()

    def atomic_load(self, index: Any, order: str | None = None, scope: str | None = None) -> Any:
        """Reads elements that others may be writing."""
        outside()

    def atomic_store(
        self,
        index: Any,
        value: Operand,
        mask: Operand | None = None,
        order: str | None = None,
        scope: str | None = None,
    ) -> None:
        """Writes elements that others may be reading."""
        outside()


class Tensor(_Atomics):
    """An array in global memory, with any strides.

    As an annotation, Tensor2 or Tensor[2] fixes its rank, and Tensor[f16, 2] its type too.

    Integers index elements, tiles of integers gather and scatter, and fewer indices or slices give
    a view. Whatever is outside reads as zero and is not written.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    T: Tensor
    fits_tma: bool
    pointer: Value

    def __class_getitem__(cls, details: Any) -> Any:
        parts = details if isinstance(details, tuple) else (details,)
        ranks = [part for part in parts if isinstance(part, int)]
        if len(ranks) > 1 or len(parts) - len(ranks) > 1:
            raise TypeError("write Tensor[dtype], Tensor[rank] or Tensor[dtype, rank].")
        return Annotated[(cls, *parts)] if parts else cls

    def load(
        self,
        at: Origin,
        shape: Shape,
        fill: Operand | None = None,
        layout: Layout | None = None,
        cache: str | None = None,
    ) -> Tile:
        """The tile whose first element is at `at`. What is outside is `fill`, by default zero.

        cache="stream" says that the data will not be used again soon.
        """
        outside()

    def store(
        self, at: Origin, tile: Tile, mask: Operand | None = None, cache: str | None = None
    ) -> None:
        """Converts the tile to this tensor's type, and writes the part that is inside.

        Where `mask` is false, nothing is written. `cache` is as for load.
        """
        outside()

    def window(self, at: Origin, shape: Shape) -> Window:
        """What `load` would read, for a pipeline to bring to LDS."""
        outside()

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, index: _Having[Tile], /) -> Tile: ...
        @overload
        def __getitem__(self, index: _Having[slice], /) -> Tensor: ...
        @overload
        def __getitem__(self, index: object, /) -> Any: ...
        def __getitem__(self, index: Any, /) -> Any: ...
        def __setitem__(self, index: Any, value: Operand, /) -> None: ...


class Shared(_Atomics):
    """A buffer in LDS. Barriers are placed around its tiles; between its elements, call sync()."""

    pointer: Value

    def load(
        self, at: Origin | None = None, shape: Shape | None = None, layout: Layout | None = None
    ) -> Tile:
        """The tile whose first element is at `at`; by default the whole buffer."""
        outside()

    def store(self, tile: Tile, at: Origin | None = None) -> None:
        """Writes the tile with its first element at `at`, by default the buffer's first."""
        outside()

    if TYPE_CHECKING:

        def __getitem__(self, index: Any, /) -> Any: ...
        def __setitem__(self, index: Any, value: Operand, /) -> None: ...


class Target:
    """The GPU that the kernel is being built for. It is known at compile time."""

    name: str
    wave_size: int
    lds_bytes: int

    def has(self, feature: str) -> bool:
        """Whether it has a feature such as "tma" or "mfma". docs/language.md lists them."""
        outside()


class Ops:
    """The single ops of docs/ops.md: op.NAME(operands..., attributes..., result=type)."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"op.{name} works only inside a kernel.")


target, op = Target(), Ops()
