"""Every candidate of the convolutions, and the pools, at the ends of each format."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16
from helpers.extremes import SEEDS, each_candidate, near_end
from helpers.products import one_in_turn, seeded
from rocke import ops, reference
from rocke.reference import conv_error

F32 = np.dtype(np.float32)
# The products of these are within float32's range, though far outside float16's.
ENDS = [(F16, "top", "top"), (F16, "bottom", "bottom"), (BF16, "top", "bottom")]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("turn", range(len(ENDS)))
def test_a_convolution_and_its_gradients_keep_float32_sums(device, turn, seed):
    one_in_turn(device, turn)
    (dtype, first, second), random = ENDS[turn], seeded(turn, seed)
    x = near_end(random, (3, 14, 14, 8), dtype, first)
    w = near_end(random, (16, 3, 3, 8), dtype, second)
    dy = near_end(random, (3, 12, 12, 16), dtype, first)
    how = {"out_dtype": F32, "device": device, "count": 2}
    for config, y in each_candidate(ops.conv2d, x, w, **how):
        assert conv_error(y, reference.conv, x, w) <= 1, config
    for config, dx in each_candidate(ops.conv_data_grad, dy, w, input_size=14, **how):
        assert conv_error(dx, reference.conv_data_grad, dy, w, input_size=14) <= 1, config
    x = near_end(random, x.shape, dtype, second)
    for config, dw in each_candidate(ops.conv_weight_grad, x, dy, kernel_size=3, **how):
        assert conv_error(dw, reference.conv_weight_grad, x, dy, kernel_size=3) <= 1, config


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_an_average_is_finite_where_the_sum_is_not(device, dtype):
    x = near_end(seeded(), (2, 7, 7, 8), dtype, "both", signed=False) / dtype.type(2)
    x[0, ..., 0] = near_end(seeded(), (7, 7), dtype, "bottom")
    x[1, 0, 0, :2] = np.inf, np.nan
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}
    out = ops.avg_pool(x, **window, device=device)
    assert reference.pool_error(out, reference.avg_pool, x, **window) <= 1
