"""The index of the largest element."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import mismatch, real
from rocke.catalogue._fields import NUMBERS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.rows import AlongAxis


def argmax(x: Any, axis: int | None = -1, *, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    # float64 does not hold every 64-bit integer.
    keys: Any = x if x.dtype.kind in "iu" else real(x)
    return keys.argmax(axis, keepdims=keepdims)


class Argmax(AlongAxis):
    """The index of the largest element along an axis."""

    op = "argmax"
    dtype: str = flag("bf16", type=dtype_among(*NUMBERS))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"x": data.uniform((self.m, self.n), self.dtype, -100, 100)}

    def error(self, arrays: Arrays) -> float:
        return mismatch(arrays["out"], argmax(arrays["x"], **self.keywords()))


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (Argmax(5, 1001), Argmax(2, 70000, "f32"), Argmax(300, 72, "i64", axis=0))
    if not device.emulated:
        yield from (Argmax(4096), Argmax(16, 128256, "f32"), Argmax(1, 2**27, "f32"))
