"""Plain loops around products, whose loads the compiler brings to LDS ahead of time."""

import re

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.arrays import nans
from helpers.devices import shuffled, skip_unless_served


def whole(shape, seed=0, dtype=np.float16):
    """Small integers, whose products and sums are exact."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@rk.kernel
def gemm(
    a: rk.Tensor[2],
    b: rk.Tensor[2],
    c: rk.Tensor[2],
    M: rk.Const[int] = 128,
    N: rk.Const[int] = 64,
    K: rk.Const[int] = 64,
    STAGES: rk.Const[int] = -1,
    ORDER: rk.Const[str] = "up",
):
    if STAGES >= 0:
        rk.stages(STAGES)
    for row, column in rk.tiles(c.shape, (M, N), persistent=ORDER == "counted"):
        sums, at, rounds = rk.zeros((M, N)), 0, rk.cdiv(a.shape[1], K)
        if ORDER == "up":
            steps = range(0, a.shape[1], K)
        elif ORDER == "reversed":
            steps = reversed(range(0, a.shape[1], K))
        elif ORDER == "down":
            steps = range(rounds * K - K, -1, -K)
        else:
            steps = range(rounds)
        for step in steps:
            k = at if ORDER == "counted" else step
            sums = rk.mma(a.load((row, k), (M, K)), b.load((k, column), (K, N)), sums)
            at += K
        c.store((row, column), sums)


def ir_of(kernel, arch, **constants):
    return rocke.print_ir(kernel.build(arch, **constants))


HALVES = {"a": "f16:nu:8:tma", "b": "f16:nu:8:tma", "c": "f32:nu:4:tma"}


@pytest.mark.parametrize("order", ["up", "reversed", "down", "counted"])
@pytest.mark.parametrize("depth", [0, 40, 328])
def test_a_staged_loop_takes_any_range(device, order, depth):
    a, b, c = whole((150, depth)), whole((depth, 72), 1), nans((150, 72), np.float32)
    gemm(a, b, c, STAGES=2, ORDER=order, device=shuffled(device))
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize(
    ("tile", "stages", "layout", "depth"),
    [
        ((256, 128, 64), -1, "CF", 200),
        ((128, 256, 32), -1, "FC", 200),
        ((192, 80, 48), -1, "CC", 200),
        ((64, 64, 32), 3, "FF", 200),
        ((64, 64, 64), 1, "CF", 131),
        ((16, 128, 64), -1, "CF", 200),
        ((64, 64, 32), 0, "CC", 200),
    ],
)
def test_tiles_stages_and_strides_leave_the_product_as_it_is(device, tile, stages, layout, depth):
    a = np.asarray(whole((264, depth)), order=layout[0])
    b = np.asarray(whole((depth, 136), 1), order=layout[1])
    c = nans((264, 136), np.float32)
    gemm(a, b, c, *tile, stages, device=shuffled(device))
    np.testing.assert_array_equal(c, product(a, b))


def test_the_direct_code_generator_takes_a_staged_loop(device):
    skip_unless_served(device, "direct")
    a, b, c = whole((70, 136)), whole((136, 72), 1), nans((70, 72), np.float32)
    gemm(a, b, c, 64, 64, 32, device=device, codegen="direct")
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize(
    ("arch", "means"),
    [
        ("sm_90a", ["tma_load", "wgmma_f16", "registers_acquire"]),
        ("gfx950", ["buffer_to_lds_16", "lds_load_transposed", "set_priority"]),
        ("gfx942", ["set_priority"]),
    ],
)
def test_each_target_uses_its_best_means(arch, means):
    staged, plain = (ir_of(gemm, arch, M=256, N=128, STAGES=n, **HALVES) for n in (-1, 0))
    assert all(op in staged and op not in plain for op in means)


def test_a_tensor_that_tma_cannot_address_is_copied_asynchronously():
    text = ir_of(gemm, "sm_90a", **HALVES | {"a": "f16:nu:2"})
    assert "copy_async" in text and "wgmma_f16" in text and "tma_load" not in text


def test_stages_that_do_not_fit_are_refused_at_the_loop():
    with pytest.raises(ValueError, match=r"with 3 stages .* 73728 bytes.*\n *for step in steps"):
        gemm.build("gfx942", STAGES=3, **HALVES)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_waves_are_chosen_so_that_a_large_tile_does_not_spill(arch):
    small, large = (gemm.build(arch, M=n, N=n, K=32, **HALVES) for n in (64, 256))
    assert small.block_size < large.block_size
    assert (
        rocke.analyze_hsaco(rocke.compile_kernel(large, arch=arch).hsaco).resources.scratch_bytes
        == 0
    )


def test_a_kernel_that_names_its_threads_keeps_four_waves():
    @rk.kernel
    def wide(x: rk.Tensor[1], NAMED: rk.Const[bool]):
        x.store(0, x.load(0, 32768) + (rk.thread_count() if NAMED else 0))

    @rk.kernel
    def free(x: rk.Tensor[1]):
        x.store(0, x.load(0, 32768) + 1)

    assert wide.build("gfx942", NAMED=True).block_size == 256
    assert free.build("gfx942").block_size == 1024


def test_a_loop_reads_what_its_earlier_rounds_wrote(device):
    @rk.kernel
    def powers(m: rk.Tensor[2], x: rk.Tensor[3]):
        for i in range(x.shape[0] - 1):
            x[i + 1].store((0, 0), x[i].load((0, 0), (64, 64)) @ m.load((0, 0), (64, 64)))

    m = np.eye(64, dtype=np.float16)[np.random.default_rng(0).permutation(64)]
    x = whole((5, 64, 64))
    powers(m, x, device=shuffled(device))
    np.testing.assert_array_equal(x[4], x[0] @ np.linalg.matrix_power(m, 4))


def test_a_load_whose_place_comes_of_a_product_waits_for_it(device):
    @rk.kernel
    def chase(a: rk.Tensor[3], b: rk.Tensor[3], out: rk.Tensor[2]):
        sums, page = rk.zeros((64, 64)), 0
        for i in range(b.shape[0]):
            sums += a[page].load((0, 0), (64, 32)) @ b[i].load((0, 0), (32, 64))
            page = sums.max().to(rk.i32) % 3
        out.store((0, 0), sums)

    a, b, out = whole((3, 64, 32)), whole((6, 32, 64), 1), nans((64, 64), np.float32)
    chase(a, b, out, device=shuffled(device))
    sums = np.zeros((64, 64))
    for each in b:
        sums += product(a[int(sums.max()) % 3], each)
    np.testing.assert_array_equal(out, sums)


def test_pages_scales_and_computed_operands_share_a_loop(device):
    @rk.kernel
    def paged(a: rk.Tensor[2], pages: rk.Tensor[3], table, scales, out: rk.Tensor[2]):
        sums = rk.zeros((128, 64))
        for i in range(table[0], table.shape[0]):
            weights = (pages[table[i]].load((0, 0), (64, 64)) - 3).to(rk.f16)
            part = a.load((0, i * 64), (128, 64)) @ weights
            sums += part * scales.load((0, i), (128, 1)) * scales[0, i]
        out.store((0, 0), sums)

    a, scales = whole((100, 384)), whole((100, 6), 1, np.float32)
    pages, table = (whole((4, 64, 64), 2) + 3).astype(np.uint8), np.int32([1, 3, -1, 0, 9, 2])
    out = nans((100, 64), np.float32)
    paged(a, pages, table, scales, out, device=shuffled(device))
    weights = [pages[p] - 3.0 if 0 <= p < 4 else np.full((64, 64), -3.0) for p in table]
    parts = [
        product(a[:, i * 64 :][:, :64], weights[i]) * scales[:, [i]] * scales[0, i]
        for i in range(1, 6)
    ]
    np.testing.assert_array_equal(out, sum(parts))


@pytest.mark.parametrize("second", [32, 64])
def test_two_loops_share_a_tile_from_before_them(device, second):
    @rk.kernel
    def twice(q: rk.Tensor[2], k: rk.Tensor[2], out: rk.Tensor[2], SECOND: rk.Const[int]):
        query, sums = q.load((0, 0), (128, 80)), rk.zeros((128, 80))
        for first, end, keys in ((0, 192, 64), (192, k.shape[0], SECOND)):
            for at in range(first, end, keys):
                key = k.load((at, 0), (keys, 80))
                sums = rk.mma((query @ key.T).to(rk.f16), key, sums)
        out.store((0, 0), sums)

    q, k, out = whole((120, 80)), whole((300, 80), 1), nans((120, 80), np.float32)
    twice(q, k, out, second, device=shuffled(device))
    np.testing.assert_array_equal(out, product(product(q, k.T), k))


@rk.kernel
def gathered(a: rk.Tensor[2], b: rk.Tensor[2], picks: rk.Tensor[1], c: rk.Tensor[2]):
    rows, sums = picks.load(0, 128)[:, None], rk.zeros((128, 64))
    for k in range(0, a.shape[1], 64):
        sums = rk.mma(a[rows, k + rk.arange(64)], b.load((k, 0), (64, 64)), sums)
    c[rows, rk.arange(64)] = sums


def test_gathered_rows_feed_a_staged_loop(device):
    a, b, c = whole((300, 200)), whole((200, 56), 1), nans((300, 56), np.float32)
    picks = (np.random.default_rng(0).permutation(320)[:128] - 10).astype(np.int32)
    gathered(a, b, picks, c, device=shuffled(device))
    wanted, inside = nans(c.shape, np.float32), picks[(picks >= 0) & (picks < 300)]
    wanted[inside] = product(a[inside], b)
    np.testing.assert_array_equal(c, wanted)
    text = ir_of(gathered, "sm_90a", **HALVES, picks="i32:u:4")
    assert "copy_async" in text and "wgmma_f16" in text


def test_rows_that_each_round_looks_up_are_staged(device):
    @rk.kernel
    def tokens(q: rk.Tensor[2], cache: rk.Tensor[4], table: rk.Tensor[1], out: rk.Tensor[2]):
        rk.stages(2)
        query, sums = q.load((0, 0), (16, 64)), rk.zeros((16, 64))
        for at in range(0, table.shape[0] * 4, 32):
            token = at + rk.arange(32)[:, None]
            key = cache[table[token // 4], token % 4, 1, rk.arange(64)]
            sums = rk.mma((query @ key.T).to(rk.f16), key, sums)
        out.store((0, 0), sums)

    q, cache, out = whole((16, 64)), whole((30, 4, 2, 64), 1), nans((16, 64), np.float32)
    table = np.random.default_rng(0).permutation(30)[:24].astype(np.int32)
    tokens(q, cache, table, out, device=shuffled(device))
    keys = cache[table, :, 1].reshape(-1, 64)
    np.testing.assert_array_equal(out, product(product(q, keys.T), keys))


def test_a_window_of_gathered_rows_feeds_the_authors_own_pipeline(device):
    @rk.kernel
    def by_hand(a: rk.Tensor[2], b: rk.Tensor[2], picks: rk.Tensor[1], c: rk.Tensor[2]):
        rows, sums = picks.load(0, 64), rk.zeros((64, 64))

        def windows(step):
            return a.window((rows, step * 32), (64, 32)), b.window((step * 32, 0), (32, 64))

        for _, left, right in rk.pipeline(rk.cdiv(a.shape[1], 32), windows):
            sums = rk.mma(left, right, sums)
        c.store((0, 0), sums)

    a, b, c = whole((90, 104)), whole((104, 64), 1), nans((64, 64), np.float32)
    picks = np.random.default_rng(0).integers(0, 90, 64)
    by_hand(a, b, picks, c, device=shuffled(device))
    np.testing.assert_array_equal(c, product(a[picks], b))


@rk.kernel
def chained(q: rk.Tensor[2], k: rk.Tensor[2], v: rk.Tensor[2], out, THEN: rk.Const[str]):
    for row, _ in rk.tiles(q.shape, (128, 64), persistent=True):
        query, sums, seen = q.load((row, 0), (128, 64)), rk.zeros((128, 64)), rk.zeros((128, 64))
        for at in range(0, k.shape[0], 64):
            if THEN == "before":
                seen += sums
            weights = rk.maximum(query @ k.load((at, 0), (64, 64)).T, 0).to(rk.f16)
            value = v.load((at, 0), (64, 64))
            if THEN == "between":
                seen += sums + value[:1]
            sums = rk.mma(weights, value, -sums)
            if THEN == "after":
                seen += sums
        out.store((row, 0), sums + seen)


@pytest.mark.parametrize("keys", [0, 64, 128, 448])
@pytest.mark.parametrize("then", ["nothing", "before", "between", "after"])
def test_a_product_that_is_put_off_is_there_when_it_is_read(device, keys, then):
    q, k, v = whole((130, 64)), whole((keys, 64), 1), whole((keys, 64), 2)
    out = nans((130, 64), np.float32)
    chained(q, k, v, out, then, device=shuffled(device))
    sums, seen = np.zeros((2, 130, 64))
    for at in range(0, keys, 64):
        seen += {"before": sums, "between": sums + v[at]}.get(then, 0)
        sums = np.maximum(product(q, k[at : at + 64].T), 0) @ v[at : at + 64] - sums
        seen += sums * (then == "after")
    np.testing.assert_array_equal(out, sums + seen)


def test_a_rounds_last_product_runs_during_the_next_if_nothing_reads_it():
    forms = dict.fromkeys("qkv", "f16:nu:8:tma")
    texts = [ir_of(chained, "sm_90a", THEN=then, **forms) for then in ("nothing", "after")]
    # The first round and the last product stand outside the loop.
    assert [text.count("wgmma_commit") for text in texts] == [4, 2]


def test_a_loop_with_the_authors_barriers_keeps_its_waves_in_step(device):
    @rk.kernel
    def mirrored(a: rk.Tensor[2], b: rk.Tensor[2], c: rk.Tensor[2], out: rk.Tensor[1]):
        rk.waves(8)
        me, count = rk.thread_id(), rk.thread_count()
        box, sums, seen = rk.shared(count, rk.i32), rk.zeros((128, 128)), 0
        for k in range(0, a.shape[1], 32):
            sums = rk.mma(a.load((0, k), (128, 32)), b.load((k, 0), (32, 128)), sums)
            box[me] = me + k
            rk.sync()
            seen += box[count - 1 - me]
            rk.sync()
        c.store((0, 0), sums)
        out[me] = seen - 4 * (count - 1 - me)

    a, b, c = whole((128, 128)), whole((128, 128), 1), nans((128, 128), np.float32)
    out = np.zeros(256, np.int32)
    mirrored(a, b, c, out, device=shuffled(device))
    np.testing.assert_array_equal(c, product(a, b))
    assert (out == 32 + 64 + 96).all()


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("values", ["keys", "squared", "plain"])
def test_a_buffer_is_kept_for_all_that_read_it(device, values, stages):
    @rk.kernel
    def reuse(q, k, v, out, end: rk.i64, VALUES: rk.Const[str], STAGES: rk.Const[int]):
        rk.stages(STAGES)
        query, sums, at = q.load((0, 0), (128, 128)), rk.zeros((128, 128)), 0
        for _ in range(end):
            key = k.load((at, 0), (64, 128))
            value = key if VALUES == "keys" else v.load((at, 0), (64, 128))
            weights = rk.maximum(query @ key.T, 0).to(rk.f16)
            sums += ((value * 2).T if VALUES == "squared" else weights) @ value
            at += 64
        out.store((0, 0), sums)

    if rocke.device(device).arch not in ("gfx950", "sm_90a"):  # 64 KiB of LDS
        stages = min(stages, 2)
    q, k, v = whole((128, 128)), whole((320, 128), 1), whole((320, 128), 2)
    out = nans((128, 128), np.float32)
    reuse(q, k, v, out, 5, values, stages, device=shuffled(device))
    v = k if values == "keys" else v
    weights = 2 * v.T if values == "squared" else np.maximum(product(q, k.T), 0)
    np.testing.assert_array_equal(out, product(weights, v))


@pytest.mark.parametrize("order", ["C", "F"])
def test_sums_that_one_group_of_waves_cannot_hold_are_divided(device, order):
    a, b = whole((70, 72)), np.asarray(whole((72, 520), 1), order=order)
    c = nans((70, 520), np.float32)
    gemm(a, b, c, 64, 512, 32, device=shuffled(device))
    np.testing.assert_array_equal(c, product(a, b))
    assert gemm.build("sm_90a", M=64, N=512, K=32, **HALVES).block_size == 384


def test_the_ways_that_people_write_a_gemm_are_all_specialized():
    @rk.kernel
    def habits(a: rk.Tensor[2], b: rk.Tensor[2], c: rk.Tensor[2], done: rk.Tensor[rk.i32, 1]):
        for row, column in rk.tiles(c.shape, (128, 256), persistent=True):
            sums, rows = rk.zeros((128, 256)), row + rk.arange(128)[:, None]
            for k in range(0, a.shape[1], 64):
                at = k
                if k > 64:
                    at = k + 64
                sums += a[rows, k + rk.arange(64)] @ b.load((at, column), (64, 256), fill=0.0)
            c.store((row, column), sums)
            if rk.thread_id() == 0:
                done.atomic_add(0, 1)

    text = ir_of(habits, "sm_90a", **HALVES)
    assert "tma_load" in text and "registers_acquire" in text
    assert "fadd" not in text and "ldmatrix" not in text


@rk.kernel
def held(q: rk.Tensor[2], k: rk.Tensor[2], out: rk.Tensor[2], D: rk.Const[int] = 32):
    kept, sums = (q.load((0, 0), (128, D)),), rk.zeros((128, D))
    for at in range(0, k.shape[0], D):
        key = k.load((at, 0), (D, D))
        sums = rk.mma(rk.clamp(kept[0] @ key.T, -2, 2).to(rk.f16), key, sums)
    out.store((0, 0), sums)


@pytest.mark.parametrize("dim", [32, 64])
@pytest.mark.parametrize("step", [1, 2])
def test_registers_from_before_a_loop_serve_every_round(device, dim, step):
    q, k = whole((128, dim * step))[:, ::step], whole((256, dim), 1)
    out = nans((128, dim), np.float32)
    held(q, k, out, dim, device=shuffled(device))
    np.testing.assert_array_equal(out, np.clip(product(q, k.T), -2, 2) @ k)


def test_ptxas_cannot_move_such_registers_out_of_their_loop():
    text = ir_of(held, "sm_90a", q="f16:nu:8", k="f16:nu:8:tma")
    made = dict(re.findall(r"(%\d+) = (\w+)", text))
    first = text[text.index(" = for ") : text.index("wgmma_commit")]
    assert [made[value] for value in re.findall(r"opaque (%\d+)", first)] == ["xor"] * 8
