"""Repetition, presence and frequency penalties."""

from functools import partial

import numpy as np
import pytest

from helpers.arrays import BF16, F16, nans, normal, only_wrote_inside, strided
from rocke import ops, reference

F32 = np.float32


def test_the_prompt_counts_only_for_repetition(device):
    logits = np.array([[4, -4, 4, -4, 4]], F32)
    tokens, prompt = np.array([[0, 1, 0, -1, 0]]), np.array([[2, 3, 3, 0]])
    keywords = {"repetition": 2, "presence": 0.25, "frequency": 1}
    result = ops.penalize(logits, tokens, prompt=prompt, **keywords, device=device)
    assert result.tolist() == [[-1.25, -9.25, 2, -8, 4]]
    assert np.array_equal(ops.penalize(logits, tokens[:, :0], **keywords, device=device), logits)


@pytest.mark.parametrize(
    ("dtype", "vocabulary", "strides", "config"),
    [(F32, 9000, None, "slice=8192"), (BF16, 2501, None, None), (F16, 1500, (1, -3), "slice=1024")],
)
def test_penalties_match_float64_and_skip_bad_ids(device, dtype, vocabulary, strides, config):
    random = np.random.default_rng(vocabulary)
    logits = strided(normal(random, (3, vocabulary), dtype), strides)
    logits[0, :3] = np.nan, np.inf, -np.inf
    tokens = random.integers(-2, vocabulary + 2, (1100, 3)).T
    tokens[:, :6] = -(2**63), 2**32 + 7, 2**63 - 1, vocabulary - 1, 1, 2
    tokens[1, 100:] = 5
    keywords = {
        "prompt": random.integers(-1, vocabulary, (3, 77), np.int32),
        "repetition": np.array([1.5, 1, 0.7]),
        "presence": np.array([0.5, -1, 0], BF16),
        "frequency": 0.01,
    }
    out = nans(logits.shape, dtype)
    ops.penalize(logits, tokens, **keywords, out=out, device=device, config=config)
    assert reference.penalize_error(out, logits, tokens, **keywords) <= 1
    assert reference.penalize_error(out, logits, tokens[:, :-1], **keywords) > 1
    ops.penalize(logits, tokens, **keywords, out=logits, device=device, config=config)
    assert np.array_equal(logits.astype(F32), out.astype(F32), equal_nan=True)
    assert only_wrote_inside(out) and only_wrote_inside(logits)


def test_a_bad_entry_of_an_array_is_no_penalty(device):
    logits, tokens = np.tile(F32([4, -4, 0]), (5, 1)), np.tile([0, 1, 2], (5, 1))
    shifts = F32([np.nan, np.inf, -np.inf, np.nan, -1])
    keywords = {"repetition": F32([0, -2, np.nan, np.inf, 2]), "presence": shifts}
    wanted = [[4, -4, 0]] * 4 + [[4, -6, 2]]
    for penalize in (partial(ops.penalize, device=device), reference.penalize):
        assert penalize(logits, tokens, **keywords, frequency=shifts).tolist() == wanted


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"repetition": 0.0}, "repetition is 0"),
        ({"repetition": 1e-60}, "above 0 in float32"),
        ({"presence": np.inf}, "presence is inf"),
        ({"frequency": np.ones(3, F32)}, "frequency has shape"),
        ({"prompt": np.ones((3, 4), np.int32)}, "prompt has shape"),
        ({"prompt": np.ones((2, 4), F32)}, "prompt must be int32 or int64"),
    ],
)
def test_a_bad_penalty_is_named(keywords, message):
    logits, tokens = np.ones((2, 9), F32), np.ones((2, 4), np.int32)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.penalize(logits, tokens, **keywords, device="emu:gfx942")
