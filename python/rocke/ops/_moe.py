"""Mixture of experts: routing, sorting and the fused layer. The host never reads the routing."""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, run


def topk_softmax(
    logits: Array, k: int, *, renormalize: bool = False, **how: Unpack[Launch]
) -> tuple[Array, Array]:
    """(weights, ids): the k largest of the softmax over the last axis, largest first.

    The weights are float32, and with `renormalize` they sum to 1. The ids are int32, and always
    distinct and valid: of equal logits the first wins, and NaN comes last. A row whose softmax is
    NaN has NaN for its weights.
    """
    return run("topk_softmax", locals())


def moe_sort(topk_ids: Array, experts: int, **how: Unpack[Launch]) -> tuple[Array, Array, Array]:
    """(order, rows, sizes), all int32: a stable sort of the tokens' choices by expert.

    `order` holds flat indices into `topk_ids`; those whose id is outside [0, experts) come last.
    `rows` has the shape of `topk_ids`, and says where each is in `order`, or -1 for such an id.
    `sizes` counts the choices of each expert, as `grouped_gemm` takes them.
    """
    return run("moe_sort", locals())


def fused_moe(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    topk_weights: Array,
    topk_ids: Array,
    *,
    scale_gate_up: Array | None = None,
    scale_down: Array | None = None,
    quantize: bool | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Array:
    """For each token, the weighted sum over its experts of down(silu(gate(x)) * up(x)).

    Args:
        x: [T, H], float16 or bfloat16.
        w_gate_up: [E, 2I, H], the gate's rows first. Of x's type, or of an 8-bit float.
        w_down: [E, H, I], of the same type.
        topk_weights, topk_ids: [T, k]. An id outside [0, E) is skipped, whatever its weight.
        scale_gate_up, scale_down: for 8-bit weights, a factor for each block of 128x128, each row,
            or each expert: [E, 2I/128, H/128], [E, 2I, 1] or [E, 1, 1], and so for w_down.
        quantize: whether the inputs of both products are quantised to the weights' type, with a
            scale for each 128 elements. By default they are if the weights have 8 bits.
    """
    return run("fused_moe", locals())
