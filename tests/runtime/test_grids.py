"""Every workgroup of a grid runs under its own index, or the launch is refused."""

import ctypes

import numpy as np
import pytest

import c_abi
import rocke
import rocke.lang as rk
from helpers.serving import Geometry, arguments

# Of y and z.
TALLEST = {"gfx1200": 65536, "gfx1201": 65536, "sm_90a": 65535}


@rk.kernel
def along_y(out: rk.Tensor[1]):
    rk.waves(1)
    _, row = rk.grid(1, out.shape[0])
    out[row] = row


@rk.kernel
def along_z(out: rk.Tensor[1]):
    rk.waves(1)
    _, _, row = rk.grid(1, 1, out.shape[0])
    out[row] = row


@pytest.mark.parametrize("kernel", [along_y, along_z], ids=["y", "z"])
def test_a_tall_grid_writes_every_row_or_is_refused(kernel, device):
    most = TALLEST.get(rocke.device(device).arch, 70000)
    out = np.full(70000, -1, np.int32)
    if most < len(out):
        with pytest.raises(
            ValueError, match=f"70000 workgroups on axis .; this device allows {most}"
        ):
            kernel(out, device=device)
        assert (out == -1).all()
    kernel(out[:most], device=device)
    assert (out[:most] == np.arange(most)).all()


def empty_kernel(arch):
    return rocke.compile_kernel(rocke.parse_ir('kernel "k" block=64 () {\n}'), arch=arch).hsaco


@pytest.mark.parametrize("arch", ["gfx1200", "gfx1201"])
def test_a_launch_by_hand_is_refused_as_well(arch):
    binary, c = empty_kernel(arch), c_abi.engine()
    with pytest.raises(ValueError, match="axis z; this device allows 65536. Put the longest axis"):
        rocke.device(f"emu:{arch}").load(binary)["k"].launch((1, 1, 65537), 64)
    function = c.function_load(c.device_open(f"emu:{arch}"), binary, len(binary), None)
    tall = ctypes.byref(Geometry((1, 65537, 1), (64, 1, 1)))
    with pytest.raises(c_abi.Failure, match="axis y; this device allows 65536"):
        c.function_launch(function, tall, *arguments(), None)


@pytest.mark.parametrize("grid", [(2**31, 1, 1), (1, 2**31, 1)])
def test_an_index_never_turns_negative(grid):
    with pytest.raises(ValueError, match="this device allows 2147483647"):
        rocke.device("emu:gfx942").load(empty_kernel("gfx942"))["k"].launch(grid, 1)
