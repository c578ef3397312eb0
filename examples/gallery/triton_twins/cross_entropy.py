"""One program takes a row."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs("WIDTH num_warps", usual=[(4096, 8), (8192, 16), (2048, 4), (16384, 16)])


@triton.jit
def cross_entropy(logits, targets, losses, gradient, n, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    target, top, total = tl.load(targets + row), -float("inf"), 0.0
    for start in range(0, n, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        part = tl.load(logits + row * n + columns, columns < n, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(part))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(part - higher))
    lse = top + tl.log(total)
    wanted = tl.load(logits + row * n + target, target >= 0, 0.0)
    tl.store(losses + row, tl.where(target >= 0, lse - wanted, 0.0))
    for start in range(0, n, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        chances = tl.exp(tl.load(logits + row * n + columns, columns < n).to(tl.float32) - lse)
        chances = tl.where(columns == target, chances - 1, chances)
        tl.store(gradient + row * n + columns, chances * (target >= 0), columns < n)


def launch(logits, targets, losses, gradient, **options):
    rows, n = logits.shape
    cross_entropy[(rows,)](logits, targets, losses, gradient, n, **options)
