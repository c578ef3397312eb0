"""AITER's top-k kernels: a MoE router's softmax, and the 2048 largest logits of long rows."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from aiter_kernels.arrays import BF16, Array, read_only, unwritten
from aiter_kernels.case import ARCHES, Case, read_table
from aiter_kernels.launch import in_slots, in_struct, launch
from rocke.catalogue._accuracy import ULP, mismatch, real, worst_error
from rocke.devices import Device

_FAMILY = "Top-k"
OBJECTS = {_FAMILY: ("topk*",)}

_ROW_K = 2048  # built into the kernels for long rows


def cases(checkout: Path) -> Iterator[Case]:
    for arch in ARCHES:
        folder = checkout / "hsa" / arch / "topksoftmax"
        for row in read_table(folder / "topksoftmax.csv"):
            file = folder / row["co_name"]
            for tokens, renormalize in ((24, False), (29, True)):
                problem = f"{tokens} tokens{', renormalized' * renormalize}"
                check = partial(_check_router, file, row, tokens, renormalize)
                yield Case(_FAMILY, arch, file, problem, check)
    for phase, check_rows in (("prefill", _check_prefill), ("decode", _check_decode)):
        file = checkout / f"hsa/gfx942/topk_per_row_{phase}/asm_top_k_per_row_{phase}.co"
        for data in ("normal", "tied"):
            yield Case(_FAMILY, "gfx942", file, f"{data} logits", partial(check_rows, file, data))


def _check_router(
    file: Path, row: dict[str, str], tokens: int, renormalize: bool, device: Device
) -> float:
    experts, k = int(row["num_experts"]), int(row["topk"])
    drawn = np.random.default_rng(0).standard_normal((tokens, experts))
    logits = read_only(drawn, BF16 if row["dtype"] == "bf16" else np.float32)
    shape = (tokens + -tokens % 4, k)
    ids, weights = unwritten(shape, np.int32), unwritten(shape, np.float32)
    arguments = in_slots(ids, weights, logits, tokens, experts, k, renormalize, ids.strides[0])
    launch(device, file, -(-tokens // int(row["subm"])), 256, arguments)

    powers = np.exp(real(logits))
    best = np.sort(powers)[:, : -k - 1 : -1]
    exact = best / (best if renormalize else powers).sum(-1, keepdims=True)
    # An exponent of x carries |x| roundings, above and below the line; the sum is a tree.
    slack = exact * ULP * (2 * np.ptp(drawn) + np.log2(experts) + 4)
    wrong_ids = max(_choice_error(*each, ordered=True) for each in zip(logits, ids))
    return max(wrong_ids, worst_error(weights[:tokens], exact, slack))


def _check_prefill(file: Path, data: str, device: Device) -> float:
    ends = read_only([700, _ROW_K + 1, 9001], np.int32)
    starts = read_only(np.zeros_like(ends))
    logits = _long_rows(ends, data)
    workspace = unwritten((len(ends), 2 * _ROW_K), np.int32)
    ids = unwritten((len(ends), _ROW_K), np.int32)
    arguments = in_struct(workspace, logits, starts, ends, ids, None, logits.shape[1], 1)
    launch(device, file, len(ends), 1024, arguments)
    return _rows_error(logits, ends, ids)


def _check_decode(file: Path, data: str, device: Device) -> float:
    """A sequence has a row for each of its last tokens, and each sees the logits up to its own."""
    lengths, last = read_only([700, 9001], np.int32), 2
    ends = (lengths[:, None] + np.arange(1 - last, 1)).ravel()
    logits = _long_rows(ends, data)
    ids = unwritten((len(ends), _ROW_K), np.int32)
    launch(device, file, len(ends), 1024, in_struct(logits, lengths, ids, logits.shape[1], 1, last))
    return _rows_error(logits, ends, ids)


def _long_rows(ends: Array, data: str) -> Array:
    """These kernels are exact only while few logits share the upper 11 bits of their float16."""
    drawn = np.random.default_rng(0).standard_normal((len(ends), ends.max()))
    return read_only(drawn.astype(BF16) if data == "tied" else drawn, np.float32)


def _rows_error(logits: Array, ends: Array, ids: Array) -> float:
    rows = zip(logits, ends, ids)
    return max(_choice_error(row[:end], chosen[:end], ordered=False) for row, end, chosen in rows)


def _choice_error(values: Array, ids: Array, ordered: bool) -> float:
    """0 if `ids` are distinct and pick the largest values, whichever way they break ties."""
    if len(set(ids.tolist()) & set(range(len(values)))) != len(ids):
        return np.inf
    picked = real(values[ids])
    return mismatch(
        picked[::-1] if ordered else np.sort(picked), np.sort(real(values))[-len(ids) :]
    )
