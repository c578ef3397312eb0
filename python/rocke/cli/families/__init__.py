"""The op families that `run`, `compile` and `selftest` know, and what those ask of one."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from rocke.devices import Device

# Each is a module of this package that has the functions of Family.
NAMES: tuple[str, ...] = ("gemm",)

Arrays = Mapping[str, Any]


class Problem(Protocol):
    """One problem of a family: a dataclass whose fields go into reports, with a short str()."""

    @property
    def flops(self) -> int:
        """The arithmetic that it takes."""

    def arrays(self, random: np.random.Generator) -> Arrays:
        """NumPy arrays by name: random inputs, and outputs full of NaN."""

    def run(self, arrays: Arrays, device: Device) -> None:
        """Fills the outputs. The arrays may have been through Device.upload."""

    def error(self, arrays: Arrays) -> float:
        """The worst error against float64, as a fraction of what rounding allows."""

    def explain(self, arrays: Arrays, device: Device) -> tuple[str, str]:
        """The name of the kernel that run() uses, and the reason for that choice."""

    def kernel(self, arch: str) -> Any:
        """The KernelDef for this problem on that target."""


class Family(Protocol):
    """A module for one op. Its docstring is its help."""

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        """Adds the flags that describe a problem, each with a default."""

    def problem(self, options: argparse.Namespace) -> Problem:
        """The problem that the flags describe."""

    def selftest_problems(self, device: Device) -> Iterable[Problem]:
        """Problems that between them meet every kernel variant and edge on that device."""


def family(name: str) -> Family:
    module: Any = import_module(f"{__name__}.{name}")
    loaded: Family = module
    return loaded


def add_op_parsers(
    parser: argparse.ArgumentParser, add_common: Callable[[argparse.ArgumentParser], None]
) -> None:
    """Gives `parser` a subcommand for each op. `options.op` is the name of the one chosen."""
    ops = parser.add_subparsers(title="ops", dest="op", metavar="OP", required=True)
    for name in NAMES:
        about = family(name).__doc__
        op = ops.add_parser(name, help=about, description=about)
        op.set_defaults(usage_error=op.error)
        family(name).add_flags(op)
        add_common(op)
