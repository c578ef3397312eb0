"""Attention: SDPA's kernels, and a softmax between two products."""

import math
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._attention import SEEDS
from rocke.torch._fusion.gradients import needs_gradient
from rocke.torch._fusion.graph import Graph, Left, aten
from rocke.torch._fusion.masks import Mask
from rocke.torch._fusion.nodes import (
    FLOATS,
    after,
    arguments,
    before,
    columns,
    dtype,
    either,
    equal,
    is_cast,
    is_copy,
    is_last,
    is_reshape,
    is_tensor,
    keeps_rows,
    kind,
    name_of,
    number,
    only_user,
    operands,
    origin,
    producer,
    regroups_rows,
    result,
    scaling,
    shape,
    source,
    uncast,
    unwidened,
    value,
)

_KERNELS = [
    f"_scaled_dot_product_{name}"
    for name in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
]
_DRAWING = ["div", "bernoulli", "empty_like"]
_NOISE = {*_DRAWING, "div_", "bernoulli_", "alias"}
_SWAPPED = (0, 2, 1, 3)
_ABSORBING = -1e30  # from here down, adding a score changes nothing


def fused_kernels(graph: Graph) -> None:
    graph.rewrite(partial(_fused_kernel, graph), *_KERNELS)


def _fused_kernel(graph: Graph, node: Node) -> None:
    found = arguments(node)
    q, k, v = found["query"], found["key"], found["value"]
    bias, scale = found.get("attn_mask") or found.get("attn_bias"), found["scale"]
    if (dropout := number(found["dropout_p"])) is None:
        raise Left("its dropout is not a constant")
    if not result(node) or len(node.users) > 1:
        raise Left("its log-sum-exp is used")
    if scale is not None and (scale := number(scale)) is None:
        raise Left("its scale is not a constant")
    queries, keys = shape(q)[-2], shape(k)[-2]
    # SDPA's diagonal starts at the first key, so no query sees the keys past its own number.
    if found["is_causal"] and bias is None and not equal(queries, keys) and queries < keys:
        k, v = (graph.slice(each, 2, 0, queries) for each in (k, v))
    mask = Mask(queries, shape(k)[-2])
    if "cudnn" in kind(node):
        mask.hidden_score = torch.finfo(torch.float16).min
    if found["is_causal"] and not mask.bound(1, 0):
        raise Left("it is causal from the first key, and its lengths differ")
    if bias is not None:
        mask.add(bias, finite_too=False)
    new = _attend(graph, q, k, v, mask, dropout, scale=scale and float(scale))
    graph.replace(result(node), new)
    _erase_draws(graph, [node])


def _erase_draws(graph: Graph, nodes: list[Node]) -> None:
    """A graph keeps what draws random numbers, even with no user."""
    for node in nodes:
        if not node._erased:
            graph.erase(node)


def _attend(
    graph: Graph, q: Node, k: Node, v: Node, mask: Mask, dropout: float, **keywords: Any
) -> Node:
    """With the axes [batch, heads, tokens, dim]."""
    shared = [_unrepeated(each) for each in (k, v)]
    if equal(shape(shared[0])[1], shape(shared[1])[1]):
        k, v = shared
    q, k, v = (graph.permute(source(each), _SWAPPED) for each in (q, k, v))
    keywords |= mask.keywords(graph)
    new = graph.op("attention", q=q, k=k, v=v, dropout=float(dropout) or None, **keywords)
    if dropout:  # only now that nothing can refuse the call, since a draw would stay in the graph
        seed = graph.insert(aten.randint.default, (SEEDS, [1]), {"device": value(q).device})
        new = graph.changed(new, seeds=seed)
    return graph.permute(graph.item(new), _SWAPPED)


def _unrepeated(x: Node) -> Node:
    """Keys whose heads were each repeated for a group of queries, as they were before."""
    expanded = origin(x)
    if kind(expanded) != "expand":
        return x
    batch, heads, *rest = shape(x)
    few = expanded.args[0]
    if len(shape(few)) == 4 and equal(shape(expanded), shape(x)):
        return few if equal(shape(few), (batch, 1, *rest)) else x
    if len(shape(few)) != 5 or not equal(shape(few), (batch, shape(few)[1], 1, *rest)):
        return x
    if not equal(shape(expanded)[1], shape(few)[1]) or not equal(shape(expanded)[3:], rest):
        return x
    wanted = (batch, shape(few)[1], *rest)
    inner = before(few, lambda each: is_reshape(each) and not equal(shape(each), wanted))
    fits = equal(shape(inner), wanted) and equal(math.prod(shape(expanded)[1:3]), heads)
    return inner if fits else x


