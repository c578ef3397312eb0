"""One program takes a group of each of several rows."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs("ROWS num_warps", usual=[(32, 4), (16, 4), (64, 4), (8, 1)])


@triton.jit
def quantize_fp8(x, out, scales, m, n, limit, ROWS: tl.constexpr):
    group, rows = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = group * 128 + tl.arange(0, 128)[None, :]
    inside = (rows < m) & (columns < n)
    part = tl.load(x + rows * n + columns, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(part), 1, keep_dims=True), 1e-10) * (1 / limit)
    tl.store(scales + rows * tl.num_programs(0) + group, scale, rows < m)
    tl.store(out + rows * n + columns, part * (1 / scale), inside)


def launch(x, out, scales, limit, ROWS, **options):
    grid = (scales.shape[1], triton.cdiv(x.shape[0], ROWS))
    quantize_fp8[grid](x, out, scales, *x.shape, limit, ROWS, **options)
