"""Values that differ by lane, in forms that LLVM's code generator would get wrong."""

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from rocke.core.ir import I32, IRBuilder, PtrType


@pytest.fixture(params=["llvm", "direct"])
def codegen(request, device):
    if request.param == "direct" and rocke.device(device).arch == "sm_90a":
        pytest.skip("the direct code generator is for AMD GPUs")
    return request.param


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64])
def test_a_test_for_a_zero_divisor_is_kept(device, codegen, dtype):
    @rk.kernel
    def guarded(x, y, out):
        rk.grid(1)
        t = rk.thread_id()
        a, b = x[t], y[t]
        out[0, t] = a // b if b != 0 else 0
        out[1, t] = rk.where(b != 0, a % b, -1)

    out = np.zeros((2, 4), dtype)
    guarded(dtype([7, 7, -2, -7]), dtype([2, 0, 0, 3]), out, device=device, codegen=codegen)
    assert out.tolist() == [[3, 0, 0, -3], [1, -1, -1, 2]]


def test_the_builders_operators_keep_it_too(device, codegen):
    gpu, b = rocke.device(device), IRBuilder("k")
    x, t = b.param("x", PtrType(I32, "global")), b.thread_id_x()
    v = b.global_load(x, t)
    b.global_store(x, t, b.select(v != 0, 100 // v, -1))
    binary = rocke.compile_kernel(b.kernel, arch=gpu.arch, codegen=codegen).hsaco
    values = np.int32([7, -7, 0, 5])
    gpu.load(binary)["k"].launch(1, 4, [values])
    assert values.tolist() == [14, -15, -1, 20]


def by_for(x, out, t, one):
    j = best = -1
    last = one
    for j in range(0, t, 2):
        best = j if x[j] > x[t] else best
        last = one * j
    out[t, 0], out[t, 1], out[t, 2] = best, j, last


def by_while(x, out, t, one):
    j, best, last = 0, -1, one
    while j < t:
        best = j if x[j] > x[t] else best
        last = one * j
        j += 2
    out[t, 0], out[t, 1], out[t, 2] = best, j, last


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
@pytest.mark.parametrize("body", [by_for, by_while])
def test_a_lane_keeps_what_it_had_when_it_left_a_loop(device, codegen, body, dtype):
    @rk.kernel
    def each(x, out):
        rk.grid(1)
        body(x, out, rk.thread_id(), x[1])

    x = (np.arange(8) % 5).astype(dtype)
    out, expected = np.zeros((2, 8, 3), dtype)
    for t in range(8):
        body(x, expected, t, x[1])
    each(x, out, device=device, codegen=codegen)
    assert out.tolist() == expected.tolist()
