"""Mixtures of experts.

A layer is found from its last step, the sum over each token's experts. Before that there is a row
for each pair of a token and an expert. The rows are either sorted by expert, for grouped products,
or each has its expert's matrix picked out, for batched ones.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._fusion.chains import activation_of
from rocke.torch._fusion.graph import Graph, Left
from rocke.torch._fusion.nodes import (
    after,
    arguments,
    dtype,
    either,
    equal,
    given,
    halves,
    is_cast,
    is_copy,
    is_reshape,
    is_tensor,
    kind,
    number,
    only_user,
    operands,
    origin,
    result,
    shape,
    uncast,
    value,
)
from rocke.torch._fusion.products import GROUPED
from rocke.torch._mlp import GATES


class _Unlike(Exception):
    """The nodes are no layer of experts."""


def _need(condition: Any) -> Any:
    if not condition:
        raise _Unlike
    return condition


def _flat(node: Any) -> Any:
    """What has the same numbers in the same order."""
    while isinstance(node, Node) and is_tensor(node):
        node = origin(node)
        to_whole = kind(node) == "_to_copy" and dtype(node.args[0]) in (torch.int32, torch.int64)
        if not (is_cast(node) or (to_whole and dtype(node).itemsize >= 4)):
            break
        node = node.args[0]
    return node


def _rows_of(node: Any) -> tuple[Any, Any]:
    """(table, index), if the node is table[index]."""
    found = operands(_flat(node), "index")
    if found and len(found[1]) == 1 and dtype(found[1][0]) != torch.bool:
        return found[0], found[1][0]
    return None, None


def _sorting(node: Any, index: int) -> Any:
    """The sort that gave it: index 0 for the values, and 1 for their places."""
    node = _flat(node)
    if kind(node) == "getitem" and node.args[1] == index and kind(node.args[0]) == "sort":
        sort = node.args[0]
        return sort if len(shape(node)) == 1 and not arguments(sort)["descending"] else None
    return None


@dataclass
class _Layer:
    tokens: Any
    chosen: Any  # experts for each token
    sort: Any = None  # of the ids, if the rows are in that order
    ids: Any = None
    weights: Any = None
    experts: Any = None

    def find(self, rows: Any) -> dict[str, Any]:
        rows = self._unsorted(self._unweighted(rows))
        rows = self._unweighted(rows) if self.weights is None else rows
        _need(self.weights)
        hidden, w_down, bias_down = self._product(rows)
        hidden, activation = _activation(hidden)
        _need(equal(value(hidden).numel(), self.tokens * self.chosen * shape(hidden)[-1]))
        x, w_gate_up, bias_gate_up = self._product(hidden)
        return activation | {
            "x": self._gathered(self._unmasked(x)),
            "w_gate_up": w_gate_up,
            "w_down": w_down,
            "bias_gate_up": bias_gate_up,
            "bias_down": bias_down,
        }

    def _unweighted(self, rows: Any) -> Any:
        for inner, factors in either(self._unmasked(rows), "mul"):
            if not is_tensor(factors) or not equal(shape(factors)[-1:], (1,)):
                continue
            _need(equal(value(factors).numel(), self.tokens * self.chosen))
            if self.sort is not None:
                factors, order = _rows_of(factors)
                _need(_sorting(order, 1) is self.sort)
            self.weights = factors
            return inner
        return rows

    def _unsorted(self, rows: Any) -> Any:
        """Rows that were put back in the order of their tokens, as they were before."""
        if found := operands(_flat(rows), "index_copy"):
            _need(found[1] == 0 and equal(shape(found[0]), shape(found[3])))
            self.sort, rows = _need(_sorting(found[2], 1)), found[3]
        elif (picked := _rows_of(rows))[0] is not None:
            rows, back = picked
            if found := operands(back, "index_put"):
                counting = found[2].target is torch.ops.aten.arange.default
                _need(len(found[1]) == 1 and counting and not found[3])
                _need(equal(shape(found[0]), shape(found[2])))
                self.sort = _need(_sorting(found[1][0], 1))
            else:
                self.sort = _need(_sorting(_need(_sorting(back, 1)).args[0], 1))
        if self.sort is not None:
            self.ids = self.sort.args[0]
        return rows

    def _unmasked(self, rows: Any) -> Any:
        """The rows of ids past the last expert are set to zero, as fused_moe skips them."""
        rows = _flat(rows)
        found = operands(rows, "masked_fill")
        if not found:
            return rows
        ids, limit = _need(operands(_flat(found[1]), "ge"))
        _need(number(found[2]) == 0 and self.sort and _sorting(ids, 0) is self.sort)
        _need(equal(shape(found[1]), (*shape(rows)[:-1], 1)))
        self._has(value(limit))
        return _flat(found[0])

    def _has(self, experts: Any) -> None:
        self.experts = experts if self.experts is None else self.experts
        _need(equal(self.experts, experts))

    def _by_expert(self, node: Any) -> Any:
        """The table, if the node is its entry for each row's expert."""
        table, ids = _rows_of(node)
        if table is None:
            return None
        self._has(shape(table)[0])
        if self.sort is not None:
            self._are_sorted_ids(ids)
        else:
            self.ids = self.ids or ids
            _need(_flat(self.ids) is _flat(ids))
        return table

    def _are_sorted_ids(self, ids: Any) -> None:
        if found := operands(_flat(ids), "clamp"):
            _need(found[1] in (None, 0) and equal(value(found[2]), self.experts - 1))
            ids = found[0]
        _need(_sorting(ids, 0) is self.sort)

    def _product(self, rows: Any) -> tuple[Any, Any, Any]:
        """Its input, its matrices with whether they are [K, N], and its biases."""
        rows, bias = self._unmasked(rows), None
        for inner, term in either(rows, "add"):
            if (table := self._by_expert(term)) is not None:
                rows, bias = self._unmasked(inner), table
                break
        if self.sort is not None:
            x, w, ends, *rest = _need(operands(rows, *GROUPED))
            _need(len(shape(w)) == 3 and not any(rest))
            self._has(shape(w)[0])
            counts = _need(operands(ends, "cumsum"))[0]
            ids, bins, lowest, highest = _need(operands(_flat(counts), "histc"))
            _need(equal((value(bins), lowest, value(highest) + 1), (self.experts, 0, self.experts)))
            self._are_sorted_ids(ids)
            return x, (w, True), bias
        a, b = _need(operands(rows, "bmm"))
        x, w = (a, b) if equal(shape(a)[1], 1) else (b, a)
        table = _need(self._by_expert(w))
        _need(equal(shape(w)[1:], shape(table)[1:]) and (w is b or equal(shape(b)[2], 1)))
        return x, (table, w is b), bias

    def _gathered(self, rows: Any) -> Any:
        """The tokens, if each row is its token's."""
        if self.sort is None:
            x = _need(operands(rows, "expand"))[0]
            _need(equal(shape(rows), (self.tokens, self.chosen, shape(x)[-1])))
            _need(equal(shape(x), (self.tokens, 1, shape(x)[-1])))
            return x
        x, tokens = _rows_of(rows)
        _need(x is not None and len(shape(x)) == 2 and equal(shape(x)[0], self.tokens))
        floors = kind(tokens) == "div" and arguments(tokens).get("rounding_mode")
        _need(kind(tokens) == "floor_divide" or floors)
        _need(
            _sorting(tokens.args[0], 1) is self.sort and equal(value(tokens.args[1]), self.chosen)
        )
        return x


