"""Findings that let the launch go on."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rocke
from emulator.building import run
from emulator.test_instructions import buffer_of

WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0)"
INDEX = "v_lshlrev_b32 v1, 2, v0"

# A body for each kind that a wave can get past. Waves 0 and 1 share the LDS of the race.
FAULTY = {
    "out-of-bounds": f"global_load_dword v2, v1, s[4:5] offset:4000\n{WAIT}",
    "missing-wait": f"global_load_dword v3, v1, s[4:5]\nv_mov_b32 v4, v3\n{WAIT}",
    "race": f"v_and_b32 v5, 252, v1\nds_write_b32 v5, v0\n{WAIT}",
    "hazard": "v_not_b32 v6, 0\nv_mov_b32_dpp v7, v6 row_shr:1 bound_ctrl:0",
    "uninitialized": "global_store_dword v1, v100, s[6:7]",
}


def repeated(body, times):
    return f"""s_mov_b32 s30, {times}
        again:
        {body}
        s_sub_u32 s30, s30, 1
        s_cmp_eq_u32 s30, 0
        s_cbranch_scc0 again"""


def warnings_of(body, *arrays, warn="all", **options):
    with pytest.warns(rocke.KernelWarning) as caught:
        run(f"{INDEX}\n{body}", "gfx942", *arrays, warn=warn, **options)
    return [each.message for each in caught]


def counts(found):
    return [(each.kind, each.count) for each in found]


def zeros(size=128):
    """No other array lies just after it, where a stray access would be in bounds."""
    return np.zeros(2048, np.int32)[:size]


@pytest.mark.parametrize("threads", [1, 2])
def test_one_run_lists_every_finding_once_with_its_count(threads):
    body = repeated("\n".join(FAULTY.values()), 5)
    found = warnings_of(body, zeros(), zeros(), waves=2, grid=3, lds=256, threads=threads)
    # The first write of each workgroup has nothing to race with.
    assert counts(found) == [(kind, 27 if kind == "race" else 30) for kind in FAULTY]
    assert "workgroup (0, 0, 0), wave 0" in str(found[0])
    assert str(found[0]).endswith("\n  30 times in this launch")


@pytest.mark.parametrize("kind", FAULTY)
def test_a_warning_has_the_text_of_the_fault_and_only_its_kind_is_let_past(kind):
    arrays, launch = (zeros(), zeros()), {"waves": 2, "lds": 256}
    with pytest.raises(rocke.KernelFault) as fault:
        run(f"{INDEX}\n{FAULTY[kind]}", "gfx942", *arrays, warn=set(FAULTY) - {kind}, **launch)
    (found,) = warnings_of(FAULTY[kind], *arrays, warn=[kind], **launch)
    assert fault.value.kind == found.kind == kind
    assert str(found).startswith(str(fault.value))


@pytest.mark.parametrize("sanitize", [True, False])
@pytest.mark.parametrize("buffer", [True, False])
def test_only_the_bytes_inside_an_array_are_read_and_written(sanitize, buffer):
    source, target = np.arange(1, 1025).astype(np.uint8), np.full(1088, 99, np.uint8)
    whole = np.full(1024, 77, np.uint8)
    load = "buffer_load_dwordx4 v[4:7], v1, s[12:15], 0 offen"
    body = f"""{buffer_of("gfx942", 4096)}
        v_lshlrev_b32 v1, 4, v0
        {load if buffer else "global_load_dwordx4 v[4:7], v1, s[4:5]"}
        {WAIT}
        global_store_dwordx4 v1, v[4:7], s[8:9]
        global_store_dwordx4 v1, v[4:7], s[6:7] offset:-8"""
    found = warnings_of(body, source[:23], target[16:27], whole, sanitize=sanitize)
    assert counts(found) == [("out-of-bounds", 1)] * 2
    assert_array_equal(whole, np.pad(source[:23], (0, 1001)))
    assert_array_equal(target, np.pad(source[8:19], (16, 1061), constant_values=99))


@pytest.mark.parametrize(
    "access",
    [
        "ds_read_b32 v2, v1 offset:256",
        "ds_add_rtn_u32 v2, v1, v0 offset:256",
        "ds_write_b32 v1, v0 offset:256\nv_mov_b32 v2, 0",
        "s_mov_b32 m0, 256\ns_nop 0\nglobal_load_lds_dword v1, s[4:5]\nv_mov_b32 v2, 0",
        "scratch_load_dword v2, off, off offset:64",
        "global_atomic_add v2, v1, v0, s[4:5] offset:256 sc0",
        f"v_mov_b32 v3, 2\nglobal_atomic_add v2, v3, v0, s[4:5] sc0\n{WAIT}",
        f"s_load_dword s20, s[4:5], 256\n{WAIT}\nv_mov_b32 v2, s20",
    ],
)
def test_an_access_out_of_bounds_gives_zero_and_no_other_finding(access):
    memory, out = np.ones(128, np.int32), np.ones(64, np.int32)
    body = f"{access}\n{WAIT}\nglobal_store_dword v1, v2, s[6:7]"
    found = warnings_of(body, memory[:64], out, lds=256, scratch=16)
    assert counts(found) == [("out-of-bounds", 1)]
    assert not out.any() and (memory == 1).all()


def test_a_read_only_array_stays_as_it_is():
    x = zeros(64)
    x.flags.writeable = False
    (found,) = warnings_of("global_store_dword v1, v0, s[4:5]", x)
    assert "read-only" in str(found) and not x.any()


@pytest.mark.parametrize(
    "body",
    [
        "global_load_dword v2, v100, s[4:5]",
        "v_cmpx_eq_u32 vcc, v100, v0\ns_nop 4\nv_mov_b32 v2, v101\ns_mov_b32 s20, s21",
    ],
)
def test_an_undefined_address_or_exec_is_one_finding(body):
    assert counts(warnings_of(body, zeros(), warn="uninitialized")) == [("uninitialized", 1)]


def test_an_undefined_address_in_one_lane_does_not_excuse_the_others():
    body = "s_mov_b64 exec, 1\nv_and_b32 v1, 4, v50\ns_mov_b64 exec, -1\n"
    found = warnings_of(body + "global_store_dword v1, v0, s[4:5]", zeros(8))
    assert sorted(counts(found)) == [("out-of-bounds", 1), ("uninitialized", 1)]


def test_a_race_in_global_memory_hides_no_other():
    store = "v_mov_b32 v2, s2\nglobal_store_dword v1, v2, s[4:5]\n"
    found = warnings_of(store + store.replace("4:5", "6:7"), zeros(), zeros(), grid=4, threads=1)
    assert counts(found) == [("race", 3)] * 2


@pytest.mark.parametrize(
    ("stop", "kind"), [("s_trap 2", "unsupported"), ("s_branch 1000", "out-of-bounds")]
)
def test_a_finding_with_no_way_past_ends_only_its_workgroup(stop, kind):
    out = zeros(4)
    body = f"""s_bitcmp1_b32 s2, 0
        s_cbranch_scc0 even
        {stop}
        even:
        v_lshlrev_b32 v1, 2, s2
        v_mov_b32 v2, 1
        global_store_dword v1, v2, s[4:5]"""
    (found,) = warnings_of(body, out, grid=4, waves=2)
    assert (found.kind, found.count) == (kind, 2)
    assert "The workgroup ends here" in str(found)
    assert list(out) == [1, 0, 1, 0]


def test_a_workgroup_does_not_wait_for_ever_for_one_that_was_ended():
    body = """s_cmp_eq_u32 s2, 0
        s_cbranch_scc0 poll
        s_trap 2
        poll:
        s_load_dword s20, s[4:5], 0 glc
        s_branch poll"""
    found = warnings_of(body, zeros(), grid=2, threads=1, sanitize=False)
    assert counts(found) == [("unsupported", 1), ("deadlock", 1)]


def test_a_spent_budget_ends_the_launch():
    (found,) = warnings_of("spin: s_branch spin", grid=9, threads=1, max_instructions=100)
    assert (found.kind, found.count) == ("deadlock", 1)
    assert "The launch ends here" in str(found)


def test_warnings_are_given_when_a_fault_ends_the_launch():
    body = f"{INDEX}\n{FAULTY['hazard']}\ns_trap 2"
    with pytest.warns(rocke.KernelWarning, match="hazard"), pytest.raises(rocke.KernelFault):
        run(body, "gfx942", warn="hazard")
    with warnings.catch_warnings(), pytest.raises(rocke.KernelFault, match="trapped"):
        warnings.simplefilter("error")
        run(body, "gfx942", warn="hazard")


def test_a_warning_made_an_error_is_raised_in_the_thread_that_launched():
    out = zeros(64)
    body = f"{INDEX}\n{FAULTY['hazard']}\nglobal_store_dword v1, v0, s[4:5]"
    with warnings.catch_warnings(), ThreadPoolExecutor(2) as pool:
        warnings.simplefilter("error")
        launch = pool.submit(run, body, "gfx942", out, grid=4, threads=2, warn="hazard")
        error = pickle.loads(pickle.dumps(launch.exception()))
    assert (type(error), error.kind, error.count) == (rocke.KernelWarning, "hazard", 4)
    assert str(error) == str(launch.exception())
    assert_array_equal(out, np.arange(64))


def test_a_warning_names_the_line_that_launched():
    with pytest.warns(rocke.KernelWarning) as caught:
        run(FAULTY["hazard"], "gfx942", warn="hazard")
    assert caught[0].filename == run.__code__.co_filename


@pytest.mark.parametrize("sanitize", [True, False])
def test_waves_keep_in_step_when_races_are_let_past(sanitize):
    """Each wave reads its neighbour's word well after it was written, but with no barrier."""
    body = f"""{INDEX}
        ds_write_b32 v1, v0
        v_xor_b32 v2, 256, v1
        {WAIT}
        ds_read_b32 v3, v2
        {WAIT}
        global_store_dword v1, v3, s[4:5]"""
    out = zeros()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(body, "gfx942", out, waves=2, lds=512, warn="race", sanitize=sanitize)
    assert [each.message.kind for each in caught] == ["race"] * sanitize
    assert_array_equal(out, np.arange(128) ^ 64)
