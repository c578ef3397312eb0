"""The emulator as a device: its options, long runs and bad input."""

import contextlib
import io
import pickle
import signal
import sys
from functools import partial

import numpy as np
import pytest

import rocke
from emulator.building import FOLDER, TARGETS, clang_assembly, kernel_text, run
from rocke import emulator
from rocke.catalogue.gemm import Gemm

ENDLESS = "again:\ns_branch again"
# Each wave appends 16 * its workgroup + its own number to a list.
TAKE_TICKET = """
    v_lshrrev_b32 v2, 6, v0
    v_lshl_add_u32 v2, s2, 4, v2
    s_mov_b64 exec, 1
    v_mov_b32 v1, 0
    v_mov_b32 v3, 4
    global_atomic_add v4, v1, v3, s[4:5] sc0
    s_waitcnt vmcnt(0)
    global_store_dword v4, v2, s[4:5] offset:4"""


def order(seed):
    tickets = np.zeros(41, np.int32)
    run(TAKE_TICKET, "gfx942", tickets, grid=10, waves=4, seed=seed, threads=1)
    return tuple(tickets[1:])


def test_a_seed_gives_its_own_repeatable_order():
    plain = order(None)
    assert plain == tuple(16 * group + wave for group in range(10) for wave in range(4))
    orders = [order(seed) for seed in range(6)]
    assert orders[3] == order(3)
    assert all(tuple(sorted(shuffled)) == plain for shuffled in orders)
    assert len({tuple(t // 16 for t in shuffled) for shuffled in orders}) > 3
    assert len({tuple(t for t in shuffled if t < 16) for shuffled in orders}) > 2


def test_a_budget_ends_an_endless_kernel():
    with pytest.raises(rocke.KernelFault, match="budget of 5000 instructions") as raised:
        run(ENDLESS, "gfx950", grid=3, max_instructions=5000)
    assert raised.value.kind == "deadlock"
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.kind, str(copy)) == ("deadlock", str(raised.value))


def test_a_budget_counts_each_instruction_of_each_wave():
    run("s_nop 0", "gfx942", grid=2, waves=2, max_instructions=12)
    with pytest.raises(rocke.KernelFault, match="budget"):
        run("s_nop 0", "gfx942", grid=2, waves=2, max_instructions=11)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_run_shows_progress_and_stops_on_ctrl_c(monkeypatch, threads):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(emulator, "_QUIET_SECONDS", 0)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(ENDLESS, "gfx942", grid=4, threads=threads, max_instructions=10**10)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert "emulating k: 0/4 workgroups" in sys.stderr.getvalue()
    assert sys.stderr.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(
    ("arch", "options", "error", "words"),
    [
        ("gfx9420", {}, ValueError, "It emulates gfx90a, gfx942"),
        ("sm_90a", {}, ValueError, "has no GPU"),
        (942, {}, TypeError, "arch must be a str"),
        ("gfx942", {"seed": -1}, ValueError, "seed takes 0 to"),
        ("gfx942", {"seed": 0.5}, TypeError, "seed takes an integer"),
        ("gfx942", {"max_instructions": 0}, ValueError, "max_instructions takes 1 to"),
        ("gfx942", {"threads": 10**6}, ValueError, "threads takes 1 to"),
        ("gfx942", {"compute_units": 0}, ValueError, "compute_units takes 1 to 4096"),
        ("gfx942", {"compute_units": 4097}, ValueError, "compute_units takes 1 to 4096"),
        ("gfx942", {"warn": ["race", "races"]}, ValueError, '"races". The kinds are out-of-b'),
        ("gfx942", {"warn": True}, TypeError, "warn takes kinds of finding"),
        ("gfx942", {"warn": [3]}, TypeError, "a kind in warn must be a str"),
    ],
)
def test_bad_options_are_named(arch, options, error, words):
    with pytest.raises(error, match=words):
        rocke.open_emulator(arch, **options)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_each_count_of_compute_units_gets_a_plan_of_its_own(arch):
    """Stream-K shares the last round of tiles among the units."""
    problem = Gemm(64, 448, 2048, config="tile=64x64x64 waves=2x2 stream_k=yes")
    grids = []
    for units in (1, 3, 4096, 3):
        device = rocke.open_emulator(arch, compute_units=units, threads=1)
        assert device.compute_units == units and problem.check(device).passed
        grids.append(tuple(rocke.profile(partial(problem.check, device))[0].grid))
    assert grids[1] == grids[3] and len(set(grids)) == 3


def test_targets_take_their_usual_spellings():
    spellings = "MI300X", "gfx942:sramecc+:xnack-", "gfx90a:xnack-"
    assert [rocke.open_emulator(name).arch for name in spellings] == ["gfx942", "gfx942", "gfx90a"]


def test_code_for_another_gpu_is_refused():
    with pytest.raises(ValueError, match="is for gfx950, and the device is emu:gfx942"):
        rocke.device("emu:gfx942").load(rocke.assemble(kernel_text("", "gfx950"), "gfx950"))


def test_a_read_only_array_is_not_written():
    x = np.zeros(64, np.int32)
    x.flags.writeable = False
    with pytest.raises(rocke.KernelFault, match="argument 0, which is read-only"):
        run("v_lshlrev_b32 v1, 2, v0\nglobal_store_dword v1, v0, s[4:5]", "gfx942", x)
    assert not x.any()


@pytest.mark.parametrize("arch", TARGETS)
def test_damaged_code_faults_or_runs_and_never_writes_outside_its_arrays(arch, rng):
    good = rocke.assemble(clang_assembly(FOLDER / "kernels.hip", arch, "-O2"), arch)
    kinds = set()
    for trial in range(60):
        damaged = np.frombuffer(good, np.uint8).copy()
        # The descriptors and the code lie after the metadata and before the symbols.
        places = rng.integers(len(good) * 5 // 10, len(good) * 9 // 10, 60)
        damaged[places] ^= 1 << rng.integers(0, 8, 60, np.uint8)
        device = rocke.open_emulator(arch, max_instructions=20_000, sanitize=trial % 2, threads=1)
        memory = np.ones((7, 2048), np.float32)
        with contextlib.suppress(ValueError):
            module = device.load(damaged.tobytes())
            for name in ("softmax", "transcendentals", "wave_scan", "packed_halves"):
                try:
                    module[name].launch(grid=1, block=256, args=[memory[2], memory[4]])
                except rocke.KernelFault as fault:
                    kinds.add(fault.kind)
        assert (memory[[0, 1, 3, 5, 6]] == 1).all()
    assert len(kinds) >= 2


def test_a_kernel_may_follow_an_address_to_an_indirect_array():
    body = """
        s_load_dwordx2 s[6:7], s[4:5], 0
        v_lshlrev_b32 v1, 2, v0
        s_waitcnt lgkmcnt(0)
        global_store_dword v1, v0, s[6:7]"""
    binary = rocke.assemble(kernel_text(body, "gfx942"), "gfx942")
    out = np.zeros(64, np.int32)
    table = np.array([out.ctypes.data], np.uint64)

    def launch(indirect):
        rocke.open_emulator("gfx942").load(binary)["k"].launch(1, 64, [table], indirect=indirect)

    launch([out])
    assert list(out) == list(range(64))
    with pytest.raises(rocke.KernelFault, match="out-of-bounds"):
        launch([])
    with pytest.raises(rocke.KernelFault, match="of indirect array 0, which has 252 bytes"):
        launch([out[:-1]])
    with pytest.raises(TypeError, match="indirect is a list of arrays, not a ndarray"):
        launch(out)
    with pytest.raises(TypeError, match="indirect array 1"):
        launch([out, None])
