"""One workgroup can wait for another."""

import re

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.devices import shuffled


@rk.kernel
def handing_over(data, flag, out, HOW: rk.Const[str]):
    if rk.grid(2) == 0:
        data.store(0, rk.full(512, 7))
        if HOW == "atomic":
            rk.op.fence()
            if rk.thread_id() == 0:
                flag.atomic_add(0, 1)
        else:
            flag[0] = 1
        return
    if HOW == "one thread":
        if rk.thread_id() == 0:
            while flag[0] == 0:
                pass
            rk.op.fence()
    elif HOW == "tile":
        while flag.load(0, 1).max() == 0:
            rk.op.sleep()
        rk.op.fence()
    else:
        while flag[0] == 0:
            rk.op.fence()
    out.store(0, data.load(0, 512))


@pytest.mark.parametrize(
    ("how", "dtype"),
    [("atomic", np.int32), ("one thread", np.int32), ("tile", np.int32)]
    + [("plain", dtype) for dtype in (np.int64, np.float32, np.bool_)],
)
def test_a_poll_sees_another_workgroups_write(device, how, dtype):
    data, out = np.zeros((2, 512), np.int32)
    handing_over(data, np.zeros(1, dtype), out, how, device=shuffled(device))
    assert (out == 7).all()


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_a_poll_goes_past_the_caches(arch):
    @rk.kernel
    def waiting(flag: rk.Tensor[rk.i32, 1]):
        while flag[0] == 0:
            rk.op.fence()

    code = rocke.compile_kernel(waiting.build(arch)).assembly
    loads = re.findall(r"global_load.*", code)
    assert len(loads) == 2
    assert all(re.search("sc1|SCOPE_DEV", load) for load in loads)
    assert re.search("buffer_inv|global_inv", code)


def test_a_loop_that_reads_its_bound_is_no_poll():
    @rk.kernel
    def kernel(lengths: rk.Tensor[rk.i32, 1], x: rk.Tensor[1]):
        i = 0
        while i < lengths[0]:
            x.store(i, rk.zeros(256))
            i += 256

    assert not re.search("^ *sync|atomic", str(kernel.build("gfx942")), re.MULTILINE)


@rk.kernel
def searching(x, keys, n: int):
    rk.waves(256 // rk.target.wave_size)
    if rk.thread_id() < n:
        at = 0
        while x[at] < keys[n - 1 - rk.thread_id()]:
            at += 1
        keys[rk.thread_id()] = at


def test_a_search_is_no_poll_and_keeps_its_order(device):
    keys = np.arange(200, dtype=np.int32) % 37
    expected = keys[::-1].copy()
    searching(np.arange(40, dtype=np.int32), keys, 200, device=shuffled(device))
    np.testing.assert_array_equal(keys, expected)
    assert "atomic" not in str(searching.build("gfx942", x="i32:u:4", keys="i32:u:4"))


@rk.kernel
def gathering(data, flags, out, HOW: rk.Const[str]):
    rk.waves(256 // rk.target.wave_size)
    part, t = rk.grid(5), rk.thread_id()
    if part < 4:
        if t < data.shape[1]:
            data[part, t] = part + 1
            if t == 0:
                flags[part] = 1
        return
    seen = 0
    if HOW == "each its own":
        if t < 4:
            while flags[t] == 0:
                pass
    elif HOW == "one by one":
        while seen < 4:
            if flags[seen] != 0:
                seen += 1
    else:
        while seen < 4:
            seen = sum(flags[i] for i in range(4))
    out[t] = sum(data[i, t] for i in range(4))


@pytest.mark.parametrize("how", ["each its own", "one by one", "all at once"])
def test_a_workgroup_waits_for_several(device, how):
    data, out = np.zeros((4, 200), np.int32), np.zeros(200, np.int32)
    gathering(data, np.zeros(4, np.int32), out, how, device=shuffled(device))
    assert (out == 10).all()


@rk.kernel
def looking_back(x, state, own, through, out):
    part = rk.grid(8)
    own[part] = total = x.load(part * 256, 256).sum()
    state[part] = 1
    before, other = 0, part - 1
    while other >= 0:
        while state[other] == 0:
            pass
        if state[other] == 2:
            before, other = before + through[other], -1
        else:
            before, other = before + own[other], other - 1
    through[part] = before + total
    state[part] = 2
    out[part] = before


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_scan_in_one_pass(device, seed):
    x, scratch = np.arange(2048, dtype=np.int32), np.zeros((4, 8), np.int32)
    looking_back(x, *scratch, device=shuffled(device, seed))
    assert scratch[3].tolist() == [x[: part * 256].sum() for part in range(8)]


@rk.kernel
def under_a_lock(x, lock, out):
    part = x.load(rk.grid(6) * 512, 512)
    if rk.thread_id() == 0:
        while lock.atomic_exchange(0, 1) == 1:
            pass
    rk.op.fence()
    out.store(0, out.load(0, 512) + part)
    rk.op.fence()
    if rk.thread_id() == 0:
        lock.atomic_exchange(0, 0)


def test_one_thread_takes_a_lock_for_its_workgroup(device):
    x, out = np.arange(6 * 512, dtype=np.int32), np.zeros(512, np.int32)
    under_a_lock(x, np.zeros(1, np.int32), out, device=shuffled(device))
    np.testing.assert_array_equal(out, x.reshape(6, 512).sum(0))


@rk.kernel
def hashing(keys, taken, table):
    for i in range(rk.thread_id(), len(keys), rk.thread_count()):
        slot = keys[i] % 1024
        while taken.atomic_add(slot, 1) != 0:
            slot = (slot + 1) % 1024
        table[slot] = keys[i]


def test_a_loop_that_draws_tickets_waits_for_nobody(device):
    keys = np.random.default_rng(0).integers(1, 10**5, 600, np.int32)
    taken, table = np.zeros((2, 1024), np.int32)
    hashing(keys, taken, table, device=shuffled(device))
    assert sorted(table[table > 0]) == sorted(keys)


def test_a_workgroup_cannot_wait_for_its_own_later_write():
    @rk.kernel
    def kernel(flag: rk.Tensor[rk.i32, 1]):
        if rk.wave_id() == 0:
            while flag[0] == 0:
                rk.op.fence()
        if rk.wave_id() == 1:
            flag[0] = 1

    with pytest.raises(ValueError, match="waits for what its own workgroup writes later"):
        kernel.build("gfx942")
