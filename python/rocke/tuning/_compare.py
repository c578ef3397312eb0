"""Compares candidates' results where they are, since a download takes longer than the timing."""

import math
from collections.abc import Iterable

import ml_dtypes
import numpy as np

import rocke.lang as rk
from rocke import _native
from rocke._arrays import as_tensor, numpy_dtype
from rocke._native import Device, Tensor

_TILE = 4096


@rk.kernel
def _copy(source: rk.Tensor, goal: rk.Tensor) -> None:
    for at in rk.tiles(goal.shape, _TILE):
        goal.store(at, source.load(at, _TILE))


@rk.kernel
def _extremes(result: rk.Tensor, expected: rk.Tensor, worst: rk.Tensor) -> None:
    """The largest difference and the largest finite value, as the bits of positive floats."""
    for at in rk.tiles(result.shape, _TILE):
        x, y = result.load(at, _TILE).to(rk.f32), expected.load(at, _TILE).to(rk.f32)
        gap = rk.where((x == y) | ((x != x) & (y != y)), 0.0, abs(x - y))
        gap = rk.where(gap == gap, gap, math.inf).max()
        size = rk.where(abs(y) < math.inf, abs(y), 0.0).max()
        if rk.thread_id() < 2:
            worst.atomic_max(rk.thread_id(), (size if rk.thread_id() else gap).bitcast(rk.i32))


def copy(device: Device, source: Tensor, goal: Tensor) -> None:
    """The two have the same strides."""
    for pair in zip(_native.spans_of(source), _native.spans_of(goal)):
        _copy(*pair, device=device)


def difference(device: Device, result: Tensor, expected: Tensor, inputs: Iterable[str]) -> float:
    """The worst element's, as a fraction of what another order of rounding explains."""
    found = np.zeros(2, np.int32)
    worst = device.upload(found)
    for pair in zip(_native.spans_of(result), _native.spans_of(expected)):
        _extremes(*pair, worst, device=device)
    _native.copy_span(device, worst, as_tensor(found, "a copy"), 0)
    gap, size = map(float, found.view(np.float32))
    return 0.0 if gap == 0 else gap / max(_allowed(result.dtype, inputs, size), 1e-300)


def _allowed(dtype: str, inputs: Iterable[str], size: float) -> float:
    kind = numpy_dtype(dtype)
    if kind.kind in "iub":  # a quantised value may round the other way
        return 1 if kind.itemsize == 1 else 0
    # Sums are f32 at least, and what is rounded on the way has the type of a 16-bit input.
    step = max(float(ml_dtypes.finfo(kind).eps), 2**-10)
    if any(each == "bf16" or "8" in each for each in inputs):
        step = max(step, 2**-7)
    return 2 * step * size
