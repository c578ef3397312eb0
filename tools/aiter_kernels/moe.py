"""Mixtures of experts in one kernel: both products, and the activation between them.

A workgroup takes a block of one expert's tokens and a slice of its hidden units. It quantises the
activations of that slice, multiplies them by the second weights, and adds the result to the output
with atomics of 16 bits.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from aiter_kernels.arrays import BF16, Array, fp8_of, read_only, unwritten, zeros
from aiter_kernels.case import ARCHES, Case, read_table
from aiter_kernels.launch import in_slots, launch
from aiter_kernels.moe_findings import fused_findings, is_spoiled
from aiter_kernels.moe_operands import (
    BY_BLOCK,
    BY_MICRO_BLOCK,
    BY_ROW,
    EXPERTS,
    FP4,
    INT4,
    INT8,
    TOP_K,
    Matrix,
    Routing,
    random_matrix,
    route,
)
from aiter_kernels.moe_reference import (
    FNUZ_FULL_SCALE,
    SCALING_ROUNDINGS,
    Bounded,
    activation,
    exactly,
    largest_of,
    product,
    quantized,
)
from rocke.catalogue._accuracy import worst_error
from rocke.devices import Device
from rocke.quantize import Block

_FAMILY = "MoE, fused"
OBJECTS = {_FAMILY: ("fmoe/*", "fmoe_[!2]*.co")}

_F16 = np.dtype(np.float16)
_SLICES = 2
_FNUZ_SCALED = "^fmoe_(fp8|fp?16)_blockscale|tkw1.*32x64"
# The names of the oldest files give no activation.
_GELU = "gelu|^fmoe_([bf]16|int8_g1u0(_smf)?)$"

# These give wrong answers, for reasons that are no finding of the sanitizer's.
_LEFT_OUT = (
    # They round their sums to bf16, and add those bits to the output as if they were f16.
    "^fmoe_fp16_(?!.*vs_)",
    # An odd slice loads scales at 2 bytes past a dword. Its last load straddles the buffer's
    # bound, so it gives zeros, and two columns of the output lose part of their sum.
    "MXfp4.*flat.*16x128",
)


@dataclass(frozen=True)
class Layer:
    """All that the answer depends on, which many kernels have in common."""

    weights: np.dtype[Any]
    block: Block  # of weights with one scale
    slice_units: int
    gated: bool
    operands: np.dtype[Any]  # what the weights are multiplied by
    full_scale: int  # of the operands that the kernel quantises
    width: int
    tokens: int
    # The kernel quantises tokens of bf16 itself, in groups of this size.
    input_group: int | None
    # The activations are multiplied by a factor for each expert and unit, and so are the tokens:
    # by the kernel if it quantises them, and otherwise beforehand, in a copy for each choice.
    smoothed: bool
    weighted_first: bool  # a choice's weight applies before the activation
    activation: str

    @property
    def hidden(self) -> int:
        return _SLICES * self.slice_units

    def inputs(self) -> Matrix:
        if self.input_group:
            # Whole numbers would often fall halfway between two quantised values.
            values = np.random.default_rng(0).standard_normal((self.tokens, self.width))
            return Matrix(values.astype(BF16), None, BY_ROW)
        copies = TOP_K if self.smoothed else 1
        return random_matrix(
            (copies * self.tokens, self.width), self.operands, (1, self.block[1]), 1
        )

    def matrices(self) -> tuple[Matrix, Matrix]:
        shapes = (
            (EXPERTS, self.hidden << self.gated, self.width),
            (EXPERTS, self.width, self.hidden),
        )
        up, down = (random_matrix(s, self.weights, self.block, s[2] ** -0.5) for s in shapes)
        return up, down

    def smoothing(self) -> tuple[Array, Array]:
        random = np.random.default_rng(0)
        first, second = (random.uniform(0.5, 1.5, (EXPERTS, n)) for n in (self.width, self.hidden))
        return read_only(first, np.float32), read_only(second, np.float32)


@dataclass(frozen=True)
class Kernel:
    file: Path
    layer: Layer
    output: np.dtype[Any]
    block_rows: int
    resident: int  # the workgroups of a persistent kernel, so few that some take two tiles
    sorts: bool  # it takes the tokens' choices as they are, and clears the output itself


def _kernel_of(file: Path, arch: str, persistent: bool) -> Kernel:
    """It goes by the file's name, since many of the files are in none of AITER's tables."""

    def says(pattern: str) -> bool:
        return re.search(pattern, file.stem) is not None

    tile = re.search(r"_(?:(\d+)x|subGU_)(\d+)", file.stem)
    rows, units = (int(tile[1] or 32), int(tile[2])) if tile else (32, 512)
    output = _F16 if says("^fmoe_fp?16") else BF16
    # Those that are named for f16 without quantisation multiply bf16, and those for int8 with
    # the weight first multiply fp8.
    operands, block = fp8_of(arch), BY_ROW
    if says("noquant|^fmoe_[bf]16$"):
        operands = _F16 if says("^fmoe_f16") else BF16
    elif says("(?i)mxfp4"):
        operands, block = FP4, BY_MICRO_BLOCK
    elif says("blockscale"):
        block = BY_BLOCK
    elif says("(?i)int8") and not says("tkw1"):
        operands = INT8
    sorts = says("flat|emsort")
    # These deal their tiles to eight dies, so they need eight workgroups and more tiles than that.
    by_die = persistent and rows == 64
    layer = Layer(
        weights=INT4 if says("int4") else operands,
        block=block,
        slice_units=units,
        gated=says("g1u1"),
        operands=operands,
        full_scale=FNUZ_FULL_SCALE if says(_FNUZ_SCALED) else largest_of(operands),
        # These spread the activation over the fifth to eighth steps of their loop.
        width=2048 if says("MXfp4.*flat") else 1024,
        tokens=3 if says("flat") else 2 * rows if by_die else rows,
        input_group=256 if says("smf") else block[1] if sorts or says("a16|scaleBf16") else None,
        smoothed=says("smf|multix|(?i:int8)_g1u0"),
        weighted_first=says("tkw1"),
        activation="gelu" if says(_GELU) else "silu",
    )
    return Kernel(file, layer, output, rows, 8 if by_die else 4 if persistent else 0, sorts)


@lru_cache(maxsize=4)
def _partial_sums(layer: Layer) -> Bounded:
    """What the workgroups add to the output, as [choice, slice, token, column]."""
    routing, inputs = route(layer.tokens, layer.tokens), layer.inputs().real()
    (up, down), (smooth_inputs, smooth_hidden) = layer.matrices(), layer.smoothing()
    sums = exactly(np.zeros((TOP_K, _SLICES, layer.tokens, layer.width)))
    for expert in np.unique(routing.experts):
        token, choice = np.nonzero(routing.experts == expert)
        weight = routing.weights[token, choice, None]
        x = exactly(inputs[(choice * layer.tokens + token) % len(inputs)])
        if layer.input_group:
            x = x.times(smooth_inputs[expert]) if layer.smoothed else x
            x = quantized(x, layer.operands, layer.input_group, layer.full_scale)
        x = product(x, up.real(expert), SCALING_ROUNDINGS + (layer.input_group or 0))
        x = activation(
            x.times(weight) if layer.weighted_first else x, layer.activation, layer.gated
        )
        x = x.times(smooth_hidden[expert]) if layer.smoothed else x
        x = quantized(x, layer.operands, layer.block[1] or layer.slice_units, layer.full_scale)
        slices = (np.split(each, _SLICES, 1) for each in (*x, down.real(expert)))
        for index, (value, slack, weights) in enumerate(zip(*slices)):
            y = product(Bounded(value, slack), weights, SCALING_ROUNDINGS + layer.slice_units)
            y = y if layer.weighted_first else y.times(weight)
            sums.value[choice, index, token], sums.slack[choice, index, token] = y
    return sums


def _launch(kernel: Kernel, routing: Routing, device: Device) -> Array:
    layer = kernel.layer
    inputs, input_scales = layer.inputs().as_tokens(routing)
    (up, up_scales), (down, down_scales) = (each.as_weights for each in layer.matrices())
    # The kernels for int4 load these factors, though they do not use them.
    smoothing = layer.smoothed or layer.weights == INT4
    smooth_inputs, smooth_hidden = layer.smoothing() if smoothing else (None, None)
    size = layer.tokens * layer.width
    blocks = len(routing.block_experts)
    grid: tuple[int, ...]
    if kernel.sorts:
        # After the output come 8 bytes, through which the workgroups agree on who clears it.
        out = unwritten(size + 4, kernel.output)
        counts = ids = experts = routing.experts
        weights, grid = routing.weights, (_SLICES, TOP_K, layer.tokens)
    else:
        out = zeros(size, kernel.output)
        counts, ids, experts = routing.counts, routing.sorted_ids, routing.block_experts
        weights = routing.sorted_weights
        grid = (blocks, _SLICES) if layer.smoothed and layer.input_group else (_SLICES, blocks)
    arguments = in_slots(
        *(out, inputs, up, counts, down),
        smooth_inputs if layer.input_group else input_scales,
        *(up_scales, down_scales, smooth_hidden, ids, weights, experts),
        *(layer.width, layer.hidden, layer.tokens, EXPERTS),
        *(inputs.strides[0], up.strides[1], down.strides[1], layer.width * out.itemsize),
        *(0 if each is None else each.strides[0] for each in (up, down, up_scales, down_scales)),
        *(4 * layer.hidden, TOP_K, kernel.resident, _SLICES),
    )
    launch(device, kernel.file, kernel.resident or grid, 256, arguments)
    return out[:size].reshape(layer.tokens, layer.width)


def _check(kernel: Kernel, device: Device) -> float:
    out = _launch(kernel, route(kernel.layer.tokens, kernel.block_rows), device)
    value, slack = _partial_sums(kernel.layer)
    # A partial sum may be cut off to 16 bits, which counts as two roundings. Of the atomics, the
    # first is exact and `worst_error` allows for the last.
    roundings = 2 + (TOP_K * _SLICES - 2)
    slack = slack + (abs(value) + slack) * roundings * float(ml_dtypes.finfo(out.dtype).eps) / 2
    return worst_error(out, value.sum((0, 1)), slack.sum((0, 1)))


def _kernels(folder: Path) -> Iterator[Kernel]:
    tables = folder.glob("fmoe/*/*.csv")
    rows = {table.with_name(row["co_name"]): row for table in tables for row in read_table(table)}
    for file in sorted([*folder.glob("fmoe_*.co"), *folder.glob("fmoe/**/*.co")]):
        if not re.search("|".join(_LEFT_OUT), file.stem):
            persistent = rows[file]["ps"] == "1" if file in rows else "_ps" in file.stem
            yield _kernel_of(file, folder.name, persistent)


def cases(checkout: Path) -> Iterator[Case]:
    kernels = [(arch, kernel) for arch in ARCHES for kernel in _kernels(checkout / "hsa" / arch)]
    # Kernels that share weights or a reference come together, while those are cached.
    for arch, kernel in sorted(kernels, key=lambda each: repr(each[1].layer)):
        layer, stem = kernel.layer, kernel.file.stem
        yield Case(
            _FAMILY,
            arch,
            kernel.file,
            f"{layer.tokens} tokens of {layer.width}, {layer.hidden} units of {layer.weights}",
            partial(_check, kernel),
            fused_findings(arch, stem),
            is_spoiled(arch, stem),
        )
