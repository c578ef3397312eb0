"""Attention forward: the kernels of hsa/ARCH/fmha_v3_fwd."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from aiter_kernels.arrays import BF16, Array, fp8_of, read_only, unwritten, zeros
from aiter_kernels.attention_findings import findings_of
from aiter_kernels.attention_problem import Attention, Mask, Strides
from aiter_kernels.case import ARCHES, Case, MeasuredRun, read_table
from aiter_kernels.launch import Argument, in_slots, launch
from aiter_kernels.published import attention_times
from rocke.catalogue._accuracy import Real, real, worst_error
from rocke.catalogue.attention import _sequences
from rocke.devices import Device

FAMILY = "Attention forward"
OBJECTS = {FAMILY: ("fmha_v3_fwd/*",)}

TOWARD_ZERO = "2"  # in the column bf16_cvt
_PRODUCTS = {"gfx942": ("MI300", "MI308"), "gfx950": ("",)}  # folders, each with every kernel


def launch_forward(
    device: Device,
    file: Path,
    p: Attention,
    inputs: Sequence[Array],
    out: Array,
    lse: Array | None,
    scales: Sequence[Array] = (),
    strides: Sequence[Strides] = (),
) -> None:
    """`inputs` are q, k and v. Their `scales` are [batch, head, ...], or one number each.

    `strides` are for inputs that are not stored as the problem shapes them.
    """
    (q, k, v), o = strides or map(Strides.of, inputs), Strides.of(out)
    queries, keys = p.tokens(p.queries)[-1], p.tokens(p.keys)[-1]
    tile, block = (128, 256) if p.dim == 192 else (256, 512)
    tiles = -(-queries // tile)
    if p.dim == 192 and device.arch == "gfx942":
        order, grid = 0, (p.heads, tiles, p.batch)
    else:
        # Under a mask, a workgroup takes a short tile from the start and a long one from the end.
        tiles = -(-tiles // 2) if p.mask else tiles
        # 5 also deals whole heads to the 8 dies.
        order = 3 if p.mask and (p.heads % 8 or queries > 16384) else 5
        grid = (tiles, p.heads, p.batch)
    if p.ragged:
        grid = (p.heads, p.batch, tiles)

    arguments: list[Argument] = [out, *inputs, lse, p.scale]
    arguments += [queries, q.token, tile * q.token, q.head, q.batch]
    arguments += [p.heads // p.kv_heads, k.token, k.head, k.batch, order, int(lse is not None)]
    arguments += [keys, p.dim, p.v_dim, p.heads, v.token, v.head, v.batch, o.token, o.head, o.batch]
    starts = p.starts()
    arguments += [*starts, 0 if lse is None else lse.strides[-2], *starts, *scales]
    for scale in scales:
        arguments += scale.strides[:2] if scale.ndim > 1 else (0, 0)
    launch(device, file, grid, block, in_slots(*arguments))


def _exact(
    p: Attention, inputs: Sequence[Real], weights: np.dtype[Any], truncated: bool
) -> tuple[Real, Real, Real, Real]:
    """The output and its slack, and then the same of the log-sum-exp.

    A kernel rounds the weights to their type when the largest of a row so far is 1 or more.
    """
    limits = ml_dtypes.finfo(weights)
    step = 1.0 if truncated else 0.5
    out, slack = np.zeros((2, *p.shapes()[3]))
    lse, lse_slack = np.zeros((2, *out.shape[:-1]))
    for s in _sequences(*inputs, **p.options()):
        least = float(limits.smallest_subnormal) * s.weights.max(2, keepdims=True)
        moved = np.minimum(s.weights, step * np.maximum(s.weights * float(limits.eps), least))
        exact = s.weights @ s.v
        loose = (moved + 2 * s.drift * s.weights) @ abs(s.v)
        if truncated:
            loose += abs(exact) * float(ml_dtypes.finfo(BF16).eps) / 2
        out[s.queries], slack[s.queries] = exact.swapaxes(0, 1), loose.swapaxes(0, 1)
        lse[s.queries], lse_slack[s.queries] = s.lse.T, 2 * s.drift[..., 0].T
    return out, slack, lse.swapaxes(-1, -2), lse_slack.swapaxes(-1, -2)


def _scales(arch: str, p: Attention, rng: np.random.Generator) -> list[Array]:
    """Of q, k and v in fp8, within what the kernels get right."""
    # Those for gfx950 ignore the strides of a scale.
    q, k, v = rng.uniform(0.7, 1.3, (3, p.batch, p.kv_heads) if arch == "gfx942" else (3, 1))
    if arch == "gfx942" and p.mask:
        # On a workgroup's second tile, these scale the logits by q * k twice.
        k = 1 / q
    return [read_only(scale, np.float32) for scale in (q, k, v)]


@lru_cache(4)
def _example(
    arch: str, p: Attention, dtype: np.dtype[Any], truncated: bool
) -> tuple[list[Array], list[Array], tuple[Real, Real, Real, Real]]:
    """Inputs, their scales and the answer."""
    rng = np.random.default_rng(0)
    # Logits with a deviation of 2 leave an output that is large beside its slack.
    inputs = [read_only(rng.normal(0, 2**0.5, shape), dtype) for shape in p.shapes()[:3]]
    values, scales = [real(x) for x in inputs], [] if dtype == BF16 else _scales(arch, p, rng)
    for x, scale, lengths in zip(values, scales, (p.queries, p.keys, p.keys)):
        factors = np.broadcast_to(scale, (p.batch, p.kv_heads)).repeat(lengths, 0)
        x *= factors.repeat(x.shape[-2] // p.kv_heads, 1).reshape(*x.shape[:-1], 1)
    return inputs, scales, _exact(p, values, dtype, truncated)


def _check(
    file: Path, p: Attention, dtype: np.dtype[Any], truncated: bool, device: Device
) -> float:
    inputs, scales, (exact, slack, exact_lse, lse_slack) = _example(
        device.arch, p, dtype, truncated
    )
    out, lse = unwritten(exact.shape, BF16), unwritten(p.lse_shape(), np.float32)
    launch_forward(device, file, p, inputs, out, lse, scales)
    return max(worst_error(out, exact, slack), worst_error(lse, exact_lse, lse_slack))


def _problems(row: dict[str, str], timed: bool) -> Iterator[Attention]:
    dims, mask = (int(row["hdim_q"]), int(row["hdim_v"])), Mask(int(row["mask"]))
    if int(row["mode"]):
        yield Attention((270, 45), (430, 170), 2, 1, *dims, mask, ragged=True)
    else:
        yield Attention((270, 270), (430, 430), 2, 1, *dims, mask)
    if timed:
        # As in the measured runs: whole tiles, and enough heads to be dealt to the dies.
        yield Attention((768,), (768,), 8, 2, *dims, mask)


def cases(checkout: Path) -> Iterator[Case]:
    for arch in ARCHES:
        folder = checkout / "hsa" / arch / "fmha_v3_fwd"
        for row in read_table(folder / "fmha_fwd.csv"):
            dtype = BF16 if row["dtype"] == "bf16" else fp8_of(arch)
            for product in _PRODUCTS[arch]:
                file = folder / product / row["co_name"]
                for p in _problems(
                    row, file == _timed_file(checkout, arch, Mask(int(row["mask"])))
                ):
                    check = partial(_check, file, p, dtype, row["bf16_cvt"] == TOWARD_ZERO)
                    yield Case(FAMILY, arch, file, str(p), check, findings_of(file))


def _timed_file(checkout: Path, arch: str, mask: Mask) -> Path:
    """The benchmark rounds ties away from zero unless it is told otherwise."""
    name = "fwd_hd128_bf16_causal" if mask else "fwd_hd128_bf16"
    name = f"MI300/{name}_rtna.co" if arch == "gfx942" else f"{name}.co"
    return checkout / "hsa" / arch / "fmha_v3_fwd" / name


def _launch_unfilled(file: Path, p: Attention, device: Device) -> None:
    *inputs, out = (zeros(shape, BF16) for shape in p.shapes())
    lse = zeros(p.lse_shape(), np.float32)
    launch_forward(device, file, p, [read_only(x) for x in inputs], out, lse)


def timed_launch(checkout: Path, arch: str, p: Attention) -> Callable[[Device], None]:
    return partial(_launch_unfilled, _timed_file(checkout, arch, p.mask), p)


def measured_runs(checkout: Path) -> Iterator[MeasuredRun]:
    """AITER's benchmark times one launch, which also writes the log-sum-exp."""
    for arch, units, p, seconds in attention_times(checkout, "forward"):
        family = "attention forward, causal" if p.mask else "attention forward"
        run = timed_launch(checkout, arch, p)
        yield MeasuredRun(family, arch, units, str(p), str(p.queries[0]), seconds, run)
