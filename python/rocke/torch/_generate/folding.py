"""Finds what a step need not compute: values of the weights alone, or of those and the positions.

The first kind is kept as it is. The second is computed for every position, and a step looks up its
tokens' rows. A rotation reads such a table by itself, so its cosines and sines cost no launch.
"""

from dataclasses import dataclass, field
from enum import IntEnum

import torch
from torch.fx import Graph, Node

from rocke.torch._fusion.memory import is_view
from rocke.torch._fusion.nodes import arguments, name_of
from rocke.torch._generate.nodes import (
    has_tokens,
    is_mutable,
    storages_of,
    tensors_of,
    token_axes,
    written_storages,
)

aten = torch.ops.aten
_LARGEST_CONSTANT = 2**16  # elements; a larger one would be a second copy of a weight
_LOOKUPS = ("rocke.embedding", "index", "index_select", "gather")


class Needs(IntEnum):
    NOTHING = 0
    WEIGHTS = 1
    POSITIONS = 2
    TOKENS = 3


@dataclass
class Folded:
    needs: dict[Node, Needs] = field(default_factory=dict)
    whole: set[Node] = field(default_factory=set)  # tables that their users take as they are
    learned_positions: int | None = None  # the rows of the shortest table that positions index

    def is_kept(self, node: Node) -> bool:
        """Whether a step is given its value, or the table of it."""
        computed = node.op == "call_function" and not is_view(node)
        return node in self.whole or (
            computed and self.needs.get(node, Needs.TOKENS) < Needs.TOKENS
        )


def fold(graph: Graph, given: dict[Node, Needs], positions: Node, traced: int) -> Folded:
    folded = Folded(dict(given))
    written = written_storages(graph.nodes)
    first: dict[str, Node] = {}
    for node in list(graph.nodes):
        if node in given:
            continue
        needs = folded.needs[node] = _needs(node, folded, written, traced)
        # Every layer takes the same views of the cosines, which must not become a table each.
        if needs < Needs.TOKENS:
            twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)
    tables: dict[Node, Node] = {}
    for node in list(graph.nodes):
        if name_of(node) in ("rocke.append_attention", "rocke.rotary"):
            _rotate_by_tables(node, folded, tables, positions, traced)
    return folded


def _needs(node: Node, folded: Folded, written: set[int], traced: int) -> Needs:
    if node.op != "call_function" or storages_of(node) & written:
        return Needs.TOKENS
    inputs = [folded.needs[each] for each in node.all_input_nodes]
    needs = max(inputs, default=Needs.NOTHING)
    if needs == Needs.POSITIONS and name_of(node) in _LOOKUPS:  # the model's own table
        source = node.all_input_nodes[0]
        if folded.needs[source] < Needs.POSITIONS:
            given = arguments(node)
            indices = given["indices"] if name_of(node) == "index" else ()
            axis = next((i for i, each in enumerate(indices) if each), given.get("dim", 0))
            rows = tensors_of(source)[0].shape[axis]
            folded.learned_positions = min(rows, folded.learned_positions or rows)
            return Needs.TOKENS
    if is_view(node) and not (needs < Needs.POSITIONS and has_tokens(node, traced)):
        return needs
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or is_mutable(node):
        return Needs.TOKENS
    if needs < Needs.POSITIONS:
        small = value.numel() <= _LARGEST_CONSTANT and not has_tokens(node, traced)
        return needs if small else Needs.TOKENS
    return (
        needs if [value.shape[a] for a in token_axes(value, traced)] == [traced] else Needs.TOKENS
    )


def _rotate_by_tables(
    node: Node, folded: Folded, tables: dict[Node, Node], positions: Node, traced: int
) -> None:
    given = arguments(node)
    rows, angles = given.get("positions"), [given["cos"], given["sin"]]
    if any(folded.needs.get(each) != Needs.POSITIONS for each in angles):
        return
    if any(tensors_of(each)[0].shape[:-1] != (traced,) for each in angles):
        return
    if "x" in given:  # where a token's row is by default its index
        leading = tensors_of(given["x"])[0].shape[:-2]
        if rows is not None or leading[-1] != traced or leading.numel() != traced:
            return
        with node.graph.inserting_before(node):
            given["positions"] = node.graph.call_function(
                aten.view.default, (positions, [*leading])
            )
        given["positions"].meta["val"] = positions.meta["val"].view(leading)
    elif rows is not None and name_of(rows) == "arange" and rows.args == (traced,):
        given["positions"] = None  # attention knows each token's place in its sequence
    else:
        return
    for name, each in zip(("cos", "sin"), angles):
        if each not in tables:
            with node.graph.inserting_after(each):
                tables[each] = node.graph.call_function(aten.alias.default, (each,))
            tables[each].meta["val"] = each.meta["val"]
            folded.whole.add(tables[each])
        given[name] = tables[each]
    node.args, node.kwargs = (), {name: each for name, each in given.items() if each is not None}
