"""The code that the shipped GEMMs compile to."""

import shutil
import subprocess
from pathlib import Path

import pytest

import rocke
from rocke.catalogue.gemm import Gemm
from rocke.ops import gemm_configs

PTXAS = shutil.which("ptxas") or next(Path("/usr/local").glob("cuda/bin/ptxas"), None)
LAYOUTS = ["rc", "rr", "cr", "cc"]


def kernel(arch, config, layout="rc"):
    return Gemm(4096, 4096, 4096, "bf16", layout, config=config).kernel(arch)


HOPPER = [
    *(
        Gemm(4096, 4096, 4096, "bf16", LAYOUTS[index % 4], config=config)
        for index, config in enumerate(gemm_configs("sm_90a"))
    ),
    *(Gemm(m, 8192, 8192, dtype) for m in (16, 8192) for dtype in ("fp8e4m3", "i8")),
    *(Gemm(m, 14336, 4096, "bf16", b_dtype="u4", scales="group") for m in (1, 16, 32, 64)),
    Gemm(8192, 8192, 8192, "f32", tf32=True),
    *(Gemm(8192, 8192, 8192, "fp8e4m3", scales=scales) for scales in ("row", "block", "mx")),
]


@pytest.mark.skipif(PTXAS is None, reason="needs ptxas")
@pytest.mark.parametrize("problem", HOPPER, ids=str)
def test_ptxas_takes_the_ptx_with_no_spill_or_serialised_wgmma(problem, tmp_path):
    (tmp_path / "k.ptx").write_bytes(rocke.compile_kernel(problem.kernel("sm_90a")).hsaco)
    command = [PTXAS, "-arch=sm_90a", "--warn-on-spills", "k.ptx", "-o", "k.cubin"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, check=True)
    assert done.stdout + done.stderr == ""


@pytest.mark.parametrize(
    ("arch", "dtype", "scales"),
    [
        ("gfx942", "f16", None),
        ("gfx942", "fp8e4m3fnuz", "row"),
        ("gfx950", "fp8e4m3", "row"),
        ("gfx950", "fp4e2m1", "mx"),
    ],
)
def test_the_largest_tiles_do_not_spill_or_drain_their_loads(arch, dtype, scales):
    problem = Gemm(8192, 8192, 8192, dtype, scales=scales)
    ranked = [each.config for each in problem.plan(arch).candidates]
    # For fp8 on gfx942's 304 units, a shorter tile fills the last round better.
    assert ranked[0].startswith("tile=224x256x" if dtype == "fp8e4m3fnuz" else "tile=256x256x")
    for config in {ranked[0], next(each for each in ranked if "tile=256x256x" in each)}:
        built = rocke.compile_kernel(problem.replace(config=config).kernel(arch))
        assert rocke.analyze_hsaco(built.hsaco).kernel().resources.vgpr_spills == 0
        products = built.assembly.partition("v_mfma")[2].rpartition("v_mfma")[0]
        assert arch == "gfx942" or "vmcnt(0)" not in products


@pytest.mark.parametrize("arch", rocke._native.known_arches())
def test_the_text_form_round_trips_and_a_spec_always_gives_the_same_bytes(arch):
    config = gemm_configs(arch)[0]
    first = rocke.compile_kernel(kernel(arch, config))
    again = rocke.compile_kernel(rocke.parse_ir(rocke.print_ir(kernel(arch, config))))
    assert again.ir_text == first.ir_text
    assert again.hsaco == first.hsaco
