"""a_scales is stored by columns."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, dies, has_tma, load_inside, place

CONFIGS = Configs(
    "TM TN num_warps num_stages matrix_instr_nonkdim kpack",
    hopper=[(128, 128, 8, 4), (128, 128, 8, 3), (64, 128, 4, 4), (64, 128, 4, 3)],
    cdna=[
        (128, 128, 4, 2, 16, 2),
        (128, 128, 8, 2, 16, 2),
        (256, 128, 8, 2, 16, 2),
        (64, 128, 4, 2, 16, 2),
    ],
    cdna4=[(128, 128, 4, 2, 16), (128, 128, 8, 2, 16), (256, 128, 8, 2, 16), (128, 128, 4, 2, 32)],
    rdna=[(128, 128, 8, 2), (128, 64, 4, 2), (64, 128, 8, 2), (64, 64, 4, 2)],
)


@triton.jit
def gemm_fp8_blocks(
    a,
    a_scales,
    w,
    w_scales,
    c,
    m,
    n,
    k,
    TM: tl.constexpr,
    TN: tl.constexpr,
    DIES: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    i, j = place(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN), DIES)
    rows, columns = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN)
    steps = tl.cdiv(k, 128)
    sums = tl.zeros((TM, TN), tl.float32)
    for step in range(steps):
        if TMA:
            left, right = a.load([i * TM, step * 128]), w.load([j * TN, step * 128]).T
        else:
            depths = tl.arange(0, 128)
            inside = depths < k - step * 128
            a_at, w_at = rows[:, None] % m * k + depths, columns % n * k + depths[:, None]
            left = load_inside(a + step * 128 + a_at, inside[None, :], RAGGED)
            right = load_inside(w + step * 128 + w_at, inside[:, None], RAGGED)
        scales = tl.load(a_scales + step * m + rows % m)
        scales *= tl.load(w_scales + j * TN // 128 * steps + step)
        sums += tl.dot(left, right) * scales[:, None]
    if TMA:
        c.store([i * TM, j * TN], sums.to(c.dtype))
    else:
        tl.store(c + rows[:, None] * n + columns, sums, (rows[:, None] < m) & (columns < n))


def launch(a, a_scales, w, w_scales, c, TM, TN, **options):
    (m, k), n = a.shape, w.shape[0]
    a, w, c = described(a, TM, 128), described(w, TN, 128), described(c, TM, TN)
    grid = (triton.cdiv(m, TM) * triton.cdiv(n, TN),)
    gemm_fp8_blocks[grid](
        a, a_scales, w, w_scales, c, m, n, k, TM, TN, dies(), k % 128 != 0, has_tma(), **options
    )
