"""Wait states against LLVM's own hazard recogniser, on every pairing of many instructions.

An instruction is written twice: in assembly and in LLVM's MIR. `{0}` and so on are its registers,
whose files and lengths follow. Each case makes one register of the first overlap one of the second.
"""
# ruff: noqa: E501 - a table row reads best on one line

import itertools
import re

import pytest

from helpers import mir
from rocke import machine

pytestmark = pytest.mark.skipif(not mir.LLC, reason="needs llc 22")

E, M = "implicit $exec", "implicit $mode, implicit $exec"
DPP = "quad_perm:[3,2,1,0] row_mask:0xf bank_mask:0xf bound_ctrl:1"
SDWA = "dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:DWORD"

# fmt: off
CDNA = [
    ("v_add_u32 {0}, {1}, {2}", f"{{0}} = V_ADD_U32_e32 {{1}}, {{2}}, {E}", "v1 v1 v1"),
    ("v_mov_b32 {0}, {1}", f"{{0}} = V_MOV_B32_e32 {{1}}, {E}", "v1 s1"),
    ("v_mov_b32 {0}, vcc_lo", f"{{0}} = V_MOV_B32_e32 $vcc_lo, {E}", "v1"),
    ("v_mov_b32 {0}, exec_lo", f"{{0}} = V_MOV_B32_e32 $exec_lo, {E}", "v1"),
    ("v_exp_f32 {0}, {1}", f"{{0}} = V_EXP_F32_e32 {{1}}, {M}", "v1 v1"),
    ("v_add_f64 {0}, {1}, {1}", f"{{0}} = V_ADD_F64_e64 0, {{1}}, 0, {{1}}, 0, 0, {M}", "v2 v2"),
    ("v_fma_f64 {0}, {1}, {1}, {1}", f"{{0}} = V_FMA_F64_e64 0, {{1}}, 0, {{1}}, 0, {{1}}, 0, 0, {M}", "v2 v2"),
    ("v_pk_add_f16 {0}, {1}, {1}", f"{{0}} = V_PK_ADD_F16 8, {{1}}, 8, {{1}}, 0, 0, 0, 0, 0, {M}", "v1 v1"),
    ("v_pk_mul_f32 {0}, {1}, {1}", f"{{0}} = V_PK_MUL_F32 8, {{1}}, 8, {{1}}, 0, 0, 0, 0, 0, {M}", "v2 v2"),
    ("v_mov_b32_sdwa {0}, {1} " + SDWA, f"{{0}} = V_MOV_B32_sdwa 0, {{1}}, 0, 5, 0, 6, {E}", "v1 v1"),
    ("v_cvt_pk_fp8_f32 {0}, {1}, {1} op_sel:[0,0,1]", f"{{0}} = V_CVT_PK_FP8_F32_e64 8, {{1}}, 0, {{1}}, {{0}}, 0, {M}", "v1 v1"),
    ("v_dot4_i32_i8 {0}, {1}, {1}, {2}", f"{{0}} = V_DOT4_I32_I8 8, {{1}}, 8, {{1}}, 8, {{2}}, 0, 0, 0, {E}", "v1 v1 v1"),
    ("v_mov_b32_dpp {0}, {1} " + DPP, f"{{0}} = V_MOV_B32_dpp {{0}}, {{1}}, 27, 15, 15, 1, {E}", "v1 v1"),
    ("v_cmp_eq_u32 {0}, {1}, {1}", f"{{0}} = V_CMP_EQ_U32_e64 {{1}}, {{1}}, {E}", "s2 v1"),
    ("v_cmp_eq_u32 vcc, {0}, {0}", f"V_CMP_EQ_U32_e32 {{0}}, {{0}}, implicit-def $vcc, {E}", "v1"),
    ("v_cmpx_eq_u32 vcc, {0}, {0}", f"V_CMPX_EQ_U32_e32 {{0}}, {{0}}, implicit-def $vcc, implicit-def $exec, {E}", "v1"),
    ("v_cndmask_b32 {0}, {1}, {1}, {2}", f"{{0}} = V_CNDMASK_B32_e64 0, {{1}}, 0, {{1}}, {{2}}, {E}", "v1 v1 s2"),
    ("v_cndmask_b32 {0}, {1}, {1}, vcc", f"{{0}} = V_CNDMASK_B32_e32 {{1}}, {{1}}, implicit $vcc, {E}", "v1 v1"),
    ("v_add_co_u32 {0}, {1}, {2}, {2}", f"{{0}}, {{1}} = V_ADD_CO_U32_e64 {{2}}, {{2}}, 0, {E}", "v1 s2 v1"),
    ("v_div_fmas_f32 {0}, {1}, {1}, {1}", f"{{0}} = V_DIV_FMAS_F32_e64 0, {{1}}, 0, {{1}}, 0, {{1}}, 0, 0, implicit $mode, implicit $vcc, {E}", "v1 v1"),
    ("v_readfirstlane_b32 {0}, {1}", f"{{0}} = V_READFIRSTLANE_B32 {{1}}, {E}", "s1 v1"),
    ("v_readlane_b32 {0}, {1}, {2}", "{0} = V_READLANE_B32 {1}, {2}", "s1 v1 s1"),
    ("v_writelane_b32 {0}, 1, {1}", "{0} = V_WRITELANE_B32 1, {1}, {0}", "v1 s1"),
    ("v_accvgpr_read_b32 {0}, {1}", f"{{0}} = V_ACCVGPR_READ_B32_e64 {{1}}, {E}", "v1 a1"),
    ("v_accvgpr_write_b32 {0}, {1}", f"{{0}} = V_ACCVGPR_WRITE_B32_e64 {{1}}, {E}", "a1 v1"),
    ("s_mov_b32 {0}, {1}", "{0} = S_MOV_B32 {1}", "s1 s1"),
    ("s_mov_b32 m0, {0}", "$m0 = S_MOV_B32 {0}", "s1"),
    ("s_mov_b64 exec, {0}", "$exec = S_MOV_B64 {0}", "s2"),
    ("s_setreg_b32 hwreg(HW_REG_MODE, 0, 1), {0}", "S_SETREG_B32 {0}, 1, implicit-def $mode, implicit $mode", "s1"),
    ("s_getreg_b32 {0}, hwreg(HW_REG_MODE, 0, 1)", "{0} = S_GETREG_B32 1, implicit $mode", "s1"),
    ("s_sendmsg 1", f"S_SENDMSG 1, {E}, implicit $m0", ""),
    ("s_load_dwordx2 {0}, {1}, 0", "{0} = S_LOAD_DWORDX2_IMM {1}, 0, 0", "s2 s2"),
    ("ds_read_b32 {0}, {1}", f"{{0}} = DS_READ_B32_gfx9 {{1}}, 0, 0, {E}", "v1 v1"),
    ("ds_write_b128 {0}, {1}", f"DS_WRITE_B128_gfx9 {{0}}, {{1}}, 0, 0, {E}", "v1 v4"),
    ("buffer_load_dword {0}, {1}, {2}, 0 offen", f"{{0}} = BUFFER_LOAD_DWORD_OFFEN {{1}}, {{2}}, 0, 0, 0, 0, {E}", "v1 v1 s4"),
    ("buffer_load_dword {0}, {1}, 0 offen lds", f"BUFFER_LOAD_DWORD_LDS_OFFEN {{0}}, {{1}}, 0, 0, 0, 0, {E}, implicit $m0", "v1 s4"),
    ("buffer_store_dwordx4 {0}, {1}, {2}, 0 offen", f"BUFFER_STORE_DWORDX4_OFFEN_exact {{0}}, {{1}}, {{2}}, 0, 0, 0, 0, {E}", "v4 v1 s4"),
    ("global_load_dword {0}, {1}, {2}", f"{{0}} = GLOBAL_LOAD_DWORD_SADDR {{2}}, {{1}}, 0, 0, {E}", "v1 v1 s2"),
    ("global_store_dwordx4 {0}, {1}, off", f"GLOBAL_STORE_DWORDX4 {{0}}, {{1}}, 0, 0, {E}", "v2 a4"),
]
CDNA4 = [
    ("v_permlane32_swap_b32 {0}, {1}", f"{{0}}, {{1}} = V_PERMLANE32_SWAP_B32_e32 {{0}}, {{1}}, {E}", "v1 v1"),
    ("v_cvt_pk_bf16_f32 {0}, {1}, {1}", f"{{0}} = V_CVT_PK_BF16_F32_e64 0, {{1}}, 0, {{1}}, 0, 0, {M}", "v1 v1"),
    ("v_mfma_scale_f32_16x16x128_f8f6f4 {0}, {1}, {1}, {2}, {3}, {3} op_sel_hi:[0,0,0]",
     f"{{0}} = V_MFMA_SCALE_F32_16X16X128_F8F6F4_f8_f8_vgprcd_e64 {{1}}, {{1}}, {{2}}, 0, 0, {{3}}, {{3}}, 0, 0, {M}", "v4 v8 v4 v1"),
]
RDNA = [
    ("v_add_nc_u32 {0}, {1}, {1}", f"{{0}} = V_ADD_U32_e32 {{1}}, {{1}}, {E}", "v1 v1"),
    ("v_exp_f32 {0}, {1}", f"{{0}} = V_EXP_F32_e32 {{1}}, {M}", "v1 v1"),
    ("v_cmp_eq_u32 {0}, {1}, {1}", f"{{0}} = V_CMP_EQ_U32_e64 {{1}}, {{1}}, {E}", "s1 v1"),
    ("v_cmpx_eq_u32 {0}, {0}", f"V_CMPX_EQ_U32_nosdst_e32 {{0}}, {{0}}, implicit-def $exec, {E}", "v1"),
    ("v_cndmask_b32 {0}, {1}, {1}, {2}", f"{{0}} = V_CNDMASK_B32_e64 0, {{1}}, 0, {{1}}, {{2}}, {E}", "v1 v1 s1"),
    ("v_permlanex16_b32 {0}, {1}, {2}, {2}", f"{{0}} = V_PERMLANEX16_B32_e64 0, {{1}}, 0, {{2}}, 0, {{2}}, {{0}}, 0, {E}", "v1 v1 s1"),
    ("v_mov_b32_dpp {0}, {1} " + DPP, f"{{0}} = V_MOV_B32_dpp {{0}}, {{1}}, 27, 15, 15, 1, {E}", "v1 v1"),
    ("v_readlane_b32 {0}, {1}, {2}", "{0} = V_READLANE_B32 {1}, {2}", "s1 v1 s1"),
    ("s_mov_b32 {0}, {1}", "{0} = S_MOV_B32 {1}", "s1 s1"),
    ("s_mov_b32 exec_lo, {0}", "$exec_lo = S_MOV_B32 {0}", "s1"),
    ("s_load_b64 {0}, {1}, 0", "{0} = S_LOAD_DWORDX2_IMM {1}, 0, 0", "s2 s2"),
    ("ds_load_b32 {0}, {1}", f"{{0}} = DS_READ_B32_gfx9 {{1}}, 0, 0, {E}", "v1 v1"),
    ("global_load_b32 {0}, {1}, {2}", f"{{0}} = GLOBAL_LOAD_DWORD_SADDR {{2}}, {{1}}, 0, 0, {E}", "v1 v1 s2"),
    ("global_store_b128 {0}, {1}, off", f"GLOBAL_STORE_DWORDX4 {{0}}, {{1}}, 0, 0, {E}", "v2 v4"),
]
# fmt: on


