"""The layer of experts for a few tokens, whose workgroups find their choices themselves."""

import numpy as np
import pytest

import rocke
from helpers import checkpoints
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered
from helpers.products import one_in_turn
from rocke import ops, reference
from rocke.catalogue._problem import Data
from rocke.catalogue.moe import FusedMoe

GPT_OSS = {"activation": "swiglu_clamped", "interleaved": True, "bias": True}
FIRST = "few_tokens=yes gated_tile=4x32x128 gated_waves=2 gated_stages=2"
BY_EXPERT = f"{FIRST} down_tile=8x32x128 down_waves=1"
BY_TOKEN = f"{FIRST} down_tile=1x16x128 down_waves=4 by_token=yes"


def arguments(tokens=5, experts=3, **fields):
    problem = FusedMoe(tokens, experts, **{"hidden": 256, "inner": 128} | fields)
    return problem.inputs(Data(np.random.default_rng(0))) | problem.keywords()


def check(device, given, config):
    out = nans(given["x"].shape, np.float32)
    ops.fused_moe(**given, out=out, device=device, config=config)
    assert reference.fused_moe_error(out, **given) <= 1
    result = out.copy()
    assert only_wrote_inside(out)
    return result


LAYERS = [
    {"hidden": 264, "inner": 40, "experts": 19},
    {"activation": "geglu", "bias": True, "shared": 24, "dtype": "f16", "hidden": 72},
    {"activation": "relu2", "inner": 136, "hidden": 48, "k": 5},
    {"weight_dtype": "fp4e2m1", "hidden": 160, "inner": 96, "tokens": 11, **GPT_OSS},
    {"weight_dtype": "u4", "group_size": 32, "shared": 32, "dtype": "f16", "inner": 64},
    {"weight_dtype": "fp8e4m3", "dtype": "f16", "hidden": 272, "inner": 144},
    {"weight_dtype": "i8", "scales": "row", "quantize_dtype": "i8", "hidden": 128},
    {"weight_dtype": "fp4e2m1", "quantize_dtype": "fp4e2m1", "hidden": 128},
]


@pytest.mark.parametrize("config", [BY_EXPERT, BY_TOKEN], ids=["by expert", "by token"])
@pytest.mark.parametrize("turn", range(len(LAYERS)))
def test_layers_match_float64(device, turn, config):
    one_in_turn(device, turn + (config == BY_TOKEN))
    check(device, arguments(**LAYERS[turn]), config)


def test_nested_scales(device):
    random = np.random.default_rng(3)
    gate_up, first = checkpoints.loaded(random, (2, 256, 512), "Q4_K")
    down, _ = checkpoints.loaded(random, (2, 256, 256), "Q6_K")
    x = (normal(random, (2, 256), float) / np.linalg.norm(first[0, :, 0])).astype(BF16)
    given = x, gate_up, down, np.ones((2, 1), np.float32), np.int32([[1], [1]])
    out = ops.fused_moe(*given, device=device, config=BY_TOKEN)
    assert reference.fused_moe_error(out, *given) <= 1


@pytest.mark.parametrize("experts", [2, 600])
def test_an_expert_may_have_any_number_of_choices(device, experts):
    given = arguments(tokens=135, experts=experts, hidden=16, inner=8)
    given["topk_ids"] = np.where(np.arange(270).reshape(135, 2) % 13 == 3, 1, -1)
    given["topk_ids"][-1] = 0
    check(device, given, BY_EXPERT)


@pytest.mark.parametrize("config", [BY_EXPERT, BY_TOKEN], ids=["by expert", "by token"])
def test_bad_ids_are_skipped_and_the_small_tensors_have_any_strides(device, config):
    random = np.random.default_rng(1)
    given = arguments(tokens=3, experts=7, hidden=24, inner=16, bias=True, shared=8)
    given["topk_ids"] = np.int64([[2**32 + 1, -1], [7, 6], [6, -(2**32)]])[::-1]
    given["topk_weights"] = np.float32([[1, np.inf, np.nan], [np.nan, 2, np.nan]]).T
    for name in ("x", "bias_gate_up", "bias_down", "shared_logits"):
        given[name] = scattered(random, given[name])
    assert np.isfinite(check(device, given, config)).all()


