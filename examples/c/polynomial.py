"""Authors the kernel that the C programs here serve, and saves it as a recipe.

python polynomial.py polynomial.json
"""

import sys
from pathlib import Path

import rocke.lang as rk
from rocke.recipes import Recipe


@rk.kernel
def polynomial(
    x: rk.Tensor[1], out: rk.Tensor[1], DEGREE: rk.Const[int] = 2, SIGNS: rk.Const[str] = "plus"
):
    """1 + x + x^2 + ..., or with SIGNS="alternating" 1 - x + x^2 - ..."""
    for at in rk.tiles(out.shape, 256):
        value = x.load(at, 256)
        if SIGNS == "alternating":
            value = -value
        total = rk.full(256, 1.0)
        for _ in rk.unroll(range(DEGREE)):
            total = total * value + 1
        out.store(at, total)


if __name__ == "__main__":
    Recipe.of(polynomial, Path(__file__).parent).save(sys.argv[1])
