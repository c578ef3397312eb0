"""What the `hazards` pass does with instructions that some GPU gets wrong."""

import numpy as np
import pytest

import rocke
from rocke import machine


def after(arch, *lines, passes=("hazards",)):
    text = str(machine.parse("\n".join(["kernel k", "block_size 64", *lines]), arch).after(passes))
    return [
        line.strip() for line in text.splitlines() if line.strip().startswith(("s_", "v_", "g"))
    ][:-1]


PACKED = """kernel k
block_size 64
param x pointer
sgpr %x[2]
vgpr %at, %a[2], %b[2], %c[2]
argument %x, x
copy %at, 0
global_load_dwordx2 %a, %at, %x
global_load_dwordx2 %b, %at, %x offset:8
global_load_dwordx2 %c, %at, %x offset:16
{}
global_store_dwordx2 %at, %c, %x
"""


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("v_pk_fma_f32 %c, %a, %b, %c op_sel:[0,1,0]", [2 * 7 + 11, 3 * 7 + 13]),
        ("v_pk_mul_f32 %c, %a, %b op_sel:[0,1] op_sel_hi:[1,0]", [2 * 7, 3 * 5]),
        ("v_pk_add_f32 %c, %a, %b op_sel:[0,1] neg_lo:[0,1]", [2 - 7, 3 + 7]),
    ],
)
def test_gfx950_takes_a_high_half_from_the_first_source(line, wanted):
    kernel = machine.parse(PACKED.format(line), "gfx950")
    assert "op_sel:[1,0" in kernel.assembly() and "op_sel:[0,1" not in kernel.assembly()
    assert "op_sel:[0,1" in machine.parse(PACKED.format(line), "gfx942").assembly()
    x = np.array([2, 3, 5, 7, 11, 13], np.float32)
    rocke.device("emu:gfx950").load(kernel.compile())["k"].launch(1, 1, [x])
    assert x[:2].tolist() == wanted


@pytest.mark.parametrize(
    ("arch", "line", "why", "sound_on"),
    [
        (
            "gfx950",
            "v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[6:7] op_sel:[1,1,0]",
            "op_sel",
            "gfx942",
        ),
        ("gfx1100", "v_mad_u64_u32 v[0:1], null, v2, v3, v[0:1]", "overlaps a source", "gfx1151"),
        ("gfx942", "scratch_load_dword v0, off, s8 offset:-4", "negative offset", "gfx1151"),
    ],
)
def test_what_has_no_safe_spelling_is_refused(arch, line, why, sound_on):
    with pytest.raises(rocke.CompileError, match=f"line 3: {arch} gets .* wrong, because .*{why}"):
        after(arch, line)
    after(sound_on, line)


def test_gfx942_converts_one_fp8_with_sdwa():
    assert "sdwa" in after("gfx942", "v_cvt_f32_fp8 v0, v1")[0]
    assert "sdwa" not in after("gfx950", "v_cvt_f32_fp8 v0, v1")[0]


def test_cdna_writes_all_of_vcc_before_it_branches_on_it():
    branch = ["s_cbranch_vccz .end", ".end:"]
    assert after("gfx942", "s_mov_b32 vcc_lo, 0", *branch)[1] == "s_mov_b64 vcc, vcc"
    assert after("gfx942", "s_mov_b64 vcc, 0", *branch)[1].startswith("s_cbranch")


def test_a_store_at_system_scope_waits_for_earlier_accesses():
    load, store = "global_load_b32 v2, v0, s[0:1]", "global_store_b32 v0, v1, s[0:1] scope:SCOPE_"
    assert "s_wait_loadcnt 0" in after("gfx1201", load, store + "SYS", passes=["waits"])
    assert len(after("gfx1201", load, store + "DEV", passes=["waits"])) == 2


def test_products_of_other_formats_do_not_forward_their_sum():
    fp8 = "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[8:15], v[8:15], v[0:3]"
    fp4 = "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[8:11], v[8:11], v[0:3] cbsz:4 blgp:4"
    assert after("gfx950", fp8, fp4)[1] == "s_nop 9"
    assert len(after("gfx950", fp8, fp8)) == 2


@pytest.mark.parametrize("between", range(8))
def test_gfx1100_waits_for_a_transcendental_result_across_a_loops_back_edge(between):
    others = ["v_add_f32 v3, v3, v3"] * between
    loop = [".top:", "v_add_f32 v2, v1, v1", "v_exp_f32 v1, v0", *others, "s_cbranch_scc1 .top"]
    assert after("gfx1100", *loop)[0].startswith("s_waitcnt_depctr") == (between < 6)
    assert not any("depctr" in line for line in after("gfx1151", *loop))
