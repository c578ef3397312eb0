"""A function of each element, fused into the library's GEMM."""

import numpy as np

import rocke
import rocke.lang as rk


@rk.kernel
def capped_and_gated(x: float, gate: float, row: int, column: int) -> float:
    """x is the product's element, gate an operand's, and row and column say where they are."""
    return 30 * rk.tanh(x / 30) * rk.sigmoid(gate) if column <= row else 0.0


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b, gate = random.standard_normal((3, 96, 96), np.float32).astype(np.float16)
    out = rocke.ops.gemm(a, b, epilogue=capped_and_gated, operands=[gate], out_dtype=np.float32)

    product = rocke.reference.gemm(a, b)
    expected = np.tril(30 * np.tanh(product / 30) / (1 + np.exp(-gate.astype(np.float64))))
    np.testing.assert_allclose(out, expected, atol=1e-4)
    print("the fused product is right")
