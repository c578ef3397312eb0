"""Norms, gates and plain rows that are quantised by group, with float scales or to MX."""

import ml_dtypes
import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from rocke import ops, quantize, reference

F32, E8M0 = np.dtype(np.float32), np.dtype(ml_dtypes.float8_e8m0fnu)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


def wide_ranging(random, shape, dtype):
    return (random.standard_normal(shape) * np.exp2(random.integers(-6, 6, shape))).astype(dtype)


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.mark.parametrize(
    ("dtype", "columns"),
    [("fp4", 256), ("fp4", 70), ("fp8e4m3", 200), ("bf8e5m2fnuz", 64), ("int8", 96)],
)
def test_mx_has_the_bits_of_the_hosts_quantiser(device, dtype, columns):
    random = np.random.default_rng(0)
    x = wide_ranging(random, (8, columns), F32)
    x[0] = np.resize(np.arange(-31, 33) / 4, columns)  # every tie of fp4
    x[1] = np.nextafter(x[0], random.choice(np.float32([-9, 9]), columns))
    x[2, :32], x[3], x[4] = 0, x[3] * 2.0**118, np.round(x[4]).clip(-1, 1) * 2.0**-127
    q, scale = ops.smooth_quant(x, out_dtype=dtype, scale_dtype="e8m0", device=device)
    values, scales = quantize.microscaled(x, dtype)
    assert same_bits(scale, scales)
    assert same_bits(q, quantize.pack(values) if dtype == "fp4" else values)


@pytest.mark.parametrize(
    ("columns", "keywords"),
    [
        (7168, {"out_dtype": FP8, "group": 128}),
        (2880, {"out_dtype": "fp4"}),
        (333, {"out_dtype": "int8", "group": 128}),
        (24, {"out_dtype": FP8, "scale_dtype": E8M0}),
        (96, {"out_dtype": "fp4", "group": 4, "scale_dtype": F32}),
    ],
)
def test_norms_quantise_by_group_in_one_launch(device, columns, keywords):
    random = np.random.default_rng(columns)
    x, residual = wide_ranging(random, (2, 3, columns), BF16)
    x[1] *= 2.0**80  # its squares overflow
    weight, bias = normal(random, (2, columns), BF16)
    given = {"residual": residual, **keywords, "device": device}
    q, total, scale = ops.layer_norm(x, weight, bias, **given)
    checked = {"residual": residual, "scale": scale, "group": keywords.get("group")}
    assert reference.norm_error(q, x, weight, bias, layer=True, **checked) <= 1
    assert reference.norm_error(q, x, weight, layer=True, **checked) > 1
    assert reference.elementwise_error(total, "add", x, residual) <= 1
    assert len(ops.explain(ops.layer_norm, x, weight, bias, **given).kernels) == 1


@pytest.mark.parametrize(
    "config",
    [
        "lanes=2 rows=32 chunks=4 loop=yes",
        "lanes=64 rows=1 chunks=1 loop=yes kept=1",
        "lanes=32 rows=2 chunks=3 parts=2",
        "lanes=64 rows=1 chunks=1 split=2",
    ],
)
def test_groups_suit_each_way_through_a_row(device, config):
    x = wide_ranging(np.random.default_rng(1), (3, 1296), BF16)
    x[2] *= 2.0**80
    q, scale = ops.rms_norm(x, out_dtype=FP8, group=128, config=config, device=device)
    assert reference.norm_error(q, x, layer=False, scale=scale, group=128) <= 1


