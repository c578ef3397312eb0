"""Convolutions with the batch norm, residual and activation after them, and pools.

rocke's ops are channels-last, and the graph's tensors have their channels second. The permutations
between the two are views, so a result stays channels-last in memory from one layer to the next.
"""

import math
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._fusion.chains import Chain, chains_after, keywords_of
from rocke.torch._fusion.graph import Graph, Left
from rocke.torch._fusion.nodes import (
    FLOATS,
    after,
    arguments,
    dtype,
    either,
    equal,
    is_cast,
    is_copy,
    is_last,
    is_tensor,
    kind,
    number,
    only_user,
    operands,
    result,
    shape,
    source,
    unwidened,
    value,
)

_BATCH_NORMS = (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "_batch_norm_no_update",
    "cudnn_batch_norm",
    "miopen_batch_norm",
)
_WINDOW = ("stride", "padding", "dilation")
_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d")
# A thread of a pool walks its whole window, so a reduction is quicker for a larger one.
_MOST_POOLED = 27
# In float32 the matrix units are not used. Up to these sizes the launches that it saves weigh more.
_MOST_F32_TERMS, _MOST_F32_PRODUCTS = 1152, 50_000_000


def convolutions(graph: Graph) -> None:
    graph.rewrite(partial(_convolution, graph), "convolution")
    graph.rewrite(partial(_pool, graph), *_POOLS)


def _convolution(graph: Graph, node: Node) -> None:
    found = arguments(node)
    x, w, rank = found["input"], found["weight"], len(shape(node)) - 2
    if found["transposed"]:
        raise Left("it is transposed")
    if dtype(node) not in FLOATS:
        raise Left(f"rocke does not convolve {dtype(node)}")
    stride, padding, dilation = (_each_axis(found[key], rank) for key in _WINDOW)
    groups = int(value(found["groups"]))
    depthwise = equal(shape(w)[:2], (groups, 1))
    if (
        dtype(node) == torch.float32
        and value(node).is_cuda
        and not (depthwise or _is_small(node, w))
    ):
        raise Left("PyTorch's is quicker in float32. Use float16 or bfloat16")
    sides = [[each, each] for each in padding]
    x, end = _unpadded(x, sides), node
    reach = (shape(w)[-1] - 1) * dilation[-1]
    if stride[-1] == 1 and (cut := _cut_to(node, shape(x)[-1] + sides[-1][0] - reach)):
        end, sides[-1][1] = cut, 0

    terms = {"bias": found["bias"]}
    causal = depthwise and stride == dilation == [1] and equal(sides[0], [reach, 0])
    if graph.training:  # the backward pass would have to repeat a convolution whose sums are gone
        residual, chain = None, _closed_chain(end)
        if not (causal and [*map(kind, chain.steps)] == ["silu"]):
            chain = Chain(end, (), None)
    else:
        end = _with_channel_terms(_with_batch_norm(end, terms), terms)
        end, residual = _with_residual(end)
        chain = _closed_chain(end)
    with graph.at(chain.end):
        fused = keywords_of(graph, chain, {"bias": None}, ())
        if fused["out_dtype"] == dtype(node):
            del fused["out_dtype"]
        for name, term in terms.items():
            if is_tensor(term):
                fused[name] = graph.reshape(unwidened(term), shape(w)[:1])
            elif term is not None:
                fused[name] = term
        if residual:
            fused["residual"] = _channels_last(graph, unwidened(residual))
        x = _channels_last(graph, x)
        new = (_causal(graph, x, w, fused) if causal else None) or graph.op(
            f"conv{rank}d",
            x=x,
            w=_channels_last(graph, w),
            stride=None if stride == [1] * rank else stride,
            padding=_shortest(sides),
            dilation=None if dilation == [1] * rank else dilation,
            groups=None if groups == 1 else groups,
            **fused,
        )
        graph.replace(chain.end, _channels_second(graph, new))


