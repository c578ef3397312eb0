"""The gated delta rule's backward pass, against that of the recurrence in float64."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, strided
from rocke import ops, reference

F32 = np.dtype(np.float32)
RESULTS = ("dq", "dk", "dv", "dg", "dbeta")


def tokens(random, leading, heads=(1, 2), keys=32, values=16, dtype=BF16, by_channel=False):
    """dout, q, k, v, g and beta, with k no longer than 1."""
    gates = (*leading, heads[1])
    q, k = random.standard_normal((2, *leading, heads[0], keys))
    k *= random.uniform(0.5, 1, (*k.shape[:-1], 1)) / np.linalg.norm(k, axis=-1, keepdims=True)
    dout, v = normal(random, (2, *gates, values), dtype)
    g = -random.exponential(0.05, (*gates, *[keys] * by_channel)).astype(F32)
    arrays = dout, q.astype(dtype), k.astype(dtype), v, g, random.random(gates, F32)
    return [strided(each) for each in arrays]


def states(random, count, arrays):
    shape = (count, arrays[3].shape[-2], arrays[2].shape[-1], arrays[3].shape[-1])
    return {name: normal(random, shape, F32) / 8 for name in ("initial_state", "dfinal_state")}


def error_of(device, arrays, config=None, **keywords):
    results = ops.gated_delta_rule_backward(*arrays, device=device, config=config, **keywords)
    return reference.gated_delta_rule_backward_error(results, *arrays, **keywords)


def went_by_tokens(device, arrays, **keywords):
    usual, slow = (
        ops.gated_delta_rule_backward(*arrays, device=device, config=config, **keywords)
        for config in (None, "chunk=0")
    )
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(usual, slow))


@pytest.fixture
def one_device(device):
    """For what is the same on every target."""
    if device.startswith("emu") and device != "emu:gfx942":
        pytest.skip("one emulated device is enough")
    return device


def test_a_random_problem_in_any_strides(device):
    random = np.random.default_rng([0, *device.encode()])
    keys, values = int(random.integers(9, 17)) * 8, int(random.integers(1, 9)) * 8
    arrays = tokens(random, (1, int(random.integers(65, 100))), (1, 2), keys, values)
    arrays = [scattered(random, each) for each in arrays]
    keywords = states(random, 1, arrays) | {"normalize": True, "scale": 0.3}
    like = dict(zip(RESULTS, arrays[1:])) | {"dinitial_state": keywords["initial_state"]}
    given = {name: scattered(random, np.full_like(x, np.nan)) for name, x in like.items()}
    results = ops.gated_delta_rule_backward(*arrays, device=device, **keywords, **given)
    assert reference.gated_delta_rule_backward_error(results, *arrays, **keywords) <= 1
    arrays[5][0, 20] += 0.25
    assert reference.gated_delta_rule_backward_error(results, *arrays, **keywords) > 1
    assert all(map(only_wrote_inside, given.values()))


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_on_a_gpu(device, seed):
    if device.startswith("emu"):
        pytest.skip("needs a GPU: pass --device")
    random = np.random.default_rng(seed)
    keys, values = (int(random.choice([24, 64, 96, 128, 192, 256])) for _ in "kv")
    dtype, length, packed = (BF16, F16, BF16, F32)[seed % 4], int(random.integers(1, 400)), seed > 6
    heads = (2, 2 * int(random.integers(1, 4)))
    arrays = tokens(
        random, (length,) if packed else (3, length), heads, keys, values, dtype, seed == 6
    )
    keywords = {"normalize": seed % 3 > 0} | (states(random, 3, arrays) if seed % 5 else {})
    if packed:
        keywords["cu_seqlens"] = np.sort(random.integers(0, length + 1, 4))
    assert error_of(device, arrays, **keywords) <= 1
    keywords.pop("dfinal_state", None)
    results = ops.gated_delta_rule(
        *arrays[1:], training=True, return_state=True, device=device, **keywords
    )
    for result, exact in zip(results, reference.gated_delta_rule(*arrays[1:], **keywords)):
        limit = {BF16: 2**-7, F16: 2**-10, F32: 2**-19}[dtype]
        assert np.linalg.norm(result - exact) <= limit * np.linalg.norm(exact)


@pytest.mark.parametrize(("dtype", "by_channel"), [(F32, False), (F16, True)])
def test_what_goes_a_token_at_a_time(device, dtype, by_channel):
    random = np.random.default_rng(1)
    arrays = tokens(random, (19,), (1, 2), 24, 40, dtype, by_channel)
    keywords = states(random, 3, arrays) | {"cu_seqlens": np.int32([1, 8, 8, 17])}
    assert error_of(device, arrays, normalize=by_channel, **keywords) <= 1


def test_packed_sequences_do_not_see_each_other(one_device):
    random = np.random.default_rng(2)
    arrays, keywords = tokens(random, (110,), (1, 1)), {"normalize": True, "device": one_device}
    alone = ops.gated_delta_rule_backward(*(each[None, 4:74] for each in arrays), **keywords)
    for each in arrays:
        each[:3] = each[100:] = each[74] = np.nan
    starts = np.int64([3, 4, 74, 74, 75, 100])
    given = {name: nans(x.shape, x.dtype) for name, x in zip(RESULTS, arrays[1:])}
    results = ops.gated_delta_rule_backward(*arrays, cu_seqlens=starts, **keywords, **given)
    for result, own in zip(results, alone):
        assert np.array_equal(result[4:74], own[0])
        assert not result[:3].any() and not result[100:].any()
        assert np.isnan(result[74]).all() and np.isfinite(result[75:]).all()


def test_starts_past_either_end_are_clamped(one_device):
    arrays = tokens(np.random.default_rng(3), (20,), (1, 1))
    assert error_of(one_device, arrays, cu_seqlens=np.int64([-9, 7, 2**32 + 9])) <= 1


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_every_gradient_keeps_its_digits_under_any_decay(one_device, dtype):
    random = np.random.default_rng(4)
    arrays = tokens(random, (3, 70), (1, 1), dtype=dtype)
    arrays[4][0], arrays[4][1], arrays[4][2, [5, 64]], arrays[5][2, 30:40] = -50, 0, -np.inf, 0
    keywords = states(random, 3, arrays) | {"normalize": True}
    results = ops.gated_delta_rule_backward(*arrays, device=one_device, **keywords)
    assert reference.gated_delta_rule_backward_error(results, *arrays, **keywords) <= 1
    exact = reference.gated_delta_rule_backward(*arrays, **keywords)[3][0]
    assert np.linalg.norm(results[3][0] - exact) < 0.01 * np.linalg.norm(exact) < 1e-20


@pytest.mark.parametrize(("dout", "v"), [(2.0**13, 2.0**-6), (2.0**-12, 2.0**6)])
def test_float16_gradients_of_any_size_stay_on_the_matrix_units(one_device, dout, v):
    arrays = tokens(np.random.default_rng(5), (1, 70), (1, 1), dtype=F16)
    arrays[0] *= F16.type(dout)
    arrays[3] *= F16.type(v)
    assert error_of(one_device, arrays, normalize=True) <= 1
    assert not went_by_tokens(one_device, arrays, normalize=True)


@pytest.mark.parametrize(
    ("dtype", "q", "k", "beta"),
    [
        (F16, 1e-4, 1, 1),
        (F16, 1, 1e2, 1e-4),
        (F16, 1, 1, 1e-5),
        (BF16, 1, 1e-4, 1e8),
        (BF16, 1e30, 1, 1),
    ],
)
def test_what_16_bits_cannot_hold_is_redone(one_device, dtype, q, k, beta):
    arrays = tokens(np.random.default_rng(6), (1, 20), (1, 1), dtype=dtype)
    for index, size in ((1, q), (2, k), (5, beta)):
        arrays[index] *= arrays[index].dtype.type(size)
    assert error_of(one_device, arrays) <= 1


@pytest.mark.parametrize(("name", "token"), [("initial_state", 0), ("dfinal_state", -1)])
def test_float16_tokens_keep_their_digits_beside_a_large_state(one_device, name, token):
    random = np.random.default_rng(10)
    arrays = tokens(random, (1, 70), (1, 1), dtype=F16)
    arrays[4][0, token] = -np.inf
    keywords = states(random, 1, arrays) | {"normalize": True}
    assert not went_by_tokens(one_device, arrays, **keywords)
    keywords[name] *= 2**29
    results = ops.gated_delta_rule_backward(*arrays, device=one_device, **keywords)
    exact = reference.gated_delta_rule_backward(*arrays, **keywords)
    for result, wanted in zip(results[:5], exact):
        assert np.linalg.norm((result - wanted)[0, :-1]) < 2**-8 * np.linalg.norm(wanted[0, :-1])


def test_a_repeated_key_does_not_cancel(one_device):
    betas = np.float32([0.5, 1, 1.5, 2])
    arrays = tokens(np.random.default_rng(7), (4, 70), (1, 1))
    arrays[2][...], arrays[4][...], arrays[5][...] = arrays[2][:, :1], 0, betas[:, None, None]
    results = ops.gated_delta_rule_backward(*arrays, normalize=True, device=one_device)
    exact = reference.gated_delta_rule_backward(*arrays, normalize=True)
    for name, result, by_beta in zip(RESULTS, results, exact):
        for got, wanted, dbeta in zip(result, by_beta, exact[4]):
            # With a beta of 1 the terms of dg, which are as large as those of dbeta, sum to zero.
            size = np.linalg.norm(wanted) + (name == "dg") * np.linalg.norm(dbeta)
            assert np.linalg.norm(got - wanted) < 0.05 * size


def test_an_empty_sequence_passes_the_state_its_gradient(one_device):
    random = np.random.default_rng(8)
    arrays = tokens(random, (2, 0))
    keywords = states(random, 2, arrays)
    results = ops.gated_delta_rule_backward(*arrays, device=one_device, **keywords)
    assert np.array_equal(results[5], keywords["dfinal_state"])


ARGUMENTS = dict(
    zip(("dout", "q", "k", "v", "g", "beta"), tokens(np.random.default_rng(9), (1, 4)))
)
WIDE = np.zeros((1, 4, 2, 1032), BF16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dout": ARGUMENTS["dout"][:, :3]}, "dout has shape"),
        ({"dout": ARGUMENTS["dout"].astype(F32)}, "dout, like v, must be bfloat16"),
        ({"dfinal_state": np.zeros((1, 2, 16, 32), F32)}, "dfinal_state has shape"),
        ({"dinitial_state": np.zeros((1, 2, 32, 16), F32)}, "there is no initial_state"),
        ({"dout": WIDE, "v": WIDE}, "the size of a head of v"),
        ({"config": "chunk=48"}, "must be 32 or 64"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.gated_delta_rule_backward(**ARGUMENTS | changes, device="emu:gfx942")
