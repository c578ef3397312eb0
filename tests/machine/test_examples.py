"""The kernels of examples/machine, on the emulator with its sanitizer."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import rocke
from rocke import machine

EXAMPLES = Path(__file__).parents[2] / "examples" / "machine"
pytestmark = pytest.mark.parametrize("arch", ["gfx942", "gfx950"])


def load(name, arch, passes=None):
    binary = rocke.assemble((EXAMPLES / f"{name}.mach").read_text(), arch, passes=passes)
    return rocke.device(f"emu:{arch}").load(binary)[name]


def sum_rows(kernel, columns):
    x = np.random.default_rng(0).integers(-99, 99, (3, columns)).astype(np.float32)
    sums = np.full(3, np.nan, np.float32)
    kernel.launch(3, 256, [x if columns else None, sums, np.int32(columns)])
    assert sums.tolist() == x.sum(1).tolist()


def test_vector_add_stops_at_the_end(arch):
    a, b, c = np.arange(300, dtype=np.float32), np.ones(300, np.float32), np.zeros(301, np.float32)
    load("vector_add", arch).launch(2, 256, [a, b, c, np.int32(300)])
    assert c.tolist() == [*range(1, 301), 0]


def test_a_pipelined_loop_is_right_for_every_number_of_iterations(arch):
    kernel = load("row_sum", arch)
    for iterations in range(10):
        sum_rows(kernel, 256 * iterations)


def test_each_optional_pass_can_be_left_out(arch):
    for without in ("pipeline", "lds", "dead_code", "coalesce", "schedule"):
        sum_rows(load("row_sum", arch, set(machine.PASSES) - {without}), 1280)


@pytest.mark.parametrize(("without", "fault"), [("waits", "missing-wait"), ("hazards", "hazard")])
def test_the_sanitizer_sees_a_pass_that_is_missing(arch, without, fault):
    with pytest.raises(rocke.KernelFault) as raised:
        sum_rows(load("row_sum", arch, set(machine.PASSES) - {without}), 1280)
    assert raised.value.kind == fault


def test_gemm(arch):
    run = runpy.run_path(str(EXAMPLES / "gemm.py"))["run"]
    assert run(arch, 256, 256, 32) < 1e-4
    for depth in (64, 96, 128, 160, 192):
        assert run(arch, 128, 128, depth) < 1e-4
