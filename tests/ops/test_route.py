"""The choice of experts, against float64."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, normal, strided
from rocke import ops, reference

F32 = np.float32
DEEPSEEK = {"score": "sigmoid", "groups": 8, "top_groups": 4, "renormalize": True, "scale": 2.5}
# Experts, k, the type, whether there is a bias, the logits' strides, keywords and a configuration.
CASES = {
    "deepseek": (256, 8, F32, True, None, DEEPSEEK, None),
    "many_groups": (
        99,
        11,
        BF16,
        True,
        (-200, 2),
        DEEPSEEK | {"groups": 33, "top_groups": 9},
        None,
    ),
    "by_columns": (24, 3, F32, True, (1, 12), DEEPSEEK | {"groups": 4, "top_groups": 2}, None),
    "softmax_groups": (160, 6, F16, False, None, {"groups": 8, "top_groups": 3}, None),
    "biased_softmax": (61, 20, F32, True, None, {"renormalize": True}, None),
    "looped": (1200, 5, BF16, True, None, DEEPSEEK, "lanes=128 rows=1 chunks=1 loop=yes"),
    "all": (7, 7, F16, False, None, {"score": "sigmoid", "scale": -3.0}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_routes_match_float64_whatever_the_logits(device, case):
    experts, k, dtype, biased, strides, keywords, config = CASES[case]
    random = np.random.default_rng(experts)
    logits = strided(normal(random, (12, experts), dtype), strides)
    logits[1], logits[2], logits[3], logits[4] = np.nan, -np.inf, np.inf, 0
    logits[5, ::2], logits[6, 1:], logits[7, 3] = np.nan, -np.inf, np.inf
    if biased:
        keywords = keywords | {"bias": strided(normal(random, experts, F32) / 8, offset=1)}
    weights, ids = ops.route(logits, k, **keywords, device=device, config=config)
    assert (weights.dtype, ids.dtype) == (F32, np.int32)
    assert all(len(set(row)) == k for row in ids)
    assert np.array_equal(ids, reference.route(logits, k, **keywords)[1])
    assert reference.route_error(weights, ids, logits, **keywords) <= 1
    assert reference.route_error(weights * F32(1.0001), ids, logits, **keywords) > 1
    assert reference.route_error(weights[:, ::-1], ids[:, ::-1], logits, **keywords) > 1


def test_a_bias_steers_the_choice_and_a_group_counts_its_two_best(device):
    logits = np.log(np.array([[9, 1, 1, 6, 6, 1]], F32))
    weights, ids = ops.route(logits, 2, groups=2, top_groups=1, device=device)
    assert ids.tolist() == [[3, 4]] and np.allclose(weights, 0.25)
    bias = np.array([0, 0, 1, 0, 0, 0], F32)
    weights, ids = ops.route(logits, 2, bias=bias, device=device)
    assert ids.tolist() == [[2, 0]] and np.allclose(weights, [[1 / 24, 9 / 24]])


def test_a_batch_invariant_route_has_the_bits_of_its_row_alone(device):
    logits = normal(np.random.default_rng(0), (300, 160), F32)
    with rocke.batch_invariant():
        together, alone = (ops.route(x, 6, device=device) for x in (logits, logits[77:78]))
    assert together[0][77].tobytes() == alone[0].tobytes()


def test_by_default_it_runs_the_kernel_of_topk_softmax():
    logits = np.zeros((5, 32), F32)
    ours, theirs = (
        ops.explain(op, logits, 4, arch="sm_90a") for op in (ops.route, ops.topk_softmax)
    )
    assert ours.specs == theirs.specs and len(ours.specs) == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"score": "tanh"}, "softmax, sigmoid"),
        ({"groups": 4}, "together"),
        ({"groups": 5, "top_groups": 2}, "divide the 12 experts"),
        ({"groups": 4, "top_groups": 5}, "top_groups is 5"),
        ({"groups": 4, "top_groups": 1}, "hold only 3 experts"),
        ({"groups": 12, "top_groups": 6}, "has one expert"),
        ({"bias": np.zeros(11, F32)}, "bias has shape"),
        ({"scale": np.inf}, "finite"),
    ],
)
def test_a_bad_route_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.route(np.zeros((2, 12), F32), 4, **keywords, device="emu:gfx942")
