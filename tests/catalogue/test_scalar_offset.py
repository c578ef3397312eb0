"""Published sources disagree on whether a buffer's bounds check counts the scalar offset."""

from random import Random

import pytest

import rocke
from rocke import catalogue


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("name", catalogue.families())
def test_every_family_is_right_under_both_rules(name, arch):
    devices = [rocke.open_emulator(arch, check_scalar_offset=rule) for rule in (False, True)]
    problems = list(catalogue.families()[name].selftest_problems(devices[0]))
    for problem in Random(arch).sample(problems, 2):
        assert [problem.check(device).passed for device in devices] == [True, True], str(problem)
