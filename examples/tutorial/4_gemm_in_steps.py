"""What the compiler does for a plain GEMM, by hand, with the model's profile after each step."""

from functools import partial
from typing import Any

import numpy as np

import rocke
import rocke.lang as rk

TM, TN, TK = 256, 256, 64


@rk.kernel
def plain(
    a: rk.Tensor2, b: rk.Tensor2, c: rk.Tensor2, SIDE: rk.Const[int], STAGED: rk.Const[bool]
) -> None:
    if not STAGED:
        rk.stages(0)  # each wave loads its own operands from global memory
    for row, column in rk.tiles(c.shape, (SIDE, SIDE)):
        sums = rk.zeros((SIDE, SIDE))
        for k in range(0, a.shape[1], TK):
            sums = rk.mma(a.load((row, k), (SIDE, TK)), b.load((k, column), (TK, SIDE)), sums)
        c.store((row, column), sums)


@rk.kernel
def pipelined(
    a: rk.Tensor2, b: rk.Tensor2, c: rk.Tensor2, SCHEDULE: rk.Const[str], SWIZZLE: rk.Const[bool]
) -> None:
    """The workgroup copies each tile to LDS once, ahead of its use."""
    rk.waves(2, 4)
    for row, column in rk.tiles(c.shape, (TM, TN)):

        def windows(step: int) -> tuple[rk.Window, rk.Window]:
            return a.window((row, step * TK), (TM, TK)), b.window((step * TK, column), (TK, TN))

        sums = rk.zeros((TM, TN))
        steps = rk.cdiv(a.shape[1], TK)
        for _, left, right in rk.pipeline(steps, windows, SCHEDULE, swizzle=SWIZZLE):
            sums = rk.mma(left, right, sums, interleave=True)
        c.store((row, column), sums)


STEPS: dict[str, tuple[rk.Kernel[...], dict[str, Any]]] = {
    "straight from global memory": (plain, {"SIDE": 64, "STAGED": False}),
    "a larger tile, through one LDS buffer": (pipelined, {"SCHEDULE": "single", "SWIZZLE": False}),
    "two buffers, so that copies overlap": (pipelined, {"SCHEDULE": "double", "SWIZZLE": False}),
    "swizzled, for no bank conflicts": (pipelined, {"SCHEDULE": "double", "SWIZZLE": True}),
    "half the waves compute while half load": (
        pipelined,
        {"SCHEDULE": "pingpong", "SWIZZLE": True},
    ),
    "the plain loop, staged by the compiler": (plain, {"SIDE": 256, "STAGED": True}),
}

if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((256, 1024), np.float32).astype(np.float16) for _ in range(2))
    large = np.zeros((4096, 4096), np.float16)
    for title, (kernel, constants) in STEPS.items():
        c = np.full((256, 256), np.nan, np.float16)
        launch = partial(kernel, **constants, device="emu:gfx950")
        launch(a, b.T, c)
        assert rocke.reference.gemm_error(c, a, b.T) <= 1
        # A problem that fills the GPU is modelled without being run.
        (profile,) = rocke.profile(
            partial(launch, large, large.copy().T, large.copy()), partial=True
        )
        print(f"\n== {title}\n{profile}")
