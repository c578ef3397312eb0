"""The functions of a kernel. They serve editors and help(); the engine has the code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from rocke.lang._types import Operand, Origin, Shape, Shared, Tile, Type, Value, Window, outside

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rocke.layout import Layout

__all__ = [
    "grid", "tiles", "waves", "thread_id", "lane_id", "wave_id", "thread_count", "sync",
    "unroll", "zeros", "full", "arange", "from_registers", "shared",
    "mma", "atom_layouts", "pipeline", "release",
    "where", "minimum", "maximum", "fma", "cdiv", "multiple_of", "pack", "vector",
    "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "floor", "ceil", "rint",
    "sin", "cos", "tanh", "erf", "sigmoid", "relu", "gelu", "gelu_tanh", "silu",
    "stages", "concatenate", "stack", "scan", "reduce", "scaled_mma",
    "random", "random_bits", "clamp", "log1p", "expm1",
]  # fmt: skip

T = TypeVar("T")
# A function of each element gives the kind of thing that it takes.
Real = TypeVar("Real", Tile, Value, float)
Whole = TypeVar("Whole", Tile, Value, int)
CombineSeveral = Callable[[tuple[Any, ...], tuple[Any, ...]], Sequence[Any]]


@overload
def grid(x: int | Value) -> int: ...
@overload
def grid(x: int | Value, y: int | Value) -> tuple[int, int]: ...
@overload
def grid(x: int | Value, y: int | Value, z: int | Value) -> tuple[int, int, int]: ...
def grid(x: Any, y: Any = None, z: Any = None) -> Any:
    """Launches this many workgroups along each axis, and gives this one's index or indices."""
    outside()


@overload
def tiles(shape: Origin, tile: int, band: int = 8, persistent: bool = False) -> Iterable[int]: ...
@overload
def tiles(
    shape: Origin, tile: Sequence[int], band: int = 8, persistent: bool = False
) -> Iterable[tuple[int, ...]]: ...
def tiles(shape: Any, tile: Any, band: int = 8, persistent: bool = False) -> Iterable[Any]:
    """Launches a workgroup for each tile of `shape`, and goes over the origins of this one's.

    Tiles are taken in bands of rows, so that neighbours share L2. With `persistent`, only as many
    workgroups run as the GPU holds, and each takes many tiles.
    """
    outside()


def waves(rows: int, columns: int | None = None, occupancy: int | None = None) -> None:
    """Sets the waves of a workgroup: a count, or their grid in matrix products.

    Without it, the compiler chooses. `occupancy` limits registers so that this many waves fit on a
    SIMD.
    """
    outside()


def stages(n: int) -> None:
    """Sets how many stages the compiler gives the loads that feed a product in a loop.

    0 stages nothing. Without it, the compiler chooses.
    """
    outside()


def thread_id() -> int:
    """This thread's index in its workgroup."""
    outside()


def lane_id() -> int:
    """This thread's index in its wave."""
    outside()


def wave_id() -> int:
    """This wave's index in its workgroup."""
    outside()


def thread_count() -> int:
    """The threads of a workgroup."""
    outside()


def sync() -> None:
    """A barrier: what any thread wrote before it, all can read after it."""
    outside()


def unroll(items: Iterable[T]) -> tuple[T, ...]:
    """The items of a constant range, so that a loop over them is unrolled."""
    outside()


def zeros(shape: Shape, dtype: Type | None = None) -> Tile:
    """A tile of zeros, by default f32."""
    outside()


def full(shape: Shape, value: Operand, dtype: Type | None = None) -> Tile:
    """A tile of one value."""
    outside()


def arange(n: int, end: int | None = None) -> Tile:
    """The tile 0, 1, ..., n - 1, or with an end, the tile n, n + 1, ..., end - 1."""
    outside()


def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """The tiles one after another along an axis that they have."""
    outside()


