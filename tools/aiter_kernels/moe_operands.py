"""The inputs of a mixture of experts: tokens sorted by expert, and quantised matrices."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from aiter_kernels.arrays import Array, read_only, shuffle_scales, shuffle_weights, unwritten
from rocke import quantize
from rocke.catalogue._accuracy import Real, real

EXPERTS = 4
TOP_K = 2

INT8 = np.dtype(np.int8)
INT4 = np.dtype(ml_dtypes.int4)
FP4 = np.dtype(ml_dtypes.float4_e2m1fn)

# What shares a scale, as in `rocke.quantize`.
BY_ROW: quantize.Block = (1, None)
BY_BLOCK = (128, 128)
BY_MICRO_BLOCK = (1, 32)


@dataclass(frozen=True)
class Routing:
    """The experts that each token chose, and the blocks of one expert that the kernels read."""

    experts: Array  # [tokens, TOP_K]
    weights: Array
    sorted_ids: Array  # a token's number, with the number of its choice in the top byte
    sorted_weights: Array
    block_experts: Array
    counts: Array  # of the sorted ids with their padding, and of the tokens


@cache
def route(tokens: int, block_rows: int) -> Routing:
    """Every token chooses expert 2, none chooses expert 1, and the other two share the rest."""
    random = np.random.default_rng(tokens)
    pairs = np.stack([np.full(tokens, 2), 3 * (random.permutation(tokens) % 3 == 0)], 1)
    experts = random.permuted(pairs, axis=1)
    weights = random.uniform(0.3, 1, experts.shape).astype(np.float32)

    room = (tokens - 1) * TOP_K + EXPERTS * block_rows
    ids, sorted_weights = unwritten(room, np.int32), unwritten(room, np.float32)
    block_experts = unwritten(-(-room // block_rows), np.int32)
    start = 0
    for expert in range(EXPERTS):
        token, choice = np.nonzero(experts == expert)
        padding = (0, -len(token) % block_rows)
        end = start + len(token) + padding[1]
        ids[start:end] = np.pad(choice << 24 | token, padding, constant_values=TOP_K << 24 | tokens)
        sorted_weights[start:end] = np.pad(weights[token, choice], padding)
        block_experts[start // block_rows : end // block_rows] = expert
        start = end
    counts = np.array([start, tokens], np.int32)
    arrays = (experts.astype(np.int32), weights, ids, sorted_weights, block_experts, counts)
    return Routing(*map(read_only, arrays))


@dataclass(frozen=True)
class Matrix:
    """Values [..., rows, K], and a scale for each block of them unless they have 16 bits."""

    values: Array
    scales: Array | None
    block: quantize.Block

    def real(self, index: Any = ...) -> Real:
        values = real(self.values[index])
        if self.scales is None:
            return values
        return values * quantize.expand(self.scales[index], values.shape, self.block)

    @cached_property
    def packed(self) -> Array:
        values = self.values
        if values.dtype == INT4:
            # A dword holds its four even elements, and then its four odd ones.
            values = values.reshape(-1, 4, 2).swapaxes(1, 2).reshape(values.shape)
        return read_only(quantize.pack(values) if values.dtype in (INT4, FP4) else values)

    @cached_property
    def as_weights(self) -> tuple[Array, Array | None]:
        """The values and the scales as the kernels read them, each with a row for an expert."""
        scales = self.scales
        if scales is not None and self.block == BY_MICRO_BLOCK:
            scales = shuffle_scales(scales.reshape(-1, scales.shape[-1]))
        values = shuffle_weights(self.packed)
        return values, None if scales is None else read_only(scales.reshape(EXPERTS, -1))

    def as_tokens(self, routing: Routing) -> tuple[Array, Array | None]:
        """The values and the scales as the kernels read them."""
        if self.scales is None:
            return self.packed, None
        if self.block != BY_MICRO_BLOCK:
            return self.packed, read_only(np.moveaxis(self.scales, -1, 0))
        # E8M0 scales are sorted like the tokens, and a row of padding has zeros.
        rows = np.pad(self.scales.view(np.uint8), [(0, 1), (0, 0)])
        in_order = rows[routing.sorted_ids[: routing.counts[0]] & 0xFFFFFF]
        scales = unwritten((-(-len(routing.sorted_ids) // 32) * 32, rows.shape[1]), np.uint8)
        scales[: len(in_order)] = shuffle_scales(in_order)[: len(in_order)]
        return self.packed, read_only(scales)


@lru_cache(maxsize=8)
def random_matrix(
    shape: tuple[int, ...], dtype: np.dtype[Any], block: quantize.Block, deviation: float
) -> Matrix:
    """Its values are whole numbers up to 120, or halves up to 6, so that a sum of up to 1,024
    products is exact in float32. A type of 16 bits has them times a power of two."""
    random = np.random.default_rng(shape)
    largest = {INT4: 7, FP4: 6}.get(dtype, 120)
    levels = np.clip(np.random.default_rng(0).normal(0, largest / 3, 256), -largest, largest)
    levels = levels if dtype == FP4 else levels.round()
    scale = deviation / levels.std()
    picks = random.integers(0, 256, shape, np.uint8)
    if dtype.itemsize == 2:
        return Matrix((levels * 2 ** np.round(np.log2(scale))).astype(dtype)[picks], None, block)
    blocks = [size // (each or size) for size, each in zip(shape[-2:], block)]
    exponents = np.log2(scale) + random.uniform(-1, 1, (*shape[:-2], *blocks))
    if block == BY_MICRO_BLOCK:
        scales = np.exp2(exponents.round()).astype(ml_dtypes.float8_e8m0fnu)
    else:
        scales = np.exp2(exponents).astype(np.float32)
    return Matrix(levels.astype(dtype)[picks], scales, block)
