"""The `place` fixture: the PyTorch device for a test's tensors."""

import zlib
from functools import partial

import pytest

from helpers.devices import chosen_devices


@pytest.fixture
def place(request):
    """For the test's `device`, if it takes one. The others are spread over the devices, by file."""
    torch = pytest.importorskip("torch", exc_type=ImportError)
    from rocke.torch import host_device

    if "device" in request.fixturenames:
        name = request.getfixturevalue("device")
    else:
        names = chosen_devices(request.config)
        name = names[zlib.crc32(request.path.name.encode()) % len(names)]
    torch.manual_seed(0)
    torch.compiler.reset()
    with host_device(name):
        yield torch.device(
            "cpu" if name.startswith("emu") else f"cuda:{name.partition(':')[2] or 0}"
        )


@pytest.fixture
def where(place):
    """The keywords with which rocke.ops runs on tensors of `place`."""
    return {"device": "emu:gfx942"} if place.type == "cpu" else {}


@pytest.fixture
def gpu(place):
    if place.type == "cpu":
        pytest.skip("needs a GPU: pass --device")
    return place


@pytest.fixture
def compiled(place):
    """torch.compile, by default in one graph. Inductor takes minutes to build for the CPU."""
    import torch

    backend = "aot_eager" if place.type == "cpu" else "inductor"
    return partial(torch.compile, backend=backend, fullgraph=True)
