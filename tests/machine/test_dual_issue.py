"""Pairs of vector instructions on RDNA, held against LLVM's assembler and the emulator."""

import random
import re

import numpy as np
import pytest

import rocke
from rocke import machine

RDNA = ["gfx1100", "gfx1151", "gfx1201"]
PAIR = ["pair"]


def assembly(arch, *lines, passes=PAIR):
    kernel = machine.parse("\n".join(["kernel k", "block_size 32", *lines]), arch)
    text = kernel.assembly(passes)
    assert rocke.assemble(text, arch) == kernel.compile(passes)
    return re.findall(r"(?m)^  ([sv]_(?!mov_b32 s|endpgm).*)", text)


# Each has two instructions, and whether RDNA 3 and RDNA 4 may issue them together.
RULES = [
    ("v_mul_f32 v0, v2, v4", "v_add_f32 v1, v3, v5", True, True),
    ("v_mul_f32 v0, v2, v4", "v_add_f32 v6, v3, v5", False, False),  # results of one parity
    ("v_mul_f32 v0, v4, v8", "v_add_f32 v1, v12, v16", False, False),  # sources in one bank
    ("v_mul_f32 v0, v4, v8", "v_add_f32 v1, v6, v10", False, True),  # or of one parity
    ("v_mul_f32 v0, v4, v8", "v_add_f32 v1, v4, v8", False, True),  # or the same
    ("v_mul_f32 v0, v4, v5", "v_sub_f32 v1, v8, v9", True, True),  # they change places
    ("v_mul_f32 v0, v2, v4", "v_add_f32 v1, v3, v0", False, False),  # it needs the result
    ("v_mul_f32 v0, v2, v5", "v_add_f32 v5, v3, v6", True, True),  # Y overwrites a source of X
    ("v_and_b32 v0, v2, v5", "v_add_f32 v5, v3, v6", False, False),  # X would one of Y
    ("v_and_b32 v0, v2, v4", "v_add_f32 v1, v3, v5", True, True),
    ("v_and_b32 v0, v2, v4", "v_lshlrev_b32 v1, 16, v5", False, False),  # neither can be X
    ("v_mul_f32 v0, s0, v4", "v_add_f32 v1, v5, s1", True, True),
    ("v_mul_f32 v0, 999, v4", "v_add_f32 v1, 999, v5", True, True),
    ("v_mul_f32 v0, 999, v4", "v_add_f32 v1, 998, v5", False, False),
    ("v_fma_f32 v0, s0, v4, 999", "v_add_f32 v1, s1, v5", False, False),  # three scalars
    ("v_fma_f32 v0, v2, v4, v0", "v_fma_f32 v1, v3, 999, v5", True, True),
    ("v_fma_f32 v0, v2, v4, v0", "v_fma_f32 v1, v3, 999, v6", False, False),  # even addends
    ("v_fma_f32 v0, v2, v4, v6", "v_add_f32 v1, v3, v5", False, False),  # three VGPRs
    ("v_mul_f32 v0, -v2, v4", "v_add_f32 v1, v3, v5", False, False),
    ("v_mul_f32 v0, v2, v4 clamp", "v_add_f32 v1, v3, v5", False, False),
    ("v_mul_f32 v0, v2, v4 row_mirror", "v_add_f32 v1, v3, v5", False, False),
]


@pytest.mark.parametrize(("first", "second", "on_rdna3", "on_rdna4"), RULES)
def test_each_rule(first, second, on_rdna3, on_rdna4):
    for arch, wanted in (("gfx1151", on_rdna3), ("gfx1201", on_rdna4), ("gfx942", False)):
        if arch != "gfx942" or not re.search("999|s0", first + second):
            assert (" :: " in assembly(arch, first, second)[0]) == wanted, arch


def test_a_half_does_not_move_past_a_write_of_exec_or_of_its_source():
    halves = "v_mul_f32 v0, v2, v4", "v_add_f32 v1, v3, v5"
    for between, pairs in (
        ("s_mov_b32 exec_lo, 1", 0),
        ("v_not_b32 v3, v9", 0),
        ("v_not_b32 v8, v9", 1),
    ):
        code = assembly("gfx1201", halves[0], between, halves[1])
        assert sum(" :: " in line for line in code) == pairs, between


def test_a_wait_for_either_half_comes_before_the_pair():
    lines = "ds_load_b32 v3, v9", "v_mul_f32 v0, v2, v4", "v_add_f32 v1, v3, v5"
    code = assembly("gfx1201", *lines, passes=["pair", "waits"])
    assert [line.split()[0] for line in code] == ["s_wait_dscnt", "v_dual_mul_f32"]


