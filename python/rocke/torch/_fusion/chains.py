"""The elementwise ops that follow a product, as the keywords of its epilogue."""

import heapq
import linecache
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Node

import rocke.lang as rk
from rocke.torch._fusion.gradients import needs_gradient
from rocke.torch._fusion.graph import Graph, Left
from rocke.torch._fusion.nodes import (
    FLOATS,
    arguments,
    dtype,
    either,
    equal,
    is_cast,
    is_reshape,
    is_tensor,
    kind,
    number,
    operands,
    regroups_rows,
    scaling,
    shape,
    uncast,
    unwidened,
    value,
)
from rocke.torch._operations import one_line

_MOST_OPERANDS, _MOST_STEPS = 4, 48
_FUNCTIONS = (
    "exp exp2 expm1 log log1p log2 sqrt rsqrt floor ceil sin cos tanh erf sigmoid relu silu"
)
# In the kernel language, of the op's arguments in order.
_FORMULAS = {name: f"rk.{name}({{0}})" for name in _FUNCTIONS.split()} | {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "abs({0})",
    "reciprocal": "1.0 / {0}",
    "maximum": "rk.maximum({0}, {1})",
    "minimum": "rk.minimum({0}, {1})",
    "clamp": "rk.clamp({0}, {1}, {2})",
    "clamp_min": "rk.maximum({0}, {1})",
    "clamp_max": "rk.minimum({0}, {1})",
    "hardtanh": "rk.clamp({0}, {1}, {2})",
    "hardsigmoid": "rk.clamp({0} + 3.0, 0.0, 6.0) / 6.0",
    "hardswish": "{0} * rk.clamp({0} + 3.0, 0.0, 6.0) / 6.0",
    "leaky_relu": "rk.where({0} > 0.0, {0}, {0} * {1})",
    "elu": "{2} * rk.where({0} > 0.0, {0}, {1} * rk.expm1({0} * {3}))",
    "softplus": "rk.where({0} * {1} > {2}, {0}, rk.log1p(rk.exp({0} * {1})) / {1})",
    "mish": "{0} * rk.tanh(rk.log1p(rk.exp({0})))",
    "addcmul": "{0} + {3} * {1} * {2}",
    "where": "rk.where({0}, {1}, {2})",
    "masked_fill": "rk.where({1}, {2}, {0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
}
_COMPARISONS = ("lt", "le", "gt", "ge")
_POWERS = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", -1: "1.0 / {0}"}


@dataclass(frozen=True)
class Chain:
    """Steps in the graph's order. Nothing else uses the start, or any step but the last."""

    start: Node
    steps: tuple[Node, ...]
    # The leading axes that the product needs, for an operand that varies along only some of them.
    leading: tuple[Any, ...] | None

    @property
    def end(self) -> Node:
        return self.steps[-1] if self.steps else self.start


def activation_of(node: Any) -> tuple[str, Any] | None:
    """The name of an activation that the kernels have, and its operand."""
    node = uncast(node)
    if found := operands(node, "relu", "silu"):
        return kind(node), uncast(found[0])
    if found := operands(node, "gelu"):
        return "gelu" if found[1] == "none" else "gelu_tanh", uncast(found[0])
    if (found := operands(node, "pow")) and found[1] == 2 and kind(uncast(found[0])) == "relu":
        return "relu2", uncast(uncast(found[0]).args[0])
    for x, other in either(node, "mul"):
        if (found := operands(uncast(other), "sigmoid")) and uncast(found[0]) is uncast(x):
            return "silu", uncast(x)
    return None


def chains_after(start: Node) -> list[Chain]:
    """Those that an epilogue can do, the shortest first."""
    members, others = {start}, set[Node]()
    steps: list[Node] = []
    chains: list[Chain] = []
    waiting = sorted(start.users)
    leading: tuple[Any, ...] | None = None
    while waiting and len(steps) < _MOST_STEPS:
        node = heapq.heappop(waiting)
        if not (_only_moves(node) or _formula(node, members)):
            break
        new = [] if _only_moves(node) else _operands_of(node, members)
        if any(_varies_partly(each, node) for each in new):
            if leading is not None and not equal(leading, shape(node)[:-1]):
                break
            leading = shape(node)[:-1]
        others.update(new)
        if len(others) > _MOST_OPERANDS:
            break
        members.add(node)
        steps.append(node)
        # The product has no other way out, so the rest cannot be waiting for one of the steps.
        if not waiting and dtype(node) in FLOATS and not is_reshape(node):
            chains.append(Chain(start, tuple(steps), leading))
        for user in node.users:
            if user not in waiting:
                heapq.heappush(waiting, user)
    return chains


