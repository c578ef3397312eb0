"""The backward pass, and the references against PyTorch."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside
from helpers.attention import column, pick, ramp, random_problem, seeded, some_configs
from helpers.extremes import candidates
from rocke import ops, reference


def inputs(random, q, k, v, options):
    out, lse = reference.attention(q, k, v, **options)
    return normal(random, out.shape, q.dtype), q, k, v, out.astype(q.dtype), lse.astype(np.float32)


def without_sinks(options):
    return {name: value for name, value in options.items() if name != "sinks"}


def check(device, args, options, **more):
    given = {f"d{name}": nans(x.shape, x.dtype) for name, x in zip("qkv", args[1:])}
    gradients = ops.attention_backward(
        *args, device=device, **given, **without_sinks(options), **more
    )
    assert reference.attention_backward_error(gradients, *args[:4], **options) <= 1, more
    assert all(map(only_wrote_inside, gradients))


@pytest.mark.parametrize("dims", [(64, 64), (21, 40), (128, 128), (256, 192)])
def test_random_features_match_float64(device, dims):
    for round_ in range(1 if device.startswith("emu") else 8):
        random = seeded("backward", device, dims, round_)
        q, k, v, options = random_problem(random, dims)
        args = inputs(random, q, k, v, options)
        listed = candidates(ops.attention_backward, *args, device=device, **without_sinks(options))
        check(device, args, options, config=pick(random, None, pick(random, *listed)))


def test_each_schedule_matches_float64(device):
    random = seeded("schedules")
    for dim in (32,) if device.startswith("emu") else (64, 128):
        q, k, v = (normal(random, (1, n, h, dim), BF16) for n, h in ((150, 2), (200, 1), (200, 1)))
        args = inputs(random, q, k, v, {"causal": True})
        for config in candidates(ops.attention_backward, *args, device=device):
            check(device, args, {"causal": True}, config=config)


def test_deterministic_runs_give_the_same_bits(device):
    random = seeded("deterministic")
    q, k, v = (
        normal(random, (1, 100 if device.startswith("emu") else 1500, 2, 64), BF16) for _ in "qkv"
    )
    args = inputs(random, q, k, v, {})
    one, other = (
        ops.attention_backward(*args, deterministic=True, device=device) for _ in range(2)
    )
    assert all(x.tobytes() == y.tobytes() for x, y in zip(one, other))
    config = ops.explain(ops.attention_backward, *args, deterministic=True, arch="sm_90a").config
    assert ("fused" in config) == ("ordered" in config)


def test_an_empty_side_gives_zeros(device):
    random = seeded("empty")
    for queries, keys in ((0, 9), (9, 0)):
        q, k = (normal(random, (1, n, 2, 64), BF16) for n in (queries, keys))
        check(device, inputs(random, q, k, k, {}), {})


def both_passes(device, dout, q, k, v, config=None, **options):
    out, lse = ops.attention(q, k, v, return_lse=True, device=device, **options)
    gradients = ops.attention_backward(
        dout, q, k, v, out, lse, config=config, device=device, **options
    )
    return [x.astype(np.float64) for x in gradients]


def assert_close(gradients, exact, tolerance=2**-7):
    for got, wanted in zip(gradients, exact, strict=True):
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("size", [1e2, 1e4, 1e5, 1e17])
def test_weights_sum_to_one_however_large_the_scores(device, size):
    random = seeded("large", size)
    q, k, v = (normal(random, (1, 16, 1, 64), np.float32) for _ in "qkv")
    ones = np.ones_like(v, BF16)
    for queries, keys in ((q * size, k * size), (0 * q + size, 0 * k + size)):
        dq, dk, dv = both_passes(device, ones, *(x.astype(BF16) for x in (queries, keys, v)))
        assert dv.sum(1) == pytest.approx(16, rel=2**-8)
        assert np.isfinite([dq, dk]).all()


def test_a_row_whose_bias_is_all_the_minimum_has_the_gradient_of_a_mean(device):
    q, k, v = ramp(1, 4)
    bias = np.full(4, np.finfo(np.float32).min)
    assert column(both_passes(device, np.ones_like(q), q, k, v, bias=bias)[2]) == [0.25] * 4


@pytest.mark.parametrize("low", [-1e12, np.finfo(np.float32).min])
@pytest.mark.parametrize("more", [{}, {"softcap": 2.0}, {"sinks": np.float32([0, -np.inf])}])
def test_rows_of_padding_have_the_gradients_of_what_float32_makes_of_them(device, low, more):
    """Beside such a bias float32 holds no score, so their weights are equal."""
    random = seeded("padding")
    dout, q, k, v = (normal(random, (1, 70, 2, 64), BF16) for _ in range(4))
    padding = np.arange(70) % 40 < 3
    dout[0, 40] = 0
    hidden = padding[:, None] | ~np.tri(70, dtype=bool)
    gradients = both_passes(device, dout, q, k, v, bias=np.float32(hidden * low), **more)
    exact = reference.attention_backward(dout, q, k, v, bias=hidden * -1e300, **more)
    assert_close(gradients, exact)


def test_a_sink_keeps_its_share_of_a_row_of_large_logits(device):
    q, k, v = ramp(1, 4)
    for low in (-3000.0, -1e9):
        large = {"bias": np.float32([low]), "sinks": np.float32([low])}
        dv = both_passes(device, np.ones_like(q), q, k, v, **large)[2]
        assert column(dv) == pytest.approx([0.2] * 4, rel=1e-3)
    # The lse alone tells of a sink that is clear of its rounding.
    for bias, sink, weight in ((-3000, -3000, 0.2), (0, 1e9, 0), (-np.inf, 1e9, 0)):
        options = {"bias": np.float32([bias]), "device": device}
        results = ops.attention(q, k, v, sinks=np.float32([sink]), return_lse=True, **options)
        dv = ops.attention_backward(np.ones_like(q), q, k, v, *results, **options)[2]
        assert column(dv) == pytest.approx([weight] * 4, rel=1e-3)


def test_every_kernel_weighs_large_rows_among_ordinary_ones(device):
    random = seeded("mixed", device)
    dout, q, k, v = (normal(random, (200, h, 64), BF16) for h in (2, 2, 1, 1))
    # Whole multiples of 2^20, so float32 holds these rows' scores and their ties exactly.
    large = [5, 40, 41, 199]
    q[large], k[..., :2] = 0, random.integers(-2, 3, (200, 1, 2))
    q[large, 1, 0] = 2**23
    options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.int32([0, 37, 200]))
    for args, given in (((dout, q, k, v), options), ([x[None] for x in (dout, q, k, v)], {})):
        given = given | {"window": (90, 0)}
        exact = reference.attention_backward(*args, **given)
        listed = inputs(random, *args[1:], given)
        for config in some_configs(ops.attention_backward, *listed, device=device, **given):
            assert_close(both_passes(device, *args, config, **given), exact, 2**-6)


@pytest.mark.parametrize(
    "sizes",
    [
        (1e3, 1e-4, 1e-4, 1e3),
        (1e4, 1e-3, 1e-3, 100),
        (1e-4, 1e-4, 1e4, 1e-3),
        (1e-4, 1e4, 1e-4, 1e-3),
    ],
)
def test_float16_gradients_survive_a_ds_that_float16_cannot_hold(device, sizes):
    random = seeded("ds", device, sizes)
    args = [(normal(random, (1, 90, 1, 64), np.float32) * size).astype(F16) for size in sizes]
    exact = reference.attention_backward(*args)
    kept = [i for i, x in enumerate(exact) if abs(x).mean() > 2**-15]
    assert {0, 1} & {*kept}
    listed = inputs(random, *args[1:], {})
    for config in some_configs(ops.attention_backward, *listed, device=device):
        gradients = both_passes(device, *args, config)
        assert_close([gradients[i] for i in kept], [exact[i] for i in kept], 2**-9)


def test_float16_gradients_keep_weights_far_below_its_smallest_number(device):
    q, k, v = ramp(40, 2)
    q[..., 0], k[0, 1, 0, 0] = 1, -17
    dv = both_passes(device, np.full_like(q, 1000), q, k, 0 * v, scale=1)[2]
    assert column(dv) == pytest.approx([40000, 40000 * np.exp(-18)], rel=2e-3)


def test_a_bias_that_is_too_short_gives_nan_in_its_own_sequence(device):
    dout, q, k, v = (normal(seeded("short", i), (6, 1, 32), F16) for i in range(4))
    options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.int32([0, 2, 6]))
    for shape in ((2, 4), (4, 2)):
        options["bias"] = np.zeros(shape, F16)
        dq, dk, dv = both_passes(device, dout, q, k, v, causal=True, **options)
        assert np.isnan(dq).any((1, 2)).tolist() == [False] * 4 + [True] * 2
        assert np.isfinite([dk[:2], dv[:2]]).all() and np.isnan([dk[2:], dv[2:]]).all()


def test_a_sequence_that_reaches_outside_the_tensors_keeps_its_positions(device):
    random = seeded("outside")
    q, k, v = (normal(random, (50, 1, 64), BF16) for _ in "qkv")
    options = {"cu_seqlens_q": np.int32([-4, 20, 57]), "cu_seqlens_k": np.int32([-1, 9, 70])}
    options |= {"window": (20, 1), "bias": normal(random, (40, 64), BF16)}
    check(device, inputs(random, q, k, v, options), options)


def test_bad_lengths_stay_inside_the_tensors(device):
    random = seeded("bad")
    x, lse = normal(random, (40, 1, 64), BF16), np.full((1, 40), 30, np.float32)
    for bad in ([0, 2**31 - 1, 5], [-9, 30, -(2**31)], [50, 20, 60]):
        given = {name: nans(x.shape, BF16) for name in ("dq", "dk", "dv")}
        starts = {"cu_seqlens_q": np.int32(bad), "cu_seqlens_k": np.int32(bad[::-1])}
        gradients = ops.attention_backward(x, x, x, x, x, lse, device=device, **given, **starts)
        assert all(map(only_wrote_inside, gradients))


def test_the_bound_tells_a_mask_that_is_off_by_one():
    random = seeded("bound")
    args = [normal(random, (1, 90, 2, 64), BF16) for _ in range(4)]
    for left, passes in ((60, True), (61, False)):
        gradients = [x.astype(BF16) for x in reference.attention_backward(*args, window=(left, 0))]
        assert (reference.attention_backward_error(gradients, *args, window=(60, 0)) <= 1) == passes


def test_the_reference_gradients_are_the_slopes_of_the_reference():
    for round_ in range(12):
        random = seeded("slopes", round_)
        *arrays, options = random_problem(random, (8, 4))
        arrays = [x.astype(np.float64) for x in arrays]
        dout = random.standard_normal((*arrays[0].shape[:-1], 4))
        steps = [random.standard_normal(x.shape) * 1e-6 for x in arrays]
        ahead, behind = (
            reference.attention(*(x + sign * d for x, d in zip(arrays, steps)), **options)[0]
            for sign in (1, -1)
        )
        gradients = reference.attention_backward(dout, *arrays, **options)
        change = sum((g * d).sum() for g, d in zip(gradients, steps))
        assert ((ahead - behind) * dout).sum() / 2 == pytest.approx(change, rel=1e-5, abs=1e-13)


@pytest.mark.parametrize("feature", ["plain", "causal", "window", "bias", "alibi"])
def test_the_references_match_pytorch(feature):
    torch = pytest.importorskip("torch", exc_type=ImportError)
    random = seeded(feature)
    dout, q, k, v = (
        random.standard_normal((2, n, h, 16)) for n, h in ((20, 6), (20, 6), (31, 2), (31, 2))
    )
    ahead = torch.arange(31) - torch.arange(11, 31)[:, None]
    bias, slopes = random.standard_normal((6, 20, 31)), random.random(6)
    options, mask = {
        "plain": ({}, None),
        "causal": ({"causal": True}, torch.ones(20, 31, dtype=torch.bool).tril(11)),
        "window": ({"window": (4, 2)}, (ahead >= -4) & (ahead <= 2)),
        "bias": ({"bias": bias}, torch.tensor(bias)),
        "alibi": ({"alibi_slopes": slopes}, -torch.tensor(slopes)[:, None, None] * ahead.abs()),
    }[feature]
    leaves = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    sdpa = torch.nn.functional.scaled_dot_product_attention
    out = sdpa(*(x.transpose(1, 2) for x in leaves), mask, enable_gqa=True).transpose(1, 2)
    theirs = out.detach(), *torch.autograd.grad(out, leaves, torch.tensor(dout))
    ours = (
        reference.attention(q, k, v, **options)[0],
        *reference.attention_backward(dout, q, k, v, **options),
    )
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other.numpy(), atol=1e-12)


def test_tokens_of_no_sequence_get_zeros_whatever_they_hold(device):
    inputs = np.random.default_rng(0).standard_normal((4, 40, 2, 32)).astype(np.float16)
    inputs[:, :3] = inputs[:, 30:] = np.nan
    dout, q, k, v = inputs
    starts = np.int32([3, 13, 30])
    options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "device": device}
    out, lse = ops.attention(q, k, v, return_lse=True, **options)
    for gradient in ops.attention_backward(dout, q, k, v, out, lse, **options):
        assert np.isfinite(gradient).all() and gradient[3:30].any()
        assert not gradient[:3].any() and not gradient[30:].any()
