"""What authors who know NumPy or Triton write first."""

import re
import sys

import numpy as np
import pytest

import rocke
import rocke.lang as rk


def whole(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def test_a_carried_tile_of_python_floats_is_compared(device):
    @rk.kernel
    def capped(x, out):
        sums = rk.zeros(16)
        for _ in range(5):
            if sums.max() < 60:
                sums = sums + x.load(0, 16)
        out.store(0, sums)

    x, out = np.arange(16, dtype=np.float32) * 2, np.zeros(16, np.float32)
    capped(x, out, device=device)
    np.testing.assert_array_equal(out, 2 * x)


def test_carried_tiles_of_python_floats_keep_their_digits(device):
    @rk.kernel
    def tenths(doubles, singles, n: int):
        tile, pair = rk.full(16, 0.1), (rk.zeros((4, 4)), 0.0)
        for i in range(n):
            tile = tile + 0.1
            if i > 0:
                pair = pair[0] + 0.7, pair[1] + 0.3
        doubles.store(0, tile)
        doubles.store(16, pair[0].reshape(16) + pair[1])
        singles.store(0, tile)

    doubles, singles = np.zeros(32), np.zeros(16, np.float32)
    tenths(doubles, singles, 3, device=device)
    assert doubles.tolist() == [0.1 + 0.1 + 0.1 + 0.1] * 16 + [(0.7 + 0.7) + (0.3 + 0.3)] * 16
    assert (singles == np.float32(0.4)).all()


def test_thirty_numbers_become_tiles_one_after_another():
    @rk.kernel
    def delayed(x, out):
        line = (0.0,) * 30
        for i in range(x.shape[0]):
            line = (x[i].load(0, 64), *(each + 1 for each in line[:-1]))
        out.store(0, line[-1] + rk.zeros(64))

    x, out = whole((32, 64)), np.zeros(64, np.float32)
    delayed(x, out, device="emu:gfx942")
    np.testing.assert_array_equal(out, x[2] + 29)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="code has no columns")
def test_lambdas_on_one_line_are_told_apart():
    @rk.kernel
    def applied(x, F: rk.Const = abs):
        x.store(0, F(x.load(0, 4)))

    made = (lambda n: lambda t: t * n)(3)
    functions = [made, lambda t: t + 1, lambda t: (lambda u: u * u)(t) - 1, lambda t: t]
    for function in functions:
        x = np.arange(4, dtype=np.float32)
        applied(x, function, device="emu:gfx942")
        np.testing.assert_array_equal(x, function(np.arange(4)))


def test_another_languages_name_points_to_ours_outside_a_kernel_too():
    with pytest.raises(AttributeError, match=r"no constexpr\. Use rk\.Const"):
        _ = rk.constexpr


def test_arange_takes_a_start(device):
    @rk.kernel
    def counted(out):
        out[rk.arange(8, 48)] = rk.arange(-5, 35)

    out = np.zeros(48, np.int32)
    counted(out, device=device)
    assert out.tolist() == [0] * 8 + [*range(-5, 35)]


def test_an_index_from_arange_with_a_start_moves_whole_vectors():
    @rk.kernel
    def copied(x: rk.Tensor[rk.f32, 1], out: rk.Tensor[rk.f32, 1], BOUNDS: rk.Const[bool]):
        out.store(0, x[rk.arange(64, 1088) if BOUNDS else rk.arange(1024) + 64])

    texts = [rocke.print_ir(copied.build("gfx942", BOUNDS=each)) for each in (True, False)]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 16, 32), (3, 32, 16)), ((2, 5, 16), (16, 24)), ((1, 16, 16), (2, 16, 32))],
)
def test_tiles_of_three_axes_multiply_plane_by_plane(device, left, right):
    @rk.kernel
    def batched(a, b, c):
        c.store((0, 0, 0), a.load((0,) * len(left), left) @ b.load((0,) * len(right), right))

    a, b = whole(left, 0, np.float16), whole(right, 1, np.float16)
    c = np.zeros((a @ b).shape, np.float32)
    batched(a, b, c, device=device)
    np.testing.assert_array_equal(c, a @ b)


def test_stages_that_leave_no_lds_for_the_rest_are_refused_at_the_kernels_line():
    @rk.kernel
    def crowded(a: rk.Tensor[rk.f16, 2], b: rk.Tensor[rk.f16, 2], c: rk.Tensor[rk.f32, 2]):
        rk.stages(2)
        sums = rk.zeros((128, 128))
        for k in range(0, a.shape[1], 64):
            sums = rk.mma(a.load((0, k), (128, 64)), b.load((k, 0), (64, 128)), sums)
            sums = sums - sums.max()
        c.store((0, 0), sums)

    with pytest.raises(ValueError, match=r"test_habits.py:\d+: .*bytes of LDS.* Use fewer stages"):
        crowded.build("gfx942")


def test_explain_says_which_loads_are_staged():
    @rk.kernel
    def product(a, b, c, CACHE: rk.Const[str] = ""):
        sums = rk.zeros((64, 64))
        for k in range(0, a.shape[1], 64):
            left = a.load((0, k), (64, 64), cache=CACHE or None)
            sums = rk.mma(left, b.load((k, 0), (64, 64)), sums)
        c.store((0, 0), sums)

    a, b, c = np.zeros((3, 256, 256), np.float16)
    plan = rocke.ops.explain(product, a, b, c, arch="gfx942")
    assert re.search(r"\n  \S+test_habits.py:\d+: 2 of 2 loads are staged", plan.explanation)
    hinted = str(rocke.ops.explain(product, a, b, c, "stream", arch="gfx942"))
    assert re.search(r"1 of 2 loads are staged.* tile of a .*cache hint", hinted)


def test_a_gather_within_a_tile_goes_through_a_shared_buffer(device):
    @rk.kernel
    def ordered(x):
        tile = x.load(0, 64)
        buffer = rk.shared(tile.shape, tile.dtype)
        buffer.store(tile)
        x.store(0, buffer[tile.argsort()])

    x = whole(64)
    ordered(x, device=device)
    np.testing.assert_array_equal(x, np.sort(whole(64)))
