"""The first stage of a mixture of experts: the gated activations of each token's choices."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from aiter_kernels.arrays import BF16, Array, fp8_of, unwritten, zeros
from aiter_kernels.case import ARCHES, Case, read_table
from aiter_kernels.launch import in_slots, launch
from aiter_kernels.moe_findings import first_stage_findings
from aiter_kernels.moe_operands import (
    BY_BLOCK,
    BY_ROW,
    EXPERTS,
    INT8,
    TOP_K,
    Matrix,
    random_matrix,
    route,
)
from aiter_kernels.moe_reference import (
    FNUZ_FULL_SCALE,
    SCALING_ROUNDINGS,
    Bounded,
    activation,
    exactly,
    product,
    quantized,
)
from rocke.catalogue._accuracy import worst_error
from rocke.devices import Device
from rocke.quantize import Block

_FAMILY = "MoE, first stage"
OBJECTS = {_FAMILY: ("fmoe_2stages/*",)}

_WIDTH = 1024
_SLICES = 2
_ACTIVATIONS = ("silu", "gelu")  # in the order of AITER's ActivationType


@dataclass(frozen=True)
class Stage:
    dtype: np.dtype[Any]
    block: Block  # of weights with one scale
    hidden: int
    tokens: int  # as many as a block has rows
    weighted: bool  # by each choice's weight

    def matrices(self) -> tuple[Matrix, Matrix]:
        return (
            random_matrix((self.tokens, _WIDTH), self.dtype, (1, self.block[1]), 1),
            random_matrix((EXPERTS, 2 * self.hidden, _WIDTH), self.dtype, self.block, _WIDTH**-0.5),
        )


@lru_cache(maxsize=2)
def _products(stage: Stage) -> Bounded:
    """The gates and what they gate, with a row for each choice of each token."""
    routing, (inputs, up) = route(stage.tokens, stage.tokens), stage.matrices()
    sums = exactly(np.zeros((routing.experts.size, 2 * stage.hidden)))
    for expert in np.unique(routing.experts):
        rows = np.flatnonzero(routing.experts == expert)
        x = product(exactly(inputs.real(rows // TOP_K)), up.real(expert), SCALING_ROUNDINGS)
        x = x.times(routing.weights.reshape(-1, 1)[rows]) if stage.weighted else x
        sums.value[rows], sums.slack[rows] = x
    return sums


def _launch(device: Device, file: Path, stage: Stage, out: Array, name: str, halvings: int) -> None:
    routing, (tokens, weights) = route(stage.tokens, stage.tokens), stage.matrices()
    (inputs, input_scales), (up, up_scales) = tokens.as_tokens(routing), weights.as_weights
    assert up_scales is not None
    arguments = in_slots(
        *(out, inputs, up, routing.counts, input_scales, up_scales, None),
        *(routing.sorted_ids, routing.block_experts, _WIDTH, stage.hidden, stage.tokens, EXPERTS),
        *(inputs.strides[0], up.strides[1], TOP_K * out.strides[0]),
        *(up.strides[0], up_scales.strides[0], 4 * stage.hidden),
        *(TOP_K, halvings, _ACTIVATIONS.index(name)),
        routing.sorted_weights if stage.weighted else None,
    )
    launch(device, file, (_SLICES, len(routing.block_experts), 1 << halvings), 256, arguments)


def _check(file: Path, stage: Stage, name: str, device: Device) -> float:
    exact, rows = activation(_products(stage), name, gated=True), stage.tokens * TOP_K
    if stage.block == BY_ROW:
        out = unwritten((rows, stage.hidden), BF16)
        _launch(device, file, stage, out, name, 0)
        return worst_error(out, *exact)
    # The output is fp8, and is followed by a float32 scale for each 128 values.
    out = unwritten((rows + -(-stage.tokens // 32) * TOP_K, stage.hidden), stage.dtype)
    _launch(device, file, stage, out, name, 0)
    scales = out[rows:].reshape(-1).view(np.float32)[: rows * stage.hidden // 128]
    got = Matrix(out[:rows], scales.reshape(rows, -1), (1, 128)).real()
    return worst_error(got, *quantized(exact, stage.dtype, 128, FNUZ_FULL_SCALE))


def _check_split(file: Path, stage: Stage, device: Device) -> float:
    """With K split, the kernel adds up the products in float32 and applies no activation."""
    out = zeros((stage.tokens * TOP_K, 2 * stage.hidden), np.float32)
    _launch(device, file, stage, out, "silu", 1)
    return worst_error(out, *_products(stage))


def cases(checkout: Path) -> Iterator[Case]:
    for arch in ARCHES:
        for table in sorted((checkout / "hsa" / arch / "fmoe_2stages").glob("*.csv")):
            dtype = INT8 if "Int8" in table.name else fp8_of(arch)
            block = BY_BLOCK if "blockscale" in table.name else BY_ROW
            rows = sorted(read_table(table), key=lambda row: (int(row["tile_n"]), row["co_name"]))
            for index, row in enumerate(rows):
                file = table.with_name(row["co_name"])
                hidden, tokens = _SLICES * int(row["tile_n"]), int(row["tile_m"])
                stage = Stage(dtype, block, hidden, tokens, "doweight" in table.name)
                problem = f"{tokens} tokens of {_WIDTH}, {hidden} hidden units"
                # Every kernel has both activations, so the tiles take them in turn.
                name = _ACTIVATIONS[index // 2 % 2]
                ways = [(name, False, partial(_check, file, stage, name))]
                if "_32x256_" in file.name:
                    ways.append(("K split in two", True, partial(_check_split, file, stage)))
                for how, split, check in ways:
                    findings = first_stage_findings(file.stem, split)
                    yield Case(_FAMILY, arch, file, f"{problem}, {how}", check, findings)
