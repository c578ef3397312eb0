"""Two products with an activation between them, in training. See rocke.torch.mlp."""

from functools import partial

from torch.fx import Node

from rocke.torch._fusion.gradients import needs_gradient
from rocke.torch._fusion.graph import Graph, aten
from rocke.torch._fusion.nodes import (
    after,
    before,
    dtype,
    given,
    kind,
    only_user,
    regroups_rows,
    shape,
)

_FIRST = {"a", "b", "b1", "bias", "bias1", "alpha", "activation", "tf32"}
_SECOND = {"a", "b", "bias", "residual", "tf32"}


def mlps(graph: Graph) -> None:
    if graph.training:
        graph.rewrite(partial(_mlp, graph), "rocke.gemm")


def _mlp(graph: Graph, node: Node) -> None:
    second = given(node)
    inner = before(second["a"], regroups_rows)
    if kind(inner) != "rocke.gemm" or only_user(after(inner, regroups_rows)) is not node:
        return
    first = given(inner)
    if "activation" not in first or not first.keys() <= _FIRST or not second.keys() <= _SECOND:
        return
    plain = len(shape(second["b"])) == 2 and dtype(second["b"]) == dtype(inner)
    if not plain or not needs_gradient(inner) or [*second.values()].count(second["a"]) > 1:
        return
    with graph.at(inner):
        both = graph.op("gemm_activation", **first)
    rows = shape(second["a"])[:-1]
    activated, kept = (graph.item(both, index) for index in range(2))
    second["a"] = graph.call(aten.detach.default, graph.reshape(activated, shape(second["a"])))
    kept = graph.reshape(kept, (*rows, shape(kept)[-1]))
    new = graph.op("mlp_down", **second, preactivation=kept, activation=first["activation"])
    graph.replace(node, new)
