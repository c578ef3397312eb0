"""Ops that stand for a whole layer, as the steps that the patterns know."""

from functools import partial

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from rocke.torch._fusion.graph import Graph, aten
from rocke.torch._fusion.nodes import dtype, given, is_tensor, only_user, operands, shape

_GEOMETRY = {"stride", "padding", "dilation", "groups"}


def accelerated_convolutions(graph: Graph) -> None:
    graph.rewrite(partial(_reopen, graph), "rocke.conv1d", "rocke.conv2d", "rocke.conv3d")


def _reopen(graph: Graph, node: Node) -> None:
    """One that `accelerate` made becomes ATen's again, to come back with its neighbours fused."""
    found, axes = given(node), len(shape(node)) - 2
    order, user = [0, axes + 1, *range(1, axes + 1)], only_user(node)
    if found.keys() - {"bias"} != {"x", "w", *_GEOMETRY} or operands(user, "permute")[1:] != [
        order
    ]:
        return
    sides, types = found["padding"], {dtype(each) for each in found.values() if is_tensor(each)}
    if len(sides) != 2 * axes or sides[::2] != sides[1::2]:
        return
    if types in ({torch.float16}, {torch.bfloat16}):  # one of float32 might not come back
        tensors = graph.permute(found["x"], order), graph.permute(found["w"], order)
        window = found["stride"], sides[::2], found["dilation"]
        args = (*tensors, found.get("bias"), *window, False, [0] * axes, found["groups"])
        graph.replace(user, graph.insert(aten.convolution.default, args, {}))


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_weight: Tensor,
    first_bias: Tensor,
    second_weight: Tensor,
    second_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """What nn.TransformerEncoderLayer calls in inference. Its mask hides wherever it is not 0."""
    seen = None if mask is None else mask == 0
    if seen is not None and mask_type == 1:  # of padding, [batch, keys]
        seen = seen[:, None, None]

    def attend(y: Tensor) -> Tensor:
        qkv = F.linear(y, qkv_weight, qkv_bias).unflatten(-1, (3, heads, width // heads))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, seen)
        return F.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed(y: Tensor) -> Tensor:
        y = F.linear(y, up_weight, up_bias)
        return F.linear(F.gelu(y) if use_gelu else F.relu(y), down_weight, down_bias)

    x = x.contiguous()
    for step, gain, bias in (
        (attend, first_weight, first_bias),
        (feed, second_weight, second_bias),
    ):
        if norm_first:
            x = x + step(F.layer_norm(x, (width,), gain, bias, eps))
        else:
            x = F.layer_norm(x + step(x), (width,), gain, bias, eps)
    return x


DECOMPOSITIONS = {aten._transformer_encoder_layer_fwd.default: _encoder_layer}
