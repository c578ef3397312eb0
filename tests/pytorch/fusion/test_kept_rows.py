"""Rows that a slice drops are not computed."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
from torch.nn import functional as F  # noqa: E402

from helpers.fusion import Compiled, checked, normal  # noqa: E402


def tail(x, seen, out, gain, up, down):
    x = x + seen @ out
    x = x + F.gelu(F.rms_norm(x, (32,), gain) @ up) @ down
    return F.layer_norm(x, (32,))


def tensors(place, batch=3, length=11):
    rows = (batch, length, 32)
    return normal(place, rows, rows, (32, 32), (32,), (32, 48), (48, 32))


def sizes(compiled):
    return " ".join(shapes for _, shapes, _ in compiled.reports[-1].fused)


@pytest.mark.parametrize(
    "pick",
    [lambda y: y[:, -1:], lambda y: y[:, 0], lambda y: y[:, 2:9:3]],
    ids=["last", "first", "some"],
)
def test_the_steps_before_a_slice_take_only_its_rows(pick, place):
    done = checked(lambda *args: pick(tail(*args)).flip(-1), *tensors(place))
    assert len(done.fused) == 4 and "11" not in sizes(done) and "33" not in sizes(done)


def test_a_value_that_is_needed_whole_stays_whole(place):
    def both(x, seen, out, gain, up, down):
        x = x + seen @ out
        y = F.rms_norm(x, (32,), gain)
        return (F.relu(y @ up) @ down)[:, -1].flip(-1), y, (x @ out)[..., :3]

    done = checked(both, *tensors(place))
    assert (
        sum("11" not in shapes and "33" not in shapes for _, shapes, _ in done.reports[-1].fused)
        == 2
    )


def test_a_slice_that_is_returned_keeps_its_strides(place):
    assert "33" in sizes(checked(lambda *args: tail(*args)[:, 0], *tensors(place)))


def test_a_product_that_mixes_rows_keeps_its_b(place):
    def mixed(x, w):
        y = F.relu(x @ w)
        return (y @ y)[-1:].flip(-1)

    checked(mixed, *normal(place, (32, 32), (32, 32)))


def test_the_last_token_is_found_at_every_length(place):
    compiled = Compiled(lambda *args: tail(*args)[:, -1:].flip(-1))
    for batch, length in ((3, 11), (2, 5)):
        own = tensors(place, batch, length)
        for each in own[:2]:
            torch._dynamo.mark_dynamic(each, 1)
            torch._dynamo.mark_dynamic(each, 0)
        compiled.check(*own)
    assert len(compiled.reports) == 1
