"""rand4x uses all four numbers of a Philox block, as rk.random does. It drops other elements."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs("BLOCK num_warps", usual=[(2048, 4), (1024, 4), (4096, 4), (4096, 8)])


@triton.jit
def dropout(x, out, n, p, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b, c, d = tl.rand4x(seed, tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4))
    kept = tl.interleave(tl.interleave(a, c), tl.interleave(b, d)) >= p
    tl.store(out + at, tl.where(kept, tl.load(x + at, at < n) * (1 / (1 - p)), 0.0), at < n)


def launch(x, out, p, seed, BLOCK, **options):
    n = x.shape[0]
    dropout[(triton.cdiv(n, BLOCK),)](x, out, n, p, seed, BLOCK, **options)
