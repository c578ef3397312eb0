"""GEMM in every number format, on each device."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, strided
from helpers.products import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    E8M0,
    INT4,
    UINT4,
    candidates,
    check,
    native_fp8,
    one_in_turn,
    scales,
    seeded,
    values,
)
from rocke import quantize
from rocke.ops import explain, gemm
from rocke.reference import gemm_error

F32 = np.float32
FP8 = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)


def named(dtype):
    return np.dtype(dtype).name if isinstance(dtype, (type, np.dtype)) else None


def both_routes(a, b, device, **keywords):
    """The best configuration that repacks, and the best that does not."""
    ranked = candidates(a, b, device, **keywords)
    return list({"repack" in config: config for config in reversed(ranked)}.values())


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (F32, F32),
        (E4M3, E5M2),
        (E5M2FNUZ, E4M3FNUZ),
        (E4M3, E4M3FNUZ),
        (F16, E4M3),
        (BF16, np.int8),
        (E2M1, E3M2),
        (INT4, F16),
    ],
    ids=named,
)
def test_ragged_products_of_each_pair_of_types(device, left, right):
    random = seeded(named(left), named(right))
    m, n, k = random.integers(17, 150, 3)
    check(values(random, (m, k), left), values(random, (k, n), right, m % 2), device)


def test_float32_is_exact_unless_tf32_is_asked_for(device):
    a = np.zeros((16, 16), np.uint32)
    a[:, 0] = 0x3F801001
    a, b = a.view(F32), np.ones((16, 16), F32)
    has_tf32 = rocke.device(device).arch in ("gfx942", "sm_90a")

    def bits(x, tf32):
        return set(gemm(x, b, tf32=tf32, device=device).view(np.uint32).flat)

    assert bits(a, False) == {0x3F801001}
    assert bits(a, True) == {0x3F800000 if has_tf32 else 0x3F801001}
    assert bits(quantize.to_tf32(a), True) == {0x3F802000}
    said = "computes in fp32" in explain(gemm, a, b, tf32=True, device=device).explanation
    assert said != has_tf32
    random = seeded()
    check(values(random, (70, 99), F32), values(random, (99, 45), F32), device, tf32=True)


@pytest.mark.parametrize("offset", [0, 1])
def test_misaligned_float32(device, offset):
    a = strided(np.ones((16, 32), F32), (1, 16), offset)
    b = strided(np.ones((32, 17), F32), (48, 1), offset)
    assert (gemm(a, b, out=nans((16, 17), F32, offset=offset), device=device) == 32).all()


@pytest.mark.parametrize("dtype", [*FP8, E2M3, E3M2, E2M1, INT4, UINT4], ids=named)
def test_every_value_of_a_format_is_read_as_ml_dtypes_reads_it(device, dtype):
    count = {"8": 256, "6": 64, "4": 16}[named(dtype).partition("t")[2][0]]
    a = np.zeros((count, 32), dtype)
    a[:, 5] = np.arange(count, dtype=np.uint8).view(dtype)
    b = np.ones((16, 32), dtype).T
    for config in both_routes(a, b, device):
        out = gemm(a, b, out_dtype=F32, config=config, device=device)
        np.testing.assert_array_equal(out[:, 0], a[:, 5].astype(F32))


@pytest.mark.parametrize("dtype", FP8, ids=named)
def test_8_bit_results_round_as_ml_dtypes_does_and_saturate(device, dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype).astype(F32)
    finite = np.unique(every[np.isfinite(every)])
    halfway = (finite[1:] + finite[:-1]) / 2
    near = [np.nextafter(halfway, F32(way)) for way in (-1e9, 1e9)]
    x = np.concatenate([finite, halfway, *near, F32([-1e-10, 1e9, -np.inf, np.nan])])
    out = gemm(
        np.zeros((1, 16), F16), np.zeros((16, len(x)), F16), bias=x, out_dtype=dtype, device=device
    )[0]
    wanted = np.clip(x + 0, finite[0], finite[-1]).astype(dtype)
    np.testing.assert_array_equal(out.view(np.uint8)[:-1], wanted.view(np.uint8)[:-1])
    assert out.view(np.uint8)[-4] == (0 if "fnuz" in named(dtype) else 0x80)
    assert np.isnan(out.astype(F32)[-1])


def test_int8_sums_are_exact(device):
    random = seeded()
    a, b = values(random, (37, 2100), np.int8), values(random, (2100, 41), np.int8)
    a[0], b[:, 0] = 127, 127  # an odd sum past 2^24
    a[0, 0] = 126
    bias = random.integers(-9, 9, 41, np.int32)
    assert gemm(a[:, :32], b[:32], device=device).dtype == np.int32
    for split_k in (1, 3):
        check(a, b, device, out_dtype=np.int32, bias=bias, activation="relu", split_k=split_k)
    rows, columns = scales(random, (37, 1)), scales(random, (1, 41))
    check(a, b, device, out_dtype=np.int8, scale_a=rows, scale_b=columns, scale_out=4000.0)


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [((), (1, 1)), ((70, 1), (1, 201)), ((70, 3), (3, 2)), ((7, 10), (5, 201)), (None, (20, 1))],
    ids=["tensor", "row", "128x128", "small blocks", "16"],
)
def test_fp8_scales(device, of_a, of_b):
    random = seeded(of_a, of_b)
    a = values(random, (70, 320), native_fp8(device))
    b = values(random, (320, 201), native_fp8(device), by_columns=True)
    scale_a = None if of_a is None else scales(random, of_a)
    check(a, b, device, scale_a=scale_a, scale_b=scales(random, of_b, BF16))


@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=named)
def test_the_tail_of_a_split_keeps_its_block_scale(device, dtype):
    a, b = np.ones((1, 384), dtype), np.ones((128, 384), dtype).T
    out = gemm(
        a, b, scale_b=F32([[1], [2], [4]]), split_k=2, out=nans((1, 128), BF16), device=device
    )
    assert (out == 896).all()


@pytest.mark.parametrize(
    ("left", "right"), [(E4M3, E5M2), (E2M1, E2M1), (E2M3, E3M2), (E4M3, E2M1)], ids=named
)
def test_microscaling(device, left, right):
    random = seeded(named(left), named(right))
    m, n, k = 45, 75, 300
    a, scale_a = quantize.microscaled(random.standard_normal((m, k)) * scales(random, (m, 1)), left)
    b, scale_b = quantize.microscaled(
        random.standard_normal((k, n)) * scales(random, (k, 1)), right, -2
    )
    keywords = {"scale_a": scale_a, "scale_b": scale_b}
    if right is E2M1:
        b, keywords["b_format"] = quantize.pack(b, -2), "fp4"
    for config in both_routes(a, b, device, **keywords):
        check(a, b, device, config=config, **keywords)


@pytest.mark.parametrize("dtype", [E2M1, E4M3], ids=named)
def test_the_largest_microscaled_tile(device, dtype):
    if dtype is E4M3:
        one_in_turn(device, 1)
    random = seeded()
    a, b = (values(random, (rows, 640), dtype) for rows in (260, 136))
    scale_a, scale_b = (scales(random, (rows, 20), E8M0) for rows in (260, 136))
    keywords = {"scale_a": scale_a, "scale_b": scale_b.T}
    if dtype is E2M1:
        a, b = quantize.pack(a), quantize.pack(b)
        keywords |= {"a_format": "fp4", "b_format": "fp4"}
    ranked = candidates(a, b.T, device, **keywords)
    largest = max(ranked, key=lambda text: np.prod([*map(int, text[5:].split("x")[:2])]))
    check(a, b.T, device, config=largest, **keywords)


def test_every_e8m0_scale(device):
    scale = np.arange(256, dtype=np.uint8).view(E8M0)[:, None]
    a, b = np.zeros((256, 32), E4M3), np.ones((16, 32), E4M3).T
    a[:, 0] = 1
    out = gemm(a, b, scale_a=scale, scale_b=np.ones((1, 16), E8M0), out_dtype=F32, device=device)
    np.testing.assert_array_equal(out[1:, :1], scale[1:].astype(F32))


@pytest.mark.parametrize(("dtype", "group"), [(F16, 128), (BF16, 32)], ids=["f16", "bf16"])
def test_int4_weights_with_scales_and_zero_points(device, dtype, group):
    random = seeded(group)
    x, weights = values(random, (13, 608), dtype), random.standard_normal((608, 72)) + 0.5
    packed = quantize.int4(weights, group, dtype)
    for config in both_routes(x, device=device, **packed):
        out = check(x, device=device, config=config, **packed)
    unquantised = x.astype(float) @ weights
    assert np.linalg.norm(out - unquantised) < 0.12 * np.linalg.norm(unquantised)
    assert gemm_error(out, x, **packed | {"zero_b": packed["zero_b"][::-1]}) > 1
    signed = quantize.pack(values(random, (608, 72), INT4), -2)
    check(x, signed, device, b_format="int4", scale_b=scales(random, (1, 72)))


@pytest.mark.parametrize("format", ["int4", "int8 weights", "fp8 blocks", "int8", "tf32"])
def test_each_tile_of_a_format(device, format):
    """A GPU runs them all, over more steps than any ring has stages. An emulator draws one."""
    random, emulated = seeded(format, device), rocke.device(device).emulated
    m, n, k = 21, 135, 416 if emulated else 2592
    if format == "int4":
        a, keywords = values(random, (m, k), F16), quantize.int4(random.normal(size=(k, n)), 64)
    else:
        left, right = {
            "int8 weights": (BF16, np.int8),
            "fp8 blocks": (native_fp8(device),) * 2,
            "int8": (np.int8, np.int8),
            "tf32": (F32, F32),
        }[format]
        a, keywords = values(random, (m, k), left), {"b": values(random, (k, n), right, True)}
        keywords["tf32"] = format == "tf32"
    if format == "fp8 blocks":
        keywords["scale_a"] = scales(random, (m, -(-k // 128)))
        keywords["scale_b"] = scales(random, (-(-k // 128), 2), BF16)
    ranked = candidates(a, device=device, split_k=1, **keywords)
    ranked = [config for config in ranked if "repack" not in config]
    for config in random.choice(ranked, 1) if emulated else ranked:
        check(a, device=device, config=str(config), **keywords)


def test_an_empty_sum_in_a_narrow_format_is_zero(device):
    one_in_turn(device, 1)
    a, b, scale = np.ones((5, 0), E4M3), np.ones((0, 7), E4M3), np.ones((5, 0), F32)
    assert (gemm(a, b, scale_a=scale, out=nans((5, 7), BF16), device=device) == 0).all()


@pytest.mark.parametrize(("dtype", "error"), [(E4M3, 2**-4), (np.int8, 1 / 254), (E2M1, 1 / 6)])
def test_quantising_keeps_each_block_within_half_a_step(dtype, error):
    x = seeded().standard_normal((2, 130, 200))
    x[0, :64] = 0
    held, table = quantize.scaled(x, dtype, (64, None))
    assert (held.dtype, table.shape) == (dtype, (2, 3, 1))
    back = held.astype(float) * quantize.expand(table, x.shape, (64, None))
    assert abs(back - x).max() <= error * abs(x).max()
    with pytest.raises(ValueError, match="finite"):
        quantize.scaled(x + np.inf, dtype)


def test_the_helpers_refuse_what_would_lose_the_values():
    x = np.ones((2, 32), np.float16)
    for quantizer in (quantize.scaled, quantize.microscaled):
        for dtype in ("uint8", "uint4", "e8m0", "bool", "float32"):
            with pytest.raises(TypeError, match="signed type of at most 8 bits"):
                quantizer(x, dtype)
    with pytest.raises(ValueError, match="which float16 cannot hold"):
        quantize.int4(np.full((2, 1), 1e7))
    with pytest.raises(ValueError, match="a block is two sizes"):
        quantize.scaled(x, E4M3, 128)
    for packed, dtype in ((x, "int4"), (x.view(np.uint8), "int8")):
        with pytest.raises(TypeError, match="unpack takes bytes"):
            quantize.unpack(packed, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_small_int4_weights_keep_their_precision(device, dtype):
    weights = np.random.default_rng(0).standard_normal((128, 16)) * 1e-5
    out = rocke.ops.gemm(
        np.eye(128, dtype=dtype), **quantize.int4(weights), out_dtype="f32", device=device
    )
    assert np.linalg.norm(out - weights) < 0.12 * np.linalg.norm(weights)
