"""tl.split and tl.interleave take the pairs apart and put them back."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs("HEADS num_warps", usual=[(16, 4), (32, 4), (8, 2), (32, 8)])


@triton.jit
def rotary(x, cosines, sines, out, heads, DIM: tl.constexpr, HEADS: tl.constexpr):
    token, rows = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pairs = token * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
    cos, sin = tl.load(cosines + pairs), tl.load(sines + pairs)
    at = (token * heads + rows) * DIM + tl.arange(0, DIM)[None, :]
    even, odd = tl.load(x + at, rows < heads).to(tl.float32).reshape(HEADS, DIM // 2, 2).split()
    turned = tl.interleave(even * cos - odd * sin, even * sin + odd * cos)
    tl.store(out + at, turned, rows < heads)


def launch(x, cosines, sines, out, HEADS, **options):
    tokens, heads, _ = x.shape
    grid = (tokens, triton.cdiv(heads, HEADS))
    rotary[grid](x, cosines, sines, out, heads, HEADS=HEADS, **options)
