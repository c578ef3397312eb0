"""What one node is, and what it is a view of. None of this depends on strides."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from rocke.torch._activations import FLOATS as FLOATS

_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "detach", "clone"}
PERMUTES = {"t", "transpose", "permute"}
# These only reshape, if they keep the number of elements.
_SELECTIONS = {"expand", "slice", "select"}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}


def kind(node: Any) -> str:
    """Such as "mul" for any aten.mul, or "rocke.gemm". It is "" if no pattern may take the node."""
    if not isinstance(node, Node) or node.meta.get("opaque"):
        return ""
    return name_of(node)


def name_of(node: Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target._schema.name.removeprefix("aten::").replace("::", "."))
    return "getitem" if node.target is operator.getitem else ""


def checkpointed(node: Node) -> Any:
    """The graph module that the node runs under activation checkpointing, if it runs one."""
    if getattr(node.target, "__name__", "") != "tag_activation_checkpoint":
        return None
    return getattr(node.graph.owning_module, node.args[0].target)


def arguments(node: Node) -> dict[str, Any]:
    """By name, in the order of the op's schema, with their defaults."""
    found = {each.name: each.default_value for each in node.target._schema.arguments}
    return found | dict(zip(found, node.args)) | dict(node.kwargs)


def given(node: Node) -> dict[str, Any]:
    """The arguments that are not None, less an alpha that does nothing."""
    found = {name: value for name, value in arguments(node).items() if value is not None}
    if found.get("alpha") == 1 and is_tensor(found.get("a")) and dtype(found["a"]) in FLOATS:
        del found["alpha"]
    return found


def operands(node: Any, *kinds: str) -> list[Any]:
    """The node's arguments in order, if it is of one of these kinds. Else none."""
    if kind(node) not in kinds:
        return []
    found = arguments(node)
    scaled = kind(node) in ("add", "sub", "rsub") and found["alpha"] != 1
    return [] if scaled or found.get("rounding_mode") else list(found.values())


def either(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The two operands of an op that commutes, in both orders."""
    found = operands(node, name)
    return [(found[0], found[1]), (found[1], found[0])] if found else []


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), torch.Tensor)


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def dtype(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are equal at all values of their symbols."""
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(equal, a, b))
    return bool(a == b if type(a) is type(b) is int else statically_known_true(a == b))


def is_last(axis: Any, node: Node) -> bool:
    """Whether an axis, or a list of one, is the node's last."""
    axes = list(axis) if isinstance(axis, (tuple, list)) else [axis]
    return axes in ([-1], [len(shape(node)) - 1])


def number(node: Any) -> float | None:
    """The number that an argument is, or that fills a tensor. A symbolic float gets a guard."""
    node = uncast(node)
    known = value(node)
    if isinstance(known, (int, float)):
        return known
    if isinstance(known, torch.SymFloat):
        return None if known.node.hint is None else float(guard_scalar(known))
    name = kind(node).removeprefix("new_").removesuffix("_like")
    if name in ("zeros", "ones"):
        return int(name == "ones")
    if name in ("full", "scalar_tensor"):
        fill = number(arguments(node)["fill_value" if name == "full" else "s"])
        if fill is None or dtype(node).is_floating_point:
            return fill
        return int(bool(fill) if dtype(node) == torch.bool else fill)
    if name == "lift_fresh_copy" and not shape(node):
        constant: Any = getattr(node.graph.owning_module, str(node.args[0].target), None)
        if type(constant) is torch.Tensor and constant.is_cpu and not constant.is_complex():
            with torch.utils._python_dispatch._disable_current_modes():
                return float(constant)
    return None


def scaling(node: Any) -> tuple[Any, float] | None:
    """(x, factor), if the node is x times or over a finite number other than 0."""
    divided = operands(node, "div")
    for x, by in [(divided[0], divided[1])] if divided else either(node, "mul"):
        factor = number(by)
        if factor and math.isfinite(factor) and is_tensor(x) and equal(shape(x), shape(node)):
            return x, 1 / factor if divided else float(factor)
    return None


def only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_cast(node: Any) -> bool:
    """From one of the floats that the kernels take to another, on one device."""
    if kind(node) != "_to_copy":
        return False
    before, after = value(node.args[0]), value(node)
    return {before.dtype, after.dtype} <= {*FLOATS} and bool(before.device == after.device)


def is_reshape(node: Any) -> bool:
    """Whether it has its first operand's elements, in the same order."""
    name = kind(node)
    if name in _RESHAPES:
        return dtype(node) is dtype(node.args[0])
    if name in PERMUTES:
        long = [axis for axis in _order(node) if not equal(shape(node.args[0])[axis], 1)]
        return long == sorted(long)
    if name in _SELECTIONS:
        return equal(value(node).numel(), value(node.args[0]).numel())
    return is_cast(node) and dtype(node) is dtype(node.args[0])


