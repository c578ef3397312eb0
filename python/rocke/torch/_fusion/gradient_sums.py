"""A pass over the backward graph, which adds a gradient in the kernel that makes another.

Autograd sums the gradients of a value that has several uses, such as the input of a residual block.
"""

from functools import cache
from pathlib import Path

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Node

from rocke.torch._fusion.nodes import (
    FLOATS,
    before,
    dtype,
    either,
    equal,
    given,
    is_tensor,
    kind,
    only_user,
    shape,
    value,
)

aten = torch.ops.aten
# The argument that each op adds to its first result.
_ADDENDS = {
    "rocke.embedding_backward": "dresidual",
    "rocke.gemm": "residual",
    "rocke.rms_norm_backward": "dresidual",
    "rocke.layer_norm_backward": "dresidual",
}
_AFTER_ADDEND = {"epilogue", "scale_out", "divisor"}


class GradientSums(CustomGraphPass):  # type: ignore[misc]
    """For a graph as AOTAutograd gives it, in which only the last nodes write to anything."""

    def __call__(self, graph: fx.Graph) -> None:
        for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
            for made, other in either(total, "add"):
                if _add_within(total, made, other):
                    break
        graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        """Inductor's caches hold traced formulas too, so they must not outlive any of them."""
        return _hash_of_sources()


@cache
def _hash_of_sources() -> bytes:
    files = sorted(map(str, Path(__file__).parents[1].rglob("*.py")))
    return bytes(get_hash_for_files(tuple(files)))


def _add_within(total: Node, made: Node, other: Node) -> bool:
    if made is other or not all(
        is_tensor(each) and _is_like(each, total) for each in (made, other)
    ):
        return False
    first = before(made, lambda each: kind(each) in ("view", "reshape") and only_user(each))
    node = first.args[0] if kind(first) == "getitem" and first.args[1] == 0 else first
    port = _ADDENDS.get(kind(node))
    if port is None or not only_user(first) or given(node).keys() & {port, *_AFTER_ADDEND}:
        return False
    if not (other < node and _is_plain_matrix(first) and value(total).is_contiguous()):
        return False
    factor = None
    if kind(node) == "rocke.embedding_backward":
        other, factor = _without_factor(other)
    with total.graph.inserting_before(node):
        sizes = [size if type(size) is int else -1 for size in shape(first)]
        addend = total.graph.call_function(aten.reshape.default, (other, sizes))
    addend.meta["val"] = value(other).reshape(shape(first))
    names = [each.name for each in node.target._schema.arguments]
    for name, each in {port: addend, **({"factor": factor} if factor else {})}.items():
        if names.index(name) < len(node.args):
            node.update_arg(names.index(name), each)
        else:
            node.update_kwarg(name, each)
    node.meta.pop("eager_input_vals", None)  # Inductor's record of the old arguments' strides
    total.replace_all_uses_with(made)
    total.graph.erase_node(total)
    return True


def _without_factor(node: Node) -> tuple[Node, Node | None]:
    """A tied head's gradient is known from the forward pass, but for the loss's own gradient."""

    def is_conversion(each: Node) -> bool:
        converts = kind(each) in ("_to_copy", "prims.convert_element_type")
        return converts and {dtype(each), dtype(each.args[0])} <= {*FLOATS}

    for x, factor in either(before(node, is_conversion), "mul"):
        if is_tensor(x) and is_tensor(factor) and not shape(factor):
            x = before(x, lambda each: is_conversion(each) and dtype(each) == torch.float32)
            here = {value(x).device, value(factor).device} == {value(node).device}
            if here and dtype(factor) == torch.float32 and dtype(x) in FLOATS:
                return x, factor
    return node, None


def _is_like(node: Node, total: Node) -> bool:
    return dtype(node) == dtype(total) and equal(shape(node), shape(total))


def _is_plain_matrix(node: Node) -> bool:
    """Dense, and with at most one symbolic size, so that `reshape` can work that out."""
    symbolic = sum(type(size) is not int for size in shape(node))
    return symbolic <= 1 and bool(value(node).is_contiguous())
