"""Within a workgroup, accesses take effect in program order."""

import re

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.devices import shuffled, skip_unless_served

THREADS = 256


def use_all_threads():
    rk.waves(THREADS // rk.target.wave_size)


def barriers(kernel, arch="gfx942", **constants):
    return len(re.findall(r"^ *sync", str(kernel.build(arch, **constants)), re.MULTILINE))


@rk.kernel
def increment(out):
    i = rk.grid(out.shape[0])
    out[i] += 1


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int8])
def test_a_single_element_is_updated_once(device, dtype):
    out = np.zeros(7, dtype)
    increment(out, device=shuffled(device))
    assert (out == 1).all()


@rk.kernel
def store_then_read(x, out):
    x.store(0, rk.full(1024, 7.0))
    out[rk.thread_id()] = x[1000]
    x[3] = 9.0
    out.store(512, x.load(0, 1024))


def test_elements_and_tiles_see_each_other(device):
    x, out = np.zeros(1024, np.float32), np.full(1536, 7, np.float32)
    store_then_read(x, out, device=shuffled(device))
    np.testing.assert_array_equal(out, np.where(np.arange(1536) == 515, 9, 7))


@rk.kernel
def overlapping_rounds(out, rounds: int):
    for i in range(rounds):
        out.store(i * 64, rk.full(256, 1.0) * i)


