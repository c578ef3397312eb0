"""The quantised weight of a linear layer, told by the layer's tensors, as keywords of gemm.

8-bit weights are read where they are. Packed integers are put in the kernels' order, and those
bytes take the place of the layer's own. The original is made again whenever it is asked for.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from rocke import quantize

_FORMATS = {"int4": torch.int4, "uint4": torch.uint4, "int8": torch.int8}
_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # that the nibbles of a word hold
_BYTES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.int8)
# The tables that a loader makes, each under the name of its buffer.
_TABLES = {"zero_b": "_rocke_zeros", "a_columns": "_rocke_columns", "scale_b": "_rocke_scales"}


@dataclass(frozen=True)
class Form:
    """How a layer holds its weight."""

    kind: str  # "GPTQ", "AWQ", "compressed-tensors", or for 8 bits that are not packed, "scaled"
    codes: str  # the name of the tensor
    scales: str
    options: dict[str, Any] = field(default_factory=dict)  # of the loader
    block: tuple[int, int] = (1, 1)  # along K and N
    outputs: int = 0
    b_format: Any = None


def _tensor(layer: nn.Module, name: str) -> Any:
    found = layer._parameters.get(name, layer._buffers.get(name))
    return found if isinstance(found, Tensor) else None


def is_quantized(layer: nn.Module) -> bool:
    weight = _tensor(layer, "weight")
    narrow = weight is not None and weight.itemsize == 1
    return narrow or any(_tensor(layer, name) is not None for name in ("qweight", "weight_packed"))


def possible_forms(layer: Any) -> Iterator[Form]:
    """The tensors do not show all of a format, such as what is added to GPTQ's zero points."""
    size = getattr(layer, "group_size", None)
    options = {"group_size": size} if isinstance(size, int) else {}
    words, scales = _tensor(layer, "qweight"), _tensor(layer, "scales")
    if all(each is not None for each in (words, scales, _tensor(layer, "qzeros"))):
        if words.shape[-1] != scales.shape[-1]:
            yield Form("AWQ", "qweight", "scales", options)
            return
        versions = [{"version": 1}, {"version": 2}, {"version": 1, "borrows": True}]
        if callable(stated := getattr(layer, "qzero_format", None)) and stated() == 2:
            versions.insert(0, versions.pop(1))
        for version in versions:
            yield Form("GPTQ", "qweight", "scales", options | version)
    elif all(_tensor(layer, f"weight_{name}") is not None for name in ("packed", "scale", "shape")):
        yield Form("compressed-tensors", "weight_packed", "weight_scale")
    elif (weight := _tensor(layer, "weight")) is not None and weight.dtype in _BYTES:
        for name in ("weight_scale_inv", "weight_scale"):
            if (scale := _tensor(layer, name)) is not None and weight.ndim == 2 >= scale.ndim:
                block = _block(layer, weight, _by_blocks(scale, len(weight)))
                yield Form("scaled", "weight", name, block=block, outputs=len(weight))


def _by_blocks(scale: Tensor, outputs: int) -> Tensor:
    """As [blocks of K, blocks of N]. A layer has that transposed, but for one row of channels."""
    return scale.reshape(1, -1) if scale.ndim < 2 or scale.shape == (1, outputs) else scale.mT


