"""Run by test_installed.py in a process of its own: on_hip.py LIBRARY STAND_IN_HIP BUNDLE.

A stream of the stand-in works only when it is waited for, and its memory is the host's.
"""

import ctypes
import sys

import numpy as np
import pytest

from c_abi import Failure, Library
from helpers.serving import dltensor, pointers, tensors, whole_numbers

hip = ctypes.CDLL(sys.argv[2])
c = Library(sys.argv[1])
gemm = c.op_from_bundle(c.bundle_open_file(sys.argv[3]), "gemm")
first, second = c.device_open("hip:0"), c.device_open("hip:1")
STREAM = 0x1000


def on_second(array):
    address = c.memory_address(c.memory_allocate(second, array.nbytes))
    held = np.frombuffer((ctypes.c_char * array.nbytes).from_address(address), array.dtype)
    held[:] = array.ravel()
    return held.reshape(array.shape)


a, b = on_second(whole_numbers(24, 512)), on_second(whole_numbers(512, 40))
out = on_second(np.zeros((24, 40), np.float32))
plan = c.plan_create(gemm, second, "a=f16[24,512] b=f16[512,40] out=f32[24,40] split_k=2", None)
workspace = on_second(np.full(c.plan_workspace_size(plan), 0xFF, np.uint8))
arrays = {"a": a, "b": b, "out": out}
exported = {name: dltensor(x, device_type=10, device_id=1) for name, x in arrays.items()}

for launch in (
    lambda: c.plan_launch(plan, *pointers(**arrays), workspace.ctypes.data, workspace.size, STREAM),
    lambda: c.op_run(gemm, None, *tensors(**exported), "split_k=2", STREAM),
):
    out[:] = np.nan
    launch()
    current = ctypes.c_int(-1)
    hip.hipGetDevice(ctypes.byref(current))
    assert current.value == 0, "the current device has changed"
    for device, stream in ((first, None), (first, STREAM), (second, None)):
        c.device_synchronize(device, stream)
    assert np.isnan(out).all(), "it ran on another device or stream, or waited"
    c.device_synchronize(second, STREAM)
    np.testing.assert_array_equal(out, a.astype(float) @ b)

short = pointers(a=a, b=b, out=on_second(np.zeros(24 * 40 - 1, np.float32)))
with pytest.raises(Failure, match="out spans 3840 bytes .* which has 3836"):
    c.plan_launch(plan, *short, workspace.ctypes.data, workspace.size, STREAM)
print("both launches were right")
