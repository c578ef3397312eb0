"""Rotary embedding, the norm of each head before it, and the cache write after it."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._fusion.graph import Graph, aten
from rocke.torch._fusion.memory import is_read_between
from rocke.torch._fusion.nodes import (
    FLOATS,
    after,
    arguments,
    before,
    columns,
    dtype,
    either,
    equal,
    given,
    halves,
    is_cast,
    is_copy,
    is_last,
    is_reshape,
    is_tensor,
    keeps_rows,
    kind,
    only_user,
    operands,
    origin,
    producer,
    scaling,
    shape,
    source,
    uncast,
    unwidened,
)


@dataclass(frozen=True)
class _Rotation:
    x: Node
    cos: Node
    sin: Node
    interleaved: bool  # a pair is two neighbours
    doubled: bool = False  # the tables have an entry for each element, and not for each pair


def rotations(graph: Graph) -> None:
    graph.rewrite(partial(_rotation, graph), "add", "cat", "stack")


def _rotation(graph: Graph, node: Node) -> None:
    if not is_tensor(node) or dtype(node) not in FLOATS:
        return
    found = _by_whole_heads(node) or _by_halves(graph, node)
    if not found or len(shape(found.x)) not in (3, 4):
        return
    x, cos, sin, doubled = found.x, found.cos, found.sin, found.doubled
    if kind(node) == "stack" and is_reshape(only_user(node)):
        node = only_user(node)
    rank, width = len(shape(x)), shape(x)[-1]
    sizes = (*[1] * (rank - len(shape(cos))), *shape(cos))
    if not equal(shape(x), shape(node)) or not equal(shape(cos), shape(sin)):
        return
    if not equal(sizes[-1], width if doubled else width // 2):
        return
    # The heads are along an axis that the tables do not vary along.
    shared = [axis for axis in (rank - 2, rank - 3) if equal(sizes[axis], 1)]
    if not shared:
        return
    heads = next((axis for axis in shared if not equal(shape(x)[axis], 1)), shared[0])
    order = [*(axis for axis in range(rank - 1) if axis != heads), heads, rank - 1]

    x, end = unwidened(x), after(node, is_cast, is_copy)
    if (whole := _with_the_rest(x, end)) is not None:
        x, end = unwidened(whole), after(only_user(end), is_cast)
    with graph.at(end):
        if dtype(end) == torch.float32:  # the op rounds to the type of x
            x = graph.cast(x, torch.float32)
        rows = [sizes[axis] for axis in order[:-2]]
        tables = [graph.reshape(each, (math.prod(rows), sizes[-1])) for each in (cos, sin)]
        if doubled:
            stop, step = (width, 2) if found.interleaved else (width // 2, 1)
            tables = [graph.call(aten.slice.Tensor, each, 1, 0, stop, step) for each in tables]
        x = graph.permute(x, order)
        positions = None
        if not equal(math.prod(rows), rows[-1]) or not equal(rows[-1], shape(x)[-3]):
            positions = graph.reshape(graph.arange(math.prod(rows), x), rows)
            positions = graph.call(aten.expand.default, positions, list(shape(x)[:-2]))
        x, norm = _without_norm(graph, x)
        norm["interleaved"] = found.interleaved or None
        new = graph.op("rotary", x=x, cos=tables[0], sin=tables[1], positions=positions, **norm)
        graph.replace(end, graph.permute(new, sorted(range(rank), key=order.__getitem__)))


def _factors(node: Any) -> list[tuple[Any, Any]]:
    pairs = either(uncast(node), "mul")
    return [(source(a), source(b)) for a, b in pairs if is_tensor(a) and is_tensor(b)]


def _pieces(node: Any) -> list[Any]:
    found = operands(uncast(node), "cat")
    return list(found[0]) if found and is_last(found[1], node) and len(found[0]) == 2 else []


def _pairs(node: Any) -> tuple[list[Any], bool]:
    """Two tensors that were joined along the last axis, and whether element by element."""
    stack = node if kind(node) == "stack" else origin(uncast(node))
    found = operands(stack, "stack")
    if found and is_last(found[1], stack) and len(found[0]) == 2:
        return list(found[0]), True
    return _pieces(node), False


def _by_whole_heads(node: Node) -> _Rotation | None:
    """x * cos + join(-second, first) * sin"""
    for plain, turned in either(node, "add"):
        for swapped, sin in _factors(turned):
            pieces, interleaved = _pairs(swapped)
            negated = operands(source(pieces[0]), "neg") if pieces else []
            whole = halves(pieces[1], negated[0], interleaved) if negated else None
            for x, cos in _factors(plain) if whole and equal(shape(swapped), shape(whole)) else ():
                repeats = all(_repeats(each, interleaved) for each in (cos, sin))
                if repeats and unwidened(x) is unwidened(whole):
                    return _Rotation(x, cos, sin, interleaved, doubled=True)
    return None


def _by_halves(graph: Graph, node: Node) -> _Rotation | None:
    """join(first * cos - second * sin, second * cos + first * sin)"""
    pieces, interleaved = _pairs(node) if kind(node) != "add" else ([], False)
    left = operands(uncast(pieces[0]), "sub") if pieces else []
    if not left:
        return None
    for (first, cos), (second, sin), (one, other) in product(
        _factors(left[0]), _factors(left[1]), either(uncast(pieces[1]), "add")
    ):
        if (second, cos) not in _factors(one) or (first, sin) not in _factors(other):
            continue
        if whole := halves(first, second, interleaved):
            return _Rotation(whole, cos, sin, interleaved)
        if not interleaved and halves(first, second, interleaved=True):
            return _Rotation(graph.call(aten.cat.default, [first, second], -1), cos, sin, False)
    return None


def _repeats(node: Any, interleaved: bool) -> bool:
    """Whether the two entries of each pair are known to be the same."""
    pieces, by_element = _pairs(node)
    if pieces:
        return pieces[0] is pieces[1] and by_element == interleaved
    if interleaved and kind(twice := origin(node)) == "expand" and equal(shape(twice)[-1], 2):
        return equal(shape(twice.args[0])[-1], 1)
    passes = keeps_rows(node) or is_cast(node) or kind(node) in ("cos", "sin")
    if passes or (kind(node) == "expand" and equal(shape(node)[-1:], shape(node.args[0])[-1:])):
        return _repeats(node.args[0], interleaved)
    scaled = scaling(node)
    return scaled is not None and _repeats(scaled[0], interleaved)


def _with_the_rest(x: Node, end: Node) -> Any:
    """The whole head, if x is its start, and the result is joined to the remainder."""
    pieces, start = _pieces(only_user(end)), columns(x)
    rest = columns(pieces[1]) if pieces and pieces[0] is end else None
    if not start or not rest or kind(only_user(end)) != "cat":
        return None
    whole, _, stop, _ = start
    fits = start[1:] == (0, stop, 1) and rest == (whole, stop, shape(whole)[-1], 1)
    return whole if fits else None


def _without_norm(graph: Graph, x: Node) -> tuple[Node, dict[str, Any]]:
    """What an RMS norm of each head was given, and that norm as keywords."""
    normed = before(x, keeps_rows)
    norm = producer(normed, "rocke.rms_norm")
    found = given(norm) if norm else {}
    if found.keys() - {"offset", "host_device", "codegen"} != {"x", "weight", "eps"}:
        return x, {}
    keywords = {f"norm_{key}": found.get(key) for key in ("weight", "eps", "offset")}
    return graph.replay(x, normed, found["x"]), keywords


def into_cache_writes(graph: Graph) -> None:
    graph.rewrite(partial(_dense_cache, graph), "index_copy_")
    graph.rewrite(partial(_before_write, graph), "rocke.append_attention", "rocke.write_kv")


def _dense_cache(graph: Graph, node: Node) -> None:
    """Two writes along the keys of caches [batch, heads, keys, dim]. A sequence is a page."""
    places = arguments(node)["index"]
    writes = sorted(each for each in places.users if kind(each) == "index_copy_")
    if len(writes) != 2 or node is not writes[1] or len(shape(node)) != 4:
        return
    (k_cache, k_axis, _, k), (v_cache, v_axis, _, v) = (arguments(n).values() for n in writes)
    if (k_axis, v_axis) != (2, 2) or not equal(shape(k_cache)[:-1], shape(v_cache)[:-1]):
        return
    if is_read_between(k_cache, *writes):
        return
    batch, heads, keys, _ = shape(k_cache)
    starts = graph.call(aten.mul.Tensor, graph.reshape(graph.arange(batch, k), (batch, 1)), keys)
    inside = graph.call(
        aten.bitwise_and.Tensor,
        graph.call(aten.ge.Scalar, places, 0),
        graph.call(aten.lt.Scalar, places, keys),
    )
    slots = graph.call(
        aten.where.ScalarOther, inside, graph.call(aten.add.Tensor, starts, places), -1
    )
    tokens = batch * shape(k)[2]

    def by_token(x: Node) -> Node:
        return graph.reshape(graph.permute(x, (0, 2, 1, 3)), (tokens, heads, shape(x)[-1]))

    def paged(cache: Node) -> Node:
        return graph.call(aten.transpose.int, cache, 1, 2)

    graph.op(
        "write_kv",
        k=by_token(k),
        v=by_token(v),
        k_cache=paged(k_cache),
        v_cache=paged(v_cache),
        slots=graph.reshape(slots, (tokens,)),
    )
    for write in writes:
        # What reads the cache from here on reads it after this write, as before.
        write.replace_all_uses_with(write.args[0])
        graph.erase(write)


def _before_write(graph: Graph, node: Node) -> None:
    taken = given(node)
    if taken.keys() & {"cos", "q_norm", "k_norm"}:
        return
    k, of_k = _unprepared(graph, taken["k"])
    if not of_k:
        return
    alone = "q" not in taken
    q = _rotated_alike(of_k, origin(taken["k"]), node) if alone else taken["q"]
    found = {"k": k, "k_norm": of_k.pop("norm_weight", None)}
    if q is not None:
        flat = graph.reshape(q, (shape(k)[0], *shape(q)[-2:]))
        found["q"], of_q = _unprepared(graph, flat)
        found["q_norm"] = of_q.pop("norm_weight", None)
        if of_q != of_k:
            return
    new = graph.changed(node, **found, **of_k)
    for user in list(node.users):
        user.replace_input_with(node, new)
    if alone and q is not None:
        graph.replace(q, new)
    if not node._erased:
        graph.erase(node)


def _unprepared(graph: Graph, x: Node) -> tuple[Node, dict[str, Any]]:
    """Heads [tokens, heads, dim] before their norm and rotation, and those as keywords."""
    rotary = origin(x)
    if kind(rotary) != "rocke.rotary" or not equal(shape(rotary)[-2:], shape(x)[-2:]):
        x, found = _without_norm(graph, x)
        return x, {key: each for key, each in found.items() if each is not None}
    found = given(rotary)
    if found.keys() & {"config", "host_device"}:
        return x, {}
    tokens = shape(rotary)[:-2]
    positions = found.get("positions") or graph.arange(tokens[-1], x)
    if not equal(math.prod(shape(positions)), shape(x)[0]):
        positions = graph.call(aten.expand.default, positions, list(tokens))
    found["positions"] = graph.reshape(positions, shape(x)[:1])
    return graph.reshape(found.pop("x"), shape(x)), found


def _rotated_alike(how: dict[str, Any], k: Node, write: Node) -> Any:
    """The queries that go with these keys, if the write comes before any use of them."""
    users = how["cos"].users if "cos" in how else ()
    for each in (n for n in users if kind(n) == "rocke.rotary" and n is not k and n < write):
        last = after(each, keeps_rows)
        alike = equal(shape(each)[:-2], shape(k)[:-2]) and equal(shape(each)[-1], shape(k)[-1])
        if alike and dtype(each) == dtype(k) and all(write < user for user in last.users):
            # Its views follow the write, which now gives it.
            while last is not each:
                write.append(last)
                last = last.args[0]
            return each
    return None
