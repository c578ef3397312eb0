"""The launches that AITER's host code makes for out[M, N] = a[M, K] @ b[N, K].T, in each type."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

import rocke.lang as rk
from aiter_kernels.arrays import BF16, Array, fp8_of, shuffle_scales, shuffle_weights, zeros
from aiter_kernels.launch import in_slots, in_struct, launch
from rocke.devices import Device

BLOCK = 128  # the elements along K, and the rows of b, that share an fp8 scale
MICRO_BLOCK = 32  # the elements along K that share an MXFP4 scale
_THREADS = 256
_FILL_WORDS = 4 * _THREADS


@dataclass(frozen=True)
class Kernel:
    file: Path
    tile_m: int
    tile_n: int
    shuffled: bool = True
    splits: bool = False  # whether it can split K among workgroups
    adds_bias: bool = True


@dataclass(frozen=True)
class Product:
    kernel: Kernel
    m: int
    n: int
    k: int
    split: int = 1
    bias: bool = False
    f32_out: bool = False
    a_padding: int = 0  # elements after each row of an int8 a

    def __str__(self) -> str:
        options = {f"split {self.split}": self.split > 1, "bias": self.bias, "f32": self.f32_out}
        return ", ".join([f"{self.m}x{self.n}x{self.k}", *filter(options.get, options)])

    @property
    def tiles(self) -> tuple[int, int]:
        """Along N and along M, which is the order of every grid here."""
        return -(-self.n // self.kernel.tile_n), -(-self.m // self.kernel.tile_m)


class Operands(Protocol):
    """Gives the arrays of a launch, so that a check and a measured run share everything else."""

    def input(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        arrange: Callable[[Array], Array] | None = None,
    ) -> Array:
        """`arrange` puts the elements in the kernel's order."""

    def output(self, shape: tuple[int, int], dtype: DTypeLike) -> Array: ...


Launcher = Callable[[Device, Product, Operands], None]


def launch_bf16(device: Device, p: Product, operands: Operands) -> None:
    """With a split, the kernel clears the result itself, and counts arrivals at each tile."""
    a = operands.input("a", (p.m, p.k), BF16)
    b = operands.input("b", (p.n, p.k), BF16, shuffle_weights if p.kernel.shuffled else None)
    bias = operands.input("bias", (p.n,), BF16) if p.bias else None
    out = operands.output((p.m, p.n), np.float32 if p.f32_out else BF16)
    counters = zeros((16, 64), np.uint32) if p.split > 1 else None
    strides = (out.strides[0], 0, out.strides[0], 0, a.strides[0], 0, b.strides[0], 0)
    options = (p.split, not p.f32_out, bias, p.bias, counters)
    arguments = in_slots(out, None, a, b, 1.0, 0.0, *strides, p.m, p.n, p.k, *options)
    launch(device, p.kernel.file, (*p.tiles, p.split), _THREADS, arguments)


def launch_int8(device: Device, p: Product, operands: Operands) -> None:
    _launch_bytes(device, p, operands, _int8_inputs(p, operands, 16), p.split)


def launch_older_int8(device: Device, p: Product, operands: Operands) -> None:
    """The two kernels outside i8gemm/ take weights in tiles of 32, and 0 for no split."""
    _launch_bytes(device, p, operands, _int8_inputs(p, operands, 32), 0)


