"""Matrix products."""

from typing import Any

from rocke import _native
from rocke._arrays import Array, Call, dtype_name, number, placeholder, text
from rocke._native import Device, KernelChoice, Tensor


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
    call = Call(device, a=a, b=b, out=out, bias=bias)
    dtype = _result_dtype(call, out_dtype, beta)
    result = call.tensor("out")
    if result is None:
        out, result = call.empty(_native.gemm_shape(call["a"], call["b"]), dtype)
    _native_call(call, result, alpha, beta, activation, config).run(call.device, call.stream)
    return out


def explain_gemm(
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
    device: str | Device | None = None,
    arch: str | None = None,
) -> KernelChoice:
    """The kernel that `gemm` would run, and why. With `arch`, that GPU need not be present."""
    call = Call(device, a=a, b=b, out=out, bias=bias)
    dtype = _result_dtype(call, out_dtype, beta)
    result = call.tensor("out") or placeholder(_native.gemm_shape(call["a"], call["b"]), dtype)
    return _native_call(call, result, alpha, beta, activation, config).explain(*call.target(arch))


def gemm_configs(arch: str) -> list[str]:
    """The configurations that the dispatcher chooses among on a target, largest tile first."""
    return _native.gemm_configs(arch)


def _result_dtype(call: Call, out_dtype: Any, beta: float) -> str:
    out = call.tensor("out")
    if out is None and number(beta, "beta") != 0:
        raise ValueError(f"gemm: beta={beta} scales what `out` holds, so it needs out=.")
    if out_dtype is None:
        return (out or call["a"]).dtype
    dtype = dtype_name(out_dtype)
    if out is not None and out.dtype != dtype:
        raise TypeError(f"gemm: out holds {out.dtype}, but out_dtype is {dtype}.")
    return dtype


def _native_call(
    call: Call, out: Tensor, alpha: float, beta: float, activation: str | None, config: str | None
) -> _native.GemmCall:
    return _native.GemmCall(
        call["a"],
        call["b"],
        out,
        call.tensor("bias"),
        number(alpha, "alpha"),
        number(beta, "beta"),
        text(activation, "activation"),
        text(config, "config"),
    )
