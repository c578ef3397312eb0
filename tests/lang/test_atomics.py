"""Atomics of every type, on tensors and shared buffers."""

import re

import ml_dtypes
import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.devices import shuffled, skip_unless_served
from rocke.recipes import Recipe, load

BF16 = ml_dtypes.bfloat16
UFUNCS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@pytest.fixture(params=["llvm", "direct"])
def on(request, device):
    skip_unless_served(device, request.param)
    return {"device": shuffled(device), "codegen": request.param}


def same_bits(a, b):
    np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def updates_of(x):
    return (x.atomic_add, x.atomic_min, x.atomic_max, x.atomic_and, x.atomic_or, x.atomic_xor)


@rk.kernel
def every_update(index, values, out, through_lds, COUNT: rk.Const[int]):
    start = rk.grid(2) * 96
    i, v = index.load(start, 96), values.load(start, 96)
    for row in rk.unroll(range(COUNT)):
        updates_of(out[row])[row](i, v, mask=i != 3)
    if start == 0:
        bins = rk.shared((COUNT, 8), values.dtype)
        bins.store(through_lds.load((0, 0), (COUNT, 8)))
        for row in rk.unroll(range(COUNT)):
            updates_of(bins)[row]((row, i), v, mask=i != 3)
        through_lds.store((0, 0), bins.load())


@pytest.mark.parametrize(
    "dtype",
    [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.float16, BF16, np.float32, np.float64],
)
def test_updates_are_those_of_numpy(on, dtype):
    rng = np.random.default_rng(0)
    whole = np.issubdtype(dtype, np.integer)
    ufuncs = list(UFUNCS.values())[: 6 if whole else 3]
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if whole else (-8, 8)
    index = rng.integers(-1, 10, 192, np.int32)
    values = rng.integers(low, high, 192).astype(dtype)
    before = rng.integers(low, high, (len(ufuncs), 8)).astype(dtype)
    out, through_lds = before.copy(), before.copy()
    every_update(index, values, out, through_lds, len(ufuncs), **on)
    for got, count in [(out, 192), (through_lds, 96)]:
        expected = before.copy()
        kept = (index >= 0) & (index < 8) & (index != 3) & (np.arange(192) < count)
        for row, ufunc in zip(expected, ufuncs, strict=True):
            ufunc.at(row, index[kept], values[kept])
        np.testing.assert_array_equal(got, expected)


@rk.kernel
def extremes(values, largest, least):
    i = rk.arange(16)
    largest.atomic_max(i, values.load(0, 16))
    least.atomic_min(i, values.load(0, 16))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_max_and_min_skip_nan_and_put_negative_zero_first(device, dtype):
    nan, inf = np.nan, np.inf
    before = np.array([0.0, -0.0, 1, -1, 1, -1, -inf, inf], dtype)
    values = np.array([-0.0, 0.0, nan, nan, -nan, -nan, -2, -2], dtype)
    largest, least = before.copy(), before.copy()
    extremes(values, largest, least, device=device)
    same_bits(largest, np.array([0.0, 0.0, 1, -1, 1, -1, -2, inf], dtype))
    same_bits(least, np.array([-0.0, -0.0, 1, -1, 1, -1, -inf, -2], dtype))


@rk.kernel
def split_k(a, b, c, ROW: rk.Const[int] = 0, COLUMN: rk.Const[int] = 0):
    k = rk.grid(2) * 32
    sums = a.load((0, k), (64, 32)) @ b.load((k, 0), (32, 32))
    c.atomic_add((ROW + rk.arange(64)[:, None], COLUMN + rk.arange(32)), sums)


