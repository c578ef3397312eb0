"""Random accesses, barriers and flags give a race exactly when a search of all pairs finds one."""

import itertools
import os
from dataclasses import dataclass

import numpy as np
import pytest

import rocke
from emulator.building import is_cdna, kernel_text, wait_for_all, wave_size

GROUPS, WAVES, PHASES, BYTES = 3, 2, 4, 320
PROGRAMS = int(os.environ.get("ROCKE_TEST_RACES", "40"))
SIZES = {1: "byte", 2: "short", 4: "dword", 8: "dwordx2", 16: "dwordx4"}


@dataclass
class Spelling:
    stores_wait: str = ""
    barrier: str = "s_barrier"
    write_back: str = ""
    acquire: str = ""
    load_bits: str = "glc"
    store_bits: str = ""


SPELLINGS = {
    "gfx90a": Spelling(acquire="buffer_wbinvl1_vol"),
    "gfx942": Spelling("", "s_barrier", "buffer_wbl2 sc1", "buffer_inv sc1", "sc1", "sc1"),
    "gfx1151": Spelling(
        "s_waitcnt_vscnt null, 0", "s_barrier\nbuffer_gl0_inv", acquire="buffer_gl1_inv"
    ),
    "gfx1201": Spelling(
        "s_wait_storecnt 0",
        "s_barrier_signal -1\ns_barrier_wait -1\nglobal_inv scope:SCOPE_SE",
        "",
        "global_inv scope:SCOPE_DEV",
        "scope:SCOPE_DEV",
        "scope:SCOPE_DEV",
    ),
}


@dataclass
class Access:
    group: int
    wave: int
    phase: int
    kind: str
    size: int
    first: int
    stride: int
    lanes: int

    def touched(self):
        return {
            self.first + self.stride * i + j for i in range(self.lanes) for j in range(self.size)
        }

    def text(self, value):
        lines = f"s_mov_b32 exec_lo, {2**self.lanes - 1}\nv_mul_u32_u24 v1, {self.stride}, v20\n"
        lines += "".join(f"v_mov_b32 v{4 + i}, {value * 0x01010101}\n" for i in range(4))
        data = "v4" if self.size <= 4 else f"v[4:{3 + self.size // 4}]"
        if self.kind == "load":
            lines += f"global_load_{'u' * (self.size < 4)}{SIZES[self.size]} {data}, v1"
        else:
            name = "atomic_add" if self.kind == "add" else f"store_{SIZES[self.size]}"
            lines += f"global_{name} v1, {data}"
        return f"{lines}, s[4:5] offset:{self.first}"


def random_access(rng):
    kind = rng.choice(["load", "load", "store", "add"])
    size = 4 if kind == "add" else int(rng.choice(list(SIZES)))
    unit = 4 if kind == "add" else 1
    place = (int(rng.integers(count)) for count in (GROUPS, WAVES, PHASES))
    first, stride = (unit * int(rng.integers(most // unit)) for most in (BYTES - 140, 40))
    return Access(*place, kind, size, first, stride, int(rng.integers(1, 5)))


def races(a, b, handovers):
    """`handovers` are pairs of (workgroup, phase): the first ends before the second starts."""
    if a.kind == b.kind != "store" or (a.group, a.wave) == (b.group, b.wave):
        return False
    a, b = sorted((a, b), key=lambda access: access.phase)
    starts = {a.group: a.phase + 1}  # the first phase of each workgroup that comes after `a`
    for (giver, given), (taker, taken) in sorted(handovers, key=lambda pair: pair[1][1]):
        if given >= (a.phase if giver == a.group else starts.get(giver, PHASES)):
            starts.setdefault(taker, taken)
    return b.phase < starts.get(b.group, PHASES) and bool(a.touched() & b.touched())


def random_program(rng):
    """Accesses with no race, and more that each would bring one."""
    handovers = []
    for _ in range(rng.integers(7)):
        groups, phases = rng.permutation(GROUPS)[:2], np.sort(rng.permutation(PHASES)[:2])
        handovers.append(tuple(zip(groups.tolist(), phases.tolist())))
    kept, racing = [], []
    for _ in range(60):
        access = random_access(rng)
        count = sum(races(access, other, handovers) for other in kept)
        if count <= 1:
            (racing if count else kept).append(access)
    return kept, racing, handovers


def assembled(accesses, handovers, arch):
    words = SPELLINGS[arch]
    wait = f"{wait_for_all(arch)}\n{words.stores_wait}"
    lines = [
        f"s_mov_b32 s20, {'ttmp9' if arch == 'gfx1201' else 's2'}\nv_readfirstlane_b32 s21, v0",
        "v_and_b32 v20, 31, v0\nv_mov_b32 v21, 0\nv_mov_b32 v22, 1",
        "s_mov_b64 exec, 1" if is_cdna(arch) else "",
    ]
    for group, wave in itertools.product(range(GROUPS), range(WAVES)):
        past = f"past{group}_{wave}"
        lines += [f"s_cmp_lg_u32 s20, {group}\ns_cbranch_scc1 {past}"]
        lines += [f"s_cmp_lg_u32 s21, {wave * wave_size(arch)}\ns_cbranch_scc1 {past}"]
        for phase in range(PHASES):
            for i, (_, taker) in enumerate(handovers):
                if taker == (group, phase) and wave == i % WAVES:
                    lines += [
                        f"poll{i}:",
                        f"global_load_dword v2, v21, s[6:7] offset:{4 * i} {words.load_bits}",
                        f"{wait}\nv_readfirstlane_b32 s22, v2\ns_cmp_eq_u32 s22, 0",
                        f"s_cbranch_scc1 poll{i}\n{words.acquire}",
                    ]
            lines += [words.barrier]
            for i, access in enumerate(accesses):
                if (access.group, access.wave, access.phase) == (group, wave, phase):
                    lines += [access.text(i + 1), wait, "s_nop 1"]
            lines += [words.barrier]
            for i, (giver, _) in enumerate(handovers):
                if giver == (group, phase) and wave == i // 2 % WAVES:
                    lines += [words.write_back, wait]
                    lines += [
                        f"global_store_dword v21, v22, s[6:7] offset:{4 * i} {words.store_bits}"
                    ]
        lines += [f"{past}:"]
    return rocke.assemble(kernel_text("\n".join(lines), arch, 2), arch)


def kind_found(accesses, handovers, arch, seed):
    device = rocke.open_emulator(arch, seed=seed, threads=1 + seed % 3)
    arrays = np.zeros(BYTES // 4, np.int32), np.zeros(8, np.int32)
    try:
        device.load(assembled(accesses, handovers, arch))["k"].launch(
            grid=GROUPS, block=WAVES * wave_size(arch), args=arrays
        )
    except rocke.KernelFault as fault:
        return fault.kind
    return None


@pytest.mark.parametrize("arch", SPELLINGS)
def test_a_race_is_found_if_and_only_if_there_is_one(arch, rng):
    for seed in range(PROGRAMS // len(SPELLINGS)):
        kept, racing, handovers = random_program(rng)
        assert kind_found(kept, handovers, arch, seed) is None, (kept, handovers)
        for extra in racing[:3]:
            assert kind_found([*kept, extra], handovers, arch, seed) == "race", (
                extra,
                kept,
                handovers,
            )
