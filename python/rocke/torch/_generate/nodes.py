"""Questions about the nodes of a traced graph. `traced` is the prime number of its tokens."""

from collections.abc import Iterable

from torch import Tensor
from torch.fx import Node

from rocke.torch._fusion.memory import is_view
from rocke.torch._fusion.nodes import arguments


def tensors_of(node: Node) -> list[Tensor]:
    """The fake tensors that it gave."""
    value = node.meta.get("val")
    values = value if isinstance(value, (tuple, list)) else [value]
    return [each for each in values if isinstance(each, Tensor)]


def token_axes(tensor: Tensor, traced: int) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size and size % traced == 0]


def has_tokens(node: Node, traced: int) -> bool:
    return any(token_axes(each, traced) for each in tensors_of(node))


def storages_of(node: Node) -> set[int]:
    return {each.untyped_storage()._cdata for each in tensors_of(node)}


def is_mutable(node: Node) -> bool:
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def written_storages(nodes: Iterable[Node]) -> set[int]:
    written: set[int] = set()
    for node in reversed(list(nodes)):
        # After fusion, a view's fake value may no longer share the storage of its source's.
        if is_view(node) and storages_of(node) & written:
            written |= storages_of(node.args[0])
        if is_mutable(node):
            given = arguments(node)
            for each in node.target._schema.arguments:
                if each.is_write and isinstance(given[each.name], Node):
                    written |= storages_of(given[each.name])
    return written
