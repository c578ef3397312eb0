"""Hopper's PTX, as each release of NVIDIA's assembler and driver takes it."""

import json
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import check_byte_identity as gate
import rocke
from helpers.every_op import Caller, kernel_of_every_op, rows_on
from helpers.serving import CHECKOUT, run, stand_in
from rocke import _native
from rocke.catalogue.attention import Attention
from rocke.catalogue.gemm import Gemm

# NVIDIA's packages, which `make setup` installs, and then Triton's.
PLACES = ("nvidia/*/bin/ptxas", "triton/backends/nvidia/bin/ptxas*")
# The ops that need more than PTX 8.0: their version, and the first driver that reads it.
NEWER = {"global_add": ("8.1", "12.1"), "mma_f32_16x8x32_fp8": ("8.4", "12.4")}


@cache
def find_ptxas(major):
    packaged = [path for place in PLACES for root in sys.path for path in Path(root).glob(place)]
    for path in filter(None, [*packaged, shutil.which("ptxas")]):
        if f"release {major}." in run(path, "--version").stdout.decode():
            return path
    return None


@pytest.fixture(params=[12, 13], ids="CUDA {}".format)
def ptxas(request, tmp_path):
    if (path := find_ptxas(request.param)) is None:
        pytest.skip(f"needs CUDA {request.param}'s ptxas, which `make setup` installs")

    def assemble(ptx):
        """What it complains of."""
        (tmp_path / "k.ptx").write_bytes(ptx)
        command = [path, "-arch=sm_90a", "-O1", "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.stderr if done.returncode else ""

    return assemble


def ptx_of(kernel):
    return rocke.compile_kernel(kernel, arch="sm_90a").hsaco


@pytest.mark.parametrize("family", _native.family_names())
def test_every_family_assembles(family, ptxas):
    specs = gate.specs_of(family, "sm_90a")
    kernels = [ptx_of(_native.build_family(family, spec, "sm_90a")) for spec in specs[:1]]
    assert [ptxas(ptx) for ptx in kernels] == [""] * len(kernels)


@pytest.mark.parametrize(
    "problem", [Gemm(4096, 4096, 4096), Attention(heads=16, seqlen=4096, head_dim=128)], ids=str
)
def test_the_largest_tiles_assemble_with_their_shared_memory_aligned(problem, ptxas):
    ptx = ptx_of(problem.kernel("sm_90a"))
    (size,) = re.findall(rb"\.extern \.shared \.align 1024 \.b8 rocke\$lds\$(\d+)\[\];", ptx)
    assert int(size) > 48 << 10
    assert ptxas(ptx) == ""


def test_the_assembler_refuses_a_version_that_is_too_low(ptxas):
    ptx = ptx_of(kernel_of_every_op("sm_90a"))
    assert ptxas(ptx) == ""
    assert "requires PTX ISA .version 8.4" in ptxas(ptx.replace(b".version 8.4", b".version 8.3"))


def kernel_of(*names):
    caller = Caller("sm_90a")
    for row in rows_on("sm_90a"):
        if row.name in names:
            caller.call_once(row)
    return caller.b.kernel


@pytest.mark.parametrize("newer", [None, *NEWER])
def test_a_kernel_declares_the_lowest_version_that_has_its_ops(newer, ptxas):
    usual = [row.name for row in rows_on("sm_90a") if row.name not in NEWER]
    ptx = ptx_of(kernel_of(newer) if newer else kernel_of(*usual))
    version = NEWER[newer][0] if newer else "8.0"
    assert f"\n.version {version}\n".encode() in ptx
    assert ptxas(ptx) == ""


@pytest.mark.parametrize("op", NEWER)
def test_an_older_driver_the_doctor_and_the_docs_name_the_same_release(op, tmp_path):
    needed = NEWER[op][1]
    (tmp_path / "k.ptx").write_bytes(ptx_of(kernel_of(op)))
    old = {"ROCKE_CUDA_LIBRARY": stand_in("libcuda.so"), "FAKE_CUDA_VERSION": 12000}
    load = "import rocke; rocke.device('cuda:0').load(open('k.ptx', 'rb').read())"
    refusal = run(sys.executable, "-c", load, status=1, cwd=tmp_path, **old).stderr
    assert f"needs a driver for CUDA {needed} or later, but the driver is for CUDA 12.0" in refusal

    report = json.loads(run(sys.executable, "-m", "rocke", "doctor", "--json", **old).stdout)
    assert f"{needed} for" in report["drivers"][1]["needs"]
    assert re.search(rf"\| {needed} \|.*`{op}`", (CHECKOUT / "docs/devices.md").read_text())
