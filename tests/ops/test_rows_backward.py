"""The backward passes of the row and elementwise ops, against float64."""

from functools import partial

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered
from rocke import ops, reference
from rocke.catalogue.elementwise import BINARY, GATES, UNARY

F32 = np.dtype(np.float32)
FLOATS = (F16, BF16, F32)


def seeds(device, emulated, real):
    return range(emulated if device.startswith("emu") else real)


def draw(seed, device):
    random = np.random.default_rng([seed, *device.encode()])

    def make(values, dtype=FLOATS[seed % 3]):
        return scattered(random, values.astype(dtype), aligned=seed % 2 == 0)

    return random, make


def norm_error(layer, *arrays, device, config=None, **keywords):
    op = ops.layer_norm_backward if layer else ops.rms_norm_backward
    results = op(*arrays, **keywords, device=device, config=config)
    results = results if isinstance(results, tuple) else (results,)
    return reference.norm_backward_error(results, *arrays, layer=layer, **keywords)


def test_random_norms(device):
    for seed in seeds(device, 4, 60):
        random, make = draw(seed, device)
        most = 6 if device.startswith("emu") else 40
        columns = random.choice([1, 7, 64, 128, 200, 1001, 2048, 4104, *[20000] * (most > 6)])
        shape, layer = (*random.integers(1, most, random.integers(1, 3)), columns), seed % 4 < 2
        x, dout = make(random.normal(3, 2, shape)), make(random.normal(0.5, 1, shape))
        own = shape[-2:] if random.random() < 0.25 else shape[-1:]
        weights = [make(random.normal(1, 1, own), random.choice(FLOATS)) for _ in range(1 + layer)]
        others = {
            name: make(random.normal(0, 1, shape))
            for name in ("residual", "dresidual")
            if random.random() < 0.5
        }
        others["offset"] = float(random.integers(2))
        outputs = dict(zip(("dx", "dweight", "dbias"), (x, *weights)))
        outputs = {name: make(np.full(t.shape, np.nan), t.dtype) for name, t in outputs.items()}
        op = ops.layer_norm_backward if layer else ops.rms_norm_backward
        results = op(dout, x, *weights, **others, **outputs, device=device)
        error = reference.norm_backward_error(results, dout, x, *weights, layer=layer, **others)
        assert error <= 1, seed
        assert all(map(only_wrote_inside, results))


@pytest.mark.parametrize(
    ("layer", "columns", "config"),
    [
        (False, 64, "lanes=8 rows=8 chunks=1 resident=1 ahead=registers"),
        (True, 1000, "lanes=128 rows=2 chunks=1 resident=1 ahead=cache lean=yes"),
        (True, 1001, "lanes=64 rows=1 chunks=1 loop=yes access=peeled"),
        (False, 2048, "lanes=64 rows=1 chunks=1 split=4"),
    ],
)
def test_rows_whose_squares_leave_float32_among_others(device, layer, columns, config):
    """With eps=0, a turn's rows past the end have an infinite factor too."""
    if device.startswith("emu"):
        device = rocke.open_emulator(device[4:], compute_units=2, strict=True)
    random = np.random.default_rng(columns)
    rows = 37 if columns == 64 else 9
    x, dout = normal(random, (2, rows, columns), F32)
    x[1], x[6], x[-1] = x[1] * 1e30, x[6] * 1e-30, x[-1] * 1e25
    arrays = [each.astype(BF16) for each in (dout, x)] + [normal(random, (columns,), F32)]
    assert norm_error(layer, *arrays, eps=0.0, device=device, config=config) <= 1


def test_a_frozen_weight_may_differ_between_rows_that_share_a_bias(device):
    if device.startswith("emu"):
        device = rocke.open_emulator(device[4:], compute_units=1, strict=True)
    dout, x, weight = normal(np.random.default_rng(0), (3, 600, 8), F16)
    dx, dbias = ops.layer_norm_backward(dout, x, weight, x[0], frozen_weight=True, device=device)
    assert reference.norm_backward_error((dx, None, dbias), dout, x, weight, x[0], layer=True) <= 1