def test_a_norm_takes_any_group_that_divides_its_rows(device):
    x = wide_ranging(np.random.default_rng(2), (3, 144), F16)
    for group in (48, 144):
        q, scale = ops.rms_norm(x, out_dtype="fp4", group=group, device=device)
        assert scale.shape == (3, 144 // group)
        assert reference.norm_error(q, x, layer=False, scale=scale, group=group) <= 1


@pytest.mark.parametrize("seed", range(4))
def test_any_strides(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    columns, paired = int(random.choice([64, 130, 256])), seed % 2 == 0
    x, y = (scattered(random, each) for each in wide_ranging(random, (2, 2, 5, columns), F16))
    q = scattered(random, np.full((2, 5, columns >> paired), np.nan, FP8))
    scale = scattered(random, np.full((2, 5, -(-columns // 32)), np.nan, E8M0))
    given = {"out": q.view(np.uint8) if paired else q, "scale": scale, "device": device}
    if seed < 2:
        ops.geglu(x, y, **given)
        assert reference.smooth_quant_error(given["out"], scale, x, function="geglu", y=y) <= 1
    else:
        ops.rms_norm(x, y, **given)
        assert reference.norm_error(given["out"], x, y, layer=False, scale=scale) <= 1
    assert only_wrote_inside(q) and only_wrote_inside(scale)


@pytest.mark.parametrize(("dtype", "group", "kind"), [(FP8, 128, F32), ("fp4", 32, E8M0)])
def test_a_gates_result_feeds_gemm(device, dtype, group, kind):
    random = np.random.default_rng(3)
    x, w = normal(random, (16, 2 * 320), BF16), normal(random, (320, 32), BF16)
    scale = nans((16, -(-320 // group)), kind, strides=(1, 16))
    q, _ = ops.swiglu(x, out_dtype=dtype, group=group, scale=scale, device=device)
    assert reference.smooth_quant_error(q, scale, x, function="swiglu", group=group) <= 1
    packed = {"a_format": "fp4"} if dtype == "fp4" else {}
    product = ops.gemm(q, w, scale_a=scale, out_dtype=F32, device=device, **packed)
    values = (quantize.unpack(q, "fp4") if packed else q).astype(float)
    exact = values * quantize.expand(scale, values.shape, (1, group)) @ w.astype(float)
    np.testing.assert_allclose(product, exact, atol=1e-3)


@pytest.mark.parametrize("columns", [512, 520])
@pytest.mark.parametrize("kind", [F32, E8M0])
def test_zero_nan_and_infinity_stay_in_their_groups(device, kind, columns):
    group = 128 if kind == F32 else 32
    x = np.ones((1, columns), BF16)
    x[0, :group], x[0, group + 3], x[0, 2 * group + 19] = 0, np.nan, -np.inf
    q, scale = ops.smooth_quant(x, out_dtype=FP8, group=group, scale_dtype=kind, device=device)
    with np.errstate(invalid="ignore"):
        back = q.astype(F32) * quantize.expand(scale, x.shape, (1, group)).astype(F32)
    x[0, group : 3 * group] = np.nan
    np.testing.assert_allclose(back, x.astype(F32), rtol=1e-6)


def test_a_long_vector_keeps_its_last_group_whole(device):
    x = wide_ranging(np.random.default_rng(4), (65536 + 24,), F16)
    q, scale = ops.smooth_quant(x, out_dtype=FP8, scale_dtype=E8M0, device=device)
    assert reference.smooth_quant_error(q, scale, x) <= 1


X = strided(np.ones((4, 320), F16))


@pytest.mark.parametrize(
    ("op", "keywords", "message"),
    [
        (ops.rms_norm, {"group": 32}, "group is only for a result in int8"),
        (ops.rms_norm, {"out_dtype": FP8, "group": 48}, "must divide a row's 320"),
        (ops.rms_norm, {"out_dtype": FP8, "scale_dtype": F16}, "the type of the scales"),
        (ops.rms_norm, {"out_dtype": "fp4", "group": 5}, "must be even"),
        (ops.rms_norm, {"out_dtype": "fp4", "out": nans((4, 160), FP8)}, "for pairs"),
        (ops.rms_norm, {"out_dtype": "fp4", "config": "loop=yes access=peeled"}, "access=plain"),
        (
            ops.rms_norm,
            {"out_dtype": FP8, "group": 128, "config": "lanes=4 rows=16 loop=yes"},
            "cuts the groups",
        ),
        (ops.swiglu, {"out_dtype": "fp4"}, "needs scales"),
        (ops.swiglu, {"group": 32, "scale": nans((4, 10), F32)}, "scale has shape"),
        (ops.smooth_quant, {"y": X}, "needs function="),
        (ops.smooth_quant, {"out_dtype": "uint8"}, "not uint8"),
    ],
)
def test_wrong_calls_are_refused(op, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.explain(op, X, **keywords, arch="gfx942")
