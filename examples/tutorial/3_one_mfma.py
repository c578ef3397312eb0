"""One matrix instruction issued by hand, and how printing finds a wrong lane layout.

`rocke atoms --arch gfx942` draws the layouts that this example has to get right.
"""

from typing import Annotated

import numpy as np

import rocke
import rocke.lang as rk

# A layout's digits are (size, axis, step). Lane l is (l % 16, l // 16), and holds four slots.
BY_ROWS = rocke.Layout(threads=[(16, 0, 1), (4, 1, 4)], slots=[(4, 1, 1)])
BY_COLUMNS = rocke.Layout(threads=[(16, 1, 1), (4, 0, 4)], slots=[(4, 0, 1)])

Halves = Annotated[rk.Tensor2, rk.f16]


@rk.kernel
def one_mfma(a: Halves, b: Halves, c: rk.Tensor, GUESS: rk.Const[bool]) -> None:
    rk.waves(1)
    left = a.load((0, 0), (16, 16), layout=BY_ROWS).registers()
    right = b.load((0, 0), (16, 16), layout=BY_COLUMNS).registers()
    sums = rk.op.mfma_f32_16x16x16_f16(left, right, 0.0)
    # A fair guess is that a lane gets four sums of a row, as it gave four elements of a row of a.
    product = rk.from_registers(sums, BY_ROWS if GUESS else BY_COLUMNS)
    print("the registers as a matrix:", product.to(rk.i32))
    c.store((0, 0), product)


if __name__ == "__main__":
    # With b the identity, element (i, j) of the product should read 100 i + j.
    a = np.add.outer(100 * np.arange(16), np.arange(16)).astype(np.float16)
    b, c = np.eye(16, dtype=np.float16), np.empty((16, 16), np.float32)

    one_mfma(a, b, c, GUESS=True, device="emu:gfx942")
    np.testing.assert_array_equal(c, a.T)
    print("The hundreds run along the rows, so a lane holds part of a column, not of a row.\n")

    one_mfma(a, b, c, GUESS=False, device="emu:gfx942")
    np.testing.assert_array_equal(c, a)
    print("That is right. rk.atom_layouts() knows these layouts, and rk.mma() uses them for you.")
