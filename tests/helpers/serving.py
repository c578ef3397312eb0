"""For the tests of the C ABI, the files and the native commands."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import c_abi

CHECKOUT = Path(__file__).resolve().parents[2]
KEPT = CHECKOUT / "tests/recipe/data/v1"
P = ctypes.c_void_p
_CODES = {"bfloat16": 4, "float8_e4m3fnuz": 11}  # which not every NumPy exports


def build_folder():
    folder = c_abi.engine_path().parents[1]
    if not (folder / "CMakeCache.txt").exists():
        pytest.skip("needs the build folder of a checkout, not a wheel")
    return folder


def stand_in(name):
    library = build_folder() / "tests/runtime/drivers" / name
    if not library.exists():
        pytest.skip(f"needs the stand-in {name}, which `make test-cpp` builds")
    return library


def stand_in_hip():
    return stand_in("libamdhip64.so")


def replay_command(prefix):
    """The rocke-replay to test: ROCKE_REPLAY_CLI, else the installed one."""
    chosen = os.environ.get("ROCKE_REPLAY_CLI")
    if chosen and not Path(chosen).is_file():
        raise FileNotFoundError(f"ROCKE_REPLAY_CLI is {chosen}, and there is no such file.")
    return Path(chosen).resolve() if chosen else prefix / "bin/rocke-replay"


def run(*words, status=0, input=None, cwd=None, **variables):
    """The finished process. Another exit status fails the test, showing the command's stderr."""
    words = [str(word) for word in words]
    ours = ["LD_LIBRARY_PATH", "ROCKE_DEVICE", "ROCKE_LLVM_FLAVOR"]
    if words[0] != sys.executable:
        ours.append("PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    environment |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(words, input=input, cwd=cwd, env=environment, capture_output=True)
    done.stderr = done.stderr.decode(errors="replace")
    said = done.stderr or done.stdout.decode(errors="replace")[-4000:]
    assert done.returncode == status, f"{words} gave {done.returncode}:\n{said}"
    return done


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_i32, _u8, _axes = ctypes.c_int32, ctypes.c_uint8, ctypes.c_uint32 * 3
DLTensor = _struct(
    data=P, device_type=_i32, device_id=_i32, ndim=_i32, code=_u8, bits=_u8,
    lanes=ctypes.c_uint16, shape=P, strides=P, byte_offset=ctypes.c_uint64,
)  # fmt: skip
Parameter = _struct(name=ctypes.c_char_p, text=ctypes.c_char_p, integer=ctypes.c_int64)
Geometry = _struct(grid=_axes, block=_axes, cluster=_axes, shared_bytes=ctypes.c_uint32)
_Named = _struct(name=ctypes.c_char_p, address=P)
_Argument = _struct(data=P, size=ctypes.c_size_t)


def _listed(kind, rows, keep=None):
    array = (kind * len(rows))(*rows)
    array.keep = keep
    return array, len(rows)


def parameters(**given):
    rows = [
        (name.encode(), *((value.encode(), 0) if isinstance(value, str) else (None, value)))
        for name, value in given.items()
    ]
    return _listed(Parameter, rows)


def dltensor(array, **changes):
    """The DLTensor that NumPy itself exports, which starts its DLManagedTensor."""
    if code := _CODES.get(array.dtype.name):
        array, changes = array.view(f"u{array.itemsize}"), {"code": code} | changes
    capsule = array.__dlpack__()
    pointer = ctypes.PYFUNCTYPE(P, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    tensor = DLTensor.from_buffer_copy(DLTensor.from_address(pointer(capsule, b"dltensor")))
    tensor.capsule = capsule
    for name, value in changes.items():
        setattr(tensor, name, value)
    return tensor


def tensors(**given):
    held = {k: dltensor(v) if isinstance(v, np.ndarray) else v for k, v in given.items()}
    return _listed(_Named, [(k.encode(), ctypes.addressof(v)) for k, v in held.items()], held)


def pointers(**given):
    rows = [(k.encode(), v if isinstance(v, int) else v.ctypes.data) for k, v in given.items()]
    return _listed(_Named, rows, given)


def arguments(*given):
    """An int is a device pointer, and a NumPy scalar a value."""
    held = [each if isinstance(each, int) else np.array(each) for each in given]
    rows = [(x, 0) if isinstance(x, int) else (x.ctypes.data, x.nbytes) for x in held]
    return _listed(_Argument, rows, held)


def geometry(workgroups, threads):
    return ctypes.byref(Geometry((workgroups, 1, 1), (threads, 1, 1)))


def whole_numbers(*shape, dtype=np.float16):
    """Small ones, so that sums of their products are exact."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def scaled(c, device, function):
    """What a function like the kept kernel makes of 0, 1, ..., 63 and the factor 3."""
    x = np.arange(64, dtype=np.float32)
    with c.owning("memory", c.memory_allocate(device, x.nbytes)) as memory:
        c.memory_write(memory, 0, x.ctypes.data, x.nbytes, None)
        given = arguments(c.memory_address(memory), np.float32(3))
        c.function_launch(function, geometry(1, 64), *given, None)
        c.memory_read(memory, 0, x.ctypes.data, x.nbytes, None)
    return x.tolist()


SCALED = list(range(0, 192, 3))


def options_of(call):
    """A call's text without its op and its tensors."""
    return " ".join(word for word in call.split()[1:] if not re.search(r"=\w+\[", word))
