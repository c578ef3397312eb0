"""One program sorts a row."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs("num_warps", usual=[(4,), (2,), (1,), (8,)])


@triton.jit
def top_p(logits, out, n, p, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * n + columns
    scores = tl.load(logits + at, columns < n, -float("inf"))
    weights = tl.exp(scores - tl.max(scores))
    ranked = tl.sort(weights, descending=True)
    least = tl.min(tl.where(tl.cumsum(ranked) - ranked < p * tl.sum(weights), ranked, float("inf")))
    kept = tl.where(weights >= least, weights, 0.0)
    tl.store(out + at, kept * (1 / tl.sum(kept)), columns < n)


def launch(logits, out, p, **options):
    rows, n = logits.shape
    top_p[(rows,)](logits, out, n, p, **options)
