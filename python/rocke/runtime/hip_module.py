"""rocKE's way to ask which GPU a program will run on."""

from rocke.devices import device

__all__ = ["get_device_arch"]


def get_device_arch() -> str:
    """The target of the default device, such as "gfx950". Without a GPU, that is the emulator."""
    return device().arch
