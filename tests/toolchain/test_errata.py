"""Faults that LLVM has or walks into, and that rocke's compilers mend."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import rocke
from helpers import mir
from helpers.lanes import Lanes
from rocke.core.ir import BF16, F16, F32, I32, VectorType

OBJDUMP = shutil.which("llvm-objdump-22") or shutil.which("llvm-objdump")
K_TAIL = ("mfma_f32_16x16x32_f16", F16, 8), ("mfma_f32_16x16x16_f16", F16, 4)
TWO_TYPES = ("mfma_f32_16x16x16_f16", F16, 4), ("mfma_f32_16x16x16_bf16", BF16, 4)


def chain(arch, products):
    """Products of ones on one accumulator."""
    k = Lanes(arch)
    factors = [k.load(VectorType(kind, count), np.ones((64, count))) for _, kind, count in products]
    total = k.load(VectorType(F32, 4), np.zeros((64, 4)))
    k.b.op("fence")  # so that no wait for a load stands between the products
    for (name, _, _), factor in zip(products, factors):
        total = k.b.op(name, factor, factor, total)
    k.expect("sum", total, np.full((64, 4), sum(4 * count for _, _, count in products)))
    return k


def states_after_first_product(assembly):
    code = mir.code_of(assembly)
    first, second = [i for i, line in enumerate(code) if line.startswith("v_mfma")][:2]
    between = code[first + 1 : second]
    return len(between) + sum(int(line.split()[1]) for line in between if line.startswith("s_nop"))


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
@pytest.mark.parametrize(
    ("arch", "products", "needed"),
    [("gfx950", K_TAIL, 6), ("gfx950", K_TAIL[::-1], 6), ("gfx942", TWO_TYPES, 5)],
)
def test_two_kinds_of_product_on_one_accumulator_stand_apart(arch, products, needed, codegen):
    k = chain(arch, products)
    artifact = rocke.compile_kernel(k.kernel, codegen=codegen)
    assert states_after_first_product(artifact.assembly) >= needed
    k.check(f"emu:{arch}", artifact.hsaco)


def test_the_sanitizer_finds_them_in_llvms_own_code():
    k = chain("gfx950", K_TAIL)
    with pytest.raises(rocke.KernelFault, match="of the 5 wait states") as fault:
        k.check(
            "emu:gfx950", rocke.assemble(mir.unmended(rocke.compile_kernel(k.kernel)), "gfx950")
        )
    assert fault.value.kind == "hazard"


def test_a_chain_of_one_kind_is_compiled_once_and_gets_no_wait():
    artifact = rocke.compile_kernel(chain("gfx950", K_TAIL[:1] * 2).kernel, cache=False)
    assert "errata" not in artifact.timings
    assert states_after_first_product(artifact.assembly) < 3


def test_comgrs_code_is_mended_too(comgr):
    chain("gfx942", TWO_TYPES).check("emu:gfx942", compiler="comgr")


def test_a_k_tail_after_a_loop_is_apart_on_every_path():
    k = Lanes("gfx950")
    long, short = (k.load(VectorType(F16, count), np.ones((64, count))) for count in (8, 4))
    start = k.load(VectorType(F32, 4), np.zeros((64, 4)))
    rounds = k.b.op("uniform", k.load(I32, np.full(64, 3)))
    k.b.op("fence")
    with (loop := k.b.scf_for_iter(0, rounds, 1, [start])) as (_, [total]):
        k.b.scf_yield(k.b.op(K_TAIL[0][0], long, long, total))
    k.expect("sum", k.b.op(K_TAIL[1][0], short, short, loop.results[0]), np.full((64, 4), 112))
    k.check("emu:gfx950")


def packed_with_a_high_half(arch, op):
    k = Lanes(arch)
    x, y, z = k.random.integers(-9, 9, (3, 64, 2))
    a, b, c = (k.load(VectorType(F32, 2), each) for each in (x, y, z))
    high = k.b.op("pack", *[k.b.vec_extract(b, 1)] * 2)
    if op == "fma":
        k.expect(op, k.b.op("fma", a, high, c), x * y[:, 1:] + z)
    else:
        k.expect(op, k.b.op(op, a, high), x * y[:, 1:] if op == "fmul" else x + y[:, 1:])
    k.expect("the pair", b, y)
    return k


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
@pytest.mark.parametrize("op", ["fma", "fmul", "fadd"])
def test_gfx950_gets_no_packed_f32_with_a_later_sources_high_half(op, codegen, tmp_path):
    unsafe = re.compile(r"v_pk_\w+_f32 .*op_sel:\[0,1")
    k = packed_with_a_high_half("gfx950", op)
    assert unsafe.search(mir.unmended(rocke.compile_kernel(k.kernel)))
    artifact = rocke.compile_kernel(k.kernel, codegen=codegen)
    assert not unsafe.search(artifact.assembly)
    assert artifact.hsaco == rocke.assemble(artifact.assembly, "gfx950") or codegen == "direct"
    k.check("emu:gfx950", artifact.hsaco)


def test_other_targets_keep_their_packed_arithmetic():
    assembly = rocke.compile_kernel(packed_with_a_high_half("gfx942", "fma").kernel).assembly
    assert re.search(r"v_pk_fma_f32 .*op_sel:\[0,1,0\]", assembly)


def shifts_and_adds(arch, source):
    """A chain of (a << n) + b, whose first `a` is `source` and whose every `b` is uniform."""
    k = Lanes(arch)
    lanes = np.arange(k.threads)
    step = k.b.op("uniform", k.load(I32, np.full(k.threads, 7)))
    if source == "thread":
        value, wanted = k.thread, lanes
    elif source == "lane":
        value, wanted = k.b.op("lane_id"), lanes
    elif source == "load":
        value, wanted = k.load(I32, 3 * lanes), 3 * lanes
    elif source == "choice":
        value, wanted = k.b.select(k.thread < 9, step, step * step), np.where(lanes < 9, 7, 49)
    elif source == "loop":  # every lane counts alike, but leaves at a time of its own
        with (loop := k.b.scf_for_iter(0, k.thread, 1, [step])) as (_, [total]):
            k.b.scf_yield(total + step)
        value, wanted = loop.results[0], 7 + 7 * lanes
    elif source == "masks":
        both = (k.thread < 9) & (k.thread > 2)
        value, wanted = k.b.zext(both, I32), ((lanes < 9) & (lanes > 2)).astype(int)
    else:  # one value for all lanes, in a vector register
        if source == "ballot":
            step = k.b.trunc(k.b.op("popcount", k.b.op("ballot", k.thread < 7)), I32)
        root = k.b.op("sqrt", k.b.op("sitofp", step + 3, type=F32))
        value, wanted = k.b.op("fptosi", root, type=I32), 3
    for shift in (1, 2, 3, 4, 1, 2, 3, 4):
        value, wanted = (value << shift) + step, (wanted << shift) + 7
    k.expect("chain", value, np.broadcast_to(wanted, k.threads))
    return k


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("source", ["thread", "lane", "load", "choice", "masks", "loop"])
def test_each_lane_gets_its_own_chain_of_shifts_and_adds(arch, source):
    k = shifts_and_adds(arch, source)
    artifact = rocke.compile_kernel(k.kernel)
    k.check(f"emu:{arch}", artifact.hsaco)
    assert not re.search(r"s_lshl\d_add", artifact.assembly)
    with pytest.raises(AssertionError, match="are wrong"):
        k.check(f"emu:{arch}", rocke.assemble(mir.unmended(artifact), arch))


@pytest.mark.parametrize("source", ["uniform", "ballot"])
def test_a_uniform_chain_stays_on_the_scalar_unit(source):
    k = shifts_and_adds("gfx942", source)
    artifact = rocke.compile_kernel(k.kernel)
    k.check("emu:gfx942", artifact.hsaco)
    assert re.search(r"s_lshl\d_add", artifact.assembly)
    assert mir.code_of(artifact.assembly) == mir.code_of(mir.unmended(artifact))


def disassembled(artifact):
    if not OBJDUMP:
        pytest.skip("needs llvm-objdump")
    command = [OBJDUMP, "-d", "--no-leading-addr", "-"]
    text = subprocess.run(command, input=artifact.hsaco, capture_output=True, check=True).stdout
    return re.sub("//.*", "", text.decode())


def pairs_of(assembly):
    """For each dual-issue instruction, whether like sources of its halves have one parity."""
    found = []
    for line in mir.code_of(assembly):
        if "::" in line:
            first, second = (half.replace(",", " ").split()[2:4] for half in line.split("::"))
            both = [re.fullmatch(r"v(\d+) v(\d+)", f"{a} {b}") for a, b in zip(first, second)]
            found.append(any(each and int(each[1]) % 2 == int(each[2]) % 2 for each in both))
    return found


def arithmetic_to_pair(arch):
    k = Lanes(arch)
    wanted = list(k.random.integers(-3, 4, (12, k.threads)))
    values = [k.load(F32, each) for each in wanted]
    k.b.op("fence")
    for turn in range(60):
        a, b = (turn + k.random.choice(np.arange(1, 11), 2, replace=False)) % 12
        for row in (values, wanted):
            row[turn % 12] = row[a] - row[b] if turn % 3 else row[a] + row[b]
    for value, each in zip(values, wanted):
        k.expect("sum", value, each)
    return k


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1151"])
def test_gfx11_pairs_no_sources_of_one_parity(arch):
    k = arithmetic_to_pair(arch)
    artifact = rocke.compile_kernel(k.kernel)
    ours, llvms = pairs_of(artifact.assembly), pairs_of(mir.unmended(artifact))
    assert any(llvms) and not any(ours)
    assert len(ours) >= llvms.count(False) > 0
    assert not any(pairs_of(disassembled(artifact)))
    k.check(f"emu:{arch}", artifact.hsaco)


def test_comgrs_pairs_are_mended_too(comgr):
    k = arithmetic_to_pair("gfx1151")
    artifact = rocke.compile_kernel(k.kernel, compiler="comgr")
    pairs = pairs_of(disassembled(artifact))
    assert pairs and not any(pairs)
    k.check("emu:gfx1151", artifact.hsaco)


def test_gfx12_keeps_its_pairs():
    assert any(pairs_of(rocke.compile_kernel(arithmetic_to_pair("gfx1201").kernel).assembly))
