"""The devices that a run of the tests uses."""

EMULATED = ("emu:gfx942", "emu:gfx950", "emu:gfx1151", "emu:gfx1201")


def chosen_devices(config):
    """Those named by --device, or else the emulated ones."""
    given = ",".join(config.getoption("device") or EMULATED)
    return list(dict.fromkeys(given.replace(",", " ").split()))