def mfma(name, opcode, factor, total, file="v"):
    theirs = (
        f"{{0}} = V_MFMA_{opcode}{'_vgprcd' * (file == 'v')}_e64 {{1}}, {{1}}, {{2}}, 0, 0, 0, {M}"
    )
    return (
        f"v_mfma_{name} {{0}}, {{1}}, {{1}}, {{2}}",
        theirs,
        f"{file}{total} v{factor} {file}{total}",
    )


def wmma(opcode, factor):
    theirs = f"{{0}} = V_WMMA_F32_16X16X16_F16_{opcode} 8, {{1}}, 8, {{2}}, 8, {{0}}, 0, 0, {E}"
    return "v_wmma_f32_16x16x16_f16 {0}, {1}, {2}, {0}", theirs, f"v8 v{factor} v{factor}"


PRODUCTS = [
    mfma("f32_16x16x16_f16", "F32_16X16X16F16", 2, 4),
    mfma("f32_16x16x16_f16", "F32_16X16X16F16", 2, 4, "a"),
    mfma("f32_16x16x32_fp8_fp8", "F32_16X16X32_FP8_FP8", 2, 4),
    mfma("f32_32x32x8_bf16", "F32_32X32X8BF16_1K", 2, 16),
    mfma("f32_32x32x4_2b_f16", "F32_32X32X4F16", 2, 32, "a"),
    mfma("f32_4x4x4_16b_f16", "F32_4X4X4F16", 2, 4),
    mfma("f32_4x4x1_16b_f32", "F32_4X4X1F32", 1, 4),
    mfma("f32_16x16x4_f32", "F32_16X16X4F32", 1, 4),
    mfma("f32_32x32x2_f32", "F32_32X32X2F32", 1, 16),
    mfma("f64_16x16x4_f64", "F64_16X16X4F64", 2, 8),
    mfma("f64_4x4x4_4b_f64", "F64_4X4X4F64", 2, 2),
]
INSTRUCTIONS = {
    "gfx942": [*CDNA, *PRODUCTS, mfma("f32_16x16x8_xf32", "F32_16X16X8XF32", 2, 4)],
    "gfx950": [
        *CDNA,
        *CDNA4,
        *PRODUCTS,
        mfma("f32_16x16x32_f16", "F32_16X16X32_F16", 4, 4),
        mfma("f32_32x32x16_bf16", "F32_32X32X16_BF16", 4, 16),
    ],
    "gfx1100": [*RDNA, wmma("twoaddr_w32", 8)],
    "gfx1151": [*RDNA, wmma("twoaddr_w32", 8)],
    "gfx1200": [*RDNA, wmma("w32_twoaddr", 4)],
    "gfx1201": [*RDNA, wmma("w32_twoaddr", 4)],
}


