"""A linear layer whose logits go to a cross-entropy, and nowhere else."""

import math
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._fusion.graph import Graph, Left, aten
from rocke.torch._fusion.nodes import (
    FLOATS,
    PERMUTES,
    after,
    arguments,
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
    result,
    scaling,
    shape,
    value,
)

_REDUCTIONS = ("none", "mean", "sum")  # by ATen's numbers


def losses(graph: Graph) -> None:
    graph.rewrite(partial(_loss, graph), "_log_softmax")


def _loss(graph: Graph, logs: Node) -> None:
    ends = (after(each, is_cast, is_reshape) for each in logs.users if _is_view(each))
    users = [*logs.users, *filter(None, map(only_user, ends))]
    picked = [each for each in users if kind(each) in ("nll_loss_forward", "nll_loss2d_forward")]
    if not picked:
        return
    source, target, class_weights, reduction, ignored = arguments(picked[0]).values()
    axis, sizes = logs.args[1] % len(shape(logs)), shape(logs)
    if axis != min(len(sizes) - 1, 1) or not equal(shape(source)[: axis + 1], sizes[: axis + 1]):
        return
    if class_weights is not None or not isinstance(ignored, int):
        raise Left("its classes have weights, or its ignore_index is not a constant")
    if len(picked[0].users) != 1 or not (loss := result(picked[0])):
        raise Left("its count of targets is used")
    smoothing = 0.0
    if len(logs.users) > 1:
        smoothing, loss = _smoothing(logs, loss, target, ignored, _REDUCTIONS[reduction])
    with graph.at(loss):
        head = _Head(graph, logs.args[0], axis)
        new = graph.op(
            "linear_cross_entropy",
            **head.arguments(),
            target=graph.reshape(target, (*sizes[:axis], *sizes[axis + 1 :])),
            ignore_index=None if ignored == -100 else ignored,
            reduction=None if reduction == 1 else _REDUCTIONS[reduction],
            label_smoothing=smoothing or None,
        )
        graph.replace(loss, new)


def _is_view(node: Node) -> bool:
    return is_cast(node) or is_reshape(node)


def _smoothing(
    logs: Node, loss: Node, target: Node, ignored: int, reduction: str
) -> tuple[float, Node]:
    """The share, and the smoothed loss.

    That is (1 - share) loss + share / classes * reduced(-sum(logs).masked_fill_(ignored, 0)).
    """

    def require(condition: Any) -> None:
        if not condition:
            raise Left("its log-probabilities have another use")

    def step(node: Any, name: str) -> list[Any]:
        require(kind(node) == name and len(node.users) == 1)
        return list(arguments(node).values())

    kept = only_user(after(loss, is_reshape))
    require(kind(kept) == "mul" and (end := only_user(kept)) and kind(end) == "add")
    require(end.args[0] is kept and arguments(end)["alpha"] == 1)
    spread, factor = step(end.args[1], "mul")
    count = None
    if reduction == "mean":
        spread, count = step(spread, "div")[:2]
        require(isinstance(count, Node) and count.target is aten.sum.default)
    if reduction != "none":
        require(kind(spread) and spread.target is aten.sum.default)
        spread = step(spread, "sum")[0]
    negated, mask, fill = step(spread, "masked_fill")
    summed, axes, *_ = step(step(negated, "neg")[0], "sum")
    require(summed is logs and list(axes) == [logs.args[1]] and len(logs.users) == 2 and fill == 0)
    require(kind(mask) == "eq" and origin(mask.args[0]) is origin(target))
    require(mask.args[1] == ignored)
    require(count is None or operands(count.args[0], "bitwise_not") == [mask])
    rest = number(kept.args[1])
    classes = shape(logs)[logs.args[1]]
    share = (number(factor) or 0) * int(classes)
    require(rest is not None and 0 < share <= 1 + 1e-9 and math.isclose(share + rest, 1))
    return min(round(share, 12), 1.0), end


