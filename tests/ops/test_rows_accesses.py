"""Rows that are peeled, staged, streamed or split, in every op that takes them so."""

import re

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, strided
from rocke import ops, reference

F32 = np.dtype(np.float32)
PEELED = "lanes=64 rows=2 chunks=2 access=peeled"
STAGED = "lanes=4 rows=16 chunks=13 access=staged"
SPLIT = "lanes=64 rows=1 chunks=1 split=4 access=peeled"
# Each is a configuration, and a shape and a type that it can run.
WAYS = [
    (PEELED + " early=yes", (9, 1001), BF16),
    ("lanes=64 rows=1 chunks=3 parts=2 access=peeled", (3, 1301), BF16),
    ("lanes=16 rows=4 chunks=1 access=peeled", (5, 7), F16),
    ("lanes=64 rows=2 chunks=2 loop=yes access=peeled kept=2", (4, 1203), F32),
    (STAGED, (37, 49), BF16),
    ("lanes=1 rows=64 chunks=3 access=staged", (67, 6), F32),
    (SPLIT, (3, 1499), BF16),
    ("lanes=128 rows=1 chunks=1 loop=yes split=3", (2, 2600), F32),
    ("lanes=1024 rows=1 chunks=1 loop=yes", (1, 9000), F16),
]
each_way = pytest.mark.parametrize(("config", "shape", "dtype"), WAYS, ids=range(len(WAYS)))


@each_way
def test_norms(device, config, shape, dtype):
    random = np.random.default_rng(0)
    before, added = normal(random, (2, *shape), dtype) + dtype.type(3)
    weight, bias = (strided(normal(random, shape[1:], each)) for each in (dtype, F32))
    x, residual = strided(before), strided(added)
    options = {"config": config, "device": device}
    q, scale = ops.rms_norm(x, weight, out_dtype="int8", **options)
    assert reference.norm_error(q, x, weight, layer=False, scale=scale) <= 1
    ops.layer_norm(x, weight, bias, residual=residual, residual_out=residual, out=x, **options)
    assert reference.norm_error(x, before, weight, bias, layer=True, residual=added) <= 1
    assert reference.elementwise_error(residual, "add", before, added) <= 1
    assert only_wrote_inside(x) and only_wrote_inside(residual)


@each_way
def test_softmax_sum_and_argmax(device, config, shape, dtype):
    values = 5 * np.random.default_rng(1).standard_normal(shape)
    values[0, :-1] = -np.inf  # whole threads and spans then see nothing else
    x, out = strided(values.astype(dtype)), nans(shape, dtype)
    options = {"config": config, "device": device}
    ops.softmax(x, out=out, **options)
    assert reference.softmax_error(out, x) <= 1 and only_wrote_inside(out)
    options["config"] = re.sub(r"(early|parts|kept)=\w+", "", config)
    x[0] = 1
    assert (ops.sum(x, out_dtype="f32", **options)[0]) == shape[1]
    x[-1, [shape[1] // 2, -1]] = 99
    assert np.array_equal(ops.argmax(x, -1, **options), x.astype(F32).argmax(-1))


@pytest.mark.parametrize(
    ("config", "columns"), [(PEELED, 301), (STAGED, 51), (SPLIT, 999), ("loop=yes kept=1", 600)]
)
def test_rows_whose_squares_leave_float32_may_be_overwritten(device, config, columns):
    sizes = np.array([1, 1e20, 5e37, 1e-30, 1])[:, None]
    before = (np.random.default_rng(2).standard_normal((5, columns)) * sizes).astype(F32)
    x, options = strided(before), {"eps": 0, "config": config, "device": device}
    q, scale = ops.rms_norm(x, out_dtype="int8", **options)
    assert reference.norm_error(q, x, layer=False, eps=0, scale=scale) <= 1
    ops.layer_norm(x, out=x, **options)
    assert reference.norm_error(x, before, layer=True, eps=0) <= 1


@pytest.mark.parametrize("config", ["lanes=64 loop=yes", "lanes=64 loop=yes split=4"])
def test_a_variance_that_is_taken_in_one_pass_does_not_cancel(device, config):
    x = np.tile(np.float32([[9999, 10001], [1000000.3, 1000000.3]]), (1, 2500))
    result = ops.layer_norm(x, config=config, device=device)
    np.testing.assert_allclose(result[0], np.tile([-0.999995, 0.999995], 2500), rtol=1e-6)
    assert np.abs(result[1]).max() < 1e-4


def test_infinities_and_nan_in_a_split_softmax(device):
    x = np.zeros((4, 900), F32)
    x[0], x[1, 700], x[2, 3], x[3, :2] = -np.inf, np.nan, np.inf, (3e38, -3e38)
    out = ops.softmax(x, config=SPLIT, device=device)
    assert np.isnan(out[:3]).all() and out[3].tolist() == [1] + [0] * 899


def test_peeled_tensors_need_not_share_their_alignment(device):
    random = np.random.default_rng(3)
    x = strided(normal(random, (8, 333), BF16), (-340, 1), offset=3)
    y, out = strided(normal(random, (333,), F16), offset=5), nans((8, 333), F32, (337, 1), 1)
    ops.rms_norm(x, y, out=out, config=PEELED, device=device)
    assert reference.norm_error(out, x, y, layer=False) <= 1 and only_wrote_inside(out)
    ops.add(x, y, out=out, config="lanes=16 rows=4 access=peeled", device=device)
    assert reference.elementwise_error(out, "add", x, y) <= 1 and only_wrote_inside(out)


def test_a_softmax_down_the_columns_is_split(device):
    x = normal(np.random.default_rng(4), (700, 16), BF16)
    out = ops.softmax(x, 0, config="lanes=32 rows=2 loop=yes split=4", device=device)
    assert reference.softmax_error(out, x, 0) <= 1


@pytest.mark.parametrize("device", ["emu:gfx942", "emu:gfx1201"])
@pytest.mark.parametrize(
    ("shape", "word"),
    [((4096, 5025), "access=peeled"), ((200_000, 49), "access=staged"), ((4, 400_000), "split=")],
)
def test_the_dispatcher_takes_each_way_where_it_pays(device, shape, word):
    assert word in ops.explain(ops.softmax, np.empty(shape, BF16), device=device).config
