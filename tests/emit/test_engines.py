"""The Python engine gives the C++ engine's bytes, and needs no native code."""

import os
import subprocess
import sys

import pytest

import rocke
from helpers.every_op import kernel_of_every_op, optimized_text
from helpers.random_kernels import random_kernel
from rocke import _native
from rocke.core import python_engine
from rocke.core.arch import known_arches
from rocke.core.lower_llvm import LLVM_FLAVORS
from rocke.core.python_engine import lower_text

AWKWARD = r"""kernel "9 \22\0A\C3\A9" block=512 waves=2 (%p ", \5C": ptr<f32,global>, %n "": i64) {
  %nan = const [0x7F800001] : f32x2
  store %p %nan [0, 4] @"\22, x: \5C\0A\00\C3\A9.py":4294967295
  %byte = const [0xFE] : fp8e4m3
  %one = const [1] : i64
  for %one %n %one @"":1 (%i: i64) {
    store %p %byte [8, 1]
    yield
  }
}
"""


def assert_same(kernel, arch, flavor):
    text = optimized_text(kernel)
    assert lower_text(text, arch, flavor) == _native.lower_to_llvm(kernel, arch, flavor)


@pytest.mark.parametrize("arch", known_arches())
def test_the_engines_agree_on_every_op(arch):
    kernel = kernel_of_every_op(arch)
    for flavor in LLVM_FLAVORS:
        assert_same(kernel, arch, flavor)


@pytest.mark.parametrize("arch", ["gfx950", "sm_90a"])
def test_the_engines_agree_on_random_kernels(arch):
    for seed in range(8):
        assert_same(random_kernel(seed, arch).kernel, arch, "llvm22")


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_names_and_file_names_stay_text(arch):
    artifact = rocke.compile_kernel(rocke.parse_ir(AWKWARD), arch=arch, backend="both")
    assert artifact.kernel_name == "kernel_9_20_22_0A_C3_A9"
    assert artifact.kernel_name.encode() in artifact.hsaco
    if arch == "sm_90a":
        assert b'"?, x: ?????.py"' in artifact.hsaco
        assert b"debug" not in artifact.hsaco.split(b".target")[1].splitlines()[0]
    else:
        assert '", x: \\??é.py\0'.encode() in artifact.hsaco


def test_a_planted_difference_is_reported(monkeypatch):
    monkeypatch.setenv("ROCKE_BACKEND", "both")
    monkeypatch.setattr(
        python_engine, "lower_text", lambda *a: lower_text(*a).replace("icmp slt", "icmp sle")
    )
    with pytest.raises(
        rocke.Error, match=r"(?s)engines differ.*cpp: .*icmp slt.*python: .*icmp sle"
    ):
        rocke.lower_kernel_to_llvm(rocke.parse_ir(AWKWARD))


def test_the_variables_choose_engine_and_flavor(monkeypatch):
    kernel = rocke.parse_ir(AWKWARD)
    monkeypatch.setenv("ROCKE_LLVM_FLAVOR", "LLVM20")
    assert "p8:128:128-" in rocke.lower_kernel_to_llvm(kernel)
    assert "p8:128:128:128:48-" in rocke.lower_kernel_to_llvm(kernel, llvm_flavor="llvm23")
    monkeypatch.setenv("ROCKE_BACKEND", "python")
    monkeypatch.setattr(python_engine, "lower_text", lambda text, arch, flavor: f"{arch} {flavor}")
    assert rocke.lower_kernel_to_llvm(kernel) == "gfx950 llvm20"
    for variable in ("ROCKE_LLVM_FLAVOR", "ROCKE_BACKEND"):
        monkeypatch.setenv(variable, "rust")
        with pytest.raises(ValueError, match=f"{variable}.*rust"):
            rocke.lower_kernel_to_llvm(kernel)


@pytest.mark.parametrize("strict", ["0", "1"])
def test_a_finished_kernel_lowers_where_the_extension_cannot_load(strict):
    script = (
        "import sys; sys.modules['rocke._native'] = None; import rocke\n"
        "sys.stdout.write(rocke.lower_kernel_to_llvm(sys.stdin.read(), arch='MI300X'))"
    )
    environment = os.environ | {"ROCKE_CPP_STRICT": strict}
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=AWKWARD,
        env=environment,
        capture_output=True,
        text=True,
    )
    if strict == "1":
        assert done.returncode == 1 and "ROCKE_CPP_STRICT needs the C++ engine" in done.stderr
    else:
        assert done.stdout == rocke.lower_kernel_to_llvm(AWKWARD, arch="gfx942"), done.stderr
        assert "the Python one is used" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%byte [8", "%bite [8", "line 7: value %bite is not defined"),
        ("[8, 1]", "[8, 3]", "line 7: this does not fit store"),
        ("for %one", "for %byte", "does not fit for"),
        ("    yield\n", "", "ends with a yield"),
        ("  }\n}", "  }", "expected an op"),
        ("f32x2", "f32x999", "not a type"),
        ("waves=2", "name=2", "name=2 is not allowed"),
        ("waves=2", "lds=999999", "999999 bytes of LDS"),
        ("waves=2", "arch=gfx950", "built for gfx950"),
        ("store %p %byte [8, 1]", "wgmma_fence", "gfx942 has no op wgmma_fence"),
    ],
)
def test_the_python_engine_refuses_a_damaged_kernel(old, new, message):
    with pytest.raises(ValueError, match=message):
        lower_text(AWKWARD.replace(old, new), "gfx942")


def test_the_python_engine_reads_a_bom_and_crlf():
    assert lower_text("\ufeff" + AWKWARD.replace("\n", "\r\n")) == lower_text(AWKWARD)
