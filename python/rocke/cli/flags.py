"""Flags and value types that commands share. A bad value is a usage error."""

import argparse
import math
import re
from collections.abc import Callable
from typing import TypeVar

from rocke import _native, devices
from rocke._arrays import dtype_name
from rocke.compiler import CODE_GENERATORS

T = TypeVar("T")


def _checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Keeps the message of a ValueError, which argparse would replace with its own."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


@_checked
def size(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise ValueError(f"{text!r} is not a whole number from 0 to 2**31 - 1")
    return int(text)


@_checked
def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ValueError(f"{text!r} is not a whole number from 1 to 2**31 - 1")
    return int(text)


@_checked
def real(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text!r} is not a finite number")
    return number


@_checked
def share(text: str) -> float:
    if not 0 <= (number := float(text)) <= 1:
        raise ValueError(f"{text!r} is not a number from 0 to 1")
    return number


def bare_dtype(text: str) -> str:
    """Without the module that a program prints before it, as in torch.bfloat16."""
    return re.sub(r"^(torch|numpy|np|jnp|tl|ml_dtypes|dtypes)\.", "", text.lower())


def dtype_among(*allowed: str) -> Callable[[str], str]:
    """Takes any usual spelling of these types, and gives the short name."""

    @_checked
    def parse(text: str) -> str:
        try:
            # PyTorch counts 4-bit floats in pairs, and a problem's sizes count them singly.
            if (name := dtype_name(bare_dtype(text)).removesuffix("x2")) in allowed:
                return name
        except ValueError:
            pass
        raise ValueError(f"this op takes {' or '.join(allowed)}, not {text!r}")

    return parse


def add_arch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        required=True,
        type=_checked(_native.canonical_arch),
        help=f"the target: {', '.join(_native.known_arches())}, or a product such as MI300X",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_checked(devices.device),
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
