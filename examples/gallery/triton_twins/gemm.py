"""With TMA it is persistent, with its two loops flattened. b is stored by columns."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, dies, has_tma, load_inside, place, units

CONFIGS = Configs(
    "TM TN TK num_warps num_stages matrix_instr_nonkdim kpack",
    hopper=[(128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4), (128, 128, 64, 4, 5)],
    cdna=[
        (128, 256, 64, 8, 2, 16, 2),
        (256, 128, 64, 8, 2, 16, 2),
        (128, 128, 64, 4, 2, 16, 2),
        (256, 256, 32, 8, 2, 16, 1),
    ],
    cdna4=[
        (256, 256, 64, 8, 2, 16),
        (256, 256, 32, 8, 3, 16),
        (256, 128, 64, 8, 3, 16),
        (128, 128, 64, 4, 2, 16),
    ],
    rdna=[(128, 128, 32, 4, 2), (128, 256, 32, 8, 2), (128, 128, 64, 8, 2), (128, 128, 32, 8, 2)],
)


@triton.jit
def gemm(
    a,
    b,
    c,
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
        # A second counter keeps the stores independent of the next tile's loads.
        stored = tl.program_id(0) - UNITS
        for tile in tl.range(tl.program_id(0), down * across, UNITS, flatten=True):
            i, j = place(tile, down, across, DIES)
            sums = tl.zeros((TM, TN), tl.float32)
            for step in range(tl.cdiv(k, TK)):
                sums = tl.dot(a.load([i * TM, step * TK]), b.load([j * TN, step * TK]).T, sums)
            stored += UNITS
            i, j = place(stored, down, across, DIES)
            # Storing by halves leaves shared memory for one more stage.
            left, right = sums.reshape(TM, 2, TN // 2).permute(0, 2, 1).split()
            c.store([i * TM, j * TN], left.to(c.dtype))
            c.store([i * TM, j * TN + TN // 2], right.to(c.dtype))
    else:
        i, j = place(tl.program_id(0), down, across, DIES)
        rows, columns = i * TM + tl.arange(0, TM)[:, None], j * TN + tl.arange(0, TN)[None, :]
        depths = tl.arange(0, TK)
        a += rows % m * k + depths[None, :]
        b += columns % n * k + depths[:, None]
        sums = tl.zeros((TM, TN), tl.float32)
        for done in range(0, k, TK):
            left = load_inside(a + done, depths[None, :] < k - done, RAGGED)
            sums = tl.dot(left, load_inside(b + done, depths[:, None] < k - done, RAGGED), sums)
        tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


def launch(a, b, c, TM, TN, TK, **options):
    (m, k), n = a.shape, b.shape[1]
    tiles = triton.cdiv(m, TM) * triton.cdiv(n, TN)
    operands = described(a, TM, TK), described(b.T, TN, TK), described(c, TM, TN // 2)
    grid = (min(tiles, units()) if has_tma() else tiles,)
    gemm[grid](*operands, m, n, k, TM, TN, TK, units(), dies(), k % TK != 0, has_tma(), **options)
