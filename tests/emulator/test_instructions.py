"""Single instructions whose meaning a compiled kernel would not pin down."""

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from emulator.building import TARGETS, is_cdna, on_registers, run, wait_for_all, wave_size

f32 = np.float32
LANE = np.arange(64)
FP8 = {
    ("gfx942", "fp8"): ml_dtypes.float8_e4m3fnuz,
    ("gfx942", "bf8"): ml_dtypes.float8_e5m2fnuz,
    ("gfx950", "fp8"): ml_dtypes.float8_e4m3fn,
    ("gfx950", "bf8"): ml_dtypes.float8_e5m2,
    ("gfx1201", "fp8"): ml_dtypes.float8_e4m3fn,
    ("gfx1201", "bf8"): ml_dtypes.float8_e5m2,
}


def over_lanes(body, arch, inputs, output=1):
    """As on_registers, for more values than a wave has lanes."""
    lanes, count = wave_size(arch), max(np.size(values) for values in inputs.values())
    padded = {reg: np.resize(values, count + lanes) for reg, values in inputs.items()}
    parts = [
        on_registers(body, arch, {r: v[at : at + lanes] for r, v in padded.items()}, [output])[0]
        for at in range(0, count, lanes)
    ]
    return np.concatenate(parts)[:count]


def every_value(dtype, count=256):
    return np.arange(count, dtype=np.uint8).view(dtype).astype(f32)


def values_and_ties(dtype, count=256):
    exact = np.sort(every_value(dtype, count))
    exact = exact[np.isfinite(exact)]
    return np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, f32([-1e-10, -0.0])])


@pytest.mark.parametrize(("arch", "name"), FP8)
def test_every_fp8_value_widens(arch, name):
    select = "byte_sel:2" if arch == "gfx1201" else "src0_sel:BYTE_2"
    out = over_lanes(f"v_cvt_f32_{name} v1, v2 {select}", arch, {2: np.arange(256) << 16})
    assert_array_equal(out.view(f32), every_value(FP8[arch, name]))


@pytest.mark.parametrize(("arch", "name"), FP8)
def test_narrowing_to_fp8_rounds_to_even_and_keeps_the_other_half(arch, name):
    x = values_and_ties(FP8[arch, name])
    result = "v1.h, v2, v3" if arch == "gfx1201" else "v1, v2, v3"
    body = f"v_cvt_pk_{name}_f32 {result} op_sel:[0,0,1]"
    out = over_lanes(body, arch, {1: 0x1234, 2: x, 3: -x})
    low, high = (v.astype(FP8[arch, name]).view(np.uint8).astype(np.uint32) for v in (x, -x))
    assert_array_equal(out, high << 24 | low << 16 | 0x1234)


@pytest.mark.parametrize(("saturates", "fp8", "f16"), [(0, 0x80, 0x7C00), (1, 0x7F, 0x7BFF)])
def test_mode_decides_whether_overflow_saturates(saturates, fp8, f16):
    body = f"s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), {saturates}\ns_nop 1\n"
    body += "v_cvt_pk_fp8_f32 v1, v2, 0\nv_cvt_f16_f32 v3, v2"
    out = on_registers(body, "gfx942", {1: 0, 2: f32(1e6)}, [1, 3])
    assert list(out[:, 0]) == [fp8, f16]


@pytest.mark.parametrize(("mode", "ups"), [(0, [0, 0]), (1, [1, 0]), (2, [0, 1]), (3, [0, 0])])
def test_mode_directs_rounding(mode, ups):
    body = f"s_round_mode {5 * mode}\nv_mul_f32 v3, 0x30000000, v2\nv_add_f32 v1, v2, v3\n"
    body += "v_mul_f32 v4, 0x3f800001, v2\nv_cvt_f16_f32 v5, v4\nv_and_b32 v5, 0x7fff, v5"
    single, half = on_registers(body, "gfx1201", {2: np.resize(f32([1, -1]), 32)}, [1, 5])
    assert list((single[:2] & 0x7FFFFFFF) - 0x3F800000) == list(half[:2] - 0x3C00) == ups


def test_mode_flushes_subnormals():
    body = "v_add_f32 v1, v2, v2\ns_denorm_mode 12\nv_add_f32 v3, v2, v2"
    assert list(on_registers(body, "gfx1151", {2: 5}, [1, 3])[:, 0]) == [10, 0]


