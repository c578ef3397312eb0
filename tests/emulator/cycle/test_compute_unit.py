"""Small loops whose cycles are published, or follow from a published rule."""

import json

import numpy as np
import pytest
from pytest import approx

from emulator.building import reference_data
from emulator.cycle.modelling import ADD, BRANCH, advance, looped, mfmas, model, steady
from rocke.profiling import timeline

WIDE_MFMA = "v_mfma_f32_32x32x16_f16 a[0:15], v[2:5], v[6:9], a[0:15]\n"
WHICH_WAVE = "v_readfirstlane_b32 s21, v0\n"


def only_if(test, thread, body):
    return f"s_cmp_{test}_u32 s21, {thread}\ns_cbranch_scc0 skip_{test}\n{body}\nskip_{test}:\n"


def lane_offsets(stride):
    return f"v_and_b32 v1, 63, v0\nv_mul_u32_u24 v1, {stride}, v1\n"


def each(instruction, arch="gfx942", **options):
    """The cycles that one more copy of `instruction` adds to a loop."""
    short, long = (steady(f"{instruction}\n" * n, arch, **options).cycles for n in (32, 64))
    return (long - short) / 32


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "gfx1201"])
def test_matrix_instructions_take_the_cycles_in_amds_calculator(arch):
    table = reference_data(f"lane_layouts/{arch}.json")
    for name, facts in table.items():
        a, b, d = (
            len({slot.partition(".")[0] for slot in facts[matrix]["slots"]}) for matrix in "ABD"
        )
        sums = f"v[32:{31 + d}]"
        loop = steady(f"{name} {sums}, v[8:{7 + a}], v[16:{15 + b}], {sums}", arch)
        assert 4 * loop.matrix_use * loop.cycles == approx(facts["cycles"]), name


def test_a_waves_cycles_are_all_accounted_for():
    body = f"ds_read_b128 v[12:15], v1\ns_waitcnt lgkmcnt(0)\n{mfmas(4)}s_barrier"
    loop = steady(body, before=lane_offsets(16), waves=8, lds=1024)
    assert loop.issue_cycles + sum(loop.stalls.values()) == approx(loop.cycles)
    assert sum(loop.matrix_idle.values()) == approx((1 - loop.matrix_use) * loop.cycles)
    assert {"lds_wait", "matrix_unit", "barrier"} <= set(loop.stalls)


def test_a_second_wave_fills_the_gaps_in_the_matrix_unit():
    body = mfmas(8) + "s_nop 15\n"
    assert steady(body, waves=4).matrix_use == approx(128 / (116 + 64 + BRANCH))
    assert steady(body, waves=8).matrix_use > 0.85


def test_six_vector_instructions_hide_behind_a_32_cycle_mfma():
    assert each(WIDE_MFMA + 6 * ADD, "gfx950") == 32
    assert each(WIDE_MFMA + 7 * ADD, "gfx950") == 36
    assert each(WIDE_MFMA + "v_pk_add_f32 v[20:21], v[22:23], v[24:25]", "gfx950") == 48


def test_what_hides_behind_a_16_cycle_mfma_on_cdna3():
    """As pyhip measured on an MI308X."""
    assert [each(mfmas(1) + count * ADD) for count in (3, 4)] == [16, 20]
    assert each(mfmas(1) + "v_exp_f32 v20, v21") == 20
    assert each(mfmas(1) + "v_pk_add_f32 v[20:21], v[22:23], v[24:25]") == 28


def test_alu_rates():
    assert each(ADD) == 4
    assert each("v_exp_f32 v20, v21") == 16
    assert each(ADD, "gfx1201") == 1
    assert each("v_add_f32 v20, v20, v22", "gfx1201") == 5


@pytest.mark.parametrize(("read", "stride", "cycles"), [("b32 v4", 4, 52), ("b128 v[4:7]", 16, 64)])
def test_the_latency_of_lds(read, stride, cycles):
    body = f"ds_read_{read}, v1\ns_waitcnt lgkmcnt(0)"
    assert each(body, before=lane_offsets(stride), lds=1024) == cycles + 4


@pytest.mark.parametrize(
    ("arch", "instruction", "stride", "waves", "cycles"),
    [
        ("gfx942", "ds_read_b128 v[4:7], v1", 16, 1, 16),
        ("gfx942", "ds_read_b128 v[4:7], v1", 16, 4, 32),
        ("gfx950", "ds_read_b128 v[4:7], v1", 16, 4, 16),
        ("gfx950", "ds_read_b128 v[4:7], v1", 32, 4, 32),
        ("gfx950", "ds_read_b64 v[4:5], v1", 8, 4, 8),
        ("gfx942", "ds_write_b32 v1, v4", 4, 1, 8),
        ("gfx942", "ds_write_b128 v1, v[4:7]", 16, 1, 20),
    ],
)
def test_the_throughput_of_lds(arch, instruction, stride, waves, cycles):
    taken = each(instruction, arch, before=lane_offsets(stride), waves=waves, lds=4096)
    assert taken == approx(cycles, rel=0.02)


