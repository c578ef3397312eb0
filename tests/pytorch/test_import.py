import subprocess
import sys

import pytest

pytest.importorskip("torch", exc_type=ImportError)


def test_the_import_loads_no_compiler_and_no_framework():
    program = "import sys, rocke.torch, rocke.flash_attn; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"torch._dynamo", "torch._inductor", "transformers", "vllm"}.isdisjoint(loaded)
