"""A first kernel: each workgroup adds one tile of two vectors."""

import numpy as np

import rocke.lang as rk


@rk.kernel
def add(x: rk.Tensor1, y: rk.Tensor1, out: rk.Tensor1, BLOCK: rk.Const[int] = 1024) -> None:
    # tiles() launches a workgroup for each BLOCK elements, and says where this one's begin.
    for at in rk.tiles(out.shape, BLOCK):
        # The last tile hangs over the end. What is outside reads as zero and is not written.
        out.store(at, x.load(at, BLOCK) + y.load(at, BLOCK))


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    out = np.empty_like(x)
    add(x, y, out)  # on a GPU if there is one, else in the emulator
    np.testing.assert_array_equal(out, x + y)

    # Other types, strides and constants each compile once more.
    halves = np.arange(3000, dtype=np.float16)
    add(halves[::-3], halves[1:1001], out[:1000], BLOCK=256)
    np.testing.assert_array_equal(out[:1000], halves[::-3] + halves[1:1001])
    print("the sums are right")