@pytest.mark.parametrize(
    ("dtype", "shape", "at", "order"),
    [
        (np.float32, (61, 28), (0, 0), "C"),
        (np.float32, (64, 33), (-2, -3), "C"),
        (np.float32, (60, 32), (0, 0), "F"),
        (np.float16, (61, 30), (1, 0), "C"),
        (BF16, (64, 32), (0, 0), "C"),
        (BF16, (64, 32), (0, 1), "C"),
    ],
)
def test_a_product_is_added_to_a_tensor(on, dtype, shape, at, order):
    rng = np.random.default_rng(1)
    a, b = rng.integers(-1, 2, (64, 64)), rng.integers(-1, 2, (64, 32))
    c = np.ones(shape, dtype, order)
    split_k(a.astype(np.float16), b.astype(np.float16), c, *at, **on)
    whole = np.ones((80, 48))
    whole[8 + at[0] :, 8 + at[1] :][:64, :32] += a @ b
    np.testing.assert_array_equal(c, whole[8:, 8:][: shape[0], : shape[1]])


def test_adds_are_as_wide_as_the_target_has_them():
    def ops(arch, c):
        return str(split_k.build(arch, a="f16:nu:8", b="f16:nu:8", c=c))

    assert "global_add" in ops("sm_90a", "f32:nu:4")
    assert "atomic_fadd" not in ops("sm_90a", "f32:nu:4")
    assert "global_add" not in ops("sm_90a", "f32:nu:2")
    assert "atomic_cas" not in ops("gfx942", "f16:nu:2")
    rocke.compile_kernel(split_k.build("sm_90a", a="f16:nu:8", b="f16:nu:8", c="bf16:nu:2"))


@rk.kernel
def add_to_odd(x):
    i = rk.arange(512)
    x.atomic_add(i, 1.0, mask=i % 2 == 1)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_a_lone_half_leaves_its_neighbours_bits(on, dtype):
    x = np.ones(10, dtype)
    x.view(np.uint16)[::2] = [0x8000, 0x7FFF, 0x7F81, 0x7C01, 1]
    expected = x.copy()
    expected[1::2] = 2
    add_to_odd(x, **on)
    same_bits(x, expected)


@rk.kernel
def tickets(counters, out, N: rk.Const[int]):
    i = rk.arange(N)
    old = counters.atomic_add(i, i + 1)
    # Every copy of an element is stored by a thread of its own.
    out.store((0, 0), old[None, :] + rk.zeros((16, N), counters.dtype))


@pytest.mark.parametrize(
    ("dtype", "n"), [(np.int32, 6), (np.int64, 20), (np.float16, 12), (np.float32, 1024)]
)
def test_all_copies_of_an_element_get_its_old_value(on, dtype, n):
    before = np.arange(n).astype(dtype) * 2 + 5
    counters, out = before.copy(), np.zeros((16, n), dtype)
    tickets(counters, out, n, **on)
    np.testing.assert_array_equal(counters, before + np.arange(n) + 1)
    np.testing.assert_array_equal(out, np.tile(before, (16, 1)))


def test_old_values_cost_nothing_unless_they_are_used():
    @rk.kernel
    def kernel(x: rk.Tensor[rk.i32, 1], out: rk.Tensor[rk.i32, 1], USE: rk.Const[bool]):
        old = x.atomic_add(rk.arange(6), 1)
        if USE:
            out.store(0, old)

    assert "sync" not in str(kernel.build("gfx942", USE=False))
    assert "sync" in str(kernel.build("gfx942", USE=True))


@rk.kernel
def swaps(x, expected, out):
    i = rk.arange(8)
    out[0].store(0, x.atomic_cas(i, expected.load(0, 8), 7))
    out[1].store(0, x.atomic_exchange(7 - i, 3, mask=i < 2))
    x.atomic_store(i, 4, mask=i == 2)
    out[2].store(0, x.atomic_load(i))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_swaps_compare_bits_and_keep_program_order(on, dtype):
    before = np.array([0.0, np.nan, 1, 2, -0.0, 5, 6, 8], dtype)
    expected = np.array([-0.0, np.nan, 1, 1, -0.0, 0, 6, 0], dtype)
    x, out = before.copy(), np.ones((3, 8), dtype)
    swaps(x, expected, out, **on)
    same_bits(out[0], before)
    assert out[1:].tolist() == [[8, 7, 0, 0, 0, 0, 0, 0], [0, 7, 4, 2, 7, 5, 3, 3]]


