"""linear_cross_entropy and its backward op, against float64."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke import ops
from rocke.catalogue.loss import LinearCrossEntropyBackward as Backward
from rocke.catalogue.loss import linear_cross_entropy_error

BF16 = ml_dtypes.bfloat16
RESULTS = ("loss", "dx", "dweight", "dbias")
STEPS = "tokens=4 threads=64 runs=1 kept=1"  # one in LDS, one in registers, and one read again


def head(dtype=np.float32, tokens=(6,), hidden=16, vocabulary=40):
    random = np.random.default_rng(0)
    x = random.standard_normal((*tokens, hidden)).astype(dtype)
    weight = (random.standard_normal((vocabulary, hidden)) / hidden**0.5).astype(dtype)
    return x, weight, random.integers(0, vocabulary, tokens)


def error(device, *tensors, config=None, **keywords):
    results = ops.linear_cross_entropy_backward(*tensors, **keywords, config=config, device=device)
    return linear_cross_entropy_error(dict(zip(RESULTS, results)), *tensors, **keywords)


@pytest.mark.parametrize(
    "problem",
    [
        Backward(13, 16, 261, "f16", bias=True, logit_scale=0.5, config="tokens=8"),
        Backward(21, 16, 40, softcap=2.0, reduction="sum", dloss=True, config="tokens=4"),
        Backward(4, 8, 701, "f32", reduction="none", dloss=True, label_smoothing=0.2, config=STEPS),
        Backward(3, 0, 8, bias=True, ignore_index=2),
        Backward(0, 8, 8, bias=True),
    ],
    ids=str,
)
def test_it_matches_float64(device, problem):
    assert problem.check(rocke.device(device)).error <= 1


def test_a_workgroup_takes_several_tokens_in_turn():
    problem = Backward(40, 8, 1101, config="tokens=40 threads=64 runs=1 kept=1")
    assert problem.check(rocke.open_emulator("gfx942", compute_units=1)).error <= 1


def test_drawn_problems_match_float64(device):
    if device.startswith("emu"):
        pytest.skip("too slow for the emulator")
    random = np.random.default_rng(0)
    for _ in range(16):
        problem = Backward(
            int(random.integers(1, 300)),
            int(random.choice([24, 64, 77, 256])),
            int(random.choice([1, 1000, 8191, 32003, 50257])),
            str(random.choice(["bf16", "f16", "f32"])),
            bias=bool(random.integers(2)),
            reduction=str(random.choice(["mean", "sum", "none"])),
            dloss=bool(random.integers(2)),
            label_smoothing=float(random.choice([0, 0.1])),
            softcap=[None, 5.0][random.integers(2)],
            config=[None, "tokens=40"][random.integers(2)],
        )
        assert problem.check(rocke.device(device)).error <= 1, problem


@pytest.mark.parametrize(
    "wrong", [{"label_smoothing": 0.05}, {"softcap": 8.0}, {"ignore_index": 0}]
)
def test_the_bound_fails_a_wrong_result(wrong):
    x, weight, target = head(BF16)
    target[0] = 0
    exact = rocke.reference.linear_cross_entropy_backward(x, weight, target, **wrong)
    assert linear_cross_entropy_error({"dx": exact[1].astype(BF16)}, x, weight, target) > 1


def test_any_strides_and_leading_axes(device):
    x, weight, target = head(np.float16, (2, 4))
    tensors = x[::-1, 1:], np.asfortranarray(weight), target.astype(np.int32)[:, :-1]
    places = {"loss": np.full((3, 2), np.nan, np.float32).T, "dx": np.full_like(x, np.nan)[:, 1:]}
    given = {"reduction": "none", "dloss": np.broadcast_to(np.float32(3), (2, 3))}
    ops.linear_cross_entropy_backward(*tensors, **given, **places, device=device)
    assert linear_cross_entropy_error(places, *tensors, **given) <= 1


def test_ignored_rows_may_overflow_and_a_bias_may_forbid_a_word(device):
    x, weight, target = head(np.float16)
    x[1], target[1] = 65504 * np.sign(weight[0]), -100
    bias = np.where(np.isin(np.arange(40), target), 0, -np.inf).astype(np.float32)
    assert error(device, x, weight, target, bias=bias) <= 1


def test_a_target_outside_the_vocabulary_makes_its_loss_nan(device):
    x, weight, target = head()
    target[:4] = 40, -1, 2**32 + 3, -100
    losses = ops.linear_cross_entropy(x, weight, target, reduction="none", device=device)
    assert np.isnan(losses).tolist() == [True] * 3 + [False] * 3
    assert np.isnan(ops.linear_cross_entropy(x, weight, target, device=device))


def test_the_weights_gradient_is_not_rounded_at_each_of_many_chunks(device):
    """The first token's term is so large that bfloat16 would drop each of the others."""
    x = np.full((12, 8), 2.0**-9, BF16)
    x[0] = 1
    arguments = x, np.zeros((2, 8), BF16), np.zeros(12, np.int64)
    *_, dweight = ops.linear_cross_entropy_backward(
        *arguments, reduction="sum", frozen_x=True, config="tokens=1", device=device
    )
    assert dweight[1, 0] == BF16(0.5 * (1 + 11 * 2.0**-9))


def test_a_tokens_loss_does_not_depend_on_its_batch(device):
    x, weight, target = head(BF16, (9,), 64, 264)
    with rocke.batch_invariant():
        among, alone = (
            ops.linear_cross_entropy(x[-n:], weight, target[-n:], reduction="none", device=device)
            for n in (9, 1)
        )
    assert among[-1] == alone[0]


@pytest.mark.parametrize("tokens", [1024, 8192, 2**18])
def test_the_workspace_is_bounded(tokens):
    vocabulary, hidden = 128256, 2048
    workspace = Backward(tokens, hidden, vocabulary).plan("sm_90a").workspace_bytes
    sums = 4 * vocabulary * hidden if tokens > 8192 else 0
    of_products = 2**25
    assert workspace - sums - of_products < min(tokens * vocabulary, 2**30)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.ones((40, 16), np.float16)}, "x holds float32, but weight holds float16"),
        ({"weight": np.ones((16, 40), np.float32)}, r"\[vocabulary, hidden\]"),
        ({"target": np.ones(5, np.int64)}, "target has shape"),
        ({"target": np.ones(6, np.float32)}, "target"),
        ({"bias": np.ones(16, np.float32)}, "bias has shape"),
        ({"reduction": "max"}, "reduction"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"softcap": 0.0}, "softcap is 0"),
        ({"dloss": np.ones(6, np.float32)}, "dloss has shape"),
        ({"dbias": np.ones(40, np.float32)}, "bias is frozen or absent"),
    ],
)
def test_a_bad_call_is_refused(change, message):
    arguments = dict(zip(("x", "weight", "target"), head())) | change
    with pytest.raises((TypeError, ValueError), match=message):
        ops.explain(ops.linear_cross_entropy_backward, **arguments, arch="gfx942")
