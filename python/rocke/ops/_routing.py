"""The choice of experts for each token."""

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, run


def route(
    logits: Array,
    k: int,
    *,
    score: str = "softmax",
    bias: Array | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
    **how: Unpack[Launch],
) -> tuple[Array, Array]:
    """(weights, ids): each token's k best experts, best first, as float32 and int32.

    The ids are always distinct and valid: of equals the first wins, and NaN comes last.

    Args:
        logits: [..., experts].
        score: "softmax" or "sigmoid" of the logits. The chosen experts' scores are the weights.
        bias: [experts]. It is added to the scores for the choice, but not for the weights.
        groups, top_groups: the experts fall into `groups` equal runs, and only those of the best
            `top_groups` can be chosen. A group counts as the sum of its two best biased scores.
        renormalize: whether the weights are divided by their sum.
        scale: multiplies the weights last.
    """
    return run("route", locals())


def route_backward(
    dweights: Array,
    logits: Array,
    ids: Array,
    *,
    score: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    dlogits: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """The gradient of the logits of `route` or `topk_softmax`, from that of its weights.

    `ids` are those that it chose, and the keywords are those that it was given. A bias and groups
    only steer the choice, so they play no part here. An id that names no expert is skipped.
    """
    return run("route_backward", locals())