def test_a_large_mean_does_not_cancel_the_gradient(device):
    random = np.random.default_rng(0)
    x, dout = normal(random, (2, 3, 100), F32)
    dx = ops.layer_norm_backward(dout, x + np.float32(1e5), device=device)
    (exact,) = reference.layer_norm_backward(dout, x + np.float32(1e5))
    np.testing.assert_allclose(dx, exact, atol=1e-5)


def test_the_allowance_refuses_a_wrong_gradient():
    random = np.random.default_rng(0)
    dout, x, weight = (normal(random, shape, F32) for shape in ((50, 256), (50, 256), (256,)))
    dx, dweight = (each.astype(F32) for each in reference.rms_norm_backward(dout, x, weight))
    short = reference.rms_norm_backward(dout[1:], x[1:], weight)[1].astype(F32)
    error = partial(reference.norm_backward_error, layer=False, dout=dout, x=x, weight=weight)
    assert error((dx, dweight)) <= 1 < min(error((dx * 1.0001, dweight)), error((dx, short)))


def test_no_rows_give_zeros_for_the_weights(device):
    x, weight = np.empty((0, 8), F16), np.ones(8, F16)
    given = {"dweight": nans((8,), F16), "dbias": nans((8,), F32)}
    ops.layer_norm_backward(x, x, weight, weight, **given, device=device)
    assert not any(each.any() for each in given.values())


def test_a_rows_gradient_can_be_independent_of_its_batch(device):
    random = np.random.default_rng(0)
    dout, x = normal(random, (2, 9, 1000), F32)
    with rocke.batch_invariant():
        many = ops.layer_norm_backward(dout, x, x[0], x[1], device=device)[0]
        one = ops.layer_norm_backward(dout[4:5], x[4:5], x[0], frozen_weight=True, device=device)
    np.testing.assert_array_equal(many[4:5], one)


