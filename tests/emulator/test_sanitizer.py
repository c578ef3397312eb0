"""Each kind of fault on a few lines of assembly, beside the nearest program that is correct."""

import numpy as np
import pytest

import rocke
from emulator.building import TARGETS, run, wait_for_all

ADDRESS = "v_lshlrev_b32 v1, 2, v0\n"
STORE = "\nglobal_store_dword v1, v2, s[4:5]"
LDS_WAIT = "s_waitcnt lgkmcnt(0)"
# Sets SCC in the first of two waves of 64.
FIRST_WAVE = "v_readfirstlane_b32 s20, v0\ns_cmp_eq_u32 s20, 0\n"


def finding(body, arch="gfx942", **options):
    """The fault that `body` raises, or None. It finds four times its thread in v1."""
    try:
        run(ADDRESS + body, arch, np.zeros(1024, np.int32), lds=1024, **options)
    except rocke.KernelFault as fault:
        return fault
    return None


def check(kind, template, wrong, right, arch="gfx942", **options):
    assert finding(template.replace("@", right), arch, **options) is None
    fault = finding(template.replace("@", wrong), arch, **options)
    assert fault is not None and fault.kind == kind, fault
    return str(fault)


TWO_LOADS = "global_load_dword v2, v1, s[4:5]\nglobal_load_dword v3, v1, s[4:5]\n@" + STORE
LOAD_THEN_STORE = "global_load_dword v2, v1, s[4:5]\nglobal_store_dword v1, v0, s[4:5]\n@" + STORE
TWO_READS = "ds_write_b32 v1, v0\nds_read_b32 v2, v1\nds_read_b32 v3, v1\n@" + STORE
SCALAR = "s_load_dword s20, s[4:5], 0\ns_load_dword s21, s[4:5], 0\n@\nv_mov_b32 v2, s20"
DIRECT = "s_mov_b32 m0, 0\ns_nop 0\nglobal_load_lds_dword v1, s[4:5]\n@\nds_read_b32 v2, v1"


@pytest.mark.parametrize(
    ("arch", "template", "wrong", "right"),
    [
        ("gfx942", TWO_LOADS, "s_waitcnt vmcnt(2)", "s_waitcnt vmcnt(1)"),
        ("gfx950", TWO_LOADS, LDS_WAIT, "s_waitcnt vmcnt(1)"),
        ("gfx1151", TWO_LOADS, "s_waitcnt vmcnt(2)", "s_waitcnt vmcnt(1)"),
        ("gfx1201", TWO_LOADS, "s_wait_dscnt 0", "s_wait_loadcnt 1"),
        # Stores count in vmcnt on CDNA only.
        ("gfx942", LOAD_THEN_STORE, "s_waitcnt vmcnt(2)", "s_waitcnt vmcnt(1)"),
        ("gfx1151", LOAD_THEN_STORE, "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(0)"),
        ("gfx1201", LOAD_THEN_STORE, "s_wait_storecnt 0", "s_wait_loadcnt 0"),
        ("gfx942", TWO_READS, "s_waitcnt lgkmcnt(2)", "s_waitcnt lgkmcnt(1)"),
        ("gfx1201", TWO_READS, "s_wait_kmcnt 0", "s_wait_dscnt 1"),
        # Scalar loads return in any order.
        ("gfx942", SCALAR, "s_waitcnt lgkmcnt(1)", LDS_WAIT),
        ("gfx1201", SCALAR, "s_wait_kmcnt 1", "s_wait_kmcnt 0"),
        ("gfx942", DIRECT, LDS_WAIT, "s_waitcnt vmcnt(0)"),
        (
            "gfx942",
            "global_load_dword v2, v1, s[4:5]\n@\nv_mov_b32 v2, 0",
            "",
            "s_waitcnt vmcnt(0)",
        ),
    ],
)
def test_a_wait_must_cover_the_load(arch, template, wrong, right):
    message = check("missing-wait", template, wrong, right, arch)
    assert f"needs {right}" in message