def written_out(graph: Graph) -> None:
    graph.rewrite(partial(_written_out, graph), "_softmax", "_safe_softmax")


def _written_out(graph: Graph, node: Node) -> None:
    if not is_last(node.args[1], node) or len(shape(node)) not in (3, 4):
        return
    scores, sinks = _without_sinks(_without_largest(uncast(node.args[0])))
    weights = after(node, is_cast, is_copy)
    if sinks is not None:
        kept = columns(only_user(weights))
        if not _drops_last(only_user(weights)) or (kept and kept[1]):
            return
        weights = only_user(weights)
    weights, dropout, draws = _past_dropout(after(weights, is_cast, regroups_rows))
    weights = after(weights, is_cast, regroups_rows)
    second = only_user(weights)
    if kind(second) != "bmm" or second.args[0] is not weights:
        if any(kind(each) == "bmm" for each in weights.users):
            raise Left("the attention's weights are used for more than its result")
        return
    sizes = (1, *shape(scores))[-4:]
    if not equal(shape(weights)[-2:], sizes[-2:]):
        return
    mask = Mask(sizes[-2], sizes[-1])
    scores = _without_masks(graph, scores, mask, sinks is not None)
    biased = _biased_product(scores)
    scores, scale = _without_factors(scores)
    softcap = None
    if found := operands(scores, "tanh"):
        scores, inner = _without_factors(found[0])
        softcap, scale = scale, inner * scale
    first = origin(scores)
    factors = operands(first, "bmm")
    if biased:
        factors, scale = biased[1:3], float(biased[4])
    if not factors or not equal(shape(first)[-2:], sizes[-2:]) or (softcap or 1) <= 0:
        raise Left("its scores are changed in a way that the attention kernel lacks")
    if biased:
        rows = (1, 1, *shape(biased[0]))[-2:]
        bias = graph.call(aten.expand.default, biased[0], [shape(first)[0], *rows])
        mask.terms.append(graph.reshape(bias, (*sizes[:2], *rows)))

    with graph.at(second):
        q, k, v = (
            graph.reshape(each, (*sizes[:2], *shape(each)[-2:]))
            for each in (*factors[:2], second.args[1])
        )
        (q, by_q), (k, by_k) = _without_factors(q), _without_factors(k)
        k = graph.permute(k, (0, 1, 3, 2))
        narrow = [unwidened(_unrepeated(each)) for each in (q, k, v)]
        rounded = after(second, is_cast, is_reshape, keeps_rows)
        if len({dtype(each) for each in (*narrow, rounded)}) == 1 and equal(
            shape(narrow[0]), shape(q)
        ):
            q, k, v = narrow if equal(shape(narrow[1])[1], shape(narrow[2])[1]) else (q, k, v)
        if mask.live_rows is not None:
            q = graph.call(aten.where.ScalarOther, mask.live_rows, q, 0)
        if sinks is not None:
            sinks = graph.reshape(sinks, sizes[1:2])
        new = _attend(
            graph, q, k, v, mask, dropout, scale=scale * by_q * by_k, softcap=softcap, sinks=sinks
        )
        end = after(
            second, lambda each: is_reshape(each) and not equal(shape(each.args[0]), shape(new))
        )
        graph.replace(end, new)
    _erase_draws(graph, draws)


def _past_dropout(weights: Node) -> tuple[Node, float, list[Node]]:
    """The weights after any dropout, its rate, and the nodes that draw its mask, last first."""
    user = only_user(weights)
    if (found := operands(user, "native_dropout")) and found[2] is not False:
        rate = number(found[1])
        if rate is not None and result(user) and len(user.users) == 1:
            return result(user), rate, [user]
    # On the host it is weights * empty_like(weights).bernoulli_(1 - rate).div_(1 - rate).
    for x, noise in (pair for each in weights.users for pair in either(each, "mul")):
        steps = []
        while isinstance(noise, Node) and name_of(noise) in _NOISE and len(noise.users) == 1:
            steps.append(noise)
            noise = noise.args[0]
        named = {name_of(each).rstrip("_"): each for each in steps if name_of(each) != "alias"}
        if x is not weights or noise is not weights or len(weights.users) != 2:
            continue
        if [name_of(each).rstrip("_") for each in steps if name_of(each) != "alias"] != _DRAWING:
            continue
        chance, divisor = (
            list(arguments(named[name]).values())[1:] for name in ("bernoulli", "div")
        )
        if type(chance[0]) is float and chance == [*divisor, None] and dtype(steps[0]) == dtype(x):
            return only_user(steps[0]), 1 - chance[0], steps
    return weights, 0.0, []


