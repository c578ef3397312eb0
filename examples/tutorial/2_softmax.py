"""Softmax over rows of any length: reductions, and a loop that carries tiles."""

import math

import numpy as np

import rocke.lang as rk


@rk.kernel
def softmax(
    x: rk.Tensor2, out: rk.Tensor2, ROWS: rk.Const[int] = 4, WIDTH: rk.Const[int] = 512
) -> None:
    row = rk.grid(rk.cdiv(x.shape[0], ROWS)) * ROWS

    # One pass keeps each row's maximum so far, and its sum of exponentials under that maximum.
    top = rk.full((ROWS, 1), -1e38)
    total = rk.zeros((ROWS, 1))
    for column in range(0, x.shape[1], WIDTH):
        part = x.load((row, column), (ROWS, WIDTH), fill=-math.inf).to(rk.f32)
        higher = rk.maximum(top, part.max(axis=1, keepdims=True))
        total = total * rk.exp(top - higher) + rk.exp(part - higher).sum(axis=1, keepdims=True)
        top = higher

    for column in range(0, x.shape[1], WIDTH):
        out.store((row, column), rk.exp(x.load((row, column), (ROWS, WIDTH)) - top) / total)


if __name__ == "__main__":
    x = 5 * np.random.default_rng(0).standard_normal((10, 1300), np.float32)
    out = np.empty_like(x)
    softmax(x, out)
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out, powers / powers.sum(axis=1, keepdims=True), rtol=2e-5)
    print("the rows are right")