def _block(layer: Any, weight: Tensor, table: Tensor) -> tuple[int, int]:
    def size(length: int, count: int, stated: int) -> int:
        usual = (stated, length // count if length % count == 0 else 0, 128)
        fitting = (each for each in usual if each and -(-length // each) == count)
        return next(fitting, -(-length // count))

    n, k = getattr(layer, "block_size", None) or (0, 0)
    return size(weight.shape[1], table.shape[0], k), size(weight.shape[0], table.shape[1], n)


def load(layer: Any, form: Form) -> tuple[Form, dict[str, Any]]:
    """The whole form and gemm's keywords, from a layer that is not repacked. It is not changed."""
    if form.kind == "scaled":
        return form, keywords_of(layer, form)
    if form.kind == "AWQ":
        given = quantize.from_awq(layer.qweight, layer.qzeros, layer.scales, **form.options)
    elif form.kind == "GPTQ":
        tensors = (layer.qweight, layer.qzeros, layer.scales, _tensor(layer, "g_idx"))
        given = quantize.from_gptq(*tensors, **form.options)
    else:
        given = _from_compressed_tensors(layer)
    form = replace(
        form,
        block=given["block_b"],
        outputs=given["b"].shape[1],
        b_format=_FORMATS[given["b_format"]],
    )
    return form, given | {"b_format": form.b_format, "block_b": list(form.block)}


def _from_compressed_tensors(layer: Any) -> dict[str, Any]:
    """Its packed integers are GPTQ's, transposed."""
    words, (n, k) = layer.weight_packed, layer.weight_shape.tolist()
    bits = 32 * words.shape[-1] // k
    if bits not in (4, 8) or words.shape != (n, k * bits / 32):
        raise ValueError(f"weight_packed does not hold {n}x{k} integers of 4 or 8 bits.")
    scales = (
        layer.weight_scale.reshape(-1, 1) if layer.weight_scale.ndim < 2 else layer.weight_scale
    )
    scales, zeros = scales.expand(n, -1).mT, _tensor(layer, "weight_zero_point")
    if zeros is None:
        middle = words.new_full((len(scales), n * bits // 8), 0x88 if bits == 4 else 0x80)
        zeros = middle.to(torch.uint8).view(torch.int32).mT
    order = _tensor(layer, "weight_g_idx")
    order = None if order is None or (order < 0).all() else order
    return quantize.from_gptq(words.mT, zeros.mT, scales, order, bits=bits, version=2)


def repack(layer: Any, form: Form, keywords: dict[str, Any]) -> None:
    if form.kind == "scaled":
        return
    shape = _tensor(layer, form.codes).shape
    _put(layer, form.codes, keywords["b"].mT.reshape(-1).view(torch.int32).view(shape))
    for key, name in _TABLES.items():
        # Kernels read scales best along N, as the other formats have them already.
        made = key != "scale_b" or form.kind == "compressed-tensors"
        layer.register_buffer(name, keywords.get(key) if made else None, persistent=False)


def restore(layer: Any, form: Form) -> None:
    if form.kind != "scaled":
        _put(layer, form.codes, original_codes(layer, form))
        for name in _TABLES.values():
            delattr(layer, name)


def _put(layer: nn.Module, name: str, tensor: Tensor) -> None:
    """The old tensor is not written to, since an earlier state_dict may hold it."""
    is_parameter = name in layer._parameters
    setattr(layer, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def keywords_of(layer: Any, form: Form) -> dict[str, Any]:
    """Those of a layer that `repack` has seen."""
    codes, scales = getattr(layer, form.codes), getattr(layer, form.scales)
    if form.kind == "scaled":
        scales = _by_blocks(scales.detach(), form.outputs)
        return {"b": codes.detach().mT, "scale_b": scales, "block_b": list(form.block)}
    rows = codes.view(form.outputs, -1).view(
        torch.int8 if form.b_format == torch.int8 else torch.uint8
    )
    return {
        "b": rows.mT,
        "scale_b": scales.detach() if layer._rocke_scales is None else layer._rocke_scales,
        "zero_b": layer._rocke_zeros,
        "a_columns": layer._rocke_columns,
        "block_b": list(form.block),
        "b_format": form.b_format,
    }


def _unsigned(keywords: dict[str, Any]) -> tuple[Tensor, int]:
    """Packed integers as a checkpoint has them, [K, N] in the kernels' order of K; their bits."""
    held, b_format = keywords["b"].mT.view(torch.uint8), keywords["b_format"]
    if b_format == torch.int8:
        return (held ^ 0x80).mT, 8
    held = held ^ 0x88 if b_format == torch.int4 else held
    return torch.stack([held & 15, held >> 4], -1).flatten(1).mT, 4


def _in_layers_order(rows: Tensor, order: Tensor | None) -> Tensor:
    return rows if order is None else rows[order.argsort()]


def original_codes(layer: Any, form: Form) -> Tensor:
    keywords = keywords_of(layer, form)
    codes, bits = _unsigned(keywords)
    codes = _in_layers_order(codes, keywords["a_columns"])
    codes = (
        codes.unflatten(1, (-1, 8))[..., _AWQ_COLUMNS].flatten(1)
        if form.kind == "AWQ"
        else codes.mT
    )
    packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    words = packed.contiguous().view(torch.int32)
    return words.mT.contiguous() if form.kind == "GPTQ" else words


def dequantized(keywords: dict[str, Any]) -> Tensor:
    """The weight as [K, N] in float32, on PyTorch's ops."""
    if keywords.get("b_format") is None:
        values = keywords["b"].float()
    else:
        codes, bits = _unsigned(keywords)
        values = codes.float() - (0 if keywords["b_format"] == torch.uint4 else 2 ** (bits - 1))

    def spread(table: Tensor) -> Tensor:
        for axis, size in enumerate(keywords["block_b"]):
            table = table.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
        return table

    if keywords.get("zero_b") is not None:
        values = values - spread(keywords["zero_b"].float())
    return _in_layers_order(values * spread(keywords["scale_b"].float()), keywords.get("a_columns"))
