"""The reference and the work lists behind the checks of AITER's paged attention and MLA."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from aiter_kernels.paged_batch import Batch, Rounding, Work, WorkList, attend, split_work, starts_of
from rocke import reference

BATCH = Batch((4, 2), (299, 75), 16)
FP8 = Rounding.to(np.dtype(ml_dtypes.float8_e4m3fn))


@pytest.fixture(scope="module")
def inputs():
    random = np.random.default_rng(0)
    k = BATCH.random_keys(random, 2, 64)
    return 3 * random.standard_normal((6, 16, 64)), k, random.standard_normal(k.shape)


@pytest.mark.parametrize("causal", [False, True])
def test_the_answer_is_that_of_rockes_reference(inputs, causal):
    q, *cache = inputs
    pages = (x.reshape(-1, 16, 2, 64) for x in cache)
    layout = BATCH.pages_of_each, starts_of(BATCH.queries), BATCH.lengths
    out, lse = reference.paged_attention(q, *pages, *layout, causal=causal)
    answer = attend(BATCH, *inputs, FP8, causal=causal)
    np.testing.assert_allclose(answer.out, out, atol=1e-12)
    np.testing.assert_allclose(answer.lse, lse.T, atol=1e-12)


@pytest.mark.parametrize("rounding", [FP8, Rounding(0, 1 / 127)])
@pytest.mark.parametrize("lengths", [(298, 75), (300, 75), (299, 74), (299, 76)])
def test_a_mask_that_is_off_by_one_fails_the_bound_of_8_bits(inputs, rounding, lengths):
    answer = attend(BATCH, *inputs, rounding, causal=True)
    wrong = attend(replace(BATCH, lengths=lengths), *inputs, rounding, causal=True)
    assert answer.error(answer.out.astype(ml_dtypes.bfloat16)) <= 1
    assert answer.error(wrong.out.astype(ml_dtypes.bfloat16)) > 2


def test_only_a_long_sequence_is_split():
    assert split_work(BATCH, 256, 4) == [
        Work(0, 0, 0, 4, 0, 16, 43),
        Work(0, 4, 0, 4, 16, 19, 0),
        Work(1, -1, 4, 6, 19, 24, 0),
    ]


def test_partial_results_count_by_their_share_of_the_sum():
    work = WorkList(split_work(BATCH, 256, 4), 4, 1, 1)
    work.outs[:4], work.outs[4:], work.lses[:4], work.lses[4:] = 8, 4, np.log(1), np.log(3)
    out, lse = np.zeros((6, 1, 1)), np.zeros((6, 1))
    work.merge_into(out, lse)
    np.testing.assert_allclose(out.ravel(), [5, 5, 5, 5, 0, 0], rtol=1e-6)
    np.testing.assert_allclose(np.exp(lse).ravel(), [4, 4, 4, 4, 1, 1], rtol=1e-6)
