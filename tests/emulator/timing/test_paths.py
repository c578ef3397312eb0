"""The time model follows a wave's path without running it: at any length, and past its waits."""

import json
from random import Random

import numpy as np
import pytest
from pytest import approx

import rocke
from emulator.building import kernel_text
from emulator.cycle.modelling import ADD, BRANCH, advance, launcher, looped, mfmas, model
from rocke import ops
from rocke.catalogue import families
from rocke.catalogue.moe import FusedMoe

FLOPS = 2 * 16**3  # of one of `mfmas`


def flops(profile):
    return sum(json.loads(profile._launch.workload())["workload"]["flops"])


def products(body, **launch):
    return flops(model(body, **launch)) / FLOPS


# Each ends after n iterations, and leaves SCC set until then.
COUNTERS = {
    "down to zero": ("s_mov_b32 s20, {n}", "s_sub_u32 s20, s20, 1\ns_cmp_lg_u32 s20, 0"),
    "up to equal": ("s_mov_b32 s20, 0", "s_add_u32 s20, s20, 3\ns_cmp_lg_u32 s20, 3*{n}"),
    "through zero": ("s_mov_b32 s20, 7-{n}", "s_add_u32 s20, s20, 1\ns_cmp_lt_i32 s20, 7"),
    "with a carry": (
        "s_mov_b32 s20, -5*({n}/2)\ns_mov_b32 s21, 0\n"
        "s_mov_b32 s22, 5*({n}-{n}/2)\ns_mov_b32 s23, 1",
        "s_add_u32 s20, s20, 5\ns_addc_u32 s21, s21, 0\ns_cmp_lg_u64 s[20:21], s[22:23]",
    ),
    "in the slowest lane": (
        "v_mov_b32 v1, v0",
        "v_add_u32 v1, 1, v1\nv_cmp_gt_u32 vcc, {n}, v1\ns_cmp_lg_u64 vcc, 0",
    ),
}


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("n", [5, 1003, 123_456_789])
def test_a_counted_loop_of_any_length_is_counted_exactly(counter, n):
    start, step = (text.format(n=n) for text in COUNTERS[counter])
    profile = model(f"{start}\nagain:\n{mfmas(1)}{step}\ns_cbranch_scc1 again")
    assert (flops(profile), profile.loop.iterations) == (n * FLOPS, n)
    assert not profile.lower_bound


def test_what_happens_once_in_many_iterations_is_not_skipped():
    rare = f"s_and_b32 s21, s20, 1023\ns_mov_b32 s21, 0\ns_cbranch_scc1 usual\n{mfmas(1)}usual:\n"
    assert products(looped(rare, 100_000)) == 100_000 // 1024


def test_a_long_wave_has_a_time():
    profile = model(looped("s_barrier", iterations=4_000_000), waves=2)
    assert profile.loop.cycles == 4 + BRANCH
    assert profile.cycles == approx(4_000_000 * (4 + BRANCH), rel=1e-3)


def test_a_bound_that_was_set_in_some_lanes_only_keeps_its_value_in_the_others():
    body = """
v_mov_b32 v1, 9
s_mov_b64 exec, 2
v_mov_b32 v1, 500
s_mov_b64 exec, -1
v_readlane_b32 s22, v1, 0
"""
    assert products(body + looped(mfmas(1), "s22")) == 9


def test_a_bound_may_come_through_memory_and_lds():
    body = """
v_mov_b32 v2, 0
v_readfirstlane_b32 s21, v0
s_cmp_eq_u32 s21, 64
s_cbranch_scc0 meet
global_load_dword v1, v2, s[4:5]
s_waitcnt vmcnt(0)
ds_write_b32 v2, v1
s_waitcnt lgkmcnt(0)
meet:
s_barrier
ds_read_b32 v3, v2
s_waitcnt lgkmcnt(0)
v_readfirstlane_b32 s22, v3
"""
    assert products(body + looped(mfmas(1), "s22"), waves=3, lds=4, data=np.uint32([17])) == 3 * 17


@pytest.mark.parametrize("waves", [1, 4])
def test_past_what_the_model_follows_a_time_says_so_or_comes_from_the_run(waves):
    """This loop's counter is no line, so each iteration has to be followed."""
    scramble = "v_mul_lo_u32 v1, v1, v1\n" * 50 + "v_readfirstlane_b32 s21, v1\n"
    body = f"v_add_u32 v1, v1, v0\nv_add_u32 v1, s20, v1\n{scramble}"
    body += "s_cmp_eq_u32 s21, 3\ns_cbranch_scc1 next\nnext:\n"
    n = 100_000 // waves
    launch = launcher(looped(body, n), waves=waves)
    (partial,), (whole,) = rocke.profile(launch, partial=True), rocke.profile(launch)
    assert partial.lower_bound and "at least" in str(partial)
    assert not whole.lower_bound
    assert (
        partial.cycles
        < whole.cycles
        == approx(n * whole.loop.cycles, rel=0.02 if waves > 1 else 0.01)
    )


