"""In a program that names no thread, an atomic on one element happens once for the workgroup."""

import numpy as np
import pytest

import rocke
import rocke.lang as rk


def whole(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
def test_each_workgroup_adds_its_sum_once(device, codegen):
    if codegen == "direct" and "gfx" not in str(device):
        pytest.skip("the direct path is for AMD")

    @rk.kernel
    def totals(x, out):
        for at in rk.tiles(x.shape, 512):
            tile = x.load(at, 512)
            out.atomic_add(0, tile.sum())
            out.atomic_max(1, tile.max() + at)
            out.atomic_add(2, 1, mask=at > 0)

    x, out = whole(1500), np.zeros(3, np.float32)
    totals(x, out, device=device, codegen=codegen)
    assert out.tolist() == [x.sum(), 1027, 2]


def test_an_old_value_that_is_not_used_costs_no_barrier():
    @rk.kernel
    def count(out: rk.Tensor[rk.i32, 1], n: int):
        for i in range(n):
            out.atomic_add(0, i)

    assert "sync" not in rocke.print_ir(count.build("gfx942"))


def test_tickets_place_tiles(device):
    @rk.kernel
    def queue(x, out, counter):
        rk.grid(3)
        i = counter.atomic_add(0, 1)
        while i < x.shape[0]:
            out[i].store(0, out[i].load(0, 512) + x[i].load(0, 512))
            i = counter.atomic_add(0, 1)

    x, out, counter = whole((7, 512)), np.ones((7, 512), np.float32), np.zeros(1, np.int32)
    queue(x, out, counter, device=device)
    np.testing.assert_array_equal(out, x + 1)
    assert counter[0] == 7 + 3


@pytest.mark.parametrize("by_store", [False, True])
def test_a_lock_orders_the_accesses_of_all_threads(device, by_store):
    @rk.kernel
    def split_k(a, b, c, locks):
        sums = rk.zeros((128, 64))
        for k in range(rk.grid(3) * 64, a.shape[1], 192):
            sums = rk.mma(a.load((0, k), (128, 64)), b.load((k, 0), (64, 64)), sums)
        while locks.atomic_cas(0, 0, 1, order="acquire") != 0:
            pass
        c.store((0, 0), c.load((0, 0), (128, 64)) + sums)
        if by_store:
            locks.atomic_store(0, 0, order="release")
        else:
            locks.atomic_exchange(0, 0, order="release")

    a, b = whole((128, 320), np.float16), whole((320, 64), np.float16)
    c, locks = np.zeros((128, 64), np.float32), np.zeros(1, np.int32)
    split_k(a, b, c, locks, device=device)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b)
    assert locks[0] == 0


def test_the_last_workgroup_sees_what_the_others_wrote(device):
    @rk.kernel
    def total(x, parts, out, done):
        i = rk.grid(4)
        parts[i].store(0, x[i].load(0, 512) * 2)
        if done.atomic_add(0, 1, order="acq_rel") == 3:
            out.store(0, parts.load((0, 0), (4, 512)).sum(axis=0))

    x, out = whole((4, 512)), np.zeros(512, np.float32)
    total(x, np.zeros_like(x), out, np.zeros(1, np.int32), device=device)
    np.testing.assert_array_equal(out, 2 * x.sum(axis=0))


def test_it_keeps_its_place_among_a_workgroups_accesses(device):
    @rk.kernel
    def ordered(x, out):
        x.store(0, rk.arange(512))
        x.atomic_add(300, 5)
        counts = rk.shared(512, rk.i32)
        counts.store(x.load(0, 512))
        old = counts.atomic_exchange(400, 7)
        counts.atomic_add(200, 1)
        out.store(0, counts.load() + old)

    x, out = np.zeros((2, 512), np.int32)
    ordered(x, out, device=device)
    expected = np.arange(512)
    expected[[200, 300, 400]] = 201, 305, 7
    np.testing.assert_array_equal(out, expected + 400)


def test_a_program_that_names_threads_has_an_atomic_for_each(device):
    @rk.kernel
    def count(out):
        if rk.thread_id() < 5:
            out.atomic_add(0, 1)

    out = np.zeros(1, np.int32)
    count(out, device=device)
    assert out[0] == 5


def test_a_lock_after_a_loop_leaves_its_copies_to_other_waves():
    @rk.kernel
    def locked(a, b, c, locks):
        sums = rk.zeros((128, 128))
        for k in range(0, a.shape[1], 64):
            sums = rk.mma(a.load((0, k), (128, 64)), b.load((k, 0), (64, 128)), sums)
        while locks.atomic_cas(0, 0, 1, order="acquire") != 0:
            pass
        c.store((0, 0), c.load((0, 0), (128, 128)) + sums)
        locks.atomic_exchange(0, 0, order="release")

    (a, b, c), locks = np.zeros((3, 128, 128), np.float16), np.zeros(1, np.int32)
    plan = rocke.ops.explain(locked, a, b, c, locks, arch="sm_90a")
    assert "schedule=specialized" in plan.explanation