def keywords_of(graph: Graph, chain: Chain, taken: dict[str, Any], rows: Any) -> dict[str, Any]:
    """What to add to a product's arguments `taken`, if its result's leading axes are `rows`."""
    members = {chain.start, *chain.steps}
    steps = [each for each in chain.steps if not _only_moves(each)]
    found: dict[str, Any] = {"out_dtype": dtype(chain.end)}
    x = chain.start  # the last step that has become a keyword

    def root(node: Any) -> Any:
        while node in members and node is not chain.start and _only_moves(node):
            node = node.args[0]
        return node

    def operand(node: Node, user: Node) -> Node:
        node, sizes = unwidened(node), shape(node)
        if _varies_partly(node, user):
            return node
        if _is_one_row(node):
            return graph.reshape(node, sizes[-1:])
        return graph.reshape(node, (*rows, sizes[-1]))

    def take(count: int, **keywords: Any) -> None:
        """The first steps become keywords, unless a later one needs what they began with."""
        nonlocal x
        inner = {x, *steps[: count - 1]}
        if not any(root(each) in inner for step in steps[count:] for each in step.all_input_nodes):
            found.update(keywords)
            x = steps[count - 1]
            del steps[:count]

    def other_of(name: str) -> Any:
        pairs = either(steps[0], name) if steps else []
        others = (b for a, b in pairs if root(a) is x and b not in members)
        return next((each for each in others if number(each) is None), None)

    def lacks(*names: str) -> bool:
        return not (taken.keys() | found.keys()) & {*names}

    scaled = scaling(steps[0]) if steps else None
    if scaled and root(scaled[0]) is x and lacks("alpha", "bias", "activation", "residual"):
        take(1, alpha=scaled[1])
    term = other_of("add")
    if is_tensor(term) and _is_one_row(term) and lacks("bias", "activation", "residual"):
        take(1, bias=operand(term, steps[0]))
    for count in (2, 1):
        named = activation_of(steps[count - 1]) if len(steps) >= count else None
        whole = named and (count == 1 or steps[0] in map(root, steps[1].all_input_nodes))
        if named and whole and root(named[1]) is x and lacks("activation", "residual"):
            take(count, activation=named[0])
    if lacks("residual", "beta") and is_tensor(term := other_of("add")):
        take(1, residual=operand(term, steps[0]))
    if not steps:
        return found
    if needs_gradient(chain.end):
        raise Left("an epilogue function has no gradient")

    names = {x: "x"}
    lines: list[str] = []
    inputs: list[str] = []
    for step in steps:
        texts = []
        for each in arguments(step).values():
            if (known := None if each in members else number(each)) is not None:
                texts.append(repr(float(known)) if math.isfinite(known) else _infinite(known))
                continue
            if is_tensor(each) and root(each) not in names:
                names[each] = f"operand{len(inputs)}"
                found[names[each]] = operand(each, step)
                inputs.append(names[each])
            texts.append(names[root(each)] if is_tensor(each) else "None")
        names[step] = f"x{len(lines)}"
        lines.append(f"{names[step]} = {_formula(step, members).format(*texts)}")
    found["epilogue"] = _compiled(tuple(inputs), (*lines, f"return {names[steps[-1]]}"))
    return found


def _only_moves(node: Node) -> bool:
    """Sums stay in float32 to the end, so a cast does nothing."""
    return is_cast(node) or regroups_rows(node)


def _is_one_row(node: Node) -> bool:
    return all(equal(size, 1) for size in shape(node)[:-1])


def _operands_of(node: Node, members: set[Node]) -> list[Node]:
    return [n for n in node.all_input_nodes if n not in members and number(n) is None]


def _varies_partly(operand: Node, user: Node) -> bool:
    leading = shape(operand)[:-1]
    return not any(equal(math.prod(leading), n) for n in (1, math.prod(shape(user)[:-1])))


def _formula(node: Node, members: set[Node]) -> str:
    """It is "" unless the node works on each element of the product, and keeps its shape."""
    name = kind(node)
    found = operands(node, *_FORMULAS, "gelu", "pow")
    if not found or dtype(node) not in ((torch.bool,) if name in _COMPARISONS else FLOATS):
        return ""
    condition = {"where": 0, "masked_fill": 1}.get(name)
    for index, each in enumerate(found):
        if each in members:
            if not equal(shape(each), shape(node)) or (dtype(each) in FLOATS) == (
                index == condition
            ):
                return ""
        elif index == condition:
            return ""
        elif isinstance(each, Node) and number(each) is None:
            if not is_tensor(each) or dtype(each) not in FLOATS:
                return ""
            if value(each).device != value(node).device:
                return ""
    if name == "gelu":
        return "rk.gelu({0})" if found[1] == "none" else "rk.gelu_tanh({0})"
    if name == "pow":
        return _POWERS.get(found[1], "") if found[0] in members else ""
    return _FORMULAS[name]


def _infinite(known: float) -> str:
    return "NAN" if math.isnan(known) else "INF" if known > 0 else "(-INF)"


@cache
def _compiled(inputs: tuple[str, ...], lines: tuple[str, ...]) -> str:
    text = [f"def chain({', '.join(('x', 'row', 'column', *inputs))}):\n"]
    text += [f"    {line}\n" for line in lines]
    # The kernel language reads a function's source.
    file = "<rocke epilogue>"
    linecache.cache[file] = (0, None, text, file)
    names: dict[str, Any] = {"rk": rk, "INF": math.inf, "NAN": math.nan}
    exec(compile("".join(text), file, "exec"), names)
    return one_line(rk.kernel(names["chain"]).as_epilogue(len(inputs)))