POLLS = {
    "scalar": "s_load_dword s21, s[4:5], 0 glc\ns_waitcnt lgkmcnt(0)\n"
    "s_cmp_eq_u32 s21, 0\ns_cbranch_scc1 poll",
    "left in the middle": """
global_load_dword v1, v2, s[4:5] sc1
s_waitcnt vmcnt(0)
v_cmp_ne_u32 vcc, 0, v1
s_cbranch_vccnz done
s_sleep 1
s_branch poll
done:""",
    "counting its tries": """
global_load_dword v1, v2, s[4:5] sc1
s_waitcnt vmcnt(0)
s_add_u32 s22, s22, 1
s_cmp_eq_u32 s22, -1
s_cbranch_scc1 done
v_cmp_eq_u32 vcc, 0, v1
s_cbranch_vccnz poll
done:""",
}


@pytest.mark.parametrize("poll", POLLS)
def test_a_workgroup_that_waits_for_another_is_timed_to_its_end(poll):
    work = looped(mfmas(8), 100)
    waiting = model(f"v_mov_b32 v2, 0\ns_mov_b32 s22, 0\npoll:\n{POLLS[poll]}\n{work}", grid=4)
    assert flops(waiting) == 4 * 800 * FLOPS
    assert 0 < waiting.cycles - model(work, grid=4).cycles < 2 * waiting.latency


TICKET = """
v_mov_b32 v2, 0
v_mov_b32 v3, 1
s_mov_b64 exec, 1
global_atomic_add v1, v2, v3, s[4:5] sc0
s_waitcnt vmcnt(0)
v_readfirstlane_b32 s21, v1
s_mov_b64 exec, -1
"""


def test_the_last_workgroup_to_arrive_does_its_extra_work_and_no_memory_changes():
    counter = np.zeros(1, np.uint32)
    body = f"{TICKET}s_cmp_eq_u32 s21, 99\ns_cbranch_scc0 done\n{looped(mfmas(1), 1000)}done:"
    profile = model(body, grid=100, data=counter)
    assert (flops(profile), counter[0]) == (1000 * FLOPS, 0)
    assert profile.cycles > 1000 * 16


def test_a_queue_of_work_is_shared_by_the_resident_workgroups():
    body = f"take:\n{TICKET}s_cmp_lt_u32 s21, 1000\ns_cbranch_scc0 done\n"
    body += f"{looped(mfmas(8), 100)}s_branch take\ndone:"
    few, many = (model(body, grid=grid) for grid in (10, 100))
    assert flops(few) == flops(many) == 1000 * 800 * FLOPS
    assert few.cycles / many.cycles == approx(10, rel=0.05)


@pytest.mark.parametrize("waves", [1, 4])
@pytest.mark.parametrize(
    ("atomic", "test"), [("add", "lt_i32 s21, 1024"), ("sub", "gt_i32 s21, -1024")]
)
def test_a_queue_may_be_shared_by_waves_and_may_count_down(waves, atomic, test):
    body = f"take:\n{TICKET.replace('add', atomic)}s_cmp_{test}\ns_cbranch_scc0 done\n"
    body += f"{looped(mfmas(8), 10)}s_branch take\ndone:"
    assert products(body, grid=4, waves=waves) == 1024 * 80


FLAG = "global_load_dword v1, v2, s[4:5] sc1\ns_waitcnt vmcnt(0)\nv_cmp_ne_u32 vcc, 0, v1\n"


def test_a_loop_that_works_and_looks_at_a_flag_is_no_wait():
    step = f"{FLAG}s_cbranch_vccnz done\n{mfmas(64)}"
    assert products(f"v_mov_b32 v2, 0\n{looped(step, 500)}done:") == 500 * 64


def test_a_loop_of_compare_and_swap_is_no_wait():
    swap = "global_atomic_cmpswap v1, v2, v[10:11], s[4:5] sc0\ns_waitcnt vmcnt(0)\n"
    step = f"{FLAG}s_cbranch_vccnz done\n{swap}v_cmp_ne_u32 vcc, 0, v1\ns_cbranch_vccnz done\n"
    assert products(f"v_mov_b32 v2, 0\n{looped(step + mfmas(1), 500)}done:") == 500


