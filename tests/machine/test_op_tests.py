"""The tests of the covered ops, unchanged, through the direct code generator.

Each case runs on one target, which conftest.py picks. With --device, it runs on all that are named.
"""

import importlib
import inspect

import numpy as np
import pytest

import rocke
from rocke import _native


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    request = _native.Operation.request

    def redirected(operation, tensors, options, config, codegen):
        return request(operation, tensors, options, config, "direct")

    monkeypatch.setattr(_native.Operation, "request", redirected)


def borrowed(name):
    """A class of those tests of tests/ops/NAME.py that run on each device."""
    tests = {
        name: staticmethod(test)
        for name, test in vars(importlib.import_module(f"ops.{name}")).items()
        if name.startswith("test_") and "device" in inspect.signature(test).parameters
    }
    assert tests
    return type(name, (), tests)


TestGemm = borrowed("test_gemm")
TestGemmFormats = borrowed("test_gemm_formats")
TestGemmWork = borrowed("test_gemm_work")
TestAttention = borrowed("test_attention")
TestPagedAttention = borrowed("test_paged_attention")
TestRows = borrowed("test_rows")
TestRowAccesses = borrowed("test_rows_accesses")
TestElementwise = borrowed("test_elementwise")


def test_the_ops_here_do_take_the_direct_path():
    with pytest.raises(rocke.CompileError, match="direct code generator"):
        rocke.ops.softmax(np.ones((1, 8), np.float32), device="emu:gfx90a")