def is_copy(node: Any) -> bool:
    return is_reshape(node) and equal(shape(node), shape(node.args[0]))


def keeps_rows(node: Any) -> bool:
    """Whether it only moves whole rows of its first operand."""
    if kind(node) in PERMUTES:
        return is_last(_order(node)[-1:], node)
    return is_reshape(node) and equal(shape(node)[-1:], shape(node.args[0])[-1:])


def regroups_rows(node: Any) -> bool:
    """Whether it has its first operand's rows, in the same order."""
    return is_reshape(node) and keeps_rows(node)


def before(node: Any, *tests: Callable[[Any], bool]) -> Any:
    """The node itself, or the first before it that passes none of these tests."""
    while any(test(node) for test in tests):
        node = node.args[0]
    return node


def after(node: Node, *tests: Callable[[Any], bool]) -> Node:
    """The last of the sole users that each pass one of these tests."""
    while (user := only_user(node)) and any(test(user) for test in tests):
        node = user
    return node


def source(node: Any) -> Any:
    return before(node, is_copy)


def uncast(node: Any) -> Any:
    """What it is, but for copies and for casts between floats."""
    return before(node, is_copy, is_cast)


def unwidened(node: Any) -> Any:
    """What it is, but for copies and for casts that lose nothing."""
    return before(node, is_copy, lambda each: is_cast(each) and dtype(each) == torch.float32)


def same_elements(node: Node) -> Iterator[Node]:
    """It, and each node before it with the same elements in the same order."""
    order = list(range(len(_long(shape(node)))))  # where its axes are, among the long ones
    while True:
        if in_order := order == sorted(order):
            yield node
        if kind(node) in PERMUTES:
            long = [a for a in _order(node) if not equal(shape(node.args[0])[a], 1)]
            order = [sorted(long).index(long[axis]) for axis in order]
        elif not is_reshape(node):
            return
        elif in_order:
            order = list(range(len(_long(shape(node.args[0])))))
        elif not equal(_long(shape(node)), _long(shape(node.args[0]))):
            return
        node = node.args[0]


def origin(node: Node) -> Node:
    return list(same_elements(node))[-1]


def columns(node: Any) -> tuple[Any, Any, Any, Any] | None:
    """(x, start, stop, step), if the node is x[..., start:stop:step] with plain numbers."""
    node = source(node)
    if found := operands(node, "slice"):
        whole, axis, start, stop, step = found
        size = shape(whole)[-1]
        start, stop = value(start), value(stop)
        if is_last(axis, whole) and all(type(n) in (int, type(None)) for n in (start, stop, size)):
            return source(whole), *slice(start, stop, step).indices(size)
    elif kind(node) == "getitem" and (found := operands(node.args[0], *_SPLITS)):
        sizes = [piece.shape[-1] for piece in value(node.args[0])]
        if is_last(found[2], found[0]) and all(type(size) is int for size in sizes):
            start = sum(sizes[: node.args[1]])
            return source(found[0]), start, start + sizes[node.args[1]], 1
    return None


def halves(first: Any, second: Any, interleaved: bool = False) -> Node | None:
    """The node of which these are the two halves along the last axis, or the two of each pair."""
    if not ((one := columns(first)) and (other := columns(second))) or one[0] is not other[0]:
        return None
    size = shape(one[0])[-1]
    wanted = (0, size, 2, 1, size, 2) if interleaved else (0, size // 2, 1, size // 2, size, 1)
    return one[0] if size % 2 == 0 and (*one[1:], *other[1:]) == wanted else None


def result(node: Node, index: int = 0) -> Any:
    """The node that takes one result of an op with several, if any does."""
    return next((user for user in node.users if user.args[1:] == (index,)), None)


def producer(node: Any, name: str) -> Any:
    """The op of this kind whose only result, or first, the node is."""
    if kind(node) == "getitem" and node.args[1] == 0:
        node = node.args[0]
    return node if kind(node) == name else None


def _order(node: Node) -> list[int]:
    """Of a permutation: for each of its axes, which of its operand's that is."""
    rank = len(shape(node))
    order = list(range(rank))
    if kind(node) == "permute":
        return [axis % rank for axis in node.args[1]]
    if kind(node) == "transpose" and rank:
        one, other = node.args[1:]
        order[one], order[other] = order[other], order[one]
        return order
    return order[::-1]


def _long(sizes: Sequence[Any]) -> list[Any]:
    return [size for size in sizes if not equal(size, 1)]
