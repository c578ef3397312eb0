"""Every candidate of the row ops and the delta rule, on values from the ends of each format."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16
from helpers.attention import pick, seeded
from helpers.extremes import SEEDS, candidates, each_candidate, limits, near, near_end
from rocke import ops, reference
from rocke.catalogue.elementwise import BINARY, GATES, UNARY

F32 = np.dtype(np.float32)
ENDS = ("top", "bottom", "both")


def rows_at_each_end(random, dtype):
    """Two rows at each end, and two ordinary ones, along or across the lines of memory."""
    shape = 2, pick(random, 24, 200, 1001)
    rows = [near_end(random, shape, dtype, end) for end in ENDS] + [near(random, shape, dtype, 1)]
    return np.concatenate(rows).copy(order=pick(random, "C", "F"))


@pytest.mark.parametrize("seed", SEEDS)
def test_norms_and_quantisation(device, seed):
    random = seeded("norms", device, seed)
    x = rows_at_each_end(random, pick(random, F16, BF16, BF16, F32, F32))
    for op, layer in ((ops.rms_norm, False), (ops.layer_norm, True)):
        eps = pick(random, 0, 2.0**-130, 1e-5)
        for config, out in each_candidate(op, x, eps=eps, device=device):
            assert reference.norm_error(out, x, layer=layer, eps=eps) <= 1, config
    stored = pick(random, "int8", "float8_e4m3fn", "float8_e5m2fnuz")
    for config, results in each_candidate(ops.smooth_quant, x, out_dtype=stored, device=device):
        assert reference.smooth_quant_error(*results, x) <= 1, config


@pytest.mark.parametrize("seed", SEEDS)
def test_softmax_and_reductions(device, seed):
    random = seeded("softmax", device, seed)
    x = rows_at_each_end(random, pick(random, F16, BF16, F32))
    x[-1] *= 110
    log = pick(random, False, False, True)
    for config, out in each_candidate(ops.softmax, x, log=log, device=device):
        assert reference.softmax_error(out, x, log=log) <= 1, config
    function = pick(random, "sum", "mean", "max", "min")
    if x.dtype != F16 and function in ("sum", "mean"):
        x = x / x.dtype.type(1024)  # so that float32 holds every partial sum
    for config, out in each_candidate(getattr(ops, function), x, device=device):
        assert reference.reduce_error(out, function, x) <= 1, config


@pytest.mark.parametrize("seed", SEEDS)
def test_functions_of_elements(device, seed):
    random = seeded("functions", device, seed)
    dtype = pick(random, F16, BF16, F32, F32)
    sizes = random.choice([limits(dtype)[0] * 4, 1, 200, limits(dtype)[1] * 2], (2, 400))
    x, y = near(random, sizes.shape, dtype, sizes)
    for function in (*UNARY, *BINARY, *GATES):
        args = function, x, None if function in UNARY else y
        for config, out in each_candidate(ops.elementwise, *args, count=1, device=device):
            assert reference.elementwise_error(out, *args) <= 1, (function, config)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_the_delta_rule(device, dtype, seed):
    random = seeded("delta", device, dtype, seed)
    least, most = limits(dtype)
    # Each sequence has its own sizes. A state must stay within float32.
    sizes = random.choice([least * 4, 1, most * 2], (3, 6, 1, 1, 1))
    q, k = (near(random, (6, 40, 1, 32), dtype, size) for size in sizes[:2])
    v = near(random, (6, 40, 1, 16), dtype, np.minimum(sizes[2], 1e35))
    first = near(random, (6, 1, 32, 16), F32, random.choice([1e-30, 1, 1e30], (6, 1, 1, 1)))
    g = np.float32(random.choice([0, -0.1, -0.1, -0.1, -5, -np.inf], (6, 40, 1)))
    tokens = q, k, v, g, 2 * random.random(g.shape, F32)
    options = {"initial_state": first, "normalize": True}
    results = each_candidate(
        ops.gated_delta_rule, *tokens, return_state=True, device=device, **options
    )
    for config, (out, state) in results:
        assert reference.gated_delta_rule_error(out, state, *tokens, **options) <= 1, config
    token, options = [x[:, 0] for x in tokens], {"normalize": True, "device": device}
    for config in candidates(ops.gated_delta_step, *token, first, **options):
        state = first.copy()
        out = ops.gated_delta_step(*token, state, config=config, **options)
        error = reference.gated_delta_step_error(out, state, *token, first, normalize=True)
        assert error <= 1, config
