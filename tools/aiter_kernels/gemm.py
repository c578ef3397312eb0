"""AITER's matrix products: cases for each code object, and the runs that AMD timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from aiter_kernels import gemm_launches as launches
from aiter_kernels.arrays import Array, read_only, unwritten, zeros
from aiter_kernels.case import ARCHES, Case, MeasuredRun, read_table
from aiter_kernels.gemm_launches import BLOCK, MICRO_BLOCK, Kernel, Launcher, Product
from aiter_kernels.published import tuned_gemms
from rocke import quantize
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.devices import Device


@dataclass(frozen=True)
class _Interface:
    """What the kernels that one launcher serves have in common."""

    family: str
    launcher: Launcher
    step: int  # of the main loop along K
    splits: tuple[int, ...] = (1, 3)  # to check, in a kernel that can split K
    truncates: bool = False  # its sums to bf16, where the others round
    a_padding: int = 0  # as in AITER's tuner


_BF16 = _Interface("GEMM, bf16", launches.launch_bf16, 64, splits=(3,))
_INT8 = _Interface("GEMM, int8", launches.launch_int8, 128, truncates=True, a_padding=128)
_FP8 = _Interface("GEMM, block-scaled fp8", launches.launch_block_fp8, 128, truncates=True)
_MXFP4 = _Interface("GEMM, MXFP4", launches.launch_mxfp4, 256, splits=(1, 2))
_OLDER_INT8 = _Interface(_INT8.family, launches.launch_older_int8, 128)
_OLDER_FP8 = _Interface(_FP8.family, launches.launch_older_block_fp8, 128)
_FLATMM = _Interface(_FP8.family, launches.launch_flatmm, 128)

# The tables of kernels under hsa/ARCH.
_TABLES = (
    (_BF16, "bf16gemm/bf16gemm_fp32bf16.csv"),
    (_INT8, "i8gemm/i8gemm_bf16_perTokenI8.csv"),
    (_FP8, "fp8gemm_blockscale/fp8gemm_bf16_blockscale.csv"),
    (_MXFP4, "f4gemm/f4gemm_bf16_per1x32Fp4.csv"),
)

OBJECTS = {
    _BF16.family: ("bf16gemm/*",),
    _INT8.family: ("i8gemm/*", "gemm_a8w8_*"),
    _FP8.family: ("fp8gemm_blockscale/*", "flatmm_*", "f8_block_scale_*"),
    _MXFP4.family: ("f4gemm/*",),
}


def cases(checkout: Path) -> Iterator[Case]:
    for arch in ARCHES:
        for interface, kernel in _kernels(checkout / "hsa" / arch):
            for p in _products(interface, kernel):
                check, findings = partial(_check, interface, p), dict(_findings(interface, p))
                spoiled = _spills_into_next_row(interface, p)
                yield Case(interface.family, arch, kernel.file, str(p), check, findings, spoiled)


def measured_runs(checkout: Path) -> Iterator[MeasuredRun]:
    """Each row of the tuner's tables that one of these kernels won, as the tuner launched it."""
    kernels = {
        (arch, symbol): (interface, kernel)
        for arch in ARCHES
        for interface, table in _TABLES
        for symbol, kernel in _listed(checkout / "hsa" / arch / table).items()
    }
    for row in tuned_gemms(checkout):
        if (found := kernels.get((row.get("gfx", ""), row["kernelName"]))) is None:
            continue
        interface, kernel = found
        m, n, k, split = (int(row[column]) for column in ("M", "N", "K", "splitK"))
        split = 2**split if interface is _MXFP4 else split
        p = Product(kernel, m, n, k, split, a_padding=interface.a_padding)
        p = replace(
            p, bias=row.get("bias") == "True", f32_out=row.get("outdtype") == "torch.float32"
        )
        yield MeasuredRun(
            family=interface.family,
            arch=row["gfx"],
            compute_units=int(row["cu_num"]),
            problem=f"{p}, {kernel.file.stem}",
            group=f"{n}x{k}",
            seconds=float(row["us"]) * 1e-6,
            launch=partial(_launch_unfilled, interface.launcher, p),
        )


def _kernels(folder: Path) -> Iterator[tuple[_Interface, Kernel]]:
    """Those of the tables, then those at the top of the folder, which no table lists."""
    for interface, table in _TABLES:
        yield from ((interface, kernel) for kernel in _listed(folder / table).values())
    # One of these can split K. But each part then clears a share of the tile and waits for no
    # other part, so the answer is right only while all of them run at once.
    for file in sorted(folder.glob("gemm_a8w8_m128_*.co")):
        yield _OLDER_INT8, Kernel(file, 128, 128)
    for file in folder.glob("flatmm_*_128x256x128_*.co"):
        yield _FLATMM, Kernel(file, 128, 256, adds_bias=False)
    for file in sorted(folder.glob("f8_block_scale_mi350_x*.co")):
        yield _OLDER_FP8, Kernel(file, int(file.stem.rpartition("x")[2]), 256, adds_bias=False)


@cache
def _listed(table: Path) -> dict[str, Kernel]:
    """A table's kernels by symbol. The tables spell the same columns in different ways."""
    kernels = {}
    for spelt in read_table(table):
        row = {column.lower().replace("_", ""): value for column, value in spelt.items()}
        kernels[row["knlname"]] = Kernel(
            table.parent / row["coname"],
            int(row["tilem"]),
            int(row["tilen"]),
            shuffled=row["bpreshuffle"] == "1",
            splits=row["splitk"] == "1",
            adds_bias=row.get("bias") != "0",
        )
    return kernels


