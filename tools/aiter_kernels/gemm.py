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
from rocke import quantize
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.devices import Device


@dataclass(frozen=True)
class _Type:
    family: str
    table: str  # under hsa/ARCH
    launcher: Launcher
    step: int  # of the main loop along K


# By their names in the table of measured runs.
_TYPES = {
    "bf16": _Type("GEMM, bf16", "bf16gemm/bf16gemm_fp32bf16.csv", launches.launch_bf16, 64),
    "int8_row": _Type("GEMM, int8", "i8gemm/i8gemm_bf16_perTokenI8.csv", launches.launch_int8, 128),
    "fp8_block": _Type(
        "GEMM, block-scaled fp8",
        "fp8gemm_blockscale/fp8gemm_bf16_blockscale.csv",
        launches.launch_block_fp8,
        128,
    ),
    "mxfp4": _Type("GEMM, MXFP4", "f4gemm/f4gemm_bf16_per1x32Fp4.csv", launches.launch_mxfp4, 256),
}

# The kernels that no table lists: type, launcher and kernel, with a file under hsa/.
_LOOSE: list[tuple[str, Launcher, Kernel]] = [
    (
        "int8_row",
        launches.launch_older_int8,
        Kernel(Path("gfx942/gemm_a8w8_m128_noSplitK.co"), 128, 128, adds_bias=True),
    ),
    (
        "int8_row",
        launches.launch_older_int8,
        Kernel(Path("gfx942/gemm_a8w8_m128_splitK.co"), 128, 128, splits=True, adds_bias=True),
    ),
    (
        "fp8_block",
        launches.launch_flatmm,
        Kernel(Path("gfx942/flatmm_uk_gfx9_f16f8_128x256x128_1x4x1_16x16x32.co"), 128, 256),
    ),
    *(
        (
            "fp8_block",
            launches.launch_older_block_fp8,
            Kernel(Path(f"gfx950/f8_block_scale_mi350_x{rows}.co"), rows, 256),
        )
        for rows in (32, 64, 96, 128)
    ),
]

OBJECTS = {
    kind.family: (
        f"{Path(kind.table).parent}/*",
        *(kernel.file.name for of, _, kernel in _LOOSE if of == name),
    )
    for name, kind in _TYPES.items()
}


def cases(checkout: Path) -> Iterator[Case]:
    for arch in ARCHES:
        for name, kind in _TYPES.items():
            kernels = [(kind.launcher, k) for k in _listed(checkout, arch, name).values()]
            kernels += [
                (launcher, replace(kernel, file=checkout / "hsa" / kernel.file))
                for of, launcher, kernel in _LOOSE
                if (of, kernel.file.parent.name) == (name, arch)
            ]
            for launcher, kernel in kernels:
                for p in _products(name, kernel):
                    yield Case(kind.family, arch, kernel.file, str(p), partial(_check, launcher, p))


def measured_runs(checkout: Path, data: Path) -> Iterator[MeasuredRun]:
    """Each row of asm_gemm_runs.csv in the folder `data`, as AITER's tuners launched it."""
    for row in read_table(data / "asm_gemm_runs.csv"):
        name, arch, split = row["type"], row["gfx"], int(row["split"])
        kernel = _listed(checkout, arch, name)[row["kernel"]]
        p = Product(
            kernel,
            int(row["M"]),
            int(row["N"]),
            int(row["K"]),
            split=2**split if name == "mxfp4" else split,
            a_padding=128 if name == "int8_row" else 0,
        )
        yield MeasuredRun(
            family=_TYPES[name].family,
            arch=arch,
            compute_units=int(row["cus"]),
            problem=f"{p}, {kernel.file.stem}",
            group=f"{p.n}x{p.k}",
            seconds=float(row["us"]) * 1e-6,
            launch=partial(_launch_unfilled, _TYPES[name].launcher, p),
        )


@cache
def _listed(checkout: Path, arch: str, name: str) -> dict[str, Kernel]:
    """A table's kernels by symbol. The tables spell the same columns in different ways."""
    table = checkout / "hsa" / arch / _TYPES[name].table
    kernels = {}
    for spelt in read_table(table):
        row = {column.lower().replace("_", ""): value for column, value in spelt.items()}
        kernels[row["knlname"]] = Kernel(
            table.parent / row["coname"],
            int(row["tilem"]),
            int(row["tilen"]),
            shuffled=row["bpreshuffle"] == "1",
            splits=row["splitk"] == "1",
            adds_bias=row["bias"] == "1" if "bias" in row else name != "mxfp4",
        )
    return kernels


def _products(name: str, kernel: Kernel) -> Iterator[Product]:
    """Each has a second row of tiles that is partly filled."""
    step = _TYPES[name].step
    n = kernel.tile_n * (2 if kernel.tile_m * kernel.tile_n <= 128 * 128 else 1)
    whole = Product(kernel, kernel.tile_m + 19, n, 7 * step)
    # AITER refuses to run a bf16 kernel that can split K without a split.
    if not (kernel.splits and (name == "bf16" or "splitK" in kernel.file.name)):
        yield whole
    split = 1 if not kernel.splits else 2 if name == "mxfp4" or "splitK" in kernel.file.name else 3
    if kernel.splits or kernel.adds_bias:
        options = replace(
            whole, k=(10 if split == 2 else 11) * step, split=split, bias=kernel.adds_bias
        )
        yield replace(options, a_padding=128 if name == "int8_row" else 0)
        if name == "bf16":
            yield replace(options, bias=False, f32_out=True)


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


def _check(launcher: Launcher, p: Product, device: Device) -> float:
    operands = _Seeded()
    launcher(device, p, operands)
    a, b = operands.scaled("a", p.m, p.k), operands.scaled("b", p.n, p.k)
    bias, out = real(operands.arrays.get("bias", 0)), operands.arrays["out"][: p.m]
    # A matrix instruction adds at least 8 products at a time, and the scales take a few roundings.
    slack = (abs(a) @ abs(b).T + abs(bias)) * (p.k / 8 + 8) * ULP
    if p.split > 1:
        # Each part is rounded to the result's type, and so is each sum of parts but the last.
        steps = (a[:, at : at + 64] @ b[:, at : at + 64].T for at in range(0, p.k, 64))
        largest = sum(map(abs, steps), abs(bias))
        slack += largest * (p.split - 1) * float(ml_dtypes.finfo(out.dtype).eps) / 2
    return worst_error(out, a @ b.T + bias, slack)
