"""Attention backward: the kernels of hsa/ARCH/fmha_v3_bwd.

A first kernel sums out * dout along each row. In the main one, a workgroup takes a tile of keys of
one query head, writes their dk and dv, and adds its share of dq atomically. Unless it adds to dq
itself, a last kernel rounds the sums from float32, or puts 16-bit sums in order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import rocke
from aiter_kernels.arrays import BF16, Array, read_only, unwritten, zeros
from aiter_kernels.attention import TOWARD_ZERO
from aiter_kernels.attention_findings import findings_of
from aiter_kernels.attention_problem import WINDOW, Attention, Mask, Strides
from aiter_kernels.case import ARCHES, Case, MeasuredRun, read_table
from aiter_kernels.launch import Argument, in_slots, launch
from aiter_kernels.published import attention_times
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.catalogue.attention import _sequences, attention
from rocke.devices import Device

FAMILY = "Attention backward"
OBJECTS = {FAMILY: ("fmha_v3_bwd/*",)}

_DTYPES = {"bf16": BF16, "fp16": np.dtype(np.float16)}
_ANY_ROUNDING = "3"  # in the column bf16_cvt
_ROW_SUM_TILE, _LAST_TILE, _BLOCK = 128, 64, 256

Row = dict[str, str]


@dataclass(frozen=True)
class Kernels:
    """The kernels of one backward pass."""

    row_sums: Path
    main: Path
    last: Path | None
    tile: int  # of keys
    dtype: np.dtype[Any]
    atomic32: bool
    truncated: bool


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    out: Array
    dout: Array
    lse: Array


@cache
def _table(folder: Path, kind: str) -> list[Row]:
    return read_table(folder / f"fmha_bwd_{kind}.csv")


def _kernels(folder: Path, main: Row) -> Kernels:
    def matching(kind: str, *columns: str) -> Path:
        return next(
            folder / row["co_name"]
            for row in _table(folder, kind)
            if all(row[column] == main[column] for column in ("mode", *columns))
            and row["bf16_cvt"] in (_ANY_ROUNDING, main["bf16_cvt"])
        )

    gfx950, atomic32, last = folder.parent.name == "gfx950", main["atomic32"] == "1", None
    # Only the kernels that were written for gfx950 round fp16 to nearest. The others truncate.
    native = gfx950 and main["hdim_v"] == "128" and int(main["mask"]) != Mask.WINDOW
    if atomic32:
        last = matching("dq_convert", "dtype", "hdim_q")
    elif gfx950 and main["hdim_q"] != "64":
        last = matching("dq_shuffle", "hdim_q")
    return Kernels(
        matching("odo", "dtype", "hdim_v"),
        folder / main["co_name"],
        last,
        int(main["ts"]),
        _DTYPES[main["dtype"]],
        atomic32,
        main["bf16_cvt"] == TOWARD_ZERO or (main["dtype"] == "fp16" and not native),
    )


def _dq_sums(kernels: Kernels, p: Attention) -> Array:
    """[batch, head, token, dim]. Sums in float32 of a ragged batch have one token axis."""
    if kernels.atomic32:
        return zeros((*p.lse_shape(), p.dim), np.float32)
    tokens = -(-max(p.queries) // 16) * 16
    return zeros((p.batch, p.heads, tokens, max(p.dim, 128)), kernels.dtype)


def _launch_backward(
    device_for: Callable[[Path], Device],
    kernels: Kernels,
    p: Attention,
    x: Inputs,
    gradients: Sequence[Array],
) -> None:
    """dk and dv have a head for each query head. With no last kernel, dq must be zero."""
    dq, dk, dv = gradients
    q, k, v, out, dout = map(Strides.of, x[:5])
    of_dk, of_dv = Strides.of(dk), Strides.of(dv)
    queries, keys = x.q.shape[-3], x.k.shape[-3]
    starts = p.starts()

    def run(file: Path, tiles: int, arguments: list[Argument]) -> None:
        launch(device_for(file), file, (tiles, p.heads, p.batch), _BLOCK, in_slots(*arguments))

    row_sums = zeros(x.lse.shape, np.float32)
    arguments: list[Argument] = [x.out, x.dout, row_sums, *out, *dout]
    arguments += [*Strides.of(row_sums[..., None].swapaxes(-2, -3))]
    arguments += [queries, p.dim, starts[0], starts[0]]
    run(kernels.row_sums, -(-max(p.queries) // _ROW_SUM_TILE), arguments)

    sums = _dq_sums(kernels, p) if kernels.last else dq
    arguments = [sums, dk, dv, x.q, x.k, x.v, x.dout, x.lse, read_only(row_sums)]
    arguments += [p.scale, math.log2(math.e), queries, kernels.tile * k.token, *q]
    arguments += [p.heads // p.kv_heads, *k, of_dk.token, keys, p.dim, p.v_dim, p.heads]
    arguments += [*v, *dout, of_dk.head, of_dk.batch, *of_dv, x.lse.strides[-2], *starts, *starts]
    arguments += [max(p.queries) if kernels.atomic32 else -(-max(p.queries) // 16) * 16]
    if p.mask == Mask.WINDOW:
        arguments += [1 + WINDOW[1] + keys - queries, 1 + WINDOW[0] + queries - keys]
    tiles = -(-max(p.keys) // kernels.tile)
    # Under a causal mask, a workgroup takes a long tile from the start and a short last one.
    paired = p.mask in (Mask.TOP_LEFT, Mask.BOTTOM_RIGHT)
    run(kernels.main, -(-tiles // 2) if paired else tiles, arguments)

    if kernels.last:
        arguments = [read_only(sums), dq, *Strides.of(sums.swapaxes(-2, -3)), *Strides.of(dq)]
        arguments += [queries, p.dim, starts[0], starts[0]]
        run(kernels.last, -(-max(p.queries) // _LAST_TILE), arguments)


def _gradient_shapes(p: Attention) -> list[tuple[int, ...]]:
    return replace(p, kv_heads=p.heads).shapes()[:3]


@lru_cache(4)
def _inputs(p: Attention, dtype: np.dtype[Any]) -> Inputs:
    rng = np.random.default_rng(0)
    q, k, v, dout = (read_only(rng.normal(size=shape), dtype) for shape in p.shapes())
    out, lse = attention(q, k, v, **p.options())
    return Inputs(q, k, v, read_only(out, dtype), dout, read_only(lse, np.float32))


@lru_cache(4)
def _exact(p: Attention, dtype: np.dtype[Any]) -> list[Real]:
    """For each of dq, dk and dv: it, the sum of its terms' sizes, and the slack of float32.

    They follow from the rounded output that the kernels are given, which keeps the slack small.
    """
    x = _inputs(p, dtype)
    results = [np.zeros((3, *shape)) for shape in _gradient_shapes(p)]
    least = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    for s in _sequences(x.q, x.k, x.v, **p.options()):
        out, dout = (real(each[s.queries]).swapaxes(0, 1) for each in (x.out, x.dout))
        gap = dout @ s.v.swapaxes(1, 2) - (out * dout).sum(2, keepdims=True)
        gap_size = abs(dout) @ abs(s.v.swapaxes(1, 2)) + abs(out * dout).sum(2, keepdims=True)
        ds, drift = s.weights * gap, 2 * s.drift * s.weights
        ds_drift = drift * abs(gap) + s.weights * (p.v_dim / 8 + 8) * ULP * gap_size
        factors = (
            (s.queries, ds, ds_drift, s.scale * s.k),
            (s.keys, ds.swapaxes(1, 2), ds_drift.swapaxes(1, 2), s.scale * s.q),
            (s.keys, s.weights.swapaxes(1, 2), drift.swapaxes(1, 2), dout),
        )
        for result, (rows, left, loose, right) in zip(results, factors):
            loose = loose + np.minimum(abs(left), least)
            for part, value in zip(
                result, (left @ right, abs(left) @ abs(right), loose @ abs(right))
            ):
                part[rows] = value.swapaxes(0, 1)
    return results


def _check(file: Path, kernels: Kernels, p: Attention, device: Device) -> float:
    """The pass's other kernels run with no sanitizer, so that any finding is of `file`."""
    other = rocke.open_emulator(device.arch, sanitize=False, threads=1)
    dq, dk, dv = (unwritten(shape, kernels.dtype) for shape in _gradient_shapes(p))
    if not kernels.last:
        dq.fill(0)
    _launch_backward(
        lambda each: device if each == file else other,
        kernels,
        p,
        _inputs(p, kernels.dtype),
        (dq, dk, dv),
    )
    step = float(ml_dtypes.finfo(kernels.dtype).eps) * (1 if kernels.truncated else 0.5)
    # A product's left factor is rounded. In 16 bits, so are each tile's share of dq and each sum.
    dq_roundings = 1 if kernels.atomic32 else 1 + -(-max(p.keys) // kernels.tile)
    errors = [
        worst_error(got, exact, step * (count * size + kernels.truncated * abs(exact) / 2) + drift)
        for got, count, (exact, size, drift) in zip(
            (dq, dk, dv), (dq_roundings, 1, 1), _exact(p, kernels.dtype)
        )
    ]
    return max(errors)


def _problem(row: Row) -> Attention:
    """Two tiles of keys or more, with odd lengths and a short head where the kernel pads them."""
    dim, v_dim, mask = int(row["hdim_q"]), int(row["hdim_v"]), Mask(int(row["mask"]))
    if int(row["pddv"]) and dim == v_dim:
        dim = v_dim = dim - 24
    if not int(row["pssk"]):
        return Attention((256, 256), (256, 256), 2, 1, dim, v_dim, mask)
    keys = max(int(row["ts"]), 128) + 27
    queries = keys + 10 if mask == Mask.TOP_LEFT else 107
    if int(row["mode"]):
        return Attention((37, queries), (50, keys), 2, 1, dim, v_dim, mask, ragged=True)
    return Attention((queries, queries), (keys, keys), 2, 1, dim, v_dim, mask)


def _main_rows(folder: Path) -> list[Row]:
    """gfx950 has kernels for windows, which only the table of gfx942 lists."""
    rows = _table(folder, "dqdkdv")
    if folder.parent.name == "gfx950":
        others = _table(folder.parents[1] / "gfx942" / folder.name, "dqdkdv")
        rows = rows + [row for row in others if int(row["mask"]) == Mask.WINDOW]
    # Cases of one problem are neighbours, and share its answer.
    return sorted(rows, key=lambda row: (row["mask"], row["dtype"], repr(_problem(row))))


def _case(arch: str, file: Path, kernels: Kernels, p: Attention) -> Case:
    return Case(FAMILY, arch, file, str(p), partial(_check, file, kernels, p), findings_of(file))


def cases(checkout: Path) -> Iterator[Case]:
    """A case is a whole pass. The first pass that has a small kernel is also that kernel's case."""
    for arch in ARCHES:
        folder, seen = checkout / "hsa" / arch / "fmha_v3_bwd", set()
        for row in _main_rows(folder):
            kernels, p = _kernels(folder, row), _problem(row)
            for file in (kernels.main, kernels.row_sums, kernels.last):
                if file and file not in seen:
                    seen.add(file)
                    yield _case(arch, file, kernels, p)
        for mask, bits in product((Mask.NONE, Mask.TOP_LEFT), (16, 32)):
            kernels = _timed_kernels(checkout, arch, mask, bits)
            p = Attention((640,), (640,), 2, 1, 128, 128, mask)
            yield _case(arch, kernels.main, kernels, p)


def _timed_kernels(checkout: Path, arch: str, mask: Mask, bits: int) -> Kernels:
    """As AITER chooses them, with the rounding that its benchmark is told to use."""
    folder = checkout / "hsa" / arch / "fmha_v3_bwd"
    variant = {"gfx942": "rtz" if bits == 16 else "rtz_psskddv", "gfx950": "psskddv"}[arch]
    name = f"bwd_hd128_bf16{'_causal' if mask else ''}_a{bits}_{variant}.co"
    return _kernels(folder, next(row for row in _table(folder, "dqdkdv") if row["co_name"] == name))


def _launch_unfilled(kernels: Kernels, p: Attention, device: Device) -> None:
    q, k, v, out, dout = (read_only(zeros(shape, BF16)) for shape in (*p.shapes(), p.shapes()[3]))
    inputs = Inputs(q, k, v, out, dout, read_only(zeros(p.lse_shape(), np.float32)))
    gradients = [zeros(shape, BF16) for shape in _gradient_shapes(p)]
    _launch_backward(lambda _: device, kernels, p, inputs, gradients)


def timed_launch(
    checkout: Path, arch: str, p: Attention, bits: int = 32
) -> Callable[[Device], None]:
    """`bits` is the width of the atomics that sum dq."""
    return partial(_launch_unfilled, _timed_kernels(checkout, arch, p.mask, bits), p)


def measured_runs(checkout: Path) -> Iterator[MeasuredRun]:
    """AITER's benchmark times neither the clearing of dq nor the sum of dk and dv over heads."""
    for bits in (16, 32):
        for arch, units, p, seconds in attention_times(checkout, f"backward, {bits}"):
            family = "attention backward, causal" if p.mask else "attention backward"
            run = timed_launch(checkout, arch, p, bits)
            problem = f"{p}, {bits}-bit atomics"
            yield MeasuredRun(family, arch, units, problem, str(p.queries[0]), seconds, run)