def test_a_wait_with_a_watchdog_ends_in_its_work_and_not_in_the_trap():
    body = f"v_mov_b32 v2, 0\ns_mov_b32 s22, 0\npoll:\n{FLAG}s_cbranch_vccnz done\n"
    body += "s_add_u32 s22, s22, 1\ns_cmp_lt_u32 s22, -1\ns_cbranch_scc1 poll\ns_trap 2\n"
    assert products(f"{body}done:\n{looped(mfmas(1), 100)}") == 100


READ_BACK = """
v_mov_b32 v2, 0
v_mov_b32 v1, 700
global_store_dword v2, v1, s[4:5]
s_waitcnt vmcnt(0)
global_load_dword v1, v2, s[4:5]
s_waitcnt vmcnt(0)
v_readfirstlane_b32 s22, v1
s_cmp_eq_u32 s22, 0
s_cbranch_scc0 sound
s_trap 2
sound:
"""


def test_a_count_that_a_kernel_stores_and_reads_back_comes_from_the_run_or_is_in_doubt():
    launch = launcher(READ_BACK + looped(mfmas(1), "s22"), data=np.zeros(1, np.uint32))
    (whole,) = rocke.profile(launch)
    assert flops(whole) == 700 * FLOPS and whole.doubt is None
    assert model(mfmas(1) + READ_BACK).unfinished_inputs


@pytest.mark.parametrize("grid", [1000, 200_000, 1 << 24])
def test_one_long_workgroup_at_the_start_of_any_grid_counts_once(grid):
    body = f"s_cmp_eq_u32 s2, 0\ns_cbranch_scc0 done\n{looped(mfmas(1), 1_000_000)}done:"
    profile = model(body, grid=grid)
    assert flops(profile) == 1_000_000 * FLOPS
    assert profile.cycles == approx(model(body).cycles, rel=0.02)


def test_a_run_shows_the_long_workgroup_that_the_sample_missed():
    body = f"s_cmp_eq_u32 s2, 3001\ns_cbranch_scc0 done\n{looped(mfmas(1), 10_000)}done:"
    launch = launcher(body, grid=5000, data=np.zeros(1, np.uint32))
    (whole,) = rocke.profile(launch)
    assert flops(whole) == approx(10_000 * FLOPS)
    assert whole.cycles > 10_000 * BRANCH


def test_a_flat_store_to_dynamic_lds_is_followed_beside_scratch():
    body = """
v_mov_b32 v1, 0
v_mov_b32 v2, 0
s_mov_b64 s[10:11], src_shared_base
v_mov_b32 v3, s11
flat_store_dword v[2:3], v1
scratch_store_dword v1, v1, off
scratch_load_dword v4, v1, off
s_waitcnt vmcnt(0) lgkmcnt(0)
v_cmp_eq_u32 vcc, 1, v4
s_cbranch_vccz done
done:"""
    device = rocke.open_emulator("gfx942")
    kernel = device.load(rocke.assemble(kernel_text(body, "gfx942", scratch=16), "gfx942"))["k"]
    assert device.time(lambda: kernel.launch(1, 64, [None], shared_bytes=64)) > 0


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_no_launch_outruns_the_matrix_units(arch):
    a, b = np.zeros((1 << 18, 4096), np.float16), np.zeros((64, 1024, 4096), np.float16)
    sizes = np.full(64, 4096, np.int32)
    _, profile = rocke.profile(  # the first launch lists the tiles
        lambda: ops.grouped_gemm(a, b.transpose(0, 2, 1), sizes, device=f"emu:{arch}"), partial=True
    )
    assert 0.8 < profile.use["products"] <= 1 + 1e-9


def test_a_partial_profile_runs_the_small_launch_that_plans_the_next():
    plan = np.zeros(1, np.uint32)
    write = "v_mov_b32 v1, 77\nv_mov_b32 v2, 0\nglobal_store_dword v2, v1, s[4:5]"
    read = "s_load_dword s22, s[4:5], 0\ns_waitcnt lgkmcnt(0)\ns_add_u32 s22, s22, 1\n"
    first, second = launcher(write, data=plan), launcher(read + looped(mfmas(1), "s22"), data=plan)
    assert flops(rocke.profile(lambda: (first(), second()), partial=True)[1]) == 78 * FLOPS


