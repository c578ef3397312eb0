"""A program counts a span with tl.histogram."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs(
    "BLOCK SPAN num_warps",
    usual=[(2048, 32768, 4), (4096, 65536, 8), (1024, 16384, 4), (512, 16384, 1)],
)


@triton.jit
def histogram(values, counts, n, BINS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr):
    first, own = tl.program_id(0) * SPAN, tl.zeros((BINS,), tl.int32)
    for start in range(first, min(first + SPAN, n), BLOCK):
        at = start + tl.arange(0, BLOCK)
        part = tl.load(values + at, at < n, -1)
        own += tl.histogram(part, BINS, mask=(part >= 0) & (part < BINS))
    tl.atomic_add(counts + tl.arange(0, BINS), own, sem="relaxed")


def launch(values, counts, SPAN, **options):
    n = values.shape[0]
    histogram[(triton.cdiv(n, SPAN),)](values, counts, n, SPAN=SPAN, **options)
