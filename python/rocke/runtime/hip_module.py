"""rocKE's way to ask which GPU a program will run on."""

from rocke import devices

__all__ = ["get_device_arch"]


def get_device_arch(device: int | None = None) -> str:
    """The target of this HIP device, such as "gfx950", or else of the default device.

    Without a GPU, the default device is the emulator.
    """
    return devices.device(None if device is None else f"hip:{device}").arch
