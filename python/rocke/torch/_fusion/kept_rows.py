"""Computes only the rows that are kept.

A prompt needs the logits of its last token, and a classifier the first token of each image. After
the last attention every step works row by row, so the other rows need not go through them.
"""

import math
from functools import partial
from typing import Any

from torch.fx import Node

from rocke.torch._fusion.graph import Graph
from rocke.torch._fusion.memory import is_view
from rocke.torch._fusion.nodes import (
    equal,
    given,
    is_last,
    is_reshape,
    is_tensor,
    keeps_rows,
    kind,
    shape,
)

_NORMS = ("rocke.rms_norm", "rocke.layer_norm")
# The arguments that mean the same for any rows, if those that are tensors have no axis of rows.
_MATRICES = {"b", "b1", "b2"}
_OTHERS = {
    "bias", "bias1", "bias2", "activation", "alpha", "tf32", "out_dtype", "host_device", "codegen",
    "norm", "norm_weight", "norm_bias", "norm_eps", "norm_offset", "weight", "eps", "offset",
}  # fmt: skip


def kept_rows(graph: Graph) -> None:
    graph.rewrite(partial(_narrow, graph), "select", "slice")


def _narrow(graph: Graph, pick: Node) -> None:
    if not _keeps_few_rows(pick) or _is_returned(pick):
        return
    leading = shape(pick.args[0])[:-1]
    steps = _steps_before(pick, math.prod(leading))
    if not any(kind(step).startswith("rocke.") for step in steps):
        return
    narrowed: dict[Node, Node] = {}

    def rows_of(node: Node) -> Node:
        if node in narrowed:
            return narrowed[node]
        whole = graph.reshape(node, (*leading, shape(node)[-1]))
        return graph.call(pick.target, whole, *pick.args[1:])

    for step in sorted(steps):
        with graph.at(step):
            if kind(step) == "getitem":
                narrowed[step] = graph.item(rows_of(step.args[0]), step.args[1])
            elif is_reshape(step):
                narrowed[step] = rows_of(step.args[0])
            else:
                inputs = {key: rows_of(each) for key, each in steps[step].items()}
                narrowed[step] = graph.changed(step, **inputs)
    graph.replace(pick, rows_of(pick.args[0]))


def _keeps_few_rows(pick: Node) -> bool:
    whole, *numbers = pick.args
    if pick.kwargs or not numbers or any(isinstance(each, Node) for each in numbers):
        return False
    if is_last(numbers[0], whole) or is_reshape(pick):
        return False
    size = shape(whole)[numbers[0]]
    kept = 1 if kind(pick) == "select" else shape(pick)[numbers[0]]
    return type(kept) is int and (type(size) is not int or 0 < 2 * kept <= size)


def _is_returned(node: Node) -> bool:
    """Whether the caller gets a view of it, and so could tell that the other rows are missing."""
    return any(user.op == "output" or (is_view(user) and _is_returned(user)) for user in node.users)


def _steps_before(pick: Node, rows: Any) -> dict[Node, dict[str, Node]]:
    """The nodes of which nothing else needs any row, each with its inputs that have those rows."""
    steps: dict[Node, dict[str, Node]] = {}
    waiting = {pick.args[0]}
    while waiting:
        waiting.remove(node := max(waiting))
        if not all(user is pick or node in steps.get(user, {}).values() for user in node.users):
            continue
        if inputs := _row_inputs(node, rows):
            steps[node] = inputs
            waiting.update(inputs.values())
    # A result of a norm that stays is sliced like any other input.
    return {
        step: inputs
        for step, inputs in steps.items()
        if kind(step) != "getitem" or step.args[0] in steps
    }


def _row_inputs(node: Node, rows: Any) -> dict[str, Node]:
    """By name, if each row of the node follows from the same row of these. Otherwise none."""

    def has_rows(each: Any) -> bool:
        return is_tensor(each) and len(shape(each)) > 0 and equal(math.prod(shape(each)[:-1]), rows)

    if kind(node) == "getitem":
        return {"norm": node.args[0]} if kind(node.args[0]) in _NORMS and has_rows(node) else {}
    if is_reshape(node):
        return {"x": node.args[0]} if keeps_rows(node) else {}
    if kind(node) not in ("rocke.gemm", *_NORMS):
        return {}
    found = given(node)
    inputs: dict[str, Node] = {
        key: found.pop(key) for key in ("a", "x", "residual") if key in found
    }
    for key, each in found.items():
        if key not in _MATRICES | _OTHERS:
            return {}
        if is_tensor(each) and (
            len(shape(each)) > 1 + (key in _MATRICES) or each in inputs.values()
        ):
            return {}
    return inputs if all(map(has_rows, inputs.values())) else {}
