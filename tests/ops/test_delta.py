"""The gated delta rule, in chunks and by steps, against the recurrence in float64."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, sparse, strided
from helpers.extremes import candidates
from rocke import ops, reference

F32 = np.dtype(np.float32)


def tokens(random, leading, heads=(1, 2), keys=32, values=16, dtype=BF16):
    """q, k, v, g and beta, with k no longer than 1."""
    gates = (*leading, heads[1])
    q, k = random.standard_normal((2, *leading, heads[0], keys))
    k *= random.uniform(0.5, 1, (*k.shape[:-1], 1)) / np.linalg.norm(k, axis=-1, keepdims=True)
    arrays = [q.astype(dtype), k.astype(dtype), normal(random, (*gates, values), dtype)]
    arrays += [-random.exponential(0.05, gates).astype(F32), random.random(gates, F32)]
    return [strided(each) for each in arrays]


@pytest.mark.parametrize("seed", range(2))
def test_random_sequences(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    keys = (128, int(random.integers(1, 12)) * 8)[seed]
    values, length = int(random.integers(1, 10)) * 8, int(random.integers(33, 100))
    arrays = tokens(
        random, (2 - seed, length), (1 + seed, 2 + seed * 2), keys, values, (BF16, F16)[seed]
    )
    if seed == 1:
        arrays = [scattered(random, each.astype(F16)) for each in arrays]
    first = normal(random, (2 - seed, 2 + seed * 2, keys, values), F32) / 8
    state, out = (
        strided(first),
        scattered(random, np.full_like(arrays[2], np.nan), aligned=seed == 0),
    )
    options = {"normalize": seed == 0, "scale": (None, 0.3)[seed]}
    ops.gated_delta_rule(
        *arrays, initial_state=state, final_state=state, out=out, device=device, **options
    )
    assert (
        reference.gated_delta_rule_error(out, state, *arrays, initial_state=first, **options) <= 1
    )
    exact = reference.gated_delta_rule(*arrays, initial_state=first, **options)
    for result, wanted in zip((out, state), exact):
        assert np.linalg.norm(result - wanted) < (2**-7, 2**-10)[seed] * np.linalg.norm(wanted)
    arrays[4][0, 20] += 0.5
    assert reference.gated_delta_rule_error(out, None, *arrays, initial_state=first, **options) > 1
    assert only_wrote_inside(out) and only_wrote_inside(state)


def test_packed_sequences_do_not_see_each_other(device):
    random = np.random.default_rng(1)
    arrays = tokens(random, (150,))
    starts = np.int64([3, 3, 35, 36, 36, 101, 140])
    for each in arrays:
        each[:3] = each[140:] = each[35] = np.nan
    keywords = {"cu_seqlens": starts, "initial_state": normal(random, (6, 2, 32, 16), BF16)}
    out, states = ops.gated_delta_rule(*arrays, return_state=True, device=device, **keywords)
    assert np.flatnonzero(np.isnan(out.astype(F32)).any((1, 2))).tolist() == [35]
    assert reference.gated_delta_rule_error(out, states, *arrays, **keywords) <= 1
    # Starts past either end are clamped.
    keywords["cu_seqlens"] = np.int32([-9, 3, 35, 36, 101, 140, 2**31 - 1])
    out, _ = ops.gated_delta_rule(*arrays, return_state=True, device=device, **keywords)
    span = slice(36, 140)
    exact = reference.gated_delta_rule(*arrays, **keywords)[0][span]
    assert np.linalg.norm(out[span] - exact) < 2**-7 * np.linalg.norm(exact)


def test_gates_that_forget_everything_or_nothing_and_a_key_that_repeats(device):
    q, k, v, g, beta = tokens(np.random.default_rng(2), (1, 70))
    k[:, 10:50], beta[:, 10:50], g[:, :60] = k[:, 10], 1, 0
    g[:, 5], g[:, 40, 0], g[:, 60:] = -np.inf, -1e30, -25
    out = ops.gated_delta_rule(q, k, v, g, beta, device=device)
    assert reference.gated_delta_rule_error(out, None, q, k, v, g, beta) <= 1


def test_the_largest_heads_in_every_workgroup(device):
    arrays = tokens(np.random.default_rng(3), (1, 40), (1, 1), 256, 72)
    for config in candidates(ops.gated_delta_rule, *arrays, device=device):
        out = ops.gated_delta_rule(*arrays, device=device, config=config)
        assert reference.gated_delta_rule_error(out, None, *arrays) <= 1, config


def test_an_empty_sequence_keeps_its_state(device):
    random = np.random.default_rng(4)
    first = normal(random, (2, 2, 32, 16), F32)
    keywords = {"initial_state": first, "return_state": True, "device": device}
    out, last = ops.gated_delta_rule(*tokens(random, (2, 0)), **keywords)
    assert out.shape == (2, 0, 2, 16) and np.array_equal(last, first)


@pytest.mark.parametrize("seed", range(3))
def test_random_steps(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    keys, values = (128, 64) if seed == 0 else random.integers(1, 90, 2)
    arrays = tokens(random, (4,), (2, 4), keys, values, (BF16, F16, F32)[seed])
    slots = (np.int32([5, -1, 0, 6]), None, np.int64([2**32, 3, 1, 2]))[seed]
    before = normal(random, (4 if slots is None else 6, 4, keys, values), (F32, BF16, F32)[seed])
    state = strided(before) if seed == 0 else scattered(random, before)
    options = {"slots": slots, "normalize": seed != 1}
    out = ops.gated_delta_step(
        *arrays, state, out=nans((4, 4, values), arrays[2].dtype), device=device, **options
    )
    assert reference.gated_delta_step_error(out, state, *arrays, before, **options) <= 1
    arrays[3][2] -= 0.02
    assert reference.gated_delta_step_error(out, state, *arrays, before, **options) > 1
    assert only_wrote_inside(state)


@pytest.mark.parametrize(("values", "last"), [(8, "values"), (8, "keys"), (1, "heads")])
def test_every_candidate_normalizes_a_step(device, values, last):
    random = np.random.default_rng(11)
    arrays = tokens(random, (2,), (8, 8), 72, values, BF16)
    arrays[0][0, 2] *= BF16.type(1e30)
    arrays[1][1, 5] *= BF16.type(1e30)
    before = normal(random, (2, 8, 72, values), F32)
    axis = ("heads", "keys", "values").index(last) + 1
    state = np.moveaxis(np.moveaxis(before, axis, -1).copy(), -1, axis)
    options = {"normalize": True, "device": device}
    for config in candidates(ops.gated_delta_step, *arrays, state, **options):
        state[...] = before
        out = ops.gated_delta_step(*arrays, state, config=config, **options)
        error = reference.gated_delta_step_error(out, state, *arrays, before, normalize=True)
        assert error <= 1, config


@pytest.mark.parametrize("device", ["emu:gfx950"])
def test_a_slot_more_than_four_gibibytes_into_its_pool(device):
    random = np.random.default_rng(5)
    arrays, before = tokens(random, (1,)), normal(random, (2, 2, 32, 16), F32)
    state, slots = sparse(before, (2**30 + 64, 512, 16, 1)), np.int32([1])
    out = ops.gated_delta_step(*arrays, state, slots=slots, device=device)
    assert reference.gated_delta_step_error(out, state, *arrays, before, slots=slots) <= 1


TOKENS = dict(zip(("q", "k", "v", "g", "beta"), tokens(np.random.default_rng(6), (1, 4), (2, 4))))
STATE = np.zeros((2, 4, 32, 16), F32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": TOKENS["q"][0]}, r"must be \[batch, sequence, heads, dim\]"),
        ({"cu_seqlens": np.int32([0, 4])}, r"must be \[tokens, heads, dim\]"),
        ({"k": TOKENS["k"].astype(F16)}, "k, like q, must be bfloat16"),
        ({name: TOKENS[name].astype(np.float64) for name in "qkv"}, "float32, not float64"),
        ({"v": TOKENS["v"][:, :, :3]}, "v has 3 heads, which must be a multiple of the 2"),
        ({"v": TOKENS["v"][..., :12]}, "must be multiples of 8"),
        ({"g": TOKENS["g"][..., :2]}, "g has shape"),
        ({"initial_state": STATE}, r"initial_state has shape .* must have \(1, 4, 32, 16\)"),
        ({"config": "waves=3"}, "must be 1, 2, 4 or 8"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.gated_delta_rule(**TOKENS | changes, device="emu:gfx942")


def test_a_pool_of_states_needs_slots():
    with pytest.raises(ValueError, match=r"state has shape .* must have \(4, 4, 32, 16\)"):
        ops.gated_delta_step(*(each[0] for each in TOKENS.values()), STATE, device="emu:gfx942")


@pytest.mark.parametrize(("keys", "values"), [(1, 40), (3000, 0.001)])
def test_float16_keys_of_any_length_are_normalized(device, keys, values):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 64, 1, 64))
    k[0, 31], k[0, 30] = 0, k[0, 30] * 1e-4
    tokens = [x.astype(F16) for x in (q, k * keys, v * values)]
    tokens += [np.full((1, 64, 1), gate, np.float32) for gate in (-0.05, 0.9)]
    options = {"normalize": True, "device": device}
    _, state = ops.gated_delta_rule(*tokens, return_state=True, **options)
    stepped = np.zeros_like(state)
    for t in range(64):
        ops.gated_delta_step(*(x[:, t] for x in tokens), stepped, **options)
    assert np.linalg.norm(state - stepped) < 2e-3 * np.linalg.norm(stepped)


def errors_of(device, arrays, **options):
    """The relative errors of the output and the last state."""
    results = ops.gated_delta_rule(*arrays, return_state=True, device=device, **options)
    return [
        np.linalg.norm(got.astype(np.float64) - wanted) / np.linalg.norm(wanted)
        for got, wanted in zip(results, reference.gated_delta_rule(*arrays, **options))
    ]


@pytest.mark.parametrize(("dtype", "size"), [(F16, 1e5), (F16, 1e38), (BF16, 1e38)])
def test_a_large_state_is_forgotten(device, dtype, size):
    ones, gate = np.ones((1, 40, 1, 16), dtype), np.ones((1, 40, 1), F32)
    options = {"initial_state": np.full((1, 1, 16, 16), size, F32), "normalize": True}
    out = ops.gated_delta_rule(ones, ones, ones, -np.inf * gate, gate, device=device, **options)
    assert (out == 0.25).all()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_repeated_key_does_not_cancel(device, dtype):
    betas = np.float32([0.5, 1, 1.15, 1.5, 1.9, 2])
    q, k, v, g, beta = tokens(np.random.default_rng(7), (6, 64), (1, 2), dtype=dtype)
    q[...] = k[...] = k[:, :1]
    g[...], beta[...], v[:, :, 1] = 0, betas[:, None, None], 1
    out = ops.gated_delta_rule(q, k, v, g, beta, normalize=True, device=device)
    exact = reference.gated_delta_rule(q, k, v, g, beta, normalize=True)[0]
    errors = np.sqrt(((out - exact) ** 2).sum((1, 3)) / (exact**2).sum((1, 3)))
    assert errors.max() < (0.03 if dtype == BF16 else 0.004)


@pytest.mark.parametrize(
    ("dtype", "q", "k", "v", "beta", "state", "normalize"),
    [
        (F16, 1e-2, 1, 1e4, 1, 1e6, False),
        (F16, 1e4, 1, 1e-6, 0.1, 1e-8, False),
        (F16, 1e4, 1e4, 1e-3, 1e-8, 0, False),
        (F16, 1e-4, 1e-4, 1, 1e8, 0, False),
        (F16, 1e3, 1, 1, 1e-7, 0, False),
        (F16, 1e-4, 1e-3, 1e4, 1, 0, False),
        (BF16, 1e30, 1e30, 1e-25, 1, 1e-25, True),
        (BF16, 1e37, 1e15, 1e30, 1, 1e30, True),
    ],
)
def test_nothing_overflows_or_flushes_that_float32_holds(
    device, dtype, q, k, v, beta, state, normalize
):
    random = np.random.default_rng(8)
    plain = tokens(random, (1, 40), (1, 1), dtype=F32)
    arrays = [(x * size).astype(dtype) for x, size in zip(plain, (q, k, v))]
    arrays += [plain[3], plain[4] * F32.type(beta)]
    first = normal(random, (1, 1, 32, 16), F32) * F32.type(state)
    errors = errors_of(device, arrays, initial_state=first, normalize=normalize)
    assert max(errors) < (2**-7 if dtype == BF16 else 2**-10)
    token, after = [x[:, 0] for x in arrays], first.copy()
    out = ops.gated_delta_step(*token, after, normalize=normalize, device=device)
    assert reference.gated_delta_step_error(out, after, *token, first, normalize=normalize) <= 1


def test_small_values_reach_the_float32_state(device):
    arrays = tokens(np.random.default_rng(9), (1, 40), dtype=F16)
    arrays[2] = arrays[2] * F16.type(1e-6)
    assert errors_of(device, arrays)[1] < 2**-10


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_nan_reaches_no_earlier_token(device, dtype):
    arrays = tokens(np.random.default_rng(10), (5, 70), (1, 1), dtype=dtype)
    for sequence, each in enumerate(arrays):
        each[sequence, 45] = np.nan
    out = ops.gated_delta_rule(*arrays, device=device)
    assert np.isfinite(out[:, :45]).all() and np.isnan(out[:, 45]).all()
    assert np.isfinite(out[0, 46:]).all() and np.isnan(out[1:, 46:]).all()


def test_a_step_keeps_a_subnormal_decay(device):
    ones, gate = np.ones((1, 1, 4), F32), np.ones((1, 1), F32)
    state = np.full((1, 1, 4, 4), 1e38, F32)
    ops.gated_delta_step(ones, ones, ones, -90 * gate, 0 * gate, state, device=device)
    assert state == pytest.approx(1e38 * np.exp(-90), rel=1e-4)


def test_a_start_beyond_int32_does_not_wrap_into_the_tensors(device):
    arrays, starts = tokens(np.random.default_rng(11), (20,)), np.int64([0, 7, 2**32 + 9])
    out = ops.gated_delta_rule(*arrays, cu_seqlens=starts, device=device)
    assert reference.gated_delta_rule_error(out, None, *arrays, cu_seqlens=starts) <= 1
