"""The depthwise and grouped kernels, split sums and strided data gradients, against float64."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, sparse, strided
from helpers.extremes import each_candidate
from helpers.products import one_in_turn, seeded
from rocke import ops, reference

F32 = np.dtype(np.float32)
SPLIT = "split_k=3"


def passes(x, w, dy):
    forward = {3: ops.conv1d, 4: ops.conv2d, 5: ops.conv3d}[x.ndim]
    yield forward, reference.conv, x, w, {}
    yield ops.conv_data_grad, reference.conv_data_grad, dy, w, {"input_size": x.shape[1:-1]}
    yield ops.conv_weight_grad, reference.conv_weight_grad, x, dy, {"kernel_size": w.shape[1:-1]}


def tensors(x_shape, w_shape, dtype, window, place=strided):
    random = seeded(x_shape, w_shape)
    x, w = (place(normal(random, shape, dtype)) for shape in (x_shape, w_shape))
    return x, w, place(normal(random, reference.conv(x, w, **window).shape, dtype))


def with_split(op, a, b, device, **keywords):
    """The best implicit kernel, in three parts."""
    ranked = ops.explain(op, a, b, device=device, **keywords).candidates
    return next(each.config for each in ranked if "tile=" in each.config) + " " + SPLIT


def check(device, config, x, w, dy, **window):
    for op, exact, a, b, more in passes(x, w, dy):
        out = nans(exact(a, b, **window, **more).shape, x.dtype)
        own = with_split(op, a, b, device, **window, **more) if config == SPLIT else config
        op(a, b, out=out, device=device, config=own, **window)
        assert reference.conv_error(out, exact, a, b, **window, **more) <= 1, op.__name__
        assert only_wrote_inside(out)


DEPTHWISE = [
    ((2, 9, 11, 72), (3, 3), BF16, {"padding": 1}, "width=4 columns=4 strips=2 ahead=2"),
    ((3, 10, 7, 6), (7, 7), F16, {"padding": 3}, "width=2 columns=2 strips=3"),
    ((2, 11, 10, 24), (3, 3), F16, {"padding": 1, "stride": 2}, "width=4 columns=2 strips=2"),
    ((2, 12, 9, 70), (5, 4), BF16, {"padding": (2, 6, 0, 3), "stride": 2}, "columns=4 ahead=2"),
    ((1, 11, 13, 4), (2, 1), F32, {"padding": 2, "stride": (3, 2)}, "width=4 strips=4"),
    ((2, 37, 16), (4,), BF16, {"padding": (3, 0)}, "width=8 strips=3 ahead=4"),
    # With plain offsets, LLVM 22 gave all lanes the addresses of the first in this one.
    ((2, 8, 5, 2), (2, 3), F16, {"padding": (3, 0, 4, 0), "stride": (2, 3)}, "ahead=2"),
]
GROUPED = [
    ((2, 9, 11, 72), (3, 3, 4), BF16, {"padding": 1}, "halo=64"),
    ((5, 4, 5, 64), (3, 3, 8), F16, {"padding": 1}, "halo=128"),
    ((2, 11, 10, 80), (3, 3, 16), BF16, {"padding": 1, "stride": 2}, "halo=96"),
    ((1, 7, 9, 96), (3, 3, 32), F16, {"padding": (2, 0, 1, 1), "dilation": (1, 2)}, "halo=96"),
    ((2, 8, 9, 16), (1, 4, 4), F16, {"padding": (0, 3), "stride": 2}, "halo=32"),
    ((2, 150, 24), (5, 8), BF16, {"padding": 3, "stride": 2, "dilation": 2}, "halo=64"),
]


@pytest.mark.parametrize("turn", range(len(DEPTHWISE)))
def test_the_depthwise_kernel_in_all_three_passes(device, turn):
    if turn < len(DEPTHWISE) - 1:
        one_in_turn(device, turn)
    shape, taps, dtype, window, config = DEPTHWISE[turn]
    window = window | {"groups": shape[-1]}
    made = tensors(shape, (shape[-1], *taps, 1), dtype, window)
    check(device, f"kernel=depthwise {config}", *made, **window)


@pytest.mark.parametrize("turn", range(len(GROUPED)))
def test_the_grouped_kernel_in_all_three_passes(device, turn):
    if turn not in (0, 2):  # each target's atom has its own layout
        one_in_turn(device, turn)
    shape, taps, dtype, window, config = GROUPED[turn]
    window = window | {"groups": shape[-1] // taps[-1]}
    made = tensors(shape, (shape[-1], *taps), dtype, window)
    check(device, f"kernel=grouped {config}", *made, **window)


def test_a_workgroup_of_the_grouped_kernel_takes_several_tiles(device):
    one_in_turn(device, 3)
    window = {"padding": 1, "groups": 2}
    batch = rocke.device(device).compute_units + 1
    made = tensors((batch, 3, 3, 16), (16, 3, 3, 8), F16, window)
    check(device, "kernel=grouped halo=32 occupancy=1", *made, **window)


PHASED = [
    ((2, 9, 8, 24), (40, 3, 3, 24), {"stride": 2, "padding": 1}),
    ((2, 7, 8, 16), (16, 1, 1, 16), {"stride": 2}),
    ((2, 8, 6, 16), (32, 2, 2, 8), {"stride": 2, "groups": 2}),
    ((1, 11, 9, 5), (6, 4, 3, 5), {"stride": (3, 1), "dilation": (1, 2), "padding": (4, 0, 1, 2)}),
]


@pytest.mark.parametrize("turn", range(len(PHASED)))
def test_sums_are_split_in_all_three_passes(device, turn):
    one_in_turn(device, turn)
    x_shape, w_shape, window = PHASED[turn]
    check(device, SPLIT, *tensors(x_shape, w_shape, BF16, window), **window)


# Large enough for TMA to gather from, at ten times the batch.
WIDENED = [
    ((2, 24, 20, 72), (40, 3, 2, 72), {"stride": 2, "padding": (1, 0, 2, 1)}),
    ((2, 12, 13, 160), (96, 3, 3, 160), {"padding": 1}),
    ((2, 9, 10, 24), (72, 1, 1, 24), {}),
    ((2, 24, 28, 3), (96, 4, 4, 3), {"stride": 4}),
    ((2, 23, 29, 40), (3, 3, 2, 40), {"padding": (1, 1, 0, 3)}),
]


@pytest.mark.parametrize("turn", range(len(WIDENED)))
def test_the_implicit_kernels_tiles_in_all_three_passes(device, turn):
    one_in_turn(device, turn)
    (batch, *rest), w_shape, window = WIDENED[turn]
    emulated = device.startswith("emu")
    made = tensors((batch if emulated else 10 * batch, *rest), w_shape, F16, window)
    for op, exact, a, b, more in passes(*made):
        for config, out in each_candidate(op, a, b, count=2, device=device, **window, **more):
            assert reference.conv_error(out, exact, a, b, **window, **more) <= 1, config


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_a_strided_data_gradient_is_one_product(arch):
    for taps in (1, 3):
        shape = {"size": 28, "channels": 128, "filters": 256, "kernel_size": taps, "batch": 32}
        problem = rocke.tuning.problem("conv_data_grad", stride=2, padding=taps // 2, **shape)
        families = [family for family, _ in problem.plan(arch).specs]
        assert families.count("conv_implicit") == 1
        assert len(families) == (1 if arch == "sm_90a" else 2)  # AMD's kernel takes a copy of w


KERNELS = [("kernel=depthwise columns=4", 1), ("kernel=grouped halo=64", 4), (SPLIT, 16)]


@pytest.mark.parametrize("turn", range(len(KERNELS)))
def test_each_kernel_fuses_its_epilogue_at_any_strides(device, turn):
    one_in_turn(device, turn + 1)
    (config, each), random = KERNELS[turn], seeded(turn)
    window = {"padding": 1, "groups": 16 // each}
    x, w, residual = tensors(
        (2, 5, 6, 16), (16, 3, 3, each), F16, window, lambda values: scattered(random, values)
    )
    fused = window | {"bias": normal(random, 16, F32), "residual": residual, "activation": "gelu"}
    config = with_split(ops.conv2d, x, w, device, **fused) if config == SPLIT else config
    for out in (nans(x.shape, F32), nans(x.shape, F16, offset=1)):
        ops.conv2d(x, w, out=out, device=device, config=config, **fused)
        assert reference.conv_error(out, reference.conv, x, w, **fused) <= 1
        assert only_wrote_inside(out)


@pytest.mark.parametrize(("config", "each"), KERNELS[:2])
def test_an_infinity_reaches_only_the_sums_that_it_is_a_term_of(device, config, each):
    window = {"padding": 1, "groups": 16 // each}
    x, w, dy = (np.ones(shape, F16) for shape in ((1, 5, 5, 16), (16, 3, 3, each), (1, 5, 5, 16)))
    x[0, 4, 4, 5] = dy[0, 2, 2, 10] = np.inf
    for op, exact, a, b, more in passes(x, w, dy):
        out = op(a, b, device=device, config=config, **window, **more)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(out, exact(a, b, **window, **more))


@pytest.mark.parametrize(("config", "each"), KERNELS[:2])
def test_images_that_are_far_apart_are_copied_first(config, each):
    window = {"padding": 1, "groups": 16 // each}
    x, w, dy = tensors((2, 4, 4, 16), (16, 3, 3, each), F16, window)
    x, dy = (sparse(each, (2**31 + 64, 64, 16, 1)) for each in (x, dy))
    check("emu:gfx950", config, x, w, dy, **window)


def test_single_taps_run_as_a_gemm(device):
    one_in_turn(device, 0)
    x, w, dy = tensors((2, 5, 7, 24), (40, 1, 1, 24), F16, {})
    check(device, "kernel=gemm", x, w, dy)
    fused = {"bias": dy[0, 0, 0], "activation": "relu"}
    y = ops.conv2d(x, w, device=device, config="kernel=gemm", **fused)
    assert reference.conv_error(y, reference.conv, x, w, **fused) <= 1


@pytest.mark.parametrize(
    ("config", "each", "message"),
    [
        ("kernel=depthwise tile=64x64x32", 1, "tile is a setting of kernel=implicit"),
        ("halo=64", 4, "halo is a setting of kernel=grouped, not of kernel=implicit"),
        ("kernel=depthwise", 4, "each of one channel and one filter"),
        ("kernel=depthwise width=3", 1, "power of two"),
        ("kernel=depthwise width=8 columns=16", 1, "registers"),
        ("kernel=grouped", 2, "groups of 4, 8, 16 or 32"),
        ("kernel=grouped halo=8", 4, "one window covers more"),
        ("kernel=gemm", 8, "needs one tap"),
        ("split_k=-1", 8, "split_k is -1"),
    ],
)
def test_a_configuration_is_honoured_or_refused(config, each, message):
    x, w = np.ones((1, 4, 4, 8), F16), np.ones((8, 3, 3, each), F16)
    with pytest.raises(ValueError, match=message):
        ops.conv2d(x, w, groups=8 // each, config=config, device="emu:gfx942")
