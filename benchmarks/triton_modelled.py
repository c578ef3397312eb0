"""Triton's side of the modelled comparisons. Its cache keeps each kernel after the first run.

These kernels have no masks and fixed strides, which favours them: rocke's take any size. The order
of their workgroups is set by arguments, so that trying another needs no compile.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton_peer import cross_compile

import rocke
from rocke.profiling import Profile

Settings = tuple[tuple[int, ...], dict[str, int]]  # a tile, and the compiler's options
Order = tuple[int, ...]  # a kernel's last arguments
Arrays = Sequence[np.ndarray]


@triton.jit
def place(dies):
    """Workgroups are dealt to the dies in turn. This gives each die a run of neighbours."""
    return tl.program_id(0) % dies * (tl.num_programs(0) // dies) + tl.program_id(0) // dies


@triton.jit
def matmul(a, b, c, n, k, dies, band, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Tiles are taken down the columns of a band of so many rows."""
    tl.assume(n > 0)
    tl.assume(k > 0)
    tile, per_band = place(dies), band * (n // BN)
    row, column = tile // per_band * band + tile % band, tile % per_band // band
    tl.assume(row >= 0)
    tl.assume(column >= 0)
    rows = row * BM + tl.arange(0, BM)[:, None]
    columns = column * BN + tl.arange(0, BN)[None, :]
    x = a + rows * k + tl.arange(0, BK)[None, :]
    y = b + columns * k + tl.arange(0, BK)[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, k, BK):
        total = tl.dot(tl.load(x), tl.load(y), total)
        x += BK
        y += BK
    tl.store(c + rows * n + columns, total.to(tl.float16))


@triton.jit
def flash(q, k, v, out, length, scale, dies, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    tl.assume(length > 0)
    tile = place(dies)
    head = tile // (length // BM)
    tl.assume(tile >= 0)
    tl.assume(head >= 0)
    columns = tl.arange(0, D)
    own = (tile * BM + tl.arange(0, BM))[:, None] * D + columns
    passing = (head * length + tl.arange(0, BN))[:, None] * D + columns
    rows = tl.load(q + own)
    top = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    sums = tl.zeros((BM, D), tl.float32)
    for first in range(0, length, BN):
        scores = tl.dot(rows, tl.trans(tl.load(k + first * D + passing)))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        correction = tl.exp2(top - higher)
        total = total * correction + tl.sum(weights, 1)
        values = tl.load(v + first * D + passing)
        sums = tl.dot(weights.to(values.dtype), values, sums * correction[:, None])
        top = higher
    tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty))


def matmul_settings(arch: str) -> Iterator[Settings]:
    tiles = [(256, 256, 64), (256, 256, 32), (256, 128, 64), (128, 128, 64)]
    stages, packs = ((1, 2), (1, 2)) if arch == "gfx942" else ((2, 3), (1,))
    for tile, warps, depth, atom, pack in product(tiles, (4, 8), stages, (16, 32), packs):
        options = {"num_warps": warps, "num_stages": depth, "matrix_instr_nonkdim": atom}
        yield tile, options | {"kpack": pack}


def flash_settings(arch: str) -> Iterator[Settings]:
    shapes = [(256, 64, 8), (256, 32, 8), (128, 128, 4), (128, 64, 4), (128, 32, 4), (128, 64, 8)]
    for (*tile, warps), stages, atom in product(shapes, (1, 2, 3), (16, 32)):
        options = {"num_warps": warps, "num_stages": stages, "matrix_instr_nonkdim": atom}
        yield (*tile, 128), options | {"waves_per_eu": 2, "kpack": 2 if arch == "gfx942" else 1}


def model(
    function: Any, kinds: Sequence[str], arch: str, settings: Settings, grid: int, args: list[Any]
) -> Profile | None:
    """Nothing if the kernel needs more LDS than the GPU has."""
    tile, options = settings
    constants = dict(zip(function.arg_names[len(kinds) :], tile))
    options = options | {"enable_fp_fusion": True}
    compiled = cross_compile(function, kinds, constants, arch, options, ("dies", "band", "scale"))
    binary, shared = compiled.asm["hsaco"], compiled.metadata.shared
    if rocke.analyze_hsaco(binary, shared_bytes=shared).kernel().occupancy.workgroups == 0:
        return None
    kernel = rocke.open_emulator(arch, sanitize=False).load(binary)[compiled.name]
    args = [*args, None, None]  # Triton appends two scratch pointers
    launch = partial(kernel.launch, grid, 64 * compiled.metadata.num_warps, args, shared)
    (profile,) = rocke.profile(launch, partial=True)
    return profile


def model_matmul(arch: str, arrays: Arrays, settings: Settings, order: Order) -> Profile | None:
    """a @ b.T into c."""
    (m, k), n = arrays[0].shape, len(arrays[1])
    rows, columns, _ = settings[0]
    grid, args = m // rows * (n // columns), [*arrays, *np.int32([n, k, *order])]
    return model(matmul, ["*fp16"] * 3 + ["i32"] * 4, arch, settings, grid, args)


def model_flash(arch: str, arrays: Arrays, settings: Settings, order: Order) -> Profile | None:
    """q, k, v and the output are [batch, length, 1, 128]."""
    batch, length = arrays[0].shape[:2]
    pointer = "*fp16" if arrays[0].dtype == np.float16 else "*bf16"
    grid = batch * length // settings[0][0]
    args = [*arrays, np.int32(length), np.float32(0.1275), *np.int32(order)]
    return model(flash, [pointer] * 4 + ["i32", "fp32", "i32"], arch, settings, grid, args)


def ranked(
    profile_of: Callable[[Settings, Order], Profile | None],
    settings: Iterable[Settings],
    orders: Sequence[Order],
) -> list[tuple[str, Profile]]:
    """Each that fits in LDS, quickest first. The three quickest get the best of all the orders."""
    found = [(each, profile) for each in settings if (profile := profile_of(each, orders[0]))]
    found.sort(key=lambda entry: entry[1].seconds)
    result = []
    for rank, (each, first) in enumerate(found):
        others = [profile_of(each, order) for order in orders[1:]] if rank < 3 else []
        words = ["x".join(map(str, each[0])), *(f"{k}={v}" for k, v in each[1].items())]
        best = min([first, *others], key=lambda profile: profile.seconds)
        result.append((f"Triton {' '.join(words)}", best))
    return sorted(result, key=lambda entry: entry[1].seconds)