def exchange(between, arch="gfx942"):
    across = 256 if arch.startswith("gfx9") else 128
    return f"v_xor_b32 v3, {across}, v1\nds_write_b32 v1, v0\n{between}\nds_read_b32 v2, v3"


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
@pytest.mark.parametrize("arch", TARGETS)
def test_a_race_is_found_in_any_order(arch, seed):
    barrier = "s_barrier_signal -1\ns_barrier_wait -1" if arch == "gfx1201" else "s_barrier"
    template = exchange(wait_for_all(arch) + "\n@", arch)
    message = check("race", template, "", barrier, arch, waves=2, seed=seed)
    assert all(part in message for part in ("wave 0", "wave 1", "lane 0", "v1, v0", "v2, v3"))


def test_a_barrier_orders_only_what_was_waited_for():
    check("missing-wait", exchange("@\ns_barrier"), "", LDS_WAIT, waves=2)


def test_a_write_must_follow_other_waves_reads():
    template = exchange(f"{LDS_WAIT}\ns_barrier") + f"\n{LDS_WAIT}\n@\nds_write_b32 v1, v1"
    check("race", template, "", "s_barrier", waves=2)


def test_a_direct_load_must_land_before_the_barrier():
    template = f"""
        v_readfirstlane_b32 s20, v0
        s_lshl_b32 m0, s20, 2
        v_xor_b32 v3, 256, v1
        global_load_lds_dword v1, s[4:5]
        {LDS_WAIT}
        @
        s_barrier
        ds_read_b32 v2, v3"""
    check("missing-wait", template, "", "s_waitcnt vmcnt(0)", "gfx950", waves=2)


def test_the_signal_and_not_the_wait_publishes_on_gfx12():
    write = "ds_write_b32 v1, v0\ns_wait_dscnt 0\n"
    signal = "s_barrier_signal -1\n"
    template = "v_xor_b32 v3, 128, v1\n@s_barrier_wait -1\nds_read_b32 v2, v3"
    check("race", template, signal + write, write + signal, "gfx1201", waves=2)


def test_writes_of_one_value_do_not_race():
    template = "v_and_b32 v3, 252, v1\nds_write_b32 v3, @"
    check("race", template, "v0", "v3", waves=2)


def test_neighbouring_bytes_do_not_race():
    template = "v_and_b32 v3, 252, v1\nv_lshrrev_b32 v4, 6, v0\nv_add_u32 v3, v3, v4\n@ v3, v0"
    check("race", template, "ds_write_b16", "ds_write_b8", waves=2)


def test_atomics_race_only_with_plain_accesses():
    template = f"v_mov_b32 v3, 0\nds_write_b32 v3, v3\n{LDS_WAIT}\ns_barrier\nds_add_u32 v3, v0\n@"
    check("race", template, "ds_read_b32 v2, v3", "ds_max_u32 v3, v0", waves=2)


def test_barriers_match_by_arrival():
    body = f"{LDS_WAIT}\n{FIRST_WAVE}s_cbranch_scc1 other\ns_barrier\ns_branch done\n"
    assert finding(exchange(body + "other:\ns_barrier\ndone:"), waves=2) is None


def test_an_ended_wave_no_longer_counts():
    assert finding(f"{FIRST_WAVE}s_cbranch_scc1 end\ns_barrier\ns_barrier\nend:", waves=2) is None


def test_waiting_for_a_barrier_that_nobody_signals_is_a_deadlock():
    check("deadlock", "@\ns_barrier_wait -1", "", "s_barrier_signal -1", "gfx1201", waves=2)


OPERANDS = "".join(f"v_mov_b32 v{i}, 0\n" for i in range(2, 24)) + "s_nop 4\n"
MFMA = "v_mfma_f32_16x16x16_f16 v[8:11], v[2:3], v[4:5], v[12:15]"
BIG_MFMA = "v_mfma_f32_32x32x8_f16 v[8:23], v[2:3], v[4:5], 0"


