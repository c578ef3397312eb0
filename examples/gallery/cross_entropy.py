"""Each row's loss and its gradient, in two passes. A row whose target is negative gives zeros."""

import math

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs("WIDTH WAVES", usual=[(4096, 8), (8192, 16), (2048, 4), (16384, 16)])


@rk.kernel(configs=CONFIGS)
def cross_entropy(
    logits: rk.Tensor2,
    targets: rk.Tensor1,
    losses: rk.Tensor1,
    gradient: rk.Tensor2,
    WIDTH: rk.Const[int],
    WAVES: rk.Const[int],
):
    rk.waves(WAVES)
    row = rk.grid(logits.shape[0])
    target, top, total = targets[row], -math.inf, 0.0
    for start in range(0, logits.shape[1], WIDTH):
        part = logits[row].load(start, WIDTH, fill=-math.inf).to(rk.f32)
        higher = rk.maximum(top, part.max())
        top, total = higher, total * rk.exp(top - higher) + rk.exp(part - higher).sum()
    lse = top + rk.log(total)
    losses[row] = lse - logits[row, target] if target >= 0 else 0
    for start in range(0, logits.shape[1], WIDTH):
        chances = rk.exp(logits[row].load(start, WIDTH).to(rk.f32) - lse)
        chances = rk.where(start + rk.arange(WIDTH) == target, chances - 1, chances)
        gradient[row].store(start, chances * (1.0 if target >= 0 else 0.0))


def problem(draw, rows=4, vocabulary=5001):
    targets = draw.integers(0, vocabulary, rows)
    targets[1] = -100
    logits = draw.normal((rows, vocabulary), scale=3)
    outputs = {"losses": draw.output(rows, np.float32), "gradient": draw.output(logits.shape)}
    return {"logits": logits, "targets": targets, **outputs}


def reference(logits, targets, **_):
    lse = np.log(np.exp(logits).sum(axis=1))
    wanted, counts = np.arange(logits.shape[1]) == targets[:, None], targets >= 0
    losses, gradient = lse - (logits * wanted).sum(axis=1), np.exp(logits - lse[:, None]) - wanted
    return {"losses": losses * counts, "gradient": gradient * counts[:, None]}


if __name__ == "__main__":
    check(globals())
