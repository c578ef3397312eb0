"""comgr as the compiler. ROCKE_TEST_COMGR names a real library; version 3 also has a stand-in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rocke
from helpers import op_checks
from rocke import _native

EMPTY = 'kernel "k" () {\n}'


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    if (cc := shutil.which("cc")) is None:
        pytest.skip("needs a C compiler")
    library = tmp_path_factory.mktemp("comgr") / "libamd_comgr.so.3"
    source = Path(__file__).with_name("fake_comgr.c")
    subprocess.run([cc, "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def compile_elsewhere(library, major=3, llvm=20):
    script = f"import rocke; print(rocke.compile_kernel(rocke.parse_ir({EMPTY!r})).hsaco.decode())"
    settings = {"ROCKE_COMPILER": "comgr", "ROCKE_COMGR_LIBRARY": str(library)}
    settings |= {"FAKE_COMGR_MAJOR": str(major), "FAKE_COMGR_LLVM": str(llvm)}
    return subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
@pytest.mark.parametrize("suite", ["structure", "buffers", "across_lanes", "atoms"])
def test_comgrs_code_gives_numpys_values(comgr, suite, arch):
    op_checks.build(suite, arch).check(f"emu:{arch}", compiler="comgr")


def test_an_op_is_compiled_by_the_compiler_that_is_set(comgr, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCKE_COMPILER", "comgr")
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path))
    command = [
        sys.executable,
        "-m",
        "rocke",
        "run",
        "gemm",
        "-m64",
        "-n64",
        "-k96",
        "--device",
        "emu:gfx942",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    linkers = {
        entry.read_bytes().partition(b"Linker: ")[2][:12] for entry in tmp_path.rglob("*.kernel")
    }
    ours = rocke.compile_kernel(rocke.parse_ir(EMPTY), compiler="builtin").hsaco
    assert linkers and ours.partition(b"Linker: ")[2][:12] not in linkers


def test_comgrs_log_is_in_the_error(comgr):
    with pytest.raises(rocke.CompileError, match=r"(?s)kernel\.ll.*expected top-level entity"):
        _native.compile_llvm("nonsense", "gfx942", "comgr")


@pytest.mark.parametrize(
    ("llvm", "flavor"), [(20, "llvm20"), (21, "llvm20"), (22, "llvm22"), (24, "llvm23")]
)
def test_version_3_has_its_own_numbers_and_tells_the_flavor(stand_in, llvm, flavor):
    done = compile_elsewhere(stand_in, llvm=llvm)
    text = rocke.lower_kernel_to_llvm(rocke.parse_ir(EMPTY), llvm_flavor=flavor)
    assert done.stdout == text + "247\n", done.stderr


def test_a_library_that_cannot_serve_is_refused_by_name(stand_in, tmp_path):
    assert "is comgr 4.0, but rocke knows versions 2 and 3" in compile_elsewhere(stand_in, 4).stderr
    assert "no such action or language" in compile_elsewhere(stand_in, 2).stderr
    assert "is too old" in compile_elsewhere(stand_in, llvm=17).stderr
    assert "cannot load ROCKE_COMGR_LIBRARY" in compile_elsewhere(tmp_path / "none.so").stderr
    assert "is not comgr" in compile_elsewhere("libm.so.6").stderr


def test_comgr_is_for_amd_only(monkeypatch):
    kernel = rocke.parse_ir(EMPTY)
    with pytest.raises(ValueError, match="AMD GPUs only"):
        rocke.compile_kernel(kernel, arch="sm_90a", compiler="comgr")
    with pytest.raises(ValueError, match='compiler is "gcc", but must be builtin or comgr'):
        rocke.compile_kernel(kernel, compiler="gcc")
    monkeypatch.setenv("ROCKE_COMPILER", "comgr")
    assert rocke.compile_kernel(kernel, arch="sm_90a").compiler == "builtin"


def test_the_builtin_compiler_always_gets_its_own_flavor(monkeypatch):
    monkeypatch.setenv("ROCKE_LLVM_FLAVOR", "llvm20")
    op_checks.build("buffers", "gfx942").check("emu:gfx942")