@pytest.mark.parametrize(
    ("arch", "first", "second", "states"),
    [
        ("gfx942", MFMA, "v_mov_b32 v2, v8", 7),
        ("gfx950", MFMA, "v_mov_b32 v2, v8", 8),
        ("gfx942", BIG_MFMA, "global_store_dword v1, v23, s[4:5]", 11),
        ("gfx942", MFMA, "v_mov_b32 v8, 0", 7),
        ("gfx942", MFMA, "v_mov_b32 v12, 0", 3),
        ("gfx942", MFMA, "v_mfma_f32_16x16x16_f16 v[16:19], v[8:9], v[4:5], 0", 7),
        ("gfx942", BIG_MFMA, MFMA, 9),
        ("gfx942", "v_mov_b32 v2, 0", MFMA, 2),
        ("gfx942", "v_mov_b32 v2, 0", "v_mov_b32_dpp v3, v2 row_shr:1", 2),
        ("gfx942", "v_cmpx_eq_u32 vcc, v0, v0", "v_mov_b32_dpp v3, v2 row_shr:1", 5),
        ("gfx942", "v_exp_f32 v2, v3", "v_add_f32 v4, v2, v2", 1),
        ("gfx942", "v_cmp_eq_u32 vcc, v0, v0", "v_cndmask_b32 v4, v2, v3, vcc", 2),
        ("gfx942", "v_readfirstlane_b32 s20, v2", "v_readlane_b32 s21, v3, s20", 4),
        ("gfx942", "v_readlane_b32 s4, v1, 0", "buffer_load_dword v2, off, s[4:7], 0", 5),
        ("gfx942", "s_mov_b32 m0, 0", "global_load_lds_dword v1, s[4:5]", 1),
        ("gfx942", "global_store_dwordx4 v1, v[8:11], s[4:5]", "v_mov_b32 v9, 1", 2),
        ("gfx950", "v_mov_b32 v2, 0", "v_permlane32_swap_b32 v2, v3", 2),
    ],
)
def test_wait_states_are_counted_exactly(arch, first, second, states):
    template = f"s_mov_b64 s[6:7], 0\n{OPERANDS}{first}\n@\n{second}"
    message = check("hazard", template, "s_nop 0\n" * (states - 1), f"s_nop {states - 1}", arch)
    assert first.split()[0] in message and second.split()[0] in message


@pytest.mark.parametrize(("arch", "last"), [("gfx1151", 7), ("gfx1201", 3)])
def test_a_wmma_cannot_feed_the_next_one(arch, last):
    def wmma(result, a):
        operands = f"v[{result}:{result + 7}], v[{a}:{a + last}], v[2:{2 + last}], 0"
        return f"v_wmma_f32_16x16x16_f16 {operands}"

    check("hazard", f"{OPERANDS}{wmma(16, 2)}\n@\n{wmma(24, 16)}", "", "v_nop", arch)


HALF_DEFINED = "s_mov_b64 exec, 0xffff\nv_mov_b32 v3, 1\ns_mov_b64 exec, -1\ns_nop 4\n"