def test_the_last_round_of_a_loop_wins(device):
    out = np.zeros(448, np.float32)
    overlapping_rounds(out, 4, device=shuffled(device))
    np.testing.assert_array_equal(out, np.minimum(np.arange(448) // 64, 3))


@rk.kernel
def running_sum(x, n: int):
    for i in range(1, n):
        x[i] += x[i - 1]
    while x[0] < 5:
        x[0] += 2


def test_a_loop_over_single_elements_is_pythons(device):
    x = np.arange(40, dtype=np.int32)
    running_sum(x, 40, device=shuffled(device))
    np.testing.assert_array_equal(x, [6, *np.arange(40).cumsum()[1:]])


@rk.kernel
def mirror_in_branch(a, b, n: int):
    use_all_threads()
    t = rk.thread_id()
    if t < n:
        a[t] = t
        b[t] = a[n - 1 - t]
    else:
        b[t] = a[t - n] + 1000


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
def test_a_branch_on_the_thread_keeps_its_order(device, codegen):
    skip_unless_served(device, codegen)
    a, b = np.zeros((2, THREADS), np.int32)
    mirror_in_branch(a, b, 150, device=shuffled(device), codegen=codegen)
    np.testing.assert_array_equal(b, [*range(150)[::-1], *range(1000, 1106)])


@rk.kernel
def shift_left(x, n: int):
    use_all_threads()
    for i in range(rk.thread_id(), n, THREADS):
        x[i] = x[i + 1]


def test_a_loop_whose_length_depends_on_the_thread_keeps_its_order(device):
    x = np.arange(1000, dtype=np.int32)
    shift_left(x, 700, device=shuffled(device))
    np.testing.assert_array_equal(x, [*range(1, 701), *range(700, 1000)])


@rk.kernel
def by_turns(out, n: int):
    use_all_threads()
    if rk.wave_id() > 0:
        out[0] += 1
    left = n - rk.thread_id()
    while left > 0:
        out[1] += 1
        left -= 100
    if rk.wave_id() == 1:
        out.store(2, out.load(1, 4))


def test_the_threads_that_take_a_branch_update_an_element_once(device):
    out = np.zeros(6, np.int32)
    by_turns(out, 250, device=shuffled(device))
    assert out.tolist() == [1, 3, 3, 0, 0, 0]


@rk.kernel
def shifted_by_wave(counts, x, out):
    rk.waves(4)
    wave, lane = rk.wave_id(), rk.lane_id()
    for _ in range(counts[wave].load(0, 32).max()):
        x[wave, lane] = x[wave, lane + 1]
    out[wave, lane] = x[3 - wave, lane]


def test_a_waves_own_reduction_is_not_the_workgroups(device):
    counts = np.int32([[0], [5], [1], [3]]).repeat(32, 1)
    x, out = np.tile(np.arange(32, dtype=np.int32)[::-1], (4, 1)), np.zeros((4, 32), np.int32)
    expected = np.maximum(x - counts, 0)[::-1]
    shifted_by_wave(counts, x, out, device=shuffled(device))
    np.testing.assert_array_equal(out, expected)


@rk.kernel
def guarded_sum(x, out):
    t = rk.thread_id()
    out[t] = x.load(0, 256).sum() if t == 5 else t > 9 and x.load(0, 256).max()


def test_threads_that_skip_a_side_still_read_for_the_others(device):
    out = np.zeros(12, np.int32)
    guarded_sum(np.arange(256, dtype=np.int32), out, device=device)
    assert out.tolist() == [0, 0, 0, 0, 0, 32640, 0, 0, 0, 0, 255, 255]


@rk.kernel
def atomics_in_order(c, out):
    i = rk.arange(256)
    c.store(0, rk.full(256, 5))
    c.atomic_add(255 - i, i)
    c.atomic_max(i, rk.full(256, 100))
    c.atomic_exchange(127 - rk.arange(4), rk.full(4, 1))
    out.store(0, c.load(0, 256))


def test_atomics_take_their_place_among_other_accesses(device):
    c, out = np.zeros((2, 256), np.int32)
    atomics_in_order(c, out, device=shuffled(device))
    expected = np.maximum(260 - np.arange(256), 100)
    expected[124:128] = 1
    np.testing.assert_array_equal(out, expected)


@rk.kernel
def through_shared(x, out):
    staged = rk.shared(256, x.dtype)
    staged.store(x.load(0, 256))
    first = staged[200]
    if rk.thread_id() == 0:
        staged[130] = first
    out.store(0, staged.load())


def test_a_shared_tile_and_its_elements_see_each_other(device):
    x, out = np.arange(256, dtype=np.int32), np.zeros(256, np.int32)
    through_shared(x, out, device=shuffled(device))
    np.testing.assert_array_equal(out, np.where(x == 130, 200, x))


@rk.kernel
def counting_in_shared(out, n: int):
    count = rk.shared(1, rk.i32)
    count[0] = 0
    for _ in range(n):
        count[0] += 1
    out[rk.thread_id()] = count[0]


def test_a_shared_element_is_updated_once(device):
    out = np.zeros(128, np.int32)
    counting_in_shared(out, 3, device=shuffled(device))
    assert (out == 3).all()


@rk.kernel
def adding_the_match(x, out):
    if x[rk.thread_id()] == 7:
        out[0] += rk.thread_id()
    out[0] += x.load(0, 64).sum()


def test_a_condition_on_data_may_pick_the_thread_that_updates(device):
    out = np.zeros(1, np.int32)
    adding_the_match(np.arange(64, dtype=np.int32), out, device=shuffled(device))
    assert out[0] == 7 + 2016


@rk.kernel
def reverse(x, out, N: rk.Const[int] = 512):
    start = rk.grid(rk.cdiv(x.shape[0], N)) * N
    out[start + rk.arange(N)] = x[start + N - 1 - rk.arange(N)]


def test_two_arguments_may_be_one_array(device):
    x = np.arange(2048, dtype=np.int32)
    reverse(x, x, device=shuffled(device))
    np.testing.assert_array_equal(x, np.arange(2048).reshape(4, 512)[:, ::-1].ravel())


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x[:512], x[100:612]),
        lambda x: (x[100:612], x[:512]),
        lambda x: (x[:512], x[511::-1]),
        lambda x: (x[::2], x[:512]),
    ],
)
def test_the_arguments_of_one_workgroup_may_overlap_in_any_way(device, views):
    x, expected = np.arange(1024, dtype=np.int32), np.arange(1024)
    source, target = views(expected)
    target[:] = source[::-1].copy()
    reverse(*views(x), device=shuffled(device))
    np.testing.assert_array_equal(x, expected)


def test_workgroups_cannot_overwrite_what_others_read():
    x = np.arange(2048, dtype=np.int32)
    with pytest.raises(ValueError, match=r"out shares memory with x.* Pass a copy of x"):
        reverse(x[1:], x[:-1], device="emu:gfx942")


