"""Naming devices, the default device, and missing drivers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rocke
from rocke.runtime.hip_module import get_device_arch

without_gpu = pytest.mark.skipif(
    any(Path(node).exists() for node in ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")),
    reason="this machine has a GPU",
)


def python(program, **environment):
    inherited = {k: v for k, v in os.environ.items() if k != "ROCKE_DEVICE"}
    command = [sys.executable, "-W", "always", "-c", f"import rocke\n{program}"]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_every_spelling_gives_the_same_device():
    device = rocke.device("emu:gfx942")
    assert (device.name, device.arch, device.emulated) == ("emu:gfx942", "gfx942", True)
    for name in ("EMU:MI300X", "emu:gfx942:sramecc+:xnack-", device):
        assert rocke.device(name) is device


@pytest.mark.parametrize(
    "name", ["", "gpu", "cpu", "hip:", "hip:-1", "cuda:0x", "cuda:99999999999", "emu:gfx9420"]
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="unknown (device|target)"):
        rocke.device(name)


def test_a_number_is_not_a_device():
    with pytest.raises(TypeError, match="hip:0"):
        rocke.device(0)


def test_the_environment_chooses_the_default(monkeypatch):
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx1151")
    assert get_device_arch() == "gfx1151"
    monkeypatch.setenv("ROCKE_DEVICE", "tpu")
    with pytest.raises(ValueError, match="ROCKE_DEVICE: unknown device"):
        rocke.device()


@without_gpu
def test_without_a_gpu_the_default_is_the_emulator_with_one_warning():
    result = python("print(rocke.device(), rocke.device())")
    assert result.stdout == "emu:gfx950 emu:gfx950\n"
    assert result.stderr.count("<string>:2: UserWarning: rocke found no GPU") == 1


@without_gpu
@pytest.mark.parametrize(("name", "node"), [("hip:0", "/dev/kfd"), ("cuda:0", "/dev/nvidiactl")])
def test_a_missing_gpu_is_explained(name, node):
    with pytest.raises(rocke.DeviceError, match=f"cannot open {name}.*no {node}.*emu:gfx950"):
        rocke.device(name)


@pytest.mark.parametrize(
    ("library", "cause"), [("/absent.so", "does not load"), ("libm.so.6", "has no hipInit")]
)
def test_a_wrong_library_is_explained(library, cause):
    assert cause in python("rocke.device('hip')", ROCKE_HIP_LIBRARY=library).stderr


@without_gpu
def test_amds_own_library_finds_no_device():
    if not (prefix := os.environ.get("ROCKE_TEST_HIP_PREFIX")):
        pytest.skip("set ROCKE_TEST_HIP_PREFIX to an environment with conda's hip-runtime-amd")
    result = python("print(rocke.device())\nrocke.device('hip:0')", LD_LIBRARY_PATH=f"{prefix}/lib")
    assert result.stdout == "emu:gfx950\n"
    assert "DeviceError: cannot open hip:0. HIP finds no GPU" in result.stderr
    assert "no /dev/kfd" in result.stderr
