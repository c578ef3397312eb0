"""`sample` and `penalize` against Transformers' logits processors."""

from functools import partial

import numpy as np
import pytest

import rocke
from helpers.chi_squared import fits
from rocke import ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WARPERS = {
    "temperature": "TemperatureLogitsWarper",
    "top_k": "TopKLogitsWarper",
    "top_p": "TopPLogitsWarper",
    "min_p": "MinPLogitsWarper",
}
FILTERS = [
    {"temperature": 0.8},
    {"temperature": 1.3, "top_k": 12},
    {"temperature": 0.9, "top_p": 0.7},
    {"temperature": 1.0, "min_p": 0.08},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.1},
]


def their_chances(row, keywords):
    scores = torch.from_numpy(row)[None].double()
    for name, value in keywords.items():
        scores = getattr(transformers, WARPERS[name])(value)(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("keywords", FILTERS, ids="+".join)
def test_tokens_pass_a_chi_squared_test_that_another_temperature_fails(
    device, monkeypatch, keywords
):
    draws, vocabulary = (1200, 200) if rocke.device(device).emulated else (200000, 5000)
    # In steps of a quarter, so that there are equals at every edge.
    row = np.round(np.random.default_rng(0).standard_normal(vocabulary, np.float32) * 8) / 4
    logits = np.broadcast_to(row, (draws, vocabulary))

    def counts(**changes):
        tokens = ops.sample(logits, **keywords | changes, seed=11, offset=5, device=device)
        return np.bincount(tokens, minlength=vocabulary)

    # Their sort decides which of the equals at top-p's edge stay, but not how many.
    in_any_order = their_chances(row, keywords)
    monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
    chances = their_chances(row, keywords)
    np.testing.assert_allclose(np.sort(chances), np.sort(in_any_order))
    assert fits(counts(), chances)
    assert not fits(counts(temperature=keywords["temperature"] * 0.7), chances)


def test_the_repetition_penalty_has_their_bits(device):
    random = np.random.default_rng(1)
    logits, ids = random.standard_normal((3, 500), np.float32), random.integers(0, 500, (3, 200))
    theirs = transformers.RepetitionPenaltyLogitsProcessor(1.3)(*map(torch.tensor, (ids, logits)))
    ours = ops.penalize(logits, ids[:, 80:], prompt=ids[:, :80], repetition=1.3, device=device)
    np.testing.assert_array_equal(ours, theirs.numpy())
