"""The functions of a kernel. They serve editors and help(); the engine has the code."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rocke.lang._types import Shared, Tile, outside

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


def grid(x: Any, y: Any = None, z: Any = None) -> Any:
    """Launches this many workgroups along each axis, and gives this one's index or indices."""
    outside()


def tiles(shape: Any, tile: Any, band: int = 8, persistent: bool = False) -> Iterable[Any]:
    """Launches a workgroup for each tile of `shape`, and goes over the origins of this one's.

    Tiles are taken in bands of rows, so that neighbours share L2. With `persistent`, only as many
    workgroups run as the GPU holds, and each takes many tiles.
    """
    outside()


def waves(rows: int, columns: int | None = None, occupancy: int | None = None) -> None:
    """Sets the waves of a workgroup, 4 by default: a count, or their grid in matrix products.

    `occupancy` limits registers so that this many waves fit on a SIMD.
    """
    outside()


def thread_id() -> Any:
    """This thread's index in its workgroup."""
    outside()


def lane_id() -> Any:
    """This thread's index in its wave."""
    outside()


def wave_id() -> Any:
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


def zeros(shape: Any, dtype: Any = None) -> Tile:
    """A tile of zeros, by default f32."""
    outside()


def full(shape: Any, value: Any, dtype: Any = None) -> Tile:
    """A tile of one value."""
    outside()


def arange(n: int) -> Tile:
    """The tile 0, 1, ..., n - 1."""
    outside()


def from_registers(values: Any, layout: Any) -> Tile:
    """A tile from each thread's vector of elements."""
    outside()


def shared(shape: Any, dtype: Any, pad: int | None = None, swizzle: bool | None = None) -> Shared:
    """A buffer in LDS. Unless its rows are padded, it is swizzled to suit its accesses."""
    outside()


def mma(
    a: Tile, b: Tile, c: Tile | None = None, atom: Any = None, interleave: bool = False
) -> Tile:
    """a @ b + c on the matrix units, summed in f32 or i32.

    `atom` is the instruction's (m, n, k). `interleave` asks AMD's scheduler to spread the reads of
    LDS among the products.
    """
    outside()


def atom_layouts(atom: tuple[int, int, int], dtype: Any) -> tuple[Any, Any, Any]:
    """The layouts of a[m, k], b[k, n] and c[m, n] for one wave's matrix instruction."""
    outside()


def pipeline(
    steps: Any,
    windows: Callable[[Any], Any],
    schedule: str = "lockstep",
    stages: int | None = None,
    copy: str | None = None,
    swizzle: bool | None = None,
    pad: int = 0,
    alternate: bool = False,
    supply: tuple[str, ...] | None = None,
) -> Iterable[Any]:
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


def release(*tiles: Any) -> None:
    """Gives a pipeline back these tiles' buffers. The round's turn ends with the last of them."""
    outside()


def where(condition: Any, a: Any, b: Any) -> Any:
    """a where the condition holds, else b."""
    outside()


def minimum(a: Any, b: Any) -> Any:
    """The smaller; a number wins over NaN."""
    outside()


def maximum(a: Any, b: Any) -> Any:
    """The larger; a number wins over NaN."""
    outside()


def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    outside()


def cdiv(a: Any, b: Any) -> Any:
    """a / b for a positive b, rounded up."""
    outside()


def multiple_of(x: Any, n: int) -> Any:
    """x, with your promise that n divides it, which allows wider accesses."""
    outside()


def pack(values: Iterable[Any]) -> Any:
    """Values of one type as a vector."""
    outside()


def vector(dtype: Any, count: int) -> Any:
    """The type of a vector."""
    outside()


def exp(x: Any) -> Any:
    """e to the power x."""
    outside()


def exp2(x: Any) -> Any:
    """The hardware's 2 to the power x, for inner loops. Unlike 2**x, it is 0 below 2**-126."""
    outside()


def log(x: Any) -> Any:
    """The natural logarithm."""
    outside()


def log2(x: Any) -> Any:
    """The base-2 logarithm."""
    outside()


def sqrt(x: Any) -> Any:
    """The square root, correctly rounded."""
    outside()


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    outside()


def floor(x: Any) -> Any:
    """Rounded down."""
    outside()


def ceil(x: Any) -> Any:
    """Rounded up."""
    outside()


def rint(x: Any) -> Any:
    """Rounded to nearest, ties to even."""
    outside()


def sin(x: Any) -> Any:
    """The sine."""
    outside()


def cos(x: Any) -> Any:
    """The cosine."""
    outside()


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    outside()


def erf(x: Any) -> Any:
    """The error function."""
    outside()


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    outside()


def relu(x: Any) -> Any:
    """max(x, 0), with NaN kept."""
    outside()


def gelu(x: Any) -> Any:
    """x times the normal distribution's value at x."""
    outside()


def gelu_tanh(x: Any) -> Any:
    """gelu by its tanh approximation."""
    outside()


def silu(x: Any) -> Any:
    """x * sigmoid(x)."""
    outside()


def stages(n: int) -> Any:
    outside()


def concatenate(tiles: Any, axis: int = 0) -> Any:
    outside()


def stack(tiles: Any, axis: int = 0) -> Any:
    outside()


def scan(tiles: Any, function: Any, axis: int | None = None, reverse: bool = False) -> Any:
    outside()


def reduce(tiles: Any, function: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    outside()


def scaled_mma(
    a: Any,
    a_scales: Any,
    b: Any,
    b_scales: Any,
    c: Any = None,
    a_format: str | None = None,
    b_format: str | None = None,
) -> Any:
    outside()


def random(seed: Any, offsets: Any) -> Any:
    outside()


def random_bits(seed: Any, offsets: Any) -> Any:
    outside()


def clamp(x: Any, low: Any, high: Any) -> Any:
    outside()


def log1p(x: Any) -> Any:
    outside()


def expm1(x: Any) -> Any:
    outside()
