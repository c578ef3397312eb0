"""The registry, which knows the families only through their ops."""

from contextlib import suppress

import pytest

from rocke import _native


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_the_registered_families_include_all_that_the_samples_launch(arch):
    launched = set()
    for op in _native.operation_names():
        for sample in _native.operation(op).samples:
            with suppress(ValueError, TypeError):  # the target lacks what the sample needs
                launched |= {name for name, _ in _native.plan_text(f"{op} {sample}", arch).specs}
    registered = _native.family_names()
    assert {"gemm", "moe_rows"} <= launched <= set(registered)
    assert len(registered) == len(set(registered))
