"""Runs a model's traced graph at any number of tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from rocke.torch._fusion.nodes import arguments, name_of
from rocke.torch._generate.folding import Needs, fold
from rocke.torch._generate.nodes import (
    has_tokens,
    is_mutable,
    storages_of,
    tensors_of,
    token_axes,
    written_storages,
)
from rocke.torch._generate.recurrent import RECURRENT, run_with_state, state_form
from rocke.torch._generate.tokenwise import SIZES, is_stateful

Values = dict[Node, Any]


class Inputs(NamedTuple):
    """Of a step: Tensors, or the graph's nodes for them."""

    ids: Any  # [tokens]
    positions: Any  # [tokens]
    table: Any  # [sequences, pages]
    starts: Any  # [sequences + 1]
    lengths: Any  # [sequences]


@dataclass(frozen=True)
class Memory:
    """The tensors that last from step to step."""

    weights: Sequence[Tensor]
    folded: Sequence[Tensor]
    caches: Sequence[Tensor]
    states: Sequence[Tensor]


class Program:
    def __init__(
        self,
        graph: Graph,
        traced: int,
        inputs: Inputs,
        weights: list[Node],
        caches: list[Node],
        constants: Values,
    ) -> None:
        self._traced, self._inputs, self._weights, self._caches = traced, inputs, weights, caches
        given = dict.fromkeys([*inputs, *caches], Needs.TOKENS)
        given |= dict.fromkeys([*weights, *constants], Needs.WEIGHTS)
        for node in constants:  # a literal, as opposed to a tensor that the model holds somewhere
            if all(name_of(user) == "lift_fresh_copy" for user in node.users):
                given[node] = Needs.NOTHING
        folded = fold(graph, given | {inputs.positions: Needs.POSITIONS}, inputs.positions, traced)
        self.learned_positions = folded.learned_positions

        nodes = [node for node in graph.nodes if node.op == "call_function"]
        self._logits: Node = graph.output_node().all_input_nodes[0]
        effects = [node for node in nodes if is_mutable(node)]
        self._body = _needed(nodes, [self._logits, *effects], folded.is_kept)
        self._kept = dict.fromkeys(filter(folded.is_kept, self._body))
        self.has_folded = bool(self._kept)
        self._looked_up = {n for n in self._kept if folded.needs.get(n) == Needs.POSITIONS}
        # What needs nothing may be made on the host, which a captured graph could not repeat.
        fixed = [node for node in nodes if folded.needs.get(node) == Needs.NOTHING]
        self._constants = constants
        for node in _needed(fixed, [n for n in fixed if n.users.keys() - fixed], lambda _: False):
            constants[node] = self._compute(node, constants, 0)
        self._prologue = _needed(nodes, self._kept, constants.__contains__)

        self._recurrent = [node for node in self._body if name_of(node) in RECURRENT]
        self.state_forms = [state_form(node, traced) for node in self._recurrent]
        self.cache_forms = [(each.shape[2:], each.dtype) for n in caches for each in tensors_of(n)]
        self._last_uses = self._find_last_uses()
        self._narrowing, self._narrowed = self._find_narrowing()

    def fold(self, weights: Sequence[Tensor], positions: Tensor) -> list[Tensor]:
        """`Memory.folded`, with tables for these positions."""
        values = dict(zip(self._weights, weights)) | self._constants
        values[self._inputs.positions] = positions
        for node in self._prologue:
            if node not in values:
                values[node] = self._compute(node, values, len(positions))
        return [values[node] for node in self._kept]

    def run(self, memory: Memory, inputs: Inputs, last_tokens: Tensor | None = None) -> Tensor:
        """The logits of `last_tokens`. Without those, each sequence has one token."""
        values = dict(zip(self._weights, memory.weights)) | self._constants
        values |= zip([*self._inputs, *self._caches], [*inputs, *memory.caches])
        kept, states = (
            dict(zip(self._kept, memory.folded)),
            dict(zip(self._recurrent, memory.states)),
        )
        tokens, starts = len(inputs.ids), None if last_tokens is None else inputs.starts
        for node in self._body:
            if node is self._narrowing and last_tokens is not None:
                values |= {n: self._rows(n, values[n], last_tokens) for n in self._narrowed}
                tokens, last_tokens = len(last_tokens), None
            if node in self._looked_up:
                values[node] = self._rows(node, kept[node], values[self._inputs.positions])
            elif node in kept:
                values[node] = kept[node]
            elif node in states:
                given = dict(map_arg(arguments(node), values.__getitem__))
                values[node] = run_with_state(given, states[node], starts)
            else:
                values[node] = self._compute(node, values, tokens)
            for each in self._last_uses.get(node, ()):
                del values[each]
        logits = values[self._logits]
        return logits if last_tokens is None else logits.index_select(0, last_tokens)

    def _compute(self, node: Node, values: Values, tokens: int) -> Any:
        def resized(size: Any) -> Any:
            if isinstance(size, (tuple, list)):
                return list(map(resized, size))
            counts = type(size) is int and size % self._traced == 0
            return size // self._traced * tokens if counts else size

        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if getattr(node.target, "namespace", None) == "aten":
            names = [each.name for each in node.target._schema.arguments]
            args = [resized(each) if name in SIZES else each for name, each in zip(names, args)]
            kwargs = {key: resized(each) if key in SIZES else each for key, each in kwargs.items()}
        result = node.target(*args, **kwargs)
        if isinstance(result, Tensor) and "val" in node.meta:
            shape = resized(node.meta["val"].shape)
            # An axis of one token may have been squeezed. Any other difference is an error here.
            return result if list(result.shape) == shape else result.view(shape)
        return result

    def _rows(self, node: Node, value: Tensor, rows: Tensor) -> Tensor:
        return value.index_select(token_axes(node.meta["val"], self._traced)[0], rows)

    def _reads(self, node: Node) -> list[Node]:
        if node in self._looked_up:
            return [self._inputs.positions]
        return [] if node in self._kept else node.all_input_nodes

    def _find_last_uses(self) -> dict[Node, list[Node]]:
        last = {each: node for node in self._body for each in self._reads(node)}
        last.pop(self._logits, None)
        uses: dict[Node, list[Node]] = {}
        for each, node in last.items():
            uses.setdefault(node, []).append(each)
        return uses

    def _find_narrowing(self) -> tuple[Node | None, list[Node]]:
        """After the last layer with a state, a prefill needs only each sequence's last token.

        Gives the first node before which the other tokens can be dropped, and the values to cut.
        """
        written = written_storages(self._body)
        whole = set(self._kept) - self._looked_up

        def can_cut(node: Node) -> bool:
            value = node.meta["val"]
            # Integers may be the places of other tokens.
            plain = isinstance(value, Tensor) and (
                value.is_floating_point() or node in self._inputs
            )
            return plain and self._traced in value.shape and not storages_of(node) & written

        found: tuple[Node | None, list[Node]] = None, []
        alive = {self._logits: None}
        for node in reversed(self._body):
            if is_stateful(node):
                break
            alive.pop(node, None)
            alive |= dict.fromkeys(self._reads(node))
            cut = [each for each in alive if has_tokens(each, self._traced) and each not in whole]
            if all(map(can_cut, cut)):
                found = node, cut
        return found


def _needed(nodes: list[Node], wanted: Iterable[Node], given: Callable[[Node], bool]) -> list[Node]:
    """Those of `nodes` that the wanted ones come from, as far back as the ones that are given."""
    needed = set(wanted)
    for node in reversed(nodes):
        if node in needed and not given(node):
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed]
