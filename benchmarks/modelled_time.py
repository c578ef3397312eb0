"""A problem's time on an AMD GPU in the time model, at any size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import rocke
from rocke._arrays import numpy_dtype
from rocke.catalogue._problem import Data


class Blank(Data):
    """Zeros take no memory. Scales are ones, or kernels would take their slow paths."""

    def made(self, shape: Sequence[int], dtype: str, make: Any, by_columns: bool = False) -> Any:
        stored = (*shape[:-2], shape[-1], shape[-2]) if by_columns else shape
        array = (np.ones if dtype in ("f32", "e8m0") else np.zeros)(stored, numpy_dtype(dtype))
        return array.swapaxes(-1, -2) if by_columns else array


def modelled_seconds(problem: Any, arch: str) -> float:
    device, arrays = rocke.device(f"emu:{arch}"), problem.inputs(Blank(None))
    launches = rocke.profile(lambda: problem.run(arrays, device), partial=True)
    return sum(launch.seconds for launch in launches)
