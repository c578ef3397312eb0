"""rocke.profile: which launches and which loop it reports, and the timeline."""

import json
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import rocke
from emulator.building import kernel_text
from emulator.cycle.modelling import ADD, launcher, looped, mfmas, model
from rocke.profiling import timeline


def test_the_main_loop_is_the_one_that_takes_longest():
    short = looped(mfmas(8), 3, label="short")
    inner = looped(2 * ADD, 50, label="inner", counter="s21")
    loop = model(short + looped(inner + 20 * ADD, 2)).loop
    assert [line.text.split()[0] for line in loop.instructions[:3]] == [
        "v_add_f32_e32",
        "v_add_f32_e32",
        "s_sub_u32",
    ]
    assert (loop.iterations, loop.cycles, loop.matrix_use) == (50, 48, 0)
    assert len(loop.listing().splitlines()) == 1 + 5


def test_a_loop_that_ran_once_is_no_main_loop():
    profile = model(looped(ADD, 1))
    assert profile.loop is None
    assert "none that ran twice" in str(profile)


def test_a_loop_can_be_shown_at_another_latency():
    profile = model(looped(ADD))
    assert profile.loop_at(profile.latency) == profile.loop
    with pytest.raises(ValueError, match="latency takes 1 to"):
        profile.loop_at(0)


def test_each_launch_has_a_profile_even_inside_a_timing():
    short, long = launcher(looped(ADD, 4)), launcher(looped(ADD, 8), "gfx1201")
    profiles = rocke.profile(lambda: (short(), rocke.device("emu:gfx1201").time(long)))
    assert [(p.arch, p.loop.iterations) for p in profiles] == [("gfx942", 4), ("gfx1201", 8)]


def test_only_a_partial_profile_leaves_outputs_unfinished():
    a = np.ones((130, 64), np.float16)

    def run(partial):
        out = np.zeros((130, 130), np.float16)
        (profile,) = rocke.profile(
            lambda: rocke.ops.gemm(a, a.T, out=out, device="emu:gfx942"), partial=partial
        )
        return profile, np.count_nonzero(out == 64)

    (whole, all_written), (partial, some_written) = run(False), run(True)
    assert whole == partial
    assert (some_written, all_written) == (0, 130 * 130)


def test_work_with_no_launch_is_refused():
    with pytest.raises(ValueError, match="nothing to profile"):
        rocke.profile(lambda: None)
    with pytest.raises(TypeError, match="takes a function"):
        rocke.profile(np.zeros(1))
    with pytest.raises(ZeroDivisionError):
        rocke.profile(lambda: 1 / 0)


def test_the_timeline_covers_every_cycle_of_every_wave():
    profile = model(looped(f"{mfmas(2)}s_barrier", 5), waves=8)
    events = json.loads(timeline([profile]))["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)

    assert sum(use["dur"] for use in tracks.pop("matrix unit")) == 8 * 5 * 2 * 16
    assert sorted(tracks) == [f"workgroup 0, wave {wave}" for wave in range(8)]
    for slices in tracks.values():
        assert slices[0]["ts"] == 0
        assert all(one["ts"] + one["dur"] == two["ts"] for one, two in pairwise(slices))
        assert slices[-1]["name"] == "s_endpgm"
    assert any(event["name"] == "stall: barrier" for event in events)


def test_a_long_timeline_says_where_it_is_cut():
    profile = model(looped(ADD, 1000))
    text = timeline([profile] * 100)
    assert text.count("the rest is left out") == 100
    assert text.count('"cat":"issue"') <= 250_000


def test_a_kernels_name_stays_text():
    text = kernel_text(ADD, "gfx942").replace(".name: k", r""".name: 'a"},\b{0}'""")
    binary, name = rocke.assemble(text, "gfx942"), r'a"},\b{0}'
    kernel = rocke.open_emulator("gfx942", sanitize=False).load(binary)[name]
    (profile,) = rocke.profile(lambda: kernel.launch(1, 64, [None]))
    assert profile.kernel == rocke.analyze_hsaco(binary).kernel().name == name
    assert json.loads(timeline([profile]))["traceEvents"][0]["args"]["name"].endswith(name)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("starts", [[0, 512], [0, 512, 520], [0, 8, 520]])
def test_idle_and_short_workgroups_do_not_stand_for_a_launch(starts, partial):
    """The grid of a variable-length batch starts with spare tiles, then its last tokens."""
    q = np.random.default_rng(0).standard_normal((520, 2, 64)).astype(np.float16)
    options = {"config": "tile=128x32 atom=32", "device": "emu:gfx942"}
    starts = np.int32(starts)
    (ragged,) = rocke.profile(
        lambda: rocke.ops.attention(q, q, q, cu_seqlens_q=starts, cu_seqlens_k=starts, **options),
        partial=partial,
    )
    (dense,) = rocke.profile(lambda: rocke.ops.attention(*3 * [q[None, :512]], **options))
    assert ragged.loop.iterations == dense.loop.iterations
    assert 1 < ragged.cycles / dense.cycles < 1.3


def test_only_busy_workgroups_take_time_and_each_runs_once():
    def counted(grid, idle):
        """The first `idle` workgroups end at once. Each thread of the others adds one to a word."""
        body = f"s_cmp_lt_u32 s2, {idle}\ns_cbranch_scc1 done\n{looped(ADD, 200)}"
        body += "v_mov_b32 v0, 0\nv_mov_b32 v1, 1\nglobal_atomic_add v0, v1, s[4:5]\ndone:"
        total = np.zeros(1, np.uint32)
        (profile,) = rocke.profile(launcher(body, grid=grid, data=total))
        assert total[0] == 64 * (grid - idle)
        return profile.cycles

    assert counted(3000, idle=2700) == pytest.approx(counted(300, idle=0), rel=0.02)
