"""The gradients of the causal convolution, against float64."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, scattered, sparse, strided
from rocke import ops, reference

F32 = np.dtype(np.float32)
ACTIVATIONS = ("silu", None, "gelu", "relu2", "relu", "gelu_tanh")


def checked(device, *tensors, outputs=None, config=None, **keywords):
    found = ops.causal_conv1d_backward(
        *tensors, **(outputs or {}), config=config, device=device, **keywords
    )
    assert reference.causal_conv1d_backward_error(found, *tensors, **keywords) <= 1
    return found


def check_random_problem(device, seed):
    random = np.random.default_rng([seed, *device.encode()])
    dtype, taps = (F16, BF16, F32)[seed % 3], int(random.choice([1, 2, 3, 4, 4, 7]))
    tokens, channels = int(random.choice([1, 2, 9, 70])), int(random.choice([1, 6, 24, 136]))
    shape, keywords = (2, tokens, channels), {"activation": ACTIVATIONS[seed % 6]}
    if random.random() < 0.5:
        shape = (2 * tokens, channels)
        keywords["cu_seqlens"] = np.sort(random.integers(0, 2 * tokens + 1, 6))

    def make(shape, dtype=dtype):
        return scattered(random, normal(random, shape, dtype), aligned=seed % 2 == 0)

    outputs = {"dx": make(shape), "dw": make((channels, taps)), "dbias": make((channels,), F32)}
    tensors = make(shape), make(shape), make((channels, taps)), make((channels,), F32)
    checked(device, *tensors, outputs=outputs, **keywords)
    assert all(map(only_wrote_inside, outputs.values()))


@pytest.mark.parametrize("seed", range(2))
def test_random_layouts(device, seed):
    check_random_problem(device, seed)


def test_many_random_layouts(device):
    if device.startswith("emu"):
        pytest.skip("too slow for the emulator")
    for seed in range(2, 40):
        check_random_problem(device, seed)


@pytest.mark.parametrize("strides", [(8, 1), (1, 64)])
def test_packed_sequences_stay_apart(device, strides):
    random = np.random.default_rng(0)
    starts = np.cumsum([2, 1, 0, 2, 21, 3, 12, 1, 4, 2, 9], dtype=np.int32)
    dout, x, dx = (strided(normal(random, (61, 8), F16), strides) for _ in range(3))
    x[:2] = x[57:] = dout[:2] = dout[57:] = np.nan  # these belong to no sequence
    w, given = normal(random, (8, 4), F16), {"cu_seqlens": starts, "activation": "silu"}
    found = checked(device, dout, x, w, outputs={"dx": dx}, config="strip=2", **given)
    given["cu_seqlens"] = starts[[0, -1]]
    assert reference.causal_conv1d_backward_error(found, dout, x, w, **given) > 1
    for wrong in ([-5, 4, 2**40], [30, 2**31, 5], [7]):
        given["cu_seqlens"] = np.int64(wrong)
        ops.causal_conv1d_backward(dout, x, w, dx=dx, config="strip=2", device=device, **given)
    assert only_wrote_inside(dx)


def test_dx_has_the_same_bits_however_it_is_cut(device):
    random = np.random.default_rng(1)
    dout, x, w = (normal(random, each, BF16) for each in ((3, 37, 4), (3, 37, 4), (4, 4)))
    dx, _ = checked(device, dout, x, w, activation="silu", config="strip=4")
    config = "tokens=2 channels=1 across=128 strip=1 workgroups=1"
    given = {"activation": "silu", "config": config, "frozen": True, "device": device}
    assert ops.causal_conv1d_backward(dout, x, w, **given).tobytes() == dx.tobytes()


def test_a_thread_takes_several_strips(device):
    random = np.random.default_rng(2)
    dout, x, w = (normal(random, each, F16) for each in ((2, 350, 2), (2, 350, 2), (2, 2)))
    checked(device, dout, x, w, config="tokens=1 channels=1 across=128 strip=1 workgroups=1")


def test_no_tokens_give_zeros(device):
    x, w = np.ones((2, 0, 8), F16), np.ones((8, 4), F16)
    outputs = {"dw": nans((8, 4), F16), "dbias": nans((8,), F16)}
    _, dw, dbias = ops.causal_conv1d_backward(x, x, w, w[:, 0], **outputs, device=device)
    assert not dw.any() and not dbias.any()


def test_offsets_past_four_gigabytes_and_the_most_taps():
    random = np.random.default_rng(3)
    dout, x = (sparse(normal(random, (1, 9, 2), F16), (0, 2**29, 1)) for _ in range(2))
    checked("emu:gfx942", dout, x, normal(random, (2, 32), F16), config="tokens=2")


X, W = np.ones((2, 5, 8), F16), np.ones((8, 4), F16)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dout": X[:1]}, "dout has shape"),
        ({"dbias": W[:, 0].copy()}, "bias is not"),
        ({"dw": W.copy(), "frozen": True}, "w is frozen"),
        ({"config": "strip=0"}, "strip"),
    ],
)
def test_wrong_calls_are_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        given = {"dout": X, "x": X, "w": W, **keywords}
        ops.causal_conv1d_backward(**given, device="emu:gfx942")
