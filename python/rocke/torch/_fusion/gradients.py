"""Which values of a graph need a gradient, and whether an op can pass one on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from rocke.torch._fusion.nodes import name_of, value


def needs_gradient(node: Node) -> bool:
    return bool(node.meta.get("needs_gradient"))


def mark_all(graph: fx.Graph) -> None:
    """From the inputs' marks."""
    for node in graph.nodes:
        if node.op == "call_function" or (node.op == "placeholder" and not needs_gradient(node)):
            mark(node)


def mark(node: Node) -> None:
    """It errs towards yes: any float that is written may be given a value that needs one.

    No pattern sees through a `detach` that stops a gradient.
    """
    flows = any(map(needs_gradient, node.all_input_nodes))
    if flows and name_of(node) == "detach":
        flows, node.meta["opaque"] = False, True
    results = (each for each in tree_leaves(value(node)) if isinstance(each, Tensor))
    floats = any(each.is_floating_point() or each.is_complex() for each in results)
    node.meta["needs_gradient"] = floats and (flows or node.meta.get("written"))


def reached(graph: fx.Graph) -> set[Node]:
    """The nodes that a backward pass goes through."""
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        if needs_gradient(node) and (node.meta.get("written") or not found.isdisjoint(node.users)):
            found.add(node)
    return found


def try_backward(op: Callable[..., Any], args: Any, keywords: Any) -> None:
    """Takes the call's gradients on fake tensors, which raises whatever its formula would."""
    leaves: list[Tensor] = []

    def argument(node: Node) -> Any:
        if not needs_gradient(node):
            return value(node)
        leaves.append(value(node).detach().requires_grad_())
        return leaves[-1]

    args, keywords = map_arg((args, keywords), argument)
    if leaves:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            made = tree_leaves(op(*args, **keywords))
            if first := [each for each in made if getattr(each, "requires_grad", False)][:1]:
                torch.autograd.grad(first, leaves, torch.empty_like(first[0]), allow_unused=True)
