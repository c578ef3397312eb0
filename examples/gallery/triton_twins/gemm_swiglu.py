"""With TMA it is persistent, with its two loops flattened."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, dies, has_tma, load_inside, place, units

CONFIGS = Configs(
    "TM TN TK num_warps num_stages matrix_instr_nonkdim kpack",
    hopper=[(128, 128, 64, 8, 4), (128, 128, 64, 8, 3), (256, 64, 64, 8, 4), (128, 64, 64, 4, 5)],
    cdna=[
        (256, 128, 64, 8, 2, 16, 2),
        (128, 128, 64, 8, 2, 16, 2),
        (128, 64, 64, 4, 2, 16, 2),
        (256, 128, 32, 8, 2, 16, 1),
    ],
    cdna4=[
        (256, 128, 64, 8, 2, 16),
        (128, 128, 64, 8, 3, 16),
        (128, 64, 64, 4, 2, 16),
        (256, 128, 32, 8, 3, 16),
    ],
    rdna=[(128, 64, 32, 4, 2), (128, 128, 32, 8, 2), (128, 64, 64, 8, 2), (128, 64, 32, 8, 2)],
)


@triton.jit
def gemm_swiglu(
    x,
    gate,
    up,
    out,
    m,
    n,
    k,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    UNITS: tl.constexpr,
    DIES: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    down, across = tl.cdiv(m, TM), tl.cdiv(n, TN)
    if TMA:
        stored = tl.program_id(0) - UNITS
        for tile in tl.range(tl.program_id(0), down * across, UNITS, flatten=True):
            i, j = place(tile, down, across, DIES)
            gates, ups = tl.zeros((TM, TN), tl.float32), tl.zeros((TM, TN), tl.float32)
            for step in range(tl.cdiv(k, TK)):
                left = x.load([i * TM, step * TK])
                gates = tl.dot(left, gate.load([j * TN, step * TK]).T, gates)
                ups = tl.dot(left, up.load([j * TN, step * TK]).T, ups)
            stored += UNITS
            i, j = place(stored, down, across, DIES)
            out.store([i * TM, j * TN], (gates * tl.sigmoid(gates) * ups).to(out.dtype))
    else:
        i, j = place(tl.program_id(0), down, across, DIES)
        rows, columns = i * TM + tl.arange(0, TM)[:, None], j * TN + tl.arange(0, TN)[None, :]
        depths = tl.arange(0, TK)
        x += rows % m * k + depths[None, :]
        at = columns % n * k + depths[:, None]
        gates, ups = tl.zeros((TM, TN), tl.float32), tl.zeros((TM, TN), tl.float32)
        for done in range(0, k, TK):
            left = load_inside(x + done, depths[None, :] < k - done, RAGGED)
            inside = depths[:, None] < k - done
            gates = tl.dot(left, load_inside(gate + done + at, inside, RAGGED), gates)
            ups = tl.dot(left, load_inside(up + done + at, inside, RAGGED), ups)
        result = gates * tl.sigmoid(gates) * ups
        tl.store(out + rows * n + columns, result, (rows < m) & (columns < n))


def launch(x, gate, up, out, TM, TN, TK, **options):
    (m, k), n = x.shape, gate.shape[0]
    tiles = triton.cdiv(m, TM) * triton.cdiv(n, TN)
    inputs = described(x, TM, TK), described(gate, TN, TK), described(up, TN, TK)
    constants = TM, TN, TK, units(), dies(), k % TK != 0, has_tma()
    grid = (min(tiles, units()) if has_tma() else tiles,)
    gemm_swiglu[grid](*inputs, described(out, TM, TN), m, n, k, *constants, **options)
