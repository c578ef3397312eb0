"""Races in global memory, each beside the nearest program that has none."""

import itertools
import re
from functools import cache

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from emulator.building import FOLDER, TARGETS, clang_assembly, is_cdna, run, wait_for_all, without
from helpers.arrays import sparse

FAMILIES = ("gfx90a", *TARGETS)
RDNA = ("gfx1151", "gfx1201")
ORDERS = ({"threads": 1}, {"threads": 3}, {"seed": 1}, {"seed": 2}, {"seed": 3, "threads": 2})
PROTOCOLS = ("last_arriver", "spin_lock", "chain", "grid_barrier")


def ints(*shape):
    return np.zeros(shape, np.int32)


def race(launch, *args, **options):
    with pytest.raises(rocke.KernelFault) as raised:
        launch(*args, **options)
    assert raised.value.kind == "race", raised.value
    return str(raised.value)


@cache
def code(arch, removed=None, flags=()):
    assembly = clang_assembly(FOLDER / "ordering.hip", arch, "-g", *flags)
    return rocke.assemble(without(removed, assembly) if removed else assembly, arch)


def launch(name, arch, *args, grid=4, block=128, removed=None, flags=(), **options):
    module = rocke.open_emulator(arch, **options).load(code(arch, removed, flags))
    module[name].launch(grid=grid, block=block, args=args)