@rk.kernel
def under_a_lock(x, lock, out):
    part = x.load(rk.grid(4) * 512, 512)
    if rk.thread_id() == 0:
        while lock.atomic_cas(0, 0, 1, order="acquire") != 0:
            pass
    out.store(0, out.load(0, 512) + part)
    lock.atomic_store(0, 0, mask=rk.thread_id() == 0, order="release")


def test_a_lock_needs_only_orders(on):
    x, out = np.arange(4 * 512, dtype=np.int32), np.zeros(512, np.int32)
    under_a_lock(x, np.zeros(1, np.int32), out, **on)
    np.testing.assert_array_equal(out, x.reshape(4, 512).sum(0))


@rk.kernel
def message(x, flag, out, ALL: rk.Const[bool], ORDER: rk.Const[str] = "acquire"):
    if rk.grid(2) == 0:
        x.store(0, rk.arange(512))
        if rk.thread_id() == 0:
            flag.atomic_add(0, 1, order="release")
    else:
        if ALL or rk.thread_id() == 0:
            while flag.atomic_load(0, order=ORDER) == 0:
                pass
        out.store(0, x.load(0, 512))


@pytest.mark.parametrize("everyone", [False, True])
def test_an_acquire_sees_what_came_before_a_release(on, everyone):
    x, out = np.zeros((2, 512), np.int32)
    message(x, np.zeros(1, np.int32), out, everyone, **on)
    np.testing.assert_array_equal(out, np.arange(512))


def test_a_relaxed_load_orders_nothing():
    x, out = np.zeros((2, 512), np.int32)
    with pytest.raises(Exception, match="race"):
        message(x, np.zeros(1, np.int32), out, True, "relaxed", device="emu:gfx942")


@rk.kernel
def inserting(keys, table):
    for i in range(rk.thread_id(), len(keys), rk.thread_count()):
        slot = keys[i] % len(table)
        while table.atomic_cas(slot, 0, keys[i]) != 0:
            slot = (slot + 1) % len(table)


def test_a_hash_table_is_filled_by_swaps(device):
    keys, table = np.random.default_rng(2).integers(1, 10**5, 300, np.int32), np.zeros(512, "i4")
    inserting(keys, table, device=shuffled(device))
    assert sorted(table[table > 0]) == sorted(keys)


@rk.kernel
def histogram(x, out):
    counts = rk.shared(100, rk.i32)
    counts.store(rk.zeros(100, rk.i32))
    for start in range(rk.grid(2) * 1024, len(x), 2048):
        counts.atomic_add(x.load(start, 1024, fill=-1), 1)
    out.atomic_add(rk.arange(100), counts.load())


def test_a_histogram_in_lds_has_no_barrier_in_its_loop(on):
    x, out = np.random.default_rng(3).integers(0, 100, 5000, np.int32), np.zeros(100, np.int32)
    histogram(x, out, **on)
    np.testing.assert_array_equal(out, np.bincount(x))
    ops = str(histogram.build("gfx942", x="i32:u:4", out="i32:u:4"))
    assert len(re.findall(r"^ *sync", ops, re.MULTILINE)) == 2


@pytest.mark.parametrize(
    ("form", "work", "message"),
    [
        ("f16:u:1", lambda x, i: x.atomic_add(i, 1), "may reach outside the tensor"),
        ("i8:u:2", lambda x, i: x.atomic_or(i, 1), "multiples of 4 elements"),
        ("f32:u:4", lambda x, i: x.atomic_xor(i, 1), "works on integers"),
        ("fp8e4m3:u:4", lambda x, i: x.atomic_max(i, 1), "has no arithmetic"),
        ("i32:u:4", lambda x, i: x.atomic_load(i, order="release"), "one of relaxed, acquire, not"),
        ("i32:u:4", lambda x, i: x.atomic_add(i, 1, scope="system"), "workgroup or gpu"),
        (
            "i32:u:4",
            lambda x, i: rk.shared(8, rk.i32).atomic_or(i, 1, scope="gpu"),
            "cannot be gpu",
        ),
        ("i32:u:4", lambda x, i: x.atomic_add(0, 1, mask=i < 3), "more elements than this index"),
        ("f16:u:2", lambda x, i: x.atomic_add(0, rk.wave_id()), "every thread would do this"),
        ("f32:u:4", lambda x, i: x.atomic_max(0, rk.wave_id()), "every thread would do this"),
    ],
)
def test_what_cannot_be_done_is_refused(form, work, message):
    @rk.kernel
    def kernel(x):
        work(x, rk.arange(8))

    with pytest.raises((TypeError, ValueError), match=rf"test_atomics.py:\d+: .*{message}"):
        kernel.build("gfx942", x=form)


