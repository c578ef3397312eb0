"""Attention forward in mixed formats of 4 to 8 bits: the kernels of hsa/ARCH/fmha_v4_fwd."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from aiter_kernels.arrays import BF16, Array, read_only, unwritten
from aiter_kernels.attention import launch_forward
from aiter_kernels.attention_findings import findings_of
from aiter_kernels.attention_problem import Attention, Strides
from aiter_kernels.case import ARCHES, Case, read_table
from rocke import quantize
from rocke.catalogue._accuracy import Real, real, worst_error
from rocke.catalogue.attention import _sequences
from rocke.devices import Device

FAMILY = "Attention forward, mixed formats"
OBJECTS = {FAMILY: ("fmha_v4_fwd/*",)}

_FP6, _FP4 = np.dtype(ml_dtypes.float6_e2m3fn), np.dtype(ml_dtypes.float4_e2m1fn)
# As AITER's table numbers them.
_FORMATS: dict[str, np.dtype[Any]] = {
    "3": np.dtype(ml_dtypes.float8_e4m3fn),
    "4": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "7": _FP6,
    "9": _FP4,
    "10": np.dtype(np.int8),
}
_PER_CHANNEL, _MICROSCALED = "4", "5"

_TILE = 128  # of keys
# A weight is rounded to fp8. Most of these kernels make it from the bits of its logarithm, as if
# 2**x were linear between whole numbers, and the code 0 then stands for 2**-7.
_WEIGHT_ERROR, _LEAST_WEIGHT = 2**-4 + 2 / (math.e * math.log(2)) - 1, 2**-7


@dataclass(frozen=True)
class _Operand:
    values: Real
    data: Array
    strides: Strides
    scales: Array  # [batch, head, ...], or one number


def _packed(x: Array) -> Array:
    """The bits of the last axis end to end, from the lowest."""
    width = ml_dtypes.finfo(x.dtype).bits
    bits = np.unpackbits(x.view(np.uint8)[..., None], -1, width, "little")
    return np.packbits(bits.reshape(*x.shape[:-1], -1), -1, "little")


def _in_tiles(x: Array) -> Array:
    """[batch, token, head, n] as [batch, head, tile, token, n], with zeros after the last token."""
    x = np.pad(x.swapaxes(1, 2), [(0, 0), (0, 0), (0, -x.shape[1] % _TILE), (0, 0)])
    return x.reshape(*x.shape[:2], -1, _TILE, x.shape[3])


def _reordered(tiles: Array, shape: tuple[int, ...], order: tuple[int, ...]) -> Array:
    """Each tile, taken to have `shape`, with its axes in another order and then flattened."""
    moved = tiles.reshape(-1, *shape).transpose(0, *(1 + axis for axis in order))
    return moved.reshape(*tiles.shape[:3], -1)


def _tiled(values: Real, tiles: Array, scales: Array, spare: int = 0) -> _Operand:
    """AITER allocates `spare` bytes after the last tile."""
    batch, head, tile, _ = tiles.strides
    data = read_only(np.pad(tiles.ravel(), (0, spare)))
    return _Operand(values, data, Strides(head, batch, tile // _TILE), scales)


def _scaled(x: Real, dtype: np.dtype[Any], mode: str) -> _Operand:
    """With one scale in all, or one for each channel of a head."""
    if mode == _PER_CHANNEL:
        held, scales = quantize.scaled(x.swapaxes(1, 2), dtype, (None, 1))
        data = read_only(held.swapaxes(1, 2))
        values, scales = real(data) * scales.swapaxes(1, 2), scales[:, :, 0]
    else:
        held, scales = quantize.scaled(x.reshape(1, -1), dtype)
        data = read_only(held.reshape(x.shape))
        values, scales = real(data) * scales, scales[0]
    return _Operand(values, data, Strides.of(data), read_only(scales))


def _queries(x: Real, dtype: np.dtype[Any], mode: str) -> _Operand:
    if mode != _MICROSCALED:
        return _scaled(x, dtype, mode)
    held, scales = quantize.microscaled(x, dtype)
    values, data = real(held) * real(scales).repeat(32, -1), read_only(_packed(held))
    return _Operand(values, data, Strides.of(data), read_only(scales.view(np.uint8)).swapaxes(1, 2))


def _keys(x: Real, dtype: np.dtype[Any], mode: str) -> _Operand:
    """Under 8 bits, a tile is stored as it will lie in LDS."""
    plain = _queries(x, dtype, mode)
    if dtype not in (_FP4, _FP6):
        return plain
    tiles = _in_tiles(plain.data)
    if dtype == _FP4:
        return _tiled(plain.values, _reordered(tiles, (_TILE, 4, 16), (1, 0, 2)), plain.scales)
    # A lane reads the 24 bytes of 32 channels as 16 and 8.
    runs = _reordered(tiles, (4, 32, 4, 24), (0, 2, 1, 3)).reshape(*tiles.shape[:3], -1, 24)
    parts = [part.reshape(*tiles.shape[:3], -1) for part in (runs[..., :16], runs[..., 16:])]
    parts.append(np.zeros((*tiles.shape[:3], 4096), np.uint8))
    # Its scales follow twice, the second time from one byte further on.
    scales = _in_tiles(plain.scales.swapaxes(1, 2))
    further = np.pad(scales.reshape(*scales.shape[:2], -1)[..., 1:], [(0, 0), (0, 0), (0, 1)])
    parts += [_reordered(s, (4, 32, 4), (1, 0, 2)) for s in (scales, further.reshape(scales.shape))]
    return _tiled(plain.values, np.concatenate(parts, -1), plain.scales, spare=256)


def _values(x: Real, dtype: np.dtype[Any], mode: str) -> _Operand:
    """32 tokens share a microscale, and are stored in the order in which a wave holds weights."""
    if mode != _MICROSCALED:
        return _scaled(x, dtype, mode)
    held, scales = quantize.microscaled(_in_tiles(x), dtype, axis=-2)
    values = (real(held) * real(scales).repeat(32, -2)).reshape(*held.shape[:2], -1, x.shape[3])
    # A tile's tokens are axes 0 to 3, and its channels 4 and 5.
    order, spare = ((4, 0, 2, 1, 3, 5), 64) if dtype == _FP4 else ((4, 0, 5, 2, 1, 3), 256)
    tiles = _packed(_reordered(held, (4, 4, 2, 4, 4, 32), order))
    scales = read_only(_reordered(scales.view(np.uint8), (4, 4, 32), (0, 2, 1)))
    return _tiled(values.swapaxes(1, 2)[:, : x.shape[1]], tiles, scales, spare)


def _operands(row: dict[str, str], p: Attention) -> list[_Operand]:
    rng = np.random.default_rng(0)
    to_base_2, microscaled = p.scale * math.log2(math.e), row["q_scale_mode"] == _MICROSCALED
    # Logits with a deviation of 4 leave an output that is large beside its slack.
    sizes = (4 * to_base_2 if microscaled else 4, 1, 1)
    q, k, v = (
        make(rng.normal(0, size, shape), _FORMATS[row[f"{x}_format"]], row[f"{x}_scale_mode"])
        for x, make, size, shape in zip("qkv", (_queries, _keys, _values), sizes, p.shapes())
    )
    if microscaled:
        # Such queries already hold the scale of the logits.
        return [replace(q, values=q.values / to_base_2), k, v]
    # Some kernels multiply q by the whole scale and round it again. A power of 2 keeps that exact.
    whole = real(q.scales) * real(k.scales) * to_base_2
    scales = read_only(q.scales * np.exp2(np.rint(np.log2(whole))) / whole, np.float32)
    return [replace(q, values=real(q.data) * scales, scales=scales), k, v]


def _check(file: Path, row: dict[str, str], p: Attention, device: Device) -> float:
    operands = _operands(row, p)
    out = unwritten(p.shapes()[3], BF16)
    inputs, scales = [x.data for x in operands], [x.scales for x in operands]
    launch_forward(device, file, p, inputs, out, None, scales, [x.strides for x in operands])
    errors = []
    for s in _sequences(*(x.values for x in operands)):
        least = _LEAST_WEIGHT * s.weights.max(2, keepdims=True)
        moved = np.minimum(s.weights, np.maximum(_WEIGHT_ERROR * s.weights, least))
        # The output is divided by the sum of the rounded weights.
        exact = s.weights @ s.v
        slack = moved @ abs(s.v) + moved.sum(2, keepdims=True) * abs(exact)
        errors.append(worst_error(out[s.queries].swapaxes(0, 1), exact, slack))
    return max(errors)


def cases(checkout: Path) -> Iterator[Case]:
    for arch in ARCHES:
        folder = checkout / "hsa" / arch / "fmha_v4_fwd"
        for row in read_table(folder / "fmha_v4_fwd.csv"):
            # Those with microscales on v bound k or v by the count of keys, and so lose channels
            # of a last tile that is not full.
            keys = 5 * _TILE if row["v_scale_mode"] == _MICROSCALED else 600
            p, file = Attention((270, 270), (keys, keys), 2, 2, 128, 128), folder / row["co_name"]
            check = partial(_check, file, row, p)
            yield Case(FAMILY, arch, file, str(p), check, findings_of(file))
