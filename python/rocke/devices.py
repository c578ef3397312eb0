"""Devices by name: "hip:0", "cuda:0", or the emulator as "emu:gfx942"."""

import sys
import warnings
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from rocke import _native
from rocke._native import Device

__all__ = ["Device", "device"]

_PACKAGE = str(Path(__file__).parent)


def device(name: str | Device | None = None) -> Device:
    """The device with this name.

    With no name it is ROCKE_DEVICE, else the first GPU, else "emu:gfx950" with a warning.
    """
    if isinstance(name, str):
        return _open(name)
    if isinstance(name, Device):
        return name
    if name is None:
        chosen, for_want_of_gpu = _native.default_device()
        if for_want_of_gpu:
            _warn_of_emulation(chosen.name)
        return chosen
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(name, torch.device) and name.type == "cuda":
        index = torch.cuda.current_device() if name.index is None else name.index
        return _open(f"{'hip' if torch.version.hip else 'cuda'}:{index}")
    raise TypeError(f'a device is a name such as "hip:0" or "emu:gfx942", but was given {name!r}.')


def warn(message: str | Warning) -> None:
    """Warns at the line of the caller's own code."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@cache
def _open(name: str) -> Device:
    return _native.open_device(name)


@cache
def _warn_of_emulation(name: str) -> None:
    warn(
        f"rocke found no GPU, so it runs kernels on the emulator ({name}), which is slow. "
        "Pass device= or set ROCKE_DEVICE to choose one and silence this."
    )


def _offer_packaged_hip() -> None:
    """Points the engine at wheels that bring their own HIP, without importing them."""
    for package in ("torch", "_rocm_sdk_core"):
        spec = PathFinder.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            _native.add_hip_folder(bytes(Path(folder, "lib")))


_offer_packaged_hip()
