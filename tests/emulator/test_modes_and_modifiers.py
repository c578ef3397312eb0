"""What the bits of MODE and the modifiers do, and that the emulator refuses those that it lacks."""

import numpy as np
import pytest

import rocke
from emulator.building import kernel_text, on_registers

f32 = np.float32
FLUSH, KEEP, CLAMP_NAN, IEEE, SATURATE = 0, 0xF0, 1 << 8, 1 << 9, 1 << 23
NAN, SIGNALLING, TINY = 0x7FC00000, 0x7F800001, 0x00400000
ONE, TWO, FOUR = 0x3F800000, 0x40000000, 0x40800000


def under(mode, body, arch, a, b):
    body = f"s_setreg_imm32_b32 hwreg(HW_REG_MODE), {mode}\ns_nop 3\n{body}"
    zeros = dict.fromkeys(range(4, 24), 0)
    return on_registers(body, arch, {1: 0, 2: a, 3: b, **zeros})[0, 0]


@pytest.mark.parametrize(
    ("arch", "mode", "body", "a", "b", "expected"),
    [
        # Before gfx12, omod acts only outside IEEE mode, on a result that is flushed.
        ("gfx942", FLUSH, "v_add_f32 v1, v2, v3 mul:2", ONE, ONE, FOUR),
        ("gfx942", FLUSH | IEEE, "v_add_f32 v1, v2, v3 mul:2", ONE, ONE, TWO),
        ("gfx1151", KEEP, "v_add_f32 v1, v2, v3 mul:2", ONE, ONE, TWO),
        ("gfx1151", KEEP, "v_rcp_f32 v1, v2 mul:2", ONE, 0, TWO),
        ("gfx1201", KEEP, "v_add_f32 v1, v2, v3 mul:2", ONE, ONE, FOUR),
        ("gfx1201", KEEP, "v_mul_f32 v1, v2, v3 mul:2", 1 << 31, ONE, 0),
        ("gfx942", KEEP, "v_add_f32 v1, v2, v3 clamp", NAN, NAN, NAN),
        ("gfx942", KEEP | CLAMP_NAN, "v_add_f32 v1, v2, v3 clamp", NAN, NAN, 0),
        ("gfx1201", KEEP, "v_add_f32 v1, v2, v3 clamp", NAN, NAN, 0),
        ("gfx942", KEEP, "v_max_f32 v1, v2, v3", SIGNALLING, ONE, ONE),
        ("gfx942", KEEP | IEEE, "v_max_f32 v1, v2, v3", SIGNALLING, ONE, NAN | 1),
        ("gfx942", KEEP | IEEE, "v_max_f32 v1, v2, v3", NAN, ONE, ONE),
        ("gfx942", KEEP | IEEE, "v_min3_f32 v1, v2, v3, 2.0", SIGNALLING, ONE, TWO),
        ("gfx942", KEEP | IEEE, "v_pk_min_f16 v1, v2, v3", 0x7E007C01, 0x3C003C00, 0x3C007E00),
        ("gfx942", KEEP, "v_fma_mix_f32 v1, v2, v3, 0 op_sel_hi:[1,0,0]", 1, f32(2**24), ONE),
        ("gfx942", FLUSH, "v_fma_mix_f32 v1, v2, v3, 0 op_sel_hi:[1,0,0]", 1, f32(2**24), 0),
        ("gfx942", KEEP, "v_cvt_pkrtz_f16_f32 v1, v2, v3", f32(2**-24), ONE, 0x3C000001),
        ("gfx942", FLUSH, "v_cvt_pkrtz_f16_f32 v1, v2, v3", f32(2**-24), ONE, 0x3C000000),
        ("gfx950", KEEP | 15, "v_cvt_pk_f16_f32 v1, v2, v3", f32(1.0009), 0, 0x3C01),
        ("gfx950", KEEP, "v_cvt_scalef32_pk_fp8_f32 v1, v2, 0, v3", TINY, 2 * TINY, 0x30),
        ("gfx950", FLUSH, "v_cvt_scalef32_pk_fp8_f32 v1, v2, 0, v3", TINY, 2 * TINY, 0),
        ("gfx950", KEEP, "v_cvt_scalef32_pk_f16_fp8 v1, v2, v3", 0x38, f32(2**20), 0x7C00),
        (
            "gfx950",
            KEEP | SATURATE,
            "v_cvt_scalef32_pk_f16_fp8 v1, v2, v3",
            0x38,
            f32(2**20),
            0x7BFF,
        ),
        ("gfx942", KEEP, "s_max_u32 s9, 5, 5\nv_mov_b32 v1, src_scc", 0, 0, 1),
        ("gfx942", KEEP, "v_lshl_add_u64 v[4:5], v[2:3], 5, 0\nv_mov_b32 v1, v4", 3, 0, 3),
        ("gfx1201", KEEP, "s_getreg_b32 s9, hwreg(HW_REG_MODE)\nv_mov_b32 v1, s9", 0, 0, KEEP),
    ],
)
def test_mode_decides_the_result(arch, mode, body, a, b, expected):
    assert under(mode, body, arch, a, b) == expected


