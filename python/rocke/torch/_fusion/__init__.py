"""Rewrites a traced graph so that rocke's ops do its heavy work, with their neighbours fused in.

Each pattern turns what it finds into a node of torch.ops.rocke, or adds keywords to such a node.
"""

from torch.fx import GraphModule

from rocke.torch._fusion import (
    accelerated_masks,
    attention,
    convolution,
    embedding,
    experts,
    kept_rows,
    loss,
    mlp,
    norms,
    products,
    rotary,
    routers,
    whole_layers,
)
from rocke.torch._fusion.graph import Graph
from rocke.torch._fusion.nodes import checkpointed
from rocke.torch._fusion.report import Report, report_of

# Those that contain products come before the products.
_PATTERNS = (
    whole_layers.accelerated_convolutions,
    convolution.convolutions,
    experts.layers,
    routers.routers,
    accelerated_masks.accelerated_masks,
    attention.fused_kernels,
    attention.written_out,
    norms.norms,
    rotary.rotations,
    rotary.into_cache_writes,
    loss.losses,
    embedding.embeddings,
    products.products,
    products.gates,
    products.epilogues,
    products.shared_inputs,
    products.norms_before,
    experts.residuals_after,
    norms.residuals_before,
    kept_rows.kept_rows,
    mlp.mlps,
)

__all__ = ["Report", "fuse"]


def fuse(module: GraphModule) -> Report:
    """In place, on ATen ops as make_fx gives them for fake tensors.

    It keeps the gradients of the inputs whose meta has "needs_gradient". The nodes' fake values
    keep their shapes and types, but their strides may no longer be true.
    """
    graph = Graph(module.graph)
    for pattern in _PATTERNS:
        pattern(graph)
    graph.finish()
    module.recompile()
    report = report_of(module.graph)
    for body in map(checkpointed, module.graph.nodes):
        # A selective checkpoint's policy names PyTorch's ops, so those stay.
        if body is not None and "_checkpoint_context_fn" not in body.meta:
            report += fuse(body)
    return report
