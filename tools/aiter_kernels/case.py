"""What every family gives the scripts that check and time AITER's kernels."""

import csv
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocke.devices import Device

ARCHES = ("gfx942", "gfx950")


@dataclass(frozen=True)
class Case:
    """One code object on one small problem."""

    family: str  # a row of the table, such as "GEMM, int8"
    arch: str
    file: Path
    problem: str
    # Launches it, and gives its largest difference from NumPy as a multiple of the bound.
    check: Callable[[Device], float]
    # The kinds of finding that are true of this kernel, each with what the kernel does.
    findings: Mapping[str, str] = field(default_factory=dict)
    # One of those findings spoils the answer in the emulator. It counts as no match.
    spoiled: bool = False


@dataclass(frozen=True)
class MeasuredRun:
    """A time that AMD published, and the launches that it is the sum of."""

    family: str
    arch: str
    compute_units: int
    problem: str
    group: str  # runs of one group are held out together: a weight's shape, or a length
    seconds: float
    launch: Callable[[Device], None]  # on arrays that are not filled


@dataclass(frozen=True)
class Suite:
    """What a module checks."""

    # The files of each family, as patterns under hsa/ARCH in which * also matches a slash.
    objects: Mapping[str, tuple[str, ...]]
    # Every worker process lists the cases again, so arrays are made only when one is checked.
    cases: Callable[[Path], Iterator[Case]]
    measured_runs: Callable[[Path], Iterator[MeasuredRun]] | None = None


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, skipinitialspace=True))
