"""The code that the shipped GEMMs compile to."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rocke
from helpers.arrays import F16, nans
from rocke.catalogue.gemm import Gemm
from rocke.ops import explain, gemm, gemm_configs, grouped_gemm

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


BY_TMA = "tile=128x128x64 waves=2x1 atom=64x128x16 schedule=specialized copy=tma store=tma"


def stores_by_tma(op, *tensors, out):
    plan = explain(op, *tensors, out=out, config=BY_TMA, arch="sm_90a")
    return "tma_store " in str(plan.kernel)


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((99, 200), (256, 1), True),
        ((200, 99), (1, 256), True),
        ((1, 200), None, True),
        ((200, 1), None, True),
        ((200, 204), (256, 1), False),
        ((204, 200), (1, 256), False),
        ((1, 201), None, False),
        ((201, 1), None, False),
        ((200, 1), (8, 1), False),
    ],
)
def test_tma_stores_only_rows_that_end_on_16_bytes(shape, strides, expected):
    a, b = nans((shape[0], 64), F16), nans((shape[1], 64), F16).T
    assert stores_by_tma(gemm, a, b, out=nans(shape, F16, strides)) == expected


@pytest.mark.parametrize(
    ("columns", "strides", "expected"), [(64, None, True), (64, (1, 200), False), (1, None, False)]
)
def test_tma_stores_no_group_that_can_start_within_16_bytes(columns, strides, expected):
    a, b = nans((200, 64), F16), nans((2, columns, 64), F16).transpose(0, 2, 1)
    out = nans((200, columns), F16, strides)
    assert stores_by_tma(grouped_gemm, a, b, np.int32([51, 149]), out=out) == expected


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
