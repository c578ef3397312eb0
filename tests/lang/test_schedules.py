"""How the compiler arranges a staged loop on AMD's GPUs. Every device must give the same result."""

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.arrays import nans
from helpers.devices import shuffled

HALF, SINGLE = "f16:nu:8", "f32:nu:4"


def whole(shape, seed=0, dtype=np.float16):
    """Small integers, whose products and sums are exact."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def ir_of(kernel, arch, **constants):
    return rocke.print_ir(kernel.build(arch, **constants))


def turns_of(kernel, arch, **constants):
    """Of ping-pong, in a round: each raises the wave's priority and lowers it."""
    return ir_of(kernel, arch, **constants).count("set_priority") // 2


@rk.kernel
def gemm(
    a: rk.Tensor2,
    b: rk.Tensor2,
    rows: rk.Tensor1 | None,
    c: rk.Tensor2,
    M: rk.Const[int],
    N: rk.Const[int],
    K: rk.Const[int],
):
    sums = rk.zeros((M, N))
    for k in range(0, a.shape[1], K):
        if rows is None:
            left = a.load((0, k), (M, K))
        else:
            left = a[rows.load(0, M)[:, None], k + rk.arange(K)]
        sums = rk.mma(left, b.load((k, 0), (K, N)), sums)
    c.store((0, 0), sums)


@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("tile", [(128, 128, 32), (128, 256, 64), (192, 96, 48)], ids=str)
def test_ping_pong_takes_whole_steps_halves_and_gathered_rows(device, tile, gathered):
    m, n, _ = tile
    a, b, c = whole((m + 9, 200)), whole((n + 8, 200), 1).T, nans((m, n), np.float32)
    rows = np.random.default_rng(0).permutation(m + 20)[:m].astype(np.int32)
    gemm(a, b, rows if gathered else None, c, *tile, device=shuffled(device))
    left = np.pad(a, ((0, 20), (0, 0)))[rows] if gathered else a[:m]
    np.testing.assert_array_equal(c, product(left, b[:, :n]))


@pytest.mark.parametrize("rows", ["none", "i32:u:4"])
@pytest.mark.parametrize(("arch", "turns"), [("gfx942", 2), ("gfx950", 1)])
def test_a_step_is_one_turn_where_lds_has_room(arch, turns, rows):
    assert turns_of(gemm, arch, rows=rows, M=128, N=256, K=64, a=HALF, b=HALF) == turns


@pytest.mark.parametrize("b", [HALF, "f16:un:8"])
def test_tiles_that_do_not_divide_among_the_threads_are_loaded_into_lds(b):
    text = ir_of(gemm, "gfx950", M=192, N=224, K=64, a=HALF, b=b)
    assert "buffer_to_lds_16" in text and "buffer_load" not in text


@rk.kernel
def gated(x: rk.Tensor2, u: rk.Tensor2, v: rk.Tensor2, out: rk.Tensor2, PEEK: rk.Const[bool]):
    first, second = rk.zeros((128, 128)), rk.zeros((128, 128))
    for k in range(0, x.shape[1], 32):
        left = x.load((0, k), (128, 32))
        first = rk.mma(left, u.load((0, k), (128, 32)).T, first)
        if PEEK:
            first += left.sum(axis=1, keepdims=True)
        second = rk.mma(left, v.load((k, 0), (32, 128)), second)
    out.store((0, 0), first - 2 * second)


@pytest.mark.parametrize("peek", [False, True])
def test_two_products_of_one_tile(device, peek):
    x, u, v = whole((120, 136)), whole((104, 136), 1), whole((136, 104), 2)
    out = nans((120, 104), np.float32)
    gated(x, u, v, out, peek, device=shuffled(device))
    wanted = product(x, u.T) + peek * product(x, np.ones((136, 1))) - 2 * product(x, v)
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_each_of_two_products_is_a_turn(arch):
    assert turns_of(gated, arch, PEEK=False, x=HALF, u=HALF, v=HALF) == 2


@rk.kernel
def both_ways(q: rk.Tensor2, k: rk.Tensor2, out: rk.Tensor2, squares: rk.Tensor2):
    query, sums, gram = q.load((0, 0), (128, 128)), rk.zeros((128, 128)), rk.zeros((128, 32))
    for at in range(0, k.shape[0], 32):
        key = k.load((at, 0), (32, 128))
        sums = rk.mma((query @ key.T).to(rk.f16), key, sums)
        gram = rk.mma(key.T, k.load((at, 0), (32, 32)), gram)
    out.store((0, 0), sums)
    squares.store((0, 0), gram)


def test_products_sum_a_tile_along_both_its_axes(device):
    q, k = whole((120, 128)), whole((80, 128), 1)
    out, squares = nans((120, 128), np.float32), nans((128, 32), np.float32)
    both_ways(q, k, out, squares, device=shuffled(device))
    np.testing.assert_array_equal(out, product(product(q, k.T), k))
    np.testing.assert_array_equal(squares, product(k.T, k[:, :32]))


