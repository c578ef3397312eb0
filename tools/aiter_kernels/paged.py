"""Paged attention: a few new tokens on a cache of 16-bit floats, or of fp8 or int8 with scales."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aiter_kernels.arrays import BF16, Array, fp8_of, read_only, unwritten, zeros
from aiter_kernels.case import ARCHES, Case, read_table
from aiter_kernels.launch import Argument, in_slots, launch
from aiter_kernels.paged_batch import (
    WORKGROUPS,
    Answer,
    Batch,
    Decode,
    Rounding,
    WorkList,
    attend,
    matching,
    split_work,
    starts_of,
)
from rocke.catalogue._accuracy import Real, real
from rocke.devices import Device

FAMILY = "Paged attention"
OBJECTS = {FAMILY: ("pa/*", "pa_*")}

_DIM = 128
_SCALE = math.log2(math.e) / math.sqrt(_DIM)
# By the size of a page. A step of the main loop takes 256 keys, and the loop has two steps.
_LENGTHS = {16: (811, 77), 256: (811, 77), 1024: (1333, 77)}
_CUT = {256: 512, 1024: 1024}
# The group and the tokens that fill a persistent kernel's tile of so many rows.
_TILES = {16: (8, 2), 32: (16, 2), 40: (10, 4), 48: (16, 3), 64: (16, 4)}

# By patterns in a file's name.
_FINDINGS = {
    "noquant|a16w16": {
        "missing-wait": "It loads its page table a step ahead, and no wait covers that load."
    },
    "8_gqa16_2tg|8_gqa.*mtp": {
        "missing-wait": "It multiplies weights that it has read from LDS without waiting for them."
    },
}
_UNSET_MAXIMUM = {
    "uninitialized": "With 16 heads a group, it never initializes the running maximum of a third "
    "or fourth token, whose output is NaN in the emulator."
}


@dataclass(frozen=True)
class _Problem:
    batch: Batch
    q_type: np.dtype[Any]
    cache_type: np.dtype[Any]
    group: int
    kv_heads: int = 2
    causal: bool = True
    scale_a_page: bool = False


class _Inputs(NamedTuple):
    q: Array
    k: Array  # [pages, heads, dim / run, page, run], where a run is 16 bytes
    v: Array  # [pages, heads, page / run, dim, run]
    scales: tuple[Array, Array] | tuple[None, None]  # [pages, heads, page or 1]
    answer: Answer


def _quantized(values: Real, p: _Problem) -> tuple[Array, Array]:
    """Of [pages, page, heads, dim]."""
    largest = np.abs(values).max((1, 3) if p.scale_a_page else 3, keepdims=True)
    scales = (largest / (127 if p.cache_type == np.int8 else 240)).astype(np.float32)
    return (values / scales).astype(p.cache_type), scales


@cache
def _inputs(p: _Problem) -> _Inputs:
    random, page = np.random.default_rng(0), p.batch.page
    shape = (sum(p.batch.queries), p.kv_heads * p.group, _DIM)
    k = p.batch.random_keys(random, p.kv_heads, _DIM).reshape(-1, page, p.kv_heads, _DIM)
    v = random.standard_normal(k.shape)
    scales: tuple[Array, Array] | tuple[None, None] = None, None
    if p.cache_type.itemsize == 2:
        q = read_only(3 * random.standard_normal(shape), p.q_type)
        k, v = k.astype(p.cache_type), v.astype(p.cache_type)
        k_scale = v_scale = np.ones(1)
        rounding = Rounding.to(p.cache_type, truncated=p.cache_type == np.float16)
    else:
        # The kernel scales each row of q to the cache's type, and these rows lose nothing by it.
        sizes = random.choice([2, 4], (*shape[:2], 1))
        q = read_only(random.integers(-1, 2, shape) * sizes, p.q_type)
        (k, k_scale), (v, v_scale) = _quantized(k, p), _quantized(v, p)
        scales = read_only(k_scale.swapaxes(1, 2)), read_only(v_scale.swapaxes(1, 2))
        # The weights too are scaled to that type. As int8 they are truncated.
        int8 = p.cache_type == np.int8
        rounding = Rounding(0, 1 / 127) if int8 else Rounding.to(p.cache_type, 240)
    keys, values, v_scales = (
        x.reshape(-1, p.kv_heads, _DIM)
        for x in (real(k) * k_scale, real(v) * v_scale, np.broadcast_to(real(v_scale), v.shape))
    )
    answer = attend(
        p.batch, real(q), keys, values, rounding, causal=p.causal, v_scales=v_scales[..., :1]
    )
    if p.q_type == np.float16:  # the output is truncated too
        answer = answer._replace(slack=answer.slack + np.abs(answer.out) * 2.0**-11)
    run = 16 // p.cache_type.itemsize
    k = k.reshape(len(k), page, p.kv_heads, -1, run).transpose(0, 2, 3, 1, 4)
    v = v.reshape(len(v), -1, run, p.kv_heads, _DIM).transpose(0, 3, 1, 4, 2)
    return _Inputs(q, read_only(k), read_only(v), scales, answer)


def _launch(file: Path, p: _Problem, arrays: Sequence[Any], device: Device) -> None:
    (out, q, k, v, scales), batch, table = arrays, p.batch, p.batch.table
    arguments: list[Argument] = [out, q, k, v, table, read_only(batch.lengths, np.int32)]
    arguments += [*scales, _SCALE, table.shape[1], p.kv_heads, q.strides[0], *k.strides[:2]]
    if file.parent.name == "pa":
        arguments += [max(batch.queries) - 1, p.group, starts_of(batch.queries)]
    else:  # an earlier layout
        arguments += [p.group]
    launch(device, file, (p.kv_heads, len(table)), 256, in_slots(*arguments))


def _check(file: Path, p: _Problem, device: Device) -> float:
    q, k, v, scales, answer = _inputs(p)
    out = unwritten(q.shape, q.dtype)
    _launch(file, p, (out, q, k, v, scales), device)
    return answer.error(out)


def launch_unfilled(checkout: Path, arch: str, decode: Decode, device: Device) -> None:
    """AITER's kernel for this step, which gives each KV head of a sequence a workgroup."""
    batch, group = decode.batch, decode.heads // decode.kv_heads
    cache_type = fp8_of(arch) if decode.fp8 else BF16
    pages, run = sum(batch.page_counts), 16 // cache_type.itemsize
    out, q = (zeros((sum(batch.queries), decode.heads, _DIM), BF16) for _ in range(2))
    k, v = (
        zeros((pages, decode.kv_heads, _DIM * batch.page // run, run), cache_type) for _ in range(2)
    )
    scales = [
        np.ones((pages, decode.kv_heads, batch.page), np.float32) if decode.fp8 else None
        for _ in range(2)
    ]
    kind = f"pertokenFp8_gqa{group}_2tg" if decode.fp8 else f"noquant_gqa{group}_1tg"
    file = checkout / "hsa" / arch / f"pa/pa_bf16_{kind}_4w.co"
    p = _Problem(batch, BF16, cache_type, group, decode.kv_heads)
    _launch(file, p, (out, q, k, v, scales), device)


def _check_persistent(file: Path, p: _Problem, device: Device) -> float:
    q, k, v, (k_scale, v_scale), answer = _inputs(p)
    assert k_scale is not None
    out, batch, tokens = unwritten(q.shape, q.dtype), p.batch, max(p.batch.queries)
    items = [
        item._replace(keys_after=0, heads=head | head + p.group << 16)
        for head in range(0, q.shape[1], p.group)
        for item in split_work(batch, _CUT[batch.page], tokens)
    ]
    work = WorkList(items, tokens, *q.shape[1:])
    arguments: list[Argument] = [out, q, k, v, batch.pages, read_only(batch.lengths, np.int32)]
    arguments += [k_scale, v_scale, _SCALE, p.kv_heads, q.strides[0], *k.strides[:2]]
    arguments += [tokens - 1, p.group, starts_of(batch.queries), starts_of(batch.page_counts)]
    arguments += [work.starts, work.table, work.outs, work.lses, *k_scale.strides[1::-1]]
    launch(device, file, WORKGROUPS, 256, in_slots(*arguments))
    work.merge_into(out)
    return answer.error(out)


def _types(arch: str) -> dict[str, np.dtype[Any]]:
    return {"bf16": BF16, "fp16": np.dtype("f2"), "fp8": fp8_of(arch), "int8": np.dtype("i1")}


def _of_row(arch: str, row: dict[str, str]) -> _Problem:
    page, group, mtp = int(row["blkSz"]), int(row["Gqa"]), int(row["Mtp"])
    if row["ps"] == "1":
        group, tokens = _TILES[int(row["qTile"])]
        queries = (tokens, tokens)
    elif mtp == 1:  # any count of tokens
        queries = (4, 3) if group == 8 else (2, 1)
    else:  # 10 more than the count, or 0 for one token
        queries = (max(mtp - 10, 1),) * 2
    batch, types = Batch(queries, _LENGTHS[page], page), _types(arch)
    return _Problem(
        batch,
        types[row["qType"]],
        types[row["kvType"]],
        group,
        causal=row["Msk"] == "1",
        scale_a_page="perblock" in row["co_name"],
    )


def _of_name(arch: str, name: str) -> _Problem:
    """For the earlier kernels beside the folder, which no table lists."""
    types = _types(arch)
    q_type = types["fp16" if re.search("_fp?16", name) else "bf16"]
    cache_type = q_type if "w16" in name else types["fp8" if "_f8" in name else "int8"]
    batch = Batch((1, 1), _LENGTHS[16], 16)
    return _Problem(batch, q_type, cache_type, 8, kv_heads=2 if "2tg" in name else 1)


def _case(arch: str, file: Path, p: _Problem, findings: dict[str, str]) -> Case:
    check = partial(_check_persistent if file.stem.endswith("_ps") else _check, file, p)
    return Case(FAMILY, arch, file, f"{p.kv_heads * p.group} heads, {p.batch}", check, findings)


def cases(checkout: Path) -> Iterator[Case]:
    for arch in ARCHES:
        folder = checkout / "hsa" / arch
        rows = read_table(folder / "pa/pa_asm.csv")
        problems = {folder / "pa" / row["co_name"]: _of_row(arch, row) for row in rows}
        problems |= {file: _of_name(arch, file.stem) for file in sorted(folder.glob("pa_*.co"))}
        for file, p in problems.items():
            findings = matching(_FINDINGS, file.stem)
            yield _case(arch, file, p, findings)
            if re.search("gqa16.*mtp", file.stem):
                longer = replace(p, batch=Batch((4, 3), (300, 77), 16))
                yield replace(_case(arch, file, longer, findings | _UNSET_MAXIMUM), spoiled=True)
