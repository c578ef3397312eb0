"""Random programs whose threads meet in memory compute what NumPy does, statement by statement.

ROCKE_TEST_PROGRAMS sets how many there are.
"""

import os

import numpy as np
import pytest

import rocke
from helpers.devices import shuffled
from helpers.random_programs import RandomProgram
from rocke.core.arch import ArchTarget


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROCKE_TEST_PROGRAMS", "10"))))
def test_accesses_take_effect_in_program_order(device, seed, tmp_path):
    arch = rocke.device(device).arch
    program = RandomProgram(seed * 1000 + sum(arch.encode()))
    kernel, given, expected = (
        program.kernel(tmp_path),
        list(program.inputs()),
        list(program.inputs()),
    )
    if seed % 4 == 3:
        given[1], expected[1] = given[0], expected[0]
    codegen = "direct" if seed % 3 == 2 and arch != "sm_90a" else "llvm"
    kernel(*given, device=shuffled(device, seed), codegen=codegen)
    program.run(*expected, ArchTarget.from_gfx(arch).wave_size)
    np.testing.assert_array_equal(given[:2], expected[:2], program.source)


@pytest.mark.parametrize("seed", range(10))
def test_they_compile_for_hopper_with_no_wave_op_under_a_lanes_condition(seed, tmp_path):
    kernel = RandomProgram(seed).kernel(tmp_path)
    built = kernel.build("sm_90a", a="i32:u:4", b="i32:u:4", order="i32:u:4")
    assert b".entry" in rocke.compile_kernel(built).hsaco