@pytest.mark.parametrize(
    ("name", "dtype", "bits"),
    [
        ("fp8", ml_dtypes.float8_e4m3fn, 8),
        ("bf8", ml_dtypes.float8_e5m2, 8),
        ("fp4", ml_dtypes.float4_e2m1fn, 4),
    ],
)
def test_scaled_pairs(name, dtype, bits):
    x = values_and_ties(dtype, 2**bits)
    low, high = (v.astype(dtype) for v in (x, -x))
    packed = low.view(np.uint8) | high.view(np.uint8).astype(np.uint32) << bits
    # Only the exponent of a scale counts, so 12 is 8.
    narrow = f"v_cvt_scalef32_pk_{name}_f32 v1, v2, v3, v4"
    out = over_lanes(narrow, "gfx950", {1: 0, 2: 8 * x, 3: -8 * x, 4: f32(12)})
    assert_array_equal(out, packed)
    given = {2: packed << 2 * bits, 4: f32(12)}
    widen = f"v_cvt_scalef32_pk_f32_{name} v[6:7], v2, v4 op_sel:[1,0,0]"
    assert_array_equal(over_lanes(widen, "gfx950", given, 7).view(f32), 8 * high.astype(f32))
    widen = f"v_cvt_scalef32_pk_bf16_{name} v1, v2, v4 op_sel:[1,0,0]"
    out = over_lanes(widen, "gfx950", given).view(bfloat16)
    assert_array_equal(out[::2].astype(f32), 8 * low.astype(f32))


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp6", ml_dtypes.float6_e2m3fn), ("bf6", ml_dtypes.float6_e3m2fn)]
)
def test_six_bit_conversions(name, dtype, rng):
    x = rng.uniform(-20, 20, (32, 64)).astype(f32)
    body = f"v_cvt_scalef32_2xpk16_{name}_f32 v[2:7], v[8:23], v[24:39], 2.0\n"
    body += f"v_cvt_scalef32_pk32_f32_{name} v[40:71], v[2:7], 4.0"
    inputs = dict(enumerate([*x[::2], *x[1::2]], 8))
    first, *back = on_registers(body, "gfx950", inputs, [2, *range(40, 72)])
    narrow = (x / 2).astype(dtype)
    assert_array_equal(first >> 6 & 63, narrow[1].view(np.uint8))
    assert_array_equal(np.array(back).view(f32), 4 * narrow.astype(f32))


@pytest.mark.parametrize(
    ("arch", "body", "value", "lower"),
    [
        ("gfx942", "v_cvt_sr_fp8_f32 v1, v2, v3", 1 + 1 / 32, 0x40),
        ("gfx950", "v_cvt_sr_bf16_f32 v1, v2, v3", 1 + 2**-9, 0x3F80),
        ("gfx950", "v_cvt_sr_f16_f32 v1, v2, v3", 1 + 2**-12, 0x3C00),
        ("gfx950", "v_cvt_scalef32_sr_fp8_f32 v1, v2, v3, 2.0", 2 + 1 / 16, 0x38),
        ("gfx950", "v_mov_b32 v4, v2\nv_cvt_scalef32_sr_pk_fp4_f32 v1, v[4:5], v3, 1.0", 1.125, 2),
    ],
)
def test_stochastic_rounding_goes_up_in_proportion(arch, body, value, lower):
    (out,) = on_registers(body, arch, {1: 0, 2: f32(value), 3: LANE << 26, 5: 0})
    assert_array_equal(out, lower + (LANE >= 48))


