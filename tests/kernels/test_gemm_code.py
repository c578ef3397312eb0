"""The code that the shipped GEMMs compile to."""

import shutil
import subprocess
from pathlib import Path

import pytest

import rocke
from rocke.cli.families.gemm import Gemm
from rocke.ops import gemm_configs

PTXAS = shutil.which("ptxas") or next(Path("/usr/local").glob("cuda/bin/ptxas"), None)
LAYOUTS = ["rc", "rr", "cr", "cc"]


def kernel(arch, config, layout="rc"):
    return Gemm(4096, 4096, 4096, "bf16", layout, config=config).kernel(arch)


@pytest.mark.skipif(PTXAS is None, reason="needs ptxas")
@pytest.mark.parametrize("config", gemm_configs("sm_90a"))
@pytest.mark.parametrize("layout", ["rc", "cr"])
def test_ptxas_takes_the_ptx_with_no_spill_or_serialised_wgmma(config, layout, tmp_path):
    (tmp_path / "k.ptx").write_bytes(rocke.compile_kernel(kernel("sm_90a", config, layout)).hsaco)
    command = [PTXAS, "-arch=sm_90a", "--warn-on-spills", "k.ptx", "-o", "k.cubin"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, check=True)
    assert done.stdout + done.stderr == ""


@pytest.mark.parametrize("arch", rocke._native.known_arches())
def test_the_text_form_round_trips_and_a_spec_always_gives_the_same_bytes(arch):
    config = gemm_configs(arch)[0]
    first = rocke.compile_kernel(kernel(arch, config))
    again = rocke.compile_kernel(rocke.parse_ir(rocke.print_ir(kernel(arch, config))))
    assert again.ir_text == first.ir_text
    assert again.hsaco == first.hsaco
