"""What rocke keeps for later calls is freed with its device, and is bounded."""

import ctypes
import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.serving import run, stand_in_hip

X = np.ones(300, np.float32)


def heap_bytes():
    class Usage(ctypes.Structure):
        _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Usage
    gc.collect()
    usage = ask()
    return usage.field4 + usage.field7  # mapped blocks, and those in use in the arenas


def growth(work, times):
    for round in range(3):
        work(round)
    before = heap_bytes()
    for round in range(3, times + 3):
        work(round)
    return heap_bytes() - before


@rk.kernel
def fill(out, VALUE: rk.Const[int] = 1):
    out[0] = VALUE


USES = {
    "an op": lambda device: rocke.ops.add(X, X, device=device),
    "an op with nothing to do": lambda device: rocke.ops.silu(X[:0], device=device),
    "a kernel": lambda device: fill(np.zeros(1, np.int32), device=device),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_thousand_dropped_emulators_are_freed(use):
    assert growth(lambda seed: use(rocke.open_emulator("gfx942", seed=seed)), 1000) < 200_000


def test_a_new_emulator_gets_no_plan_of_one_that_had_its_address():
    for round in range(20):
        arch, budget = ("gfx942", "gfx1201")[round % 2], (None, None, 1)[round % 3]
        device = rocke.open_emulator(arch, max_instructions=budget)
        if budget:
            with pytest.raises(rocke.KernelFault, match="budget of 1 "):
                rocke.ops.add(X, X, device=device)
        else:
            assert (rocke.ops.add(X, X, device=device) == 2).all()
        del device


def test_a_loaded_kernel_outlives_the_name_of_its_emulator():
    b = rocke.IRBuilder("seven")
    b.global_store(b.param("out", rocke.PtrType(rocke.I32, "global")), 0, b.const_i32(7))
    b.ret()
    hsaco, out = rocke.compile_kernel(b.kernel, arch="gfx942").hsaco, np.zeros(1, np.int32)
    kernel = rocke.open_emulator("gfx942", seed=1).load(hsaco)["seven"]
    gc.collect()
    kernel.launch(1, 1, [out])
    assert out[0] == 7


def test_timing_on_an_emulator_does_not_keep_it():
    def time(seed):
        device = rocke.open_emulator("gfx942", seed=seed)
        assert rocke.timing.seconds(device, lambda: USES["an op"](device)) > 0

    assert growth(time, 20) < 200_000


def test_kernels_for_ever_new_constants_are_not_kept_without_bound():
    def call(value):
        fill(out := np.zeros(1, np.int32), VALUE=value, device="emu:gfx942", codegen="direct")
        assert out[0] == value

    each = growth(call, 20) / 20
    assert growth(call, 560) < 300 * each


def test_linking_keeps_no_memory():
    b = rocke.IRBuilder("k")
    b.ret()
    assert growth(lambda _: rocke.compile_kernel(b.kernel, arch="gfx942", cache=False), 60) < 30_000


def test_the_workspaces_of_streams_that_have_gone_are_freed():
    """The stand-in HIP library keeps a GPU's memory on the heap, and takes any stream."""
    program = """if True:
        import numpy as np, rocke
        from rocke._arrays import Call
        from rocke._invoke import operation
        from test_lifetimes import growth
        a, out = np.ones((16, 256), np.float16), np.zeros((16, 16), np.float16)
        call = Call("hip:0", a=a, b=a.T, out=out)
        request = operation("gemm").request(call.tensors, {"split_k": 4}, None, "llvm")
        _, size = request.prepare(call.device)
        assert size > 0
        assert growth(lambda i: request.run([], None, 4096 + 16 * i), 400) < 200 * size
        assert (out == 256).all()
    """
    here = Path(__file__).parent
    paths = f"{here}:{here.parent}:{here.parents[1]}/tools"
    run(sys.executable, "-c", program, ROCKE_HIP_LIBRARY=stand_in_hip(), PYTHONPATH=paths)
