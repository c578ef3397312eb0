"""Which lanes conflict in LDS, against the published tables of phases."""

import numpy as np
import pytest

from emulator.building import wait_for_all, wave_size
from emulator.cycle.modelling import steady

READ = {4: "ds_read_b32 v4, v1", 8: "ds_read_b64 v[4:5], v1", 16: "ds_read_b128 v[4:7], v1"}
WRITE = {8: "ds_write_b64 v1, v[4:5]", 16: "ds_write_b128 v1, v[4:7]"}


def access(instruction, arch, addresses):
    load = f"v_lshlrev_b32 v1, 2, v0\nglobal_load_dword v1, v1, s[4:5]\n{wait_for_all(arch)}"
    return steady(instruction, arch, load, lds=65536, data=np.array(addresses, np.uint32))


def lanes(*spans):
    return {lane for first, last in spans for lane in range(first, last + 1)}


@pytest.mark.parametrize(
    ("arch", "instruction", "phase"),
    [
        ("gfx942", READ[4], lanes((0, 31))),
        ("gfx942", READ[8], lanes((16, 31))),
        ("gfx942", READ[16], lanes((0, 3), (20, 23))),
        ("gfx942", READ[16], lanes((44, 47), (56, 59))),
        ("gfx942", WRITE[16], lanes((8, 15))),
        ("gfx950", READ[4], lanes((0, 63))),
        ("gfx950", READ[8], lanes((32, 63))),
        ("gfx950", READ[16], lanes((0, 3), (12, 15), (20, 27))),
        ("gfx950", READ[16], lanes((36, 43), (48, 51), (60, 63))),
        ("gfx950", "ds_read_b96 v[4:6], v1", lanes((8, 11), (28, 31))),
        ("gfx950", WRITE[8], lanes((0, 15))),
        ("gfx1151", READ[16], lanes((4, 7), (16, 19))),
        ("gfx1201", READ[16], lanes((0, 7))),
    ],
)
def test_a_lane_conflicts_with_its_own_phase_only(arch, instruction, phase):
    # The others all share one word of other banks. If two lanes meet in bank 0, that is the cause.
    def conflict(one, other):
        addresses = [64] * wave_size(arch)
        addresses[one], addresses[other] = 0, 256
        return access(instruction, arch, addresses).bank_conflicts > 0

    first = min(phase)
    others = set(range(wave_size(arch))) - {first}
    assert {lane for lane in others if conflict(first, lane)} == phase - {first}


@pytest.mark.parametrize(
    ("arch", "instruction", "stride", "cycles", "conflicts"),
    [
        ("gfx942", READ[4], 4, 2, 0),
        ("gfx942", READ[4], 0, 2, 0),
        ("gfx942", READ[4], 16, 8, 6),
        ("gfx942", READ[4], 128, 64, 62),
        ("gfx950", READ[4], 128, 32, 31),
        ("gfx942", READ[16], 16, 8, 0),
        ("gfx950", READ[16], 16, 4, 0),
        ("gfx950", WRITE[16], 16, 8, 0),
        ("gfx942", "ds_read2_b64 v[4:7], v1 offset1:64", 8, 8, 0),
        ("gfx942", "ds_read_u16 v4, v1", 2, 2, 0),
        ("gfx942", "ds_add_u32 v1, v0", 0, 64, 62),
        ("gfx942", "ds_bpermute_b32 v4, v1, v0", 128, 2, 0),
    ],
)
def test_the_cycles_of_a_strided_access(arch, instruction, stride, cycles, conflicts):
    loop = access(instruction, arch, stride * np.arange(64))
    assert (loop.bank_cycles, loop.bank_conflicts) == (cycles, conflicts)
    assert [line.bank_conflicts for line in loop.instructions] == [conflicts, 0, 0, 0]


def test_inactive_lanes_take_no_bank():
    masked = f"s_mov_b64 exec, 0x8003\n{READ[4]}"
    assert access(masked, "gfx942", 128 * np.arange(64)).bank_conflicts == 2
