"""Multi-head latent attention: the heads share keys of 576 numbers, of which 512 are the value."""

import re
from collections.abc import Callable, Iterator, Sequence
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
    merged,
    split_work,
    starts_of,
)
from rocke.catalogue._accuracy import Real, real
from rocke.devices import Device

FAMILY = "MLA"
OBJECTS = {FAMILY: ("mla/*", "mla_v4/*")}

_DIM, _V_DIM = 576, 512
_MOST_SPLITS, _KEYS_OF_OVERHEAD = 16, 84.1
_RANK, _RANKS = 1, 3  # of context parallelism
# Where kernels differ from the rest, by patterns in ARCH/NAME.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "qseqlen4_gqaratio32.*_ps|v3_ps|qh8_qseqlen2|mla_pfl": {"told_heads": True},
    "950/.*qh16_qseqlen4_gqaratio16(_msk0)?$": {"told_heads": True},
    # These multiply the scores by the cache's scale, but not the output.
    "942/.*qseqlen4_gqaratio16_ps|qseqlen4.*_page|_v1$": {"cache_scale": 1},
    # All splits of a sequence would write to the same rows.
    r"950/.*a8w8.*qseqlen4_gqaratio\d+(_msk0)?(_v2)?$": {"splits": 1},
    # The table gives the first a mask, and the second a final log-sum-exp.
    "qseqlen2_gqaratio8$": {"causal": False},
    "qseqlen1_gqaratio32_lse": {"lse": False},
}
# No table lists it, and in the emulator it is wrong at some lengths, such as 75.
_LEFT_OUT = "mla_a8w8_qh32_qseqlen4_gqaratio32_msk0.co"

_SPOILED = "950/mla_a8w8_(qh16_qseqlen4.*v3_ps|qh64_qseqlen4)"
_FINDINGS = {
    "a8w8_(?!qh128|.*_(v1|nm)$)|a16w16_qh(16_qseqlen4|32|64|8_qseqlen2)|16mx4|vh128": {
        "race": "A wave writes LDS that another reads or writes, with no barrier between them."
    },
    "(?<!_v1)$": {
        "missing-wait": "It uses a register or LDS that it loads, or passes a barrier that guards "
        "LDS, before its waits cover the earlier access."
    },
    "a16w16_(qh16_m|.*subQ128|causal)|mx1_": {
        "missing-wait": "It loads its page table a step ahead, and no wait covers that load."
    },
    _SPOILED: {
        "missing-wait": "A product needs the old value of registers that it has just begun to "
        "load from LDS. The emulator loads at once, so 64 columns of the output are wrong. "
        "It also uses its page table before a wait covers that load."
    },
    "950/.*qh16_qseqlen1_gqaratio16(_msk0)?$": {
        "race": "A wave overwrites LDS that another reads, and all waves store the log-sum-exp, "
        "with no barrier between them."
    },
    "qh8_qseqlen2": {"out-of-bounds": "It reads past the last query, with no bound on its buffer."},
    "_v1$": {"out-of-bounds": "It reads 32 bytes past each key, and so past the end of the cache."},
}


@dataclass(frozen=True)
class _Problem:
    arch: str
    batch: Batch
    heads: int
    q_type: str
    cache_type: str
    causal: bool = True
    lse: bool = False  # of the sequences that a persistent kernel does not split
    ranks: int = 1
    splits: int = 2
    told_heads: bool = False  # in the argument where most get the heads times the tokens
    cache_scale: float | None = None  # by default, the one that uses fp8's range


class _Inputs(NamedTuple):
    q: Array
    cache: Array
    scales: tuple[Array | None, Array | None]
    answer: Answer


def _stored(
    values: Real, arch: str, dtype: str, step: float | None = None
) -> tuple[Array, Array | None, Real]:
    """The array, its one scale if it is fp8, and the values that they stand for."""
    if dtype == "bf16":
        array = read_only(values, BF16)
        return array, None, real(array)
    scale = read_only([step or np.abs(values).max() / 240], np.float32)
    array = read_only(values / scale, fp8_of(arch))
    return array, scale, real(array) * scale


