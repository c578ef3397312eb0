"""The op families through the direct code generator, against float64 and under the sanitizer."""

from functools import partial
from random import Random

import numpy as np
import pytest

import rocke
from rocke import catalogue
from rocke.catalogue.gemm import Gemm
from rocke.cli import main

# Of a GEMM whose operands are mostly in L2, in the Gluon tutorials.
LATENCY = 727
FOUR_WAVES = {
    "gfx942": "tile=256x256x64 waves=2x2 atom=32x32x8 schedule=single stages=1 store=direct",
    "gfx950": "tile=256x256x64 waves=2x2 atom=16x16x32 copy=direct store=direct",
}


@pytest.mark.parametrize("name", catalogue.families())
def test_the_selftest_passes(name, device, pytestconfig):
    gpu = rocke.device(device)
    problems = list(catalogue.families()[name].selftest_problems(gpu))
    if not pytestconfig.getoption("device"):  # each target takes a third, chosen by its name
        problems = Random(device).sample(problems, -(-len(problems) // 3))
    assert problems
    assert [str(p) for p in problems if not p.check(gpu, codegen="direct").passed] == []


@pytest.mark.parametrize("arch", FOUR_WAVES)
def test_four_waves_keep_their_sums_in_agprs_and_the_matrix_unit_busy(arch):
    gpu = rocke.device(f"emu:{arch}")
    for k in (8, 64, 136):
        assert Gemm(264, 136, k, config=FOUR_WAVES[arch]).check(gpu, codegen="direct").passed
    problem = Gemm(256, 256, 768, config=FOUR_WAVES[arch])
    (profile,) = rocke.profile(lambda: problem.check(gpu, codegen="direct"))
    products = [line.text for line in profile.loop.instructions if "v_mfma" in line.text]
    assert products and all(text.split()[1].startswith("a[") for text in products)
    assert not any("v_accvgpr" in line.text for line in profile.loop.instructions)
    assert profile.spills == 0 and profile.loop_at(LATENCY).matrix_use >= 0.97


def test_a_tile_that_is_bound_by_its_loads_issues_them_all_before_it_waits():
    config = next(each for each in rocke.ops.gemm_configs("gfx950") if "32x64x128" in each)
    a = np.zeros((4096, 2048), np.float16)
    run = partial(rocke.ops.gemm, a, a.T, config=config, split_k=1, device="emu:gfx950")
    (direct,) = rocke.profile(partial(run, codegen="direct"), partial=True)
    names = [line.text.split()[0] for line in direct.loop.instructions]
    before_a_wait = names[: names.index("s_waitcnt")]
    assert before_a_wait.count("buffer_load_dwordx4") == names.count("buffer_load_dwordx4") == 6


@pytest.mark.parametrize(
    "problem",
    [
        "gemm -m 64 -n 64 -k 128 --dtype fp8",
        "attention --heads 1 --seqlen 70 --head-dim 64 --causal",
        "rms_norm -m 3 -n 200",
    ],
)
def test_the_commands_reach_each_covered_family(problem, device, capfd):
    flags = [*problem.split(), "--codegen", "direct"]
    assert main(["run", *flags, "--device", device]) == 0
    assert main(["compile", *flags, "--arch", rocke.device(device).arch, "--emit", "asm"]) == 0
    assert "\n  s_endpgm" in capfd.readouterr().out  # LLVM indents with tabs


def test_the_commands_take_the_code_generator(capfd):
    flags = ["gemm", "-m", "64", "-n", "64", "-k", "64", "--codegen", "direct"]
    assert main(["run", *flags, "--device", "emu:gfx1201"]) == 0
    assert main(["compile", *flags, "--arch", "gfx942", "--emit", "asm"]) == 0
    assert "\n  v_mfma" in capfd.readouterr().out  # LLVM indents with tabs
    assert main(["compile", *flags, "--arch", "sm_90a"]) == 1
    assert 'Use codegen="llvm"' in capfd.readouterr().err
