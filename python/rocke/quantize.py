"""Prepares weights for `rocke.ops.gemm`: loads checkpoints, quantises, packs and pre-shuffles.

These run on the host, as weights are prepared once. Blocks are (rows, columns) of the last two
axes, with None for a whole axis; the last block along an axis may be short.
"""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rocke._arrays import dtype_name, numpy_dtype
from rocke._checkpoints import from_awq as from_awq
from rocke._checkpoints import from_gguf as from_gguf
from rocke._checkpoints import from_gptq as from_gptq
from rocke._checkpoints import from_mxfp4 as from_mxfp4

Block = tuple[int | None, int | None]
_MICRO_BLOCK = 32
_FOUR_BITS = ("i4", "u4", "fp4e2m1")


def scaled(x: Any, dtype: Any, block: Block = (None, None)) -> tuple[NDArray[Any], NDArray[Any]]:
    """(values, float32 scales), with each block's largest magnitude at the end of the range."""
    x, kind = _finite(x), _signed_narrow(dtype)
    scales = _scales(_reduced(np.maximum, np.abs(x), block), _limits(kind)[1], [np.float32])
    return _rounded(x / expand(scales, x.shape, block), kind), scales


def microscaled(x: Any, dtype: Any, axis: int = -1) -> tuple[NDArray[Any], NDArray[Any]]:
    """(values, E8M0 scales) in an MX format. `axis` is K: -1 for a, and -2 for b."""
    x, kind = _finite(x), _signed_narrow(dtype)
    block = (1, _MICRO_BLOCK) if _k_axis(axis) == -1 else (_MICRO_BLOCK, 1)
    largest = _reduced(np.maximum, np.abs(x), block)
    exponents = np.where(largest > 0, np.frexp(largest)[1] - np.frexp(_limits(kind)[1])[1], -127)
    scales = (np.clip(exponents, -127, 127) + 127).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
    factors = expand(scales, x.shape, block)
    held = _rounded(x / factors, kind)
    lost = exponents > 127
    if (exponents < -127).any():
        # Under the least scale, a block is kept if it is as exact as its largest value would be.
        digit = 2 / _limits(kind)[1] if "int" in kind.name else float(ml_dtypes.finfo(kind).eps)
        errors = _reduced(np.maximum, np.abs(held.astype(np.float64) * factors - x), block)
        lost |= (exponents < -127) & (errors > largest * digit / 2)
    if lost.any():
        raise _no_scale(np.exp2(exponents[lost][0]), scales.dtype)
    return held, scales


def int4(weights: Any, group_size: int = 128, scale_dtype: Any = None) -> dict[str, Any]:
    """Weights [..., K, N] as keywords of gemm: `gemm(x, **int4(weights))`.

    Each `group_size` weights along K share a scale and a zero point. Unless `scale_dtype` is given,
    the scales are float16, or float32 if some group is too small for that: under about 2e-6.
    """
    x, block = _finite(weights), (group_size, 1)
    low = np.minimum(_reduced(np.minimum, x, block), 0)
    high = np.maximum(_reduced(np.maximum, x, block), 0)
    kinds = ["f16", "f32"] if scale_dtype is None else [dtype_name(scale_dtype)]
    scales = _scales(high - low, 15, [numpy_dtype(kind) for kind in kinds])
    zeros = _rounded(-low / scales.astype(np.float64), np.dtype(ml_dtypes.uint4)).astype(np.uint8)
    steps = x / expand(scales, x.shape, block) + expand(zeros, x.shape, block)
    packed = pack(_rounded(steps, np.dtype(ml_dtypes.uint4)), axis=-2)
    return {"b": packed, "b_format": "uint4", "scale_b": scales, "zero_b": zeros, "block_b": block}


def expand(table: Any, shape: tuple[int, ...], block: Block) -> NDArray[np.float64]:
    """A number for each block, repeated over a matrix of `shape`."""
    table = np.asarray(table).astype(np.float64)
    for axis, size in zip((-2, -1), block):
        if size is not None and table.shape[axis] != 1:
            table = table.take(np.arange(shape[axis]) // size, axis)
    return np.asarray(table)


def pack(values: Any, axis: int = -1) -> NDArray[np.uint8]:
    """int4, uint4 or float4 values, two to a byte and contiguous along `axis`, which is K."""
    values = np.asarray(values)
    if dtype_name(values.dtype) not in _FOUR_BITS:
        raise TypeError(f"pack takes int4, uint4 or float4_e2m1fn, not {values.dtype}.")
    codes = values.view(np.uint8).swapaxes(_k_axis(axis), -1) & 15
    if codes.shape[-1] % 2:
        raise ValueError(f"K is {codes.shape[-1]}, but must be even. Pad it with a zero.")
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4).swapaxes(axis, -1)


