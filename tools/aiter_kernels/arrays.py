"""Arrays in the types and orders that AITER's kernels take."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from rocke.core.arch import ArchTarget

Array = NDArray[Any]
Shape = int | tuple[int, ...]

BF16 = np.dtype(ml_dtypes.bfloat16)
_ALIGNMENT = 256  # of hipMalloc
# No other array lies this near an output's end. A write that strayed onto one would not be found.
_GAP = 256 * 1024


def fp8_of(arch: str) -> np.dtype[Any]:
    fnuz = "fnuz_fp8" in ArchTarget.from_gfx(arch).features
    return np.dtype("float8_e4m3fnuz" if fnuz else "float8_e4m3fn")


def read_only(values: Any, dtype: DTypeLike | None = None) -> Array:
    """A contiguous input. A kernel that writes to it is out of bounds."""
    array = np.ascontiguousarray(values, dtype).view()
    array.flags.writeable = False
    return array


def unwritten(shape: Shape, dtype: DTypeLike) -> Array:
    """An output of all ones, which is NaN in 16 bits or more and -1 as an integer."""
    array = zeros(shape, dtype)
    array.view(np.uint8).fill(0xFF)
    return array


def zeros(shape: Shape, dtype: DTypeLike) -> Array:
    """Aligned as on a GPU, so it covers the same cache lines. Untouched pages take no memory."""
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    room = np.zeros(size + _ALIGNMENT + _GAP, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def shuffle_weights(weights: Array, rows: int = 16, run_bytes: int = 16) -> Array:
    """Weights [..., N, K] in the order [..., N / rows, K / run, rows, run], with the same shape.

    Consecutive lanes then load consecutive runs. AITER's `shuffle_weight` calls `rows` the first
    number of its layout; the second does not change the order.
    """
    run = run_bytes // weights.itemsize
    tiles = weights.reshape(-1, rows, weights.shape[-1] // run, run)
    return read_only(tiles.swapaxes(1, 2).reshape(weights.shape))


def shuffle_scales(scales: Array) -> Array:
    """E8M0 scales [rows, K / 32] as bytes, in the order of AITER's `e8m0_shuffle`.

    A lane's dword holds the scales of two rows 16 apart at two steps of K. AITER pads to 256 rows
    and 8 columns and leaves the padding unset, so here it is NaN.
    """
    rows, columns = scales.shape
    padding = [(0, -rows % 256), (0, -columns % 8)]
    padded = np.pad(scales.view(np.uint8), padding, constant_values=0xFF)
    tiles = padded.reshape(-1, 2, 16, padded.shape[1] // 8, 2, 4)
    return read_only(tiles.transpose(0, 3, 5, 2, 4, 1).reshape(padded.shape))
