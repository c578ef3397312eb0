"""The training passes of grouped products and of a layer of experts."""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, run


def grouped_gemm_backward(
    dout: Array,
    group_sizes: Array,
    *,
    a: Array | None = None,
    b: Array | None = None,
    alpha: float | None = None,
    transposed: bool = False,
    return_dbias: bool = False,
    out_dtype: Any = None,
    da: Array | None = None,
    db: Array | None = None,
    dbias: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """Those of (da, db, dbias) that are asked for, of `grouped_gemm(a, b, group_sizes, bias=)`.

    An empty group's gradients are zeros. So is da past the last group, and what those rows of
    `dout` and `a` hold does not matter.

    Args:
        dout: [M, N], the gradient of the result.
        a: [M, K], of dout's type. With it comes db.
        b: [groups, K, N], of dout's type. With it comes da.
        transposed: db is [groups, N, K], as suits a b that is a view of such weights.
        return_dbias: whether to give dbias, which is [groups, N] in float32.
        out_dtype: that of da and db.
    """
    return run("grouped_gemm_backward", locals())


def fused_moe_forward(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    topk_weights: Array,
    topk_ids: Array,
    *,
    activation: str = "swiglu",
    interleaved: bool = False,
    gate_alpha: float | None = None,
    gate_limit: float | None = None,
    bias_gate_up: Array | None = None,
    bias_down: Array | None = None,
    residual: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    preactivation: Array | None = None,
    **how: Unpack[Launch],
) -> tuple[Array, Array]:
    """(out, preactivation): `fused_moe` on 16-bit weights, and what its backward pass needs.

    The preactivation is the first product's result, in the type of `x`. It has a row for each of
    the T * k choices, in the order of `moe_sort`.
    """
    return run("fused_moe_forward", locals())


class _Gradients(Launch, total=False):
    """Arrays to write the gradients to."""

    dx: Array | None
    dw_gate_up: Array | None
    dw_down: Array | None
    dtopk_weights: Array | None
    dbias_gate_up: Array | None
    dbias_down: Array | None


def fused_moe_backward(
    dout: Array,
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    topk_weights: Array,
    topk_ids: Array,
    preactivation: Array,
    *,
    activation: str = "swiglu",
    interleaved: bool = False,
    gate_alpha: float | None = None,
    gate_limit: float | None = None,
    bias_down: Array | None = None,
    return_dx: bool = True,
    return_dw_gate_up: bool = True,
    return_dw_down: bool = True,
    return_dtopk_weights: bool = True,
    return_dbias_gate_up: bool = False,
    return_dbias_down: bool = False,
    transposed_gate_up: bool = False,
    transposed_down: bool = False,
    **how: Unpack[_Gradients],
) -> Any:
    """Those of (dx, dw_gate_up, dw_down, dtopk_weights, dbias_gate_up, dbias_down) that are asked.

    The arguments are those of `fused_moe_forward`, and its preactivation. A gradient that is not
    asked for costs no work. The first three have the type of `x`, unless float32 arrays are given
    for them by those names. The others are float32.

    Args:
        bias_down: it is part of the experts' results, so dtopk_weights needs it.
        transposed_gate_up, transposed_down: that gradient has its last two axes exchanged, as suits
            a weight that is such a view.
    """
    return run("fused_moe_backward", locals(), _Gradients.__optional_keys__)
