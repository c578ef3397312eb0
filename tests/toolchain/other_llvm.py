"""Compiles LLVM IR with a libLLVM, through its C interface, in a process of its own.

usage: other_llvm.py LIBRARY [ARCH FILE.ll]...
It writes FILE.o beside each file, and prints what it saw as JSON.
"""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

llvm = ctypes.CDLL(sys.argv[1])
TRIPLE = b"amdgcn-amd-amdhsa"
DEFAULT_LEVEL, PIC, OBJECT_FILE, RETURN_STATUS = 2, 2, 1, 2


def call(name, *arguments, gives=c_void_p):
    function = getattr(llvm, "LLVM" + name)
    function.restype = gives
    result = function(*arguments)
    return c_void_p(result) if gives is c_void_p else result


def must(name, *arguments):
    message = c_char_p()
    if call(name, *arguments, byref(message), gives=c_int):
        sys.exit(f"{name}: {message.value.decode()}")


def intrinsics(module):
    function = call("GetFirstFunction", module)
    while function:
        if call("GetIntrinsicID", function, gives=c_uint):
            yield call("GetValueName2", function, byref(c_size_t()), gives=c_char_p).decode()
        function = call("GetNextFunction", function)


def compile_file(arch, path):
    target, module, text = c_void_p(), c_void_p(), Path(path).read_bytes()
    must("GetTargetFromTriple", TRIPLE, byref(target))
    machine = call("CreateTargetMachine", target, TRIPLE, arch.encode(), b"", DEFAULT_LEVEL, PIC, 0)
    source = call("CreateMemoryBufferWithMemoryRangeCopy", text, c_size_t(len(text)), b"kernel")
    must("ParseIRInContext", call("ContextCreate"), source, byref(module))
    must("VerifyModule", module, RETURN_STATUS)
    layout = call(
        "CopyStringRepOfTargetData", call("CreateTargetDataLayout", machine), gives=c_char_p
    )
    seen = {"data_layout": layout.decode(), "intrinsics": sorted(intrinsics(module))}
    must(
        "TargetMachineEmitToFile", machine, module, bytes(Path(path).with_suffix(".o")), OBJECT_FILE
    )
    return seen


for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
    call(f"InitializeAMDGPU{part}")
version = [c_uint() for _ in range(3)]
call("GetVersion", *map(byref, version))
files = [compile_file(*pair) for pair in zip(sys.argv[2::2], sys.argv[3::2])]
print(json.dumps({"major": version[0].value, "files": files}))