@rk.kernel
def add(x, y, out):
    for at in rk.tiles(out.shape, 1024):
        out.store(at, x.load(at, 1024) + y.load(at, 1024))


def test_only_an_overlap_that_needs_a_barrier_gets_other_code():
    x, y = np.zeros((2, 2048), np.float32)

    def spec(kernel, *arrays):
        return rocke.ops.explain(kernel, *arrays, arch="gfx942").specs[0][1]

    assert spec(add, x, y, x) == spec(add, x, x, x) == spec(add, x, x, y)
    assert spec(reverse, x, x) == spec(reverse, x, y).replace("out=f32:u:4", "out=f32:u:4:@0")


def own_element(x, y, n):
    i = rk.grid(n) * rk.thread_count() + rk.thread_id()
    if i < n:
        x[0, i] += 1
        x[0, i] *= 2


def grid_stride(x, y, n):
    for i in range(rk.grid(n) * 256 + rk.thread_id(), x.shape[1], n * 256):
        x[0, i] += y[0, i]


def counted_by_hand(x, y, n):
    i = rk.thread_id()
    while i < n:
        x[0, i] += 1
        i += 256 * n


def own_row(x, y, n):
    t = rk.thread_id()
    for j in range(1, y[0, t].to(rk.i32)):
        x[t, j] += x[t, j - 1]


def own_run(x, y, n):
    for j in range(4):
        x[0, rk.thread_id() * 4 + j] += 1


def row_of_a_wave(x, y, n):
    for row in range(rk.wave_id(), n, 4):
        x[row, rk.lane_id()] += 1


def flat_index(x, y, n):
    for i in range(rk.thread_id(), n, 256):
        x[i // x.shape[1], i % x.shape[1]] += 1


def one_thread(x, y, n):
    if rk.thread_id() == 0:
        for i in range(n):
            x[0, y[0, i].to(rk.i32)] += 1


def tile_by_tile(x, y, n):
    for i in range(n):
        x[0].store(i * 100, rk.full(100, 1.0))


def backwards(x, y, n):
    for i in range(n, 0, -64):
        x[0].store(i, rk.full(64, 1.0))


def in_place(x, y, n):
    for at in rk.tiles(x.shape, (32, 64), persistent=True):
        x.store(at, x.load(at, (32, 64)) * 2)


def small_persistent_tiles(x, y, n):
    for at in rk.tiles(x.shape, (4, 4), persistent=True):
        x.store(at, y.load(at, (4, 4)))


def counting(x, y, n):
    for i in range(n):
        x[0].atomic_add(y[i].load(0, 256).to(rk.i32), 1.0)


@pytest.mark.parametrize(
    "work",
    [
        own_element, grid_stride, counted_by_hand, own_row, own_run, row_of_a_wave, one_thread,
        tile_by_tile, backwards, in_place, small_persistent_tiles, counting, flat_index,
    ],
)  # fmt: skip
def test_accesses_that_cannot_meet_get_no_barrier(work):
    @rk.kernel
    def kernel(x, y, n: int):
        work(x, y, n)

    assert barriers(kernel) == 0


@rk.kernel
def scaled_in_place(x, n: int, SHIFT: rk.Const[int], SCHEDULE: rk.Const[str] = "double"):
    for step, tile in rk.pipeline(n, lambda i: x.window((i * 32, 0), (32, 64)), SCHEDULE):
        x.store((step * 32 + SHIFT, 0), tile * 2)


def test_a_pipeline_may_overwrite_what_it_has_read(device):
    x = np.arange(160 * 64, dtype=np.float32).reshape(160, 64)
    expected = np.vstack([2 * x[8:128], x[120:]])
    scaled_in_place(x, 4, -8, device=shuffled(device))
    np.testing.assert_array_equal(x, expected)


def test_a_pipeline_cannot_read_ahead_of_a_write():
    with pytest.raises(ValueError, match=r"test_order.py:\d+: this pipeline reads x ahead of time"):
        scaled_in_place.build("gfx942", SHIFT=8)
    with pytest.raises(ValueError, match="reads x ahead of time"):
        scaled_in_place.build("sm_90a", SHIFT=8, SCHEDULE="specialized", x="f32:nu:4:tma")


@rk.kernel
def product_then_more(a, b, c, THEN: rk.Const[str]):
    def windows(step):
        return a.window((0, step * 64), (64, 64)), b.window((step * 64, 0), (64, 64))

    sums = rk.zeros((64, 64))
    for _, left, right in rk.pipeline(2, windows, "specialized"):
        sums = rk.mma(left, right, sums)
    for i in range(2):
        c.store((i * (32 if THEN == "overlap" else 64), 0), sums + i)
    if THEN == "element":
        c[0, 0] = c[63, 63]


@pytest.mark.parametrize("width", [1, 2, 4])
def test_tma_stores_only_rows_that_end_on_16_bytes(width):
    forms = {"a": "f16:nu:8:tma", "b": "f16:nu:8:tma", "c": f"f32:nu:{width}:tma"}
    text = str(product_then_more.build("sm_90a", THEN="nothing", **forms))
    assert ("tma_store " in text) == (width == 4)


@pytest.mark.parametrize("then", ["nothing", "overlap", "element"])
def test_a_store_by_tma_meets_no_other_access(device, then):
    forms = {"a": "f16:nu:8:tma", "b": "f16:nu:8:tma", "c": "f32:nu:4:tma"}
    text = str(product_then_more.build("sm_90a", THEN=then, **forms))
    assert ("tma_store " in text) == (then == "nothing")
    if rocke.device(device).arch != "sm_90a":
        return
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 128, 128)).astype(np.float16)
    c, expected = np.zeros((2, 128, 64), np.float32)
    product_then_more(a, b, c, then, device=device)
    expected[:64] = product = np.float32(a[:64]) @ np.float32(b[:, :64])
    expected[32 if then == "overlap" else 64 :][:64] = product + 1
    expected[0, 0] = expected[63, 63] if then == "element" else expected[0, 0]
    np.testing.assert_array_equal(c, expected)


