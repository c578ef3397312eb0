"""Runs a problem on random data and compares the result with float64."""

from dataclasses import dataclass

import numpy as np

from rocke.cli.families import Arrays
from rocke.cli.families._problem import OpProblem
from rocke.devices import Device


@dataclass(frozen=True)
class Checked:
    arrays: Arrays
    kernel: str
    explanation: str
    error: float  # as a fraction of what rounding allows
    modelled_seconds: float  # NaN on a GPU, and where the emulator has no model

    @property
    def passed(self) -> bool:
        return self.error <= 1  # false for NaN


def check(problem: OpProblem, device: Device, seed: int = 0, codegen: str = "llvm") -> Checked:
    arrays = problem.arrays(np.random.default_rng(seed))
    kernel, explanation = problem.explain(arrays, device)
    seconds = device.time(lambda: problem.run(arrays, device, codegen))
    # A GPU's clock has also counted compiling and copying.
    modelled = seconds if device.emulated else float("nan")
    error = float(problem.error_on(arrays, device.arch))
    return Checked(arrays, kernel, explanation, error, modelled)
