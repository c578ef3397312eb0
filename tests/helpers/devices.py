"""The devices that a run of the tests uses."""

import pytest

import rocke

EMULATED = ("emu:gfx942", "emu:gfx950", "emu:gfx1151", "emu:gfx1201")


def chosen_devices(config):
    """Those named by --device, or else the emulated ones."""
    given = ",".join(config.getoption("device") or EMULATED)
    return list(dict.fromkeys(given.replace(",", " ").split()))


def shuffled(device, seed=3):
    """An emulator runs its waves and workgroups in a random order. A GPU stays as it is."""
    opened = rocke.device(device)
    return rocke.open_emulator(opened.arch, seed=seed) if opened.emulated else opened


def skip_unless_served(device, codegen):
    if codegen == "direct" and rocke.device(device).arch == "sm_90a":
        pytest.skip("the direct code generator is for AMD")
