"""What a pattern must not disturb: memory that is written, and layouts that something depends on.

Patterns treat nodes as values. They read an operand later than the graph did, and give results
other strides. So a node that reads memory which is written later is marked opaque, and a fence
follows each tensor that is written, returned, or read by its strides. No pattern sees through a
fence, and at the end it restores the layout that the tensor had.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from operator import is_not

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from rocke.torch._fusion.nodes import arguments, dtype, is_tensor, name_of, value

aten = torch.ops.aten
_READ_BY_STRIDES = ("as_strided", "view_as_", "sym_stride", "sym_storage", "_reshape_alias")


def isolate(graph: fx.Graph) -> None:
    for node in graph.nodes:
        _write_out_of_place(node)
    last_write: dict[Node, Node] = {}
    by_strides: set[Node] = set()
    for node in graph.nodes:
        last_write |= dict.fromkeys(map(_base, _written(node)), node)
        if _reads_strides(node):
            by_strides.update(map(_base, filter(is_tensor, node.all_input_nodes)))
    for node in graph.nodes:
        writes = [last_write.get(_base(each)) for each in node.all_input_nodes]
        if any(write and node < write for write in writes) or not _is_plain(node):
            node.meta["opaque"] = True
        # A view of such memory must stay a view. Any other may have to copy.
        is_free = _base(node) not in last_write and _base(node) not in by_strides
        if is_free and node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default

    output = graph.output_node()
    returned = [each for each in output.all_input_nodes if is_tensor(each)]
    sharing = Counter(map(_base, returned))
    fenced = {*last_write, *by_strides, *(base for base in sharing if sharing[base] > 1)}
    alone = [n for n in returned if _base(n) not in fenced and _is_computed(_base(n))]
    for node in alone:
        if _dense_order(value(node)) is not None:
            with graph.inserting_before(output):
                output.replace_input_with(node, _fence(node, copies=False))
    for base in sorted(filter(_is_computed, fenced)):
        with graph.inserting_after(base):
            fence = _fence(base, copies=base in by_strides)
        base.replace_all_uses_with(fence, partial(is_not, fence))


def restore_layouts(graph: fx.Graph) -> None:
    for fence in [node for node in graph.nodes if "fence" in node.meta]:
        (order, copies), known, x = fence.meta["fence"], value(fence), fence.args[0]
        permutes = order != sorted(order)
        with graph.inserting_before(fence):
            if permutes:
                x = graph.call_function(aten.permute.default, (x, order))
            dense = {"memory_format": torch.contiguous_format}
            x = graph.call_function(
                (aten.clone if copies else aten.contiguous).default, (x,), dense
            )
            if permutes:
                x.meta["val"] = x.args[0].meta["val"] = known.permute(order)
                back = sorted(range(len(order)), key=order.__getitem__)
                x = graph.call_function(aten.permute.default, (x, back))
        x.meta["val"] = known
        fence.replace_all_uses_with(x)
        graph.erase_node(fence)


def is_view(node: Node) -> bool:
    if name_of(node) == "getitem":
        return is_view(node.args[0])
    return isinstance(node.target, OpOverload) and (
        node.target.is_view or name_of(node) in ("_unsafe_view", "unsafe_split")
    )


def _fence(node: Node, copies: bool) -> Node:
    fence, known = node.graph.call_function(aten.alias.default, (node,)), value(node)
    order = _dense_order(known) or list(range(known.ndim))
    fence.meta |= {"val": known, "opaque": True, "fence": (order, copies)}
    return fence


def _dense_order(tensor: torch.Tensor) -> list[int] | None:
    """Its axes from the outermost in memory, if it has no gaps or repeats at the present sizes."""
    sizes, strides = (
        [each if type(each) is int else each.node.hint for each in numbers]
        for numbers in (tensor.shape, tensor.stride())
    )
    if None in sizes or None in strides:
        return None
    like = torch.empty_strided(sizes, strides, device="meta")
    axes = list(range(len(sizes)))
    orders = (axes, sorted(axes, key=lambda axis: -strides[axis]))
    return next((order for order in orders if like.permute(order).is_contiguous()), None)


def _is_computed(node: Node) -> bool:
    known = value(node)
    return node.op == "call_function" and is_tensor(node) and known.layout == torch.strided


def _is_plain(node: Node) -> bool:
    """Whether its tensors are ordinary ones, with sizes that do not depend on data."""
    for known in tree_leaves([value(each) for each in (node, *node.all_input_nodes)]):
        if isinstance(known, torch.Tensor):
            if type(known) is not FakeTensor or known.layout != torch.strided:
                return False
            if known._has_symbolic_sizes_strides and free_unbacked_symbols(known):
                return False
    return True


def _is_foreign(node: Node) -> bool:
    """A branch, a loop or a user's Triton kernel, which may do anything with its tensors."""
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _reads_strides(node: Node) -> bool:
    name = name_of(node)
    return _is_foreign(node) or name.startswith(_READ_BY_STRIDES) or node.target is aten.view.dtype


def _written(node: Node) -> Iterator[Node]:
    if _is_foreign(node):
        yield from filter(is_tensor, node.all_input_nodes)
    elif isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
        for each, given in zip(node.target._schema.arguments, arguments(node).values()):
            if each.alias_info and each.alias_info.is_write:
                yield from (leaf for leaf in tree_leaves(given) if isinstance(leaf, Node))


def _base(node: Node) -> Node:
    """The node that made its memory."""
    while node.op == "call_function":
        if is_view(node):
            node = node.args[0]
        elif any(each.alias_info for each in _returns(node)) and is_tensor(node):
            node = next(_written(node), node.args[0])
        else:
            break
    return node


def _returns(node: Node) -> list[torch._C.Argument]:
    return list(node.target._schema.returns) if isinstance(node.target, OpOverload) else []


def _write_out_of_place(node: Node) -> None:
    """Turns `x += y` into `x + y`, where nothing else can see x afterwards."""
    name = name_of(node)
    if not name.endswith("_") or "." in name or name == "copy_":
        return
    pure = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
    if pure is None or {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & {
        *node.target.tags
    }:
        return
    x, others = node.args[0], filter(is_tensor, node.all_input_nodes[1:])
    if not is_tensor(x) or not _is_computed(_base(x)):
        return
    if torch.Tag.pointwise in pure.tags and any(
        torch.result_type(value(x), value(each)) != dtype(x) for each in others
    ):
        return
    step, seen = node, x
    while all(u is step or (u < node and _base(u) is not _base(x)) for u in seen.users):
        if seen is _base(x):
            node.target = pure
            return
        step, seen = seen, seen.args[0]
