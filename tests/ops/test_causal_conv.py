"""The causal convolution of recurrent layers, against float64 and Transformers."""

from itertools import pairwise

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, sparse, strided
from rocke import ops, reference

F32 = np.dtype(np.float32)


def channels_first(values, pad=0, offset=0):
    *batch, tokens, channels = values.shape
    return strided(values, [channels * (tokens + pad)] * len(batch) + [1, tokens + pad], offset)


def checked(device, x, *tensors, state=None, out=None, config=None, **keywords):
    before = None if state is None else state.copy()
    out = ops.causal_conv1d(
        x, *tensors, state=state, out=out, config=config, device=device, **keywords
    )
    assert reference.causal_conv1d_error(out, state, x, *tensors, state=before, **keywords) <= 1
    return out


@pytest.mark.parametrize("seed", range(6))
def test_random_layouts(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    dtype, taps = (F16, BF16, F32)[seed % 3], int(random.choice([1, 2, 3, 4, 4, 7]))
    shape = (2, int(random.choice([1, 2, 9, 40])), int(random.choice([1, 6, 24, 264])))

    def make(shape, dtype=dtype):
        return scattered(random, normal(random, shape, dtype), aligned=seed % 2 == 0)

    state = make((2, shape[2], taps - 1 + int(random.integers(3))), (dtype, F32)[seed // 3])
    out, w, bias = make(shape), make((shape[2], taps)), make(shape[2:], F32)
    checked(device, make(shape), w, bias, activation="silu", state=state, out=out)
    assert only_wrote_inside(out) and only_wrote_inside(state)


@pytest.mark.parametrize(("pad", "offset", "turned"), [(3, 0, True), (3, 0, False), (0, 3, False)])
def test_channels_first(device, pad, offset, turned):
    random = np.random.default_rng(0)
    x, w = normal(random, (2, 45, 16), BF16), normal(random, (16, 4), BF16)
    out = nans(x.shape, BF16) if turned else channels_first(nans(x.shape, BF16), pad, offset)
    checked(device, channels_first(x, pad, offset), w, out=out)
    assert reference.causal_conv1d_error(out, None, x, w[:, ::-1]) > 1
    assert only_wrote_inside(out)


@pytest.mark.parametrize("layout", [strided, channels_first])
def test_ragged_sequences_in_a_pool(device, layout):
    random = np.random.default_rng(1)
    starts = np.cumsum([2, 1, 0, 2, 21, 3, 12, 1, 4, 2, 9], dtype=np.int32)
    slots = np.int64([5, 0, 0, 7, 1, -1, 2**32 + 2, 3, 8, 4])
    resumes = np.array([1, 0, 0, 1, 1, 1, 1, 0, 1, 0], bool)
    x, w = layout(normal(random, (61, 16), F16)), normal(random, (16, 4), F16)
    state, out = strided(normal(random, (8, 16, 3), F16), (48, 1, 16)), layout(nans(x.shape, F16))
    state[[0, 3, 4]] = np.nan
    where = {"cu_seqlens": starts, "slots": slots, "has_initial_state": resumes}
    checked(device, x, w, w[:, 0], state=state, out=out, **where)
    assert only_wrote_inside(out) and only_wrote_inside(state)


@pytest.mark.parametrize("shape", [(4, 8), (4, 11, 8)])
def test_a_bad_slot_gives_zeros_and_changes_nothing(device, shape):
    random = np.random.default_rng(2)
    x, w, state = (normal(random, each, BF16) for each in (shape, (8, 4), (3, 8, 4)))
    out = checked(device, x, w, state=state, slots=np.int32([2, -1, 3, 0]))
    assert not out[1:3].any() and out[0].any()


@pytest.mark.parametrize("starts", [[-5, 4, 2**40], [3, 2**31, 5], [7]])
def test_wrong_starts_cause_no_stray_access(device, starts):
    x, w, out = strided(np.ones((12, 8), F16)), np.ones((8, 4), F16), nans((12, 8), F16)
    state = strided(np.ones((len(starts) - 1, 8, 3), F16))
    ops.causal_conv1d(x, w, state=state, cu_seqlens=np.int64(starts), out=out, device=device)
    assert np.isin(out, (0, 4)).all() and only_wrote_inside(out) and only_wrote_inside(state)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_bits_do_not_depend_on_the_cuts(device, dtype):
    random = np.random.default_rng(3)
    x, w, bias = (normal(random, each, dtype) for each in ((2, 40, 16), (16, 4), (16,)))
    given = {"activation": "silu", "device": device}
    whole = ops.causal_conv1d(x, w, bias, **given).tobytes()
    assert ops.causal_conv1d(channels_first(x), w, bias, **given).tobytes() == whole
    state = np.zeros((2, 16, 3), dtype)
    cuts = pairwise([0, 1, 3, 3, 20, 21, 24, 28, 40])
    parts = [ops.causal_conv1d(x[:, a:b], w, bias, state=state, **given) for a, b in cuts]
    assert np.concatenate(parts, 1).tobytes() == whole
    packed = ops.causal_conv1d(
        x.reshape(80, 16), w, bias, cu_seqlens=np.int32([0, 40, 80]), **given
    )
    assert packed.tobytes() == whole


def test_every_candidate_and_the_most_taps(device):
    random = np.random.default_rng(4)
    x, w, state = (normal(random, each, F16) for each in ((1, 50, 8), (8, 32), (1, 8, 31)))
    for each in ops.explain(ops.causal_conv1d, x, w[:, :2], device=device).candidates:
        checked(device, x, w[:, :2], config=each.config)
    checked(device, x, w, state=state)


def test_offsets_past_four_gigabytes(device):
    if not device.startswith("emu"):
        pytest.skip("only the emulator takes memory that is not there")
    random = np.random.default_rng(5)
    x = sparse(normal(random, (1, 9, 8), F16), (0, 2**29, 1))
    state = sparse(normal(random, (2, 8, 3), F16), (2**32, 3, 1))
    checked(device, x, normal(random, (8, 4), F16), state=state, slots=np.int32([1]))


def test_it_matches_qwen3_next(device):
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    import torch

    random = np.random.default_rng(6)
    x, w, bias, state = (normal(random, s, F32) for s in ((2, 8, 12), (8, 4), (8,), (2, 8, 4)))
    their_x, their_w, their_bias, their_state = map(torch.tensor, (x, w, bias, state))
    for chunk in (slice(0, 9), slice(9, 10), slice(10, 12)):
        theirs = model.causal_conv1d_update(
            their_x[..., chunk], their_state, their_w, their_bias, "silu"
        )
        ours = ops.causal_conv1d(
            x[..., chunk].swapaxes(1, 2), w, bias, activation="silu", state=state, device=device
        )
        np.testing.assert_allclose(ours.swapaxes(1, 2), theirs, atol=1e-5)
        assert np.array_equal(state, their_state)


X, W, STATE = np.ones((2, 5, 8), F16), np.ones((8, 4), F16), np.ones((2, 8, 3), F16)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x": X[0]}, "batch, seq, channels"),
        ({"w": W.T}, "w has shape"),
        ({"w": np.ones((8, 33), F16)}, "the number of taps"),
        ({"bias": W[0]}, "bias has shape"),
        ({"activation": "swish2"}, "swish2"),
        ({"state": STATE[..., :2]}, "tokens in the state"),
        ({"state": STATE[:1]}, "state has shape"),
        ({"state": STATE.astype(BF16)}, "must have x's type"),
        ({"slots": np.int32([0, 1])}, "needs state="),
        ({"state": STATE, "slots": np.int32([0])}, "slots has shape"),
        ({"cu_seqlens": np.int32([0, 5])}, "with cu_seqlens"),
        ({"config": "tokens=3"}, "power of two"),
    ],
)
def test_wrong_calls_are_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.explain(ops.causal_conv1d, **{"x": X, "w": W, **keywords}, arch="gfx942")