@pytest.mark.parametrize("config", [BY_EXPERT, BY_TOKEN], ids=["by expert", "by token"])
def test_each_token_may_leave_float16s_range_its_own_way(device, config):
    given = arguments(tokens=3, experts=1, k=1, hidden=64, inner=80, dtype="f16")
    given["x"] = (given["x"] * [[1000], [1], [0.0005]]).astype(F16)
    given["topk_ids"] = np.zeros((3, 1), np.int32)
    out = ops.fused_moe(**given, out_dtype=np.float32, device=device, config=config)
    exact = reference.fused_moe(**given)
    assert (np.linalg.norm(out - exact, axis=1) < 2**-9 * np.linalg.norm(exact, axis=1)).all()


def test_the_bits_are_the_same_in_any_order_of_waves_and_in_place():
    given = arguments(weight_dtype="fp4e2m1", k=3)
    shuffled = rocke.open_emulator("gfx950", seed=5, sanitize=False)
    for config in (BY_EXPERT, BY_TOKEN):
        once = ops.fused_moe(**given, device="emu:gfx950", config=config)
        x = given["x"].copy()
        ops.fused_moe(**given | {"x": x}, out=x, device=shuffled, config=config)
        np.testing.assert_array_equal(x, once)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "sm_90a"])
def test_one_token_takes_two_launches(arch):
    x, routing = np.zeros((1, 2048), BF16), (np.ones((1, 8), BF16), np.zeros((1, 8), np.int32))
    weights = np.empty((32, 1536, 2048), BF16), np.empty((32, 2048, 768), BF16)
    plan = ops.explain(ops.fused_moe, x, *weights, *routing, arch=arch)
    assert [family for family, _ in plan.specs] == ["moe_few_tokens"] * 2


@pytest.mark.parametrize(
    ("fields", "config", "message"),
    [
        ({"inner": 37}, BY_TOKEN, "multiples of 8"),
        ({}, BY_TOKEN + " down_tile=2x16x128", "first side must be 1"),
        ({}, BY_TOKEN + " gated_tile=1x16x128", "multiple of 32"),
        ({}, BY_EXPERT + " down_waves=0", "1 to 16 waves"),
        ({}, BY_EXPERT + " down_tile=1x0x0", "multiple of 16"),
    ],
)
def test_what_it_cannot_run_is_refused(fields, config, message):
    with pytest.raises(ValueError, match=message):
        ops.fused_moe(**arguments(**fields), device="emu:gfx942", config=config)


def test_it_is_refused_under_batch_invariance():
    with rocke.batch_invariant(), pytest.raises(ValueError, match="batch-invariant"):
        ops.fused_moe(**arguments(), device="emu:gfx942", config=BY_TOKEN)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("config", [BY_EXPERT, BY_TOKEN, ";"])
def test_a_residual_is_added_once_even_in_place(device, config, dtype):
    one_in_turn(device, len(config) + len(dtype))
    given = arguments(dtype=dtype, shared=32, hidden=72, inner=40)
    given["residual"] = normal(np.random.default_rng(1), given["x"].shape, np.float32)
    wanted, out = check(device, given, config), given["residual"].copy()
    ops.fused_moe(**given | {"residual": out}, out=out, device=device, config=config)
    assert (out == wanted).all()


def test_a_token_with_no_experts_gets_its_residual(device):
    given = arguments(hidden=72, inner=40)
    given |= {name: given[name][:, :0] for name in ("topk_ids", "topk_weights")}
    assert (ops.fused_moe(**given, residual=given["x"], device=device) == given["x"]).all()
