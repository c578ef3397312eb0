"""The IR's own checks against NumPy, through the direct code generator."""

import pytest

import rocke
from helpers import op_checks
from helpers.random_kernels import random_kernel


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_give_numpys_values(seed, device):
    arch = rocke.device(device).arch
    random_kernel(seed * 1000 + sum(arch.encode()), arch).check(device, codegen="direct")


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1200"])
@pytest.mark.parametrize("suite", op_checks.SUITES)
def test_every_op_gives_numpys_values_on_the_further_targets(suite, arch):
    test_every_op_gives_numpys_values(suite, f"emu:{arch}")


@pytest.mark.parametrize("suite", op_checks.SUITES)
def test_every_op_gives_numpys_values(suite, device):
    if (lanes := op_checks.build(suite, rocke.device(device).arch)) is None:
        pytest.skip("the target has none of these ops")
    lanes.check(device, codegen="direct")
