"""The rocke command: what it prints, what it writes, and its exit status."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rocke
from rocke.catalogue import gemm

SMALL = ("gemm", "-m", "40", "-n", "24", "-k", "300")
EMULATOR = ("--device", "emu:gfx942")


@pytest.fixture
def wrong_gemm(monkeypatch):
    right = gemm.Gemm.run

    def run(self, arrays, *how):
        right(self, arrays, *how)
        arrays["out"][..., -1, -1] += 1

    monkeypatch.setattr(gemm.Gemm, "run", run)


@pytest.fixture
def short_selftest(monkeypatch):
    problems = [gemm.Gemm(8, 8, 8), gemm.Gemm(8, 16, 8)]
    monkeypatch.setattr(gemm, "selftest_problems", lambda device: problems)
    return problems


def test_run_reports_the_kernel_the_error_and_the_time(command, device):
    result = command("run", *SMALL, "--dtype", "BFloat16", "--device", device, "--json")
    report = json.loads(result.out)
    assert (result.status, report["passed"], report["problem"]["dtype"]) == (0, True, "bf16")
    assert 0 < report["error"] <= 1
    assert "gemm_bf16" in report["kernel"]
    assert report["time"]["seconds"] > 0
    assert report["time"]["evidence"].startswith(
        "modelled" if report["emulated"] else "measured on"
    )


def test_run_says_that_it_emulated_and_modelled(command):
    result = command("run", *SMALL, *EMULATOR)
    assert (result.status, result.err) == (0, "")
    for words in ("emulated on the CPU", "against float64: passed", "TFLOP/s, modelled"):
        assert words in result.out
    assert os.listdir() == []


def test_an_empty_problem_passes_and_has_no_time(command):
    report = json.loads(command("run", "gemm", "-m", "0", *EMULATOR, "--json").out)
    assert (report["passed"], report["time"]) == (True, None)


def test_a_wrong_result_fails(command, wrong_gemm):
    result = command("run", *SMALL, *EMULATOR)
    assert result.status == 1
    assert "FAILED" in result.out
    assert "the result is wrong" in result.err


def test_run_profiles_and_writes_a_timeline(command):
    result = command("run", *SMALL, *EMULATOR, "--profile")
    assert "cycles an iteration, modelled" in result.out
    assert json.loads(Path("rocke-timeline.json").read_text())["traceEvents"]

    report = json.loads(command("run", *SMALL, *EMULATOR, "--timeline", "t.json", "--json").out)
    (profile,) = report["profile"]
    assert (profile["kernel"], profile["seconds"]) == (report["kernel"], report["time"]["seconds"])
    assert 0 < profile["loop"]["matrix_use"] < 1
    assert Path(report["timeline"]) == Path("t.json")
    assert Path("t.json").read_text() == Path("rocke-timeline.json").read_text()


@pytest.mark.parametrize(
    ("form", "words"),
    [("ir", "gemm_f16"), ("ll", "define amdgpu_kernel"), ("ASM", ".amdhsa_kernel")],
)
def test_compile_prints_text(command, form, words):
    result = command("compile", *SMALL, "--arch", "MI300X", "--emit", form)
    assert result.status == 0
    assert words in result.out


def test_compile_writes_a_file_that_inspect_reads(command):
    written = json.loads(command("compile", *SMALL, "--arch", "gfx1201", "-o", "k", "--json").out)
    assert (os.listdir(), Path("k").stat().st_size) == (["k"], written["bytes"])
    report = json.loads(command("inspect", "k", "--json").out)
    (kernel,) = report["kernels"]
    assert (report["arch"], kernel["name"]) == ("gfx1201", written["kernel"])
    assert f"wmma={kernel['main_loop']['isa']['wmma']}" in command("inspect", "k").out
    assert "0 workgroups" in command("inspect", "k", "--shared-bytes", "65536").out
    assert written["kernel"] in command("inspect", "k", "--kernel", "other").err


def test_a_recipe_named_json_in_any_case_is_json(command):
    command("compile", *SMALL, "--arch", "gfx942", "--emit", "recipe", "-o", "R.JSON")
    assert json.loads(Path("R.JSON").read_text())["family"] == "gemm"


def test_doctor_shows_versions_and_the_default_device(command, monkeypatch):
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx1151")
    result = command("doctor", "--json")
    report = json.loads(result.out)
    assert (result.status, report["default_device"]) == (0, "emu:gfx1151")
    assert (report["rocke"], report["llvm"][:3]) == (rocke.__version__, "22.")
    assert [driver["name"] for driver in report["drivers"]] == ["hip", "cuda"]
    assert "ROCKE_DEVICE=emu:gfx1151" in command("doctor").out


def test_doctor_fails_when_there_is_no_default_device(command, monkeypatch):
    monkeypatch.setenv("ROCKE_DEVICE", "tpu")
    result = command("doctor")
    assert result.status == 1
    assert "ROCKE_DEVICE: unknown device" in result.err


def test_selftest_passes_and_writes_its_report(command):
    result = command("selftest", "--device", "emu:gfx1201", "--only", "GEMM", "--json")
    report = json.loads(result.out)
    assert (result.status, report["passed"], report["emulated"]) == (0, True, True)
    assert len(report["cases"]) > 10
    assert json.loads(Path("rocke-selftest.json").read_text()) == report


def test_selftest_fails_on_a_wrong_result(command, short_selftest, wrong_gemm):
    result = command("selftest", *EMULATOR, "--only", "gemm")
    assert result.status == 1
    assert "0 of 2 passed" in result.err


def test_selftest_goes_on_after_an_error(command, short_selftest):
    short_selftest.insert(0, gemm.Gemm(8, 8, 8, config="tile=7x7x7"))
    assert command("selftest", *EMULATOR, "--only", "gemm", "-o", "r.json").status == 1
    cases = json.loads(Path("r.json").read_text())["cases"]
    assert [case["passed"] for case in cases] == [False, True, True]
    assert cases[0]["failure"].startswith("ValueError")


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ((), 2, "COMMAND"),
        (("run", "fft"), 2, "choose from"),
        (("run", "gemm", "-m", "-1"), 2, "not a whole number"),
        (("run", "gemm", "--dtype", "int16"), 2, "takes f16 or bf16"),
        (("run", "gemm", "--device", "tpu"), 2, "unknown device"),
        (("compile", "gemm"), 2, "--arch"),
        (("compile", "gemm", "--arch", "gfx9420"), 2, "gfx942"),
        (("compile", "gemm", "--arch", "gfx942", "--json"), 2, "needs -o FILE"),
        (("compile", *SMALL, "--arch", "gfx942", "-o", "absent/k"), 1, "cannot write absent/k"),
        (("run", "gemm", *EMULATOR, "--config", "tile=256x256x64 waves=2x4"), 1, "bytes of LDS"),
        (("run", "gemm", *EMULATOR, "-m", "0", "--profile"), 1, "nothing to profile"),
        (("run", "gemm", "--device", "hip:99"), 1, "hip:99"),
        (("bench", "gemm", "--rounds", "0"), 2, "from 1 to"),
        (("tune", "gemm", "--workers", "0"), 2, "from 1 to"),
        (("bench", "gemm", "--csv", "absent"), 1, "error: absent: No such file"),
        (("inspect", "absent"), 1, "cannot read absent"),
        (("inspect", __file__), 1, "as an AMD code object"),
        (("inspect", sys.executable), 1, "as an AMD code object"),
    ],
)
def test_bad_input_gets_a_status_and_a_cause(command, words, status, cause):
    result = command(*words)
    assert (result.status, result.out) == (status, "")
    assert cause in result.err
    assert "Traceback" not in result.err


def test_a_reader_that_stops_early_is_no_error():
    words = [sys.executable, "-m", "rocke", "compile", *SMALL, "--arch", "gfx942", "--emit", "ll"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0
