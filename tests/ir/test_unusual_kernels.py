"""Whatever the verifier accepts compiles. Each runs in a process of its own, as LLVM may abort."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rocke.core.ir import BF16, I1, IRBuilder


@pytest.mark.parametrize(
    ("arch", "count", "operands"),
    [
        ("gfx90a", 1, "uniform"),
        ("gfx950", 3, "varying"),
        ("gfx1201", 1, "varying"),
        ("sm_90a", 3, "varying"),
    ],
)
def test_every_op_compiles_for_every_type(arch, count, operands):
    command = [sys.executable, "-m", "helpers.every_op", arch, str(count), operands]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 400


def test_a_float_becomes_an_i1_only_by_a_comparison():
    b = IRBuilder("k")
    with pytest.raises(TypeError, match="the result is i1, but must be int storable"):
        b.fptosi(b.const(1, BF16), I1)
