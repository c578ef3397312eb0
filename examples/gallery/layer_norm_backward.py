"""dx of a layer norm. Each workgroup sums its rows' parts of dw and db, and adds them once."""

import numpy as np

import rocke.lang as rk
from support import Configs, check, power_of_two

CONFIGS = Configs("ROWS WAVES", usual=[(32, 8), (16, 8), (32, 4), (64, 16)])


@rk.kernel(configs=CONFIGS)
def layer_norm_backward(
    x: rk.Tensor2,
    dy: rk.Tensor2,
    w: rk.Tensor1,
    means: rk.Tensor1,
    rstds: rk.Tensor1,  # one over each row's standard deviation
    dx: rk.Tensor2,
    dw: rk.Tensor1,
    db: rk.Tensor1,
    WIDTH: rk.Const[int],  # at least a row's
    ROWS: rk.Const[int],
    WAVES: rk.Const[int],
):
    rk.waves(WAVES)
    first, n = rk.grid(rk.cdiv(x.shape[0], ROWS)) * ROWS, x.shape[1]
    weights, w_sums, b_sums = w.load(0, WIDTH).to(rk.f32), rk.zeros(WIDTH), rk.zeros(WIDTH)
    for row in range(first, min(first + ROWS, x.shape[0])):
        normed = (x[row].load(0, WIDTH) - means[row]) * rstds[row]
        change = dy[row].load(0, WIDTH).to(rk.f32)
        scaled = change * weights
        slope, shift = (normed * scaled).sum() / n, scaled.sum() / n
        dx[row].store(0, (scaled - rk.fma(normed, slope, shift)) * rstds[row])
        w_sums, b_sums = rk.fma(change, normed, w_sums), b_sums + change
    dw.atomic_add(rk.arange(WIDTH), w_sums)
    db.atomic_add(rk.arange(WIDTH), b_sums)


def problem(draw, rows=37, n=1000):
    x, dy = draw.normal((rows, n), mean=1), draw.normal((rows, n))
    means, rstds = draw.normal(rows, np.float32, 0.03, 1), draw.normal(rows, np.float32, 0.03, 1)
    dw, db = (draw.output(n, np.float32, fill=0) for _ in range(2))
    inputs = {"x": x, "dy": dy, "w": draw.normal(n), "means": means, "rstds": rstds}
    return {**inputs, "dx": draw.output(x.shape), "dw": dw, "db": db, "WIDTH": power_of_two(n)}


def reference(x, dy, w, means, rstds, **_):
    normed, scaled = (x - means[:, None]) * rstds[:, None], dy * w
    along = normed * (normed * scaled).mean(axis=1, keepdims=True)
    dx = (scaled - along - scaled.mean(axis=1, keepdims=True)) * rstds[:, None]
    return {"dx": dx, "dw": (dy * normed).sum(axis=0), "db": dy.sum(axis=0)}


if __name__ == "__main__":
    check(globals())