def registers_of(instruction, side):
    """Each as (file, first, length), apart from all the others."""
    return [
        (word[0], (8 + 40 * side + 8 * i) if word[0] == "s" else 128 * side + 32 * i, int(word[1:]))
        for i, word in enumerate(instruction[2].split())
    ]


def spelled(instruction, registers):
    ours = [f"{f}{n}" if k == 1 else f"{f}[{n}:{n + k - 1}]" for f, n, k in registers]
    theirs = ["$" + "_".join(f"{f}gpr{n + i}" for i in range(k)) for f, n, k in registers]
    return instruction[0].format(*ours), instruction[1].format(*theirs)


def pairs(arch):
    for a, b in itertools.product(INSTRUCTIONS[arch], repeat=2):
        first, apart = registers_of(a, 0), registers_of(b, 1)
        yield spelled(a, first), spelled(b, apart)
        for (i, x), (j, y) in itertools.product(enumerate(first), enumerate(apart)):
            # Two registers that are both only read never conflict.
            if x[0] != y[0] or not any(
                f"{{{n}}}" in c[1].rpartition("=")[0] for n, c in ((i, a), (j, b))
            ):
                continue
            for shift in (0, 2) if x[0] != "s" and min(x[2], y[2]) > 2 else (0,):
                yield (
                    spelled(a, first),
                    spelled(b, [*apart[:j], (y[0], x[1] + shift, y[2]), *apart[j + 1 :]]),
                )