def _in_blocks(values: Real, arch: str, block: int) -> tuple[Array, Real, Array, Real]:
    """fp8 with a power of two for each block, bf16 for the last 64, and what they stand for."""
    blocks = values[..., :-64].reshape(*values.shape[:-1], -1, block)
    scales = 2 ** np.ceil(np.log2(np.abs(blocks).max(-1, keepdims=True) / 240))
    codes, rope = (blocks / scales).astype(fp8_of(arch)), read_only(values[..., -64:], BF16)
    flat = (*values.shape[:-1], -1)
    exact = np.concatenate([(real(codes) * scales).reshape(flat), real(rope)], -1)
    return codes.reshape(flat), scales[..., 0], rope, exact


def _random(p: _Problem, kv_heads: int, dim: int) -> tuple[Real, Real]:
    random = np.random.default_rng(0)
    q = 3 * random.standard_normal((sum(p.batch.queries), p.heads, dim))
    return q, p.batch.random_keys(random, kv_heads, dim)


@cache
def _inputs(p: _Problem) -> _Inputs:
    queries, keys = _random(p, 1, _DIM)
    q, q_scale, queries = _stored(queries, p.arch, p.q_type)
    if p.cache_type == "byte":  # a page holds its fp8, then its scales, then its bf16
        codes, scales, rope, keys = _in_blocks(keys, p.arch, 128)
        parts = (codes, scales.astype(np.float32), rope)
        pages = [part.view(np.uint8).reshape(len(keys) // p.batch.page, -1) for part in parts]
        stored, scale = read_only(np.hstack(pages)), None
    else:
        stored, scale, keys = _stored(keys, p.arch, p.cache_type, p.cache_scale)
    rounding, rank = Rounding.to(q.dtype), _RANK % p.ranks
    values = keys[..., :_V_DIM]
    answer = attend(
        p.batch, queries, keys, values, rounding, causal=p.causal, rank=rank, ranks=p.ranks
    )
    return _Inputs(q, stored, (q_scale, scale), answer)


def _first_arguments(
    p: _Problem, q: Array, stored: Array, outs: Array, lses: Array, splits: int
) -> list[Argument]:
    batch, rows = p.batch, p.heads * (1 if p.told_heads else max(p.batch.queries))
    last_pages = read_only([(length - 1) % batch.page + 1 for length in batch.lengths], np.int32)
    arguments: list[Argument] = [outs, lses, q, stored, starts_of(batch.page_counts), batch.pages]
    arguments += [last_pages, _DIM**-0.5, rows, splits, q.strides[0] * max(batch.queries)]
    return [*arguments, stored.strides[0], batch.page.bit_length() - 1, starts_of(batch.queries)]


def _launch_split(
    file: Path, p: _Problem, q: Array, stored: Array, scales: Sequence[Argument], device: Device
) -> tuple[Array, Array]:
    """Each sequence's keys are dealt to its workgroups, a step at a time.

    Gives their outputs and log-sum-exps, with the splits along the first axis.
    """
    tokens, sequences = sum(p.batch.queries), len(p.batch.lengths)
    outs = unwritten((tokens, p.splits, p.heads, _V_DIM), np.float32)
    lses = unwritten(outs.shape[:3], np.float32)
    arguments = _first_arguments(p, q, stored, outs, lses, p.splits)
    arguments += [starts_of([p.splits] * sequences), None, *scales, 0, None, None, 1, 0]
    tiles = -(-max(p.batch.queries) * p.heads // (64 if p.heads in (32, 64) else 128))
    launch(device, file, (tiles, sequences, p.splits), 256, in_slots(*arguments))
    return outs.swapaxes(0, 1), lses.swapaxes(0, 1)


def _check_split(file: Path, p: _Problem, device: Device) -> float:
    q, stored, scales, answer = _inputs(p)
    out, lse = merged(*_launch_split(file, p, q, stored, scales, device))
    return answer.error(out.astype(BF16), lse.astype(np.float32))


def _splits(decode: Decode, units: int) -> int:
    """AITER's rule: the share of units that work, times the share of their time in the loop."""

    def use(splits: int) -> float:
        workgroups = decode.sequences * splits
        busy = workgroups / (-(-workgroups // units) * units)
        return busy * decode.length / (decode.length + _KEYS_OF_OVERHEAD * splits)

    return max(range(1, _MOST_SPLITS + 1), key=use)


def launch_unfilled(
    checkout: Path, arch: str, units: int, decode: Decode, device: Device
) -> tuple[Array, Array]:
    """The first of AITER's two kernels for 16 or 128 heads. Gives what the second merges."""
    batch, heads = decode.batch, decode.heads
    name = f"mla/mla_dec_stage1_bf16_a16w16_subQ{heads}_mqa{heads}.co"
    p = _Problem(arch, batch, heads, "bf16", "bf16", splits=_splits(decode, units))
    q = zeros((decode.sequences, heads, _DIM), BF16)
    stored = zeros((sum(batch.page_counts), batch.page, _DIM), BF16)
    return _launch_split(checkout / "hsa" / arch / name, p, q, stored, (None, None), device)


def _check_persistent(file: Path, p: _Problem, device: Device) -> float:
    q, stored, scales, answer = _inputs(p)
    out, tokens = unwritten(answer.out.shape, BF16), max(p.batch.queries)
    lse = unwritten(answer.lse.shape, np.float32) if p.lse else None
    cut = max(p.batch.lengths) * 3 // 4 // 64 * 64
    work = WorkList(split_work(p.batch, cut, tokens), tokens, p.heads, _V_DIM)
    whole = starts_of([length * p.ranks for length in p.batch.lengths]) if p.ranks > 1 else None
    arguments = _first_arguments(p, q, stored, work.outs, work.lses, 1)
    lists = [work.starts, work.table]
    addresses = read_only([each.ctypes.data for each in lists], np.uint64)
    arguments += [addresses, out, *scales, 1, lse, whole, p.ranks, _RANK % p.ranks]
    launch(device, file, WORKGROUPS, 256, in_slots(*arguments), indirect=lists)
    work.merge_into(out, lse)
    return answer.error(out, lse)


def _check_prefill(file: Path, p: _Problem, device: Device) -> float:
    q, stored, _, answer = _inputs(p)
    out, lse = unwritten(answer.out.shape, BF16), unwritten(answer.lse.shape, np.float32)
    arguments = in_slots(*_first_arguments(p, q, stored, out, lse, 1)) | {0xA0: q.strides[0]}
    tiles = -(-max(p.batch.queries) * p.heads // 128)
    launch(device, file, (tiles, len(p.batch.lengths)), 256, arguments)
    return answer.error(out)


def _check_expanded(file: Path, p: _Problem, device: Device) -> float:
    """Persistent prefill on keys of 192 and values of 128, of which each head has its own."""
    batch, tile = p.batch, 256
    queries, keys = _random(p, p.heads, 192)
    values = np.random.default_rng(1).standard_normal((len(keys), p.heads, 128))
    arrays, scales, (q, k, v) = zip(*(_stored(x, p.arch, "fp8") for x in (queries, keys, values)))
    answer = attend(batch, q, k, v, Rounding.to(arrays[0].dtype), causal=p.causal)
    items = [
        item._replace(heads=head | head + 1 << 16)
        for head in range(p.heads)
        for item in split_work(batch, 384, tile)
    ]
    out, work = unwritten(answer.out.shape, BF16), WorkList(items, tile, p.heads, 128)
    arguments: list[Argument] = [*arrays, out, work.outs, work.lses, work.starts, work.table]
    arguments += [starts_of(batch.queries), starts_of(batch.lengths), batch.pages, *scales]
    arguments += [192**-0.5, len(queries), p.heads, len(keys), len(keys)]
    launch(device, file, WORKGROUPS, 512, in_slots(*arguments))
    work.merge_into(out)
    return answer.error(out)


def _packed(values: Real, arch: str) -> tuple[Array, Array, Real]:
    """Rows of 512 bytes: 448 of fp8, then each E8M0 scale twice, then padding."""
    codes, scales, rope, exact = _in_blocks(values, arch, 64)
    exponents = (np.log2(scales) + 127).astype(np.uint8).repeat(2, -1)
    rows = np.concatenate([codes.view(np.uint8), exponents], -1)
    return read_only(np.pad(rows, [(0, 0), (0, 0), (0, 50)])), rope, exact


def _check_v4(file: Path, p: _Problem, device: Device) -> float:
    """DeepSeek V4's form: all 512 numbers of a key are its value, and each head has a sink."""
    batch, sequences = p.batch, len(p.batch.lengths)
    (q, q_rope, queries), (k, k_rope, keys) = (_packed(x, p.arch) for x in _random(p, 1, _V_DIM))
    sinks = read_only(np.linspace(0, 12, p.heads), np.float32)
    answer = attend(batch, queries, keys, keys, Rounding.to(BF16), causal=False, sinks=real(sinks))
    outs = unwritten((len(q), p.splits, p.heads, _V_DIM), np.float32)
    lses, counts = unwritten(outs.shape[:3], np.float32), unwritten(sequences, np.int32)
    arguments: list[Argument] = [outs, lses, q, k, starts_of(batch.lengths), batch.pages, None]
    arguments += [_V_DIM**-0.5, p.heads, p.splits, 0, 0, 0, starts_of(batch.queries)]
    arguments += [starts_of([p.splits] * sequences), 0, q_rope, k_rope, sinks, counts, 1]
    launch(device, file, (1, sequences, p.splits), 256, in_slots(*arguments))
    out, lse = merged(outs.swapaxes(0, 1), lses.swapaxes(0, 1))
    return answer.error(out.astype(BF16), lse.astype(np.float32))


_Check = Callable[[Path, _Problem, Device], float]


def _of_row(arch: str, row: dict[str, str]) -> tuple[_Check, _Problem]:
    heads, tokens = int(row["Gqa"]), int(row["qSeqLen"]) or 1
    persistent, causal = row["ps"] == "1", row["causal"] == "1"
    if (arch, persistent, heads) == ("gfx950", True, 64):
        heads, tokens = 16, 4  # AITER gives it this shape too, which has a mask to check
    # The more rows a kernel has, the fewer keys it takes a step.
    lengths = (171, 75) if heads * tokens > 64 else (299, 75) if heads * tokens > 32 else (555, 141)
    batch = Batch((tokens, tokens), lengths, 64 if row["kvType"] == "byte" else 1)
    ranks = _RANKS if row.get("cprr") == "1" else 1
    p = _Problem(arch, batch, heads, row["qType"], row["kvType"], causal, row["lse"] == "1", ranks)
    if row["prefill"] == "0":
        return (_check_persistent if persistent else _check_split), p
    if persistent:
        return _check_expanded, replace(p, heads=2, batch=Batch((70, 270), (715, 300)))
    queries = (11, 3) if heads == 16 else (2, 1)
    return _check_prefill, replace(p, causal=True, batch=Batch(queries, (75, 37)))


def _row_from(name: str) -> dict[str, str]:
    """For a kernel that its folder's table leaves out."""
    types = "fp8" if "a8w8" in name else "bf16"
    shape = re.search(r"qseqlen(\d)_gqaratio(\d+)", name)
    tokens, heads = shape.groups() if shape else ("1", "32")
    flags = {"ps": "_ps" in name, "causal": "msk0" not in name, "lse": "_lse" in name}
    row = {"qType": types, "kvType": types, "Gqa": heads, "qSeqLen": tokens, "prefill": "0"}
    return row | {flag: str(int(on)) for flag, on in flags.items()}


def cases(checkout: Path) -> Iterator[Case]:
    for arch in ARCHES:
        folder = checkout / "hsa" / arch
        rows = {row["co_name"]: row for row in read_table(folder / "mla/mla_asm.csv")}
        problems = {
            file: _of_row(arch, rows.get(file.name) or _row_from(file.name))
            for file in sorted(folder.glob("mla/*.co"))
            if file.name != _LEFT_OUT
        }
        for file in folder.glob("mla_v4/*.co"):
            problems[file] = _check_v4, _Problem(arch, Batch((1, 1), (299, 75)), 64, "fp8", "fp8")
        for file, (check, usual) in problems.items():
            name = f"{arch}/{file.stem}"
            p = replace(usual, **matching(_EXCEPTIONS, name))
            problem, run = f"{p.heads} heads, {p.batch}", partial(check, file, p)
            spoiled = re.search(_SPOILED, name) is not None
            yield Case(FAMILY, arch, file, problem, run, matching(_FINDINGS, name), spoiled)
