"""Dropout that stores no mask: the same seed draws it again in the backward pass."""

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs("BLOCK", usual=[(2048,), (1024,), (4096,), (8192,)])


@rk.kernel(configs=CONFIGS)
def dropout(x: rk.Tensor1, out: rk.Tensor1, p: float, seed: int, BLOCK: rk.Const[int]):
    for first in rk.tiles(x.shape, BLOCK):
        kept = rk.random(seed, first + rk.arange(BLOCK)) >= p
        out.store(first, rk.where(kept, x.load(first, BLOCK) * (1 / (1 - p)), 0))


def problem(draw, n=10001):
    return {"x": draw.normal(n), "out": draw.output(n), "p": 0.25, "seed": 7}


def reference(x, out, p, **_):
    """Any elements may be dropped, if their number is within five standard deviations."""
    kept, n = out != 0, len(x)
    assert abs(int(kept.sum()) - (1 - p) * n) < 5 * (n * p * (1 - p)) ** 0.5
    return {"out": x * kept / (1 - p)}


if __name__ == "__main__":
    check(globals())