def run_llc(arch, llvm_pass, functions):
    bodies = [["bb.0:", *(f"  {line}" for line in [*lines, "S_ENDPGM 0"])] for lines in functions]
    return mir.run_llc(arch, llvm_pass, bodies)


def run_ours(arch, lines):
    return str(
        machine.parse("\n".join(["kernel k", "block_size 64", *lines]), arch).after(["hazards"])
    )


def wait_states(output):
    """What was added to each case, which stands between a priority and a sleep."""
    found = []
    for case in re.findall(r"s_setprio 0\n(.*?)s_sleep", output.lower(), re.DOTALL):
        lines = [line for line in case.strip().splitlines() if "s_wait_alu" not in line]
        nops = [re.search(r"s_nop (\d+)", line) for line in lines]
        found.append(len(lines) - 2 + sum(int(nop[1]) for nop in nops if nop))
    return found


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_every_pair_gets_at_least_the_wait_states_that_llvm_gives_it(arch):
    cases = list(pairs(arch))
    ours, theirs = [], []
    for (a, a_mir), (b, b_mir) in cases:
        ours += ["s_setprio 0", a, b, "s_sleep 0", "s_nop 15", "s_nop 15", "v_mov_b32 v255, 0"]
        theirs += ["S_SETPRIO 0", a_mir, b_mir, "S_SLEEP 0", "S_NOP 15", "S_NOP 15"]
        theirs += [f"$vgpr255 = V_MOV_B32_e32 0, {E}"]
    added = wait_states(run_ours(arch, ours))
    needed = wait_states(run_llc(arch, "post-RA-hazard-rec", [theirs])[0])
    assert len(added) == len(needed) == len(cases)

    rows = [(a[0], b[0], have, need) for (a, b), have, need in zip(cases, added, needed)]
    hazards = sum(need > 0 for need in needed)
    print(
        f"{arch}: {len(cases)} pairs, {hazards} hazards, {sum(added)} wait states to LLVM's {sum(needed)}"
    )
    assert [row for row in rows if row[2] < row[3]] == []
    # The comparison has teeth, and is not won by waiting everywhere.
    assert hazards >= (1500 if arch.startswith("gfx9") else 5)
    assert sum(added) <= 1.25 * sum(needed)


