"""Routing, sorting and the fused layer of experts, against float64."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from rocke import device as open_device
from rocke import ops, quantize, reference


def layer(random, tokens, experts, k, hidden, inner, dtype):
    return [
        strided(normal(random, (tokens, hidden), dtype)),
        strided((normal(random, (experts, 2 * inner, hidden), float) / hidden**0.5).astype(dtype)),
        strided((normal(random, (experts, hidden, inner), float) / inner**0.5).astype(dtype)),
        strided(random.random((tokens, k), np.float32)),
        random.integers(0, experts, (tokens, k), np.int32),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_random_routing(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    experts, dtype = [(8, np.float32), (int(random.integers(9, 200)), F16), (1024, BF16)][seed]
    logits = scattered(random, normal(random, (2, 7, experts), dtype), aligned=seed != 1)
    weights, ids = ops.topk_softmax(logits, 2 + 3 * seed, renormalize=seed == 2, device=device)
    assert reference.topk_softmax_error(weights, ids, logits, renormalize=seed == 2) <= 1
    assert reference.topk_softmax_error(weights * 1.001, ids, logits, renormalize=seed == 2) > 1


@pytest.mark.parametrize("config", [None, "lanes=2 rows=32 loop=yes"])
def test_ties_infinities_and_nan_give_distinct_valid_ids(device, config):
    nan, inf = np.nan, np.inf
    logits = np.float32(
        [
            [nan] * 5,
            [1, nan, -inf, 2, nan],
            [-0.0, 0, -inf, -inf, -inf],
            [-inf] * 5,
            [0, inf, 1, 1, 1],
        ]
    )
    weights, ids = ops.topk_softmax(logits, 3, renormalize=True, device=device, config=config)
    assert ids.tolist() == [[0, 1, 2], [3, 0, 2], [0, 1, 2], [0, 1, 2], [1, 2, 3]]
    np.testing.assert_array_equal(weights, [[nan] * 3] * 2 + [[0.5, 0.5, 0]] + [[nan] * 3] * 2)


@pytest.mark.parametrize(
    ("shape", "dtype", "waves"),
    [((700, 3), np.int32, 4), ((1500, 2), np.int64, 16), ((0, 2), np.int32, 4)],
)
def test_the_sort_is_stable_and_puts_ids_of_no_expert_last(device, shape, dtype, waves):
    ids = np.random.default_rng(0).integers(-2, 7, shape, dtype)
    ids[:2] = [[np.iinfo(dtype).min], [np.iinfo(dtype).max // 2 + 1]] if len(ids) else 0
    results = ops.moe_sort(ids, 5, device=device, config=f"waves={waves}")
    for result, exact in zip(results, reference.moe_sort(ids, 5), strict=True):
        np.testing.assert_array_equal(result, exact)


@pytest.mark.parametrize(
    ("choices", "experts", "dtype", "config"),
    [
        (40000, 128, np.int32, None),
        (3001, 1023, np.int64, "chunks=19"),
        (5, 256, np.int32, "chunks=3"),
    ],
)
def test_the_sort_by_chunks_gives_the_same(device, choices, experts, dtype, config):
    ids = np.random.default_rng(0).integers(-2, experts + 2, choices, dtype)
    ids[1 : choices // 9] = experts - 1
    ids[0] = np.iinfo(dtype).min
    results = ops.moe_sort(ids, experts, device=device, config=config)
    for result, exact in zip(results, reference.moe_sort(ids, experts), strict=True):
        np.testing.assert_array_equal(result, exact)


@pytest.mark.parametrize("seed", range(2))
def test_random_layers(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    tokens, experts, k = (int(random.integers(1, most)) for most in (90, 7, 4))
    hidden, inner = random.integers(3, 14, 2) * 8 + seed * random.integers(1, 8, 2)
    arrays = layer(random, tokens, experts, k, hidden, inner, (BF16, F16)[seed])
    if seed == 1:
        arrays[0], arrays[3] = (
            scattered(random, arrays[0]),
            scattered(random, arrays[3].astype(BF16)),
        )
    out = nans(arrays[0].shape, arrays[0].dtype, (hidden + 8, 1))
    ops.fused_moe(*arrays, out=out, device=device)
    assert reference.fused_moe_error(out, *arrays) <= 1
    exact = reference.fused_moe(*arrays)
    assert np.linalg.norm(out - exact) < 2**-7 * np.linalg.norm(exact)
    arrays[3][0] *= 1.05
    assert reference.fused_moe_error(out, *arrays) > 1
    assert only_wrote_inside(out)


def test_ids_that_name_no_expert_are_skipped_whatever_their_weights(device):
    arrays = layer(np.random.default_rng(1), 5, 3, 3, 64, 32, BF16)
    ids = arrays[4] = np.int64([[0, -1, 2], [3, 1, 1], [-1, 3, 2**32], [2, 2, 2], [1, 0, -(2**40)]])
    arrays[3][(ids < 0) | (ids > 2)] = np.nan
    arrays[0][2] = np.nan
    before = arrays[0].copy()
    out = ops.fused_moe(*arrays, out=arrays[0], device=device)
    assert not out[2].any()
    assert reference.fused_moe_error(out, before, *arrays[1:]) <= 1


@pytest.mark.parametrize(("block", "quantized"), [((128, 128), True), ((1, None), False)])
def test_weights_of_8_bit_floats(device, block, quantized):
    random = np.random.default_rng(2)
    arch = open_device(device).arch
    arrays = layer(random, 9, 2, 2, 256, 128, BF16)
    exact, keywords = reference.fused_moe(*arrays), {"quantize": quantized}
    for i, name in ((1, "scale_gate_up"), (2, "scale_down")):
        dtype = "fp8e4m3fnuz" if arch == "gfx942" else "fp8e4m3"
        arrays[i], keywords[name] = quantize.scaled(arrays[i], dtype, block)
    keywords_of_bound = {"product_error": quantized * reference.product_error(arch, *arrays[1:3])}
    out = ops.fused_moe(*arrays, device=device, **keywords)
    assert reference.fused_moe_error(out, *arrays, **keywords, **keywords_of_bound) <= 1
    assert np.linalg.norm(out - exact) < 0.1 * np.linalg.norm(exact)
    keywords["scale_down"][1] *= 3 if keywords_of_bound["product_error"] else 1.2
    assert reference.fused_moe_error(out, *arrays, **keywords, **keywords_of_bound) > 1


def test_a_captured_layer_follows_the_routing_of_each_replay(device):
    if device.startswith("emu"):
        pytest.skip("needs a GPU")
    torch = pytest.importorskip("torch", exc_type=ImportError)
    random = np.random.default_rng(4)
    arrays = layer(random, 300, 5, 2, 128, 64, F16)
    tensors = [torch.tensor(each, device="cuda") for each in arrays]
    ops.fused_moe(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.fused_moe(*tensors)
    for experts in (5, 1, 9):
        arrays[4] = random.integers(0, experts, (300, 2), np.int32)
        tensors[4].copy_(torch.tensor(arrays[4]))
        graph.replay()
        assert reference.fused_moe_error(out.cpu().numpy(), *arrays) <= 1


@pytest.mark.parametrize("device", ["emu:gfx1201"])
def test_more_experts_than_a_grid_has_rows(device):
    order, _, sizes = ops.moe_sort(np.int32([65999, 7, 65536]), 66000, device=device)
    assert (order.tolist(), np.flatnonzero(sizes).tolist()) == ([1, 2, 0], [7, 65536, 65999])


@pytest.mark.parametrize(("tokens", "k", "inner"), [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_empty_layers(device, tokens, k, inner):
    shapes = [(tokens, 8), (2, 2 * inner, 8), (2, 8, inner), (tokens, k)]
    arrays = [np.ones(shape, F16) for shape in shapes] + [np.zeros((tokens, k), np.int32)]
    assert not ops.fused_moe(*arrays, out=nans((tokens, 8), F16), device=device).any()


LAYER = dict(
    zip(
        ("x", "w_gate_up", "w_down", "topk_weights", "topk_ids"),
        layer(np.random.default_rng(3), 4, 2, 2, 64, 32, F16),
    )
)
FP8 = {name: quantize.scaled(LAYER[name], "fp8e4m3")[0] for name in ("w_gate_up", "w_down")}
SCALES = dict.fromkeys(("scale_gate_up", "scale_down"), np.ones((2, 1, 1), np.float32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": LAYER["x"].astype(np.float32)}, "x must be float16 or bfloat16"),
        ({"x": LAYER["x"][:, :8]}, r"must be \[experts, 8, inner\]"),
        (
            {"w_gate_up": LAYER["w_gate_up"][:, :32]},
            r"w_gate_up has shape .* must have \(2, 64, 64\)",
        ),
        ({"w_down": FP8["w_down"]}, "w_down holds float8_e4m3fn, so it needs scale_down"),
        ({"topk_ids": LAYER["topk_weights"]}, "topk_ids must be int32 or int64"),
        ({"topk_ids": LAYER["topk_ids"][:3]}, "topk_ids has shape"),
        ({"topk_weights": LAYER["topk_weights"][:, :1]}, "topk_weights has shape"),
        (FP8, "so it needs scale_gate_up"),
        (SCALES, "scale_gate_up is for weights of 8 bits or fewer"),
        (FP8 | SCALES | {"scale_down": np.ones((2, 3, 1), np.float32)}, "scale_down has shape"),
        ({"quantize": True}, "quantize is for weights that are both of one 8-bit type"),
        ({"config": "tile=64x64x64"}, "a semicolon"),
    ],
)
def test_refusals_of_a_layer(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.fused_moe(**LAYER | changes, device="emu:gfx942")


def test_refusals_of_routing():
    with pytest.raises(ValueError, match="k is 65, but must be from 0 to the 64 experts"):
        ops.topk_softmax(LAYER["x"], 65, device="emu:gfx942")
    with pytest.raises(ValueError, match="the number of experts is 0"):
        ops.moe_sort(LAYER["topk_ids"], 0, device="emu:gfx942")