@pytest.mark.parametrize(
    ("arch", "instruction", "source"),
    [
        ("gfx942", "v_mov_b32_dpp v1, v0 quad_perm:[1,0,3,2]", LANE ^ 1),
        ("gfx942", "v_mov_b32_dpp v1, v0 row_shl:3", np.where(LANE % 16 < 13, LANE + 3, 99)),
        ("gfx942", "v_mov_b32_dpp v1, v0 row_shl:3 bound_ctrl:1", (LANE % 16 < 13) * (LANE + 3)),
        ("gfx942", "v_mov_b32_dpp v1, v0 row_ror:1", LANE & 48 | LANE - 1 & 15),
        (
            "gfx942",
            "v_mov_b32_dpp v1, v0 row_mirror bank_mask:1",
            np.where(LANE % 16 < 4, LANE ^ 15, 99),
        ),
        ("gfx942", "v_mov_b32_dpp v1, v0 wave_ror:1", LANE - 1 & 63),
        ("gfx942", "v_mov_b32_dpp v1, v0 row_newbcast:5", LANE & 48 | 5),
        ("gfx942", "ds_swizzle_b32 v1, v0 offset:swizzle(SWAP,16)", LANE ^ 16),
        ("gfx942", "ds_swizzle_b32 v1, v0 offset:swizzle(BROADCAST,8,3)", LANE & 56 | 3),
        ("gfx942", "v_lshlrev_b32 v2, 2, v0\nds_permute_b32 v1, v2, v0 offset:4", LANE - 1 & 63),
        (
            "gfx950",
            "v_mov_b32 v2, v0\ns_nop 1\nv_permlane32_swap_b32 v1, v2",
            np.where(LANE < 32, 99, LANE - 32),
        ),
        (
            "gfx950",
            "v_mov_b32 v2, v0\ns_nop 1\nv_permlane16_swap_b32 v2, v1",
            np.where(LANE & 16, 99, LANE + 16),
        ),
        ("gfx1151", "v_mov_b32_dpp v1, v0 dpp8:[7,6,5,4,3,2,1,0]", LANE ^ 7),
        ("gfx1151", "v_mov_b32_dpp v1, v0 row_xmask:9", LANE ^ 9),
        (
            "gfx1201",
            "s_mov_b32 s9, 0x76543210\nv_permlanex16_b32 v1, v0, s9, 0xfedcba98",
            LANE ^ 16,
        ),
    ],
)
def test_lanes_read_their_neighbours(arch, instruction, source):
    (out,) = on_registers("s_nop 1\n" + instruction, arch, {1: 99})
    assert_array_equal(out, source[: wave_size(arch)])


def test_transposing_read():
    body = "v_lshlrev_b32 v1, 3, v0\nglobal_load_dwordx2 v[2:3], v1, s[4:5]\ns_waitcnt vmcnt(0)\n"
    body += "ds_write_b64 v1, v[2:3]\nds_read_b64_tr_b16 v[4:5], v1\ns_waitcnt lgkmcnt(0)\n"
    x = np.arange(256, dtype=np.uint16)
    run(body + "global_store_dwordx2 v1, v[4:5], s[4:5]", "gfx950", x, lds=512)
    assert_array_equal(x.reshape(4, 16, 4), np.arange(256).reshape(4, 4, 16).swapaxes(1, 2))


def buffer_of(arch, size):
    flags = 0x00027000 if is_cdna(arch) else 0x31014000
    return f"s_mov_b64 s[12:13], s[4:5]\ns_mov_b32 s14, {size}\ns_mov_b32 s15, {flags}\n"