def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Tiles of one shape, along a new axis."""
    outside()


def scan(
    tiles: Sequence[Tile], function: CombineSeveral, axis: int | None = None, reverse: bool = False
) -> tuple[Tile, ...]:
    """Tile.scan of several tiles at once. function(earlier, later) takes and gives tuples."""
    outside()


@overload
def reduce(
    tiles: Sequence[Tile],
    function: CombineSeveral,
    axis: None = None,
    keepdims: Literal[False] = False,
) -> tuple[Value, ...]: ...
@overload
def reduce(
    tiles: Sequence[Tile], function: CombineSeveral, axis: int | None = None, keepdims: bool = False
) -> tuple[Tile, ...]: ...
def reduce(
    tiles: Sequence[Tile], function: CombineSeveral, axis: int | None = None, keepdims: bool = False
) -> tuple[Value, ...]:
    """Tile.reduce of several tiles at once. function(left, right) takes and gives tuples."""
    outside()


@overload
def random(seed: int | Value, offsets: Tile) -> Tile: ...
@overload
def random(seed: int | Value, offsets: int | Value) -> Value: ...
def random(seed: int | Value, offsets: int | Value) -> Value:
    """An f32 in [0, 1) for each offset. It is Philox, and the same on every target."""
    outside()


@overload
def random_bits(seed: int | Value, offsets: Tile) -> Tile: ...
@overload
def random_bits(seed: int | Value, offsets: int | Value) -> Value: ...
def random_bits(seed: int | Value, offsets: int | Value) -> Value:
    """32 random bits for each offset, from the generator of `random`."""
    outside()


def from_registers(values: Value, layout: Layout) -> Tile:
    """A tile from each thread's vector of elements."""
    outside()


def shared(
    shape: Shape, dtype: Type, pad: int | None = None, swizzle: bool | None = None
) -> Shared:
    """A buffer in LDS. Unless its rows are padded, it is swizzled to suit its accesses."""
    outside()


def mma(
    a: Tile,
    b: Tile,
    c: Tile | None = None,
    atom: Sequence[int] | None = None,
    interleave: bool = False,
) -> Tile:
    """a @ b + c on the matrix units, summed in f32 or i32.

    `atom` is the instruction's (m, n, k). `interleave` asks AMD's scheduler to spread the reads of
    LDS among the products.
    """
    outside()


def scaled_mma(
    a: Tile,
    a_scales: Tile | None,
    b: Tile,
    b_scales: Tile | None,
    c: Tile | None = None,
    a_format: str | None = None,
    b_format: str | None = None,
) -> Tile:
    """a @ b + c of microscaled (MX) operands, in which each 32 elements along K share a scale.

    Scales are [M, K/32] and [K/32, N] E8M0 bytes, or None. An operand of bytes needs its format:
    "e4m3", "e5m2", or "e2m1" for two elements along K.
    """
    outside()


def atom_layouts(atom: tuple[int, int, int], dtype: Type) -> tuple[Layout, Layout, Layout]:
    """The layouts of a[m, k], b[k, n] and c[m, n] for one wave's matrix instruction."""
    outside()


class _Copying(TypedDict, total=False):
    copy: str | None
    swizzle: bool | None
    pad: int
    alternate: bool
    supply: tuple[str, ...] | None


@overload
def pipeline(
    steps: int | Value,
    windows: Callable[[int], Window | tuple[Window]],
    schedule: str = ...,
    stages: int | None = ...,
    **how: Unpack[_Copying],
) -> Iterable[tuple[int, Tile]]: ...
@overload
def pipeline(
    steps: int | Value,
    windows: Callable[[int], tuple[Window, Window]],
    schedule: str = ...,
    stages: int | None = ...,
    **how: Unpack[_Copying],
) -> Iterable[tuple[int, Tile, Tile]]: ...
@overload
def pipeline(
    steps: int | Value,
    windows: Callable[[int], tuple[Window, Window, Window]],
    schedule: str = ...,
    stages: int | None = ...,
    **how: Unpack[_Copying],
) -> Iterable[tuple[int, Tile, Tile, Tile]]: ...
@overload
def pipeline(
    steps: int | Value,
    windows: Callable[[int], Sequence[Window]],
    schedule: str = ...,
    stages: int | None = ...,
    **how: Unpack[_Copying],
) -> Iterable[tuple[Any, ...]]: ...
def pipeline(
    steps: int | Value,
    windows: Callable[[int], Window | Sequence[Window]],
    schedule: str = "lockstep",
    stages: int | None = None,
    copy: str | None = None,
    swizzle: bool | None = None,
    pad: int = 0,
    alternate: bool = False,
    supply: tuple[str, ...] | None = None,
) -> Iterable[tuple[Any, ...]]:
    """Brings windows(step) to LDS ahead of time, and goes over (step, tile, tile, ...).

    schedule: "lockstep", "pingpong" (AMD) or "specialized" (sm_90a). "single" and "double" are
        lockstep with one stage and with two.
    stages: the tiles of each window that are in use or on their way.
    copy: "registers", "direct" (CDNA), "async" or "tma" (sm_90a), or "elements".
    alternate: under "specialized", groups of four waves take their turns one by one.
    supply: for each window, "each" step, one round "late", or "once" for the whole loop. With a
        late window there is one more round, and a tile that a round lacks is None.
    """
    outside()


def release(*tiles: Tile) -> None:
    """Gives a pipeline back these tiles' buffers. The round's turn ends with the last of them."""
    outside()