@pytest.mark.parametrize(
    ("template", "wrong", "right", "use"),
    [
        ("v_add_f32 v2, @, v0" + STORE, "v9", "v1", "memory"),
        ("v_mul_f32 v2, 0, @" + STORE, "v9", "v1", "memory"),
        ("v_xor_b32 v2, @, v9" + STORE, "v10", "v9", "memory"),
        ("v_and_b32 v2, @, v9" + STORE, "1", "0", "memory"),
        ("v_lshl_or_b32 v2, v9, 16, v0\nglobal_store_@ v1, v2, s[4:5]", "dword", "short", "memory"),
        ("s_mov_b64 vcc, @\nv_cndmask_b32 v2, v0, v9, vcc" + STORE, "4", "0", "memory"),
        (
            HALF_DEFINED + "v_readlane_b32 s9, v3, @\ns_nop 1\nv_mov_b32 v2, s9" + STORE,
            "16",
            "15",
            "memory",
        ),
        (
            HALF_DEFINED + f"v_and_b32 v4, @, v1\nds_bpermute_b32 v2, v4, v3\n{LDS_WAIT}" + STORE,
            "124",
            "60",
            "memory",
        ),
        (
            f"ds_write_b32 v1, v0\nds_read_b32 v2, v1 offset:@\n{LDS_WAIT}" + STORE,
            "4",
            "0",
            "memory",
        ),
        (f"ds_write_b32 v1, @\nds_read_b32 v2, v1\n{LDS_WAIT}" + STORE, "v9", "v0", "memory"),
        ("global_load_dword v2, @, s[4:5]", "v9", "v1", "an address"),
        ("ds_read_b32 v2, @", "v9", "v1", "an address"),
        ("s_cmp_eq_u32 @, 0\ns_cbranch_scc1 end\nend:", "s30", "s4", "a branch"),
        ("s_cmp_eq_u32 @, 12345\ns_cbranch_scc1 end\nend:", "s30", "s4", "a branch"),
        ("v_cmpx_lt_u32 vcc, 7, @", "v9", "v0", "a branch"),
        ("v_cmp_eq_u32 vcc, v0, @\ns_cbranch_vccz end\nend:", "v9", "v1", "a branch"),
    ],
)
def test_undefined_values_matter_only_where_they_arrive(template, wrong, right, use):
    assert f"reaches {use}" in check("uninitialized", template, wrong, right)


@pytest.mark.parametrize(
    ("template", "wrong", "right", "words"),
    [
        ("global_load_dword v2, v1, s[4:5] offset:@", "3844", "3840", "offset 4096 of argument 0"),
        ("global_store_dword v1, v0, s[4:5] offset:@", "-4", "0", "offset -4 of argument 0"),
        ("s_load_dword s20, s[4:5], @", "4096", "4092", "which has 4096 bytes"),
        ("ds_write_b32 v1, v0 offset:@", "772", "768", "LDS address 1024"),
        ("scratch_store_dword off, v0, off offset:@", "16", "12", "scratch address 16"),
        ("s_mov_b64 s[8:9], @\nglobal_store_dword v1, v0, s[8:9]", "0", "s[4:5]", "far from"),
        ("s_mov_b64 s[8:9], @\nglobal_store_dword v1, v0, s[8:9]", "-1", "s[4:5]", "far from"),
        ("v_mov_b32 v2, 0\nglobal_store_dword v2, v0, @", "s[0:1]", "s[4:5]", "read-only"),
        ("@", "s_setpc_b64 s[4:5]", "", "jumps to"),
        ("v_mov_b32 @, 0", "v200", "v100", "descriptor allocates 160"),
    ],
)
@pytest.mark.parametrize("sanitize", [True, False])
def test_bounds_are_always_checked(template, wrong, right, words, sanitize):
    assert words in check("out-of-bounds", template, wrong, right, scratch=16, sanitize=sanitize)


def test_an_unknown_instruction_is_named_if_it_runs():
    template = "@\nv_cubeid_f32 v2, v0, v0, v0\nend:"
    assert "v_cubeid_f32 v2, v0, v0, v0" in check("unsupported", template, "", "s_branch end")
    assert "no instruction" in check("unsupported", "@", ".long 0xffffffff", "")


def test_a_literal_where_the_encoding_has_no_room_is_no_instruction():
    assert finding(".long 0xd1010002, 0x000200ff").kind == "unsupported"


def test_a_finding_names_its_place():
    body = "s_mul_i32 s20, s2, 1284\nv_add_u32 v1, s20, v1\nglobal_store_dword v1, v0, s[4:5]"
    message = str(finding(body, grid=4, waves=1))
    assert message.startswith(
        'out-of-bounds in kernel "k" on gfx942, workgroup (3, 0, 0), wave 0, lane 61: writes 4'
    )
    assert message.endswith("global_store_dword v1, v0, s[4:5]")


def test_the_sanitizer_can_be_turned_off():
    body = exchange("") + "\nv_exp_f32 v4, v9\nv_add_f32 v2, v2, v4" + STORE
    assert finding(body, waves=2) is not None
    assert finding(body, waves=2, sanitize=False) is None