def test_many_rows_of_every_width_that_takes_turns(device):
    if device.startswith("emu"):
        pytest.skip("too slow for the emulator")
    random = np.random.default_rng(0)
    for index, columns in enumerate((40, 768, 1024, 2560, 4096, 5120, 7168, 12288, 16384, 2001)):
        shape, dtype = (3_000_000 // columns + 300, columns), FLOATS[index % 3]
        dout, x, extra = normal(random, (3, *shape), dtype)
        weights = x[: 1 + index % 2]
        assert norm_error(index % 2 == 1, dout, x, *weights, dresidual=extra, device=device) <= 1


def test_a_weights_gradient_has_the_same_bits_every_time(device):
    if device.startswith("emu"):
        pytest.skip("the order of workgroups varies only on a GPU")
    dout, x = normal(np.random.default_rng(0), (2, 5000, 520), F32)
    first, *others = (ops.rms_norm_backward(dout, x, x[0], device=device) for _ in range(4))
    assert all(np.array_equal(first[1], each[1]) for each in others)
    assert reference.norm_backward_error(first, dout, x, x[0], layer=False) <= 1


def test_random_softmax(device):
    for seed in seeds(device, 2, 24):
        random, make = draw(seed, device)
        columns = random.choice([1, 7, 200, 1001, 4104, *[50257] * (seed > 1)])
        shape = (*random.integers(1, 6, random.integers(1, 3)), columns)
        options = {"axis": int(random.choice([-1, -1, 0])), "log": bool(random.integers(2))}
        y = make(reference.softmax(random.normal(0, 3, shape), **options))
        dout, dx = make(random.normal(0, 1, shape)), make(np.full(shape, np.nan))
        ops.softmax_backward(dout, y, dx=dx, device=device, **options)
        assert reference.softmax_backward_error(dx, dout, y, **options) <= 1, seed
        assert only_wrote_inside(dx)


def test_random_rotations(device):
    for seed in seeds(device, 3, 36):
        random, make = draw(seed, device)
        dim = int(random.choice([6, 64, 80, 128]))
        pairs = dim // 2 if random.random() < 0.7 else dim // 4
        shape = (*random.integers(1, 6, 3), dim)
        arrays = [make(random.normal(0, 1, shape)), *normal(random, (2, 9, pairs), F32)]
        arrays += [random.integers(9, size=shape[:2])] * random.integers(2)
        keywords = {"interleaved": bool(random.random() < 0.3)}
        if seed % 3 != 1:
            keywords |= {"x": make(random.normal(0, 1, shape)), "norm_offset": 1.0}
            keywords["norm_weight"] = normal(random, (dim,), F32)
        dx = make(np.full(shape, np.nan))
        results = ops.rotary_backward(*arrays, **keywords, dx=dx, device=device)
        results = results if isinstance(results, tuple) else (results,)
        assert reference.rotary_backward_error(results, *arrays, **keywords) <= 1, seed
        assert only_wrote_inside(dx)


def test_a_position_outside_the_tables_gives_its_token_nan(device):
    dout, cos = np.ones((3, 2, 16), F16), np.ones((4, 8), F32)
    norm = {"x": dout, "norm_weight": dout[0, 0], "frozen_weight": True}
    for keywords in ({}, norm):
        dx = ops.rotary_backward(dout, cos, cos, np.array([-1, 3, 4]), **keywords, device=device)
        assert np.isnan(dx[::2]).all() and np.isfinite(dx[1]).all()


def test_every_function_at_small_and_huge_arguments(device):
    sizes = np.concatenate([np.linspace(0, 12, 120), [20, 90, 130, 1e4, 1e13, 1e20, 3e38]])
    x = np.concatenate([sizes, -sizes]).astype(F32)
    random, _ = draw(0, device)
    dout, y = random.uniform(-1, 1, (2, x.size)).astype(F32)
    names = [*UNARY, *BINARY, *GATES]
    for name in random.permutation(names)[: len(seeds(device, 6, len(names)))]:
        given = abs(x) + 0.01 if name in ("log", "sqrt", "rsqrt") else x
        given = given.clip(*{"exp": (None, 80), "div": (-1e20, 1e20)}.get(name, (-np.inf, None)))
        operands = (given,) if name in UNARY else (given, y)
        found = ops.activation_backward(str(name), dout, *operands, device=device)
        dx, dy = (found, None) if name in UNARY else found
        assert reference.activation_backward_error(dx, dy, name, dout, *operands) <= 1, name


def test_a_gate_of_halves_gives_its_result_again(device):
    random, make = draw(1, device)
    x, dout = make(random.normal(0, 3, (5, 74))), make(random.normal(0, 1, (5, 37)))
    dx, again = ops.activation_backward("geglu_tanh", dout, x, return_activated=True, device=device)
    assert reference.activation_backward_error(dx, None, "geglu_tanh", dout, x) <= 1
    assert reference.elementwise_error(again, "geglu_tanh", x) <= 1


X, ROW = np.ones((2, 2, 8), F16), np.ones(8, F16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(ops.rms_norm_backward, X[0], X), "dout has shape"),
        (partial(ops.rms_norm_backward, X, X, dweight=ROW.copy()), "but weight is not"),
        (partial(ops.rms_norm_backward, X, X, offset=1), "offset is added to the weight"),
        (partial(ops.layer_norm_backward, X, X, out_dtype="int8"), "dx"),
        (partial(ops.rms_norm_backward, X, X, X, config="resident=1"), "that all rows share"),
        (partial(ops.softmax_backward, X, X, 3), "axis"),
        (partial(ops.softmax, X, config="resident=1"), "only a norm's backward pass"),
        (partial(ops.activation_backward, "swiglu", X, X), "dout has shape"),
        (partial(ops.activation_backward, "relu", X, X, only="dy"), "with the tensor y"),
        (partial(ops.rotary_backward, X, X[0, :, :4], X[0, :, :4], norm_weight=ROW), "give both"),
    ],
)
def test_a_wrong_call_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(device="emu:gfx942")