@pytest.mark.parametrize("arch", TARGETS)
def test_a_buffers_bound_is_checked_for_each_dword(arch):
    x, out = np.arange(1, 9, dtype=np.int32), np.full(4 * wave_size(arch), -1, np.int32)
    body = f"""{buffer_of(arch, 24)}
        s_mov_b32 s9, 0
        v_lshlrev_b32 v1, 4, v0
        buffer_load_dwordx4 v[4:7], v1, s[12:15], s9 offen
        {wait_for_all(arch)}
        global_store_dwordx4 v1, v[4:7], s[6:7]
        buffer_store_dwordx4 v[4:7], v1, s[12:15], s9 offen offset:4"""
    run(body, arch, x, out)
    assert_array_equal(out, np.pad(np.arange(1, 7), (0, out.size - 6)))
    assert list(x) == [1, 1, 2, 3, 4, 5, 7, 8]


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize(("mode", "shift", "kept"), [("offen", 2, 2), ("idxen", 0, 8)])
def test_a_stride_makes_the_bound_count_records_only_with_an_index(arch, mode, shift, kept):
    x, out = np.arange(1, 65, dtype=np.int32), np.full(64, -1, np.int32)
    body = f"""{buffer_of(arch, 8)}
        s_or_b32 s13, s13, 4 << 16
        v_lshlrev_b32 v1, {shift}, v0
        buffer_load_dword v2, v1, s[12:15], 0 {mode}
        v_lshlrev_b32 v3, 2, v0
        s_waitcnt vmcnt(0)
        global_store_dword v3, v2, s[6:7]"""
    run(body, arch, x, out)
    assert_array_equal(out, np.pad(x[:kept], (0, 64 - kept)))


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("checked", [False, True, None])
def test_both_rules_for_the_scalar_offset(arch, checked):
    x, out = np.arange(1, 9, dtype=np.int32), np.full(64, -1, np.int32)
    body = f"""{buffer_of(arch, 16)}
        s_mov_b32 s9, 8
        v_lshlrev_b32 v1, 2, v0
        buffer_load_dword v2, v1, s[12:15], s9 offen
        {wait_for_all(arch)}
        global_store_dword v1, v2, s[6:7]"""
    run(body, arch, x, out, check_scalar_offset=checked)
    counts = is_cdna(arch) if checked is None else checked
    assert list(out[:5]) == ([3, 4, 0, 0, 0] if counts else [3, 4, 5, 6, 0])


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", bfloat16)])
def test_packed_atomics_in_lds_and_memory(arch, name, dtype):
    x = np.array([1, -2, 0, 0], dtype)
    body = f"""
        v_mov_b32 v1, 0
        global_load_dword v2, v1, s[4:5]
        ds_write_b32 v1, v1
        {wait_for_all(arch)}
        ds_pk_add_{name} v1, v2
        ds_read_b32 v3, v1
        {wait_for_all(arch)}
        global_store_dword v1, v3, s[4:5] offset:4
        global_atomic_pk_add_{name} v1, v2, s[4:5]"""
    run(body, arch, x, lds=4)
    n = wave_size(arch)
    assert list(x.astype(f32)) == [n + 1, -2 * n - 2, n, -2 * n]


@pytest.mark.parametrize(
    ("arch", "instruction", "a", "b", "expected"),
    [
        ("gfx1201", "v_add_f32 v1, -|v2|, v3 mul:2", f32(-3), f32(1), f32(-4)),
        ("gfx942", "v_mul_f32 v1, v2, v3 clamp", f32(3), f32(1), f32(1)),
        ("gfx942", "v_add_f16 v1, v2, v3", 0x3C00, 0x3C00, 0x4000),
        ("gfx1151", "v_add_f16 v1.h, v2.l, v3.h", 0x3C00, 0x3C000000, 0x40001111),
        (
            "gfx942",
            "v_add_u32_sdwa v1, sext(v2), v3 dst_sel:BYTE_1 src0_sel:BYTE_3",
            0xFF << 24,
            5,
            0x11110411,
        ),
        ("gfx942", "v_dot4_i32_i8 v1, v2, v3, 1", 0xFF020304, 0x01010102, 13),
        ("gfx1201", "v_dot4_i32_iu8 v1, v2, v3, 0 neg_lo:[1,0,0]", 0xFF, 0xFF, -255),
        ("gfx942", "v_dot2_f32_f16 v1, v2, v3, 1.0", 0x3C004000, 0x42004200, f32(10)),
        (
            "gfx942",
            "v_fma_mix_f32 v1, v2, v3, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]",
            0x4000 << 16,
            f32(3),
            f32(7),
        ),
        ("gfx950", "v_bitop3_b32 v1, v2, v3, v1 bitop3:0x40", 0xFF, 0x3C, 0x2C),
        ("gfx942", "v_cvt_pknorm_i16_f32 v1, v2, v3", f32(-2), f32(0.25), 0x20008001),
        ("gfx942", "v_cvt_pkrtz_f16_f32 v1, v2, v3", f32(1e9), f32(1.0009), 0x3C007BFF),
        ("gfx950", "v_prng_b32 v1, v2", 0x80000001, 0, 199),
        ("gfx1201", "v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v2, v1", 7, 0, 7),
        (
            "gfx1201",
            "v_dual_sub_f32 v4, v2, v3 :: v_dual_sub_f32 v1, v2, v3",
            f32(7),
            f32(2),
            f32(5),
        ),
    ],
)
def test_modifiers_and_rare_forms(arch, instruction, a, b, expected):
    (out,) = on_registers(instruction, arch, {1: 0x11111111, 2: a, 3: b})
    assert out[0] == (expected.view(np.uint32) if isinstance(expected, f32) else expected % 2**32)
