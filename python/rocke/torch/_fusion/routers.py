"""The choice of each token's experts."""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._fusion.graph import Graph
from rocke.torch._fusion.nodes import (
    after,
    before,
    dtype,
    either,
    equal,
    is_cast,
    is_last,
    is_reshape,
    is_tensor,
    kind,
    number,
    only_user,
    operands,
    origin,
    producer,
    result,
    scaling,
    shape,
    uncast,
    unwidened,
)

Router = tuple[Node, dict[str, Any]]  # the node of the final weights, and route's arguments
_LAYERS = ("rocke.fused_moe", "rocke.fused_moe_forward")


def routers(graph: Graph) -> None:
    graph.rewrite(partial(_router, graph), "topk")


def _router(graph: Graph, node: Node) -> None:
    ids = result(node, 1)
    if not ids or not _best_of(ids) or not _chooses_experts(ids):
        return
    found = _by_scores(node) if result(node) else _by_biased_scores(node)
    if not found:
        return
    weights, how = found
    if scaled := scaling(only_user(weights)):
        weights, how["scale"] = only_user(weights), scaled[1]
    new = graph.op("route", k=shape(ids)[-1], **how)
    for old, index in ((after(weights, is_cast), 0), (ids, 1)):
        item = graph.item(new, index)
        # The experts take any type of either, so those need no cast.
        for user in [each for each in old.users if kind(each) in _LAYERS]:
            user.replace_input_with(old, item)
        graph.replace(old, item)


def _best_of(node: Any) -> Any:
    """The scores, if the node is a result of topk for the largest along the last axis."""
    found = operands(node.args[0], "topk") if kind(node) == "getitem" else []
    return found[0] if found and found[3] and is_last(found[2], found[0]) else None


def _chooses_experts(ids: Node) -> bool:
    """Elsewhere, which of two equal scores is chosen may matter."""
    return any(
        kind(user) in (*_LAYERS, "rocke.moe_sort", "sort")
        or ((is_reshape(user) or kind(user) == "_to_copy") and _chooses_experts(user))
        for user in ids.users
    )


def _scored(scores: Any) -> dict[str, Any] | None:
    scores = uncast(scores)
    if (found := operands(scores, "_softmax")) and is_last(found[1], scores):
        return {"logits": unwidened(found[0])}
    found = operands(scores, "sigmoid")
    return {"logits": unwidened(found[0]), "score": "sigmoid"} if found else None


def _normalized(weights: Node, how: dict[str, Any]) -> Router:
    """With the division by their sum, if that follows."""
    for user in weights.users if len(weights.users) == 2 else ():
        found = operands(user, "div")
        if not found or found[0] is not weights:
            continue
        # A term that only keeps 0 / 0 away.
        sums = [a for a, b in either(found[1], "add") if 0 <= (number(b) or -1) <= 1e-20]
        total = operands(sums[0] if sums else found[1], "sum")
        if len(total) > 2 and total[0] is weights and is_last(total[1], weights) and total[2]:
            return user, how | {"renormalize": True}
    return weights, how


def _by_scores(node: Node) -> Router | None:
    """The best few scores, or the softmax of the best few logits."""
    weights = after(result(node), is_cast)
    if how := _scored(node.args[0]):
        return _normalized(weights, how)
    found = operands(only_user(weights), "_softmax")
    if found and is_last(found[1], weights):
        return only_user(weights), {"logits": unwidened(node.args[0]), "renormalize": True}
    return None


def _by_biased_scores(node: Node) -> Router | None:
    """A bias, and perhaps groups, steer the choice. The weights are the plain scores."""
    biased, groups = _without_groups(node.args[0])
    for weights in result(node, 1).users:
        found = operands(weights, "gather")
        if not found or not is_last(found[1], weights) or not (how := _scored(found[0])):
            continue
        for scores, bias in either(biased, "add") or [(biased, None)]:
            is_row = is_tensor(bias) and equal(shape(bias), shape(found[0])[-1:])
            if scores is found[0] and (bias is None or is_row):
                return _normalized(after(weights, is_cast), how | groups | {"bias": bias})
    return None


def _without_groups(node: Node) -> tuple[Any, dict[str, Any]]:
    """Scores [tokens, experts] before those outside the best groups were hidden."""
    found = operands(node, "masked_fill")
    if not found or number(found[2]) != -torch.inf or len(shape(node)) != 2:
        return node, {}
    kept = operands(found[1], "bitwise_not", "logical_not")
    spread: Any = kept and origin(before(kept[0], lambda each: kind(each) == "_to_copy"))
    scatter: Any = origin(spread.args[0]) if kind(spread) == "expand" else None
    marks = operands(scatter, "scatter")
    if len(marks) != 4 or (number(marks[0]), number(marks[3])) != (0, 1):  # a fifth is `reduce`
        return node, {}
    totals = (
        _best_of(marks[2]) if is_last(marks[1], marks[0]) and marks[2].args[1:] == (1,) else None
    )
    added = operands(totals, "sum")
    two = added[0] if len(added) > 2 and is_last(added[1], added[0]) else None
    grouped = _best_of(two) if producer(two, "topk") and equal(shape(two)[-1], 2) else None
    if grouped is None or origin(grouped) is not origin(found[0]):
        return node, {}
    tokens, groups = shape(node)[0], shape(totals)[-1]
    fits = equal(shape(spread), shape(grouped)) and equal(
        shape(spread.args[0]), (tokens, groups, 1)
    )
    if not fits or dtype(kept[0]) != torch.bool:
        return node, {}
    return found[0], {"groups": groups, "top_groups": shape(marks[2])[-1]}