def unpack(packed: Any, dtype: Any, axis: int = -1) -> NDArray[Any]:
    """The reverse of `pack`."""
    packed = np.asarray(packed)
    if packed.itemsize != 1 or dtype_name(dtype) not in _FOUR_BITS:
        raise TypeError(
            "unpack takes bytes to int4, uint4 or float4_e2m1fn, "
            f"not {packed.dtype} to {numpy_dtype(dtype_name(dtype))}."
        )
    pairs = packed.view(np.uint8).swapaxes(_k_axis(axis), -1)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])
    return codes.view(numpy_dtype(dtype_name(dtype))).swapaxes(axis, -1)


def preshuffle(b: Any, tile_n: int, tile_k: int) -> NDArray[Any]:
    """B [N, K] as [K tiles, N tiles, tile_n, tile_k], for a spec with `preshuffle_b`."""
    b = np.asarray(b)
    if b.ndim != 2 or min(tile_n, tile_k) < 1:
        raise ValueError(
            f"B must be [N, K] and the tile positive, not {b.shape} and {tile_n}x{tile_k}."
        )
    b = np.pad(b, [(0, -b.shape[0] % tile_n), (0, -b.shape[1] % tile_k)])
    tiles = b.reshape(b.shape[0] // tile_n, tile_n, b.shape[1] // tile_k, tile_k)
    return np.ascontiguousarray(tiles.transpose(2, 0, 1, 3))


def to_tf32(x: Any, nearest: bool = True) -> NDArray[np.float32]:
    """float32 with the last 13 bits clear: rounded to nearest even, or else cut off."""
    x = np.asarray(x, np.float32)
    bits = x.view(np.uint32).astype(np.uint64)
    if nearest:
        bits = bits + 0xFFF + (bits >> 13 & 1)
    return np.where(np.isnan(x), np.nan, (bits & 0xFFFFE000).astype(np.uint32).view(np.float32))


def _k_axis(axis: int) -> int:
    if axis not in (-1, -2):
        raise ValueError(f"axis is K, which is -1 in a and -2 in b; not {axis}.")
    return axis


def _finite(x: Any) -> NDArray[np.float64]:
    real = np.asarray(x).astype(np.float64)
    if real.ndim < 2 or not np.isfinite(real).all():
        raise ValueError("what is quantised must have at least two axes, and be finite.")
    return real


def _signed_narrow(dtype: Any) -> np.dtype[Any]:
    kind = numpy_dtype(dtype_name(dtype))
    if kind.itemsize != 1 or kind == np.bool_ or _limits(kind)[0] >= 0:
        raise TypeError(
            f"a scale alone quantises to a signed type of at most 8 bits, not to {kind}. "
            "For unsigned weights with a zero point, use int4()."
        )
    return kind


def _reduced(combine: np.ufunc, x: NDArray[Any], block: Block) -> NDArray[Any]:
    if np.array(block, object).shape != (2,) or any(
        size is not None and size < 1 for size in block
    ):
        raise ValueError(f"a block is two sizes, each positive or None; not {block}.")
    for axis, size in zip((-2, -1), block):
        x = combine.reduceat(x, np.arange(0, x.shape[axis], size or max(x.shape[axis], 1)), axis)
    return x


def _scales(spans: NDArray[np.float64], steps: float, kinds: list[Any]) -> NDArray[Any]:
    """Scales that take `steps` to cover each span, in the first kind that is fine enough."""
    wanted = spans / steps
    for kind in kinds:
        limits = ml_dtypes.finfo(kind)
        if wanted.max(initial=0) > float(limits.max):
            raise _no_scale(wanted.max(), kind)
        least = float(limits.smallest_subnormal)
        # A block of zeros gets a normal scale, which no arithmetic flushes.
        scales = np.where(spans > 0, np.maximum(wanted, least), float(limits.tiny)).astype(kind)
        # One that was rounded down by much would cut off the block's ends, so it takes the next.
        codes = scales.view(f"u{scales.itemsize}")
        codes += scales.astype(np.float64) < wanted * (1 - 2**-8)
        # float32 holds nothing finer than its own least step, and rounds to a half of it.
        coarse = spans < least / 2 if kind == np.float32 else scales.astype(float) > wanted * 1.25
        lost = coarse & (spans > 0) & (wanted < float(limits.tiny))
        if not lost.any():
            return scales
    raise _no_scale(wanted[lost][0], kinds[-1])


def _no_scale(scale: float, kind: Any) -> ValueError:
    kind = np.dtype(kind)
    widest = kind.name in ("float32", "float8_e8m0fnu")
    first = "Divide" if widest else "Give int4() a wider scale_dtype, or divide"
    return ValueError(
        f"these values need a scale of {scale:.3g}, which {kind} cannot hold. {first} them "
        "by a constant and pass it as alpha. Set to zero any that are too small to matter."
    )


def _limits(kind: np.dtype[Any]) -> tuple[float, float]:
    limits = ml_dtypes.iinfo(kind) if "int" in kind.name else ml_dtypes.finfo(kind)
    return float(limits.min), float(limits.max)


def _rounded(x: NDArray[Any], kind: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(np.clip(np.rint(x) if "int" in kind.name else x, *_limits(kind))).astype(kind)
