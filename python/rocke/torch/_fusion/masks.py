"""What an attention mask says, where it was computed from positions.

A mask is split into the conditions that it is the conjunction of. One that compares a key's index
with a query's is a side of a window, which lets the kernel skip tiles. The rest stay a tensor.
"""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rocke.torch._fusion.graph import Graph, aten
from rocke.torch._fusion.nodes import (
    arguments,
    before,
    dtype,
    equal,
    is_cast,
    is_reshape,
    is_tensor,
    kind,
    number,
    operands,
    shape,
    source,
    uncast,
    value,
)

_KEY, _QUERY = -1, -2
_WHOLE = (torch.int32, torch.int64, torch.bool)


@dataclass
class Mask:
    """A query sees the keys with lowest <= key - query <= highest, where all `conditions` hold."""

    queries: Any
    keys: Any
    hidden_score: float = -torch.inf  # that the False of a boolean mask was turned into
    has_parts: bool = False  # then the keys that one part leaves may be hidden by another
    lowest: int | None = None  # these two count from the diagonal through the last key
    highest: int | None = None
    conditions: list[Node] = field(default_factory=list)
    terms: list[Node] = field(default_factory=list)  # that are added to the scores
    live_rows: Node | None = None  # a column that is False where all of a row's scores are replaced

    def add(self, bias: Node, finite_too: bool) -> None:
        """A bias. With `finite_too`, a row that is all very negative may give zeros."""
        bias = _unbroadcast(bias)
        found = operands(uncast(bias), "where")
        hidden = number(found[2]) if found and number(found[1]) == 0 else None
        if dtype(bias) == torch.bool:
            self.require(bias)
        elif hidden is None or not self.hide_unless(found[0], hidden, bias, finite_too):
            self.terms.append(bias)

    def hide_unless(self, condition: Node, score: float, like: Node, finite_too: bool) -> bool:
        """The other scores become `score`. False if that is not the same as hiding their keys."""
        score = -torch.inf if score == self.hidden_score else score
        if score > torch.finfo(dtype(like)).min:
            return False
        alone = Mask(self.queries, self.keys)
        alone.require(condition)
        sees_a_key = not alone.conditions and not self.has_parts
        if score == -torch.inf or finite_too or (sees_a_key and self.queries <= self.keys):
            self.require(condition)
            return True
        return False

    def require(self, condition: Node) -> None:
        condition = _unbroadcast(condition)
        if (inner := _negation_of(_negation_of(condition))) is not None:
            condition = _unbroadcast(inner)
        found = operands(condition, "bitwise_and", "logical_and", "mul")
        if found and all(is_tensor(each) and dtype(each) == torch.bool for each in found):
            for each in found:
                self.require(each)
        elif not (_is_constant(_affine(condition), 1) or self._bound(condition)):
            self.conditions.append(condition)

    def bound(self, sign: int, limit: Any) -> bool:
        """Adds sign * (key - query) <= limit, if a window can say that."""
        side = limit - sign * (self.keys - self.queries)
        if isinstance(side, torch.SymInt):
            side = int(side) if side.node.expr.is_Integer else -1
        if side < 0:
            return False
        if sign > 0:
            self.highest = side if self.highest is None else min(side, self.highest)
        else:
            self.lowest = -side if self.lowest is None else max(-side, self.lowest)
        return True

    def keywords(self, graph: Graph) -> dict[str, Any]:
        seen = bias = None
        if self.conditions:
            seen = reduce(lambda a, b: graph.call(aten.bitwise_and.Tensor, a, b), self.conditions)
        if self.terms:
            bias = reduce(lambda a, b: graph.call(aten.add.Tensor, a, b), self.terms)
        if seen and bias:
            bias = graph.call(aten.where.ScalarOther, seen, bias, -torch.inf)
        causal = self.highest == 0
        sides = [
            -1 if self.lowest is None else -self.lowest,
            -1 if self.highest is None or causal else self.highest,
        ]
        window = None if sides == [-1, -1] else sides
        return {"causal": causal or None, "window": window, "bias": bias or seen}

    def _bound(self, condition: Node) -> bool:
        whole = equal(shape(condition)[-2:], (self.queries, self.keys))
        if whole and (found := operands(condition, "tril", "triu")):
            sign = 1 if kind(condition) == "tril" else -1
            return _is_constant(_affine(found[0]), 1) and self.bound(sign, sign * value(found[1]))
        opposite = _negation_of(condition)
        compared = _unbroadcast(opposite) if opposite else condition
        found = operands(compared, "le", "lt", "ge", "gt")
        if not whole or not found:
            return False
        low, high = found if (kind(compared) in ("le", "lt")) != bool(opposite) else found[::-1]
        if not (difference := _sum(_affine(low), _affine(high), -1)):
            return False
        rates, offset = difference
        sign = rates.get(_KEY, 0)
        wanted = {_KEY: sign} | ({} if equal(self.queries, 1) else {_QUERY: -sign})
        strict = int((kind(compared) in ("lt", "gt")) != bool(opposite))
        return sign in (1, -1) and rates == wanted and self.bound(sign, -offset - strict)


def _negation_of(node: Any) -> Any:
    found = operands(source(node), "bitwise_not", "logical_not")
    return found[0] if found and dtype(found[0]) == torch.bool else None


