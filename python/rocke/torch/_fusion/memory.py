"""What a pattern must not disturb: memory that is written, and layouts that something depends on.

Patterns treat nodes as values. They read an operand later than the graph did, and give results
other strides. So a node that reads memory which is written later is marked opaque, and a fence
follows each tensor that is written, returned, or read by its strides. No pattern sees through a
fence, and at the end it restores the layout that the tensor had. An op that was traced for one
layout gets that layout back too.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from rocke.torch._fusion.nodes import arguments, checkpointed, dtype, is_tensor, name_of, value

aten = torch.ops.aten
_READ_BY_STRIDES = ("as_strided", "view_as_", "sym_stride", "sym_storage", "_reshape_alias")
_UNSAFE_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# Their callers make the operands contiguous, of which a trace shows nothing if they were already.
_NEED_LAYOUTS = (
    "native_group_norm", "_scaled_", "_flash_", "_efficient_", "_grouped_mm", "_int_mm", "_weight_",
    "_cdist", "_pdist", "_embedding_bag", "_thnn_", "_cudnn_", "cudnn_", "miopen_", "mkldnn_",
)  # fmt: skip


def isolate(graph: fx.Graph, training: bool) -> None:
    """In training, an op may keep its result for the backward pass, so writes go to a copy."""
    owners: dict[StorageWeakRef, Node] = {}
    for node in graph.find_nodes(op="placeholder"):
        if is_tensor(node) and _is_plain(node):
            storage = StorageWeakRef(value(node).untyped_storage())
            node.meta["owner"] = owners.setdefault(storage, node)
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
        overtaken = any(write and node < write for write in writes)
        node.meta["opaque"] = overtaken or _is_given_its_result(node) or not _is_plain(node)
        node.meta["written"] = _base(node) in last_write
        if _needs_layouts(node):
            operands: list[Node] = []
            map_arg((node.args, node.kwargs), operands.append)
            node.meta["operands"] = list(map(value, operands))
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
                output.replace_input_with(node, _fence(node, value(node)))
    for base in sorted(filter(_is_computed, fenced)):
        with graph.inserting_after(base):
            copies = base in by_strides or (training and base in last_write)
            fence = _fence(base, value(base), copies)
        base.replace_all_uses_with(fence, partial(is_not, fence))
        if "empty_strided" in name_of(base):  # it may have gaps, and no pattern replaces it
            del fence.meta["fence"]


def restore_layouts(graph: fx.Graph) -> None:
    for node in [each for each in graph.nodes if "operands" in each.meta]:
        with graph.inserting_before(node):
            restored = partial(_as_traced, iter(node.meta.pop("operands")))
            node.args, node.kwargs = map_arg((node.args, node.kwargs), restored)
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
        node.target.is_view or name_of(node) in _UNSAFE_VIEWS
    )


def is_read_between(memory: Node, first: Node, last: Node) -> bool:
    """Whether a node after `first`, up to and with `last`, takes a view of that tensor."""
    while first is not last:
        first = first.next
        if _base(memory) in map(_base, first.all_input_nodes):
            return True
    return False


def _fence(node: Node, known: torch.Tensor, copies: bool = False) -> Node:
    fence = node.graph.call_function(aten.alias.default, (node,))
    order = _dense_order(known) or list(range(known.ndim))
    fence.meta |= {"val": known, "opaque": True, "fence": (order, copies)}
    fence.meta["written"] = node.meta.get("written")
    return fence


def _as_traced(operands: Iterator[Any], node: Node) -> Node:
    known = next(operands)
    if not _is_computed(_base(node)) or not is_tensor(node) or node.meta.get("written"):
        return node
    return node if _dense_order(known) is None else _fence(node, known)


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


def _needs_layouts(node: Node) -> bool:
    """Another library's op may assume whatever it was given in the trace."""
    name = name_of(node)
    return name.startswith(_NEED_LAYOUTS) or ("." in name and not name.startswith("rocke."))


def _is_given_its_result(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    is_out = any(each.is_out for each in node.target._schema.arguments)
    return is_out or node.target._overloadname == "into"


def _reads_strides(node: Node) -> bool:
    name = name_of(node)
    return _is_foreign(node) or name.startswith(_READ_BY_STRIDES) or node.target is aten.view.dtype


def _written(node: Node) -> Iterator[Node]:
    if _is_foreign(node) and not checkpointed(node):  # Dynamo lets no checkpoint write its inputs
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
    owner: Node = node.meta.get("owner", node)  # inputs may be views of one another
    return owner


def _returns(node: Node) -> list[torch._C.Argument]:
    return list(node.target._schema.returns) if isinstance(node.target, OpOverload) else []


def _pure_form(op: OpOverload) -> OpOverload | None:
    def parameters(each: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in each._schema.arguments]

    packet = getattr(aten, op.overloadpacket.__name__[:-1], None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((each for each in forms if parameters(each) == parameters(op)), None)


def _write_out_of_place(node: Node) -> None:
    """Turns `x += y` into `x + y`, where nothing else can see x afterwards."""
    name = name_of(node)
    if not name.endswith("_") or "." in name or name == "copy_":
        return
    if {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & {*node.target.tags}:
        return
    x, pure = node.args[0], _pure_form(node.target)
    if pure is None or not is_tensor(x) or not _is_computed(_base(x)) or not _is_plain(node):
        return
    args, keywords = map_arg((node.args, node.kwargs), value)
    with enable_python_dispatcher(), torch.no_grad():
        if pure(*args, **keywords).dtype != dtype(x):
            return
    step, seen = node, x
    while all(u is step or (u < node and _base(u) is not _base(x)) for u in seen.users):
        if seen is _base(x):
            node.target = pure
            return
        step, seen = seen, seen.args[0]
