"""Checks that a graph treats each token by itself, apart from the ops that keep a state.

Only then may sequences be packed, cut into chunks and decoded a token at a time, and only then does
the graph hold for another number of tokens. A model is traced at a prime number of them, which
divides none of its own sizes, so the axis of the tokens is the one whose size is a multiple of it.
"""

from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

from rocke.torch._fusion.nodes import arguments, name_of
from rocke.torch._generate.nodes import has_tokens, tensors_of, token_axes

# The arguments that may count tokens.
SIZES = frozenset(("size", "shape", "sizes", "start", "end", "length", "repeats", "output_size"))

_FILLS = frozenset((
    "empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full", "expand",
    "repeat",
))  # fmt: skip
# If a result of one of these has one axis of tokens, it did not mix them.
_HARMLESS = _FILLS | frozenset((
    "view", "_unsafe_view", "reshape", "permute", "t", "transpose", "unsqueeze", "squeeze", "stack",
    "alias", "detach", "clone", "_to_copy", "copy", "fill", "zero", "empty_like", "zeros_like",
    "ones_like", "full_like", "slice", "mm", "bmm", "mv", "addmm", "baddbmm", "_scaled_mm",
    "native_layer_norm", "_fused_rms_norm", "masked_fill", "where", "floor_divide", "one_hot",
    "gelu", "silu", "mish", "softplus", "hardtanh", "hardswish", "leaky_relu", "elu", "rsub",
    "log_sigmoid_forward", "view_as_complex", "view_as_real", "complex", "polar", "__and__",
    "__or__", "__rshift__", "__lshift__",
))  # fmt: skip
_STATEFUL = ("append_attention", "causal_conv1d", "gated_delta_rule")
_ROWWISE = (
    "gemm", "fused_moe", "route", "rms_norm", "layer_norm", "embedding", "elementwise", "topk",
    "cast", "smooth_quant", "topk_softmax", "moe_sort", "grouped_gemm",
)  # fmt: skip


def is_stateful(node: Node) -> bool:
    return name_of(node).removeprefix("rocke.") in _STATEFUL


def check_tokenwise(graph: Graph, traced: int) -> None:
    # Experts sort their rows, and put the results back in the tokens' order.
    orders: set[Node] = set()
    for node in graph.nodes:
        sorts = name_of(node) == "rocke.moe_sort" or not orders.isdisjoint(node.all_input_nodes)
        if sorts and not any(each.is_floating_point() for each in tensors_of(node)):
            orders.add(node)
        if sorts and name_of(node) == "index":
            continue
        if node.op == "call_function" and (fault := _fault(node, traced)):
            raise NotImplementedError(f"it {fault} ({node.target})")


def _fault(node: Node, traced: int) -> str | None:
    results = tensors_of(node)
    if node.target is getitem:
        return None
    symbolic = isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool))
    if symbolic or any(type(size) is not int for each in results for size in each.shape):
        return "reads a tensor's values on the host"
    if not name_of(node):
        return "calls a function that is no operator"
    if torch.Tag.nondeterministic_seeded in node.target.tags and "attention" not in name_of(node):
        return "draws random numbers, as dropout does unless model.eval() was called"
    given = arguments(node)
    if any(_counts_tokens(value, traced) for name, value in given.items() if name not in SIZES):
        return "computes with the number of tokens"
    reads = any(has_tokens(each, traced) for each in node.all_input_nodes)
    if not reads and not has_tokens(node, traced):
        return None
    namespace, name = node.target.namespace, name_of(node).rpartition(".")[2]
    if namespace == "rocke" and name in _STATEFUL:
        return None
    sizes = ([each.shape[axis] for axis in token_axes(each, traced)] for each in results)
    one_axis = all(len(each) == 1 and each[0] % traced**2 for each in sizes)
    if namespace == "rocke":
        apart = name in _ROWWISE and has_tokens(node, traced)
    elif namespace == "aten":
        apart = one_axis and (_keeps_apart(node, name, given, traced) if reads else name in _FILLS)
    else:
        return "calls an operator that rocke does not know"
    return None if apart else "mixes tokens outside Transformers' attention interface"


def _counts_tokens(value: Any, traced: int) -> bool:
    if isinstance(value, (tuple, list)):
        return any(_counts_tokens(each, traced) for each in value)
    return type(value) is int and value != 0 and value % traced == 0


def _keeps_apart(node: Node, name: str, given: dict[str, Any], traced: int) -> bool:
    if torch.Tag.pointwise in node.target.tags or {name, name.removesuffix("_")} & _HARMLESS:
        return True
    first = next(iter(given.values()))
    source = tensors_of(first[0] if isinstance(first, (tuple, list)) else first)[0]
    if name == "cat" and len(first) == 1:
        return True
    along: Any
    if name == "embedding":
        along = [0]
    elif name in ("index", "index_put", "index_put_"):
        along = [axis for axis, index in enumerate(given["indices"]) if index is not None]
    elif name == "constant_pad_nd":
        along = [-1 - side // 2 for side, width in enumerate(given["pad"]) if width]
    else:
        along = given.get("dim", given.get("dims"))
        if along is None or along == []:
            return False
    axes = [along] if isinstance(along, int) else along
    return {axis % max(source.ndim, 1) for axis in axes}.isdisjoint(token_axes(source, traced))