def _unbroadcast(node: Node) -> Node:
    """A node that broadcasts to it."""
    node = before(node, _only_broadcasts)
    # SDPA pads a mask's rows, and takes a slice of that.
    found = operands(node, "slice")
    padded = operands(found[0], "constant_pad_nd") if found else []
    if padded and not padded[1][0] and len(padded[1]) == 2 and (found[2] or 0, found[4]) == (0, 1):
        return _unbroadcast(padded[0]) if equal(shape(node), shape(padded[0])) else node
    return node


def _only_broadcasts(node: Node) -> bool:
    if is_reshape(node):
        old = shape(node.args[0])
        return equal(shape(node), (*[1] * (len(shape(node)) - len(old)), *old))
    return kind(node) == "expand" or (is_cast(node) and dtype(node) == torch.float32)


# Each element is the offset, plus its index along each axis times that axis's rate. Axes count from
# the last, and those of size 1 have no rate.
Affine = tuple[dict[int, int], Any] | None


def _is_constant(form: Affine, constant: int) -> bool:
    return form is not None and not form[0] and equal(form[1], constant)


def _sum(a: Affine, b: Affine, factor: int) -> Affine:
    if not a or not b:
        return None
    rates = {axis: a[0].get(axis, 0) + factor * b[0].get(axis, 0) for axis in {*a[0], *b[0]}}
    return {axis: rate for axis, rate in rates.items() if rate}, a[1] + factor * b[1]


def _affine(node: Any) -> Affine:
    if not is_tensor(node):
        known = value(node)
        return ({}, known + 0) if isinstance(known, (int, torch.SymInt)) else None
    if dtype(node) not in _WHOLE or not kind(node):
        return None
    if "affine" not in node.meta:
        form = _derived(node)
        node.meta["affine"] = form and (
            {axis: rate for axis, rate in form[0].items() if not equal(shape(node)[axis], 1)},
            form[1],
        )
    found: Affine = node.meta["affine"]
    return found


def _derived(node: Node) -> Affine:
    name = kind(node)
    if (constant := number(node)) is not None:
        return {}, int(bool(constant) if dtype(node) == torch.bool else constant)
    if name == "arange":
        start, step = (_affine(arguments(node).get(*each)) for each in (("start", 0), ("step", 1)))
        return ({-1: step[1]}, start[1]) if start and step and type(step[1]) is int else None
    if name == "cat":
        return _joined(node)
    first = _affine(node.args[0]) if node.args else None
    if first is None:
        return None
    rates, offset = first
    if (found := operands(node, "add", "sub")) and dtype(node) != torch.bool:
        return _sum(first, _affine(found[1]), 1 if name == "add" else -1)
    if found := operands(node, "eq", "ne"):
        difference = _sum(first, _affine(found[1]), -1)
        if difference and not difference[0] and equal(difference[1], 0):
            return {}, int(name == "eq")
    elif found := operands(node, "le", "lt", "ge", "gt"):
        low, high = map(_affine, found if name in ("le", "lt") else found[::-1])
        if difference := _sum(low, high, -1):
            rising = [(axis, rate) for axis, rate in difference[0].items() if rate > 0]
            largest = difference[1] + sum(rate * (shape(node)[axis] - 1) for axis, rate in rising)
            return ({}, 1) if statically_known_true(largest + int("t" in name) <= 0) else None
    elif name == "expand" or (name == "_to_copy" and dtype(node) == torch.int64):
        return first
    elif name == "cumsum":
        return first if _is_constant(first, 0) else None
    elif found := operands(node, "slice"):
        axis, skipped = found[1] % len(shape(node)) - len(shape(node)), found[2] or 0
        if type(skipped) is int and skipped >= 0 and found[4] == 1:
            return rates, offset + rates.get(axis, 0) * skipped
    elif name == "index":
        return _gathered(node, first)
    elif is_reshape(node):
        old, new = (_long_axes(each) for each in (node.args[0], node))
        if equal([shape(node.args[0])[a] for a in old], [shape(node)[a] for a in new]):
            return {new[old.index(axis)]: rate for axis, rate in rates.items()}, offset
    return None


def _long_axes(node: Node) -> list[int]:
    return [axis for axis in range(-len(shape(node)), 0) if not equal(shape(node)[axis], 1)]


def _gathered(node: Node, table: tuple[dict[int, int], Any]) -> Affine:
    """With an index for every axis. A negative one would count from the end."""
    indices = node.args[1]
    if len(indices) != len(shape(node.args[0])) or None in indices:
        return None
    total: Affine = ({}, table[1])
    for axis, rate in table[0].items():
        index = _affine(indices[axis]) if dtype(indices[axis]) != torch.bool else None
        if not index or min(index[0].values(), default=0) < 0 or not index[1] >= 0:
            return None
        total = _sum(total, index, rate)
    return total


def _joined(node: Node) -> Affine:
    """If each piece goes on where the one before it ended."""
    pieces, axis = operands(node, "cat")
    axis = axis % len(shape(node)) - len(shape(node))
    forms = [form for form in map(_affine, pieces) if form]
    if len(forms) < len(pieces):
        return None
    rates, at = max((form[0] for form in forms), key=len), forms[0][1]
    for piece, (own, offset) in zip(pieces, forms):
        wanted = {a: rate for a, rate in rates.items() if not equal(shape(piece)[a], 1)}
        if own != wanted or not equal(offset, at):
            return None
        at = at + rates.get(axis, 0) * shape(piece)[axis]
    return rates, forms[0][1]
