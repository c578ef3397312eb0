"""Flags and value types that commands share. A bad value is a usage error."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from rocke import _native, devices
from rocke.catalogue import _fields
from rocke.compiler import CODE_GENERATORS

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Keeps the message of a ValueError, which argparse would replace with its own."""

    def parse_flag(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_flag


size, count = checked(_fields.size), checked(_fields.count)


def add_arch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        required=True,
        type=checked(_native.canonical_arch),
        help=f"the target: {', '.join(_native.known_arches())}, or a product such as MI300X",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=checked(devices.device),
        help="hip:N, cuda:N or emu:ARCH (default: ROCKE_DEVICE, else a GPU, else emu:gfx950)",
    )


def add_codegen(parser: argparse.ArgumentParser, default: str | None = "llvm") -> None:
    parser.add_argument(
        "--codegen",
        choices=CODE_GENERATORS,
        default=default,
        type=str.lower,
        help="LLVM's code generator, or rocke's own for AMD GPUs (default: llvm)",
    )


def add_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--csv",
        metavar="FILE",
        help="a problem in each row, with the flags as columns; flags fill its empty cells",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")
