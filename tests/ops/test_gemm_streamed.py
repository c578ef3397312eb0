"""The kernel for a few rows, which streams the weights and scales their sums."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, strided
from helpers.products import (
    E2M1,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E8M0,
    INT4,
    UINT4,
    candidates,
    check,
    scales,
    seeded,
    values,
)
from rocke import quantize
from rocke.ops import explain, gemm

F16, F32 = np.float16, np.float32
NAMES = {INT4: "int4", UINT4: "uint4", E2M1: "fp4"}

# The codes' type, the block along K and N, the scales' type, and whether there are zero points.
FORMATS = {
    "16-bit": (None, None, None, False),
    "fp8 by column": (E4M3, (0, 1), F32, False),
    "fp8 in blocks": (E4M3FNUZ, (128, 128), F32, False),
    "mxfp8": (E5M2, (32, 1), E8M0, False),
    "int8": (np.int8, (32, 1), F16, False),
    "q8_0": (np.int8, (32, 1), F16, False),
    "gptq": (UINT4, (128, 1), F16, True),
    "small groups": (UINT4, (16, 1), BF16, True),
    "odd groups": (UINT4, (96, 1), F32, True),
    "q4_0": (INT4, (32, 1), F16, False),
    "mxfp4": (E2M1, (32, 1), E8M0, False),
}


def weights(random, kind, k, n, half, batch=()):
    """b and its keywords."""
    dtype, block, scale_type, zeros = FORMATS[kind]
    b = values(random, (*batch, n, k), dtype or half)
    keywords = {}
    if dtype in NAMES:
        b, keywords = quantize.pack(b, axis=-1), {"b_format": NAMES[dtype]}
    if kind == "q8_0":
        keywords["b_format"] = "int8"
    if block:
        block = (block[0] or k, block[1])
        shape = (*batch, -(-k // block[0]), -(-n // block[1]))
        keywords |= {"scale_b": scales(random, shape, scale_type), "block_b": block}
    if zeros:
        keywords["zero_b"] = random.integers(0, 16, shape).astype(np.uint8)
    return aligned(b).swapaxes(-1, -2), keywords


def aligned(x):
    room = np.zeros(x.nbytes + 16, np.uint8)
    copy = room[-room.ctypes.data % 16 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def config(tokens, rows=32, step=128, waves=2, stages=2):
    return f"tile={tokens}x{rows}x{step} waves=1x{waves} stages={stages} streamed=yes"


@pytest.mark.parametrize("half", [F16, BF16])
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_on_whole_and_ragged_tiles(device, kind, half):
    random = seeded(device, kind, half)
    for m, n, k, chosen in (
        (1, 32, 1024, config(1, step=256)),
        (11, 37, 672, config(16, stages=1)),
    ):
        a = values(random, (m, k), half)
        b, keywords = weights(random, kind, k, n, half)
        check(a, b, device, config=chosen, **keywords)


@pytest.mark.parametrize("half", [F16, BF16])
@pytest.mark.parametrize(("kind", "block_bytes"), [("planar_q4_k", 144), ("planar_q6_k", 210)])
def test_nested_scales_and_reordered_columns(device, kind, block_bytes, half):
    random = seeded(device, kind, half)
    for m, n, k, chosen in (
        (1, 32, 512, config(1, step=256)),
        (5, 19, 768, config(16, 16, 512, 1, 1)),
    ):
        b = aligned(random.integers(0, 256, (n, -(-k // 256 * block_bytes // 16) * 16), np.uint8))
        # The float16 scales of the blocks.
        ends = b[:, k // 2 :].view(F16).reshape(n, -1, 8)[..., :2] if "4" in kind else None
        ends = b[:, k // 16 * 13 :].view(F16) if ends is None else ends
        ends[...] = random.uniform(-0.01, 0.01, ends.shape)
        order = random.permutation(k).astype(np.int32)
        check(
            values(random, (m, k), half), b.T, device, config=chosen, b_format=kind, a_columns=order
        )


@pytest.mark.parametrize("size", [1, 1e37], ids=["plain", "rescued"])
def test_a_few_rows_are_gathered_in_the_same_launch(device, size):
    random = seeded(device)
    a = aligned((random.uniform(0.5, 1, (2, 384)) * size).astype(BF16))
    b, keywords = weights(random, "gptq", 384, 16, BF16)
    keywords["scale_b"] *= F16(2**-12)
    keywords["a_columns"] = aligned(random.integers(-9, 400, 384).astype(np.int32))
    assert len(explain(gemm, a, b, config=config(2), device=device, **keywords).specs) == 1
    assert np.isfinite(check(a, b, device, config=config(2), **keywords)).all()


@pytest.mark.parametrize("device", ["emu:gfx942", "emu:gfx950"])
@pytest.mark.parametrize("kind", ["gptq", "mxfp4"])
def test_the_direct_code_generator_gives_the_same_bits(device, kind):
    random = seeded(kind)
    a = values(random, (3, 512), BF16)
    b, keywords = weights(random, kind, 512, 32, BF16)
    wanted = check(a, b, device, config=config(4), **keywords)
    got = gemm(a, b, out_dtype=F32, config=config(4), device=device, codegen="direct", **keywords)
    np.testing.assert_array_equal(got, wanted)


def test_batches_a_gate_and_the_epilogue_with_any_strides(device):
    random = seeded(device)
    a = values(random, (2, 5, 2 * 416), F16)[:, ::-1, 1::2]
    b, keywords = weights(random, "gptq", 416, 2 * 22, F16, (2,))
    keywords["scale_b"] = np.asfortranarray(keywords["scale_b"])
    keywords |= {"bias": values(random, (44,), F32), "residual": values(random, (5, 22), F32)}
    keywords |= {"activation": "swiglu", "alpha": 0.01, "scale_a": scales(random, (2, 5, 1))}
    check(a, b, device, config=config(2, 64, waves=5), out_dtype=BF16, **keywords)


@pytest.mark.parametrize("half", [F16, BF16])
@pytest.mark.parametrize("kind", ["gptq", "q4_0"])
def test_a_column_of_zeros_gives_zero(device, kind, half):
    random = seeded(device, kind)
    a = (values(random, (1, 512), F32) * np.exp(random.normal(0, 2, 512))).astype(half)
    b, keywords = weights(random, kind, 512, 16, half)
    b[:, 3] = 0
    if "zero_b" in keywords:
        b[:, 3], keywords["zero_b"][:, 3] = 0x55, 5
    assert check(a, b, device, config=config(1), **keywords)[0, 3] == 0


def test_a_result_in_place_is_added_once(device):
    a, b = np.ones((1, 512), BF16), aligned(np.ones((10, 512), BF16)).T
    out = np.full((1, 10), 3, F32)
    gemm(a, b, out=out, beta=2, residual=out, config=config(1), device=device)
    assert (out == 512 + 6 + 3).all()


def test_nan_and_infinity_stay_in_their_row_and_column(device):
    a, b = np.ones((4, 200), BF16), aligned(np.ones((8, 200), BF16)).T
    a[1, 199], b[198, 6] = np.nan, np.inf
    wanted = np.full((4, 8), 200, F32)
    wanted[:, 6], wanted[1] = np.inf, np.nan
    got = gemm(a, b, out_dtype=F32, config=config(4), device=device)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(("half", "size", "scale"), [(BF16, 1e38, 1e-30), (F16, 1e-3, 1e30)])
def test_only_the_result_has_to_be_in_range(device, half, size, scale):
    random = seeded(half)
    a = strided((random.uniform(0.5, 1, (2, 256)) * size).astype(half))
    b, keywords = weights(random, "odd groups", 256, 16, half)
    keywords["scale_b"] *= F32(scale)
    assert np.isfinite(check(a, b, device, config=config(2), **keywords)).all()


def test_microscales_may_be_anywhere_in_their_range(device):
    random = seeded()
    a = values(random, (2, 512), BF16)
    b, keywords = weights(random, "mxfp4", 512, 64, BF16)
    ends = np.uint8([0, 1, 100, 127, 128, 129, 200, 240]).repeat(8)
    keywords["scale_b"] = np.tile(ends, (16, 1)).view(E8M0)
    check((a.astype(F32) * 16).astype(BF16), b, device, config=config(2, 16), **keywords)


def test_the_bits_are_the_same_in_any_order_of_waves():
    random = seeded()
    a = values(random, (3, 1056), BF16)
    b, keywords = weights(random, "mxfp4", 1056, 70, BF16)
    (listed,) = (c for c in candidates(a, b, "emu:gfx950", **keywords) if "streamed=yes" in c)
    shuffled = rocke.open_emulator("gfx950", seed=5, sanitize=False)
    for each in (listed, config(4, 128, waves=3)):
        once = check(a, b, "emu:gfx950", config=each, **keywords)
        again = gemm(a, b, out_dtype=F32, config=each, device=shuffled, **keywords)
        np.testing.assert_array_equal(again, once)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151", "gfx1201", "sm_90a"])
def test_the_dispatcher_takes_it_for_one_token_by_4_bit_weights(arch):
    b = aligned(np.zeros((4096, 2048), np.uint8)).T
    keywords = {"b_format": "int4", "scale_b": np.zeros((128, 4096), F16), "arch": arch}
    assert "streamed=yes" in explain(gemm, np.zeros((1, 4096), F16), b, **keywords).config


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (config(3), "power of two"),
        (config(1, rows=24), "multiple of 16"),
        (config(1, step=64), "third side"),
        (config(1, stages=3), "1 or 2 stages"),
        (config(32, step=512, waves=16), "bytes of LDS"),
        (config(1) + " split_k=2", "divides K among waves"),
        (config(1) + " copy=direct", "no settings but"),
    ],
)
def test_a_configuration_that_it_cannot_run_is_refused(chosen, message):
    a, b = np.ones((1, 512), BF16), aligned(np.ones((16, 512), BF16)).T
    with pytest.raises(ValueError, match=message):
        gemm(a, b, config=chosen, device="emu:gfx942")


def test_weights_that_do_not_run_along_k_are_refused():
    with pytest.raises(ValueError, match="contiguous along K"):
        gemm(np.ones((1, 64), F16), np.ones((64, 16), F16), config=config(1), device="emu:gfx942")
