"""A tensor that does not fit the rocke_memory that it is in is refused."""

import numpy as np
import pytest

import c_abi
from c_abi import Failure
from helpers.serving import dltensor, pointers, tensors, whole_numbers

SIZE = 64 * 512 * 4


@pytest.fixture(scope="module")
def c():
    return c_abi.engine()


@pytest.fixture
def gpu(c):
    with c.owning("device", c.device_open("emu:gfx942")) as device:
        yield device


@pytest.fixture
def allocate(c, gpu):
    held = []

    def address(size):
        held.append(c.memory_allocate(gpu, size))
        return c.memory_address(held[-1])

    yield address
    for memory in held:
        c.memory_free(memory)


def refused(name, needed, offset, size):
    where = f"from offset {offset} of a rocke_memory, which has {size}"
    return pytest.raises(Failure, match=rf"VALUE: \w+: {name} spans {needed} bytes {where}\.")


@pytest.mark.parametrize("name", ["x", "out"])
@pytest.mark.parametrize(
    ("size", "offset"), [(SIZE - 4, 0), (16, 0), (0, 0), (SIZE, 16), (SIZE, SIZE)]
)
def test_a_tensor_that_runs_past_the_end(c, gpu, allocate, name, size, offset):
    op, x = c.op_find("softmax"), np.zeros((64, 512), np.float32)
    plan = c.plan_create(op, gpu, "x=f32[64,512]", None)
    given = {"x": allocate(SIZE), "out": allocate(SIZE + 16) + 16}
    c.plan_launch(plan, *pointers(**given), None, 0, None)
    given[name] = allocate(size) + offset
    with refused(name, SIZE, offset, size):
        c.plan_launch(plan, *pointers(**given), None, 0, None)
    with refused(name, SIZE, offset, size):
        c.op_run(op, gpu, *tensors(**{k: dltensor(x, data=v) for k, v in given.items()}), "", None)


def test_memory_of_another_emulator_is_known_too(c, allocate):
    plan = c.plan_create(c.op_find("softmax"), c.device_open("emu:gfx950"), "x=f32[64,512]", None)
    with refused("out", SIZE, 0, 16):
        c.plan_launch(plan, *pointers(x=allocate(SIZE), out=allocate(16)), None, 0, None)


def test_a_reversed_tensor_that_runs_past_the_start(c, gpu, allocate):
    plan = c.plan_create(c.op_find("softmax"), gpu, "x=f32[64,512]/[-512,1]", None)
    x, out, last_row = allocate(SIZE), allocate(SIZE), SIZE - 2048
    c.plan_launch(plan, *pointers(x=x + last_row, out=out), None, 0, None)
    with refused("x", SIZE, -16, SIZE):
        c.plan_launch(plan, *pointers(x=x + last_row - 16, out=out), None, 0, None)


def test_a_workspace_that_is_smaller_than_it_is_said_to_be(c, gpu, allocate):
    problem = "a=f16[24,512] b=f16[512,40] out=f32[24,40] split_k=2"
    plan = c.plan_create(c.op_find("gemm"), gpu, problem, None)
    a, b, out = whole_numbers(24, 512), whole_numbers(512, 40), np.full((24, 40), 7, np.float32)
    given, size = pointers(a=a, b=b, out=out), c.plan_workspace_size(plan)
    with refused("the workspace", size, 0, size - 1):
        c.plan_launch(plan, *given, allocate(size - 1), size, None)
    assert (out == 7).all()
    c.plan_launch(plan, *given, allocate(size), size, None)
    np.testing.assert_array_equal(out, a.astype(float) @ b)
