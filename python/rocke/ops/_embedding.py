"""Rows of a table by their ids, and the gradient of the table."""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, run


def embedding(
    table: Array,
    ids: Array,
    *,
    padding_idx: int | None = None,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """table[ids], for a table [rows, dim] of any type and int32 or int64 ids of any shape.

    An id outside the table gives a row of zeros. A negative one does not count from the end. As in
    PyTorch, `padding_idx` names a row that gets no gradient, and does not change the result.
    """
    return run("embedding", locals())


def embedding_backward(
    dout: Array,
    ids: Array,
    rows: int,
    *,
    padding_idx: int | None = None,
    dresidual: Array | None = None,
    factor: Array | None = None,
    out_dtype: Any = None,
    dtable: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """The gradient of `embedding`'s table, [rows, dim]. It sums in float32, in a fixed order.

    Args:
        dout: [..., dim], the gradient of the result.
        ids: [...]. One outside the table is skipped.
        padding_idx: this row's gradient is zero. A negative one counts from the end.
        dresidual: [rows, dim], another gradient of the table, such as a tied head's. It is added to
            every row, times `factor` if there is one, which is a float32 array with no axes.
        dtable: where the result goes.
    """
    return run("embedding_backward", locals())