def _activation(node: Any) -> tuple[Any, dict[str, Any]]:
    """The first product's result, and fused_moe's keywords for what is done to it."""
    node = _flat(node)
    for first, second in either(node, "mul"):
        named = activation_of(first)
        if named and named[0] in GATES:
            sides, keywords = (named[1], uncast(second)), {"activation": GATES[named[0]]}
        elif clamped := _clamped(first, second):
            sides, keywords = clamped
        else:
            continue
        for interleaved in (False, True):
            if whole := halves(*sides, interleaved):
                return whole, keywords | {"interleaved": interleaved or None}
    name, x = _need(activation_of(node))
    return x, {"activation": name}


def _clamped(glu: Any, up: Any) -> tuple[tuple[Any, Any], dict[str, Any]] | None:
    """gate * sigmoid(alpha * gate) * (up + 1), of a gate and an up that were clamped."""
    ups = [operands(x, "clamp") for x, one in either(up, "add") if number(one) == 1]
    for gate, sigmoid in either(glu, "mul") if ups and ups[0] else ():
        limits, inner = operands(gate, "clamp"), operands(sigmoid, "sigmoid")
        alphas = [number(b) for a, b in either(inner[0], "mul") if a is gate] if inner else []
        if not limits or not alphas or not alphas[0] or not (limit := number(limits[2])):
            continue
        if limits[1] is None and list(map(number, ups[0][1:])) == [-limit, limit]:
            how = {"gate_limit": float(limit), "gate_alpha": float(alphas[0])}
            return (limits[0], ups[0][0]), how | {"activation": "swiglu_clamped"}
    return None


def layers(graph: Graph) -> None:
    graph.rewrite(partial(_layer, graph), "sum")


def _layer(graph: Graph, node: Node) -> None:
    rows, axes, *_ = (*arguments(node).values(), None)
    if len(shape(rows)) != 3 or axes not in ([1], [-2]):
        return
    tokens, chosen, width = shape(rows)
    layer = _Layer(tokens, chosen)
    try:
        found = layer.find(rows)
    except _Unlike:
        return
    if dtype(found["x"]) == torch.float32:
        raise Left("fused_moe does not take float32")
    for key in ("w_gate_up", "w_down"):
        w, transposed = found[key]
        found[key] = graph.permute(w, (0, 2, 1)) if transposed else w
    end = after(node, is_cast, is_copy)
    with graph.at(end):
        found["x"] = graph.reshape(found["x"], (tokens, width))
        found["topk_weights"] = graph.reshape(layer.weights, (tokens, chosen))
        found["topk_ids"] = graph.reshape(layer.ids, (tokens, chosen))
        graph.replace(end, graph.op("fused_moe", **found))


def residuals_after(graph: Graph) -> None:
    kinds = ("rocke.fused_moe", "rocke.fused_moe_forward", "rocke.mlp_down")
    graph.rewrite(partial(_residual_after, graph), *kinds)


def _residual_after(graph: Graph, node: Node) -> None:
    keeps = kind(node) == "rocke.fused_moe_forward"  # its preactivation, as a second result
    out = result(node) if keeps else node
    if out is None or (keeps and len(node.users) > 1):
        return
    own = after(out, is_reshape)
    total = only_user(own)
    for one, other in either(total, "add") if "residual" not in given(node) else ():
        alike = is_tensor(other) and equal(shape(other), shape(own)) and dtype(other) == dtype(own)
        if one is own and other is not own and alike:
            with graph.at(total):
                new = graph.changed(node, residual=graph.reshape(other, shape(out)))
                graph.replace(total, graph.item(new) if keeps else new)
            return