@rk.kernel
def three_axes(x, out):
    planes, rows = rk.arange(3)[:, None, None], rk.arange(4)[:, None]
    columns = rk.arange(8)
    old = x.atomic_add((planes, rows, columns), planes * 10 + columns, mask=rows != 1)
    out[planes, rows, columns] = old + x[planes, 0, columns]


def test_indices_of_three_axes_broadcast(device):
    before = np.arange(96, dtype=np.float32).reshape(3, 4, 8)
    x, out = before.copy(), np.zeros_like(before)
    three_axes(x, out, device=shuffled(device))
    planes, rows, columns = np.ogrid[:3, :4, :8]
    np.testing.assert_array_equal(x, before + (planes * 10 + columns) * (rows != 1))
    np.testing.assert_array_equal(out, before * (rows != 1) + x[:, :1])


@rk.kernel
def after_a_pipeline(a, b, c, seen, SCHEDULE: rk.Const[str] = "double"):
    def windows(step):
        return a.window((0, step * 64), (128, 64)), b.window((step * 64, 0), (64, 64))

    sums = rk.zeros((128, 64))
    for _, x, y in rk.pipeline(2, windows, SCHEDULE):
        sums = rk.mma(x, y, sums)
    c.atomic_add((rk.arange(128)[:, None], rk.arange(64)), sums)
    counts = rk.shared(8, rk.i32)
    counts[rk.arange(8)] = 0
    counts.atomic_add(rk.arange(64) % 8, 1)
    old = seen.atomic_exchange(rk.arange(8), counts[7 - rk.arange(8)], order="acq_rel")
    seen.atomic_add(8 + rk.arange(8), old + seen.atomic_load(0))


def test_atomics_follow_a_pipeline_and_replay_from_a_recipe(device):
    schedule = "specialized" if rocke.device(device).arch == "sm_90a" else "double"
    a, c, seen = np.ones((128, 128), "f2"), np.ones((128, 64), "f4"), np.ones(16, "i4")
    after_a_pipeline(a, a[:, :64].copy(), c, seen, schedule, device=device)
    assert (c == 129).all()
    assert seen.tolist() == [8] * 8 + [10] * 8
    forms = {"a": "f16:nu:8:tma", "b": "f16:nu:8:tma", "c": "f32:nu:4", "seen": "i32:u:4"}
    recipe = load(Recipe.of(after_a_pipeline, **forms).to_cbor())
    assert "red.global.add.v4" in recipe.lower("sm_90a", SCHEDULE="specialized", **forms)


@rk.kernel
def unsigned(values, out, DTYPE: rk.Const[str]):
    v = values.load(0, 8).to(DTYPE)
    largest = rk.shared(4, DTYPE)
    largest.store(rk.full(4, 1, DTYPE))
    old = largest.atomic_max(rk.arange(4), v[:4])
    largest.atomic_max(rk.arange(4), v[4:])
    halves = largest[rk.arange(4).to(rk.u32)] // 2 + (largest.load() > old) + (largest[0] > 1)
    out.store(4, out.atomic_max(rk.arange(4), halves * 2) // 2)


@pytest.mark.parametrize("dtype", ["u8", "u32", "u64"])
def test_unsigned_buffers_and_tensors_keep_their_sign(on, dtype):
    kind = np.dtype(f"u{int(dtype[1:]) // 8}")
    top = np.iinfo(kind).max
    values, out = np.array([top - 9, 0, 4, 0, 7, top - 5, 2, 0], kind), np.zeros(8, kind)
    out[2] = top - 1
    unsigned(values, out, dtype, **on)
    assert out.tolist() == [top - 5, top - 1, top - 1, 2, 0, 0, top // 2, 0]
