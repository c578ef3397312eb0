"""Norms, softmax, reductions and quantisation, against float64."""

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, sparse, strided
from rocke import ops, reference

F32 = np.dtype(np.float32)
FLOATS = (F16, BF16, F32)


def random_rows(seed, device):
    random = np.random.default_rng([seed, *device.encode()])
    columns = int(random.choice([1, 7, 64, 200, 1001, 2048, 4104]))
    shape = (*random.integers(1, 6, random.integers(1, 3)), columns)
    dtype = FLOATS[seed % 3]

    def make(values):
        return scattered(random, values.astype(dtype), aligned=seed % 2 == 0)

    return random, shape, make


@pytest.mark.parametrize("seed", range(4))
def test_random_norms(device, seed):
    random, shape, make = random_rows(seed, device)
    x, residual = (make(random.normal(3, 2, shape)) for _ in range(2))
    weight, bias = (normal(random, shape[-1:], dtype) for dtype in (x.dtype, F32))
    out = make(np.full(shape, np.nan))
    assert ops.rms_norm(x, weight, out=out, device=device) is out
    assert reference.norm_error(out, x, weight, layer=False) <= 1
    _, total = ops.layer_norm(x, weight, bias, residual=residual, out=out, device=device)
    assert reference.norm_error(out, x, weight, bias, layer=True, residual=residual) <= 1
    assert reference.elementwise_error(total, "add", x, residual) <= 1
    assert only_wrote_inside(out)


@pytest.mark.parametrize("seed", range(4))
def test_random_softmax_and_reductions(device, seed):
    random, shape, make = random_rows(seed, device)
    x, out = make(random.normal(0, 5, shape)), make(np.full(shape, np.nan))
    options = {"axis": int(random.choice([-1, -1, 0])), "log": seed == 3}
    ops.softmax(x, out=out, device=device, **options)
    assert reference.softmax_error(out, x, **options) <= 1
    assert only_wrote_inside(out)
    function = ("sum", "mean", "max", "min")[seed]
    for axis in (-1, (0,), None):
        result = getattr(ops, function)(x, axis, keepdims=seed < 2, device=device)
        assert reference.reduce_error(result, function, x, axis, keepdims=seed < 2) <= 1


def test_a_row_read_again_for_each_pass_keeps_its_strides_and_may_be_overwritten(device):
    random = np.random.default_rng(0)
    before, added = normal(random, (2, 3, 700), F32)
    x, residual = strided(before, (1500, 2)), strided(added, (-701, 1))
    options = {"config": "lanes=128 rows=2 chunks=2 loop=yes", "device": device}
    ops.layer_norm(x, residual=residual, residual_out=residual, out=x, **options)
    assert reference.norm_error(x, before, layer=True, residual=added) <= 1
    assert np.array_equal(residual, before + added)


def test_long_sums_are_split_and_counted_exactly(device):
    ones = np.ones((1, 200_008), BF16)
    assert len(ops.explain(ops.sum, ones, device=device).specs) == 2
    assert ops.sum(ones, out_dtype="f32", device=device).tolist() == [200_008]
    assert (ops.mean(ones.reshape(-1, 8), 0, device=device) == 1).all()


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_quantised_results(device, dtype):
    random = np.random.default_rng(1)
    x, weight = normal(random, (5, 384), BF16), normal(random, (384,), BF16)
    x[2] = 0
    q, scale = ops.rms_norm(x, weight, out_dtype=dtype, device=device)
    assert reference.norm_error(q, x, weight, layer=False, scale=scale) <= 1
    q, scale = ops.smooth_quant(x, weight, group=128, out_dtype=dtype, device=device)
    assert (q.dtype.name, scale.shape) == (dtype, (5, 3))
    assert reference.smooth_quant_error(q, scale, x, weight) <= 1
    assert reference.smooth_quant_error(q, scale * 1.01, x, weight) > 1
    x[0, 5] = np.nan
    scale = ops.smooth_quant(x, weight, group=128, out_dtype=dtype, device=device)[1]
    assert np.flatnonzero(np.isnan(scale)).tolist() == [0]


def test_the_variance_does_not_cancel(device):
    x = np.tile(np.float32([9999, 10001]), (1, 512))
    result = ops.layer_norm(x, np.ones(1024, F32), np.zeros(1024, F32), device=device)
    np.testing.assert_allclose(result[0], np.tile([-0.999995, 0.999995], 512), rtol=3e-7)


@pytest.mark.parametrize("device", ["emu:gfx942", "emu:gfx1201"])
def test_rows_more_than_two_gibibytes_apart(device):
    x = sparse(np.float32([[1] * 16, [2] * 16]), (2**29 + 16, 1))
    assert ops.sum(x, device=device).tolist() == [16, 32]


def test_infinities_and_nan(device):
    x = np.float32(
        [[0, -np.inf, 0, -np.inf], [-np.inf] * 4, [1, np.nan, 2, 3], [3e38, -3e38, 0, 0]]
    )
    wanted = [[0.5, 0, 0.5, 0], [np.nan] * 4, [np.nan] * 4, [1, 0, 0, 0]]
    np.testing.assert_array_equal(ops.softmax(x, device=device), wanted)
    np.testing.assert_array_equal(ops.max(x, device=device), x.max(1))
    np.testing.assert_array_equal(ops.min(x, device=device), x.min(1))


