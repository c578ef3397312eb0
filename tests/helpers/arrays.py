"""Arrays with awkward layouts and NaN all around them, so that a stray access shows."""

import mmap

import ml_dtypes
import numpy as np

F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
HALVES = (F16, BF16)
_MARGIN = 64


def strided(values, strides=None, offset=0):
    """A copy of `values` with these strides, `offset` elements past a 16-byte boundary."""
    values = np.asarray(values)
    if strides is None:
        strides = [stride // values.itemsize for stride in np.empty_like(values, order="C").strides]
    reaches = [max(size - 1, 0) * stride for size, stride in zip(values.shape, strides)]
    before = _MARGIN - sum(reach for reach in reaches if reach < 0)
    memory = np.full(sum(map(abs, reaches)) + 3 * _MARGIN + offset, np.nan, values.dtype)
    start = before + -(memory.ctypes.data + before * values.itemsize) % 16 // values.itemsize
    view = _view(memory, start + offset, values.shape, strides)
    view[...] = values
    return view


def sparse(values, strides):
    """As `strided`, in memory that exists only where it is touched, for spans of gigabytes."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    pages = mmap.mmap(-1, count * values.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    view = _view(np.frombuffer(pages, np.uint8).view(values.dtype), 0, values.shape, strides)
    view[...] = values
    return view


def _view(memory, start, shape, strides):
    size = memory.itemsize
    return np.ndarray(shape, memory.dtype, memory, start * size, [s * size for s in strides])


def nans(shape, dtype, strides=None, offset=0):
    return strided(np.full(shape, np.nan, dtype), strides, offset)


def normal(random, shape, dtype):
    return random.standard_normal(shape, np.float32).astype(dtype)


def scattered(random, values, aligned=False):
    """`values` in a random layout. If `aligned`, rows are contiguous and start on 16 bytes."""
    order = list(range(values.ndim))
    if random.random() < 0.5:
        order[-2:] = order[-2:][::-1]
    strides, step = [0] * values.ndim, 1 if aligned or random.random() < 0.8 else 2
    for axis in reversed(order):
        strides[axis] = -step if not aligned and random.random() < 0.1 else step
        step = step * max(values.shape[axis], 1) + int(random.choice([0, 0, 1, 2, 4, 8]))
        step += -step % 8 if aligned else 0
    return strided(values, strides, 0 if aligned else int(random.choice([0, 0, 1, 2, 4])))


def only_wrote_inside(view):
    """Whether all memory around a view made here is still NaN. It clears the view."""
    view[...] = np.nan
    return bool(np.isnan(view.base.astype(np.float32)).all())
