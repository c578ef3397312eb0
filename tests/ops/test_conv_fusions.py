"""A batch norm, a residual and an epilogue in each kernel of convolution, and first layers."""

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from helpers.extremes import each_candidate
from helpers.products import one_in_turn, seeded
from rocke import ops, reference

F32 = np.dtype(np.float32)


def batch_norm(random, filters, dtype=F32):
    names = ("norm_mean", "norm_variance", "norm_weight", "norm_bias")
    norm = {name: strided(normal(random, filters, dtype)) for name in names}
    np.abs(norm["norm_variance"], out=norm["norm_variance"])
    return norm | {"norm_eps": 0.01}


def channels_first(array):
    """The same elements, in PyTorch's default order in memory."""
    return np.moveaxis(strided(np.ascontiguousarray(np.moveaxis(array, -1, 1))), 1, -1)


def check(device, x, w, config=None, **keywords):
    out = nans(reference.conv(x, w, **keywords).shape, keywords.pop("out_dtype", x.dtype))
    getattr(ops, f"conv{x.ndim - 2}d")(x, w, out=out, device=device, config=config, **keywords)
    assert reference.conv_error(out, reference.conv, x, w, **keywords) <= 1, config
    assert only_wrote_inside(out)
    return out


@rk.kernel
def by_place(x, row, column):
    return rk.minimum(x, 2.0) + (row * 3 + column) % 7


KERNELS = [
    ("kernel=depthwise columns=4", 24, 1),
    ("kernel=grouped halo=64", 24, 4),
    ("kernel=stem", 3, 3),
    ("pixels=2", 24, 8),
    ("split_k=1", 24, 8),
    ("split_k=3", 48, 48),
]


@pytest.mark.parametrize("turn", range(len(KERNELS)))
def test_each_kernel_applies_a_norm_a_residual_and_a_function(device, turn):
    one_in_turn(device, turn)
    (config, channels, each), random = KERNELS[turn], seeded(turn)
    x, w = normal(random, (2, 5, 6, channels), BF16), normal(random, (24, 3, 3, each), BF16)
    fused = batch_norm(random, 24, (F32, BF16)[turn % 2]) | {
        "padding": 1,
        "groups": channels // each,
        "bias": normal(random, 24, BF16),
        "residual": scattered(random, normal(random, (2, 5, 6, 24), BF16)),
        "activation": "relu",
    }
    if "split_k" in config:
        ranked = ops.explain(ops.conv2d, x, w, device=device, **fused).candidates
        config = next(each.config for each in ranked if "tile=" in each.config) + " " + config
    y = check(device, x, w, config, **fused)
    assert reference.conv_error(y, reference.conv, x, w, **fused | {"norm_eps": 0.1}) > 1

    y = ops.conv2d(x, w, device=device, config=config, epilogue=by_place, out_dtype=F32, **fused)
    pixel, channel = np.indices((60, 24))
    wanted = (
        np.minimum(reference.conv(x, w, **fused), 2).reshape(60, 24) + (pixel * 3 + channel) % 7
    )
    np.testing.assert_allclose(y.reshape(60, 24), wanted, atol=1e-3)


