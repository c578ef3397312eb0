"""The atomics are relaxed, since nothing else is ordered by them."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, has_tma, load_inside

CONFIGS = Configs(
    "TM TN TK PARTS num_warps num_stages matrix_instr_nonkdim kpack",
    hopper=[
        (128, 128, 64, 8, 4, 5),
        (128, 128, 64, 16, 4, 3),
        (128, 256, 64, 16, 8, 4),
        (128, 64, 128, 4, 4, 4),
    ],
    cdna=[
        (128, 128, 64, 16, 8, 2, 16, 2),
        (128, 128, 64, 32, 4, 2, 16, 2),
        (128, 128, 64, 16, 4, 2, 16, 2),
        (128, 64, 128, 8, 4, 2, 16, 2),
    ],
    cdna4=[
        (128, 128, 64, 16, 8, 3, 16),
        (128, 128, 64, 32, 4, 2, 16),
        (256, 128, 64, 32, 8, 3, 16),
        (128, 64, 128, 8, 4, 3, 16),
    ],
    rdna=[
        (128, 128, 32, 8, 4, 2),
        (128, 128, 32, 4, 8, 2),
        (128, 128, 64, 4, 8, 2),
        (128, 64, 32, 4, 4, 2),
    ],
)


@triton.jit
def gemm_split_k(
    a,
    w,
    c,
    m,
    n,
    k,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    PARTS: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    row, column, part = tl.program_id(0) * TM, tl.program_id(1) * TN, tl.program_id(2)
    rows, columns = row + tl.arange(0, TM)[:, None], column + tl.arange(0, TN)[None, :]
    share = tl.cdiv(k, PARTS * TK) * TK
    sums = tl.zeros((TM, TN), tl.float32)
    for done in range(part * share, min((part + 1) * share, k), TK):
        if TMA:
            left, right = a.load([row, done]), w.load([column, done]).T
        else:
            depths = tl.arange(0, TK)
            inside = depths < k - done
            left = load_inside(a + done + (rows % m * k + depths), inside[None, :], RAGGED)
            at = columns % n * k + depths[:, None]
            right = load_inside(w + done + at, inside[:, None], RAGGED)
        sums = tl.dot(left, right, sums)
    tl.atomic_add(c + rows * n + columns, sums, (rows < m) & (columns < n), sem="relaxed")


def launch(a, w, c, TM, TN, TK, PARTS, **options):
    (m, k), n = a.shape, w.shape[0]
    a, w = described(a, TM, TK), described(w, TN, TK)
    grid = (triton.cdiv(m, TM), triton.cdiv(n, TN), PARTS)
    gemm_split_k[grid](a, w, c, m, n, k, TM, TN, TK, PARTS, k % TK != 0, has_tma(), **options)
