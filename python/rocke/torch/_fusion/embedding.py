"""An embedding whose table is being trained."""

from functools import partial

from torch.fx import Node

from rocke.torch._fusion.gradients import needs_gradient
from rocke.torch._fusion.graph import Graph, Left, aten
from rocke.torch._fusion.nodes import arguments, shape


def embeddings(graph: Graph) -> None:
    """Inductor sums the table's gradient with atomics, in a float32 copy of all of it."""
    graph.rewrite(partial(_embedding, graph), "embedding")


def _embedding(graph: Graph, node: Node) -> None:
    table, ids, padding, by_frequency, sparse = arguments(node).values()
    if not needs_gradient(table):
        return
    if by_frequency or sparse or not isinstance(padding, int):
        raise Left("its gradient is sparse or scaled, or its padding_idx is not a constant")
    new = graph.op("embedding", table=table, ids=ids, padding_idx=padding if padding >= 0 else None)
    # PyTorch stops at an id outside the table, where the op would give zeros.
    clamped = graph.call(aten.clamp.default, ids, 0, shape(table)[0] - 1)
    inside = graph.call(aten.all.default, graph.call(aten.eq.Tensor, clamped, ids))
    graph.insert(aten._assert_async.msg, (inside, "an id is outside the embedding's table"), {})
    graph.replace(node, new)
