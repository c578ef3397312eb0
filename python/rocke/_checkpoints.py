"""The tensors of quantised checkpoints as keywords of `gemm`. docs/checkpoints.md has the layouts.

Each loader moves bits and changes no value. Codes end up contiguous along K, and tables along N.
"""

import math
import sys
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rocke._arrays import dtype_name, numpy_dtype, torch_dtype

Keywords = dict[str, Any]
Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

_WORDS = ("int32", "uint32")
_FLOATS = ("float16", "bfloat16", "float32")
_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # that the nibbles of a word hold
# GGUF's number for each type, and the weights and bytes of its block.
_GGUF = {"Q4_0": (2, 32, 18), "Q8_0": (8, 32, 34), "Q4_K": (12, 256, 144), "Q6_K": (14, 256, 210)}
_PIECE_BYTES = 1 << 18  # converted at a time, so that the steps between stay in the cache


def from_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    version: int = 1,
    borrows: bool = False,
    name: str = "",
) -> Keywords:
    """A GPTQ layer as keywords of gemm: `gemm(x, **from_gptq(qweight, qzeros, scales, g_idx))`.

    Args:
        qweight: [..., K * bits / 32, N] of int32. Leading axes are experts, in all four tensors.
        qzeros: [..., groups, N * bits / 32] of int32.
        scales: [..., groups, N].
        g_idx: [..., K], the group of each row. If it reorders them, the result has `a_columns`.
        bits: 4 or 8. By default it follows from the shapes, as does `group_size`, where -1 is K.
        version: 1 stores each zero point less one, and 2 (the format "gptq_v2") as it is.
        borrows: version 1 took those ones from whole words, as GPTQModel does, so that a zero point
            of 0 borrowed from the next column's.
        name: the layer's, for errors.
    """
    layer = _Layer(name, qweight)
    if version not in (1, 2):
        raise layer.error("qzeros", f"has version 1 or 2, not {version!r}")
    if borrows and version == 2:
        raise layer.error("qzeros", "of version 2 has borrowed nothing. Leave out borrows")
    words = layer.read("qweight", qweight, _WORDS, 2).view(np.uint32)
    zeros = layer.read("qzeros", qzeros, _WORDS, 2)
    *experts, rows, n = words.shape
    table = layer.group_scales(scales, experts, n)
    if bits is None:
        bits = {n // 8: 4, n // 4: 8}.get(zeros.shape[-1])
    if bits not in (4, 8) or n * bits % 32:
        raise layer.error(
            "qzeros",
            f"has shape {zeros.shape}, but must pack {n} columns of 4 or 8 bits"
            + ("" if bits is None else f"; bits is {bits!r}"),
        )
    layer.require_shape("qzeros", zeros, (*table.shape[:-1], n * bits // 32), "scales")
    k, groups = rows * 32 // bits, table.shape[-2]

    order = None
    if g_idx is None or tuple(getattr(g_idx, "shape", ())) == (0,):
        size = layer.group_size(k, groups, group_size)
    else:
        size, order = layer.sorted_groups(g_idx, (*experts, k), groups, group_size)
    codes = np.empty((*experts, n, rows), np.uint32)
    for expert in np.ndindex(*experts):
        _transpose_rows(
            words[expert], None if order is None else order[expert], bits, codes[expert]
        )
    if borrows:
        points = _fields(zeros.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
    else:
        points = _fields(zeros, bits) + np.uint8(version == 1) & np.uint8(2**bits - 1)
    keywords = _grouped(codes.view(np.uint8), table, points, bits, size)
    return layer.result(keywords if order is None else keywords | {"a_columns": order})


def from_awq(
    qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None, name: str = ""
) -> Keywords:
    """An AWQ layer, in its usual "gemm" layout, as keywords of gemm.

    Args:
        qweight: [..., K, N / 8] of int32. Leading axes are experts, in all three tensors.
        qzeros: [..., groups, N / 8] of int32.
        scales: [..., groups, N].
        group_size: by default it follows from the shapes. -1 is K.
        name: the layer's, for errors.
    """
    layer = _Layer(name, qweight)
    words = layer.read("qweight", qweight, _WORDS, 2).view(np.uint32)
    zeros = layer.read("qzeros", qzeros, _WORDS, 2)
    *experts, k, across = words.shape
    if k % 8:
        raise layer.error("qweight", f"has {k} rows, but K must be a multiple of 8")
    table = layer.group_scales(scales, experts, 8 * across)
    layer.require_shape("qzeros", zeros, (*table.shape[:-1], across), "scales")
    size = layer.group_size(k, table.shape[-2], group_size)
    codes = np.empty((*experts, across, 8, k // 8), np.uint32)
    for expert in np.ndindex(*experts):
        _transpose_nibbles(words[expert], codes[expert])
    points = _fields(zeros, 4).reshape(*zeros.shape, 8)[..., np.argsort(_AWQ_COLUMNS)]
    rows = codes.view(np.uint8).reshape(*experts, 8 * across, k // 2)
    return layer.result(_grouped(rows, table, points.reshape(table.shape), 4, size))


def from_gguf(
    data: Any, tensor_type: Any = None, shape: Sequence[int] | None = None, *, name: str = ""
) -> Keywords:
    """A GGUF weight [..., N, K] as keywords of gemm, which then computes `x @ weight.T`.

    Args:
        data: its bytes, [..., N, bytes of a row]; or a tensor of `gguf.GGUFReader`, alone.
        tensor_type: Q4_0, Q8_0, Q4_K or Q6_K: the name, GGUF's number or its enumeration.
        shape: (..., N, K), which bytes with one axis need. GGUF itself lists K first.
        name: the tensor's, for errors.
    """
    if hasattr(data, "tensor_type"):
        if tensor_type is not None:
            raise TypeError(f"{data.name} has its own type. Leave out tensor_type.")
        name, tensor_type, data = name or data.name, data.tensor_type, data.data
    layer, what = _Layer("", data), name or "data"
    said = str(getattr(tensor_type, "name", tensor_type)).upper()
    kind = next((each for each, row in _GGUF.items() if said in (each, str(row[0]))), None)
    if kind is None:
        raise layer.error(what, f"has the type {said}, but rocke reads {', '.join(_GGUF)}")
    _, weights, size = _GGUF[kind]
    stored = layer.read(what, data, ("uint8", "int8"), 2 if shape is None else 1).view(np.uint8)
    if shape is not None:
        shape = tuple(map(int, shape))
        if len(shape) < 2 or min(shape) < 1 or shape[-1] % weights:
            raise layer.error(what, f"cannot be {shape}: {kind} is [..., N, {weights} * blocks]")
        wanted = (*shape[:-1], shape[-1] // weights * size)
        layer.require_shape(
            what, stored, wanted if stored.ndim > 1 else (math.prod(wanted),), f"{kind} of {shape}"
        )
        stored = stored.reshape(wanted)
    if stored.shape[-1] % size:
        raise layer.error(
            what, f"has rows of {stored.shape[-1]} bytes, but a block of {kind} has {size}"
        )
    blocks = stored.reshape(*stored.shape[:-1], -1, size)
    halves = blocks.view(np.float16)
    scales = halves[..., -1] if kind == "Q6_K" else halves[..., : 2 if kind == "Q4_K" else 1]
    scales = np.ascontiguousarray(scales)
    layer.require_finite(what, scales, "a block's scale")

    if weights == 256:
        rows = _by_rows(_q4_k_rows if kind == "Q4_K" else _q6_k_rows, blocks)
        return layer.result({"b": rows, "b_format": f"planar_{kind.lower()}"})
    keywords = {"scale_b": scales[..., 0].swapaxes(-1, -2), "block_b": (32, 1)}
    if kind == "Q8_0":
        rows = _by_rows(lambda x: x[..., 2:], blocks)
        return layer.result({"b": rows.view(np.int8), "b_format": "int8"} | keywords)
    rows = _by_rows(lambda x: _in_order(x[..., 2:], 16) ^ np.uint8(0x88), blocks)
    return layer.result({"b": rows, "b_format": "int4"} | keywords)


def from_mxfp4(blocks: Any, scales: Any, *, name: str = "") -> Keywords:
    """An MXFP4 weight [..., N, K], as gpt-oss stores it, as keywords of gemm.

    Args:
        blocks: [..., N, K / 32, 16] or [..., N, K / 2] of uint8.
        scales: [..., N, K / 32] of uint8 or float8_e8m0fnu.
        name: the layer's, for errors.
    """
    layer = _Layer(name, blocks)
    codes = layer.read("blocks", blocks, ("uint8", "float4_e2m1fn_x2"), 2)
    table = layer.read("scales", scales, ("uint8", "float8_e8m0fnu"), 2).view(np.uint8)
    flat = (*table.shape[:-1], 16 * table.shape[-1])
    if codes.shape not in ((*table.shape, 16), flat):
        raise layer.error(
            "blocks",
            f"has shape {codes.shape}, but {layer.prefix}scales has shape {table.shape} "
            f"and so needs {(*table.shape, 16)}",
        )
    layer.require_finite("scales", np.where(table == 255, np.float16("nan"), np.float16(0)))
    return layer.result(
        {
            "b": codes.reshape(flat).copy(),
            "b_format": "fp4",
            "scale_b": table.swapaxes(-1, -2).view(ml_dtypes.float8_e8m0fnu),
            "block_b": (32, 1),
        }
    )


class _Layer:
    """Reads a layer's tensors as NumPy arrays, names them in errors, and gives back their kind."""

    def __init__(self, name: str, first: Any) -> None:
        self.prefix = f"{name}." if name else ""
        self._device = first.device if _is_torch(first) else None

    def error(self, what: str, why: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"{self.prefix}{what} {why}.")

    def read(self, what: str, given: Any, types: tuple[str, ...], axes: int) -> NDArray[Any]:
        if isinstance(given, (bytes, bytearray, memoryview)):
            given = np.frombuffer(given, np.uint8)
        if not _is_torch(given) and not isinstance(given, np.ndarray):
            why = f"must be a NumPy or PyTorch array, not {type(given).__name__}"
            raise self.error(what, why, TypeError)
        if (held := str(given.dtype).removeprefix("torch.")) not in types:
            raise self.error(what, f"holds {held}, but must hold {' or '.join(types)}", TypeError)
        if given.ndim < axes or 0 in given.shape:
            why = f"has shape {tuple(given.shape)}, but needs {axes} or more axes, and none empty"
            raise self.error(what, why)
        if isinstance(given, np.ndarray):
            return np.ascontiguousarray(given)
        if given.is_meta:
            raise self.error(what, "is on the meta device, and so has no values")
        raw = given.detach().reshape(-1).contiguous().view(torch_dtype("u8")).cpu().numpy()
        kind = np.uint8 if held.endswith("_x2") else numpy_dtype(held)
        return np.asarray(raw.view(kind).reshape(tuple(given.shape)))

    def require_shape(
        self, what: str, array: NDArray[Any], shape: tuple[int, ...], by: str
    ) -> None:
        if array.shape != shape:
            raise self.error(what, f"has shape {array.shape}, but {self.prefix}{by} needs {shape}")

    def require_finite(self, what: str, scales: NDArray[Any], each: str = "a scale") -> None:
        if not (finite := np.isfinite(scales)).all():
            at = tuple(map(int, np.unravel_index(finite.argmin(), finite.shape)))
            raise self.error(what, f"has {each} that is not finite: {scales[at]} at {at}")

    def group_scales(self, scales: Any, experts: list[int], n: int) -> NDArray[Any]:
        table = self.read("scales", scales, _FLOATS, 2)
        self.require_shape("scales", table, (*experts, table.shape[-2], n), "qweight")
        self.require_finite("scales", table)
        return table

    def group_size(self, k: int, groups: int, stated: int | None, what: str = "scales") -> int:
        """The last group may be short, if the size is stated."""
        size = k if stated == -1 else stated
        if size is None:
            size = k // groups
            usual = [2**i for i in range(4, 13) if -(-k // 2**i) == groups > 1]
            if usual and usual[0] * groups != k:
                why = f"has {groups} groups for the {k} rows of {self.prefix}qweight"
                raise self.error(what, f"{why}. If that is right, give group_size")
        if not isinstance(size, Integral) or size < 1 or -(-k // size) != groups:
            why = f"does not fit {self.prefix}qweight: {k} rows are not {groups} groups of {size!r}"
            raise self.error(what, why)
        if groups > 1 and size % 16:
            raise self.error(what, f"has groups of {size} rows, but they must be a multiple of 16")
        return min(int(size), k)

    def sorted_groups(
        self, g_idx: Any, shape: tuple[int, ...], groups: int, stated: int | None
    ) -> tuple[int, NDArray[np.int32] | None]:
        """The size of a group, and the rows sorted by group unless they already are."""
        index, k = self.read("g_idx", g_idx, ("int32", "int64"), 1), shape[-1]
        self.require_shape("g_idx", index, shape, "qweight")
        if (bad := (index < 0) | (index >= groups)).any():
            raise self.error("g_idx", f"names group {index[bad][0]}, but there are {groups}")
        order = np.argsort(index, kind="stable")
        rows = np.take_along_axis(index, order, -1).reshape(-1, k)
        size = self.group_size(k, groups, stated) if stated else int((rows[0] == 0).sum())
        if size == 0 or -(-k // size) != groups or (rows != np.arange(k) // size).any():
            why = f"must give each of {groups} groups as many rows; only the last may have fewer"
            raise self.error("g_idx", why)
        size = self.group_size(k, groups, size, "g_idx")
        return size, None if (order == np.arange(k)).all() else order.astype(np.int32)

    def result(self, keywords: Keywords) -> Keywords:
        """b comes as [..., N, K]. Only scale_b may be the checkpoint's memory, and is copied."""
        for key, value in keywords.items():
            if isinstance(value, np.ndarray):
                value = value.copy() if key == "scale_b" else np.ascontiguousarray(value)
                if self._device is not None:
                    raw = sys.modules["torch"].from_numpy(value.view(np.uint8))
                    value = raw.to(self._device).view(torch_dtype(dtype_name(value.dtype)))
                keywords[key] = value.swapaxes(-1, -2) if key == "b" else value
        return keywords


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _fields(words: NDArray[Any], bits: int) -> Bytes:
    """Each word's fields, from its low end, along the last axis."""
    whole = words.view(np.uint8)
    if bits == 8:
        return whole
    return np.stack([whole & 15, whole >> 4], -1).reshape(*words.shape[:-1], -1)


def _grouped(rows: Bytes, scales: NDArray[Any], zeros: Bytes, bits: int, size: int) -> Keywords:
    """Unsigned codes become signed if all zero points are in the middle, and 8-bit ones always."""
    keywords: Keywords = {"b": rows, "scale_b": scales, "block_b": (size, 1)}
    symmetric = bool((zeros == 2 ** (bits - 1)).all())
    if bits == 8:
        rows ^= 0x80
        keywords |= {"b": rows.view(np.int8), "b_format": "int8"}
        return keywords if symmetric else keywords | {"zero_b": (zeros ^ 0x80).view(np.int8)}
    if not symmetric:
        return keywords | {"b_format": "uint4", "zero_b": zeros}
    rows ^= 0x88
    return keywords | {"b_format": "int4"}


def _transpose_rows(words: Words, order: NDArray[np.int32] | None, bits: int, to: Words) -> None:
    """Words of neighbours along K, from [K, N] to [N, K], with those rows in `order`."""
    each, step = 32 // bits, max(_PIECE_BYTES // 4 // len(words), 16)
    for first in range(0, words.shape[1], step):
        piece = np.ascontiguousarray(words[:, first : first + step])
        if order is not None:
            given, piece = piece, np.zeros_like(piece)
            for place in range(each):
                word, field = np.divmod(order[place::each].astype(np.uint32), each)
                taken = given.take(word, 0)
                taken >>= field[:, None] * bits
                taken &= 2**bits - 1
                taken <<= place * bits
                piece |= taken
        to[first : first + step] = piece.T


def _transpose_nibbles(words: Words, to: Words) -> None:
    """AWQ's [K, N / 8] to [N / 8, 8, K / 8]. Each square of 8x8 exchanges ever smaller corners."""
    step = max(_PIECE_BYTES // 4 // len(words), 16)
    for first in range(0, words.shape[1], step):
        rows = words[:, first : first + step].reshape(len(words) // 8, 8, -1).swapaxes(0, 1).copy()
        for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            upper, lower = rows.reshape(4 // side, 2, -1).swapaxes(0, 1)
            differences = (upper >> 4 * side ^ lower) & mask
            lower ^= differences
            upper ^= differences << 4 * side
        for row, column in zip(rows, _AWQ_COLUMNS):
            to[first : first + step, column] = row.T


def _by_rows(convert: Callable[[Bytes], Bytes], blocks: Bytes) -> Bytes:
    """[..., blocks, bytes] to [..., bytes of a row], some rows at a time."""
    rows = blocks.reshape(-1, *blocks.shape[-2:])
    step = max(_PIECE_BYTES // rows[0].size, 1)
    result = np.empty((len(rows), *convert(rows[:1]).shape[1:]), np.uint8)
    for first in range(0, len(rows), step):
        result[first : first + step] = convert(rows[first : first + step])
    return result.reshape(*blocks.shape[:-2], -1)


def _in_order(codes: Bytes, run: int) -> Bytes:
    """Pairs of neighbours, from runs of bytes whose low halves come before their high ones."""
    twos = np.ascontiguousarray(codes).view(np.uint16)
    halves = [(x | x >> 4).astype(np.uint8) for x in (twos & 0x0F0F, twos >> 4 & 0x0F0F)]
    return (
        np.stack([x.view(f"V{run // 2}") for x in halves], -1).view(np.uint8).reshape(codes.shape)
    )


def _planes(*planes: NDArray[Any]) -> Bytes:
    rows = np.hstack([np.ascontiguousarray(x).view(np.uint8).reshape(len(x), -1) for x in planes])
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 16))) if rows.shape[1] % 16 else rows


def _q4_k_rows(blocks: Bytes) -> Bytes:
    # Three words hold six bits of each scale and min. Those of the last four runs are in pieces.
    factors, scales, mins, rest = np.moveaxis(blocks.view(np.uint32)[..., :4], -1, 0)
    lows = [mins & 0x0F0F0F0F, rest >> 4 & 0x0F0F0F0F]
    lows = [(x | x >> 4) & 0x00FF00FF for x in lows]
    lows = [(x | x >> 8) & 0xFFFF for x in lows]
    header = [
        factors,
        lows[0] | lows[1] << 16,
        scales & 0x3F3F3F3F | mins << 2 & 0xC0C0C0C0,
        rest & 0x0F0F0F0F | scales >> 2 & 0x30303030 | mins & 0xC0C0C0C0,
    ]
    return _planes(_in_order(blocks[..., 16:], 32), np.stack(header, -1))


def _q6_k_rows(blocks: Bytes) -> Bytes:
    # A word has the high bits of four neighbours in each of four runs. A product gathers one run's.
    words = np.ascontiguousarray(blocks[..., 128:192]).view(np.uint32)
    words = words.reshape(-1, 2, 2).swapaxes(1, 2).reshape(len(blocks), -1)
    runs = [((words >> 2 * i & 0x03030303) * 0x01041040 >> 24).astype(np.uint8) for i in range(4)]
    high = np.stack([run.view(np.uint64) for run in runs], -1)
    return _planes(_in_order(blocks[..., :128], 64), high, blocks[..., 192:208], blocks[..., 208:])
