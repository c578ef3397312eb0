"""Seeded random loops around products. ROCKE_TEST_LOOPS sets how many."""

import os

import pytest

import rocke
from helpers.random_loops import check


@pytest.mark.filterwarnings("ignore::rocke.SpillWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("ROCKE_TEST_LOOPS", 12))))
def test_a_random_loop_does_what_python_does(device, seed, tmp_path):
    direct = seed % 4 > 1 and rocke.device(device).arch != "sm_90a"
    check(seed, device, "direct" if direct else "llvm", tmp_path)
