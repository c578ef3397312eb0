"""The mask of an accelerated model's attention, which is dense where Transformers is traced.

There it cannot look whether the positions mark packed sequences. The graph often shows that they
do not, and that the mask is only a window.
"""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rocke.torch._fusion.graph import Graph
from rocke.torch._fusion.masks import Mask
from rocke.torch._fusion.nodes import dtype, equal, given, is_reshape, operands, shape
from rocke.torch._mask_structure import BLOCK

_PLACING = {"causal", "window", "block_size", "key_ranges", "cu_seqlens_q", "cu_seqlens_k"}


def accelerated_masks(graph: Graph) -> None:
    graph.rewrite(partial(_simplify, graph), "rocke.attention")


def _simplify(graph: Graph, node: Node) -> None:
    found = given(node)
    bias, blocks = found.get("bias"), found.get("block_mask")
    if bias is None or dtype(bias) != torch.bool or any(map(found.get, _PLACING)):
        return
    mask = Mask(shape(found["q"])[1], shape(found["k"])[1])
    mask.require(bias)
    if mask.lowest is None and mask.highest is None:
        return
    keywords = mask.keywords(graph)
    if keywords["bias"] is None and _shows_blocks_of(blocks, bias):
        keywords["block_mask"] = None
    graph.replace(node, graph.changed(node, **keywords))


def _shows_blocks_of(blocks: Any, bias: Node) -> bool:
    """Whether it says which blocks of the bias show any key, and so hides nothing more."""
    for axis in (3, 4):
        found = operands(blocks, "any")
        if found[1:] != [axis, False] or not is_reshape(found[0]):
            return False
        blocks, sizes = found[0].args[0], list(shape(found[0]))
        sizes[axis - 1 : axis + 1] = [sizes[axis - 1] * BLOCK]
        if not (equal(shape(found[0])[axis], BLOCK) and equal(shape(blocks), sizes)):
            return False
    padded = operands(blocks, "constant_pad_nd")
    return blocks is bias or bool(padded and padded[0] is bias and not any(padded[1][::2]))