def test_a_counted_wait_leaves_later_loads_in_flight():
    def waits(in_flight):
        body = f"global_load_dword v4, v1, s[4:5]\n{advance(256)}s_waitcnt vmcnt({in_flight})\n"
        profile = model(lane_offsets(4) + looped(2 * body))
        return profile.loop.cycles / profile.latency

    assert waits(0) == approx(2, rel=0.05)
    assert waits(1) == approx(1, rel=0.05)


def test_a_load_that_hits_the_first_cache_takes_what_mt4g_measured():
    load = "global_load_dword v4, v1, s[4:5]\ns_waitcnt vmcnt(0)"
    assert each(load, before=lane_offsets(4)) == 116 + 4


@pytest.mark.parametrize(
    ("loads", "products", "measured"), [(8, 32, 0.69), (10, 32, 0.56), (6, 16, 0.47)]
)
def test_small_tiles_are_bound_by_the_bytes_in_flight(loads, products, measured):
    """The Gluon tutorials' 128x128, 256x64 and 128x64 tiles. The latency comes from the same page,
    so this shows that the queues work as described and is no independent check."""
    load = "global_load_dwordx4 v[12:15], v1, s[4:5]\n" + advance(4096)
    body = loads * (load + mfmas(products // loads, "gfx950")) + mfmas(products % loads, "gfx950")
    offsets, data = "v_lshlrev_b32 v1, 4, v0\n", np.zeros(1 << 22, np.uint8)
    loop = model(offsets + looped(4 * body), "gfx950", waves=4, data=data).loop_at(727)
    assert loop.matrix_use == approx(measured, abs=0.03)
    assert max(loop.matrix_idle, key=loop.matrix_idle.get) == "memory_queue"


def test_one_extra_barrier_turns_lockstep_into_ping_pong():
    reads = "ds_read_b128 v[12:15], v1\n" * 8 + "s_waitcnt lgkmcnt(0)\n"
    body = f"{reads}s_barrier\ns_setprio 1\n{mfmas(32)}s_setprio 0\ns_barrier\n"
    stagger = WHICH_WAVE + only_if("ge", 256, "s_barrier")
    assert steady(body, before=lane_offsets(16), waves=8, lds=1024).matrix_use < 0.7
    assert steady(body, before=lane_offsets(16) + stagger, waves=8, lds=1024).matrix_use > 0.99


def test_priority_outranks_age():
    def users_of_simd_0(priority):
        body = WHICH_WAVE + only_if("ge", 256, f"s_setprio {priority}") + f"s_barrier\n{mfmas(32)}"
        events = json.loads(timeline([model(body, waves=5)]))["traceEvents"]
        uses = [event for event in events if event.get("cat") == "matrix" and event["pid"] == 1]
        return [use["name"] for use in sorted(uses, key=lambda use: use["ts"])]

    assert users_of_simd_0(0) == ["workgroup 0, wave 0"] * 32 + ["workgroup 0, wave 4"] * 32
    assert users_of_simd_0(1) == users_of_simd_0(0)[::-1]


def test_a_split_barrier_lets_work_go_on_between_its_halves():
    signal, wait = "s_barrier_signal -1\n", "s_barrier_wait -1\n"
    first, second = (only_if(test, 32, "s_nop 15\n" * 8) for test in ("lt", "ge"))
    overlapped, serial = (
        steady(first + middle + signal + wait, "gfx1201", WHICH_WAVE, waves=2).cycles
        for middle in (signal + second + wait, signal + wait + second)
    )
    assert overlapped < serial - 64


def test_a_large_grid_fills_the_compute_unit():
    body = looped(mfmas(8) + "s_nop 15\n")
    alone, full = (model(body, waves=4, grid=grid, lds=32768) for grid in (304, 608))
    assert (alone.resident, full.resident, full.occupancy.limit) == (1, 2, "LDS")
    assert alone.loop.matrix_use < 0.6 < 0.85 < full.loop.matrix_use
    assert full.loop.matrix_use * full.loop.cycles == approx(2 * 128, rel=0.02)
    three_rounds_and_one = model(body, waves=4, grid=3 * 608 + 1, lds=32768)
    assert three_rounds_and_one.cycles == approx(3 * full.cycles + alone.cycles)
