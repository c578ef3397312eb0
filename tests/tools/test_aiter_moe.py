"""The inputs and the reference with which tools/check_aiter.py checks mixtures of experts."""

import ml_dtypes
import numpy as np
import pytest

from aiter_kernels.moe_operands import FP4, INT8, TOP_K, route
from aiter_kernels.moe_reference import Bounded, exactly, largest_of, quantized

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(("tokens", "rows"), [(3, 1), (32, 32), (128, 64)])
def test_each_choice_is_sorted_once_into_a_block_of_its_expert(tokens, rows):
    routing = route(tokens, rows)
    ids = routing.sorted_ids[: routing.counts[0]]
    places = np.flatnonzero(ids != (TOP_K << 24 | tokens))
    token, choice = ids[places] & 0xFFFFFF, ids[places] >> 24
    assert sorted(token * TOP_K + choice) == list(range(tokens * TOP_K))
    assert np.array_equal(routing.block_experts[places // rows], routing.experts[token, choice])
    assert np.array_equal(routing.sorted_weights[places], routing.weights[token, choice])
    assert len(ids) % rows == 0


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (INT8, [254, -3.5, 9.9, 1], [-2, 8, 0]),
        (FP8, [896, -35, 9.9, 1], [-36, 10, 1]),
        (FP4, [7, -3.4, 1.4, 0.4], [-3, 1, 0]),
    ],
)
def test_a_value_away_from_a_boundary_is_quantised_with_almost_no_slack(dtype, values, expected):
    value, slack = quantized(exactly(np.array([values])), dtype, 4, largest_of(dtype))
    np.testing.assert_allclose(value[0, 1:], expected)
    assert slack[0, 1:].max() < 1e-4


@pytest.mark.parametrize("dtype", [INT8, FP8, FP4])
def test_the_bound_holds_the_quantised_form_of_every_value_within_the_slack(dtype):
    random, full_scale = np.random.default_rng(0), largest_of(dtype)
    x = random.standard_normal((64, 32))
    value, slack = quantized(Bounded(x, np.full_like(x, 1e-3)), dtype, 32, full_scale)
    for _ in range(20):
        nearby = x + random.uniform(-1e-3, 1e-3, x.shape)
        scale = abs(nearby).max(1, keepdims=True) / full_scale
        scale = np.exp2(np.ceil(np.log2(scale))) if dtype == FP4 else scale
        got = (nearby / scale).astype(dtype).astype(np.float64) * scale
        assert (abs(got - value) <= slack).all()
    assert (abs(x - value) > slack).mean() > 0.8
