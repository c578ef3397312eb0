"""The op families that `run`, `compile` and `selftest` know, and what those ask of one."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Protocol

from rocke._lazy import load
from rocke.devices import Device

if TYPE_CHECKING:
    from rocke.cli.families._problem import OpProblem

# Each is a module of this package that is a Family.
NAMES: tuple[str, ...] = ("gemm", "attention", "rows", "conv", "moe", "delta")

Arrays = Mapping[str, Any]


class Family(Protocol):
    """A module for related ops."""

    # A class for each op. Its docstring is the op's help.
    PROBLEMS: "tuple[type[OpProblem], ...]"

    def selftest_problems(self, device: Device) -> "Iterable[OpProblem]":
        """Problems that between them meet every kernel variant and edge on that device."""


def family(name: str) -> Family:
    loaded: Family = load(f"{__name__}.{name}")
    return loaded


def add_op_parsers(
    parser: argparse.ArgumentParser, add_common: Callable[[argparse.ArgumentParser], None]
) -> None:
    """Gives `parser` a subcommand for each op. `options.op` is the name of the one chosen."""
    ops = parser.add_subparsers(title="ops", dest="op", metavar="OP", required=True)
    for kind in (kind for name in NAMES for kind in family(name).PROBLEMS):
        about = kind.__doc__
        # With abbreviations, another op's flag could pass for one of this op's: --group, --groups.
        op = ops.add_parser(kind.op, help=about, description=about, allow_abbrev=False)
        op.set_defaults(usage_error=op.error, problem_kind=kind)
        kind.add_flags(op)
        add_common(op)


def problem(options: argparse.Namespace) -> "OpProblem":
    """The problem that the flags describe."""
    kind: type[OpProblem] = options.problem_kind
    try:
        return kind.from_flags(_given(options))
    except ValueError as error:
        options.usage_error(str(error))
        raise


def problems(options: argparse.Namespace, arch: str) -> "list[OpProblem]":
    """Those of the --csv table, or else the one that the flags describe."""
    from rocke.tuning import read_problems

    if options.csv is None:
        return [problem(options)]
    return read_problems(options.csv, options.op, arch=arch, **_given(options))


def _given(options: argparse.Namespace) -> dict[str, Any]:
    names = (each.name for each in fields(options.problem_kind))
    return {name: getattr(options, name) for name in names if name in options}
