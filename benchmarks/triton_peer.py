"""Triton's side of the GEMM comparisons. It cross-compiles, so it needs no GPU."""

from collections.abc import Container, Sequence
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import rocke


@triton.jit
def matmul(
    a,
    b,
    c,
    m,
    n,
    k,
    a_pitch,
    b_pitch,
    c_pitch,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    LAYOUT: tl.constexpr = "rc",
):
    """c[m, n] = a[m, k] b[k, n] for any sizes, with tiles taken in bands of eight rows.

    LAYOUT says whether a and b are stored by rows or by columns.
    """
    per_band = 8 * tl.cdiv(n, TN)
    first = tl.program_id(0) // per_band * 8
    height = min(tl.cdiv(m, TM) - first, 8)
    within = tl.program_id(0) % per_band
    rows = (first + within % height) * TM + tl.arange(0, TM)
    columns = within // height * TN + tl.arange(0, TN)
    depths = tl.arange(0, TK)
    if LAYOUT == "rc" or LAYOUT == "rr":
        a += (rows % m)[:, None] * a_pitch + depths[None, :]
        a_step = 1
    else:
        a += (rows % m)[:, None] + depths[None, :] * a_pitch
        a_step = a_pitch
    if LAYOUT == "rc" or LAYOUT == "cc":
        b += (columns % n)[None, :] * b_pitch + depths[:, None]
        b_step = 1
    else:
        b += (columns % n)[None, :] + depths[:, None] * b_pitch
        b_step = b_pitch
    sums = tl.zeros((TM, TN), tl.float32)
    for done in range(0, k, TK):
        left = tl.load(a + done * a_step, depths[None, :] < k - done, 0.0)
        right = tl.load(b + done * b_step, depths[:, None] < k - done, 0.0)
        sums = tl.dot(left, right, sums)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(c + rows[:, None] * c_pitch + columns[None, :], sums.to(c.dtype.element_ty), inside)


def shared_configs(arch: str) -> list[str]:
    """Those of rocke's configurations that Triton can have: its tiles are powers of two."""

    def sides(config: str) -> list[int]:
        return [int(side) for side in config.split()[0].removeprefix("tile=").split("x")]

    configs = rocke.ops.gemm_configs(arch)
    return [each for each in configs if all(side.bit_count() == 1 for side in sides(each))]


def cross_compile(
    function: Any,
    kinds: Sequence[str],
    constants: dict[str, Any],
    arch: str,
    options: dict[str, Any],
    unaligned: Container[str] = (),
) -> Any:
    """`kinds` are the types of the arguments before the constants. Most are taken to be aligned."""
    signature = dict(zip(function.arg_names, kinds))
    hints = {
        (i,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * kind.startswith("*")
        for i, (name, kind) in enumerate(signature.items())
        if name not in unaligned
    }
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(function, signature, constants, hints)
    target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    return triton.compile(source, target=target, options=options)


def compile_like(config: str, arch: str, dtype: str = "fp16", layout: str = "rc") -> Any:
    """Triton's kernel with the tile, waves and atom of a rocke configuration, for aligned data."""
    settings = dict(word.split("=") for word in config.split())
    tile, waves, atom = (
        [int(x) for x in settings[key].split("x")] for key in ("tile", "waves", "atom")
    )
    constants = dict(zip(("TM", "TN", "TK"), tile), LAYOUT=layout)
    cdna = arch.startswith("gfx9")
    options = {"num_warps": waves[0] * waves[1], "matrix_instr_nonkdim": atom[0] * cdna}
    return cross_compile(matmul, [f"*{dtype}"] * 3 + ["i32"] * 6, constants, arch, options)