def test_empty_rows_and_batches(device):
    assert ops.sum(np.ones((3, 0), F32), device=device).tolist() == [0, 0, 0]
    assert np.isnan(ops.mean(np.ones((3, 0), F32), device=device)).all()
    assert ops.explain(ops.rms_norm, np.ones((0, 8), F16), device=device).specs == []


X = np.ones((4, 64), F16)


@pytest.mark.parametrize(
    ("op", "arguments", "keywords", "message"),
    [
        (ops.rms_norm, (X, X[0, :63]), {}, r"weight has shape \(63,\), which does not broadcast"),
        (ops.rms_norm, (X.astype(np.int32),), {}, "float16, bfloat16 or float32, not int32"),
        (ops.rms_norm, (X,), {"eps": -1.0}, "eps is -1"),
        (ops.rms_norm, (X,), {"residual_out": X.copy()}, "needs residual="),
        (ops.rms_norm, (X,), {"epsilon": 1}, "takes no argument epsilon"),
        (ops.softmax, (X, 2), {}, "there is no axis 2"),
        (ops.softmax, (X,), {"config": "lanes=2 rows=32"}, "Add loop=yes"),
        (ops.softmax, (X,), {"config": "lanes=48"}, "power of two"),
        (ops.silu, (X,), {"config": "loop=yes split=2"}, "reductions take split"),
        (ops.softmax, (X,), {"config": "lanes=64 split=128"}, "as many lanes"),
        (ops.softmax, (X,), {"config": "access=staged"}, "needs rows=8 or more"),
        (ops.softmax, (X,), {"config": "rows=8 access=staged loop=yes"}, "takes no loop"),
        (ops.softmax, (X, 0), {"config": "access=peeled"}, "only access=plain"),
        (ops.silu, (X,), {"config": "rows=8 access=staged"}, "need another access"),
        (ops.softmax, (X,), {"out": nans((4, 63), F16)}, "out has shape"),
        (ops.max, (X[:, :0],), {}, "axis 1 is empty"),
        (ops.sum, (X, (1, -1)), {}, "named twice"),
        (ops.smooth_quant, (X,), {"group": 48}, "must divide"),
        (ops.smooth_quant, (X,), {"out_dtype": ml_dtypes.bfloat16}, "int8 or an 8-bit float"),
    ],
)
def test_refusals(op, arguments, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(*arguments, device="emu:gfx942", **keywords)


@pytest.mark.parametrize(("width", "value"), [(768, 12345.678), (1000, 1000000.3), (70000, 1000.1)])
def test_layer_norm_of_a_constant_float32_row_is_zero(device, width, value):
    assert (
        np.abs(ops.layer_norm(np.full((1, width), value, np.float32), device=device)).max() < 1e-4
    )


@pytest.mark.parametrize("layer", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_norm_takes_rows_whose_squares_leave_float32(device, layer, dtype):
    sizes = np.array([1, 1e20, 5e37, 1e-20, 1e-30, 1e-39, 1])[:, None]
    x = (np.random.default_rng(0).standard_normal((7, 200)) * sizes).astype(dtype)
    op = ops.layer_norm if layer else ops.rms_norm
    for config in (None, "lanes=128 rows=2 loop=yes"):
        for eps in (0, 1e-5):
            out = op(x, eps=eps, config=config, device=device)
            assert reference.norm_error(out, x, layer=layer, eps=eps) <= 1, (config, eps)
            # Rows do not depend on their neighbours.
            assert np.array_equal(
                out[:1], op(x[[0] * 7], eps=eps, config=config, device=device)[:1]
            )


def test_the_layer_norm_of_a_huge_constant_row_is_its_bias(device):
    x, bias = np.full((2, 64), 2.0**127, F32), np.arange(64, dtype=F32)
    assert (ops.layer_norm(x, None, bias, device=device) == bias).all()


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_rows_of_any_size_are_quantized_to_their_own_scale(device, dtype):
    sizes = np.array([1e-44, 1e-41, 1e-37, 1e-33, 3e38, 0])[:, None]
    x = (np.linspace(-1, 1, 40) * sizes).astype(F32)
    out, scale = ops.smooth_quant(x, out_dtype=dtype, device=device)
    assert reference.smooth_quant_error(out, scale, x) <= 1
    restored = out.astype(np.float64) * scale[:, None]
    assert (abs(restored - x) <= sizes / 8).all() and (scale > 0).all()


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_softmax_keeps_subnormal_probabilities(device, dtype):
    x = np.array([[0, 0, -88, -90, -100, -200]], dtype)
    out = ops.softmax(x, device=device)
    assert reference.softmax_error(out, x) <= 1
    assert float(out[0, 3]) / np.exp(-90) == pytest.approx(0.5, rel=0.15)