def _biased_product(scores: Any) -> list[Any]:
    """The arguments of baddbmm, if the scores are its result and it adds its bias as it is."""
    found = operands(origin(scores), "baddbmm")
    return found if len(found) == 5 and found[3] == 1 and type(found[4]) in (int, float) else []


def _drops_last(node: Any) -> bool:
    found = operands(node, "slice")
    return bool(found) and is_last(found[1], node) and (found[2] or 0, *found[3:]) == (0, -1, 1)


def _without_largest(scores: Any) -> Any:
    """Taking away each row's largest does not change a softmax."""
    found = operands(scores, "sub")
    if found and (largest := producer(found[1], "max") or producer(found[1], "amax")):
        whole, axis, keeps = (*arguments(largest).values(), None, None)[:3]
        if whole is found[0] and is_last(axis, whole) and keeps is True:
            return uncast(whole)
    return scores


def _without_sinks(scores: Any) -> tuple[Any, Any]:
    """A last column that has one number for each head."""
    found = operands(scores, "cat")
    if found and len(found[0]) == 2 and is_last(found[1], scores) and len(shape(scores)) == 4:
        sinks = before(found[0][1], is_cast, lambda each: kind(each) == "expand")
        if equal(shape(sinks), (1, shape(scores)[1], 1, 1)) and equal(shape(found[0][1])[-1], 1):
            return uncast(found[0][0]), sinks
    return scores, None


def _is_scores(node: Any) -> bool:
    """Whether a product is at the start of it."""
    node = before(node, is_cast, is_reshape)
    if kind(node) in ("add", "mul", "div", "tanh", "masked_fill", "where"):
        return any(_is_scores(each) for each in node.all_input_nodes)
    return kind(node) in ("bmm", "baddbmm")


def _without_masks(graph: Graph, scores: Any, mask: Mask, has_sinks: bool) -> Any:
    parts = []  # from the last: a result, and either its bias or what is seen and the other score
    while True:
        scores = uncast(scores)
        pairs = [(a, b) for a, b in either(scores, "add") if _is_scores(a) and is_tensor(b)]
        if found := operands(scores, "masked_fill"):
            inner, seen, other = found[0], graph.call(aten.bitwise_not.default, found[1]), found[2]
        elif (found := operands(scores, "where")) and is_tensor(found[1]):
            seen, inner, other = found
        elif pairs:
            (inner, other), seen = pairs[0], None
        else:
            break
        if not equal(shape(inner), shape(scores)):
            raise Left("its mask is larger than its scores")
        parts.append((scores, seen, other))
        scores = inner
    count = len(parts) + bool(_biased_product(scores))
    mask.has_parts = count > 1
    for masked, seen, other in parts:
        if seen is None:
            mask.add(
                other if dtype(other) in FLOATS else graph.cast(other, dtype(masked)), has_sinks
            )
        elif (score := number(other)) is None:
            raise Left("its mask puts other numbers in the place of scores")
        elif not mask.hide_unless(seen, score, masked, has_sinks and not mask.has_parts):
            if score > _ABSORBING or masked is not parts[-1][0] or count > len(parts):
                raise Left("its mask may give all of a row the same finite score")
            if needs_gradient(masked):
                # The scores that it replaces have no gradient. Nor has a query of zeros.
                if count > 1 or not shape(seen):
                    raise Left("its masks may leave a row only scores that have no gradient")
                mask.live_rows = graph.call(aten.any.dim, seen, -1, True)
            bias = graph.call(aten.full_like.default, seen, score, dtype=dtype(masked))
            mask.terms.append(graph.call(aten.masked_fill.Scalar, bias, seen, 0))
    return scores


def _without_factors(node: Any) -> tuple[Any, float]:
    """What was multiplied or divided by numbers, and by what in all."""
    inner = uncast(node)
    if scaled := scaling(inner):
        x, rest = _without_factors(scaled[0])
        return x, rest * scaled[1]
    return (inner if kind(inner) == "tanh" or kind(origin(inner)) == "bmm" else node), 1.0
