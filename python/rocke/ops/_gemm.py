"""Matrix products."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from rocke import _native
from rocke._arrays import Array
from rocke._invoke import invoke, operation
from rocke._native import Device

_OPERANDS = ("operand0", "operand1", "operand2", "operand3")
_NO_OPERANDS = ()


def gemm(
    a: Array,
    b: Array,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    alpha: float | None = None,
    beta: float = 0.0,
    bias: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    epilogue: Any = None,
    operands: Sequence[Array] = _NO_OPERANDS,
    scale_a: Array | float | None = None,
    scale_b: Array | float | None = None,
    scale_out: Array | float | None = None,
    zero_b: Array | None = None,
    block_a: tuple[int, int] | None = None,
    block_b: tuple[int, int] | None = None,
    a_format: Any = None,
    b_format: Any = None,
    tf32: bool = False,
    fast_sums: bool = False,
    split_k: int | None = None,
    config: str | None = None,
    codegen: str = "llvm",
    device: str | Device | None = None,
) -> Array:
    """epilogue(activation(alpha * a @ b + beta * out + bias) + residual) / scale_out.

    Sums are float32, or int32 for int8. docs/gemm.md has the details.

    Args:
        a: [..., M, K]: float32, float16, bfloat16, int8, or a float or integer of fewer bits.
        b: [..., K, N], of the same type unless one is that narrow. Leading axes broadcast.
        out: where the result goes. With beta=0 it is never read.
        out_dtype: by default that of `out`, else of the wider operand; bfloat16 for two narrow
            ones. Two of int8 give int32, or float32 if `alpha` or any scale is given, whatever its
            value. An 8-bit result saturates.
        alpha: 1 if it is not given.
        bias: broadcast to the product's shape.
        activation: "relu", "gelu", "gelu_tanh" or "silu". "swiglu", "geglu" and "geglu_tanh" gate
            the second half of the columns with the first, and give N / 2.
        residual: broadcast to the result's shape, as are `scale_out` and `operands`.
        epilogue: a kernel-language function of (x, row, column, *operands).
        operands: up to four.
        scale_a: a number, or [..., M/bm, K/bk] for a factor in each block.
        scale_b: a number, or [..., K/bk, N/bn].
        zero_b: subtracted from a b of 4-bit integers, by blocks like `scale_b`.
        block_a: (bm, bk), where the shapes leave it open. `block_b` is (bk, bn).
        a_format: "int4", "uint4" or "fp4" if `a` holds bytes with two neighbours along K, the
            first in the low bits. `b_format` is the same for `b`.
        tf32: multiply float32 with ten bits of fraction, on targets that can.
        fast_sums: let Hopper sum 8-bit floats with about 14 bits throughout.
        split_k: how many workgroups share each sum; by default the dispatcher chooses.
        config: a tile and pipeline in place of the dispatcher's; see `gemm_configs`.
        device: where host arrays run.
    """
    arrays = {"a": a, "b": b, "out": out, "bias": bias, "residual": residual, "zero_b": zero_b}
    options = {
        "out_dtype": out_dtype,
        "alpha": alpha,
        "beta": beta,
        "activation": activation,
        "block_a": block_a,
        "block_b": block_b,
        "a_format": a_format,
        "b_format": b_format,
        "tf32": tf32,
        "fast_sums": fast_sums,
        "split_k": split_k,
    }
    # Even with nothing to add, that would be a tenth of the call's host time.
    if not (epilogue is scale_a is scale_b is scale_out is None and operands is _NO_OPERANDS):
        _add(arrays, options, epilogue, operands, scale_a, scale_b, scale_out)
    return invoke(operation("gemm"), arrays, options, device, config, codegen)["out"]


def grouped_gemm(
    a: Array,
    b: Array,
    group_sizes: Array,
    *,
    config: str | None = None,
    codegen: str = "llvm",
    device: str | Device | None = None,
    **keywords: Any,
) -> Array:
    """Multiplies each run of rows of `a` by its own matrix, in one launch.

    Args:
        a: [M, K], with the rows of each group together and the groups in order.
        b: [groups, K, N].
        group_sizes: [groups] of int32, which only the device reads. A negative size counts as 0,
            and groups are cut off at row M. Rows past the last group give zeros.
        keywords: those of `gemm`, but for `split_k`. `bias` is [groups, N] or [N], and `scale_b`
            and `zero_b` may have a first axis of groups.
    """
    arrays = {"a": a, "b": b, "group_sizes": group_sizes}
    arrays |= {name: keywords.pop(name, None) for name in ("out", "bias", "residual", "zero_b")}
    scales = [keywords.pop(name, None) for name in ("scale_a", "scale_b", "scale_out")]
    _add(arrays, keywords, keywords.pop("epilogue", None), keywords.pop("operands", ()), *scales)
    return invoke(operation("grouped_gemm"), arrays, keywords, device, config, codegen)["out"]


def contract(
    equation: str,
    a: Array,
    b: Array,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    alpha: float | None = None,
    beta: float = 0.0,
    tf32: bool = False,
    fast_sums: bool = False,
    split_k: int | None = None,
    config: str | None = None,
    codegen: str = "llvm",
    device: str | Device | None = None,
) -> Array:
    """alpha * einsum(equation, a, b) + beta * out, as one batched GEMM.

    Args:
        equation: as NumPy's, with the result's term given: "bqhd,bkhd->bhqk". The types and the
            keywords are those of `gemm`.
    """
    options = {"equation": equation, "out_dtype": out_dtype, "alpha": alpha, "beta": beta}
    options |= {"tf32": tf32, "fast_sums": fast_sums, "split_k": split_k}
    arrays = {"a": a, "b": b, "out": out}
    return invoke(operation("contract"), arrays, options, device, config, codegen)["out"]


def tf32_probe(
    a: Array,
    b: Array,
    *,
    side: int = 16,
    preparation: str = "raw",
    out: Array | None = None,
    codegen: str = "llvm",
    device: str | Device | None = None,
) -> Array:
    """a[M, K] @ b[K, N] in float32 on one bare atom, to show what TF32 does to the operands.

    Args:
        side: 16 or 32. On gfx942 it chooses between the atoms 16x16x8 and 32x32x4.
        preparation: "raw" gives the atom the same bits, and "carrier" does so by way of an int32.
            "rne" rounds to nearest even on the GPU. "prepacked" takes what `quantize.to_tf32`
            gave. "fp32" is the control, on the float32 atom.
    """
    arrays = {"a": a, "b": b, "out": out}
    options = {"side": side, "preparation": preparation}
    return invoke(operation("tf32_probe"), arrays, options, device, None, codegen)["out"]


def _add(
    arrays: dict[str, Any],
    options: dict[str, Any],
    epilogue: Any,
    operands: Sequence[Array],
    *scales: Any,
) -> None:
    """Adds the arguments that do not go to the op as they are."""
    for name, scale in zip(("scale_a", "scale_b", "scale_out"), scales):
        if scale is None:
            continue
        if not isinstance(scale, (Real, np.generic)):
            arrays[name] = scale
        elif name == "scale_out":
            options["divisor"] = float(scale)
        else:
            alpha = options.get("alpha")
            options["alpha"] = float(scale) if alpha is None else alpha * float(scale)
    if not isinstance(operands, (tuple, list)) or len(operands) > len(_OPERANDS):
        raise TypeError(f"operands is a tuple of at most {len(_OPERANDS)} arrays.")
    if operands:
        arrays.update(zip(_OPERANDS, operands))
    if hasattr(epilogue, "as_epilogue"):
        options["epilogue"] = epilogue.as_epilogue(len(operands))
    elif isinstance(epilogue, str):
        options["epilogue"] = epilogue
    elif epilogue is not None:
        raise TypeError(
            f"epilogue is a kernel-language function or IR text, not {epilogue!r}. "
            "Decorate a def with @rocke.lang.kernel."
        )


def gemm_configs(arch: str) -> list[str]:
    """The dispatcher's tiles and pipelines for 16-bit operands on a target, largest tile first."""
    return _native.gemm_configs(arch)