@overload
def where(condition: Tile, a: Operand, b: Operand) -> Tile: ...
@overload
def where(condition: Operand, a: Tile, b: Operand) -> Tile: ...
@overload
def where(condition: Operand, a: Operand, b: Tile) -> Tile: ...
@overload
def where(condition: Operand, a: Operand, b: Operand) -> Any: ...
def where(condition: Operand, a: Operand, b: Operand) -> Any:
    """a where the condition holds, else b."""
    outside()


@overload
def minimum(a: Tile, b: Operand) -> Tile: ...
@overload
def minimum(a: Operand, b: Tile) -> Tile: ...
@overload
def minimum(a: Operand, b: Operand) -> Any: ...
def minimum(a: Operand, b: Operand) -> Any:
    """The smaller; a number wins over NaN."""
    outside()


@overload
def maximum(a: Tile, b: Operand) -> Tile: ...
@overload
def maximum(a: Operand, b: Tile) -> Tile: ...
@overload
def maximum(a: Operand, b: Operand) -> Any: ...
def maximum(a: Operand, b: Operand) -> Any:
    """The larger; a number wins over NaN."""
    outside()


@overload
def clamp(x: Tile, low: Operand | None, high: Operand | None) -> Tile: ...
@overload
def clamp(x: Operand, low: Tile, high: Operand | None) -> Tile: ...
@overload
def clamp(x: Operand, low: Operand | None, high: Tile) -> Tile: ...
@overload
def clamp(x: Operand, low: Operand | None, high: Operand | None) -> Any: ...
def clamp(x: Operand, low: Operand | None, high: Operand | None) -> Any:
    """x, raised to `low` and then lowered to `high`. None is no bound, and a NaN is kept."""
    outside()


@overload
def fma(a: Tile, b: Operand, c: Operand) -> Tile: ...
@overload
def fma(a: Operand, b: Tile, c: Operand) -> Tile: ...
@overload
def fma(a: Operand, b: Operand, c: Tile) -> Tile: ...
@overload
def fma(a: Operand, b: Operand, c: Operand) -> Any: ...
def fma(a: Operand, b: Operand, c: Operand) -> Any:
    """a * b + c, rounded once."""
    outside()


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: Tile, b: Operand) -> Tile: ...
@overload
def cdiv(a: Operand, b: Tile) -> Tile: ...
@overload
def cdiv(a: Operand, b: Operand) -> Any: ...
def cdiv(a: Operand, b: Operand) -> Any:
    """a / b for a positive b, rounded up."""
    outside()


def multiple_of(x: Whole, n: int) -> Whole:
    """x, with your promise that n divides it, which allows wider accesses."""
    outside()


def pack(values: Iterable[Operand]) -> Value:
    """Values of one type as a vector."""
    outside()


def vector(dtype: Type, count: int) -> Type:
    """The type of a vector."""
    outside()


def exp(x: Real) -> Real:
    """e to the power x."""
    outside()


def exp2(x: Real) -> Real:
    """The hardware's 2 to the power x, for inner loops. Unlike 2**x, it is 0 below 2**-126."""
    outside()


def expm1(x: Real) -> Real:
    """exp(x) - 1, accurate also where x is near 0."""
    outside()


def log(x: Real) -> Real:
    """The natural logarithm."""
    outside()


def log1p(x: Real) -> Real:
    """log(1 + x), accurate also where x is near 0."""
    outside()


def log2(x: Real) -> Real:
    """The base-2 logarithm."""
    outside()


def sqrt(x: Real) -> Real:
    """The square root, correctly rounded."""
    outside()


def rsqrt(x: Real) -> Real:
    """1 / sqrt(x)."""
    outside()


def floor(x: Real) -> Real:
    """Rounded down."""
    outside()


def ceil(x: Real) -> Real:
    """Rounded up."""
    outside()


def rint(x: Real) -> Real:
    """Rounded to nearest, ties to even."""
    outside()


def sin(x: Real) -> Real:
    """The sine."""
    outside()


def cos(x: Real) -> Real:
    """The cosine."""
    outside()


def tanh(x: Real) -> Real:
    """The hyperbolic tangent."""
    outside()


def erf(x: Real) -> Real:
    """The error function."""
    outside()


def sigmoid(x: Real) -> Real:
    """1 / (1 + exp(-x))."""
    outside()


def relu(x: Real) -> Real:
    """max(x, 0), with NaN kept."""
    outside()


def gelu(x: Real) -> Real:
    """x times the normal distribution's value at x."""
    outside()


def gelu_tanh(x: Real) -> Real:
    """gelu by its tanh approximation."""
    outside()


def silu(x: Real) -> Real:
    """x * sigmoid(x)."""
    outside()
