"""RMS and layer norms over the last axis, as ATen's ops or written out."""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._fusion.graph import Graph, Left
from rocke.torch._fusion.nodes import (
    FLOATS,
    after,
    arguments,
    before,
    dtype,
    either,
    equal,
    given,
    is_cast,
    is_copy,
    is_last,
    is_tensor,
    kind,
    number,
    only_user,
    operands,
    regroups_rows,
    result,
    shape,
    source,
    uncast,
    unwidened,
)


def norms(graph: Graph) -> None:
    graph.rewrite(partial(_native, graph), "native_layer_norm", "_fused_rms_norm")
    graph.rewrite(partial(_written_out, graph), "mul", "div")


def _native(graph: Graph, node: Node) -> None:
    found = arguments(node)
    if len(found["normalized_shape"]) != 1:
        raise Left("it is over more than the last axis")
    if not result(node) or len(node.users) > 1:
        raise Left("its statistics are used")
    eps = torch.finfo(torch.float32).eps if found["eps"] is None else number(found["eps"])
    if eps is None:
        raise Left("its eps is not a constant")
    name = "layer_norm" if "layer" in kind(node) else "rms_norm"
    affine = {key: unwidened(found[key]) for key in ("weight", "bias") if found.get(key)}
    _replace(graph, result(node), name, x=unwidened(found["input"]), eps=float(eps), **affine)


def _written_out(graph: Graph, node: Node) -> None:
    """x * rsqrt(mean(x * x) + eps), where x may have had its mean taken away."""
    if dtype(node) not in FLOATS:
        return
    pairs = [
        (x, operands(uncast(by), "rsqrt") or _power(by, -0.5)) for x, by in either(node, "mul")
    ]
    if found := operands(node, "div"):
        pairs = [(found[0], operands(uncast(found[1]), "sqrt") or _power(found[1], 0.5))]
    for x, root in pairs:
        for variance, eps in either(source(root[0]), "add") if root else ():
            squared = _squared(_mean_of(variance))
            if squared is None or (constant := number(eps)) is None:
                continue
            if not equal(shape(squared), shape(node)):
                continue
            centred = _centred(squared)
            if centred is not None and centred is _centred(x):
                return _replace(graph, node, "layer_norm", x=centred, eps=float(constant))
            if unwidened(x) is squared:
                return _replace(graph, node, "rms_norm", x=squared, eps=float(constant))


def _power(node: Any, exponent: float) -> list[Any]:
    found = operands(uncast(node), "pow")
    return found[:1] if found and found[1] == exponent else []


def _squared(node: Any) -> Any:
    if found := _power(node, 2):
        return unwidened(found[0])
    found = operands(source(node), "mul")
    return unwidened(found[0]) if found and unwidened(found[0]) is unwidened(found[1]) else None


def _mean_of(node: Any) -> Any:
    found = operands(source(node), "mean")
    return found[0] if len(found) > 2 and is_last(found[1], found[0]) and found[2] else None


def _centred(node: Any) -> Any:
    found = operands(source(node), "sub")
    x = unwidened(found[0]) if found else None
    return x if x is not None and unwidened(_mean_of(found[1])) is x else None


def _replace(graph: Graph, end: Node, name: str, **found: Any) -> None:
    """Takes in the casts, the weight and the bias that follow."""
    end = after(end, is_cast, is_copy)
    if not found.keys() & {"weight", "bias"} and (weight := _row_operand(end, "mul")):
        for inner, term in either(uncast(weight), "add"):
            if (offset := number(term)) and _is_row(inner, end):
                weight, found["offset"] = inner, float(offset)
                break
        found["weight"] = unwidened(weight)
        end = after(only_user(end), is_cast, is_copy)
    if name == "layer_norm" and "bias" not in found and (bias := _row_operand(end, "add")):
        found["bias"] = unwidened(bias)
        end = after(only_user(end), is_cast, is_copy)
    with graph.at(end):
        for key in found.keys() & {"weight", "bias"}:
            found[key] = graph.reshape(found[key], shape(end)[-1:])
        wanted = None if dtype(end) == dtype(found["x"]) else dtype(end)
        graph.replace(end, graph.item(graph.op(name, **found, out_dtype=wanted)))


def _is_row(node: Any, x: Node) -> bool:
    if not is_tensor(node) or dtype(node) not in FLOATS or len(shape(node)) > len(shape(x)):
        return False
    return equal(shape(node), (*[1] * (len(shape(node)) - 1), shape(x)[-1]))


def _row_operand(x: Node, name: str) -> Any:
    pairs = either(only_user(x), name)
    return next((b for a, b in pairs if a is x and b is not x and _is_row(b, x)), None)


def residuals_before(graph: Graph) -> None:
    graph.rewrite(partial(_residual_before, graph), "rocke.rms_norm", "rocke.layer_norm")


def _residual_before(graph: Graph, node: Node) -> None:
    """A sum that no product took. The norm then gives that too."""
    found = given(node)
    total = before(found["x"], regroups_rows)
    terms = operands(total, "add")[:2]
    if not terms or found.keys() & {"residual", "config"} or only_user(node) is not result(node):
        return
    if not all(is_tensor(t) and equal(shape(t), shape(total)) for t in terms):
        return
    with graph.at(total):
        ready = all(graph.hoist(each) for key, each in found.items() if key != "x")
        if ready and dtype(terms[0]) == dtype(terms[1]):
            new = graph.changed(node, x=terms[0], residual=terms[1])
            normed, summed = graph.item(new), graph.item(new, 1)
            graph.replace(result(node), normed)
            if not total._erased:
                graph.replace(total, summed)
