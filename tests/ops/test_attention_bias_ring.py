"""A bias with a row for each query, which Hopper reads by TMA in both passes."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, normal
from helpers.attention import checked_forward, pick, seeded
from helpers.extremes import candidates
from rocke import ops, reference


def test_only_a_bias_whose_rows_tma_cannot_address_is_copied():
    for keys, launches in ((128, 1), (125, 2)):
        q, k = (np.zeros((2, n, 2, 64), F16) for n in (128, keys))
        plan = ops.explain(ops.attention, q, k, k, bias=np.zeros((128, keys), F16), arch="sm_90a")
        assert "bias_ring=yes" in plan.candidates[0].config
        assert len(plan.kernels) == launches


def test_a_ring_needs_a_row_for_each_query():
    q = np.zeros((1, 128, 2, 64), F16)
    config = "tile=128x64 atom=64 schedule=specialized copy=tma bias_ring=yes"
    with pytest.raises(ValueError, match="bias_ring needs a bias for each query"):
        ops.explain(ops.attention, q, q, q, bias=q[0, :, 0, 0], config=config, arch="sm_90a")


@pytest.mark.parametrize("case", range(6))
def test_both_passes_match_float64(device, case):
    if device.startswith("emu"):
        pytest.skip("needs TMA: pass --device")
    random = seeded("ring", case)
    queries, keys, dim = pick(random, 100, 200), pick(random, 131, 320), (64, 128)[case % 2]
    sizes = ((queries, 4), (keys, 2), (keys, 2), (queries, 4))
    q, k, v, dout = (normal(random, (2, n, heads, dim), BF16) for n, heads in sizes)
    shape = (pick(random, 1, 2), pick(random, 1, 4), queries, keys)
    bias = random.random(shape) < 0.7 if case < 2 else normal(random, shape, BF16)
    options = {"bias": bias.astype(np.float32) if case > 3 else bias}
    options |= pick(random, {}, {"causal": True}, {"window": (37, 5)})
    options |= pick(random, {}, {"dropout": 0.2})
    if case % 3 == 0:
        options["key_ranges"] = np.array([[0, 77], [19, keys]], np.int32)
    for config in (
        None,
        pick(random, *candidates(ops.attention, q, k, v, device=device, **options)),
    ):
        out, lse = checked_forward(device, q, k, v, config, **options)
    given = (dout, q, k, v, out, lse)
    listed = candidates(ops.attention_backward, *given, device=device, **options)
    for config in (None, pick(random, *listed)):
        got = ops.attention_backward(*given, config=config, device=device, **options)
        assert reference.attention_backward_error(got, dout, q, k, v, **options) <= 1, config