def test_a_partial_profile_refuses_code_that_the_emulator_cannot_run():
    with pytest.raises(rocke.KernelFault, match="trapped") as caught:
        model(ADD + advance(4) + "s_trap 2")
    assert caught.value.kind == "unsupported"


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201"])
def test_the_products_of_a_large_gemm_are_all_counted(arch):
    """On gfx942 and gfx950 its workgroups share tiles out, and have unequal paths."""
    m, n, k = 4096, 13312, 16384
    a, b = np.zeros((m, k), np.float16), np.zeros((n, k), np.float16)
    profiles = rocke.profile(lambda: ops.gemm(a, b.T, device=f"emu:{arch}"), partial=True)
    assert sum(map(flops, profiles)) == approx(2 * m * n * k, rel=0.01)
    assert profiles[0].bound == "products"


def test_causal_attention_is_counted_by_each_workgroups_own_length():
    q = np.zeros((2, 8192, 16, 128), np.float16)
    (causal,), (full,) = (
        rocke.profile(
            lambda c=c: ops.attention(q, q, q, causal=c, device="emu:gfx950"), partial=True
        )
        for c in (True, False)
    )
    assert flops(full) == approx(4 * 2 * 16 * 8192**2 * 128, rel=0.01)
    assert flops(causal) / flops(full) == approx(0.515, abs=0.02)
    assert 0.5 < causal.seconds / full.seconds < 0.62


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize("family", families())
def test_the_model_counts_the_instructions_that_a_launch_executes(family, arch):
    """A budget shows the true count. A partial profile gives the time of a whole one."""
    device = rocke.open_emulator(arch, sanitize=False)
    problems = list(families()[family].selftest_problems(device))
    for problem in Random(0).sample(problems, min(len(problems), 2)):

        def run(on=device, problem=problem):
            problem.run(problem.arrays(np.random.default_rng(0)), on)

        whole, partial = rocke.profile(run), rocke.profile(run, partial=True)
        for mine, true in zip(partial, whole, strict=True):
            # A decode that is only modelled tells its merge nothing, and the profile must say so.
            untold = mine.kernel == "attention_merge" and mine.unfinished_inputs
            assert untold or mine.seconds == approx(true.seconds, rel=0.02)
        most = max(profile.instructions for profile in whole)
        run(rocke.open_emulator(arch, sanitize=False, max_instructions=int(1.05 * most)))
        with pytest.raises(rocke.KernelFault, match="budget"):
            run(rocke.open_emulator(arch, sanitize=False, max_instructions=int(0.95 * most)))


def profiles_of(problem, **options):
    device = rocke.open_emulator("gfx942", sanitize=False)
    arrays = problem.arrays(np.random.default_rng(0))
    return rocke.profile(lambda: problem.run(arrays, device), **options)


def test_results_that_a_partial_profile_left_out_do_not_look_tiny_and_it_says_so():
    """A float16 layer of experts computes a token again if its results are tiny."""
    problem = FusedMoe(tokens=20, experts=3, hidden=72, inner=40, dtype="f16")
    (*before, partial), whole = profiles_of(problem, partial=True), profiles_of(problem)[-1]
    assert partial.seconds == approx(whole.seconds, rel=1e-3)
    assert partial.unfinished_inputs and "left out" in str(partial)
    assert not any(profile.unfinished_inputs for profile in (*before, whole))


def test_an_expert_with_no_tokens_stays_empty_in_a_workspace_with_unfinished_results():
    problem = FusedMoe(tokens=4, experts=32, hidden=128, inner=64, config=";")  # grouped products
    partial, whole = profiles_of(problem, partial=True), profiles_of(problem)
    assert [p.instructions for p in partial] == [p.instructions for p in whole]
    assert not any(profile.unfinished_inputs for profile in partial)


@pytest.mark.parametrize(("adds", "finished"), [(10, True), (5_000_000, False)])
def test_a_launch_says_if_the_one_that_planned_its_work_was_too_long_to_run(adds, finished):
    data = np.zeros(4096, np.uint32)
    store = "v_mov_b32 v1, 0\nv_mov_b32 v2, 100\nglobal_store_dword v1, v2, s[4:5]"
    plan = launcher(looped(ADD, adds) + store, data=data)
    count = "s_load_dword s22, s[4:5], 0\ns_waitcnt lgkmcnt(0)\ns_add_u32 s22, s22, 1"
    work = launcher(count + looped(ADD, "s22"), data=data)
    _, second = rocke.profile(lambda: (plan(), work()), partial=True)
    assert (second.instructions > 400, second.unfinished_inputs) == (finished, not finished)
