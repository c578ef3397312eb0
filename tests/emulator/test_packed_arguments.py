"""Launches with one packed buffer of arguments, as hand-written kernels get them from HIP."""

import numpy as np
import pytest

import rocke
from emulator.building import kernel_text

# It declares a pointer, a value at byte 16 and another at 24, and copies bytes 16 to 27 out.
BODY = """
    s_load_dwordx4 s[8:11], s[0:1], 16
    s_waitcnt lgkmcnt(0)
    s_store_dwordx2 s[8:9], s[4:5], 0 glc
    s_store_dword s10, s[4:5], 8 glc"""
VALUES = ", ".join(f"{{.offset: {at}, .size: 4, .value_kind: by_value}}" for at in (16, 24))


def kernel(declared_bytes=28, pointer_kind="global_buffer"):
    text = kernel_text(BODY, "gfx942").replace("global}]", f"global}}, {VALUES}]")
    text = text.replace("segment_size: 8", f"segment_size: {declared_bytes}")
    binary = rocke.assemble(text.replace("global_buffer", pointer_kind), "gfx942")
    return rocke.open_emulator("gfx942").load(binary)["k"]


@pytest.mark.parametrize("pointer_kind", ["global_buffer", "by_value"])
def test_a_kernel_gets_the_bytes_that_it_declares(pointer_kind):
    out = np.full(3, -1, np.int32)
    args = {16: np.int32([1, 2, 3]).tobytes(), 0: out}
    kernel(pointer_kind=pointer_kind).launch(1, 64, args)
    assert list(out) == [1, 0, 3]


def test_arrays_keep_their_bounds():
    with pytest.raises(rocke.KernelFault, match="the argument at byte 0") as fault:
        kernel().launch(1, 64, {0: np.zeros(2, np.int32)})
    assert fault.value.kind == "out-of-bounds"


def test_an_argument_past_the_declared_size_is_refused():
    out = np.full(3, -1, np.int32)
    assert kernel(24).argument_ranges == [(0, 8), (16, 20)]
    with pytest.raises(ValueError, match=r"no argument at byte 24.*start at bytes \[0, 16\]"):
        kernel(24).launch(1, 64, {0: out, 16: np.int32(1), 24: np.int32(3)})
    with pytest.raises(ValueError, match="argument 2 lies past the 24 bytes"):
        kernel(24).launch(1, 64, [out, np.int32(1), np.int32(3)])


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ({0: None, 4: np.int32(1)}, ValueError, "bytes 0 and 4 overlap"),
        ({0: None, 12: np.int32(1)}, ValueError, "no argument at byte 12"),
        ({4096: None}, ValueError, "no argument at byte 4096"),
        ({-4: None}, ValueError, "byte offset"),
        ({"out": None}, TypeError, "byte offset"),
        ({16: 1}, TypeError, "the argument at byte 16 is a Python number"),
    ],
)
def test_a_bad_buffer_is_refused(args, error, message):
    with pytest.raises(error, match=message):
        kernel().launch(1, 64, args)