@pytest.mark.parametrize(("mode", "expected"), [(KEEP, TWO), (FLUSH, 0)])
def test_products_of_f32_flush_their_factors(mode, expected):
    body = "v_mfma_f32_16x16x4_f32 v[4:7], v2, v3, 0\ns_nop 15\nv_mov_b32 v1, v4"
    assert under(mode, body, "gfx942", TINY, f32(2.0**126)) == expected


@pytest.mark.parametrize(("mode", "expected"), [(3, 64), (0, 0)])
@pytest.mark.parametrize("atomic", ["ds_add_f32 v1, v2", "flat_atomic_add_f32 v[4:5], v2"])
def test_lds_atomics_flush_subnormals(mode, expected, atomic):
    body = f"""
        s_mov_b64 s[10:11], src_shared_base
        v_mov_b32 v4, 0
        v_mov_b32 v5, s11
        v_mov_b32 v1, 0
        v_mov_b32 v2, 1
        ds_write_b32 v1, v1
        {atomic}
        s_waitcnt vmcnt(0) lgkmcnt(0)
        ds_read_b32 v2, v1
        s_waitcnt lgkmcnt(0)
        global_store_dword v1, v2, s[4:5]"""
    text = kernel_text(body, "gfx942", lds=4).replace("mode_32 3", f"mode_32 {mode}")
    out = np.ones(1, np.uint32)
    rocke.open_emulator("gfx942").load(rocke.assemble(text, "gfx942"))["k"].launch(1, 64, [out])
    assert out[0] == expected


@pytest.mark.parametrize(
    ("arch", "body", "reason"),
    [
        ("gfx942", "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 12, 1), 1", "bit 12 of MODE"),
        ("gfx942", "s_mov_b32 s9, 1\ns_setreg_b32 hwreg(HW_REG_MODE, 28, 1), s9", "bit 28 of MODE"),
        ("gfx1201", "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 9, 1), 1", "bit 9 of MODE"),
        ("gfx1151", "s_denorm_mode 0\nv_dot2_f32_f16 v1, v2, v3, 0", "under MODE"),
        ("gfx942", "v_cvt_i32_f32 v1, v2 mul:2", "mul:2"),
        ("gfx942", "v_pk_add_u16 v1, v2, v3 neg_lo:[1,0]", "neg_lo"),
        ("gfx942", "v_mad_u32_u16 v1, v2, v3, v4 op_sel:[0,0,1,0]", "op_sel"),
        ("gfx942", ".quad 0x00020702d11f0801", "op_sel that the text does not show"),
        ("gfx942", "v_mfma_f32_16x16x16_f16 v[4:7], v[2:3], v[2:3], 0 blgp:1", "blgp"),
        ("gfx942", "v_mfma_f32_16x16x16_f16 v[4:7], v[2:3], v[2:3], 0 cbsz:1", "cbsz"),
        ("gfx942", "v_mfma_f32_16x16x1_4b_f32 v[4:19], v2, v3, 0 cbsz:1 abid:2", "no block"),
        ("gfx950", "s_mov_b64 exec, 1\nv_permlane32_swap_b32 v1, v2 fi:1", "fi or bound_ctrl"),
        ("gfx1151", ".long 0xbc090000", "operand 0"),  # s_waitcnt_vscnt s9, 0
        ("gfx1151", "ds_add_u32 v2, v3 gds", "gds"),
        ("gfx1201", "buffer_load_b32 v[4:5], off, s[4:7], null tfe", "tfe"),
    ],
)
def test_what_the_emulator_lacks_is_refused(arch, body, reason):
    with pytest.raises(rocke.KernelFault, match=reason) as fault:
        under(KEEP, body, arch, 0, 0)
    assert fault.value.kind == "unsupported"


def test_a_descriptor_that_asks_for_traps_is_refused():
    traps = ".amdhsa_exception_fp_ieee_div_zero 1\n.end_amdhsa_kernel"
    binary = rocke.assemble(
        kernel_text("", "gfx942").replace(".end_amdhsa_kernel", traps), "gfx942"
    )
    with pytest.raises(rocke.KernelFault, match="traps on arithmetic exceptions"):
        rocke.open_emulator("gfx942").load(binary)["k"].launch(1, 64, [None])