class _Head:
    """Follows a product to the logits, and does to its input what is done to their rows."""

    def __init__(self, graph: Graph, logits: Node, axis: int) -> None:
        steps = []
        while len(logits.users) == 1 and (earlier := _operand(logits)) is not None:
            steps.append(logits)
            logits = earlier
        if len(logits.users) > 1:
            raise Left("its logits have another use, so they must be stored")
        if kind(logits) not in ("mm", "addmm"):
            raise Left("its logits do not come straight from a linear layer")
        found = arguments(logits)
        *bias, self._x, matrix = (each for each in found.values() if isinstance(each, Node))
        if len(bias) > 1 or found.get("alpha", 1) != 1 or found.get("beta", 1) != 1:
            raise Left("its product has an alpha or a beta")
        if dtype(logits) not in FLOATS or dtype(logits) != dtype(self._x) or self._is_widened():
            raise Left("its logits are wider than the product's operands, or than float32")
        self._graph, self._axis = graph, 1
        self._weight = matrix.args[0] if kind(matrix) == "t" else graph.permute(matrix, (1, 0))
        self._bias = self._as_bias(bias[0]) if bias else None
        self._scale, self._cap = 1.0, 0.0
        for step in reversed(steps):
            self._take(step, logits)
            logits = step
        if self._axis != axis:
            raise Left("its classes are not the product's columns")

    def arguments(self) -> dict[str, Any]:
        order = [each for each in range(len(shape(self._x))) if each != self._axis]
        x, scale = (
            self._graph.permute(self._x, [*order, self._axis]),
            self._scale * (self._cap or 1),
        )
        rough = value(x).is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return {
            "x": x,
            "weight": self._weight,
            "bias": self._bias,
            "softcap": self._cap or None,
            "logit_scale": None if math.isclose(scale, 1) else scale,
            "tf32": (rough and dtype(x) == torch.float32) or None,
        }

    def _is_widened(self) -> bool:
        cast = before(self._x, lambda each: is_reshape(each) or kind(each) in PERMUTES)
        return is_cast(cast) and dtype(cast) == torch.float32

    def _as_bias(self, node: Node) -> Node:
        classes = shape(self._weight)[0]
        if not (equal(shape(node)[-1:], (classes,)) and equal(value(node).numel(), classes)):
            raise Left("what is added to its logits is not one row")
        return self._graph.reshape(node, (classes,))

    def _take(self, step: Node, operand: Node) -> None:
        graph, name = self._graph, kind(step)
        last = self._axis == len(shape(operand)) - 1
        if is_cast(step):
            if dtype(step) not in (dtype(self._x), torch.float32):
                raise Left("its logits are rounded to another type")
        elif found := scaling(step):
            if self._cap:
                self._cap *= found[1]
            else:
                self._scale *= found[1]
        elif name == "tanh" and not self._cap:
            self._cap = 1.0
        elif name == "add" and last and (self._bias, self._scale, self._cap) == (None, 1, 0):
            self._bias = self._as_bias(step.args[1])
        elif name in PERMUTES:
            self._axis = _moved(step, self._axis)
            self._x = graph.call(step.target, self._x, *step.args[1:])
        elif is_reshape(step) and equal(shape(step), shape(operand)):
            pass
        elif is_reshape(step) and last and equal(shape(step)[-1:], shape(operand)[-1:]):
            self._x = graph.reshape(self._x, (*shape(step)[:-1], shape(self._x)[-1]))
            self._axis = len(shape(step)) - 1
        elif name in ("slice", "select") and last and not is_last(step.args[1], operand):
            self._x = graph.call(step.target, self._x, *step.args[1:])
            self._axis = len(shape(step)) - 1
        elif name == "slice" and last:
            self._weight, self._bias = (
                each and graph.call(step.target, each, 0, *step.args[2:])
                for each in (self._weight, self._bias)
            )
        else:
            raise Left(f"the op cannot do the {name} of its logits")


def _operand(node: Node) -> Node | None:
    """That from which a step on the way from a product has the logits."""
    if found := scaling(node):
        return found[0] if found[1] > 0 else None
    if kind(node) == "add":
        same = (a for a, b in either(node, "add")[:1] if is_tensor(b) and is_tensor(a))
        return next((a for a in same if equal(shape(a), shape(node))), None)
    moves = kind(node) in (*PERMUTES, "slice", "select", "tanh") or _is_view(node)
    return node.args[0] if moves else None


def _moved(permutation: Node, axis: int) -> int:
    """Where an axis of its operand ends up."""
    rank = len(shape(permutation))
    if kind(permutation) == "permute":
        return [each % rank for each in permutation.args[1]].index(axis)
    pair = [each % rank for each in permutation.args[1:] or (0, -1)]
    return sum(pair) - axis if axis in pair else axis
