"""Editing a traced graph."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from rocke.torch._fusion import gradients, memory
from rocke.torch._fusion.nodes import (
    dtype,
    equal,
    given,
    is_cast,
    is_tensor,
    kind,
    name_of,
    same_elements,
    shape,
    value,
)
from rocke.torch._operations import overload_for

aten = torch.ops.aten
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Left(Exception):
    """Says why a pattern leaves a node as it is."""


class Graph:
    """New nodes go at the place that `at` sets, and get fake values of their own.

    Attributes:
        training: whether any input needs a gradient.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        inputs = [value(node) for node in graph.nodes if node.op != "call_function"]
        self._mode = detect_fake_mode(inputs)
        self._on_gpu = any(getattr(each, "is_cuda", False) for each in inputs)
        self.training = any(map(gradients.needs_gradient, graph.find_nodes(op="placeholder")))
        self._made: dict[Any, Node] = {}
        self._new: list[Node] = []  # those of the node that is being rewritten
        self._place = graph.output_node()
        self._symbols: dict[Any, tuple[Node, int | None]] = {}
        for node in graph.find_nodes(op="placeholder"):
            sizes = enumerate(shape(node)) if is_tensor(node) else [(None, value(node))]
            for axis, size in sizes:
                if isinstance(size, torch.SymInt):
                    self._symbols.setdefault(size.node.expr, (node, axis))
        self.rewrite(self._size_from_inputs, "sym_size", "sym_numel", anywhere=True)
        graph.eliminate_dead_code()
        memory.isolate(graph, self.training)
        if self.training:
            gradients.mark_all(graph)
        self.rewrite(self._drop_empty_pieces, "cat")

    def finish(self) -> None:
        memory.restore_layouts(self._graph)
        self._graph.eliminate_dead_code()

    def nodes(self, *kinds: str) -> Iterator[Node]:
        """Those of these kinds that are there now, and still are when their turn comes."""
        found = [node for node in self._graph.nodes if kind(node) in kinds]
        return (node for node in found if not node._erased)

    def rewrite(
        self, function: Callable[[Node], object], *kinds: str, anywhere: bool = False
    ) -> None:
        """Calls the function on each node of these kinds, with the place before that node.

        If it raises Left, the reason is kept for the report.
        """
        for node in self.nodes(*kinds):
            start = len(self._new)
            try:
                known = value(node.all_input_nodes[0]) if node.all_input_nodes else None
                if self._on_gpu and getattr(known, "is_cpu", False) and not anywhere:
                    raise Left("its tensors are on the host")
                with self.at(node):
                    function(node)
            except Left as reason:
                node.meta["left"] = str(reason)
            while len(self._new) > start:
                self.discard(self._new.pop())

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """Within it, new nodes go just before this one."""
        earlier, self._place = self._place, node
        try:
            yield
        finally:
            self._place = earlier

    def call(self, op: Callable[..., Any], *args: Any, **keywords: Any) -> Node:
        """A node for a pure call, whose sizes may be symbolic. An earlier equal one is reused."""
        args, keywords = map_aggregate((args, keywords), self._argument)
        key = (op, repr(args), repr(keywords))
        old = self._made.get(key)
        if (
            old
            and not old._erased
            and old < self._place
            and (old.args, old.kwargs) == (args, keywords)
        ):
            return old
        self._made[key] = node = self.insert(op, args, keywords)
        self._new.append(node)
        return node

    def op(self, name: str, **arguments: Any) -> Node:
        """A node of torch.ops.rocke.NAME. If it refuses the call or its gradient, raises Left."""
        present = {key: each for key, each in arguments.items() if each is not None}
        places = {value(each).device for each in present.values() if is_tensor(each)}
        if len(places) > 1 or places.pop().type not in ("cpu", "cuda"):
            raise Left("its tensors are not all on one GPU, or all on the host")
        op = overload_for(name, present)
        tensors = [each.name for each in op._schema.arguments if not each.kwarg_only]
        last = max(index for index, key in enumerate(tensors) if key in present)
        args = [present.pop(key, None) for key in tensors[: last + 1]]
        call = op, *map_aggregate((tuple(args), present), self._argument)
        try:
            self._new.append(node := self.insert(*call))
            if self.training:
                with self._mode, enable_python_dispatcher(), torch._C._DisableAutocast():
                    gradients.try_backward(*call)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise Left(str(error).removeprefix(f"{name}: ").rstrip(".")) from None
        return node

    def changed(self, node: Node, **arguments: Any) -> Node:
        """A node of rocke's again, with some other arguments."""
        return self.op(name_of(node).removeprefix("rocke."), **given(node) | arguments)

    def item(self, node: Node, index: int = 0) -> Node:
        return self.call(operator.getitem, node, index)

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        alike = [each for each in same_elements(node) if equal(shape(each), sizes)]
        return alike[-1] if alike else self.call(aten.reshape.default, node, list(sizes))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return node
        moved = self.call(aten.permute.default, node, list(order))
        return self.reshape(moved, shape(moved))

    def split(self, node: Node, sizes: Sequence[Any]) -> list[Node]:
        """Along the last axis. The pieces' gradients are joined, where slices' would be summed."""
        pieces = self.call(aten.unsafe_split_with_sizes.default, node, list(sizes), -1)
        return [self.item(pieces, index) for index in range(len(sizes))]

    def slice(self, node: Node, axis: int, start: Any, stop: Any) -> Node:
        return self.call(aten.slice.Tensor, node, axis, start, stop)

    def cast(self, node: Node, to: torch.dtype) -> Node:
        return node if dtype(node) == to else self.call(aten._to_copy.default, node, dtype=to)

    def arange(self, count: Any, like: Node) -> Node:
        return self.call(aten.arange.default, count, dtype=torch.int32, device=value(like).device)

    def replay(self, last: Node, first: Node, start: Node) -> Node:
        """Does to `start` what the views from `first` up to `last` do to `first`."""
        if last is first:
            return start
        x = self.replay(last.args[0], first, start)
        if is_cast(last) or kind(last) == "clone":
            return x
        return self.call(last.target, x, *last.args[1:], **last.kwargs)

    def hoist(self, node: Any) -> bool:
        """Moves a view or cast of something earlier up to the present place, if it is one."""
        if not isinstance(node, Node):
            return True
        if node.meta.get("written"):  # the write may be on the way
            return False
        if node < self._place:
            return True
        movable = node.op == "get_attr" or is_cast(node) or (kind(node) and memory.is_view(node))
        if not movable or not all(map(self.hoist, node.all_input_nodes)):
            return False
        self._place.prepend(node)
        return True

    def replace(self, old: Node, new: Node) -> None:
        """The users of `old` get `new`, in old's shape and type. What only it needed is erased."""
        if is_tensor(old):
            new = self.cast(self.reshape(new, shape(old)), dtype(old))
            # One operand that needs a gradient makes all of an op's results need one.
            if gradients.needs_gradient(new) and not gradients.needs_gradient(old):
                new = self.call(aten.detach.default, new)
        old.replace_all_uses_with(new)
        self.erase(old)

    def erase(self, node: Node) -> None:
        inputs = node.all_input_nodes
        if node is self._place:
            self._place = node.next
        self._graph.erase_node(node)
        for each in inputs:
            self.discard(each)

    def discard(self, node: Node) -> None:
        """Erases it if it has no use."""
        unused = node.op == "call_function" and not (node.users or node._erased)
        if unused and not node.is_impure():
            self.erase(node)

    def insert(self, op: Callable[..., Any], args: Any, keywords: Any) -> Node:
        """A node that nothing shares."""
        known, named = map_arg((args, keywords), value)
        with self._mode, enable_python_dispatcher(), torch.no_grad():
            made = op(*known, **named)
        with self._graph.inserting_before(self._place):
            node = self._graph.call_function(op, args, keywords)
        node.meta["val"] = made
        if self.training:
            gradients.mark(node)
        return node

    def _argument(self, each: Any) -> Any:
        return self._expression(each.node.expr) if isinstance(each, torch.SymInt) else each

    def _expression(self, formula: Any) -> Any:
        if formula.is_Integer:
            return int(formula)
        if formula in self._symbols:
            node, axis = self._symbols[formula]
            return node if axis is None else self.call(aten.sym_size.int, node, axis)
        if (function := _ARITHMETIC.get(type(formula).__name__)) is None:
            raise Left(f"its size {formula} does not follow from the inputs' sizes")
        terms = map(self._expression, formula.args)
        return reduce(lambda a, b: self.call(function, a, b), terms)

    def _size_from_inputs(self, node: Node) -> None:
        """So that asking for a tensor's size is no use of that tensor."""
        if node.args[0].op != "placeholder":
            size = self._argument(value(node))
            for user in list(node.users):
                user.args, user.kwargs = map_arg(
                    (user.args, user.kwargs), lambda each: size if each is node else each
                )

    def _drop_empty_pieces(self, node: Node) -> None:
        """A cache that starts empty joins its first keys to nothing."""
        pieces = [each for each in node.args[0] if not equal(value(each).numel(), 0)]
        if len(pieces) == 1 and dtype(pieces[0]) == dtype(node):
            node.target, node.args = aten.clone.default, (pieces[0],)
            node.kwargs = {"memory_format": torch.contiguous_format}
