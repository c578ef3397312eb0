"""Register indexing and s_setvskip: state of a wave that changes what vector instructions do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocke
from emulator.building import on_registers

f32 = np.float32
NUMBERED = {reg: reg for reg in range(1, 14)}


def indexed(operands, body, index=2):
    return f"s_set_gpr_idx_on {index}, gpr_idx({operands})\n{body}\ns_set_gpr_idx_off"


def first_lanes(body, outputs, arch="gfx942", inputs=NUMBERED):
    return list(on_registers(body, arch, inputs, outputs)[:, 0])


@pytest.mark.parametrize(
    ("operands", "instruction", "v1", "v3"),
    [
        ("SRC0", "v_mad_u32_u24 v1, v4, v5, v6", 6 * 5 + 6, 3),
        ("SRC1", "v_mad_u32_u24 v1, v4, v5, v6", 4 * 7 + 6, 3),
        ("SRC2", "v_mad_u32_u24 v1, v4, v5, v6", 4 * 5 + 8, 3),
        ("DST", "v_mad_u32_u24 v1, v4, v5, v6", 1, 4 * 5 + 6),
        ("SRC0,DST", "v_mov_b32 v1, v4", 1, 6),
        ("SRC0", "v_add_co_u32 v1, vcc, v4, v5", 6 + 5, 3),
        ("SRC0", "v_add_u32 v1, 9, v5", 9 + 5, 3),
        ("DST", "v_dot4c_i32_i8 v1, v4, v5", 1, 4 * 5 + 3),
        ("DST", "v_writelane_b32 v1, 50, 0", 1, 50),
        ("SRC0", "v_readlane_b32 s9, v4, 0\ns_nop 1\nv_mov_b32 v1, s9", 6, 3),
        ("SRC1", "v_cmp_eq_u32 vcc, 6, v4\ns_nop 1\nv_cndmask_b32 v1, 0, 1, vcc", 1, 3),
        ("DST", "v_accvgpr_write_b32 a0, v4\ns_set_gpr_idx_off\nv_accvgpr_read_b32 v1, a2", 4, 3),
        ("SRC0", "v_accvgpr_write_b32 a2, 50\nv_accvgpr_read_b32 v1, a0", 50, 3),
        ("SRC0", "s_set_gpr_idx_idx 5\nv_mov_b32 v1, v4", 9, 3),
        ("SRC0", "s_set_gpr_idx_mode gpr_idx(DST)\nv_mov_b32 v1, v4", 1, 4),
        ("SRC0", "s_mov_b32 m0, 0x9002\nv_mov_b32 v1, v4", 1, 6),
    ],
)
def test_the_index_moves_the_chosen_operands(operands, instruction, v1, v3):
    assert first_lanes(indexed(operands, instruction), [1, 3]) == [v1, v3]


def test_a_matrix_instruction_is_indexed():
    body = indexed("SRC0", "v_mfma_f32_16x16x4_f32 v[8:11], v1, v2, 0")
    assert first_lanes(body, [8], inputs={1: f32(1), 2: f32(5), 3: f32(3)}) == [f32(60).view("u4")]


def test_indexing_follows_the_path_that_the_wave_took():
    body = """
        s_mov_b32 s9, 0
        again:
        v_add_u32 v1, v4, v1
        s_cmp_eq_u32 s9, 1
        s_cbranch_scc1 done
        s_mov_b32 s9, 1
        s_set_gpr_idx_on 2, gpr_idx(SRC0)
        s_branch again
        done:
        s_set_gpr_idx_off"""
    assert first_lanes(body, [1]) == [1 + 4 + 6]


@pytest.mark.parametrize(
    ("before", "kind"),
    [
        ("v_mov_b32 v1, 0\nglobal_load_dword v{}, v1, s[4:5]", "missing-wait"),
        ("v_exp_f32 v{}, v1", "hazard"),
        ("v_mov_b32 v{}, v100", "uninitialized"),
    ],
)
def test_the_sanitizer_sees_the_register_that_is_read(before, kind):
    def read_v6(changed):
        body = indexed("SRC0", f"{before.format(changed)}\nv_mov_b32 v1, v4")
        return first_lanes(body, [1])

    assert read_v6(4) == [6]
    with pytest.raises(rocke.KernelFault) as fault:
        read_v6(6)
    assert fault.value.kind == kind


@pytest.mark.parametrize(("index", "kind"), [("s40", "uninitialized"), (200, "out-of-bounds")])
def test_a_bad_index_is_a_finding(index, kind):
    body = "s_movk_i32 s9, 200\n" + indexed(
        "SRC0", "v_mov_b32 v1, v4", "s9" if index == 200 else index
    )
    with pytest.raises(rocke.KernelFault) as fault:
        first_lanes(body, [1])
    assert fault.value.kind == kind


@pytest.mark.parametrize(
    ("move", "expected"),
    [
        ("v_movrels_b32 v1, v4", [6, 3]),
        ("v_movreld_b32 v1, v4", [1, 4]),
        ("v_movrelsd_b32 v1, v4", [1, 6]),
        ("s_mov_b32 s12, 50\ns_movrels_b32 s9, s10\nv_mov_b32 v1, s9", [50, 3]),
        ("s_movreld_b32 s10, 50\nv_mov_b32 v1, s12", [50, 3]),
    ],
)
def test_relative_moves(move, expected):
    assert first_lanes("s_mov_b32 m0, 2\n" + move, [1, 3], "gfx1201") == expected


@pytest.mark.parametrize(("bit", "expected"), [(0, [50, 7]), (1, [1, 7])])
def test_skipping_turns_off_vector_instructions_alone(bit, expected):
    body = (
        f"s_setvskip 2, {bit}\nv_mov_b32 v1, 50\ns_mov_b32 s9, 7\ns_setvskip 0, 0\nv_mov_b32 v2, s9"
    )
    assert first_lanes(body, [1, 2]) == expected


def test_a_skipped_load_joins_no_counter():
    def after_two_loads(skips):
        body = f"""
            v_mov_b32 v3, 0
            global_load_dword v1, v3, s[4:5]
            s_setvskip {skips}, 0
            global_load_dword v2, v3, s[4:5]
            s_setvskip 0, 0
            s_waitcnt vmcnt(1)
            v_mov_b32 v4, v1"""
        return on_registers(body, "gfx950", NUMBERED, [4])

    assert_array_equal(after_two_loads(0), 1)
    with pytest.raises(rocke.KernelFault, match=r"needs s_waitcnt vmcnt\(0\)"):
        after_two_loads(1)
