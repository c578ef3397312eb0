"""The gated delta rule with a gate for each channel of the keys."""

import numpy as np
import pytest

import rocke
from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from helpers.extremes import candidates
from rocke import ops, reference

F32 = np.dtype(np.float32)


def tokens(random, leading, heads=(1, 2), keys=32, values=16, dtype=BF16):
    """Each channel decays at a rate of its own, from hardly at all to e^-5 a token."""
    gates = (*leading, heads[1])
    q, k = normal(random, (2, *leading, heads[0], keys), dtype)
    g = -random.exponential(np.geomspace(1e-3, 5, keys), (*gates, keys)).astype(F32)
    arrays = q, k, normal(random, (*gates, values), dtype), g, random.random(gates, F32)
    return [strided(each) for each in arrays]


def checked(device, arrays, config=None, out=None, **options):
    options = {"normalize": True} | options
    results = ops.gated_delta_rule(
        *arrays, return_state=True, out=out, config=config, device=device, **options
    )
    assert reference.gated_delta_rule_error(*results, *arrays, **options) <= 1, config
    return results


@pytest.mark.parametrize(("dtype", "keys", "most"), [(BF16, 128, 2**-7), (F16, 72, 2**-10)])
def test_random_sequences(device, dtype, keys, most):
    random = np.random.default_rng([keys, *device.encode()])
    arrays = tokens(random, (1, 70), keys=keys, values=24, dtype=dtype)
    if dtype == F16:
        arrays = [scattered(random, each.astype(F16)) for each in arrays]
    options = {"initial_state": normal(random, (1, 2, keys, 24), F32) / 8, "normalize": True}
    out, state = checked(device, arrays, out=nans(arrays[2].shape, dtype), **options)
    for result, exact in zip((out, state), reference.gated_delta_rule(*arrays, **options)):
        assert np.linalg.norm(result - exact) < most * np.linalg.norm(exact)
    arrays[3][0, 20, 0, :8] = -3
    assert reference.gated_delta_rule_error(out, None, *arrays, **options) > 1
    assert only_wrote_inside(out)


def test_strong_decays_stay_on_the_matrix_units(device):
    random = np.random.default_rng(1)
    arrays = tokens(random, (1, 70))
    arrays[3][...] = random.choice([0, 0, 0, 0, -0.01, -30, -1e30, -np.inf], arrays[3].shape)
    arrays[3][:, :40, :, :4], arrays[3][..., 4:8] = -80, 0
    _, state = checked(device, arrays)
    # A token at a time, the state would be as exact as float32.
    exact = reference.gated_delta_rule(*arrays, normalize=True)[1]
    assert 1e-4 < np.linalg.norm(state - exact) / np.linalg.norm(exact) < 2**-7


def test_packed_sequences_and_nan_reach_no_others(device):
    random = np.random.default_rng(2)
    arrays = tokens(random, (120,))
    for each in arrays:
        each[:3] = each[110:] = np.nan
    arrays[3].view(np.int32)[98, 1, 5] = 2**31 - 1  # a NaN that careless rounding makes zero
    arrays[1][30, 0, 7] = np.nan
    first = normal(random, (5, 2, 32, 16), F32)
    out, _ = checked(
        device, arrays, cu_seqlens=np.int32([3, 3, 32, 33, 100, 110]), initial_state=first
    )
    assert np.flatnonzero(np.isnan(out.astype(F32)).any((1, 2))).tolist() == [30, 31, 98, 99]


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_repeated_keys_and_extreme_sizes(device, dtype):
    random = np.random.default_rng(3)
    q, k, v, g, beta = arrays = tokens(random, (6, 64), (1, 1), dtype=dtype)
    k[:3], g[:3], beta[:3] = k[:3, :1], g[:3] / 1000, np.float32([1, 1.15, 2])[:, None, None]
    q[3], k[3], k[4], v[4] = q[3] * 1e-3, k[3] * 3000, k[4] * 1e-4, v[4] * 1e-4
    first = np.zeros((6, 1, 32, 16), F32)
    first[5] = 1e30
    g[5, 0] = -np.inf
    checked(device, arrays, initial_state=first)


def test_the_largest_heads_in_every_workgroup(device):
    arrays = tokens(np.random.default_rng(4), (1, 40), (1, 1), 256, 72)
    arrays[1][...] /= 32
    for config in candidates(ops.gated_delta_rule, *arrays, device=device):
        checked(device, arrays, config, normalize=False, scale=0.3)


@pytest.mark.parametrize("seed", range(2))
def test_steps(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    keys, values = (128, 64) if seed == 0 else random.integers(1, 90, 2)
    arrays = tokens(random, (3,), (2, 4), keys, values)
    arrays[3][0, 0, 0] = -np.inf
    before = normal(random, (4, 4, keys, values), F32)
    state = strided(before) if seed == 0 else scattered(random, before)
    options = {"slots": np.int32([3, -1, 0]), "normalize": True}
    out = ops.gated_delta_step(*arrays, state, device=device, **options)
    assert reference.gated_delta_step_error(out, state, *arrays, before, **options) <= 1
    arrays[3][2, :, 0] -= 0.02
    assert reference.gated_delta_step_error(out, state, *arrays, before, **options) > 1
    assert only_wrote_inside(state)


def test_a_sequences_bits_depend_on_neither_its_batch_nor_cuts_between_chunks(device):
    arrays = tokens(np.random.default_rng(6), (3, 50))
    given = {"normalize": True, "return_state": True, "device": device}
    whole, last = ops.gated_delta_rule(*arrays, **given)
    first, state = ops.gated_delta_rule(*(x[1:2, :32] for x in arrays), **given)
    rest, state = ops.gated_delta_rule(*(x[1:2, 32:] for x in arrays), initial_state=state, **given)
    assert np.array_equal(np.hstack([first, rest])[0], whole[1])
    assert np.array_equal(state[0], last[1])


@pytest.mark.parametrize("last", ["values", "keys"])
def test_a_step_is_batch_invariant_on_request(device, last):
    random = np.random.default_rng(7)
    arrays, before = tokens(random, (9,), keys=72), normal(random, (9, 2, 72, 16), F32)
    if last == "keys":
        before = before.swapaxes(2, 3).copy().swapaxes(2, 3)
    together, alone = before.copy("K"), before[4:5].copy("K")
    with rocke.batch_invariant():
        out = ops.gated_delta_step(*arrays, together, normalize=True, device=device)
        own = ops.gated_delta_step(*(x[4:5] for x in arrays), alone, normalize=True, device=device)
        with pytest.raises(ValueError, match="under batch_invariant"):
            ops.gated_delta_step(
                *arrays, together, config="lanes=64 rows=1 chunks=2", device=device
            )
    assert np.array_equal(own[0], out[4]) and np.array_equal(alone[0], together[4])
    assert reference.gated_delta_step_error(out, together, *arrays, before, normalize=True) <= 1


def test_gates_need_all_of_the_keys():
    q, k, v, g, beta = tokens(np.random.default_rng(5), (1, 4))
    with pytest.raises(ValueError, match=r"g has shape .* must have \(1, 4, 2, 32\)"):
        ops.gated_delta_rule(q, k, v, g[..., :16], beta, device="emu:gfx942")
