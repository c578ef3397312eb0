"""The gated delta rule over whole sequences in float32, which goes by tokens."""

import numpy as np
import pytest

from helpers.arrays import BF16, nans, normal, only_wrote_inside, scattered, strided
from rocke import ops, reference

F32 = np.dtype(np.float32)


def tokens(random, leading, keys, values, by_channel=False):
    q, k = random.standard_normal((2, *leading, 2, keys), F32) / np.float32(keys**0.5 * 1.5)
    g = -random.exponential(0.05, (*leading, 4, keys) if by_channel else (*leading, 4)).astype(F32)
    beta = random.random((*leading, 4), F32).astype(BF16)
    return [q, k, normal(random, (*leading, 4, values), F32), g, beta]


def assert_as_float32_sums(results, exact):
    for result, wanted in zip(results, exact):
        assert np.abs(result - wanted).max() < 2**-19 * np.abs(wanted).max()


@pytest.mark.parametrize(("keys", "by_channel"), [(40, False), (24, True), (256, False)])
def test_any_strides_and_a_state_in_place(device, keys, by_channel):
    random = np.random.default_rng(keys)
    arrays = [scattered(random, each) for each in tokens(random, (2, 9), keys, 16, by_channel)]
    first = normal(random, (2, 4, keys, 16), F32)
    state, out = strided(first), scattered(random, nans((2, 9, 4, 16), F32))
    options = {"normalize": not by_channel, "scale": 0.3}
    ops.gated_delta_rule(
        *arrays, initial_state=state, final_state=state, out=out, device=device, **options
    )
    exact = reference.gated_delta_rule(*arrays, initial_state=first, **options)
    assert_as_float32_sums((out, state), exact)
    assert only_wrote_inside(out) and only_wrote_inside(state)


def test_packed_sequences_are_apart_and_their_starts_are_clamped(device):
    random = np.random.default_rng(1)
    arrays = tokens(random, (20,), 16, 8)
    for each in arrays:
        each[:2] = np.nan
    keywords = {"cu_seqlens": np.int64([2, 2, 7, 8, 2**40])}
    results = ops.gated_delta_rule(*arrays, return_state=True, device=device, **keywords)
    assert_as_float32_sums(results, reference.gated_delta_rule(*arrays, **keywords))


def test_keys_whose_squares_overflow_are_normalized(device):
    arrays = tokens(np.random.default_rng(2), (1, 4), 16, 8)
    arrays[1] *= np.float32(1e30)
    results = ops.gated_delta_rule(*arrays, normalize=True, return_state=True, device=device)
    assert_as_float32_sums(results, reference.gated_delta_rule(*arrays, normalize=True))


def test_it_has_no_settings():
    arrays = tokens(np.random.default_rng(3), (1, 4), 16, 8)
    with pytest.raises(ValueError, match="one kernel, with no settings"):
        ops.gated_delta_rule(*arrays, config="waves=4", device="emu:gfx942")
