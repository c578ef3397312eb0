"""What an installation promises: one version, a lazy import, a hidden LLVM, a helpful failure."""

import ctypes
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import rocke
from rocke import _native

CHECKOUT = Path(__file__).parents[2]


def test_the_engine_has_the_packages_version():
    assert _native.version() == rocke.__version__


def test_importing_loads_no_native_code():
    program = "import sys, rocke; print({'rocke._native', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_library_hides_llvm_and_does_not_need_one_installed():
    mapped = Path("/proc/self/maps").read_text().splitlines()
    path = next(line.split(maxsplit=5)[5] for line in mapped if line.endswith("/librocke.so.1"))
    library = ctypes.CDLL(path)  # a lookup through it also searches what it depends on
    assert hasattr(library, "_ZN5rocke7versionEv")
    for symbol in ("LLVMContextCreate", "LLVMInitializeAMDGPUTarget", "_ZN4llvm4errsEv"):
        assert not hasattr(library, symbol)


@pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake")
def test_a_source_build_names_all_that_it_lacks_at_once(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("fmt", "nlohmann_json")]
    result = subprocess.run(
        ["cmake", "-S", CHECKOUT, "-B", tmp_path, f"-DPython_EXECUTABLE={sys.executable}", *hidden],
        env=os.environ | {"LLVM_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    message = " ".join(result.stderr.split())
    assert result.returncode != 0
    assert message.count("CMake Error") == 1
    assert "apt-get install libfmt-dev nlohmann-json3-dev llvm-22-dev liblld-22-dev" in message
    assert "which LLVM_DIR" in message


@pytest.mark.skipif(find_spec("torch") is None, reason="needs PyTorch")
def test_pytorch_can_be_imported_after_the_engine():
    done = subprocess.run(
        [sys.executable, "-c", "import rocke._native, torch"], capture_output=True
    )
    assert done.returncode == 0, done.stderr
