"""Another LLVM in the process changes nothing, whichever is loaded first."""

import ctypes.util
import subprocess
import sys
from functools import cache
from itertools import permutations

import pytest

COMPILE = """
import hashlib, numpy, rocke
a = numpy.zeros((64, 64), numpy.float16)
kernel = rocke.ops.explain(rocke.ops.gemm, a, a, arch="gfx942").kernel
binary = rocke.compile_kernel(kernel, arch="gfx942", cache=False).hsaco
digest = hashlib.sha256(binary).hexdigest()
"""
# Each uses its LLVM, so that it has registered its targets and options.
LOADERS = {
    "rocke": COMPILE,
    "triton": "from triton._C.libtriton import llvm; llvm.init_targets()",
    "system": """
import ctypes
shared = ctypes.CDLL(LIBRARY, ctypes.RTLD_GLOBAL)
shared.LLVMInitializeAMDGPUTargetInfo(), shared.LLVMInitializeAMDGPUTarget()
""",
}
# Triton itself crashes when it is imported after a global libLLVM, with or without rocke.
ORDERS = [order for order in permutations(LOADERS) if order.index("triton") < order.index("system")]
ORDERS += [("system", "rocke")]


@cache
def shared_llvm():
    found = (ctypes.util.find_library(f"LLVM-{version}") for version in range(22, 13, -1))
    return next(filter(None, found), None) or pytest.skip("needs a shared libLLVM")


@cache
def digest_after(*order):
    steps = [f"LIBRARY = {shared_llvm()!r}", *map(LOADERS.get, order), COMPILE, "print(digest)"]
    return subprocess.check_output([sys.executable, "-c", "\n".join(steps)], text=True)


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_the_same_bytes_come_out_as_alone(order):
    pytest.importorskip("triton")
    assert digest_after(*order) == digest_after()
