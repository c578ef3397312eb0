"""What models ask of a layer of experts: formats, gates, biases and a shared expert."""

import numpy as np
import pytest

import rocke
from helpers import checkpoints
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered
from rocke import ops, reference
from rocke.catalogue._problem import Data
from rocke.catalogue.moe import FusedMoe

GPT_OSS = {"activation": "swiglu_clamped", "interleaved": True, "bias": True}
# An empty configuration for each product keeps a layer on the grouped products at any size.
GROUPED = ";"


def arguments(seed=0, tokens=37, experts=3, **fields):
    problem = FusedMoe(tokens, experts, **{"hidden": 128, "inner": 64} | fields)
    return problem.inputs(Data(np.random.default_rng(seed))) | problem.keywords()


def error(device, out, given):
    inexact = reference.product_error(rocke.device(device).arch, given["w_down"], given["w_down"])
    return reference.fused_moe_error(out, **given, product_error=inexact)


def check(device, given, config=GROUPED, within=0.02):
    out = nans(given["x"].shape, given["x"].dtype)
    ops.fused_moe(**given, out=out, device=device, config=config)
    assert error(device, out, given) <= 1
    exact = reference.fused_moe(**given)
    assert np.linalg.norm(out - exact) < within * np.linalg.norm(exact)
    assert only_wrote_inside(out)


