"""Hopper's TMA cannot gather, so it brings only the weights."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, dies, has_tma, load_inside, place

CONFIGS = Configs(
    "TM TN TK num_warps num_stages matrix_instr_nonkdim kpack",
    hopper=[
        (128, 256, 64, 8, 3),
        (128, 256, 64, 8, 4),
        (128, 128, 64, 4, 3),
        (128, 128, 128, 8, 3),
    ],
    cdna=[
        (128, 256, 64, 8, 2, 16, 2),
        (128, 128, 64, 4, 2, 16, 2),
        (128, 128, 64, 8, 2, 16, 2),
        (128, 128, 128, 8, 2, 16, 2),
    ],
    cdna4=[
        (128, 256, 64, 8, 3, 16),
        (128, 128, 64, 4, 2, 16),
        (128, 256, 64, 8, 2, 16),
        (128, 128, 128, 8, 2, 16),
    ],
    rdna=[(128, 128, 32, 4, 2), (128, 256, 32, 8, 2), (128, 128, 64, 8, 2), (128, 128, 32, 8, 2)],
)


@triton.jit
def gemm_moe(
    x,
    w,
    choices,
    experts,
    out,
    m,
    n,
    k,
    picks,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    DIES: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    i, j = place(tl.program_id(0), m // TM, tl.cdiv(n, TN), DIES)
    own = tl.load(choices + i * TM + tl.arange(0, TM))[:, None]
    expert = tl.load(experts + i * TM // 128)
    columns, depths = j * TN + tl.arange(0, TN)[None, :], tl.arange(0, TK)
    x += tl.maximum(own, 0) // picks * k + depths[None, :]
    sums = tl.zeros((TM, TN), tl.float32)
    for done in range(0, k, TK):
        left = load_inside(x + done, depths[None, :] < k - done, RAGGED)
        if TMA:
            right = w.load([expert * n + j * TN, done]).T
        else:
            at = (expert * n + columns % n) * k + depths[:, None]
            right = load_inside(w + done + at, depths[:, None] < k - done, RAGGED)
        sums = tl.dot(left, right, sums)
    tl.store(out + own * n + columns, sums, (own >= 0) & (columns < n))


def launch(x, w, choices, experts, out, picks, TM, TN, TK, **options):
    m, (_, n, k) = choices.shape[0], w.shape
    tensors = x, described(w, TN, TK), choices, experts, out
    grid = (m // TM * triton.cdiv(n, TN),)
    gemm_moe[grid](*tensors, m, n, k, picks, TM, TN, TK, dies(), k % TK != 0, has_tma(), **options)
