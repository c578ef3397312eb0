"""What several of the Triton kernels use."""

from functools import cache

import triton
import triton.language as tl
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor


def has_tma():
    return driver.active.get_current_target().backend == "cuda"


def units():
    """The compute units of the GPU, for a persistent kernel."""
    return _units_of(driver.active.get_current_device())


@cache
def _units_of(device):
    return driver.active.utils.get_device_properties(device)["multiprocessor_count"]


def dies():
    return 8 if driver.active.get_current_target().arch in ("gfx942", "gfx950") else 1


def described(x, *block):
    """With TMA, a descriptor of x for blocks of this shape. Leading axes are merged to fit it."""
    if not has_tma():
        return x
    if len(x.shape) > len(block):
        x = x.reshape(-1, *x.shape[1 - len(block) :])
    return TensorDescriptor.from_tensor(x, list(block))


@triton.jit
def place(tile, down, across, DIES: tl.constexpr):
    """A tile's row and column. Each die takes a run of tiles, in bands of eight rows."""
    if DIES > 1:
        die, count = tile % DIES, down * across
        tile = die * (count // DIES) + min(die, count % DIES) + tile // DIES
    first = tile // (8 * across) * 8
    height, within = min(down - first, 8), tile % (8 * across)
    return first + within % height, within // height


@triton.jit
def load_inside(at, inside, RAGGED: tl.constexpr):
    """The mask is left out where the tiles divide the size, which is quicker."""
    return tl.load(at, inside, 0.0) if RAGGED else tl.load(at)


@triton.jit
def load_rows(
    x,
    head,
    first,
    length,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    """Some rows of x[head], where x is [heads, length, DIM]."""
    if TMA:
        tile = x.load([head, first, 0]).reshape(ROWS, DIM)
    else:
        rows = tl.arange(0, ROWS)[:, None]
        at = x + (head * length + first) * DIM + (rows * DIM + tl.arange(0, DIM))
        tile = load_inside(at, rows < length - first, RAGGED)
    return tile


@triton.jit
def store_rows(x, head, first, length, tile, TMA: tl.constexpr):
    if TMA:
        x.store([head, first, 0], tile.to(x.dtype).reshape(1, tile.shape[0], tile.shape[1]))
    else:
        rows = first + tl.arange(0, tile.shape[0])[:, None]
        at = x + (head * length + rows) * tile.shape[1] + tl.arange(0, tile.shape[1])
        tl.store(at, tile, rows < length)