def test_gfx12_waits_for_scalar_registers_wherever_llvm_does():
    add, compare = "V_ADD_U32_e64", "V_CMP_EQ_U32_e64"
    readers = [
        ("v_add_nc_u32 v0, {0}, v1", f"$vgpr0 = {add} {{1}}, $vgpr1, 0, {E}"),
        ("s_mov_b32 s20, {0}", "$sgpr20 = S_MOV_B32 {1}"),
    ]
    writers = [
        ("s_mov_b32 {0}, 1", "{1} = S_MOV_B32 1"),
        ("v_cmp_eq_u32_e64 {0}, v1, v2", f"{{1}} = {compare} $vgpr1, $vgpr2, {E}"),
    ]
    names = [("s4", "$sgpr4"), ("s5", "$sgpr5"), ("s6", "$sgpr6"), ("vcc_lo", "$vcc_lo")]
    cases = [
        [
            (text.format(*name), theirs.format(*name))
            for (text, theirs), name in zip(steps, (x, y, y))
        ]
        for steps in itertools.product(readers, writers, readers)
        for x, y in itertools.product(names, repeat=2)
    ]
    output = run_llc(
        "gfx1201", "amdgpu-wait-sgpr-hazards", [[theirs for _, theirs in case] for case in cases]
    )

    def fields(text):
        """The bits that the case's waits clear."""
        cleared = 0
        for mask in re.findall(r"(?:S_WAITCNT_DEPCTR|s_wait_alu) (\d+)", text):
            cleared |= ~int(mask) & 0xE03
        return cleared

    needed = [fields(body) for body in output]
    added = [fields(run_ours("gfx1201", [text for text, _ in case])) for case in cases]
    assert len(needed) == len(cases) and sum(map(bool, needed)) >= 15
    assert [case for case, have, need in zip(cases, added, needed) if need & ~have] == []
