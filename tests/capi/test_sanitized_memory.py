"""The emulator checks tensors that lie in a rocke_memory as it does host arrays."""

import numpy as np
import pytest

import c_abi
import rocke
import rocke.lang as rk
from c_abi import Failure
from emulator.building import kernel_text
from helpers.serving import arguments, dltensor, geometry, parameters, tensors
from rocke.recipes import Recipe


@pytest.fixture
def memory():
    c = c_abi.engine()
    with (
        c.owning("device", c.device_open("emu:gfx942")) as gpu,
        c.owning("memory", c.memory_allocate(gpu, 512)) as held,
    ):
        yield c, gpu, c.memory_address(held)


def test_the_gaps_of_a_view_are_out_of_bounds(memory):
    @rk.kernel
    def poke(x: rk.Tensor[2], offset: int):
        rk.grid(1)
        rk.op.store(rk.op.advance(x.pointer, offset), rk.f32(1), 0, 4)

    c, gpu, address = memory
    file = Recipe.of(poke).to_cbor()
    op = c.op_from_recipe(c.recipe_read(file, len(file)), *parameters())
    view = dltensor(np.zeros((8, 16), np.float32)[:, :4], data=address)
    c.op_run(op, gpu, *tensors(x=view), "offset=76", None)
    with pytest.raises(Failure, match="KERNEL_FAULT: out-of-bounds.*offset 80 of x, in a gap"):
        c.op_run(op, gpu, *tensors(x=view), "offset=80", None)


def test_workgroups_race_in_an_allocation(memory):
    c, gpu, address = memory
    body = "v_mov_b32 v1, 0\nv_mov_b32 v2, s2\nglobal_store_dword v1, v2, s[4:5] offset:40"
    binary = rocke.assemble(kernel_text(body, "gfx942"), "gfx942")
    with c.owning("function", c.function_load(gpu, binary, len(binary), "k")) as function:
        c.function_launch(function, geometry(1, 64), *arguments(address), None)
        with pytest.raises(Failure, match="KERNEL_FAULT: race.*byte 40 of a device allocation"):
            c.function_launch(function, geometry(2, 64), *arguments(address), None)
