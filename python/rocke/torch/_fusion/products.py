"""Matrix products, and all that `gemm` can do before and after one."""

import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._fusion.chains import Chain, activation_of, chains_after, keywords_of
from rocke.torch._fusion.gradients import needs_gradient, reached
from rocke.torch._fusion.graph import Graph, Left, aten
from rocke.torch._fusion.nodes import (
    FLOATS,
    after,
    arguments,
    before,
    dtype,
    either,
    equal,
    given,
    halves,
    is_cast,
    is_reshape,
    keeps_rows,
    kind,
    origin,
    producer,
    regroups_rows,
    shape,
    value,
)
from rocke.torch._mlp import GATES

GROUPED = ("_grouped_mm", "transformers.grouped_mm_fallback")
_LINEAR = {"a", "b", "bias", "tf32", "out_dtype", "host_device", "codegen"}
_MOST_KEYWORD_STEPS = 12  # a factor, bias, activation and residual, with views between them
_AFTER_SUMS = {"activation", "residual", "epilogue", "scale_out", "divisor"}


def products(graph: Graph) -> None:
    graph.rewrite(partial(_product, graph), "mm", "bmm", "addmm", "baddbmm")
    graph.rewrite(partial(_grouped, graph), *GROUPED)


def _product(graph: Graph, node: Node) -> None:
    found = arguments(node)
    tensors = [each for each in found.values() if isinstance(each, Node)]
    if dtype(node) not in FLOATS or any(dtype(each) not in FLOATS for each in tensors[:3]):
        raise Left(f"rocke does not multiply {dtype(node)}")
    if not all(isinstance(found.get(key, 1), (int, float)) for key in ("alpha", "beta")):
        raise Left("its alpha or beta is not a constant")
    a, b = tensors[-2:]
    if equal(shape(a)[-1], 1) and len(tensors) == 2 and dtype(a) == dtype(node):
        return graph.replace(node, graph.insert(aten.mul.Tensor, (a, b), {}))
    if found.get("beta", 1) not in (0, 1):
        raise Left("its beta is neither 0 nor 1")
    # Products of 16-bit floats are exact in float32, so widening them first gains nothing.
    casts = [before(each, _is_view_or_reshape) for each in (a, b)]
    widened = dtype(a) == torch.float32 and all(map(is_cast, casts))
    if widened and dtype(casts[0].args[0]) == dtype(casts[1].args[0]):
        a, b = (graph.replay(x, cast, cast.args[0]) for x, cast in zip((a, b), casts))
    rough = value(a).is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    new = graph.op(
        "gemm",
        a=a,
        b=b,
        bias=tensors[0] if found.get("beta") else None,
        alpha=None if found.get("alpha", 1) == 1 else float(found["alpha"]),
        out_dtype=None if dtype(a) == dtype(node) else dtype(node),
        tf32=(rough and dtype(a) == torch.float32) or None,
    )
    graph.replace(node, new)


def _is_view_or_reshape(node: Any) -> bool:
    return kind(node) in ("t", "transpose", "permute", "expand") or is_reshape(node)


def _grouped(graph: Graph, node: Node) -> None:
    a, b, ends, *rest = arguments(node).values()
    if ends is None or (len(shape(a)), len(shape(b))) != (2, 3) or any(rest):
        raise Left("only runs of rows, each with a matrix of its own, are taken")
    starts = graph.call(aten.constant_pad_nd.default, ends, [1, -1])
    sizes = graph.call(aten.sub.Tensor, ends, starts)
    graph.replace(node, graph.op("grouped_gemm", a=a, b=b, group_sizes=sizes))


def gates(graph: Graph) -> None:
    graph.rewrite(partial(_gate, graph), "mul")


def _gate(graph: Graph, node: Node) -> None:
    """activation(a @ gate) * (a @ up), from two products or from the halves of one."""
    for first, second in either(node, "mul"):
        named = activation_of(first)
        if not named or named[0] not in GATES or not isinstance(second, Node):
            continue
        if not equal(shape(named[1]), shape(second)):
            continue
        sides = [before(each, is_cast) for each in (named[1], second)]
        if whole := halves(*sides):
            sides = [whole]
        made = [before(each, regroups_rows) for each in sides]
        if any(kind(each) != "rocke.gemm" or given(each).keys() & _AFTER_SUMS for each in made):
            continue
        if not _reach_only(made, node):
            continue
        if whole:
            joined = given(made[0])
        elif _can_join(*made):
            joined = _joined(made)
        else:
            continue
        return graph.replace(node, graph.op("gemm", **joined, activation=GATES[named[0]]))


def _reach_only(starts: list[Node], end: Node) -> bool:
    """Whether every use of these leads to `end`, and to nothing else on the way."""
    return all(
        user is end or (user < end and user.users and _reach_only([user], end))
        for each in starts
        for user in each.users
    )


def _is_linear(node: Node) -> bool:
    found = given(node)
    if not found.keys() <= _LINEAR or len(shape(found["b"])) != 2:
        return False
    bias = found.get("bias")
    return dtype(found["a"]) == dtype(found["b"]) and (
        bias is None or equal(shape(bias), shape(found["b"])[1:])
    )