def test_the_implicit_kernels_tiles_apply_a_norm(device):
    random, emulated = seeded(7), device.startswith("emu")
    for taps in (3,) if emulated else (1, 3):
        shape = (1, 9, 8) if emulated else (24, 29, 31)  # a workgroup then has several tiles
        x, w = normal(random, (*shape, 32), F16), normal(random, (328, taps, taps, 32), F16)
        fused = batch_norm(random, 328, F16) | {"padding": taps // 2}
        fused["residual"] = normal(random, (*shape, 328), F16)
        for config, y in each_candidate(ops.conv2d, x, w, count=3, device=device, **fused):
            assert reference.conv_error(y, reference.conv, x, w, **fused) <= 1, config


def test_two_teams_take_any_result_and_residual(device):
    if rocke.device(device).arch != "sm_90a":
        pytest.skip("two teams need wgmma")
    random = seeded(8)
    x, w = normal(random, (20, 30, 33, 128), BF16), normal(random, (272, 1, 1, 64), BF16)
    shape = (20, 30, 33, 272)
    fused = batch_norm(random, 272) | {"groups": 2, "activation": "relu"}
    ranked = ops.explain(ops.conv2d, x, w, device=device, **fused).candidates
    config = next(each.config for each in ranked if "teams=2" in each.config)
    for out, dtype in ((nans(shape, F32), F32), (nans(shape, BF16, offset=1), BF16), (None, BF16)):
        fused["residual"] = normal(random, shape, dtype)
        residual = fused["residual"].copy()
        out = residual if out is None else out
        ops.conv2d(x, w, out=out, device=device, config=config, **fused | {"residual": residual})
        assert reference.conv_error(out, reference.conv, x, w, **fused) <= 1


@pytest.mark.parametrize(
    "names", [("weight",), ("bias",), ("mean", "variance"), ("weight", "bias")], ids="+".join
)
def test_each_part_of_a_norm_may_be_left_out(device, names):
    one_in_turn(device, len("".join(names)))
    random = seeded(len(names))
    x, w = normal(random, (2, 20, 16), F16), normal(random, (24, 3, 16), F16)
    norm = batch_norm(random, 24)
    check(device, x, w, **{f"norm_{name}": norm[f"norm_{name}"] for name in names})


STEMS = [
    ((2, 37, 41, 3), (64, 7, 7), BF16, {"stride": 2, "padding": 3}, "rows=16"),
    ((3, 9, 20, 1), (5, 5, 3), F16, {"padding": (2, 0, 1, 4), "dilation": (1, 2)}, "rows=8"),
    ((1, 20, 70, 4), (96, 4, 4), F16, {"stride": 4}, "rows=8"),
]


@pytest.mark.parametrize("turn", range(len(STEMS)))
def test_the_stem_kernel_reads_both_tensors_where_they_are(device, turn):
    if turn > 0:  # each target's atom has its own layout
        one_in_turn(device, turn)
    (shape, filters, dtype, window, config), random = STEMS[turn], seeded(turn)
    place = strided if turn == 1 else channels_first
    x, w = (place(normal(random, each, dtype)) for each in (shape, (*filters, shape[-1])))
    check(device, x, w, f"kernel=stem {config}", **window, **batch_norm(random, filters[0]))


def test_a_workgroup_of_the_stem_kernel_takes_several_tiles(device):
    one_in_turn(device, 3)
    random = seeded(3)
    x = normal(random, (3 * rocke.device(device).compute_units + 1, 2, 2, 2), F16)
    check(device, x, normal(random, (8, 2, 2, 2), F16), "kernel=stem")


def test_a_max_pool_keeps_nan_and_both_infinities(device):
    x = F16.type([-np.inf, -np.inf, -1, np.inf, -2, np.nan, -3, -0.0]).reshape(1, 1, 8, 1)
    for taps in (1, 5):  # a small window is unrolled
        window = {"kernel_size": (taps, 2), "stride": (1, 1), "padding": (taps // 2, 1)}
        y = ops.max_pool(x, device=device, **window)
        np.testing.assert_array_equal(y, reference.max_pool(x, **window))


def test_an_infinity_reaches_only_the_stems_sums_that_it_is_a_term_of(device):
    one_in_turn(device, 1)
    x, w = np.ones((1, 9, 9, 3), F16), np.ones((8, 3, 3, 3), F16)
    x[0, 4, 4, 1] = x[0, 0, 0, 0] = np.inf
    y = ops.conv2d(x, w, device=device, config="kernel=stem")
    np.testing.assert_array_equal(y, reference.conv(x, w))


PATCHES = [
    ((2, 32, 50, 3), (16, 16), 16, channels_first, channels_first),
    ((2, 28, 42, 3), (14, 14), 14, channels_first, strided),
    ((2, 21, 17, 5), (3, 2), 4, strided, channels_first),
    ((5, 2, 6, 6, 3), (2, 6, 6), 1, channels_first, channels_first),
]


@pytest.mark.parametrize("turn", range(len(PATCHES)))
def test_windows_that_do_not_overlap_are_rows_of_a_product(device, turn):
    one_in_turn(device, turn)
    (shape, taps, stride, place_x, place_w), random = PATCHES[turn], seeded(turn)
    x, w = place_x(normal(random, shape, F16)), place_w(normal(random, (72, *taps, shape[-1]), F16))
    fused = {"stride": stride, "bias": normal(random, 72, F16)}
    op = getattr(ops, f"conv{len(taps)}d")
    for config, y in each_candidate(op, x, w, count=2, device=device, **fused):
        assert reference.conv_error(y, reference.conv, x, w, **fused) <= 1, config


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90a"])
def test_a_layer_of_resnet_is_one_launch(arch):
    fused = {"batch": 32, "norm": True, "activation": "relu"}
    for layer in (
        {"size": 224, "channels": 3, "kernel_size": 7, "stride": 2, "padding": 3},
        {"size": 56, "channels": 64},
        {"size": 28, "channels": 128, "filters": 512, "kernel_size": 1, "padding": 0},
    ):
        problem = rocke.tuning.problem("conv2d", residual="filters" in layer, **layer, **fused)
        assert len(problem.plan(arch).specs) == 1, layer


ONES = np.ones(4, F32)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"norm_mean": ONES}, "Give both or neither"),
        ({"norm_weight": ONES, "norm_eps": 0.1}, "added to norm_variance, and there is none"),
        ({"norm_mean": ONES, "norm_variance": ONES, "norm_eps": -1.0}, "must not be negative"),
        ({"norm_bias": ONES[:3]}, "norm_bias has shape"),
        ({"norm_weight": np.ones(4, np.int32)}, "norm_weight"),
        ({"epilogue": abs}, "kernel-language function"),
        ({"epilogue": "x + 1"}, "not a kernel in text form"),
        ({"config": "kernel=stem"}, "up to 4 channels"),
        ({"config": "rows=8"}, "rows is a setting of kernel=stem"),
    ],
)
def test_refusals(keywords, message):
    x, w = np.ones((1, 5, 5, 8), F16), np.ones((4, 3, 3, 8), F16)
    with pytest.raises((ValueError, TypeError), match=message):
        ops.conv2d(x, w, device="emu:gfx942", **keywords)
