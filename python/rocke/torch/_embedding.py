"""Rows of a table by their ids."""

from torch import Tensor, ops

from rocke.torch._gradients import Wanted
from rocke.torch._operations import call, gradient


def embedding(table: Tensor, ids: Tensor, padding_idx: int | None = None) -> Tensor:
    """table[ids], with a gradient that is summed in float32 and in a fixed order.

    An id outside the table gives a row of zeros. The row `padding_idx` gets no gradient.
    """
    return call("embedding", {"table": table, "ids": ids, "padding_idx": padding_idx}, table, ids)


@gradient("embedding", regardless=("table",))
def _backward(
    grad_out: Tensor, wanted: Wanted, ids: Tensor, padding_idx: int | None
) -> dict[str, Tensor]:
    (rows, _), _ = wanted["table"]
    backward = ops.rocke.embedding_backward.default
    return {"table": backward(grad_out, ids, rows=rows, padding_idx=padding_idx)}