def test_every_workgroup_adding_to_one_element_is_a_race():
    @rk.kernel
    def total(x, out):
        i = rk.grid(x.shape[0] // 256)
        out[0] = out[0] + x.load(i * 256, 256).sum()

    x, out = np.ones(65536, np.float32), np.zeros(1, np.float32)
    assert "element [0] of out" in race(total, x, out, device="emu:gfx942")


@pytest.mark.parametrize("arch", FAMILIES)
def test_a_race_names_the_element_and_both_sides(arch):
    message = race(launch, "accumulate", arch, ints(1), grid=(1, 2), block=1, threads=1)
    assert "workgroup (0, 1, 0), wave 0" in message
    assert (
        "reads element [0] of argument 0, which races with a write by another workgroup" in message
    )
    assert "after workgroup (0, 0, 0), wave 0 at" in message
    lines = (FOLDER / "ordering.hip").read_text().splitlines()
    read, write = (lines[int(n) - 1] for n in re.findall(r"ordering\.hip:(\d+)", message))
    assert "before = *total" in read and "*total = before" in write


def test_launches_are_ordered_and_the_check_can_be_turned_off():
    total = ints(1)
    for _ in range(2):
        launch("accumulate", "gfx942", total, grid=1, block=1)
    launch("accumulate", "gfx942", total, grid=2, block=1, sanitize=False, threads=1)
    assert total[0] == 5


@pytest.mark.parametrize("arch", FAMILIES)
@pytest.mark.parametrize("name", PROTOCOLS)
def test_fences_and_a_flag_order_workgroups(name, arch):
    for order in ORDERS:
        data = ints(6, 128)
        launch(name, arch, data, ints(16), grid=5, **order)
        assert (data[0] == 15).all()


@pytest.mark.parametrize("arch", FAMILIES)
@pytest.mark.parametrize("fence", ["release", "acquire"])
@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_missing_fence_is_a_race(name, fence, arch):
    for order in ORDERS:
        message = race(launch, f"{name}_without_{fence}", arch, ints(5, 128), ints(16), **order)
        assert "of argument 0" in message


@pytest.mark.parametrize(
    ("arch", "removed"),
    [
        ("gfx90a", "buffer_wbinvl1_vol"),
        ("gfx942", "buffer_wbl2"),
        ("gfx950", "buffer_inv"),
        ("gfx1151", "s_waitcnt_vscnt"),
        ("gfx1151", "buffer_gl0_inv"),
        ("gfx1151", "buffer_gl1_inv"),
        ("gfx1201", "s_wait_storecnt "),
        ("gfx1201", "global_inv scope:SCOPE_DEV"),
    ],
)
def test_each_instruction_of_a_fence_is_needed(arch, removed):
    race(launch, "chain", arch, ints(5, 128), ints(16), removed=removed)


def test_a_write_back_for_the_workgroup_alone_releases_nothing():
    assembly = clang_assembly(FOLDER / "ordering.hip", "gfx942", "-g")
    binary = rocke.assemble(assembly.replace("buffer_wbl2 sc1", "buffer_wbl2 sc0"), "gfx942")
    kernel = rocke.open_emulator("gfx942").load(binary)["chain"]
    race(kernel.launch, grid=4, block=128, args=[ints(5, 128), ints(16)])


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_a_thousand_workgroups_pass_through_one_counter(arch):
    data = ints(1001, 128)
    launch("last_arriver", arch, data, ints(1), grid=1000, threads=2)
    assert (data[0] == 500500).all()


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("arch", FAMILIES)
def test_idioms_that_are_right_give_no_finding(arch, level):
    for order in ({**order, "flags": (level,)} for order in ORDERS):
        most = ints(1)
        launch("maximum_by_swapping", arch, most, block=8, **order)
        assert most[0] == 31
        data = ints(129)
        launch("ping_pong", arch, data, ints(1), grid=2, **order)
        assert data[127] == 28
        launch("volatile_reader", arch, data, ints(1), grid=2, block=1, **order)
        assert data[0] == 7
        for counter in ("global", "lds"):
            data = ints(129)
            launch(f"last_wave_by_{counter}_counter", arch, data, ints(1), grid=1, **order)
            assert data[0] == 127 * 64
        halves, product = np.zeros(4, np.int16), np.ones(1, np.float32)
        launch("narrow_atomics", arch, halves, product, block=8, **order)
        assert [*halves, *product] == [32, 5, 15, 6, 16]


@pytest.mark.parametrize("arch", FAMILIES)
def test_a_scalar_load_reads_only_the_dwords_that_are_used(arch):
    records = np.arange(16, dtype=np.int32).reshape(4, 4)
    launch("sum_of_three", arch, records[:, :3], records[:, 3], block=1)
    assert list(records[:, 3]) == [15, 27, 39, 3]


@pytest.mark.parametrize("arch", FAMILIES)
def test_atomics_on_different_counters_order_nothing(arch):
    race(launch, "last_wave_by_own_counters", arch, ints(129), ints(128), grid=1)


@pytest.mark.parametrize("arch", FAMILIES)
def test_a_plain_store_races_with_an_atomic(arch):
    for order in ORDERS:
        assert "atomic" in race(launch, "cleared_while_added_to", arch, ints(1), **order)


@pytest.mark.parametrize("arch", FAMILIES)
def test_a_flag_needs_an_atomic_store_where_that_is_another_instruction(arch):
    for order in ORDERS:
        args = "plain_flag", arch, ints(2), ints(1)
        if arch in ("gfx90a", "gfx1151"):
            launch(*args, grid=2, block=1, **order)
            assert args[2][0] == 7
        else:
            assert "Make both atomic" in race(launch, *args, grid=2, block=1, **order)


@pytest.mark.parametrize(
    ("arch", "flags", "needed"),
    [
        ("gfx90a", (), ["s_barrier"]),
        ("gfx942", (), ["s_barrier"]),
        ("gfx942", ("-mtgsplit",), ["s_barrier", "buffer_inv sc0"]),
        ("gfx1151", (), ["s_barrier", "s_waitcnt_vscnt", "buffer_gl0_inv"]),
        ("gfx1201", (), ["s_barrier", "s_wait_storecnt", "global_inv"]),
    ],
)
def test_a_barrier_orders_with_what_the_target_needs(arch, flags, needed):
    for seed in (None, 1, 2):
        args, options = (ints(128), ints(128)), {"grid": 1, "flags": flags, "seed": seed}
        launch("exchange", arch, *args, **options)
        for removed in needed:
            assert "another wave" in race(
                launch, "exchange", arch, *args, removed=removed, **options
            )


@pytest.mark.parametrize("arch", RDNA)
def test_a_workgroup_on_one_compute_unit_needs_only_the_barrier(arch):
    out, waits = ints(128), "s_waitcnt_vscnt|s_wait_storecnt"
    launch("exchange", arch, ints(128), out, grid=1, flags=("-mcumode",), removed=waits)
    assert out[0] == 127


# In these, s[4:5] and s[6:7] are the arguments, s[8:11] is a buffer of the first one's first 6
# bytes, v[4:5] is its address, v1 is zero and v2 is one more than the workgroup's number.
SETUP = """
    s_mov_b32 s20, s2
    s_mov_b64 s[8:9], s[4:5]
    s_mov_b32 s10, 6
    s_mov_b32 s11, 0x27000
    s_mov_b32 m0, 0
    s_mov_b64 exec, 1
    v_mov_b32 v1, 0
    v_add_u32 v2, 1, s2
    v_mov_b32 v3, v2
    v_mov_b64 v[4:5], s[4:5]
    s_nop 4
"""
STORE = "global_store_dword v1, v2, s[4:5]"
LOAD = "global_load_dword v6, v1, s[4:5]"
WRITES = [
    STORE,
    "flat_store_dword v[4:5], v2",
    "buffer_store_byte v2, off, s[8:11], 0",
    "buffer_store_dwordx2 v[2:3], off, s[8:11], 0",
]
READS = [
    LOAD,
    "flat_load_ushort v6, v[4:5]",
    "buffer_load_dwordx4 v[8:11], off, s[8:11], 0",
    "s_load_dword s21, s[4:5], 0",
    "s_buffer_load_dwordx2 s[22:23], s[8:11], 0",
    "global_load_lds_dword v1, s[4:5]",
    "buffer_load_dword off, s[8:11], 0 lds",
]
ATOMICS = [
    "global_atomic_add v1, v2, s[4:5]",
    "flat_atomic_swap v6, v[4:5], v2 sc0",
    "buffer_atomic_umax v2, off, s[8:11], 0",
    "global_store_dword v1, v2, s[4:5] sc1",
]
ATOMIC_LOAD = LOAD + " sc1"


def workgroups(*bodies, arrays=None, **options):
    """Runs one body in each workgroup of gfx942, in order."""
    cases = (
        f"s_cmp_lg_u32 s20, {i}\ns_cbranch_scc1 past{i}\n{body}\npast{i}:"
        for i, body in enumerate(bodies)
    )
    arrays = arrays or [ints(64)]
    run(
        SETUP + "\n".join(cases), "gfx942", *arrays, grid=len(bodies), lds=256, threads=1, **options
    )


@pytest.mark.parametrize("access", WRITES + READS + ATOMICS + [ATOMIC_LOAD])
def test_every_way_to_memory_races_with_a_store_in_either_order(access):
    race(workgroups, access, STORE)
    race(workgroups, STORE, access)
    workgroups(access, STORE + " offset:4")
    workgroups(f"{access}\n{wait_for_all('gfx942')}\n{STORE}")


@pytest.mark.parametrize("atomic", ATOMICS)
def test_atomics_race_only_with_plain_accesses(atomic):
    workgroups(atomic, *ATOMICS, ATOMIC_LOAD, atomic)
    race(workgroups, atomic, LOAD)
    race(workgroups, LOAD, atomic)
    race(workgroups, atomic, LOAD + " sc0")  # which is atomic only within a workgroup


def test_reads_do_not_race_and_none_of_many_is_forgotten():
    workgroups(*READS, ATOMIC_LOAD)
    race(workgroups, *[LOAD] * 40, f"{LOAD}\n{STORE}")
    race(workgroups, LOAD + " offset:4", *[LOAD] * 40, STORE + " offset:4")


@pytest.mark.parametrize("first", [0, 61, 63])
def test_neighbouring_bytes_do_not_race(first):
    def store(size, at):
        return f"global_store_{size} v1, v2, s[4:5] offset:{at}"

    x = np.zeros(256, np.uint8)
    x = x[-x.ctypes.data % 64 :]
    workgroups(store("short", first), store("byte", first + 2), arrays=[x])
    message = race(workgroups, store("short", first), store("byte", first + 1), arrays=[x])
    assert f"element [{first + 1}]" in message


def test_stores_of_one_value_do_not_race():
    same = "v_mov_b32 v2, 9\n" + STORE
    workgroups(*[f"{same}\n{LOAD}"] * 40)
    race(workgroups, *[same] * 40, STORE)
    race(workgroups, *[same] * 40, LOAD)
    for bodies in itertools.permutations([f"{LOAD}\n{same}", same]):
        race(workgroups, *bodies)
    race(workgroups, LOAD, "global_store_dword v1, v1, s[4:5]")  # the zero that was there


@pytest.mark.parametrize("arch", TARGETS)
def test_waves_that_agree_may_store_and_read_between_barriers(arch):
    ends = (
        ""
        if is_cdna(arch)
        else "s_wait_storecnt 0"
        if "gfx12" in arch
        else "s_waitcnt_vscnt null, 0"
    )
    barrier = "s_barrier_signal -1\ns_barrier_wait -1" if "gfx12" in arch else "s_barrier"
    barrier = f"{wait_for_all(arch)}\n{ends}\n{barrier}"
    rounds = [f"v_mov_b32 v2, {value}\n{STORE}\n{LOAD}" for value in (1, 2, 2, 0)]
    for seed in (None, 1, 2, 3):
        run("v_mov_b32 v1, 0\n" + f"\n{barrier}\n".join(rounds), arch, ints(1), waves=4, seed=seed)
        race(run, "v_mov_b32 v1, 0\n" + "\n".join(rounds), arch, ints(1), waves=4, seed=seed)


def test_arguments_that_overlap_race_even_if_one_is_read_only():
    x = ints(4, 8)
    source = x[2]
    source.flags.writeable = False
    read = "global_load_dword v6, v1, s[6:7] offset:4"
    workgroups(read, STORE + " offset:64", arrays=[x, source])
    message = race(workgroups, read, STORE + " offset:68", arrays=[x, source])
    assert "element [2, 1] of argument 0" in message


def test_elements_gigabytes_apart_are_told_apart():
    x = sparse(ints(2, 2), (2**30, 1))
    far = "s_add_u32 s5, s5, 1\n" + STORE
    workgroups(STORE, far, arrays=[x])
    assert "element [1, 0]" in race(workgroups, far, STORE, far, arrays=[x])


def test_an_element_is_named_by_the_views_own_index():
    view = ints(4, 8)[::-1, 1::2].T
    store = STORE + " offset:-56"
    assert "element [1, 2] of argument 0" in race(workgroups, store, store, arrays=[view])


def test_a_scalar_load_does_not_see_the_waves_own_store():
    load, wait = "s_load_dword s21, s[4:5], 0\ns_waitcnt lgkmcnt(0)\n", "\ns_waitcnt vmcnt(0)\n"
    workgroups(STORE + wait + load)
    assert "overtake" in race(workgroups, f"{STORE}\n{load}")
    assert "scalar cache" in race(workgroups, load + STORE + wait + load)
    workgroups(load + STORE + wait + "s_dcache_inv\n" + load)