def launch_block_fp8(device: Device, p: Product, operands: Operands) -> None:
    inputs = _block_fp8_inputs(device, p, operands)
    _launch_bytes(device, p, operands, inputs, p.split, p.m, p.n // BLOCK, p.k // BLOCK)


def launch_older_block_fp8(device: Device, p: Product, operands: Operands) -> None:
    """gfx950's kernels outside fp8gemm_blockscale/ have the arguments of a MoE with one expert."""
    a, b, scale_a, scale_b = _block_fp8_inputs(device, p, operands)
    out = operands.output((p.m, p.n), BF16)
    pointers = (out, a, b, None, scale_a, scale_b, None, None, None)
    arguments = in_slots(*pointers, p.k, p.n, p.m, 1, p.k, p.k, out.strides[0])
    launch(device, p.kernel.file, p.tiles, _THREADS, arguments)


def launch_flatmm(device: Device, p: Product, operands: Operands) -> None:
    a, b, scale_a, scale_b = _block_fp8_inputs(device, p, operands, np.transpose)
    out = operands.output((p.m, p.n), np.float16)
    debugging = (None,) * 4
    arguments = in_struct(a, b, None, scale_a, scale_b, None, out, *debugging, p.k, p.n, p.m)
    launch(device, p.kernel.file, p.tiles, _THREADS, arguments)


def launch_mxfp4(device: Device, p: Product, operands: Operands) -> None:
    arrange = shuffle_weights if p.kernel.shuffled else None
    a = operands.input("a", (p.m, p.k // 2), np.uint8)
    b = operands.input("b", (p.n, p.k // 2), np.uint8, arrange)
    columns = _round_up(p.k // MICRO_BLOCK, 8)
    scale_a, scale_b = [
        operands.input(name, (_round_up(rows, 256), columns), "float8_e8m0fnu", shuffle_scales)
        for name, rows in (("scale_a", p.m), ("scale_b", p.n))
    ]
    out = operands.output((_round_up(p.m, 32), p.n), BF16)
    if p.split > 1:
        clear(device, out)
    strides = (0, 0, p.n, 0, p.k, 0, p.k, 0)
    tail = (scale_a, scale_b, columns, 0, columns, 0, p.split.bit_length() - 1)
    arguments = in_slots(out, None, a, b, 1.0, 0.0, *strides, p.m, p.n, p.k, *tail)
    depth = -(-p.k // _round_up(p.k // p.split, 256))
    launch(device, p.kernel.file, (*p.tiles, depth), _THREADS, arguments)


def clear(device: Device, out: Array) -> None:
    """As hipMemsetAsync: at most a workgroup a compute unit, and 16 bytes a thread at a time."""
    words = out.reshape(-1).view(np.int32)
    _fill(words, min(device.compute_units, -(-words.size // _FILL_WORDS)), device=device)


@rk.kernel
def _fill(words: rk.Tensor, workgroups: int) -> None:
    for at in range(rk.grid(workgroups) * _FILL_WORDS, words.shape[0], workgroups * _FILL_WORDS):
        words.store(at, rk.zeros(_FILL_WORDS, rk.i32))


def _launch_bytes(
    device: Device, p: Product, operands: Operands, inputs: list[Array], *tail: int
) -> None:
    """The int8 and fp8 kernels always add a bias, and the parts of a split add to the result."""
    bias = operands.input("bias", (p.n,), np.float32) if p.bias else zeros(p.n, np.float32)
    out = operands.output((p.m, p.n), BF16)
    if p.split > 1:
        clear(device, out)
    strides = (p.k + p.a_padding, p.k, out.strides[0])
    arguments = in_slots(out, *inputs, bias, p.m, p.n, p.k, *strides, *tail)
    launch(device, p.kernel.file, (p.tiles[0] * p.split, p.tiles[1]), _THREADS, arguments)


def _int8_inputs(p: Product, operands: Operands, rows: int) -> list[Array]:
    return [
        operands.input("a", (p.m, p.k + p.a_padding), np.int8),
        operands.input("b", (p.n, p.k), np.int8, lambda b: shuffle_weights(b, rows)),
        operands.input("scale_a", (p.m, 1), np.float32),
        operands.input("scale_b", (p.n, 1), np.float32),
    ]


def _block_fp8_inputs(
    device: Device,
    p: Product,
    operands: Operands,
    arrange_scale_b: Callable[[Array], Array] | None = None,
) -> list[Array]:
    fp8 = fp8_of(device.arch)
    return [
        operands.input("a", (p.m, p.k), fp8),
        operands.input("b", (p.n, p.k), fp8, shuffle_weights),
        operands.input("scale_a", (p.m, p.k // BLOCK), np.float32, np.transpose),
        operands.input("scale_b", (p.n // BLOCK, p.k // BLOCK), np.float32, arrange_scale_b),
    ]


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
