"""Whole kernels of the direct path, held against LLVM on every target that the path accepts."""

import re
import shutil
from functools import cache

import pytest

import check_byte_identity as gate
import rocke
from helpers import mir, op_checks
from helpers.random_kernels import random_kernel
from helpers.serving import CHECKOUT, run
from rocke import _native, machine
from rocke.core.arch import known_arches
from rocke.core.ir import I32, IRBuilder, PtrType

OBJDUMP, READOBJ = (shutil.which(f"llvm-{name}") for name in ("objdump", "readobj"))
pytestmark = pytest.mark.skipif(
    not (mir.LLC and mir.LLVM_MC and OBJDUMP and READOBJ), reason="needs LLVM 22's tools"
)
WAITS = ("s_nop", "v_nop", "s_waitcnt_depctr", "s_wait_alu")


def accepts(arch):
    try:
        machine.parse("kernel k", arch)
    except rocke.CompileError:
        return False
    return True


ARCHES = list(filter(accepts, known_arches()))


@cache
def direct_code(arch):
    kernels = {
        f"{family} {spec}": _native.build_family(family, spec, arch)
        for family in _native.family_names()
        for spec in gate.specs_of(family, arch)[:2]
    }
    checks = {suite: op_checks.build(suite, arch) for suite in op_checks.SUITES}
    checks |= {f"seed {seed}": random_kernel(seed, arch) for seed in range(4)}
    kernels |= {name: lanes.kernel for name, lanes in checks.items() if lanes}
    return {
        name: mir.code_of(_native.direct_assembly(each, arch)) for name, each in kernels.items()
    }


@pytest.mark.parametrize("arch", ARCHES)
def test_llvms_hazard_recogniser_adds_nothing(arch):
    kernels = direct_code(arch)
    assert len(kernels) > 40
    added = mir.added_by_llvm(arch, list(kernels.values()))
    assert [name for name, lacks in zip(kernels, added) if lacks] == []


@pytest.mark.parametrize("arch", ARCHES)
def test_llvm_misses_the_waits_once_they_are_taken_out(arch):
    # RDNA 3.5 needs no other wait than the one between these two.
    product = "v_wmma_f32_16x16x16_f16 v[{0}], v[{1}], v[{1}], v[{0}]"
    pair = [
        "kernel k",
        "block_size 32",
        product.format("0:7", "8:15"),
        product.format("16:23", "0:7"),
    ]
    if arch == "gfx1151":
        code = mir.code_of(machine.parse("\n".join(pair), arch).assembly(passes=["hazards"]))
    else:
        code = next(
            each for name, each in direct_code(arch).items() if name.startswith("attention ")
        )
    hasty = [line for line in code if not line.startswith(WAITS)]
    assert mir.added_by_llvm(arch, [code, hasty]) == [False, True]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_llvm_adds_nothing_to_a_kernel_of_machine_ir(arch):
    text = (CHECKOUT / "examples/machine/row_sum.mach").read_text()
    assert mir.added_by_llvm(arch, [mir.code_of(machine.parse(text, arch).assembly())]) == [False]


# It uses all that the direct path asks the hardware for, so LLVM asks for the same.
def every_input(arch):
    b = IRBuilder("k", arch=arch)
    b.kernel.attrs["max_workgroup_size"] = 256
    out, total = b.param("out", PtrType(I32, "global")), b.param("n", I32)
    for what in ("thread_id", "block_id", "block_dim", "grid_dim"):
        for axis in "xyz":
            total = total + b.op(f"{what}_{axis}")
    lds = b.smem_alloc(I32, [256])
    b.store(b.advance(lds, b.thread_id_x() * 4), total, 0, 4)
    b.op("sync")
    b.store(out, b.load(lds, 0, 4, I32), 0, 4)
    return b.kernel


def described(arch, codegen, path):
    """The descriptor's fields, the kernel's metadata, and the place of each kind of argument."""
    path.write_bytes(rocke.compile_kernel(every_input(arch), codegen=codegen).hsaco)
    descriptor = run(OBJDUMP, "-D", "--disassemble-symbols=k.kd", path).stdout.decode()
    notes = run(READOBJ, "--notes", path).stdout.decode()
    fields = dict(re.findall(r"(?m)^\s*(?:; )?(\.amdhsa_\w+|[A-Z_]+) (\d+)$", descriptor))
    fields |= re.findall(r"(?m)^  [- ] (\.\w+): +(\S+)$", notes)
    arguments = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", notes)
    return fields, set(arguments)


@pytest.mark.parametrize("arch", ARCHES)
def test_the_descriptor_and_metadata_are_llvms(arch, tmp_path):
    (ours, arguments), (theirs, all_arguments) = (
        described(arch, codegen, tmp_path / "k.hsaco") for codegen in ("direct", "llvm")
    )
    # These follow from the code, or only promise more than is needed.
    free = re.compile(
        r"next_free_.gpr|gpr_count$(?<!user_sgpr_count)|accum_offset|pref_size|_align"
    )
    assert len(theirs) > 30
    assert {
        name: (ours.get(name), value)
        for name, value in theirs.items()
        if ours.get(name) != value and not free.search(name)
    } == {}
    assert ours.get(".amdhsa_inst_pref_size") != "0"
    assert len(arguments) == 8 and arguments <= all_arguments