@rk.kernel
def in_two_roles(a, b):
    rk.waves(2)
    if rk.wave_id() == 1:
        rk.sync()
        b[rk.lane_id()] = a[rk.lane_id()]
    else:
        a[rk.lane_id()] = 3
        rk.sync()


def test_waves_that_meet_at_the_authors_barriers_are_left_to_them(device):
    a, b = np.zeros((2, 32), np.int32)
    in_two_roles(a, b, device=shuffled(device))
    assert (b == 3).all()
    assert barriers(in_two_roles, a="i32:u:4", b="i32:u:4") == 2


@rk.kernel
def past_the_end(out, i: int, j: int):
    first, second = rk.shared((4, 8), rk.i32, swizzle=False), rk.shared(64, rk.i32)
    second[rk.thread_id() % 64] = 1
    first[i, j] = 2
    rk.sync()
    out[0] = second[0]


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
@pytest.mark.parametrize("at", [(4, 0), (0, 8), (1, -1)])
def test_an_index_cannot_run_into_another_row_or_buffer(at, codegen):
    out = np.zeros(1, np.int32)
    past_the_end(out, 3, 7, device="emu:gfx942", codegen=codegen)
    assert out[0] == 1
    with pytest.raises(rocke.KernelFault, match="LDS") as caught:
        past_the_end(out, *at, device="emu:gfx942", codegen=codegen)
    assert caught.value.kind == "out-of-bounds"


@rk.kernel
def nested_waits(a, b):
    rk.waves(4)
    t = rk.thread_id()
    outer = t % 2 + 1
    while outer > 0:
        inner = t % 2 + 1
        while inner > 0:
            a[t * 2] = a[t + 131] + 1
            b[67] += 3
            b[t] = t
            inner -= 1
        outer -= 1


def test_a_barrier_waits_for_the_stores_of_the_round_before(device):
    """LLVM 22 drops the wait of this loop's first barrier on RDNA, unless it is explicit."""
    a, b = np.zeros((2, 1024), np.int32)
    nested_waits(a, b, device=shuffled(device))
    assert b[67] == 67