def _each_axis(sizes: Any, rank: int) -> list[int]:
    """A symbol gets a guard."""
    return [int(value(each)) for each in sizes] * (rank // len(sizes))


def _shortest(sides: list[list[int]]) -> list[int] | None:
    if any(before != behind for before, behind in sides):
        return [each for pair in sides for each in pair]
    return [pair[0] for pair in sides] if any(pair[0] for pair in sides) else None


def _channels_last(graph: Graph, node: Node) -> Node:
    return graph.permute(node, [0, *range(2, len(shape(node))), 1])


def _channels_second(graph: Graph, node: Node) -> Node:
    last = len(shape(node)) - 1
    return graph.permute(node, [0, last, *range(1, last)])


def _is_small(node: Node, w: Node) -> bool:
    sizes: list[Any] = [math.prod(shape(w)[1:]), value(node).numel()]
    terms, results = (size if type(size) is int else size.node.hint for size in sizes)
    return bool(terms <= _MOST_F32_TERMS and terms * results <= _MOST_F32_PRODUCTS)


def _unpadded(x: Node, sides: list[list[int]]) -> Node:
    """What x was before zeros were put around it. They are added to `sides`."""
    found = operands(source(x), "constant_pad_nd")
    if not found or number(found[2]) != 0 or len(found[1]) > 2 * len(sides):
        return x
    if not all(type(each) is int and each >= 0 for each in found[1]):
        return x
    for index, count in enumerate(found[1]):
        sides[-1 - index // 2][index % 2] += count
    unpadded: Node = found[0]
    return unpadded


def _next(end: Node) -> tuple[Node, Any]:
    """Past casts and copies: the last of those, and its only user."""
    last = after(end, is_cast, is_copy)
    return last, only_user(last)


def _cut_to(node: Node, length: Any) -> Node | None:
    """The only user, if it keeps the first `length` results along the last axis."""
    user = _next(node)[1]
    if not (found := operands(user, "slice")):
        return None
    whole, axis, start, _, step = found
    from_first = is_last(axis, whole) and equal(value(start or 0), 0) and equal(value(step), 1)
    return user if from_first and equal(shape(user)[-1], length) else None


def _with_batch_norm(end: Node, terms: dict[str, Any]) -> Node:
    last, user = _next(end)
    if kind(user) not in _BATCH_NORMS:
        return end
    found = arguments(user)
    eps = number(found.get("eps", found.get("epsilon")))
    normed: Node | None = result(user)
    if found.get("training") or found.get("running_mean") is None:
        user.meta["left"] = "it takes its statistics from the batch, as in training"
    elif found["input"] is last and normed and len(user.users) == 1 and eps is not None:
        terms.update(norm_mean=found["running_mean"], norm_variance=found["running_var"])
        terms.update(norm_weight=found["weight"], norm_bias=found["bias"], norm_eps=float(eps))
        return normed
    return end


def _other_operand(end: Node, name: str) -> tuple[Any, Any]:
    """The next op if it has this name and keeps the shape, and the tensor on its other side."""
    last, user = _next(end)
    for own, other in either(user, name):
        if own is not last or other is last or not is_tensor(other) or dtype(other) not in FLOATS:
            continue
        if shape(user) == shape(last) and value(other).device == value(last).device:
            return user, other
    return None, None


def _with_channel_terms(end: Node, terms: dict[str, Any]) -> Node:
    """A scale and a shift for each channel, as in a frozen batch norm."""
    wanted = (shape(end)[1], *[1] * (len(shape(end)) - 2))
    for name, term in (("mul", "norm_weight"), ("add", "norm_bias")):
        user, other = _other_operand(end, name)
        free = terms.get(term) is None and terms.get("norm_bias") is None
        if user and free and (equal(shape(other), wanted) or equal(shape(other), (1, *wanted))):
            end, terms[term] = user, other
    return end


def _with_residual(end: Node) -> tuple[Node, Node | None]:
    """One that broadcasts is left, since the op would first write it out in full."""
    user, other = _other_operand(end, "add")
    # The addition has guarded these sizes already, though their formulas may differ.
    if user and shape(other) == shape(end) and kind(source(other)) != "expand":
        return user, other
    return end, None


def _closed_chain(start: Node) -> Chain:
    """The longest after `start` that keeps its shape and reads no other tensor."""
    members, best = [start], Chain(start, (), None)
    for step in [best, *chains_after(start)][-1].steps:
        others = (each for each in step.all_input_nodes if each not in members)
        if any(map(is_tensor, others)) or not equal(shape(step), shape(start)):
            break
        members.append(step)
        if dtype(step) in FLOATS and all({*each.users} <= {*members} for each in members[:-1]):
            best = Chain(start, tuple(members[1:]), None)
    return best


def _causal(graph: Graph, x: Node, w: Node, fused: dict[str, Any]) -> Node | None:
    """The depthwise convolution before a recurrent layer, on the op that is made for it."""
    if not fused.keys() <= {"bias", "activation"}:
        return None
    try:
        return graph.op("causal_conv1d", x=x, w=graph.reshape(w, shape(w)[::2]), **fused)
    except Left:
        return None


def _pool(graph: Graph, node: Node) -> None:
    found = arguments(node)
    name, rank = kind(node)[:8], 2 if "2d" in kind(node) else 3
    x, pooled = found["self"], result(node) if name == "max_pool" else node
    if pooled is not node and (not pooled or len(node.users) > 1):
        raise Left("its indices are used")
    if len(shape(x)) != rank + 2 or not equal(value(x).stride(1), 1) or equal(shape(x)[1], 1):
        raise Left("its input is not channels-last")
    taps = [value(each) for each in found["kernel_size"]]
    if any(type(each) is not int for each in taps):
        raise Left("its window is not a constant")
    taps = _each_axis(taps, rank)
    if math.prod(taps) > _MOST_POOLED or found.get("divisor_override") is not None:
        raise Left("its window is large, or it has a divisor of its own")
    dilation = _each_axis(found.get("dilation", [1]), rank)
    new = graph.op(
        name,
        x=_channels_last(graph, x),
        kernel_size=taps,
        stride=_each_axis(found["stride"] or taps, rank),
        padding=_shortest([[each, each] for each in _each_axis(found["padding"], rank)]),
        dilation=None if dilation == [1] * rank else dilation,
        ceil_mode=found["ceil_mode"] or None,
        count_include_pad=found.get("count_include_pad"),
    )
    graph.replace(pooled, _channels_second(graph, new))
