"""How an op sees the caller's arrays, and which device it runs on."""

import gc
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest

from rocke._arrays import Call, as_tensor, dtype_name

EMULATOR = "emu:gfx942"


class OnlyDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDlpack(OnlyDlpack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack, OldDlpack])
def test_a_view_keeps_its_address_shape_and_strides(wrap):
    array = np.zeros((6, 10), np.float16)[4::-2, 3::3]
    tensor = as_tensor(wrap(array), "a")
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((3, 3), (-20, 3), "f16")
    assert (tensor.address, tensor.gpu, tensor.writable) == (array.ctypes.data, None, True)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack, OldDlpack])
def test_a_view_keeps_its_array_alive_and_no_longer(wrap):
    array = np.zeros(4)
    watched, tensor = weakref.ref(array), as_tensor(wrap(array), "a")
    del array
    gc.collect()
    assert watched() is not None
    del tensor
    assert watched() is None


def test_read_only_bfloat16_is_taken_as_it_is():
    tensor = as_tensor(np.broadcast_to(np.ones(3, ml_dtypes.bfloat16), (2, 3)), "a")
    assert (tensor.dtype, tensor.strides, tensor.writable) == ("bf16", (0, 1), False)


@pytest.mark.parametrize(
    ("array", "error", "cause"),
    [
        (np.zeros(2, ">f2"), ValueError, "bytes are swapped"),
        (np.zeros(2, "f4,u1")["f0"], ValueError, "stride of 5 bytes"),
        (np.ma.zeros(2), TypeError, "masked"),
        (np.zeros(2, complex), TypeError, "complex128"),
        (OnlyDlpack(np.zeros(2, complex)), TypeError, "no such element type"),
        ([1.0, 2.0], TypeError, "its type, list, is not"),
    ],
)
def test_an_unusable_array_is_refused_by_name(array, error, cause):
    with pytest.raises(error, match=f"cannot use bias: .*{cause}"):
        Call(EMULATOR, a=np.zeros(2), bias=array)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        ("HALF", "f16"),
        (np.float16, "f16"),
        (np.dtype("int32"), "i32"),
        (ml_dtypes.bfloat16, "bf16"),
        (ml_dtypes.float8_e4m3fnuz, "fp8e4m3fnuz"),
    ],
)
def test_types_have_one_name(dtype, name):
    assert dtype_name(dtype) == name


@pytest.mark.parametrize("dtype", [None, 3, [], np.complex64, ml_dtypes.float8_e4m3])
def test_other_things_are_not_types(dtype):
    with pytest.raises(TypeError, match="not an element type"):
        dtype_name(dtype)


def test_a_call_makes_results_of_its_inputs_kind():
    call = Call(EMULATOR, a=np.zeros(2), bias=None)
    array, tensor = call.empty((2, 3), "bf16")
    assert (call.device.name, call.stream, call.tensors.get("bias")) == (EMULATOR, 0, None)
    assert (array.dtype, array.shape) == (ml_dtypes.bfloat16, (2, 3))
    assert tensor.address == array.ctypes.data


def test_arrays_of_two_kinds_are_refused():
    with pytest.raises(TypeError, match="a is from numpy, but b is from"):
        Call(EMULATOR, a=np.zeros(2), b=OnlyDlpack(np.zeros(2)))


def test_torch_is_not_imported_for_numpy_arrays():
    program = (
        "import sys, numpy, rocke._arrays as a;"
        f"a.Call('{EMULATOR}', x=numpy.zeros(1)).device.synchronize();"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_torch_views_are_used_in_place(torch):
    array = torch.zeros(4, 6, dtype=torch.bfloat16)[1:, ::2].T
    call = Call(EMULATOR, a=array)
    assert (call.tensors["a"].address, call.tensors["a"].strides) == (array.data_ptr(), (2, 6))
    result, tensor = call.empty((5,), dtype_name(torch.float16))
    assert (result.dtype, result.data_ptr()) == (torch.float16, tensor.address)


def test_a_gradient_is_never_dropped_silently(torch):
    weight = torch.nn.Parameter(torch.zeros(2))
    with pytest.warns(UserWarning, match="b requires a gradient"):
        Call(EMULATOR, b=weight)
    with pytest.raises(ValueError, match="out: it requires a gradient"):
        Call(EMULATOR, out=weight)
    with torch.no_grad():
        assert Call(EMULATOR, out=weight).tensors["out"].address == weight.data_ptr()


def test_torch_tensors_without_plain_memory_are_refused(torch):
    negated = torch.ones(2, dtype=torch.complex64).conj().imag
    for array in (torch.zeros(2, device="meta"), torch.zeros(2).to_sparse(), negated):
        with pytest.raises((TypeError, ValueError), match="cannot use a"):
            as_tensor(array, "a")


def test_gpu_tensors_run_where_they_live_on_the_current_stream(torch, device):
    if device.startswith("emu"):
        pytest.skip("needs a GPU: pass --device")
    array = torch.zeros(2, device=f"cuda:{device.partition(':')[2] or 0}")
    with torch.cuda.stream(stream := torch.cuda.Stream(array.device)):
        call = Call(None, a=array)
    assert (call.device.name, call.stream) == (call.tensors["a"].gpu, stream.cuda_stream)
    assert call.empty((1,), "f16")[0].device == array.device
    with pytest.raises(ValueError, match="b is on the host"):
        Call(None, a=array, b=torch.zeros(2))
    with pytest.raises(ValueError, match="leave out device="):
        Call(EMULATOR, a=array)
