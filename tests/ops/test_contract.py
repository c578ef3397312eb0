"""Tensor contractions, against NumPy's einsum."""

import numpy as np
import pytest

from helpers.arrays import F16, only_wrote_inside, scattered
from helpers.products import one_in_turn, seeded, values
from rocke.ops import contract, explain
from rocke.reference import contract_error

CASES = [
    ("bqhd,bkhd->bhqk", (2, 19, 3, 16), (2, 11, 3, 16)),
    ("akbl,lck->cab", (5, 8, 7, 6), (6, 9, 8)),
    ("abcdk,kef->afcedb", (2, 3, 4, 5, 8), (8, 3, 2)),
    ("...ij, ...jk -> ...ik", (2, 1, 5, 9), (3, 9, 4)),
    ("iij,jkl->ki", (6, 6, 7), (7, 5, 3)),
    ("ij,ij->", (7, 9), (7, 9)),
    ("i,J->Ji", (7,), (9,)),
    ("ikl,lkj->ij", (4, 0, 3), (3, 0, 5)),
]


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case[0] for case in CASES])
def test_contractions_match_einsum(device, index):
    one_in_turn(device, index)
    equation, *shapes = CASES[index]
    random = seeded(equation)
    a, b = (values(random, shape, F16) for shape in shapes)
    made = contract(equation, a, b, device=device)
    assert made.dtype == F16
    assert contract_error(made, equation, a, b) <= 1
    if made.ndim < 2 or a.size == 0:
        return
    assert contract_error(made[::-1], equation, a, b) > 1
    out = scattered(random, made)
    contract(equation, scattered(random, a), b, out=out, alpha=2, beta=-0.5, device=device)
    assert contract_error(out, equation, a, b, alpha=2, beta=-0.5, c=made) <= 1
    assert only_wrote_inside(out)


def test_a_tensor_is_copied_only_if_no_view_of_it_will_do():
    def launches(equation, *shapes):
        a, b = (np.ones(shape, F16) for shape in shapes)
        return len(explain(contract, equation, a, b, arch="gfx942").kernels)

    assert launches(*CASES[0]) == 1
    assert launches("mkl,kln->mn", (16, 4, 8), (4, 8, 16)) == 1
    assert launches("mkl,lkn->mn", (16, 4, 8), (8, 4, 16)) == 2


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk", "must be like"),
        ("ij->ji", "must be like"),
        ("i1,jk->ik", "only letters"),
        ("ijk,jk->ik", r"a has shape \(2, 3\), which does not fit"),
        ("ijk...,jk->ik", "does not fit"),
        ("ij,kj->ik", "two lengths"),
        ("ii,jk->ik", "two lengths"),
        ("ij,jk->iz", "must be in a's or b's"),
        ("ij,jk->ii", "come once"),
        ("...j,jk->k", "needs an ellipsis"),
    ],
)
def test_a_bad_equation_is_named(equation, message):
    with pytest.raises(ValueError, match=message):
        contract(equation, np.ones((2, 3), F16), np.ones((3, 4), F16), device="emu:gfx942")
