"""CDNA's scalar stores and atomics."""

import numpy as np
import pytest

import rocke
from emulator.building import run

DATA = "s_mov_b32 s8, 5\ns_mov_b32 s9, 6\ns_mov_b32 s10, 7\ns_mov_b32 s11, 8\n"
BUFFER = "s_mov_b64 s[12:13], s[4:5]\ns_mov_b32 s14, 12\ns_mov_b32 s15, 0x27000\n"
WAIT = "\ns_waitcnt lgkmcnt(0)\n"


def after(body, first=(0, 0, 0, 0), **options):
    x = np.array(first, np.int32)
    run(DATA + BUFFER + body, "gfx942", x, **options)
    return list(x)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s_store_dword s9, s[4:5], 4 glc", [0, 6, 0, 0]),
        ("s_store_dwordx2 s[8:9], s[4:5], s11\ns_dcache_wb", [0, 0, 5, 6]),
        ("s_store_dwordx4 s[8:11], s[4:5], 0 glc", [5, 6, 7, 8]),
        ("s_buffer_store_dwordx4 s[8:11], s[12:15], 4 glc", [0, 5, 6, 0]),
    ],
)
def test_stores(body, expected):
    assert after(body) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s_atomic_add s8, s[4:5], 0", [11, 1, 0, 5]),
        ("s_atomic_add s8, s[4:5], 0 glc", [11, 1, 0, 6]),
        ("s_atomic_inc s8, s[4:5], 0", [0, 1, 0, 5]),
        ("s_atomic_dec s11, s[4:5], 0", [5, 1, 0, 5]),
        ("s_atomic_cmpswap s[8:9], s[4:5], 0 glc", [5, 1, 0, 6]),
        ("s_atomic_add_x2 s[8:9], s[4:5], 0", [11, 7, 0, 5]),
        ("s_buffer_atomic_swap s8, s[12:15], 4 glc", [6, 5, 0, 1]),
        ("s_buffer_atomic_swap s8, s[12:15], 12 glc", [6, 1, 0, 0]),
    ],
)
def test_atomics_return_what_they_found_with_glc(body, expected):
    assert after(body + WAIT + "s_store_dword s8, s[4:5], 12 glc", [6, 1, 0, 0]) == expected


def test_atomics_of_many_workgroups_do_not_race():
    assert after("s_atomic_add s8, s[4:5], 0", grid=3, waves=2) == [30, 0, 0, 0]


def test_a_wave_reads_back_its_own_store():
    load = "s_load_dword s20, s[4:5], 0" + WAIT
    body = f"{load}s_store_dword s8, s[4:5], 0{WAIT}{load}s_store_dword s20, s[4:5], 4\ns_dcache_wb"
    assert after(body) == [5, 5, 0, 0]


@pytest.mark.parametrize(
    ("body", "grid", "kind"),
    [
        ("s_store_dword s8, s[4:5], 16 glc", 1, "out-of-bounds"),
        ("s_atomic_add s8, s[4:5], 16", 1, "out-of-bounds"),
        ("s_store_dword s40, s[4:5], 0 glc", 1, "uninitialized"),
        ("s_atomic_add s40, s[4:5], 0", 1, "uninitialized"),
        ("s_atomic_add s8, s[4:5], 0 glc\ns_mov_b32 s9, s8", 1, "missing-wait"),
        ("s_store_dword s8, s[4:5], 0", 1, "missing-wait"),
        ("s_store_dword s2, s[4:5], 0\ns_dcache_wb", 2, "race"),
        (
            "s_atomic_add s8, s[4:5], 0\nv_mov_b32 v1, 0\nglobal_load_dword v1, v1, s[4:5]",
            2,
            "race",
        ),
    ],
)
def test_findings(body, grid, kind):
    with pytest.raises(rocke.KernelFault) as fault:
        after(body, grid=grid)
    assert fault.value.kind == kind


@pytest.mark.parametrize("waves", [1, 2])
@pytest.mark.parametrize(
    ("write", "ordered"),
    [
        ("s_store_dword s8, s[4:5], 0 glc" + WAIT, True),
        ("s_store_dword s8, s[4:5], 0\ns_dcache_wb" + WAIT, True),
        ("s_atomic_add s8, s[4:5], 0" + WAIT, True),
        (f"s_store_dword s8, s[4:5], 0 glc{WAIT}s_store_dword s8, s[4:5], 4{WAIT}", True),
        ("s_store_dword s8, s[4:5], 0 glc", False),
        ("s_store_dword s8, s[4:5], 0" + WAIT, False),
        ("s_atomic_add s8, s[4:5], 0", False),
    ],
)
def test_a_vector_load_sees_a_scalar_write_only_once_it_has_landed(write, ordered, waves):
    """The first wave writes, and the last reads."""
    body = f"""v_readfirstlane_b32 s20, v0
        s_cmp_eq_u32 s20, 0
        s_cbranch_scc0 meet
        {write}
        meet: s_barrier
        s_cmp_eq_u32 s20, {64 * (waves - 1)}
        s_cbranch_scc0 done
        v_mov_b32 v1, 0
        global_load_dword v1, v1, s[4:5]
        done: s_barrier
        s_dcache_wb"""
    if ordered:
        assert after(body, waves=waves)[0] == 5
    else:
        with pytest.raises(rocke.KernelFault, match="^race.*A scalar write needs a wait"):
            after(body, waves=waves)
