"""Fusion moves reads and changes layouts, which a program must not be able to tell."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

from helpers.fusion import Compiled, checked, normal  # noqa: E402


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


def weight_written_before_its_own_product(x, w, u):
    first = x @ w
    u[0] = 1
    return first, x @ u


def gain_written_after_the_sum(x, w, u):
    gain, total = u[0], x + x * 2
    gain[:4] = 3
    return F.layer_norm(total, (16,), gain), total


def product_into_a_tensor(x, w, u):
    torch.mm(w, w, out=u)
    return x @ w


def comparison_in_place(x, w, u):
    return (x @ w).gt_(-9)


def one_of_two_equal_results_written(x, w, u):
    column, row = w[:, :1], u[:1]
    y, z = column @ row, column @ row
    y[0] = 0
    return y, z, x @ w


def memory_with_gaps(x, w, u):
    y = x.new_empty_strided((3, 16), (32, 1))
    y.copy_(x[0] @ w)
    return y.as_strided((2, 4), (32, 1)) * 2


def op_that_needs_dense_rows(x, w, u):
    return F.group_norm(x @ w, 1), F.group_norm(x @ u, 3)


@torch.library.custom_op("fusion_test::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


def op_of_another_library(x, w, u):
    return in_memory_order((x @ w).contiguous()), x @ u


PROGRAMS = [
    weight_written_before_its_own_product,
    gain_written_after_the_sum,
    product_into_a_tensor,
    comparison_in_place,
    one_of_two_equal_results_written,
    memory_with_gaps,
    op_that_needs_dense_rows,
    op_of_another_library,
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


def test_an_input_is_read_before_a_write_to_another_view_of_it(place):
    def program(whole, part, w):
        y = part @ w
        whole.zero_()
        return F.relu(y)

    x, w = normal(place, (4, 16), (16, 16))
    wanted = F.relu(x[1:] @ w)
    torch.testing.assert_close(Compiled(program)(x, x[1:], w), wanted, atol=1e-3, rtol=0)


def test_a_cache_that_is_read_between_its_two_writes_holds_the_first(place):
    def step(keys, values, k, v):
        places, view = torch.arange(2, device=k.device), keys[0]
        keys.index_copy_(2, places, k)
        seen = view * 2
        values.index_copy_(2, places, v)
        return seen

    checked(step, *normal(place, *[(1, 2, 8, 16)] * 2, *[(1, 2, 2, 16)] * 2))


def test_weights_that_change_later_are_read_anew(place):
    x, w, u = normal(place, (2, 3, 16), (16, 16), (16, 16))
    done = checked(lambda x, w, u: F.silu(x @ w) * (x @ u), x, w, u)
    u.mul_(-3)
    assert len(done.check(x, w, u).reports) == 1
