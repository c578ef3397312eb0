"""Matrix products."""

from typing import Any

from rocke import _native
from rocke._arrays import Array
from rocke._invoke import invoke, operation
from rocke._native import Device


def gemm(
    a: Array,
    b: Array,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    bias: Array | None = None,
    activation: str | None = None,
    config: str | None = None,
    codegen: str = "llvm",
    device: str | Device | None = None,
) -> Array:
    """activation(alpha * a @ b + beta * out + bias), summed in float32.

    Args:
        a: [..., M, K], float16 or bfloat16.
        b: [..., K, N], of the same type. The leading axes broadcast.
        out: where the result goes. With beta=0 it is never read.
        out_dtype: float16, bfloat16 or float32; by default that of `out`, else of `a`.
        bias: broadcast to the result's shape.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        config: a tile and pipeline in place of the dispatcher's; see `gemm_configs`.
        device: where host arrays run.
    """
    arrays = {"a": a, "b": b, "out": out, "bias": bias}
    options = {"out_dtype": out_dtype, "alpha": alpha, "beta": beta, "activation": activation}
    return invoke(operation("gemm"), arrays, options, device, config, codegen)["out"]


def gemm_configs(arch: str) -> list[str]:
    """The configurations that the dispatcher chooses among on a target, largest tile first."""
    return _native.gemm_configs(arch)
