"""Seeded random kernels keep their values through the passes, and their text through the reader."""

import pytest

import rocke
from helpers.random_kernels import random_kernel
from helpers.random_teamwork import random_teamwork
from rocke import _native


@pytest.mark.parametrize("seed", range(6))
def test_values_are_numpys_before_and_after_the_passes(seed, device):
    arch = rocke.device(device).arch
    program = random_kernel(seed * 1000 + sum(arch.encode()), arch)
    unoptimised, _ = _native.compile_llvm(_native.emit_llvm(program.kernel, arch), arch)
    program.check(device, unoptimised)
    program.check(device)


@pytest.mark.parametrize("seed", range(4))
def test_threads_that_work_together_get_numpys_values(seed, device):
    arch = rocke.device(device).arch
    random_teamwork(seed * 1000 + sum(arch.encode()), arch).check(device)


@pytest.mark.parametrize("seed", range(20))
def test_the_text_form_round_trips(seed):
    kernel = random_kernel(seed, "gfx942").kernel
    lowered = rocke.lower_kernel_to_llvm(kernel)
    assert rocke.lower_kernel_to_llvm(rocke.parse_ir(str(kernel))) == lowered
    before = str(kernel)
    stats = rocke.optimize_kernel(kernel)
    assert min(stats.constants_folded, stats.common_subexpressions, stats.dead_ops_removed) > 0
    assert len(str(kernel)) < len(before)
    for text in (before, str(kernel)):
        assert rocke.print_ir(rocke.parse_ir(text)) == text
