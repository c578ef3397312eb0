"""The gradients of attention's bias, slopes and sinks."""

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal
from helpers.attention import pick, random_problem, seeded, some_configs
from helpers.devices import EMULATED
from rocke import ops, reference


def _checked(device, random, q, k, v, of="bias", every_config=False, dlse=False, **options):
    out, lse = ops.attention(q, k, v, return_lse=True, device=device, **options)
    dout = normal(random, out.shape, q.dtype)
    given = (dout, q, k, v, out, lse)
    options |= {"of": of, "dlse": normal(random, lse.shape, np.float32) if dlse else None}
    op, configs = ops.attention_bias_backward, [None]
    if every_config:
        configs = some_configs(op, *given, device=device, **options)
    for config in configs:
        got = nans(options[of].shape, options[of].dtype)
        op(*given, gradient=got, config=config, device=device, **options)
        assert reference.attention_bias_backward_error(got, *given[:4], **options) <= 1, config
    return got, given, options


def _share_out(device, case):
    """Each emulated device takes a part of a test's cases, and a GPU takes all."""
    if device in EMULATED and EMULATED.index(device) != case % len(EMULATED):
        pytest.skip("another emulated device takes this case")


def _qkv(random, batch, queries, keys, dtype=BF16, dim=32):
    sizes = ((queries, 4), (keys, 2), (keys, 2))
    return [normal(random, (batch, n, heads, dim), dtype) for n, heads in sizes]


SHAPES = [(2, 1, 1, 75), (2, 4, 70, 75), (70, 75), (1, 4, 70, 75), (2, 4, 70, 1), (4, 1, 75)]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_bias_of_any_shape_gets_its_sum(device, shape):
    _share_out(device, SHAPES.index(shape))
    random = seeded("shapes", device, shape)
    bias = normal(random, shape, pick(random, BF16, np.float32))
    options = {"causal": len(shape) < 4, "dropout": pick(random, 0.0, 0.2), "dlse": shape[-1] == 1}
    every = shape[0] == 1
    got, given, options = _checked(
        device, random, *_qkv(random, 2, 70, 75), every_config=every, bias=bias, **options
    )
    assert reference.attention_bias_backward_error(got * 1.1, *given[:4], **options) > 1


@pytest.mark.parametrize("of", ["bias", "alibi_slopes", "sinks"])
def test_seeded_problems_match_float64(device, of):
    for case in range(1 if device.startswith("emu") else 4):
        random = seeded("terms", device, of, case)
        q, k, v, options = random_problem(random, pick(random, (64, 64), (40, 24), (192, 128)))
        heads, sequences = q.shape[-2], len(options.get("cu_seqlens_q", [0, *q])) - 1
        rows = pick(random, 1, q.shape[-3]), k.shape[-3]
        shape = {
            "bias": (pick(random, 1, sequences), pick(random, 1, heads), *rows),
            "alibi_slopes": pick(random, (heads,), (sequences, heads)),
            "sinks": pick(random, (heads,), (1,)),
        }[of]
        options |= {of: random.random(shape, np.float32) / 4, "dropout": pick(random, 0.0, 0.3)}
        _checked(device, random, q, k, v, of, dlse=q.ndim == 4, **options)


@pytest.mark.parametrize(("dtype", "dim"), [(np.float32, 256), (F16, 256)])
def test_float32_and_the_widest_heads_fit(device, dtype, dim):
    _share_out(device, 2 if dtype == F16 else 0)
    random = seeded("wide", device, dim)
    bias = normal(random, (4, 20, 20), np.float32)
    _checked(device, random, *_qkv(random, 2, 20, 20, dtype, dim), bias=bias)


def test_padding_adds_nothing_even_if_it_holds_nan(device):
    _share_out(device, 2)
    random = seeded("padding", device)
    q, k, v = _qkv(random, 2, 20, 70, F16)
    k[0, :5] = v[0, :5] = k[1, 40:] = v[1, 40:] = np.nan
    ranges = np.array([[5, 70], [0, 40]], np.int32)
    bias = normal(random, (4, 20, 70), F16)
    _checked(device, random, q, k, v, bias=bias, key_ranges=ranges, dropout=0.5)


def test_a_row_of_huge_terms_shares_its_gradient_among_its_keys(device):
    _share_out(device, 3)
    random = seeded("huge", device)
    q, k, v = _qkv(random, 1, 20, 20)
    bias = np.zeros((20, 20), np.float32)
    bias[3] = np.finfo(np.float32).min
    out, lse = ops.attention(q, k, v, bias=bias, return_lse=True, device=device)
    got = ops.attention_bias_backward(q, q, k, v, out, lse, bias=bias, device=device)
    even = reference.attention_bias_backward(q, 0 * q, k, v, bias=0 * bias)
    np.testing.assert_allclose(got[3], even[3], atol=0.02 * np.abs(even[3]).max())


def test_with_no_sequences_the_gradient_is_zero(device):
    q, lse = np.zeros((0, 5, 2, 32), F16), np.zeros((0, 2, 5), np.float32)
    terms = {"bias": np.ones((5, 5), F16), "sinks": np.ones(2, F16)}
    for of, term in terms.items():
        got = nans(term.shape, F16)
        ops.attention_bias_backward(*[q] * 5, lse, of=of, gradient=got, device=device, **terms)
        assert not got.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "there is no bias"),
        ({"of": "scale"}, "must be bias, alibi_slopes or sinks"),
        ({"bias": np.ones((4, 4), bool)}, "bias must be"),
    ],
)
def test_what_has_no_gradient_is_refused(options, message):
    q, lse = np.zeros((1, 4, 2, 32), F16), np.zeros((1, 2, 4), np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.attention_bias_backward(*[q] * 5, lse, device="emu:gfx942", **options)


def test_a_token_of_no_sequence_cannot_spoil_the_gradient_of_sinks(device):
    q, k, v, dout = np.random.default_rng(0).standard_normal((4, 20, 2, 16)).astype(F16)
    starts = np.array([2, 9, 15], np.int32)
    how = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "sinks": np.ones(2, np.float32)}
    kept = q, k, v, *ops.attention(q, k, v, return_lse=True, **how, device=device)
    clean = ops.attention_bias_backward(dout, *kept, of="sinks", **how, device=device)
    dout[[0, 17]] = np.nan
    spoiled = ops.attention_bias_backward(dout, *kept, of="sinks", **how, device=device)
    assert clean.all() and (spoiled == clean).all()
