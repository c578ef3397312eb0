"""Launches a code object as AITER does: with a block of bytes that its host code lays out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocke.devices import Device

# An array passes as its address, None as a null pointer, and a Python number as 32 bits.
Argument = NDArray[Any] | np.generic | int | float | None


def in_slots(*arguments: Argument) -> dict[int, Argument]:
    """AITER's usual layout, in which each argument has 16 bytes."""
    return {16 * slot: argument for slot, argument in enumerate(arguments)}


def in_struct(*arguments: Argument) -> dict[int, Argument]:
    """The layout of a C struct, in which each argument is aligned to its own size."""
    placed, end = {}, 0
    for argument in arguments:
        size = len(_bytes_of(argument))
        offset = end + -end % size
        placed[offset], end = argument, offset + size
    return placed


def launch(
    device: Device,
    file: Path,
    grid: int | Sequence[int],
    block: int,
    arguments: Mapping[int, Argument],
    shared_bytes: int = 0,
    indirect: Sequence[NDArray[Any]] = (),
) -> None:
    """Runs the only kernel of `file`. `arguments` are by byte offset, and other bytes are zero.

    AITER gives all kernels of a family the same block. As under HIP, a kernel gets only the parts
    that its metadata declares. `indirect` has the arrays whose addresses are in other arrays.
    """
    module = device.load(file.read_bytes())
    (name,) = module.kernel_names
    kernel = module[name]
    ranges = kernel.argument_ranges
    values = {
        offset: each if isinstance(each, np.ndarray) else _bytes_of(each)
        for offset, each in arguments.items()
        if any(first < offset + len(_bytes_of(each)) and offset < end for first, end in ranges)
    }
    kernel.launch(grid, block, values, shared_bytes, indirect=indirect)


def _bytes_of(argument: Argument) -> bytes:
    if argument is None or isinstance(argument, np.ndarray):
        return bytes(8)
    if isinstance(argument, np.generic):
        return argument.tobytes()
    if isinstance(argument, float):
        return np.float32(argument).tobytes()
    return argument.to_bytes(4, "little", signed=argument < 0)
