"""Convolution, its gradients, pooling and im2col, against float64."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, sparse, strided
from rocke import ops, reference

CONVS = {3: ops.conv1d, 4: ops.conv2d, 5: ops.conv3d}


def check_all_three(device, x, w, place=strided, config=None, **window):
    random = np.random.default_rng(0)
    shape = reference.conv(x, w, **window).shape
    dy = place(normal(random, shape, x.dtype))
    passes = [
        (CONVS[x.ndim], reference.conv, x, w, shape, {}),
        (
            ops.conv_data_grad,
            reference.conv_data_grad,
            dy,
            w,
            x.shape,
            {"input_size": x.shape[1:-1]},
        ),
        (
            ops.conv_weight_grad,
            reference.conv_weight_grad,
            x,
            dy,
            w.shape,
            {"kernel_size": w.shape[1:-1]},
        ),
    ]
    for op, exact, a, b, result_shape, more in passes:
        out = place(np.full(result_shape, np.nan, x.dtype))
        op(a, b, out=out, device=device, config=config, **window)
        assert reference.conv_error(out, exact, a, b, **window, **more) <= 1, op.__name__
        assert only_wrote_inside(out)


@pytest.mark.parametrize("seed", range(6))
def test_random_geometries(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    rank, dtype = seed % 3 + 1, (F16, BF16, F16, BF16, np.float32, F16)[seed]
    groups, channels, filters = [
        (1, 40, 72),
        (2, 16, 24),
        (1, 13, 21),
        (24, 1, 1),
        (3, 4, 6),
        (5, 1, 2),
    ][seed]
    taps, stride, dilation = (
        random.integers(1, most, rank).tolist() for most in (4, 4 - rank // 3, 3)
    )
    padding = random.integers(0, 3, 2 * rank).tolist()
    size = random.integers(5, (40, 12, 7)[rank - 1], rank)

    def place(values):
        return scattered(random, values) if seed in (2, 4) else strided(values)

    x = place(normal(random, (2, *size, groups * channels), dtype))
    w = place(normal(random, (groups * filters, *taps, channels), dtype))
    check_all_three(
        device, x, w, place, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def test_every_configuration_with_every_fusion(device):
    random = np.random.default_rng(1)
    batch = 1 if device.startswith("emu") else 9  # TMA does not gather from a small tensor
    x, w = strided(normal(random, (batch, 13, 11, 72), BF16)), normal(random, (40, 2, 3, 72), BF16)
    keywords = {
        "padding": (1, 0, 2, 1),
        "bias": normal(random, (40,), np.float32),
        "residual": normal(random, (batch, 13, 12, 40), BF16),
        "activation": "silu",
    }
    for candidate in ops.explain(ops.conv2d, x, w, device=device, **keywords).candidates:
        assert not candidate.obstacle
        y = ops.conv2d(x, w, device=device, config=candidate.config, **keywords)
        assert reference.conv_error(y, reference.conv, x, w, **keywords) <= 1, candidate.config
    w[0, 0, 0, 0] += 1
    assert reference.conv_error(y, reference.conv, x, w, **keywords) > 1


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "window"),
    [
        ((3, 16, 16, 64), (48, 1, 1, 32), {"groups": 2}),
        (
            (8, 23, 19, 128),
            (80, 3, 2, 64),
            {"groups": 2, "stride": (2, 1), "dilation": (1, 3), "padding": 2},
        ),
        ((4, 64, 70, 3), (64, 7, 7, 3), {"stride": 2, "padding": 3}),
        ((4, 700, 96), (96, 5, 96), {"padding": (4, 0)}),
    ],
)
def test_shapes_of_real_networks(device, x_shape, w_shape, window):
    if device.startswith("emu"):
        x_shape = (2, *(min(size, 16) for size in x_shape[1:-1]), x_shape[-1])
    random = np.random.default_rng(2)
    check_all_three(
        device, strided(normal(random, x_shape, F16)), normal(random, w_shape, F16), **window
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("pixels=2 tile=128x128x32", "direct kernel, which has no other setting"),
        ("pixels=0", "pixels is 0, but must be from 1 to 8"),
    ],
)
def test_a_direct_configuration_is_honoured_or_refused(config, message):
    x, w = np.ones((1, 4, 4, 8), F16), np.ones((8, 3, 3, 8), F16)
    with pytest.raises(ValueError, match=message):
        ops.conv2d(x, w, config=config, device="emu:gfx942")


def test_weight_gradient_of_single_pixels(device):
    x, dy = np.ones((3, 1, 1, 1), F16), np.ones((3, 2, 2, 3), F16)
    dw = ops.conv_weight_grad(x, dy, (3, 2), padding=(2, 1), stride=(2, 1), device=device)
    assert dw[..., 0].tolist() == [[[3, 3], [0, 0], [3, 3]]] * 3


@pytest.mark.parametrize("device", ["emu:gfx950", "emu:gfx1151"])
def test_images_more_than_four_gibibytes_apart(device):
    random = np.random.default_rng(3)
    x, w = (
        sparse(normal(random, (2, 4, 4, 32), F16), (2**31 + 64, 128, 32, 1)),
        normal(random, (32, 3, 3, 32), F16),
    )
    for candidate in ops.explain(ops.conv2d, x, w, device=device).candidates:
        if not candidate.obstacle:
            y = ops.conv2d(x, w, device=device, config=candidate.config)
            assert reference.conv_error(y, reference.conv, x, w) <= 1


def test_empty_tensors(device):
    x, w = np.ones((0, 4, 8), F16), np.ones((2, 3, 8), F16)
    assert ops.conv1d(x, w, device=device).shape == (0, 2, 2)
    assert ops.im2col(x, 3, device=device).shape == reference.im2col(x, 3).shape == (0, 2, 24)
    assert not ops.conv_weight_grad(x, x[:, :2, :2], out=nans(w.shape, F16), device=device).any()
    y = ops.conv1d(np.ones((1, 4, 0), F16), w[..., :0], bias=F16.type([1, 2]), device=device)
    assert y.tolist() == [[[1, 2], [1, 2]]]


@pytest.mark.parametrize("seed", range(3))
def test_pooling_and_im2col(device, seed):
    random = np.random.default_rng(seed)
    shape, dtype = [((2, 20, 16), BF16), ((2, 9, 8, 5), F16), ((1, 5, 6, 7, 4), np.float32)][seed]
    x = scattered(
        random,
        normal(random, shape, dtype) - dtype.type(1) if seed < 2 else normal(random, shape, dtype),
    )
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 1 + seed % 2}
    for name, more in (
        ("max_pool", {"ceil_mode": seed > 0}),
        ("avg_pool", {"ceil_mode": seed > 0, "count_include_pad": seed != 1}),
        ("im2col", {}),
    ):
        result = getattr(ops, name)(x, device=device, **window, **more)
        assert reference.pool_error(result, getattr(reference, name), x, **window, **more) <= 1


X, W = np.ones((1, 5, 5, 8), F16), np.ones((4, 3, 3, 8), F16)


@pytest.mark.parametrize(
    ("op", "arguments", "keywords", "message"),
    [
        (ops.conv2d, (X, W), {"dilation": 3}, "covers 7 elements, but the padded input has only 5"),
        (ops.conv2d, (X, W), {"stride": 0}, "stride is 0"),
        (ops.conv2d, (X, W), {"padding": -1}, "padding is -1"),
        (ops.conv2d, (X, W), {"padding": (1, 1, 1)}, "or two for each"),
        (ops.conv2d, (X, W), {"groups": 3}, "must divide both"),
        (ops.conv2d, (X, W), {"groups": 2}, "the last axis of w must have 4, not 8"),
        (ops.conv2d, (X, W.astype(BF16)), {}, "must be float16, not bfloat16"),
        (ops.conv2d, (X, W), {"bias": X[0, 0, 0]}, "bias has shape"),
        (ops.conv2d, (X, W), {"activation": "swiglu"}, "swiglu"),
        (ops.conv2d, (X[0], W), {}, r"must be \[N, H, W, C\]"),
        (ops.conv_data_grad, (X, W, 5), {}, r"dy has shape \(1, 5, 5, 8\), but must have"),
        (ops.conv_weight_grad, (X, X), {}, "needs kernel_size"),
        (ops.max_pool, (X, 2), {"padding": 2}, "nothing but padding"),
    ],
)
def test_refusals(op, arguments, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(*arguments, device="emu:gfx942", **keywords)


def test_rounding_up_lets_the_only_window_overhang(device):
    x = np.float32([1, 2, 3, 6]).reshape(1, 2, 2, 1)
    options = {"stride": 2, "ceil_mode": True, "device": device}
    assert ops.max_pool(x, 3, **options).tolist() == [[[[6]]]]
    assert ops.avg_pool(x, 3, **options).tolist() == [[[[3]]]]
    with pytest.raises(ValueError, match="covers 4 elements"):
        ops.max_pool(x, 4, **options)