@rk.kernel
def chained(q: rk.Tensor2, k: rk.Tensor2, out: rk.Tensor2):
    query, sums = q.load((0, 0), (128, 128)), rk.zeros((128, 128))
    for at in range(0, k.shape[0], 32):
        key = k.load((at, 0), (32, 128))
        sums = rk.mma((query @ key.T).to(rk.f16), key, sums * 0.5)
    out.store((0, 0), sums)


def test_a_chain_of_products_has_large_atoms_wide_reads_and_no_agprs():
    q, k, out = whole((128, 128)), whole((256, 128)), nans((128, 128), np.float32)
    (profile,) = rocke.profile(lambda: chained(q, k, out, device="emu:gfx942"))
    listing = profile.loop.listing()
    assert "v_mfma_f32_32x32" in listing
    assert "ds_read_u16" not in listing and "accvgpr" not in listing


@rk.kernel
def locked(a: rk.Tensor2, b: rk.Tensor2, c: rk.Tensor2, lock: rk.Tensor1, FENCE: rk.Const[str]):
    part = rk.grid(2)

    def own_sums():
        sums = rk.zeros((64, 64))
        for k in range(part * 128, min(part * 128 + 128, a.shape[1]), 32):
            sums = rk.mma(a.load((0, k), (64, 32)), b.load((k, 0), (32, 64)), sums)
        return sums

    if FENCE == "before":
        rk.op.fence()
    if FENCE == "in an outer loop":
        for _ in range(lock.shape[0]):
            c.store((part * 64, 0), own_sums())
            rk.op.fence()
    else:
        sums = own_sums()
        if rk.thread_id() == 0:
            while lock.atomic_cas(0, 0, 1, order="acquire") != 0:
                pass
        c.store((0, 0), c.load((0, 0), (64, 64)) + sums)
        lock.atomic_store(0, 0, mask=rk.thread_id() == 0, order="release")


def test_a_loop_before_a_lock_sums_its_part(device):
    a, b, c = whole((64, 256)), whole((256, 64), 1), np.zeros((64, 64), np.float32)
    locked(a, b, c, np.zeros(1, np.int32), "after", device=shuffled(device))
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize("fence", ["after", "before", "in an outer loop"])
def test_only_loads_that_no_fence_can_precede_are_staged(fence):
    text = ir_of(locked, "gfx950", FENCE=fence, a=HALF, b=HALF, c=SINGLE, lock="i32:u:1")
    assert ("buffer_to_lds" in text) == (fence == "after")


@rk.kernel
def scaled(a: rk.Tensor2, scales: rk.Tensor2, factors: rk.Tensor1, c: rk.Tensor2):
    sums = rk.zeros((64, 64))
    for step in range(scales.shape[1]):
        scale = scales.load((0, step), (64, 1)) * factors[step]
        tile = a.load((0, step * 128), (64, 128))
        sums = rk.fma(tile @ tile.T, scale, sums)
    c.store((0, 0), sums)


def test_a_round_does_not_wait_for_the_next_rounds_scales():
    a, scales, c = whole((64, 1024)), whole((64, 8), 1, np.float32), nans((64, 64), np.float32)
    (profile,) = rocke.profile(lambda: scaled(a, scales, scales[0].copy(), c, device="emu:gfx1201"))
    names = [each.text.split()[0] for each in profile.loop.instructions]
    start = max(i for i, name in enumerate(names) if name.startswith("buffer_load"))
    names = names[start:] + names[:start]
    last_product = max(i for i, name in enumerate(names) if name.startswith("v_wmma"))
    assert "s_wait_loadcnt" not in names[:last_product]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201"])
def test_no_descriptor_is_in_vector_registers(arch):
    a, b, c = whole((96, 480)), whole((480, 160)), nans((96, 160), np.float32)
    (profile,) = rocke.profile(lambda: gemm(a, b, None, c, 96, 160, 48, device=f"emu:{arch}"))
    # A loop over the lanes' descriptors would compare them.
    assert "buffer_load" in profile.loop.listing() and "v_cmp_eq_u64" not in profile.loop.listing()


@pytest.mark.filterwarnings("ignore:.*spills")
def test_a_loop_from_row_zero_that_spills_is_right(device):
    a, b, c = whole((201, 200)), whole((232, 200), 1).T, nans((192, 224), np.float32)
    gemm(a, b, None, c, 192, 224, 64, device=device)
    np.testing.assert_array_equal(c, product(a[:192], b[:, :224]))


def test_waves_are_added_where_operands_and_loads_would_spill():
    forms = dict.fromkeys("ab", HALF)
    sizes = [gemm.build("gfx1201", M=128, N=64, K=k, **forms).block_size for k in (32, 128)]
    assert sizes == [128, 256]
