"""Truth values, conversions and arithmetic give what NumPy gives."""

import numpy as np
import pytest

import rocke.lang as rk


@rk.kernel
def flagged(x, out, ON: rk.Const[bool], OFF: rk.Const = False):
    positive = x.load(0, 2) > 0
    out[0].store(0, ~(positive & ON))
    out[1].store(0, ~(positive | OFF))
    for i in range(ON + 1):
        out[2, i] = x[ON] + 2 * ON
    for i in range(ON):
        out[3, i] = 1


@pytest.mark.parametrize("on", [False, True])
def test_a_constant_flag_is_a_truth_value_and_counts_as_0_or_1(device, on):
    out = np.zeros((4, 2), np.int32)
    flagged(np.int32([0, 1]), out, on, device=device)
    assert out.tolist() == [[1, not on], [1, 0], [3 * on, 3 * on], [on, 0]]
