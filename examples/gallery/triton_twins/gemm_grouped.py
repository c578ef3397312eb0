"""The store is by pointers on every target, since it must stop at the group's last row."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, dies, has_tma, load_inside, place

CONFIGS = Configs(
    "TM TN TK num_warps num_stages matrix_instr_nonkdim kpack",
    hopper=[(128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4), (128, 128, 64, 4, 3)],
    cdna=[
        (256, 256, 32, 8, 2, 16, 1),
        (256, 128, 64, 8, 2, 16, 2),
        (128, 128, 64, 4, 2, 16, 2),
        (128, 256, 64, 8, 2, 16, 2),
    ],
    cdna4=[
        (256, 256, 64, 8, 2, 16),
        (128, 256, 64, 8, 3, 16),
        (256, 128, 64, 8, 3, 16),
        (128, 128, 64, 4, 2, 16),
    ],
    rdna=[(128, 128, 32, 4, 2), (128, 256, 32, 8, 2), (128, 128, 64, 8, 2), (128, 128, 32, 8, 2)],
)


@triton.jit
def gemm_grouped(
    a,
    w,
    offsets,
    c,
    m,
    n,
    k,
    groups,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    DIES: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    block, j = place(tl.program_id(0), m // TM + groups, tl.cdiv(n, TN), DIES)
    group, row, end, before = 0, 0, 0, 0
    for each in range(groups):
        first, last = tl.load(offsets + each), tl.load(offsets + each + 1)
        if before <= block:
            group, row, end = each, first + (block - before) * TM, last
        before += tl.cdiv(last - first, TM)
    if row >= end:
        return
    rows, columns = row + tl.arange(0, TM)[:, None], j * TN + tl.arange(0, TN)[None, :]
    sums = tl.zeros((TM, TN), tl.float32)
    for done in range(0, k, TK):
        if TMA:
            left, right = a.load([row, done]), w.load([group * n + j * TN, done]).T
        else:
            depths = tl.arange(0, TK)
            inside = depths < k - done
            left = load_inside(a + done + (rows % m * k + depths), inside[None, :], RAGGED)
            at = (group * n + columns % n) * k + depths[:, None]
            right = load_inside(w + done + at, inside[:, None], RAGGED)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * n + columns, sums, (rows < end) & (columns < n))


def launch(a, w, offsets, c, TM, TN, TK, **options):
    m, (groups, n, k) = a.shape[0], w.shape
    a, w = described(a, TM, TK), described(w, TN, TK)
    grid = ((m // TM + groups) * triton.cdiv(n, TN),)
    gemm_grouped[grid](
        a, w, offsets, c, m, n, k, groups, TM, TN, TK, dies(), k % TK != 0, has_tma(), **options
    )
