"""A GEMM with a pipeline of its own for each target, at the speed of the library's."""

import numpy as np

import rocke
import rocke.lang as rk


def tuning(a: rk.Tensor2, b: rk.Tensor2) -> tuple[tuple[int, int, int], tuple[int, int], str, int]:
    """The tile, the grid of waves, the schedule and its stages. This runs at compile time."""
    if rk.target.has("hopper") and a.fits_tma and b.fits_tma:
        return (128, 256, 64), (8, 1), "specialized", 4
    if rk.target.has("cdna4"):
        return (256, 256, 64), (2, 4), "pingpong", 2
    if rk.target.has("cdna"):  # 224 columns share out more evenly over 304 compute units
        return (256, 224, 64), (4, 2), "pingpong", 1
    return (128, 128, 32), (2, 2), "double", 2


@rk.kernel
def gemm(a: rk.Tensor2, b: rk.Tensor2, c: rk.Tensor2) -> None:
    (TM, TN, TK), waves, schedule, stages = tuning(a, b)
    rk.waves(*waves)
    for row, column in rk.tiles(c.shape, (TM, TN), persistent=schedule == "specialized"):

        def windows(step: int) -> tuple[rk.Window, rk.Window]:
            return a.window((row, step * TK), (TM, TK)), b.window((step * TK, column), (TK, TN))

        sums = rk.zeros((TM, TN))
        for _, left, right in rk.pipeline(rk.cdiv(a.shape[1], TK), windows, schedule, stages):
            sums = rk.mma(left, right, sums)
        c.store((row, column), sums)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    for m, n, k in [(512, 264, 200), (67, 129, 33)]:
        a = random.standard_normal((m, k), np.float32).astype(np.float16)
        b = random.standard_normal((k, n), np.float32).astype(np.float16)
        c = np.full((m, n), np.nan, np.float16)
        gemm(a, b, c)
        assert rocke.reference.gemm_error(c, a, b) <= 1
    print("the products are right")
