"""The backward pass, and the references against PyTorch."""

import numpy as np
import pytest

from helpers.arrays import BF16, nans, normal, only_wrote_inside
from helpers.attention import configs, pick, random_problem, seeded
from helpers.devices import with_bounds_checks_only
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
        listed = configs(ops.attention_backward, *args, device=device, **without_sinks(options))
        check(device, args, options, config=pick(random, None, pick(random, *listed)))


def test_each_schedule_matches_float64(device):
    random = seeded("schedules")
    for dim in (32,) if device.startswith("emu") else (64, 128):
        q, k, v = (normal(random, (1, n, h, dim), BF16) for n, h in ((150, 2), (200, 1), (200, 1)))
        args = inputs(random, q, k, v, {"causal": True})
        for config in configs(ops.attention_backward, *args, device=device):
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
    assert (
        "fused"
        not in ops.explain(ops.attention_backward, *args, deterministic=True, arch="sm_90a").config
    )


def test_an_empty_side_gives_zeros(device):
    random = seeded("empty")
    for queries, keys in ((0, 9), (9, 0)):
        q, k = (normal(random, (1, n, 2, 64), BF16) for n in (queries, keys))
        check(device, inputs(random, q, k, k, {}), {})


def test_a_row_of_padding_under_a_huge_finite_bias_adds_nothing(device):
    random = seeded("padding")
    dout, q, k, v = (normal(random, (1, 9, 2, 64), BF16) for _ in range(4))
    hidden = (np.arange(9) < 3) | ~np.tri(9, dtype=bool)
    for low in (-1e9, -1e30, np.finfo(np.float32).min):
        bias = np.where(hidden, low, 0).astype(np.float32)
        out, lse = ops.attention(q, k, v, bias=bias, return_lse=True, device=device)
        gradients = ops.attention_backward(dout, q, k, v, out, lse, bias=bias, device=device)
        assert reference.attention_backward_error(gradients, dout, q, k, v, bias=~hidden) <= 1


def test_bad_lengths_stay_inside_the_tensors(device):
    device = with_bounds_checks_only(device)  # sequences that overlap race for their rows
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
