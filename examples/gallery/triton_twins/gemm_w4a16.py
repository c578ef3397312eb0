"""The scales are stored by columns."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, dies, has_tma, load_inside, place

CONFIGS = Configs(
    "TM TN TK num_warps num_stages matrix_instr_nonkdim",
    hopper=[(64, 128, 128, 8, 4), (64, 64, 128, 4, 4), (64, 128, 128, 4, 3), (64, 64, 64, 4, 5)],
    cdna=[
        (64, 64, 128, 4, 2, 16),
        (64, 128, 128, 8, 2, 16),
        (64, 128, 128, 4, 2, 32),
        (64, 64, 64, 4, 2, 16),
    ],
    rdna=[(64, 64, 128, 4, 2), (64, 128, 128, 8, 2), (64, 128, 64, 4, 2), (64, 64, 64, 4, 2)],
)


@triton.jit
def gemm_w4a16(
    a,
    packed,
    scales,
    c,
    m,
    n,
    half,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    DIES: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    i, j = place(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN), DIES)
    rows, columns = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN)
    sums = tl.zeros((TN, TM), tl.float32)
    for step in range(tl.cdiv(2 * half, TK)):
        if TMA:
            pairs, right = packed.load([j * TN, step * (TK // 2)]), a.load([i * TM, step * TK]).T
        else:
            places = step * (TK // 2) + tl.arange(0, TK // 2)[None, :]
            at = columns[:, None] % n * half + places
            pairs = load_inside(packed + at, places < half, RAGGED)
            depths = step * TK + tl.arange(0, TK)[:, None]
            right = load_inside(a + rows % m * (2 * half) + depths, depths < 2 * half, RAGGED)
        codes = tl.interleave(pairs & 15, pairs >> 4)
        scale = tl.load(scales + step * TK // 128 * n + columns % n)
        sums = tl.dot((codes.to(right.dtype) - 8) * scale[:, None], right, sums)
    tl.store(c + rows * n + columns[:, None], sums, (rows < m) & (columns[:, None] < n))


def launch(a, packed, scales, c, TM, TN, TK, **options):
    m, (n, half) = a.shape[0], packed.shape
    a, packed = described(a, TM, TK), described(packed, TN, TK // 2)
    grid = (triton.cdiv(m, TM) * triton.cdiv(n, TN),)
    constants = TM, TN, TK, dies(), 2 * half % TK != 0, has_tma()
    gemm_w4a16[grid](a, packed, scales, c, m, n, half, *constants, **options)