def test_a_pair_is_one_instruction_between_a_transcendental_and_its_use():
    pairs = [f"v_mov_b32 v{i}, 0" for i in range(10, 18)]
    lines = "v_exp_f32 v0, v1", *pairs, "v_not_b32 v2, v0"
    assert "depctr" in assembly("gfx1100", *lines, passes=["pair", "hazards"])[-2]
    assert "depctr" not in assembly("gfx1100", *lines, passes=["hazards"])[-2]


def random_program(seed):
    """Straight code with every kind of half, on vector and scalar registers and constants."""
    draw = random.Random(seed)
    lines = ["kernel k", "block_size 32", "param x pointer", "sgpr %x[2], %s, %t", "vgpr %at"]
    lines += ["argument %x, x", "thread_id %at, x", "v_lshlrev_b32 %at, 2, %at"]
    lines += ["s_mov_b32 %s, 0x40400000", "s_mov_b32 %t, 0xbf000000"]
    for i in range(12):
        lines += [f"vgpr %r{i}", f"global_load_b32 %r{i}, %at, %x offset:{128 * i}"]
    for i in range(12, 212):
        a, b, c = (f"%r{draw.randrange(i - 12, i)}" for _ in range(3))
        first = draw.choice([a, a, a, "%s", "%t", "0x3f800000", "0x3fc00000", "0xbf400000"])
        forms = [f"v_{name}_f32 %r{i}, {first}, {b}" for name in ("add", "mul", "min", "max")]
        forms += [f"v_sub_f32 %r{i}, {b}, {first}", f"v_fma_f32 %r{i}, {first}, {b}, {c}"]
        forms += [f"v_fma_f32 %r{i}, {a}, {b}, 0x3fc00000", f"v_mov_b32 %r{i}, {first}"]
        forms += [f"v_and_b32 %r{i}, 0x83ffffff, {b}", f"v_add_nc_u32 %r{i}, 8, {b}"]
        lines += [f"vgpr %r{i}", draw.choice(forms)]
        if i % 10 == 1:
            lines.append(f"global_store_b32 %at, %r{i}, %x offset:{128 * (10 + i // 10)}")
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("arch", RDNA)
def test_random_programs_give_the_same_bits_and_llvm_encodes_them_alike(arch, seed):
    kernel, results = machine.parse(random_program(seed), arch), []
    for passes in (set(machine.PASSES) - {"pair"}, machine.PASSES):
        x = np.random.default_rng(seed).uniform(-1, 1, (32, 32)).astype(np.float32)
        code = kernel.compile(list(passes))
        rocke.device(f"emu:{arch}").load(code)["k"].launch(grid=1, block=32, args=[x])
        results.append(x)
    np.testing.assert_array_equal(*results)
    assert np.isfinite(x).mean() > 0.9
    text = kernel.assembly(machine.PASSES)
    assert rocke.assemble(text, arch) == code
    assert text.count(" :: ") >= 25


@pytest.mark.parametrize("arch", RDNA)
def test_the_scheduler_and_the_allocator_pair_all_of_two_chains(arch):
    lines = ["vgpr %at, %a0, %b0", "v_mov_b32 %at, 0"]
    for name in "ab":
        lines.append(f"ds_load_b32 %{name}0, %at")
    lines += ["drain", "fence"]
    for name in "ab":
        for i in range(20):
            lines += [f"vgpr %{name}{i + 1}", f"v_mul_f32 %{name}{i + 1}, %{name}{i}, %{name}{i}"]
    lines.append("ds_store_2addr_b32 %at, %a20, %b20 offset1:1")
    code = assembly(arch, *lines, passes=machine.PASSES)
    assert sum(line.startswith("v_dual_mul_f32") for line in code) == 20


@pytest.mark.parametrize("arch", ["gfx1151", "gfx1201"])
def test_a_float32_gemm_pairs_most_of_its_fmas_and_does_not_spill(arch):
    a = np.random.default_rng(0).integers(-4, 5, (128, 64)).astype(np.float32)
    how = {
        "config": "tile=128x128x16 waves=4x2 atom=4x8x1 schedule=double",
        "device": f"emu:{arch}",
    }
    assert np.array_equal(rocke.ops.gemm(a, a.T, codegen="direct", **how), a @ a.T)
    kernel = rocke.ops.explain(rocke.ops.gemm, a, a.T, **how).kernel
    artifact = rocke.compile_kernel(kernel, arch=arch, codegen="direct")
    assert rocke.analyze_hsaco(artifact.hsaco).resources.vgpr_spills == 0
    assert artifact.assembly.count("v_dual_fmac_f32") > artifact.assembly.count("v_fma_f32")
    assert rocke.assemble(artifact.assembly, arch) == artifact.hsaco
