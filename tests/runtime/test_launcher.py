"""Where a launch runs: its device, its stream and its grid."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rocke
from rocke import I32, IRBuilder, PtrType, _native
from rocke.runtime.hip_module import get_device_arch
from rocke.runtime.launcher import KernelLauncher, LaunchConfig, no_fence


def counter(arch, **options):
    """Adds the number of workgroups to `count`."""
    b = IRBuilder("counter")
    count = b.param("count", PtrType(I32, "global"))
    with b.scf_if(b.thread_id_x() == 0):
        b.global_atomic_add(count, 0, 1)
    return KernelLauncher.from_artifact(rocke.compile_kernel(b.kernel, arch=arch), **options)


def test_a_grid_of_more_than_two_to_the_32_threads_all_runs_or_is_refused(device):
    arch, count = rocke.device(device).arch, np.zeros(1, np.int32)
    launch = counter(arch, device=device)
    config = LaunchConfig(grid=(2**24 + 1, 1, 1), block=(256, 1, 1))
    if arch.startswith("gfx"):
        with pytest.raises(ValueError, match="make 4294967552 threads.*Spread the grid"):
            launch({"count": count}, config=config)
        assert count[0] == 0
    else:
        launch({"count": count}, config=config)
        assert count[0] == 2**24 + 1


def test_the_default_device_gives_the_arch(monkeypatch):
    monkeypatch.setenv("ROCKE_DEVICE", "emu:gfx1151")
    assert get_device_arch() == "gfx1151"


def test_stream_zero_is_the_frameworks_current_stream(device):
    if device.startswith("emu"):
        pytest.skip("needs a GPU: pass --device")
    torch = pytest.importorskip("torch")
    count = torch.zeros(1, dtype=torch.int32, device=f"cuda:{device.partition(':')[2] or 0}")
    launch, config = counter(rocke.device(device).arch), LaunchConfig(grid=(5, 1, 1))
    launch({"count": count}, config=config)  # loading a module may wait for every stream
    with torch.cuda.stream(torch.cuda.Stream(count.device)), no_fence():
        # On any other stream the launch would come before the fill, and be lost.
        torch.cuda._sleep(10**8)
        count.fill_(100)
        launch({"count": count}, config=config)
        assert count.item() == 105


def launch_on_the_second_gpu():
    """The stand-in's memory is the host's, and its streams work only when they are waited for."""
    import ctypes

    gpu, current = rocke.device("hip:1"), ctypes.c_int(-1)
    count = gpu.upload(np.zeros(1, np.int32))
    seen = ctypes.c_int32.from_address(count.address)
    launch, grid = counter(get_device_arch(1)), (5, 1, 1)
    launch({"count": count}, config=LaunchConfig(stream=7, grid=grid, fence=False))
    with no_fence():
        launch({"count": count}, config=LaunchConfig(stream=7, grid=grid))
    gpu.synchronize()
    rocke.device("hip:0").synchronize(7)
    assert seen.value == 0
    launch({"count": count}, config=LaunchConfig(stream=7, grid=grid))
    ctypes.CDLL(os.environ["ROCKE_HIP_LIBRARY"]).hipGetDevice(ctypes.byref(current))
    print(seen.value, current.value)


def test_a_launch_runs_on_its_arrays_device_and_the_given_stream():
    library = Path(_native.__file__).resolve().parents[2] / "tests/runtime/drivers/libamdhip64.so"
    if not library.exists():
        pytest.skip("needs the stand-in HIP library, which `make test-cpp` builds")
    environment = os.environ | {"ROCKE_HIP_LIBRARY": str(library), "ROCKE_DEVICE": "hip:0"}
    command = [sys.executable, __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["15", "0"], done.stderr


if __name__ == "__main__":
    launch_on_the_second_gpu()
