"""The ops as subcommands. An op's flags are the fields of its problems."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import Field
from functools import partial
from typing import TYPE_CHECKING, Any

from rocke.catalogue import Problem, kind_of, kinds
from rocke.catalogue._problem import read_field
from rocke.cli import flags, kernels

if TYPE_CHECKING:
    from rocke.tuning._kernels import KernelCall


def op_parsers(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """A new subcommand of `parser` for each op, and one for a user's kernel.

    `options.op` is the name of the one chosen.
    """
    ops = parser.add_subparsers(title="ops", dest="op", metavar="OP", required=True)
    for name, kind in kinds().items():
        # With abbreviations, another op's flag could pass for one of this op's: --group, --groups.
        op = ops.add_parser(name, help=kind.__doc__, description=kind.__doc__, allow_abbrev=False)
        op.set_defaults(usage_error=op.error)
        for each in kind.fields():
            _add_flag(op, each)
        yield op
    own = ops.add_parser(
        kernels.NAME, help=kernels.ABOUT, description=kernels.ABOUT, allow_abbrev=False
    )
    own.set_defaults(usage_error=own.error)
    kernels.add_arguments(own)
    yield own


def _add_flag(parser: argparse.ArgumentParser, field: Field[Any]) -> None:
    """Only those that the user gives appear among the options."""
    default, settings = field.default, {"help": field.metadata.get("help", "")}
    if isinstance(default, bool):
        settings["action"] = argparse.BooleanOptionalAction if default else "store_true"
    else:
        settings["type"] = flags.checked(partial(read_field, field))
    if choices := field.metadata.get("choices"):
        settings["metavar"] = f"{{{','.join(map(str, choices))}}}"
    if default is not None and default is not False:
        typed = "x".join(map(str, default)) if isinstance(default, tuple) else default
        settings["help"] += f" (default: {typed})"
    name = "-" * min(len(field.name), 2) + field.name.replace("_", "-")
    parser.add_argument(name, default=argparse.SUPPRESS, **settings)


def from_flags(options: argparse.Namespace) -> Problem:
    try:
        return kind_of(options.op).from_fields(_given(options))
    except ValueError as error:
        options.usage_error(str(error))
        raise


def from_table_or_flags(options: argparse.Namespace, arch: str) -> "Sequence[Problem | KernelCall]":
    if options.op == kernels.NAME:
        return kernels.calls(options)
    if options.csv is None:
        return [from_flags(options)]
    from rocke.tuning import read_problems

    return read_problems(options.csv, options.op, arch=arch, **_given(options))


def _given(options: argparse.Namespace) -> dict[str, Any]:
    names = (each.name for each in kind_of(options.op).fields())
    return {name: getattr(options, name) for name in names if name in options}
