"""The command on a HIP device: the stand-in library of tests/runtime/drivers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rocke import _native


@pytest.fixture
def command():
    build = Path(_native.__file__).resolve().parents[2]
    library = build / "tests/runtime/drivers/libamdhip64.so"
    if not library.exists():
        pytest.skip("needs the stand-in HIP library, which `make test-cpp` builds")
    environment = {k: v for k, v in os.environ.items() if k != "ROCKE_DEVICE"}
    environment["ROCKE_HIP_LIBRARY"] = str(library)

    def run(*words):
        words = [sys.executable, "-m", "rocke", *words]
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
