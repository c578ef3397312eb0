"""Scans, searches, sorts and reductions of several tiles give what NumPy gives, in any layout."""

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.devices import skip_unless_served
from rocke.recipes import Recipe, load

# Rows, columns and waves: one long row, many short ones, odd extents, and an odd number of waves.
SIZES = [(1, 2048, 4), (16, 64, 2), (6, 20, 4), (3, 192, 3)]


def then(first, second):
    """The composition of two maps x -> a x + b, which does not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def recurrence(a, b, axis):
    a, b = np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0).copy()
    for i in range(1, len(b)):
        b[i] += a[i] * b[i - 1]
    return np.moveaxis(b, 0, axis)


def backward(function, *arrays, axis):
    return np.flip(function(*(np.flip(x, axis) for x in arrays), axis=axis), axis)


def store_scans(a, b, out):
    for axis in (0, 1):
        out[3 * axis].store((0, 0), b.cumsum(axis))
        out[3 * axis + 1].store((0, 0), rk.scan((a, b), then, axis)[1])
        out[3 * axis + 2].store((0, 0), rk.scan((a, b), then, axis, reverse=True)[1])


def check_scans(run, shape):
    rng = np.random.default_rng(0)
    # Odd factors never reach 0 as they wrap, so each element counts in all that follow.
    a, b = rng.integers(-(2**31), 2**31, (2, *shape), np.int32) | 1
    out = np.zeros((6, *shape), np.int32)
    run(a, b, out)
    for axis in (0, 1):
        np.testing.assert_array_equal(out[3 * axis], b.cumsum(axis, np.int32))
        np.testing.assert_array_equal(out[3 * axis + 1], recurrence(a, b, axis))
        np.testing.assert_array_equal(out[3 * axis + 2], backward(recurrence, a, b, axis=axis))


@rk.kernel
def scans(a, b, out, M: rk.Const[int], N: rk.Const[int], WAVES: rk.Const[int]):
    rk.waves(WAVES)
    store_scans(a.load((0, 0), (M, N)), b.load((0, 0), (M, N)), out)


@pytest.mark.parametrize("size", SIZES)
def test_a_scan_keeps_its_operands_in_order(device, size):
    check_scans(lambda *arrays: scans(*arrays, *size, device=device), size[:2])


@pytest.mark.parametrize(
    ("threads", "slots"),
    [
        # As the sums of a product are held: slots, lanes, slots, waves and slots.
        ([(4, 1, 2), (8, 0, 1), (2, 1, 16), (2, 0, 16)], [(2, 1, 1), (2, 0, 8), (2, 1, 8)]),
        # Lanes out of order, waves below them, and copies.
        ([(2, 1, 8), (2, 0, 0), (4, 1, 2), (4, 0, 2), (2, 1, 1)], [(2, 0, 1), (3, 1, 16)]),
    ],
)
def test_a_scan_works_in_the_authors_layout(device, threads, slots):
    layout = rocke.Layout(threads, slots)
    shape = tuple(layout.shape)

    @rk.kernel
    def fixed(a, b, out):
        rk.waves(128 // rk.target.wave_size)
        store_scans(a.load((0, 0), shape, layout=layout), b.load((0, 0), shape), out)

    check_scans(lambda *arrays: fixed(*arrays, device=device), shape)


@rk.kernel
def segments(x, starts, sums, counts, peaks):
    def add(left, right):
        return rk.where(right[1], right[0], left[0] + right[0]), left[1] | right[1]

    tile, first = x.load(0, 1024), starts.load(0, 1024)
    sums[0].store(0, rk.scan((tile.to(rk.f64), first), add)[0])
    sums[1].store(0, tile.cumsum(reverse=True))
    counts.store(0, first.cumsum())
    peaks.store(0, tile.scan(rk.maximum))


@pytest.mark.parametrize("codegen", ["llvm", "direct"])
def test_scans_take_any_types_and_sum_narrow_ones_in_32_bits(device, codegen):
    skip_unless_served(device, codegen)
    rng = np.random.default_rng(1)
    x, starts = np.float16(rng.integers(0, 999, 1024)), rng.random(1024) < 0.004
    sums, counts, peaks = np.zeros((2, 1024)), np.zeros(1024, np.int32), np.zeros_like(x)
    segments(x, starts, sums, counts, peaks, device=device, codegen=codegen)
    np.testing.assert_array_equal(sums[0], recurrence(~starts, np.float64(x), 0))
    np.testing.assert_array_equal(sums[1], backward(np.cumsum, np.float64(x), axis=0))
    np.testing.assert_array_equal(counts, starts.cumsum())
    np.testing.assert_array_equal(peaks, np.maximum.accumulate(x))


@rk.kernel
def statistics(x, out, M: rk.Const[int], N: rk.Const[int], WAVES: rk.Const[int]):
    def merge(left, right):
        count, step = left[0] + right[0], right[1] - left[1]
        share = right[0] / count
        return count, left[1] + step * share, left[2] + right[2] + step * step * left[0] * share

    rk.waves(WAVES)
    tile = x.load((0, 0), (M, N))
    parts = rk.full(N, 1), tile, rk.zeros(1)
    _, mean, squares = rk.reduce(parts, merge, 1, keepdims=True)
    out[0].store((0, 0), (tile - mean) / rk.sqrt(squares / N))
    out[1].store((0, 0), tile - tile.mean(0) + rk.reduce(parts, merge)[1] - tile.mean())


@pytest.mark.parametrize("size", SIZES)
def test_several_tiles_broadcast_and_reduce_together(device, size):
    x = np.float32(np.random.default_rng(2).normal(10, 1, size[:2]))
    out = np.zeros((2, *x.shape), np.float32)
    statistics(x, out, *size, device=device)
    x = np.float64(x)
    np.testing.assert_allclose(out[0], (x - x.mean(1)[:, None]) / x.std(1)[:, None], atol=2e-5)
    np.testing.assert_allclose(out[1], x - x.mean(0), atol=2e-5)


def with_ties(dtype, shape):
    """Few distinct values, among them each that a type treats specially."""
    rng = np.random.default_rng(3)
    if np.issubdtype(dtype, np.floating):
        pool = [*rng.normal(size=9), 0.0, -0.0, np.inf, -np.inf]
        x = rng.choice(pool, shape).astype(dtype)
        x[-1, [5, 11]] = -np.nan, np.nan
        x[1:2] = rng.choice([0.0, -0.0], shape[1])
        return x
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    limits = np.iinfo(dtype)
    pool = [*rng.integers(limits.min, limits.max, 9, dtype), limits.min, limits.max]
    return rng.choice(np.array(pool, dtype), shape)


CASES = [(np.float32, size) for size in SIZES] + [
    (dtype, (2, 24, 2))
    for dtype in (np.float16, np.float64, np.int8, np.int64, np.uint16, np.uint32, np.bool_)
]


@rk.kernel
def searches(x, out, M: rk.Const[int], N: rk.Const[int], WAVES: rk.Const[int]):
    rk.waves(WAVES)
    tile = x.load((0, 0), (M, N))
    out[0].store(0, tile.argmax(1))
    out[1].store(0, tile.argmin(-1))
    out[2:3].store((0, 0), tile.argmax(0, keepdims=True))
    if tile.argmin() >= 0:  # all threads agree on it, so the branch may hold a reduction
        out[3, 0] = tile.argmax()


@pytest.mark.parametrize(("dtype", "size"), CASES)
def test_argmax_and_argmin_find_the_first_nan_or_else_the_first_best(device, dtype, size):
    x, out = with_ties(dtype, size[:2]), np.full((4, size[1]), -1, np.int32)
    searches(x, out, *size, device=device)
    np.testing.assert_array_equal(out[:2, : len(x)], [x.argmax(1), x.argmin(1)])
    np.testing.assert_array_equal(out[2], x.argmax(0))
    assert out[3, 0] == x.argmax()


@rk.kernel
def sorts(x, values, places, M: rk.Const[int], N: rk.Const[int], WAVES: rk.Const[int]):
    rk.waves(WAVES)
    tile = x.load((0, 0), (M, N))
    values[0].store((0, 0), tile.sort(descending=True))
    values[1].store((0, 0), tile.sort(0))
    places.store((0, 0), tile.argsort(descending=M % 2 == 0))


def falling_order(x):
    return np.argsort(-x if x.dtype.kind == "f" else ~x, kind="stable")


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, (1, 1024, 4)), *CASES[1:]])
def test_sorts_are_stable_and_put_nan_last(device, dtype, size):
    x = with_ties(dtype, size[:2])
    values, places = np.zeros((2, *x.shape), dtype), np.full(x.shape, -1, np.int32)
    sorts(x, values, places, *size, device=device)
    np.testing.assert_array_equal(values[0], np.take_along_axis(x, falling_order(x), 1))
    np.testing.assert_array_equal(values[1], np.sort(x, 0))
    expected = x.argsort(kind="stable") if len(x) % 2 else falling_order(x)
    np.testing.assert_array_equal(places, expected)


@rk.kernel
def of_three_axes(x, out, best, AXIS: rk.Const[int]):
    tile = x.load(0, 384).reshape((4, 6, 16))
    out[0].store(0, tile.cumsum(AXIS).reshape(-1))
    out[1].store(0, tile.argsort(AXIS).reshape(-1))
    out[2].store(0, tile.cumsum())
    best.store((0, 0), tile.argmax(AXIS))


@pytest.mark.parametrize(("axis", "codegen"), [(0, "llvm"), (1, "direct"), (2, "direct")])
def test_any_of_three_axes_or_all_elements_in_order(device, axis, codegen):
    skip_unless_served(device, codegen)
    x = np.random.default_rng(4).integers(-50, 50, (4, 6, 16), np.int32)
    out, best = np.zeros((3, 384), np.int32), np.zeros(x.argmax(axis).shape, np.int32)
    of_three_axes(x.ravel(), out, best, axis, device=device, codegen=codegen)
    expected = [x.cumsum(axis).ravel(), x.argsort(axis, kind="stable").ravel(), x.cumsum()]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(best, x.argmax(axis))


@rk.kernel
def in_a_pipeline(
    x: rk.Tensor[rk.f16, 2], out: rk.Tensor[rk.f32, 2], SCHEDULE: rk.Const[str] = "lockstep"
):
    for step, tile in rk.pipeline(2, lambda k: x.window((k * 64, 0), (64, 64)), SCHEDULE):
        noise = rk.random(step, rk.arange(64))
        low, high = rk.reduce((tile, tile), lambda a, b: (min(a[0], b[0]), max(a[1], b[1])))
        assert low <= high
        chosen = tile.sort().cumsum(1) + tile.argsort() + tile.argmax() + (high - low)
        out.store((step * 64, 0), chosen + rk.floor(noise))


def test_they_work_in_a_pipeline(device):
    x = np.float16(np.random.default_rng(5).integers(0, 99, (2, 64, 64)))
    out = np.zeros((128, 64), np.float32)
    schedule = "specialized" if rocke.device(device).arch == "sm_90a" else "lockstep"
    in_a_pipeline(x.reshape(128, 64), out, schedule, device=device)
    for tile, got in zip(np.float32(x), out.reshape(x.shape), strict=True):
        ranks = tile.argsort(kind="stable")
        expected = np.sort(tile).cumsum(1) + ranks + tile.argmax() + np.ptp(tile)
        np.testing.assert_array_equal(got, expected)


def test_they_build_beside_waves_that_only_copy_and_from_a_recipe():
    recipe = load(Recipe.of(in_a_pipeline).to_cbor())
    assert recipe.lower("sm_90a", x="f16:nu:8:tma", SCHEDULE="specialized")


def test_a_scan_of_several_tiles_goes_through_lds_once():
    built = segments.build(
        "gfx942", x="f16:u:8", starts="i1:u:16", sums="f64:nu:2", counts="i32:u:4", peaks="f16:u:8"
    )
    assert str(built).count("sync_lds") <= 2 * 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: rk.scan(t, then), "tiles must be a tuple of one or more tiles"),
        (lambda t: rk.scan((t, t), lambda a, b: a[0]), "must be a tuple of 2 values"),
        (lambda t: t.scan(lambda a, b: a < b), "what the function gives must be f32"),
        (lambda t: rk.reduce((t, t[:32]), then), "do not broadcast"),
        (lambda t: t.scan(lambda a, b: print(a)), "may not write, print"),
        (lambda t: t.sort(1), "the index 1 is outside a length of 1"),
    ],
)
def test_a_mistake_is_refused(mistake, message):
    @rk.kernel
    def wrong(x: rk.Tensor[rk.f32, 1]):
        mistake(x.load(0, 64))

    with pytest.raises((TypeError, ValueError), match=message):
        wrong.build("gfx942")
