"""The gradient of an embedding's table, against float64."""

import numpy as np
import pytest

import rocke
from rocke import ops
from rocke.catalogue.embedding import EmbeddingBackward, embedding_backward


@pytest.mark.parametrize(
    "problem",
    [
        EmbeddingBackward(1, 3, 8),
        EmbeddingBackward(0, 3, 8, tied=True),
        EmbeddingBackward(17, 40, 67, "f16", "i32", padding_idx=-1, out_dtype="f32"),
        EmbeddingBackward(257, 7, 12, "f32", tied=True, config="threads=64 rows=3 block=8"),
    ],
    ids=str,
)
def test_it_matches_float64(device, problem):
    assert problem.check(rocke.device(device)).error <= 1


@pytest.mark.parametrize("tokens", [4096, 4097, 70000])
def test_many_tokens_match_float64(device, tokens):
    if device.startswith("emu"):
        pytest.skip("too slow for the emulator")
    assert EmbeddingBackward(tokens, 3000, 72).check(rocke.device(device)).error <= 1


def test_any_strides_and_ids_far_outside(device):
    dout = np.arange(48, dtype=np.float32).reshape(4, 2, 6).transpose(2, 1, 0)
    ids = np.array([[1, 2**32 + 1, -(2**63), 2, 1, 5], [0, 0, 2**31, -1, 2, 2]]).T
    dtable = np.full((4, 5), np.nan, np.float32).T
    ops.embedding_backward(dout, ids, 5, dtable=dtable, device=device)
    assert np.array_equal(dtable, embedding_backward(dout, ids, 5))


def test_float16_terms_are_summed_in_float32(device):
    dout = np.float16([[60000], [60000], [-60000], [-60000], [2**-24]])
    assert ops.embedding_backward(dout, np.zeros(5, np.int32), 1, device=device) == 2**-24


@pytest.mark.parametrize(
    ("change", "message"),
    [({"ids": np.zeros(3, np.int32)}, "ids has shape"), ({"padding_idx": 5}, "padding_idx")],
)
def test_a_bad_call_is_refused(change, message):
    arguments = {"dout": np.ones((2, 4), np.float32), "ids": np.zeros(2, np.int32), "rows": 5}
    with pytest.raises(ValueError, match=message):
        ops.explain(ops.embedding_backward, **arguments | change, arch="gfx942")
