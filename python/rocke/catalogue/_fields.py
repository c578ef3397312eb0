"""The fields of a problem. A reader takes a value or its text. A bad one is a ValueError."""

import math
import re
from collections.abc import Callable
from dataclasses import field
from typing import Any, TypeVar

from rocke._arrays import dtype_name

T = TypeVar("T")

HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f32")
FP8 = ("fp8e4m3", "bf8e5m2", "fp8e4m3fnuz", "bf8e5m2fnuz")
NUMBERS = (*FLOATS, "f64", *FP8, "i8", "i32", "i64")


def flag(default: T, help: str = "", **more: Any) -> T:
    """A field with its help, and maybe its `choices` or the reader that is its `type`.

    Without a reader, an int is a size and a bool is a switch.
    """
    return field(default=default, metadata={"help": help, **more})


def _whole(least: int, bits: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        text = str(value).removesuffix(".0")  # a data frame's row holds its sizes as floats
        if not re.fullmatch(r"-?\d+", text) or not least <= int(text) < 2**bits:
            raise ValueError(f"{text!r} is not a whole number from {least} to 2**{bits} - 1")
        return int(text)

    return read


size, count, integer = _whole(0, 31), _whole(1, 31), _whole(-(2**63), 63)


def several(read: Callable[[Any], int]) -> Callable[[Any], tuple[int, ...]]:
    """Takes a sequence, or text such as 2x128x4."""
    return lambda value: tuple(
        map(read, value if isinstance(value, (tuple, list)) else str(value).lower().split("x"))
    )


def finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value!r} is not a finite number")
    return number


def share(value: Any) -> float:
    if not 0 <= (number := float(value)) <= 1:
        raise ValueError(f"{value!r} is not a number from 0 to 1")
    return number


def word(value: Any) -> str:
    return str(value).lower()


def dtype_among(*allowed: str) -> Callable[[Any], str]:
    """Takes any usual spelling of these types, or with none named of any. Gives the short name."""

    def read(value: Any) -> str:
        name = value.lower() if isinstance(value, str) else dtype_name(value)
        # Tables have types as a program prints them, such as torch.bfloat16.
        name = re.sub(r"^(torch|numpy|np|jnp|tl|ml_dtypes|dtypes)\.", "", name)
        try:
            # PyTorch counts 4-bit floats in pairs, and a problem's sizes count them singly.
            name = name if name in allowed else dtype_name(name).removesuffix("x2")
        except ValueError:
            if not allowed:
                raise
        if allowed and name not in allowed:
            raise ValueError(f"this op takes {' or '.join(allowed)}, not {value!r}")
        return name

    return read
