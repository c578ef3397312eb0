"""Each flavor against the real toolchains at hand: data layout, intrinsics, and results.

ROCKE_TEST_LLVMS lists libLLVM files, with colons between. The system's LLVM 22 is always tried.
"""

import ctypes.util
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import rocke
from helpers import op_checks
from helpers.every_op import kernel_of_every_op
from rocke import _native
from rocke.core.lower_llvm import LLVM_FLAVORS
from rocke.instances import TileSpec, TraitSpec, UniversalGemmSpec, build_universal_gemm

LIBRARIES = [
    *filter(
        None,
        [ctypes.util.find_library("LLVM-22"), *os.environ.get("ROCKE_TEST_LLVMS", "").split(":")],
    )
]
ARCHES = ("gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201")

build = cache(op_checks.build)


def ask(library, *arguments):
    script = Path(__file__).with_name("other_llvm.py")
    done = subprocess.run(
        [sys.executable, script, library, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@cache
def flavor_of(library):
    major = ask(library)["major"]
    return max(flavor for flavor in LLVM_FLAVORS if int(flavor[4:]) <= major)


def compile_with(library, flavor, kernels, folder):
    """For each kernel: its text, what the library saw in it, and the linked code object."""
    texts = [rocke.lower_kernel_to_llvm(kernel, llvm_flavor=flavor) for kernel in kernels]
    arguments = []
    for index, (kernel, text) in enumerate(zip(kernels, texts)):
        (folder / f"{index}.ll").write_text(text)
        arguments += [kernel.arch, folder / f"{index}.ll"]
    seen = ask(library, *arguments)["files"]
    objects = ((folder / f"{index}.o").read_bytes() for index in range(len(kernels)))
    return zip(texts, seen, map(_native.link_code_object, objects))


def drift(text, seen):
    """An intrinsic that LLVM renames while reading, or does not know, has drifted."""
    declared = set(re.findall(r"^declare .*@(llvm\.[^(]*)", text, re.MULTILINE))
    layout = re.match('target datalayout = "(.*)"', text)[1]
    return (declared ^ set(seen["intrinsics"])) | ({layout} - {seen["data_layout"]})


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_op_links_with_no_drift(library, tmp_path):
    kernels = [kernel_of_every_op(arch) for arch in ARCHES]
    for arch, (text, seen, hsaco) in zip(
        ARCHES, compile_with(library, flavor_of(library), kernels, tmp_path)
    ):
        assert not drift(text, seen), f"{arch}: LLVM's data layout is {seen['data_layout']}"
        assert rocke.analyze_hsaco(hsaco).arch == arch


@pytest.mark.parametrize("library", LIBRARIES)
def test_its_code_gives_numpys_values(library, tmp_path):
    arches = ("gfx950", "gfx1201")
    built = [build(suite, arch) for suite in op_checks.SUITES for arch in arches]
    built += [build("across_lanes", arch, every=3) for arch in arches]
    checks = list(filter(None, built))
    compiled = compile_with(library, flavor_of(library), [each.kernel for each in checks], tmp_path)
    for lanes, (_, _, hsaco) in zip(checks, compiled):
        lanes.check(f"emu:{lanes.target.gfx}", hsaco)


@pytest.mark.parametrize("library", LIBRARIES)
def test_its_pipelined_gemm_is_right_and_passes_the_sanitizer(library, tmp_path):
    trait = TraitSpec(direct_to_lds=True, lds_swizzle=True)
    spec = UniversalGemmSpec("drift", TileSpec(64, 64, 64, 2, 2), trait)
    kernel = build_universal_gemm(spec, "gfx950")
    [(text, seen, hsaco)] = compile_with(library, flavor_of(library), [kernel], tmp_path)
    assert not drift(text, seen)
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 64, 320)).astype(np.float16)
    c = np.full((64, 64), np.nan, np.float16)
    gemm = rocke.device("emu:gfx950").load(hsaco)[spec.kernel_name()]
    gemm.launch(1, spec.block_size, [a, b, c, *np.int32([64, 64, 320])])
    np.testing.assert_array_equal(c, a.astype(int) @ b.astype(int).T)


@pytest.mark.parametrize("library", [each for each in LIBRARIES if "22" in Path(each).name])
def test_the_wrong_flavor_shows_as_drift(library, tmp_path):
    kernel = op_checks.build("structure", "gfx942").kernel
    [(text, seen, _)] = compile_with(library, "llvm20", [kernel], tmp_path)
    assert drift(text, seen)
