"""The model of the whole GPU: dies, caches, HBM, the clock and the launch."""

import json

import numpy as np
import pytest
from pytest import approx

import rocke
from emulator.cycle.modelling import ADD, BRANCH, advance, launcher, looped, mfmas, model
from rocke import _native
from rocke.benchmark import bench
from rocke.catalogue import problem
from rocke.profiling import evidence, timeline

LOAD = "global_load_dwordx4 v[12:15], v1, s[4:5]\n"
STORE = "global_store_dwordx4 v1, v[12:15], s[4:5]\n"
ONE_A_UNIT = {"lds": 65536, "waves": 4}


def stream(part, grid, kib=1024, access=LOAD, array_kib=None, **options):
    """Each workgroup goes through `kib` of memory. `part` makes s21, which of them, from s2."""
    start = f"v_lshlrev_b32 v1, 4, v0\n{part}\ns_mul_i32 s21, s21, {kib * 1024}\n{advance('s21')}"
    data = np.zeros((array_kib or grid * kib) * 1024, np.uint8)
    body = start + looped(4 * (access + advance(4096)), kib // 16)
    return model(body, grid=grid, data=data, **ONE_A_UNIT, **options)


def fabric_bytes(profile):
    return json.loads(profile._launch.workload())["workload"]["traffic"]["read"]["fabric"]


OWN = "s_mov_b32 s21, s2"


@pytest.mark.parametrize("units", [1, 7, 38, 80, 228, 304, 1216])
def test_workgroups_run_in_rounds_on_any_count_of_units(units):
    def rounds(grid):
        return model(looped(ADD, 500), grid=grid, compute_units=units, **ONE_A_UNIT).cycles / one

    one = model(looped(ADD, 500), **ONE_A_UNIT).cycles
    assert [rounds(n) for n in (units, units + 1, 3 * units)] == approx([1, 2, 3], abs=0.01)
    assert rounds(10_000 * units + 1) == approx(10_001)


def test_a_die_does_not_take_over_the_work_of_another():
    def cycles(mask):
        body = f"s_and_b32 s21, s2, {mask}\ns_cbranch_scc1 done\n{looped(ADD, 2000)}done:"
        return model(body, grid=8 * 304, **ONE_A_UNIT).cycles

    # One workgroup in eight is long: all of one die, or some of each.
    assert cycles(7) / cycles(7 << 3) == approx(8, rel=0.05)


def test_long_workgroups_cost_less_when_they_come_first():
    def cycles(test):
        body = f"s_cmp_{test}\ns_mov_b32 s22, 400\ns_cmov_b32 s22, 4000\n{looped(ADD, 's22')}"
        return model(body, grid=8 * 304, **ONE_A_UNIT).cycles

    assert cycles("lt_u32 s2, 8") / (4 + BRANCH) == approx(4000, rel=0.02)
    assert cycles(f"ge_u32 s2, {8 * 304 - 8}") / (4 + BRANCH) == approx(7 * 400 + 4000, rel=0.02)


def test_a_line_crosses_to_each_die_that_reads_it_and_leaves_hbm_once():
    neighbours = stream("s_lshr_b32 s21, s2, 3", 304, array_kib=38 * 1024)
    of_one_die = stream("s_and_b32 s21, s2, 7", 304, array_kib=8 * 1024)
    assert neighbours.l2_bytes == of_one_die.l2_bytes == approx(304 << 20)
    assert (fabric_bytes(neighbours), neighbours.hbm_bytes) == approx(
        (304 << 20, 38 << 20), rel=0.15
    )
    assert (fabric_bytes(of_one_die), of_one_die.hbm_bytes) == approx((8 << 20, 8 << 20), rel=0.15)


def test_an_array_that_fits_the_memory_side_cache_is_read_from_hbm_once():
    def passes(mib):
        return stream(f"s_and_b32 s21, s2, {mib - 1}", 8192, array_kib=mib << 10).hbm_bytes / (
            mib << 20
        )

    assert passes(64) == approx(1, rel=0.05)
    assert passes(1024) > 7


@pytest.mark.parametrize("access", [LOAD, STORE])
def test_a_stream_moves_what_benchmarks_measure_on_an_mi300x(access):
    """MT4G measured 4.0 TB/s of reads and 4.4 of writes, and BabelStream 3.9 to 4.3."""
    profile = stream(OWN, 2 * 304, access=access)
    assert profile.bound == "HBM"
    assert 3.5e12 < (608 << 20) / profile.seconds < 4.4e12


def test_memory_answers_more_slowly_under_load():
    lone, loaded = stream(OWN, 1), stream(OWN, 304)
    assert lone.bound == "latency"
    assert lone.latency == approx(900, rel=0.15)  # MT4G's, on an MI300X
    assert loaded.latency > 3 * lone.latency


def test_a_scattered_access_moves_whole_lines():
    def l2_bytes(stride):
        body = f"v_mul_u32_u24 v1, {stride}, v0\nglobal_load_dword v4, v1, s[4:5]"
        return model(body).l2_bytes

    assert [l2_bytes(stride) for stride in (0, 4, 128)] == [128, 256, 64 * 128]


def test_the_time_does_not_depend_on_where_the_host_put_an_array():
    store = np.zeros(1 << 20, np.uint8)
    body = "v_lshlrev_b32 v1, 4, v0\n" + looped(LOAD + advance(1024), 500)
    assert (
        len({model(body, data=store[skip : skip + 512_000]).seconds for skip in (0, 16, 80)}) == 1
    )


def test_the_power_limit_lowers_the_clock_with_the_load():
    def clock(grid):
        return model(looped(mfmas(64, "gfx950"), 1000), "gfx950", grid=grid, waves=4).gigahertz

    assert clock(8) == 2.4 > clock(160) > clock(256) > 1.4
    assert model(looped(ADD, 1000), "gfx950", grid=256, waves=4).gigahertz == 2.4


LDS_READ = "ds_read_b128 v[12:15], v1\n"
ATOMIC = "global_atomic_add_f32 v1, v20, s[4:5]\n"


@pytest.mark.parametrize(
    ("bound", "body"),
    [
        ("launch", ADD),
        ("products", looped(mfmas(64), 200)),
        ("vector", looped(64 * ADD, 200)),
        ("LDS", "v_lshlrev_b32 v1, 7, v0\n" + looped(8 * LDS_READ, 200)),
        ("atomics", "v_lshlrev_b32 v1, 2, v0\n" + looped(8 * ATOMIC, 200)),
        ("latency", "v_mov_b32 v1, 0\n" + looped(f"{LOAD}s_waitcnt vmcnt(0)\n{advance(128)}", 100)),
    ],
    ids=lambda value: value.split()[0],
)
def test_the_profile_says_what_bounds_a_launch(bound, body):
    profile = model(body, grid=304, **ONE_A_UNIT)
    assert profile.bound == bound
    assert f"bound by     {bound};" in str(profile)
    assert all(0 <= part <= 1.001 for part in profile.use.values())


def test_a_small_array_that_is_read_again_and_again_is_bound_by_l2():
    assert stream("s_mov_b32 s21, 0", 32 * 304, kib=256, array_kib=256).bound == "L2"


def test_the_emulators_time_is_the_sum_of_its_modelled_launches():
    launch = launcher(looped(mfmas(8)))
    (profile,) = rocke.profile(launch)
    device = rocke.device("emu:gfx942")
    assert profile.cycles == approx(24 * (116 + BRANCH), rel=0.02)
    assert profile.seconds == approx(profile.launch_seconds + profile.cycles / 2.1e9)
    assert device.time(lambda: (launch(), launch())) == approx(2 * profile.seconds)
    assert device.time(lambda: None) == 0


@pytest.mark.parametrize(
    ("arch", "units", "words"),
    [
        ("gfx942", None, "modelled for the MI300X"),
        ("gfx942", 80, "modelled for the MI308X"),
        ("gfx950", None, "modelled for the MI355X"),
        ("gfx942", 228, "modelled for the MI300X with 228 units, uncalibrated"),
        ("gfx90a", None, "modelled for the MI250X's die, uncalibrated"),
        ("gfx1201", None, "modelled for the RX 9070 XT, uncalibrated"),
    ],
)
def test_a_time_says_whether_it_is_calibrated(arch, units, words):
    profile = model(ADD, arch, compute_units=units)
    assert profile.evidence == evidence(rocke.open_emulator(arch, compute_units=units)) == words
    assert profile.calibrated == ("uncalibrated" not in words)
    assert words in str(profile)


def test_a_card_by_name_has_its_own_count_of_units():
    assert evidence(rocke.device("emu:MI308X")) == "modelled for the MI308X"
    assert rocke.device(rocke.device("emu:MI308X").name).compute_units == 80
    assert rocke.device("emu:MI300X").name == "emu:gfx942"
    assert rocke.open_emulator("mi308x", compute_units=20).compute_units == 20


def test_a_timeline_and_a_tuned_time_say_that_they_are_uncalibrated(tmp_path):
    assert "uncalibrated" in timeline([model(ADD, "gfx1201")])
    small = problem("rms_norm", m=2, n=64)
    for arch, words in (("gfx1201", "emu:gfx1201 (uncalibrated)"), ("gfx942", "emu:gfx942")):
        (outcome,) = rocke.tune(small, device=f"emu:{arch}", store=tmp_path / "tuned.jsonl")
        assert outcome.result.device == words


def test_a_large_benchmark_is_modelled_without_being_run():
    """Running it would spend the budget."""
    device = rocke.open_emulator("gfx942", max_instructions=1000)
    report = bench(problem("gemm", m=4096, n=4096, k=4096), device=device)
    assert 400 < report.times["rocke"].tflops < 713  # the published record


@pytest.mark.parametrize("arch", rocke.emulator.emulated_arches())
def test_the_fit_times_a_workload_as_the_profile_does(arch):
    profile = model(looped(ADD), arch, grid=1000)
    constants = json.dumps(dict(json.loads(_native.fitted_constants())))
    assert _native.Workloads([profile._launch.workload()]).seconds(constants) == [profile.seconds]