def _products(interface: _Interface, kernel: Kernel) -> Iterator[Product]:
    """Each has two rows of tiles, the second partly filled. The parts of a split are unequal."""
    splits = interface.splits if kernel.splits else (1,)
    m, n = kernel.tile_m + 19, 2 * kernel.tile_n
    yield Product(kernel, m, n, 10 * interface.step, splits[0])
    other = Product(kernel, m, n, 11 * interface.step, splits[-1], a_padding=interface.a_padding)
    if interface is _MXFP4:
        # AITER gives its kernel of 128x512 only whole tiles along N.
        yield other if (kernel.tile_m, kernel.tile_n) == (128, 512) else replace(other, n=n - 96)
    elif kernel.adds_bias:
        yield replace(other, bias=True)
        if interface is _BF16:
            yield replace(other, f32_out=True)


def _findings(interface: _Interface, p: Product) -> Iterator[tuple[str, str]]:
    tile = p.kernel.tile_m, p.kernel.tile_n
    if interface is _INT8 and tile == (112, 256):
        yield "race", "It reuses its result's buffer in LDS with no barrier after reading it."
    if interface is _MXFP4 and tile in ((160, 256), (192, 256), (224, 256)):
        yield "missing-wait", "It refills LDS after a barrier with its last reads still in flight."
    if interface is _MXFP4 and not p.kernel.shuffled:
        rows = "It writes whole tiles of 256 rows, where AITER allocates by 32."
        yield "out-of-bounds", f"{rows} If its tile does not divide N, it also reads past b."
    if _spills_into_next_row(interface, p):
        yield "race", "If its tile does not divide N, it writes into the next row of the result."
    if interface in (_OLDER_INT8, _FLATMM):
        yield "out-of-bounds", "It reads the scales of a whole tile of rows, past the last row."
    if interface in (_OLDER_INT8, _OLDER_FP8):
        yield "missing-wait", "It stages its result in LDS while its last prefetch may land there."
    # After an odd number of steps, the last reads of the int8 kernels are from another buffer.
    if interface is _OLDER_FP8 or (interface is _OLDER_INT8 and p.k // interface.step % 2 == 0):
        yield "race", "It stages its result in LDS with no barrier after its main loop."


def _spills_into_next_row(interface: _Interface, p: Product) -> bool:
    tile = p.kernel.tile_m, p.kernel.tile_n
    unmasked = tile in ((192, 256), (224, 256)) or not p.kernel.shuffled
    return interface is _MXFP4 and unmasked and p.n % p.kernel.tile_n != 0


class _Unfilled:
    def input(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, arrange: object = None
    ) -> Array:
        return read_only(zeros(shape, dtype))

    def output(self, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        return zeros(shape, dtype)


def _launch_unfilled(launcher: Launcher, p: Product, device: Device) -> None:
    launcher(device, p, _Unfilled())


class _Seeded:
    """Random operands, which it keeps in their plain order for the reference."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.arrays: dict[str, Array] = {}

    def input(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        arrange: Callable[[Array], Array] | None = None,
    ) -> Array:
        kind = np.dtype(dtype)
        if kind.kind in "iu":
            values = self.random.integers(0, 256, shape, np.uint8).view(kind)
        elif name.startswith("scale"):
            values = np.exp2(self.random.uniform(-4, -1, shape)).astype(kind)
        else:
            values = self.random.standard_normal(shape, np.float32).astype(kind)
        self.arrays[name] = values
        return read_only(arrange(values) if arrange else values)

    def output(self, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        self.arrays["out"] = unwritten(shape, dtype)
        return self.arrays["out"]

    def scaled(self, name: str, rows: int, k: int) -> Real:
        """The numbers that an operand and its scales stand for."""
        values, scales = self.arrays[name], self.arrays.get(f"scale_{name}")
        if scales is None:
            return real(values)
        if values.dtype == np.uint8:
            values, block = quantize.unpack(values, "fp4e2m1"), (1, MICRO_BLOCK)
        else:
            block = (rows // len(scales), BLOCK)
        return real(values[:, :k]) * quantize.expand(scales, (rows, k), block)


def _check(interface: _Interface, p: Product, device: Device) -> float:
    operands = _Seeded()
    interface.launcher(device, p, operands)
    a, b = operands.scaled("a", p.m, p.k), operands.scaled("b", p.n, p.k)
    bias, out = real(operands.arrays.get("bias", 0)), operands.arrays["out"][: p.m]
    exact = a @ b.T + bias
    # A matrix instruction adds at least 8 products at a time, and the scales take a few roundings.
    slack = (abs(a) @ abs(b).T + abs(bias)) * (p.k / 8 + 8) * ULP
    rounding = float(ml_dtypes.finfo(out.dtype).eps) / 2
    # A truncation is as bad as two roundings, and the measure of error allows for the last one.
    roundings = p.split - 1 + interface.truncates
    if p.split == 1:
        return worst_error(out, exact, slack + abs(exact) * roundings * rounding)
    # The parts are rounded, and so is each sum of them. No such sum exceeds `largest`.
    starts = range(0, p.k, interface.step)
    steps = (a[:, at : at + starts.step] @ b[:, at : at + starts.step].T for at in starts)
    largest = sum(map(abs, steps), abs(bias))
    return worst_error(out, exact, slack + largest * roundings * rounding)