@pytest.mark.parametrize(
    "fields",
    [
        {"activation": "geglu", "bias": True, "shared": 24, "dtype": "f16", "experts": 19},
        {"activation": "relu2", "inner": 37, "hidden": 51, "shared": 70},
        {"activation": "geglu_tanh", "interleaved": True, "gate_limit": 0.5, "inner": 21},
        {"weight_dtype": "fp4e2m1", "hidden": 160, "inner": 96, "gate_limit": 1, **GPT_OSS},
        {"weight_dtype": "u4", "group_size": 32, "shared": 32, "dtype": "f16"},
        {"weight_dtype": "i4", "group_size": 64, "inner": 128, "experts": 17},
        {"weight_dtype": "i8", "scales": "row", "gate_alpha": 0.7, **GPT_OSS},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
def test_layers_match_float64(device, fields):
    check(device, arguments(**fields))


@pytest.mark.parametrize(
    ("weights", "scales", "rows", "within"),
    [
        ("fp4e2m1", "mx", "fp4e2m1", 0.4),
        ("fp4e2m1", "mx", "fp8e4m3", 0.1),
        ("i8", "row", "i8", 0.03),
    ],
)
def test_rows_are_quantised_if_that_is_asked_for(device, weights, scales, rows, within):
    inner = 384 if rows == "fp4e2m1" else 144
    given = arguments(
        weight_dtype=weights,
        scales=scales,
        quantize_dtype=rows,
        hidden=256,
        inner=inner,
        experts=17,
    )
    check(device, given, within=within)
    exact = reference.fused_moe(**given).astype(BF16)
    assert error(device, exact, given) > 1


@pytest.mark.parametrize(
    ("kinds", "dtype", "gain"),
    [
        (("gptq_reordered", "gptq_reordered"), F16, 300),
        (("Q4_K", "Q6_K"), F16, 300),
        (("awq", "awq"), BF16, 1),
        (("gptq8", "mxfp4"), BF16, 1),
    ],
)
def test_what_a_checkpoint_loads_as_is_a_layers_weights(device, kinds, dtype, gain):
    """With the gain, one token's hidden values overflow float16."""
    random = np.random.default_rng(3)
    gate_up, first = checkpoints.loaded(random, (2, 256, 512), kinds[0])
    down, second = checkpoints.loaded(random, (2, 256, 256), kinds[1])
    x = normal(random, (3, 256), float) / np.linalg.norm(first[0, :, 0]) * [[1], [gain], [1]]
    x, ids = x.astype(dtype), np.int32([[0], [1], [1]])
    routing = np.ones((3, 1), np.float32), ids
    out = ops.fused_moe(x, gate_up, down, *routing, out_dtype="f32", device=device, config=GROUPED)
    assert reference.fused_moe_error(out, x, gate_up, down, *routing) <= 1
    exact = reference.fused_moe(x, first.swapaxes(1, 2), second.swapaxes(1, 2), *routing)
    assert (np.linalg.norm(out - exact, axis=1) < 0.02 * np.linalg.norm(exact, axis=1)).all()


@pytest.mark.parametrize(
    ("kinds", "config"),
    [(("Q4_K", "Q8_0", "Q8_0", "Q6_K"), None), (("Q4_0", "Q8_0", "mxfp4", "awq"), GROUPED)],
)
def test_each_of_the_four_weights_has_its_own_format(device, kinds, config):
    random = np.random.default_rng(4)
    names = ("w_gate_up", "w_down", "shared_gate_up", "shared_down")
    shapes = ((2, 256, 64), (2, 32, 256), (256, 512), (256, 256))
    given = {"x": normal(random, (2, 256), F16) / 16, "topk_ids": np.int32([[0], [1]])}
    given["topk_weights"] = np.full((2, 1), 4, np.float32)
    dense = dict(given)
    for name, shape, kind in zip(names, shapes, kinds):
        given[name], weight = checkpoints.loaded(random, shape, kind)
        dense[name] = weight.swapaxes(-1, -2)
    out, exact = ops.fused_moe(**given, device=device, config=config), reference.fused_moe(**dense)
    assert reference.fused_moe_error(out, **given) <= 1
    assert np.linalg.norm(out - exact) < 0.003 * np.linalg.norm(exact)


def test_groups_that_the_shapes_leave_open_must_agree():
    random = np.random.default_rng(5)
    weights = [
        rocke.quantize.from_gptq(**checkpoints.gptq(random, (1, 192, n), size=size)[0])
        for n, size in ((384, 96), (192, 128))
    ]
    x, routing = np.ones((1, 192), F16), (np.ones((1, 1), F16), np.int32([[0]]))
    with pytest.raises(ValueError, match="w_down has groups of 128, but the layer's are of 96"):
        ops.fused_moe(x, *weights, *routing, device="emu:gfx942")


def test_gate_and_up_may_be_interleaved_along_the_contiguous_axis(device):
    given = arguments(tokens=150, experts=2, **GPT_OSS)
    for name in ("w_gate_up", "w_down"):
        given[name] = np.ascontiguousarray(given[name].swapaxes(1, 2)).swapaxes(1, 2)
    check(device, given)


@pytest.mark.parametrize(("tokens", "k", "hidden"), [(4, 8, 2056), (27, 1, 301), (1, 3, 64)])
def test_one_launch_sorts_and_gathers_a_few_choices(device, tokens, k, hidden):
    given = arguments(tokens=tokens, experts=17, k=k, hidden=hidden, inner=8)
    ids = np.random.default_rng(k).choice([16, 16, 16, 16, 16, 0, 5, -1, 2**32], (k, tokens))
    ids[0, 0] = 16
    check(device, given | {"topk_ids": ids.T})


def test_every_tensor_may_have_any_strides(device):
    random = np.random.default_rng(1)
    given = arguments(tokens=5, hidden=24, inner=12, shared=9, bias=True)
    for name, value in given.items():
        if isinstance(value, np.ndarray) and value.dtype.kind != "i":
            given[name] = scattered(random, value)
    check(device, given)


def test_a_token_with_no_expert_gets_the_shared_one(device):
    given = arguments(tokens=4, k=0, hidden=32, inner=16, shared=16)
    given["shared_logits"] = np.float32([[-np.inf], [0], [200], [-200]])
    check(device, given, config=None)


def test_float16_overflow_is_repaired_in_every_part_of_a_layer(device):
    given = arguments(
        tokens=3, hidden=64, inner=32, shared=32, dtype="f16", weight_dtype="u4", group_size=32
    )
    given |= {"interleaved": True, "bias_gate_up": np.full((3, 64), 700, np.float32)}
    given |= {"shared_bias_gate_up": np.full(64, 700, np.float32)}
    given |= {"bias_down": normal(np.random.default_rng(0), (3, 64), F16)}
    for name in ("scale_down", "shared_scale_down"):
        given[name] = given[name].astype(np.float32) / 1e5
    given["x"][1] = 0
    before = given["x"].copy()
    out = ops.fused_moe(**given, out=given["x"], device=device, config=GROUPED)
    assert np.isfinite(out).all()
    assert error(device, out, given | {"x": before}) <= 1


@pytest.mark.parametrize(
    "fields", [{"shared": 48}, {"weight_dtype": "fp4e2m1", **GPT_OSS}], ids=["bf16", "mxfp4"]
)
def test_a_tokens_bits_do_not_depend_on_its_batch(device, fields):
    random = np.random.default_rng([2, *device.encode()])
    given = arguments(tokens=200, hidden=256, **fields) | {"out_dtype": "f32"}
    by_token = given.keys() & {"x", "topk_ids", "topk_weights", "shared_logits"}
    with rocke.batch_invariant():
        whole = ops.fused_moe(**given, device=device)
        for count in (1, int(random.integers(2, 60))):
            tokens = random.choice(200, count, replace=False)
            part = given | {name: given[name][tokens] for name in by_token}
            np.testing.assert_array_equal(ops.fused_moe(**part, device=device), whole[tokens])


LAYER = arguments(tokens=4, weight_dtype="u4", group_size=32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "swish"}, "unknown activation .* swiglu_clamped"),
        ({"activation": "relu"}, r"w_gate_up has shape .* must have \(3, 64, 64\)"),
        ({"activation": "relu", "interleaved": True}, "are for a gated activation"),
        ({"gate_alpha": 2.0}, "gate_alpha is for swiglu_clamped"),
        ({"gate_limit": -1.0}, "gate_limit is -1, but must be positive"),
        ({"w_format": None}, "holds uint8. If those are pairs .* give w_format"),
        ({"w_format": "int8"}, "w_format is int4, uint4 or"),
        ({"w_down": {"b": LAYER["w_down"], "prepacked": True}}, "w_down has prepacked, which"),
        ({"w_down": {"b": LAYER["w_down"], "scale_b": 2.0}}, "w_down needs its scale_b as an"),
        ({"w_format": "fp4"}, "zero_gate_up is for weights of"),
        ({"group_size": 64}, "scale_gate_up has shape .* runs of group_size"),
        ({"scale_down": LAYER["zero_down"]}, "View E8M0 bytes as"),
        ({"zero_down": LAYER["zero_down"][:2]}, "zero_down has shape"),
        ({"bias_down": np.ones(128, np.float32)}, r"bias_down has shape .* \(3, 128\)"),
        ({"quantize": True}, "quantize is for weights that are"),
        ({"quantize": False, "quantize_dtype": "i8"}, "does not go with quantize=False"),
        ({"shared_logits": np.ones(4, np.float32)}, "needs both shared_gate_up and shared_down"),
        (
            {"shared_gate_up": np.ones((8, 128), BF16), "shared_down": np.ones((128, 8), BF16)},
            r"shared_gate_up has shape .* must have \(16, 128\)",
        ),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.fused_moe(**LAYER | changes, device="emu:gfx942")
