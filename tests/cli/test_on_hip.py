"""The command on a HIP device: the stand-in library of tests/runtime/drivers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rocke import _native
from rocke.benchmark import _model_check, bench
from rocke.catalogue import families, problem
from rocke.emulator import emulated_arches


@pytest.fixture
def command():
    build = Path(_native.__file__).resolve().parents[2]
    library = build / "tests/runtime/drivers/libamdhip64.so"
    if not library.exists():
        pytest.skip("needs the stand-in HIP library, which `make test-cpp` builds")
    environment = {k: v for k, v in os.environ.items() if k != "ROCKE_DEVICE"}
    environment["ROCKE_HIP_LIBRARY"] = str(library)

    def run(*words, program=("-m", "rocke")):
        words = [sys.executable, *program, *words]
        return subprocess.run(words, env=environment, capture_output=True, text=True)

    return run


def test_run_takes_the_first_gpu_and_reads_its_clock(command):
    result = command("run", "gemm", "-m", "17", "-n", "9", "-k", "33", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert (report["device"], report["emulated"], report["passed"]) == ("hip:0", False, True)
    assert report["time"]["evidence"] == "measured on Stand-in 0"
    assert report["time"]["seconds"] == pytest.approx(1e-3)  # what it charges for a launch


def test_a_gpu_cannot_be_profiled(command):
    result = command("run", "gemm", "--profile")
    assert result.returncode == 2
    assert "--profile needs the emulator, not hip:0" in result.stderr


def test_doctor_lists_every_gpu(command):
    hip = json.loads(command("doctor", "--json").stdout)["drivers"][0]
    assert [gpu["arch"] for gpu in hip["devices"]] == ["gfx942", "gfx1201", "gfx90a", "gfx908"]


def test_a_gpu_without_kernels_is_named(command):
    result = command("run", "gemm", "--device", "hip:3")
    assert result.returncode == 1
    assert "gfx908" in result.stderr


# The stand-in runs what it is given, so these are small. The second has a tile that is refused.
SMALL_SELFTEST = """
import sys
from rocke import cli, timing
from rocke.benchmark import _model_check
from rocke.catalogue import gemm
gemm.selftest_problems = lambda device: [gemm.Gemm(8, 8, 8)]
timing._FLUSH_SHAPE = (2, 64)
sizes = {"m": 64, "n": 64, "k": 256}
_model_check.PROBLEMS = {"gemm": [("gemm", sizes), ("gemm", sizes | {"config": "tile=7x7x7"})]}
sys.exit(cli.main(sys.argv[1:]))"""


@pytest.mark.parametrize(
    ("name", "arch", "model"),
    [("hip:0", "gfx942", "MI300X"), ("hip:1", "gfx1201", "RX 9070 XT, uncalibrated")],
)
def test_selftest_gives_measured_beside_predicted_times(command, tmp_path, name, arch, model):
    file = tmp_path / "report.json"
    words = "selftest", "--device", name, "--only", "gemm", "-o", file
    result = command(*words, program=("-c", SMALL_SELFTEST))
    assert (result.returncode, result.stderr) == (0, "")
    times = json.loads(file.read_text())["times"]
    assert times["predicted"] == f"modelled for the {model}" and times["predicted"] in result.stdout
    timed, refused = times["rows"]
    expected = bench(problem("gemm", m=64, n=64, k=256), device=f"emu:{arch}").times["rocke"]
    assert timed["predicted_seconds"] == pytest.approx(expected.seconds)
    assert timed["measured_seconds"] == pytest.approx(1e-3)
    assert f"1000.0 {expected.seconds * 1e6:10.1f}" in result.stdout
    assert refused["failure"].startswith("ValueError") and "not timed" in result.stdout


@pytest.mark.parametrize("arch", emulated_arches())
def test_every_amd_target_can_plan_the_problems_that_selftest_times(arch):
    problems = [each for family in families() for each in _model_check.problems_of(family)]
    assert len(problems) == sum(map(len, _model_check.PROBLEMS.values()))
    assert all(each.plan(arch).specs for each in problems)
