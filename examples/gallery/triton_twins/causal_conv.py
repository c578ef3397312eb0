"""Each tap loads the tile again, one row later."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs(
    "TIMES CHANNELS num_warps", usual=[(16, 256, 4), (32, 128, 4), (64, 128, 8), (8, 512, 4)]
)


@triton.jit
def causal_conv(
    x, w, bias, out, length, n, TAPS: tl.constexpr, TIMES: tl.constexpr, CHANNELS: tl.constexpr
):
    columns = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    times = tl.program_id(1) * TIMES + tl.arange(0, TIMES)[:, None]
    at, inside = (tl.program_id(2) * length + times) * n + columns, (times < length) & (columns < n)
    sums = tl.load(bias + columns, columns < n).to(tl.float32)
    for tap in tl.static_range(TAPS):
        part = tl.load(x + (at - (TAPS - 1 - tap) * n), inside & (times >= TAPS - 1 - tap), 0.0)
        sums += part.to(tl.float32) * tl.load(w + tap * n + columns, columns < n).to(tl.float32)
    tl.store(out + at, sums * tl.sigmoid(sums), inside)


def launch(x, w, bias, out, TAPS, TIMES, CHANNELS, **options):
    batch, length, n = x.shape
    grid = (triton.cdiv(n, CHANNELS), triton.cdiv(length, TIMES), batch)
    causal_conv[grid](x, w, bias, out, length, n, TAPS, TIMES, CHANNELS, **options)
