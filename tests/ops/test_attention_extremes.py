"""Every candidate of an attention call, on values from the ends of each format."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16
from helpers.attention import pick, seeded
from helpers.extremes import SEEDS, each_candidate, limits, near, near_end
from rocke import ops, reference

FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
LOWEST = np.finfo(np.float32).min


def opposite_ends(random, dtype, queries, keys):
    """q and k, one of them at the top of the format, whose scores are about 1."""
    most = limits(dtype)[1]
    q_size, k_size = random.permutation([most * 2, 4 / most])
    return near(random, queries, dtype, q_size), near(random, keys, dtype, k_size)


def padding(random, queries, keys):
    """A bias of float32's minimum on some keys and on all of some rows."""
    hidden = (random.random(keys) < 0.3) | (random.random((queries, 1)) < 0.3)
    return np.where(hidden, LOWEST, 0).astype(np.float32)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_the_forward_pass(device, dtype, seed):
    random = seeded("forward", device, dtype, seed)
    q, k = opposite_ends(random, dtype, (1, 9, 2, 32), (1, 300, 1, 32))
    for end in ("top", "bottom"):
        v = near_end(random, k.shape, dtype, end, signed=pick(random, False, True))
        results = each_candidate(ops.attention, q, k, v, return_lse=True, device=device)
        for config, (out, lse) in results:
            assert reference.attention_error(out, q, k, v, lse=lse) <= 1, config
    # The bound allows anything beside such a bias, so this compares with the values' own size.
    bias, v = padding(random, 9, 300), near(random, k.shape, dtype, 1)
    exact = reference.attention(q, k, v, bias=bias)[0]
    for config, out in each_candidate(ops.attention, q, k, v, bias=bias, count=2, device=device):
        assert abs(out - exact).max() < 2**-8, config


@pytest.mark.parametrize("seed", SEEDS)
def test_a_paged_cache_and_its_scales(device, seed):
    random = seeded("paged", device, seed)
    dtype, stored = pick(random, F16, BF16), np.dtype(pick(random, *FP8))
    ends = pick(random, "top", "bottom"), pick(random, "top", "bottom", "both")
    k, v = (near_end(random, (20, 16, 1, 64), stored, end) for end in ends)
    q = near_end(random, (3, 2, 64), dtype, pick(random, "top", "bottom"))
    largest = [float(abs(x.astype(np.float64)).max()) for x in (q, k, v)]
    k_scale = np.clip(1 / largest[0] / largest[1], *limits(np.float32))
    v_scale = np.clip(pick(random, *limits(dtype)) / largest[2], *limits(np.float32))
    table = random.permutation(np.arange(-2, 20, dtype=np.int32))[None]
    cache = k, v, table, np.int32([0, 3]), np.int32([353])
    scales = {"k_scale": np.float32([k_scale]), "v_scale": float(np.float32(v_scale))}
    for config, out in each_candidate(ops.paged_attention, q, *cache, device=device, **scales):
        assert reference.paged_attention_error(out, q, *cache, **scales) <= 1, config


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_the_backward_pass(device, dtype, seed):
    random = seeded("backward", device, dtype, seed)
    shapes = (1, 40, 2, 64), (1, 70, 1, 64)
    # The gradients of q and k are in range where one of them is at the bottom and the other small.
    least, most = limits(dtype)
    small, large = (2**-14, most) if dtype == F16 else (2.0**-100, 2.0**50)
    q_size, k_size, v_size, dout_size = pick(
        random,
        (small, small, large, large / 64),
        (1 / large, large, 1, 1 / large),
        (large, 1 / large, 1 / large, 1),
        (least * 4, 1, large, 1),
    )
    q, dout = (near(random, shapes[0], dtype, size) for size in (q_size, dout_size))
    k, v = (near(random, shapes[1], dtype, size) for size in (k_size, v_size))
    args = dout, q, k, v, *ops.attention(q, k, v, return_lse=True, device=device)
    for config, results in each_candidate(ops.attention_backward, *args, count=2, device=device):
        assert reference.attention_backward_error(results, *args[:4]) <= 1, config
    # Scores at the top of the range leave the bound too wide, but weights still sum to one.
    q, k = (near(random, shape, dtype, large) for shape in shapes)
    dout, v = np.ones_like(q), near(random, shapes[1], dtype, 1)
    args = dout, q, k, v, *ops.attention(q, k, v, return_lse=True, device=device)
    for config, results in each_candidate(ops.attention_backward, *args, count=2, device=device):
        assert results[2].astype(np.float64).sum(1) == pytest.approx(80, rel=2**-8), config
