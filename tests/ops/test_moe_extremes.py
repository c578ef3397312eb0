"""Every candidate of the layer of experts and of the router, at the ends of each format."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, strided
from helpers.extremes import SEEDS, each_candidate, near_end
from helpers.products import native_fp8, one_in_turn, seeded
from rocke import ops, quantize, reference

F32 = np.float32
# What x, the gate and up weights, the down weights and the routing weights are multiplied by. The
# result is near 1 or 100, and the hidden values or the experts' results far outside float16.
SIZES = {
    "hidden overflows": (60, 60, 2.0**-12, 2.0**-7),
    "results overflow": (8, 1, 8000, 2.0**-14),
    "hidden flushes": (2.0**-8, 2.0**-7, 8000, 2.0**18),
    "results flush": (0.25, 1, 2.0**-18, 2.0**22),
}


def layer(random, sizes, dtype, hidden=128, inner=128):
    shapes = [(5, hidden), (3, 2 * inner, hidden), (3, hidden, inner)]
    arrays = [normal(random, shape, float) * size for shape, size in zip(shapes, sizes)]
    arrays = [arrays[0], arrays[1] / hidden**0.5, arrays[2] / inner**0.5 * 16]
    weights = F32(random.uniform(0.5, 1, (5, 2)) * sizes[3])
    return [*(strided(x.astype(dtype)) for x in arrays), weights, random.integers(0, 3, (5, 2))]


def row_errors(out, exact):
    return np.linalg.norm(out - exact, axis=1) / np.linalg.norm(exact, axis=1)


@pytest.mark.parametrize("out_dtype", [F32, F16], ids=["f32", "f16"])
def test_an_experts_result_past_float16s_range(device, out_dtype):
    x, gate_up = np.ones((1, 64), F16), np.full((1, 128, 64), 0.25, F16)
    routing = F32([[0.125]]), np.int32([[0]])
    down = np.full((1, 64, 64), 8, F16)
    out = ops.fused_moe(x, gate_up, down, *routing, out_dtype=out_dtype, device=device)
    np.testing.assert_allclose(out, 16384, rtol=1e-6)


@pytest.mark.parametrize("device", ["emu:gfx950", "emu:gfx1151"])
def test_the_direct_code_generator_builds_the_slow_path(device):
    arrays = layer(seeded(), SIZES["hidden overflows"], F16)
    out = ops.fused_moe(*arrays, codegen="direct", device=device)
    assert row_errors(out, reference.fused_moe(*arrays)).max() < 2**-9


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("weights", ["f16", "fp8", "fp8 and quantised", "bf16"])
@pytest.mark.parametrize("case", SIZES)
def test_every_candidate_keeps_what_float16_would_lose(device, case, weights, seed):
    turn = list(SIZES).index(case) + len(weights) + seed
    one_in_turn(device, turn)
    arrays = layer(seeded(case, seed), SIZES[case], BF16 if weights == "bf16" else F16)
    keywords, bound, quantized = {}, {}, weights == "fp8 and quantised"
    for i, name in ((1, "scale_gate_up"), (2, "scale_down")) * weights.startswith("fp8"):
        block = (128, 128) if i == 1 else (1, None)
        arrays[i], keywords[name] = quantize.scaled(arrays[i], native_fp8(device), block)
    exact = reference.fused_moe(*arrays, **keywords)
    if quantized:
        bound["product_error"] = reference.product_error(rocke.device(device).arch, *arrays[1:3])
    how = {"out_dtype": (F32, F16)[turn % 2], "device": device, "count": 1}
    keywords["quantize"] = quantized
    for config, out in each_candidate(ops.fused_moe, *arrays, **keywords, **how):
        most = 0.15 if quantized else 2**-7 if weights == "bf16" else 2**-9
        assert row_errors(out, exact).max() < most, config
        assert reference.fused_moe_error(out, *arrays, **keywords, **bound) <= 1, config


@pytest.mark.parametrize(("hidden", "inner"), [(72, 200), (4103, 5)])
def test_only_the_tokens_that_need_it_are_computed_again(device, hidden, inner):
    """Ragged sizes, a skipped expert, and a result that is written over x."""
    one_in_turn(device, inner)
    arrays = layer(seeded(), (1, 1, 2.0**-10, 2.0**-4), F16, hidden, inner)
    x, ids = arrays[0], arrays[4]
    x[0] *= 2000
    x[1], x[2, 3], ids[0, 0] = 0, np.nan, -1
    exact = reference.fused_moe(*arrays)
    # The grouped products, which the kernels for few tokens would otherwise replace.
    plain = "; tile=64x64x64 rescue=no" + " atom=16x8x16" * device.startswith("cuda")
    before = ops.fused_moe(*arrays, out=nans(x.shape, F16), config=plain, device=device)
    ops.fused_moe(*arrays, out=x, config=plain.replace("rescue=no", ""), device=device)
    assert not np.isfinite(before[0]).all()
    assert row_errors(x[[0, 3, 4]], exact[[0, 3, 4]]).max() < 2**-9
    assert not x[1].any() and np.isnan(x[2]).all()
    np.testing.assert_allclose(x[3:], before[3:], rtol=2**-10, atol=2**-24)
    assert only_wrote_inside(x)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("turn", range(3))
def test_every_router_takes_logits_from_both_ends(device, turn, seed):
    one_in_turn(device, turn)
    random, dtype = seeded(turn, seed), (F16, BF16, F32)[turn]
    logits = np.concatenate([near_end(random, (4, 40), dtype, end) for end in ("both", "bottom")])
    how = {"renormalize": turn == 1}
    for config, routing in each_candidate(ops.topk_softmax, logits, 5, **how, device=device):
        assert reference.topk_softmax_error(*routing, logits, **how) <= 1, config
