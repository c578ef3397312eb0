"""Questions about the nodes of a traced graph. `traced` is the prime number of its tokens."""

from collections.abc import Iterable
from operator import getitem
from typing import Any

from torch import Tensor
from torch.fx import Node


def name_of(node: Node) -> str:
    """Such as "aten::mm". It is empty for what is no operator."""
    schema = getattr(node.target, "_schema", None)
    return "" if schema is None else str(schema.name)


def arguments_of(node: Node) -> dict[str, Any]:
    """All of an operator's arguments by name, with their defaults."""
    declared = node.target._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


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


def is_view(node: Node) -> bool:
    if node.target is getitem:
        return is_view(node.args[0])
    return name_of(node) == "aten::_unsafe_view" or getattr(node.target, "is_view", False)


def written_storages(nodes: Iterable[Node]) -> set[int]:
    written: set[int] = set()
    for node in reversed(list(nodes)):
        # After fusion, a view's fake value may no longer share the storage of its source's.
        if is_view(node) and storages_of(node) & written:
            written |= storages_of(node.args[0])
        if name_of(node) and node.target._schema.is_mutable:
            given = arguments_of(node)
            for each in node.target._schema.arguments:
                if each.is_write and isinstance(given[each.name], Node):
                    written |= storages_of(given[each.name])
    return written
