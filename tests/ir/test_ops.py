"""Every op of the table, on every target."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import rocke
from helpers import op_checks
from helpers.every_op import Caller, kernel_of_every_op, optimized_text, rows_on, typings
from helpers.lanes import Lanes, ops_of
from rocke.core._op_methods import BY_HAND, rows_by_method
from rocke.core._table_ops import TableOps
from rocke.core.arch import ArchTarget, known_arches
from rocke.core.ir import I32, IRBuilder
from rocke.core.op_table import packaged_table

AMD = [arch for arch in known_arches() if "amdgpu" in ArchTarget.from_gfx(arch).features]
# Those that the device fixture leaves out unless it is asked.
FURTHER = ("gfx90a", "gfx1100", "gfx1200")
PTXAS = shutil.which("ptxas", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")

build = cache(op_checks.build)


def check(suite, device):
    if (lanes := build(suite, rocke.device(device).arch)) is None:
        pytest.skip("the target has none of these ops")
    lanes.check(device)


@pytest.mark.parametrize("suite", op_checks.SUITES)
def test_ops_give_numpys_values(suite, device):
    check(suite, device)


@pytest.mark.parametrize("arch", FURTHER)
@pytest.mark.parametrize("suite", op_checks.SUITES)
def test_ops_give_numpys_values_on_the_further_targets(suite, arch):
    check(suite, f"emu:{arch}")


@pytest.mark.parametrize("arch", AMD)
def test_ops_across_lanes_stay_out_of_a_branch_that_holds_their_only_use(arch):
    suites = ("across_lanes", "atoms", "scaled_atoms")
    for lanes in filter(None, (build(suite, arch, every=3) for suite in suites)):
        code = rocke.compile_kernel(lanes.kernel)
        branches = re.findall(
            r"(?s)(?:saveexec|v_cmpx).*?(?:s_or_b.. exec|s_endpgm)", code.assembly
        )
        assert branches
        assert not re.search("v_wmma|v_mfma|permlane|_dpp|permute|lane_b32", "".join(branches))
        lanes.check(f"emu:{arch}", code.hsaco)


@pytest.mark.parametrize("arch", known_arches())
@pytest.mark.parametrize("order", ["sync", "sync_lds", "fence"])
def test_a_load_stays_ahead_of_a_barrier_though_its_only_use_is_in_a_later_branch(arch, order):
    k = Lanes(arch, threads=256)
    value = k.load(I32, range(256))
    k.b.op(order)
    with k.b.scf_if(k.b.block_id_x() == 0):
        k.expect("value", value, range(256))
    code = rocke.compile_kernel(k.kernel).assembly
    first = re.search(r"global_load|ld\.global|s_cbranch|\bbra\b", code)[0]
    assert first in ("global_load", "ld.global")


@pytest.mark.parametrize("arch", AMD)
def test_every_op_of_an_amd_target_is_run(arch):
    kernels = filter(None, (build(suite, arch) for suite in op_checks.SUITES))
    run = set().union(*(ops_of(optimized_text(k.kernel)) for k in kernels))
    structural = [row for row in packaged_table().values() if row.structural]
    missing = {row.name for row in rows_on(arch) + structural} - run
    assert not missing, f"add {sorted(missing)} to a suite of tests/helpers/op_checks.py"


def test_the_methods_that_are_listed_as_written_by_hand_are_those_that_are():
    own = {
        name for name in rows_by_method() if getattr(IRBuilder, name) is not getattr(TableOps, name)
    }
    assert own == set(BY_HAND)


def test_a_wrong_value_fails_a_suite():
    lanes = Lanes("gfx942")
    lanes.expect("off by one", lanes.load(I32, range(64)) + 1, range(64))
    with pytest.raises(AssertionError, match="off by one"):
        lanes.check("emu:gfx942")


@pytest.mark.skipif(PTXAS is None, reason="needs ptxas")
@pytest.mark.parametrize("suite", ["every op", *op_checks.SUITES])
def test_ptxas_takes_every_op_of_hopper(suite, tmp_path):
    if suite == "every op":
        kernel = kernel_of_every_op("sm_90a")
        assert {row.name for row in rows_on("sm_90a")} <= ops_of(optimized_text(kernel))
    elif (lanes := build(suite, "sm_90a")) is None:
        pytest.skip("the target has none of these ops")
    else:
        kernel = lanes.kernel
    (tmp_path / "k.ptx").write_bytes(rocke.compile_kernel(kernel).hsaco)
    command = [PTXAS, "-arch=sm_90a", "-O1", "k.ptx", "-o", "k.cubin"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("arch", known_arches())
def test_what_a_target_lacks_is_refused_before_llvm(arch):
    features, refused = ArchTarget.from_gfx(arch).features, 0
    for row in packaged_table().values():
        for bound in typings(row) if not row.structural else ():
            caller = Caller(arch, tied=False) if not row.lowering(features, bound) else None
            if caller and caller.call(row, bound):
                with pytest.raises((ValueError, TypeError), match=f"{arch} has no op|with TMA"):
                    rocke.lower_kernel_to_llvm(caller.b.kernel, arch=arch)
                refused += 1
    assert refused > 20


def test_the_reference_and_the_target_table_are_current():
    tool = Path(__file__).parents[2] / "tools/generate.py"
    if not tool.exists():
        pytest.skip("needs a checkout")
    done = subprocess.run([sys.executable, tool, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
