"""An op writes nothing beside its result.

A NumPy array cannot show that on a GPU, since only its elements are copied back.
"""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from rocke import ops  # noqa: E402

GUARD = 1000.0


def small_integers(place, *shape):
    return torch.randint(-2, 3, shape).to(place, torch.float16)


def check(place, expected, by_columns, run):
    whole = torch.full((256, 256), GUARD, dtype=torch.float16, device=place)
    out = (whole.T if by_columns else whole)[: expected.shape[0], : expected.shape[1]]
    run(out)
    assert torch.equal(out.float(), expected)
    out.fill_(GUARD)
    assert (whole == GUARD).all()


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize(("m", "n"), [(201, 203), (1, 203), (201, 1)])
def test_gemm_leaves_the_ends_of_padded_rows(place, where, m, n, by_columns):
    a, b = small_integers(place, m, 64), small_integers(place, n, 64).T
    check(place, a.float() @ b.float(), by_columns, lambda out: ops.gemm(a, b, out=out, **where))


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("n", [1, 64, 67])
def test_a_group_starts_at_any_row(place, where, n, by_columns):
    a, b = small_integers(place, 200, 64), small_integers(place, 2, n, 64).mT
    sizes = torch.tensor([51, 149], dtype=torch.int32, device=place)
    expected = torch.cat([a[:51].float() @ b[0].float(), a[51:].float() @ b[1].float()])
    check(place, expected, by_columns, lambda out: ops.grouped_gemm(a, b, sizes, out=out, **where))
