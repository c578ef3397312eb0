"""Fusion moves reads and changes layouts, which a program must not be able to tell."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

from helpers.fusion import checked, normal  # noqa: E402


def input_written_between(x, w, u):
    first = x @ w
    x.mul_(2)
    return first, x @ u


def input_written_before_the_epilogue(x, w, u):
    y = x @ w
    x.zero_()
    return F.relu(y) + x @ u


def input_written_after_its_norm(x, w, u):
    y = F.layer_norm(x, (16,))
    x.add_(u[0])
    return y @ w


def weight_written_between(x, w, u):
    first = x @ w
    u[0] = 1
    return first * 2, x @ u


def result_written_through_a_view(x, w, u):
    y = x @ w
    y[0].zero_()
    return F.relu(y) + x @ u


def view_read_after_a_write(x, w, u):
    y = x @ w
    flat = y.view(-1)
    y += 1
    return flat * 2, (x @ u).view(-1) + 1


def read_by_strides(x, w, u):
    y, z = x @ w, x @ u
    return y.as_strided((4, 4), (16, 2), 3) + z.as_strided((4, 4), (1, 5), 1)


def read_as_complex(x, w, u):
    y, z = (x @ w).float(), (x @ u).float()
    return torch.view_as_real(torch.view_as_complex(y.view(-1, 2)) * 1j) + z.view(-1, 2)


def narrower_sum_in_place(x, w, u):
    y = x @ w
    y += u[0].double()
    return y


PROGRAMS = [
    input_written_between,
    input_written_before_the_epilogue,
    input_written_after_its_norm,
    weight_written_between,
    result_written_through_a_view,
    view_read_after_a_write,
    read_by_strides,
    read_as_complex,
    narrower_sum_in_place,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_writes_and_strides_are_as_in_pytorch(program, place):
    checked(program, *normal(place, (2, 3, 16), (16, 16), (16, 16)))


def test_results_that_share_memory_still_do(place):
    def program(x, w, u):
        y = x @ w
        return y, y[1], x @ u

    tensors = normal(place, (2, 3, 16), (16, 16), (16, 16))
    done = checked(program, *tensors)
    whole, part, other = done(*tensors)
    kept = other.clone()
    part.zero_()
    assert done.fused == ["gemm"] and not whole[1].any() and other.equal(kept)


def test_weights_that_change_later_are_read_anew(place):
    x, w, u = normal(place, (2, 3, 16), (16, 16), (16, 16))
    done = checked(lambda x, w, u: F.silu(x @ w) * (x @ u), x, w, u)
    u.mul_(-3)
    assert len(done.check(x, w, u).reports) == 1
