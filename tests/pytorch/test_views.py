"""An op writes nothing beside its result.

A NumPy array cannot show that on a GPU, since only its elements are copied back.
"""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import rocke.torch  # noqa: E402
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


def test_a_weight_that_is_mapped_from_a_file_may_start_at_any_byte(place):
    if place.type != "cpu":
        pytest.skip("a GPU's tensors are never mapped from a file")
    x, values = torch.randn(3, 8, requires_grad=True), torch.randn(4, 8)
    file = bytearray(b"." + values.numpy().tobytes())
    weight = torch.frombuffer(file, dtype=torch.float32, offset=1).view(4, 8)
    rocke.torch.linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad, values.sum(0).expand(3, 8))
    torch.testing.assert_close(rocke.torch.linear(x.detach(), weight), x @ values.t())