def _sharing(node: Node) -> tuple[Any, ...]:
    """Products with the same key can be one."""
    found = given(node)
    a, settings = found["a"], (found.get(key) for key in ("tf32", "host_device", "codegen"))
    first = origin(a)
    if is_cast(first):  # autocast casts an input again for each layer
        first = origin(first.args[0])
    return first, str(shape(a)[-1]), dtype(a), dtype(node), *settings


def _can_join(one: Node, other: Node) -> bool:
    linear = one is not other and _is_linear(one) and _is_linear(other)
    return linear and _sharing(one) == _sharing(other)


def _joined(nodes: list[Node]) -> dict[str, Any]:
    joined = given(nodes[0])
    for index, each in enumerate(map(given, nodes[1:]), 1):
        joined |= {f"b{index}": each["b"], f"bias{index}": each.get("bias")}
    return joined


def epilogues(graph: Graph) -> None:
    graph.rewrite(partial(_epilogue, graph), "rocke.gemm")


def _epilogue(graph: Graph, node: Node) -> None:
    if given(node).keys() & {"epilogue", "scale_out", "divisor", "config"}:
        return
    for chain in reversed(chains_after(node)) if dtype(node) in FLOATS else ():
        if not needs_gradient(chain.end):
            if _take_chain(graph, node, chain):
                return
        # A wider result has a wider gradient, which would double the backward pass's products.
        elif dtype(chain.end) == dtype(node) and len(chain.steps) <= _MOST_KEYWORD_STEPS:
            with suppress(Left):
                if _take_chain(graph, node, chain):
                    return


def _take_chain(graph: Graph, node: Node, chain: Chain) -> bool:
    taken, rows = given(node), shape(node)[:-1]
    with graph.at(chain.end):
        # With one b, the rows can be grouped in any way that the other tensors allow.
        if len(shape(taken["b"])) == 2 and not _has_rows(taken):
            rows = chain.leading or (math.prod(rows),)
            taken["a"] = graph.reshape(taken["a"], (*rows, shape(taken["a"])[-1]))
        elif chain.leading is not None and not equal(chain.leading, rows):
            return False
        found = keywords_of(graph, chain, taken, rows)
        if found["out_dtype"] == dtype(node):
            del found["out_dtype"]
        graph.replace(chain.end, graph.op("gemm", **taken | found))
    return True


def _has_rows(taken: dict[str, Any]) -> bool:
    """Whether a tensor besides a varies from row to row."""
    names = taken.keys() & {"bias", "residual", "scale_a"}
    return any(len(shape(taken[name])) > 1 for name in names)


def shared_inputs(graph: Graph) -> None:
    groups: defaultdict[Any, list[Node]] = defaultdict(list)
    linear = list(filter(_is_linear, graph.nodes("rocke.gemm")))
    # Joined to one that is trained, a weight that gets no gradient would get zeros.
    trained = reached(linear[0].graph) if linear else set()
    for node in linear:
        groups[_sharing(node), node in trained].append(node)
    group_of = {node: group for group in groups.values() for node in group}

    def join(first: Node) -> None:
        later = [each for each in group_of.get(first, ()) if first < each and not each._erased]
        ready = (n for n in later if all(graph.hoist(given(n).get(key)) for key in ("b", "bias")))
        nodes = [first, *(each for _, each in zip(range(2), ready))]
        if len(nodes) == 1:
            return
        whole, start = graph.op("gemm", **_joined(nodes)), 0
        if graph.training:
            for each, piece in zip(nodes, graph.split(whole, [shape(n)[-1] for n in nodes])):
                with graph.at(each):
                    graph.replace(each, piece)
            return
        for each in nodes:
            stop = start + shape(each)[-1]
            with graph.at(each):
                graph.replace(each, graph.slice(whole, -1, start, stop))
            start = stop

    graph.rewrite(join, "rocke.gemm")


def norms_before(graph: Graph) -> None:
    graph.rewrite(partial(_norm_before, graph), "rocke.gemm")


def _norm_before(graph: Graph, node: Node) -> None:
    taken = given(node)
    normed = before(taken["a"], keeps_rows)
    norm = producer(normed, "rocke.rms_norm") or producer(normed, "rocke.layer_norm")
    if not norm or len(norm.users) > 1 or taken.keys() & {"norm", "config"}:
        return
    found = given(norm)
    if after(normed, keeps_rows) is not taken["a"] or len(taken["a"].users) > 1:
        return
    if found.keys() & {"residual", "out_dtype", "config"} or "eps" not in found:
        return
    new = graph.changed(
        node,
        a=graph.replay(taken["a"], normed, found["x"]),
        norm=kind(norm).removeprefix("rocke.").removesuffix("_norm"),
        **{f"norm_{key}": found.get(key) for key in ("weight", "bias", "eps", "offset")},
    )
    graph.replace(node, new)
