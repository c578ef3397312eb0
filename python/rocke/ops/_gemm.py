"""Matrix products."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array, dtype_name
from rocke.ops._common import LAUNCH, Launch, is_number, run

_OPERANDS = ("operand0", "operand1", "operand2", "operand3")
_PARTS, _BIASES = ("b", "b1", "b2"), ("bias", "bias1", "bias2")
_BELOW = ("b_below1", "b_below2")
_NESTED = ("planar_q4_k", "planar_q6_k")


class _Keywords(Launch, total=False):
    """The rarer ones. As parameters, they would add a tenth to the host time of every call."""

    epilogue: Any
    operands: Sequence[Array]
    scale_a: Array | float | None
    scale_b: Array | float | None
    scale_out: Array | float | None
    zero_b: Array | None
    block_a: tuple[int, int] | None
    block_b: tuple[int, int] | None
    a_format: Any
    b_format: Any
    a_columns: Array | None
    tf32: bool
    fast_sums: bool
    prepacked: bool


class _GemmKeywords(_Keywords, total=False):
    """With those that `grouped_gemm` lacks."""

    norm: str | None
    norm_weight: Array | None
    norm_bias: Array | None
    norm_eps: float | None
    norm_offset: float | None
    constant_b: bool
    b_below: Sequence[Array]


_KEYWORDS = _Keywords.__optional_keys__
_GEMM_KEYWORDS = _GemmKeywords.__optional_keys__


def gemm(
    a: Array,
    b: Array | tuple[Array, ...],
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    alpha: float | None = None,
    beta: float = 0.0,
    bias: Array | tuple[Array | None, ...] | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    split_k: int | None = None,
    **how: Unpack[_GemmKeywords],
) -> Array:
    """epilogue(activation(alpha * a @ b + beta * out + bias) + residual) / scale_out.

    Sums are float32, or int32 for int8. docs/gemm.md has the details.

    Args:
        a: [..., M, K]: float32, float16, bfloat16, int8, or a float or integer of fewer bits.
        b: [..., K, N], of the same type unless one is that narrow. Leading axes broadcast.
            A tuple of up to three stands for their concatenation along N, which is never made.
        b_below: one or two more matrices, whose rows follow those of `b` along K.
        out: where the result goes. With beta=0 it is never read.
        out_dtype: by default that of `out`, else of the wider operand; bfloat16 for two narrow
            ones. Two of int8 give int32, or float32 if `alpha` or any scale is given, whatever its
            value. An 8-bit result saturates.
        alpha: 1 if it is not given.
        bias: broadcast to the product's shape. With several b, a tuple of one or None for each.
        activation: "relu", "gelu", "gelu_tanh" or "silu". "swiglu", "geglu" and "geglu_tanh" gate
            the second half of the columns with the first, and give N / 2.
        residual: broadcast to the result's shape, as are `scale_out` and `operands`.
        norm: "rms" or "layer" normalises the rows of `a` first. `norm_weight` and `norm_bias` [K],
            `norm_eps` and `norm_offset` are the arguments of `rms_norm` and `layer_norm`.
        epilogue: a kernel-language function of (x, row, column, *operands).
        operands: up to four.
        scale_a: a number, or [..., M/bm, K/bk] for a factor in each block.
        scale_b: a number, or [..., K/bk, N/bn].
        zero_b: subtracted from a b of 4-bit integers or int8, by blocks like `scale_b`.
        block_a: (bm, bk), where the shapes leave it open. `block_b` is (bk, bn).
        a_format: "int4", "uint4" or "fp4" if `a` holds bytes with two neighbours along K, the
            first in the low bits. `b_format` is the same for `b`, or "planar_q4_k" or
            "planar_q6_k" for what `quantize.from_gguf` gives. With "int8", a `b` of int8 may be
            rounded to 16 bits with the scale of its group, as one of 4 bits is. That is quicker.
        a_columns: [K] of int32 or int64, for `a[:, a_columns] @ b`. An index outside a gives zero.
        tf32: multiply float32 with ten bits of fraction, on targets that can.
        fast_sums: let Hopper sum 8-bit floats with about 14 bits throughout.
        prepacked: never copy `b` or its scales. `prepack` gives it.
        constant_b: promises that no kernel which is still queued writes `b` or its scales, as for
            a model's weights. Hopper then loads them while the kernel before this one runs.
        split_k: how many workgroups share each sum; by default the dispatcher chooses.
        config: a tile and pipeline in place of the dispatcher's; see `gemm_configs`.
    """
    if isinstance(b, tuple) or isinstance(bias, tuple):
        return run("gemm", _translated(_with_parts(locals())), _GEMM_KEYWORDS)
    return run("gemm", _translated(locals()) if how else locals(), _GEMM_KEYWORDS)


def gemm_activation(
    a: Array,
    b: Array | tuple[Array, ...],
    *,
    activation: str,
    bias: Array | tuple[Array | None, ...] | None = None,
    alpha: float | None = None,
    tf32: bool = False,
    out: Array | None = None,
    preactivation: Array | None = None,
    **how: Unpack[Launch],
) -> tuple[Array, Array]:
    """(activation(preactivation), preactivation), where that is alpha * a @ b + bias.

    This is the first product of an MLP in training. The preactivation is rounded to the type of
    `a` before it is activated, and `gemm_activation_backward` takes it.

    Args:
        a: [..., M, K]: float32, float16 or bfloat16.
        b: [..., K, N] of the same type, or two that stand for their concatenation along N.
        activation: as for `gemm`. A gate takes the first half of the columns, and gives N / 2.
        bias: broadcast to the product's shape. With two b, a tuple of one or None for each.
    """
    arguments = _with_parts(locals(), "gemm_activation", 2)
    return run("gemm_activation", arguments)


def gemm_activation_backward(
    a: Array,
    b: Array,
    preactivation: Array,
    *,
    activation: str,
    alpha: float | None = None,
    tf32: bool = False,
    return_activated: bool = False,
    dpreactivation: Array | None = None,
    activated: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """The gradient of `preactivation`, where that of its activation is alpha * a @ b.

    Args:
        a: [..., M, K], the gradient of the next layer's result.
        b: [..., K, N], that layer's matrix, as `torch.nn.Linear` holds it.
        preactivation: [..., M, N], or [..., M, 2 N] for a gate, as `gemm_activation` gave it.
        return_activated: give (dpreactivation, activated), with the activation's result again.
        dpreactivation: where the gradient goes. It may be `preactivation` itself.
    """
    return run("gemm_activation_backward", locals())


def grouped_gemm(
    a: Array,
    b: Array,
    group_sizes: Array,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    alpha: float | None = None,
    beta: float = 0.0,
    bias: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    **how: Unpack[_Keywords],
) -> Array:
    """Multiplies each run of rows of `a` by its own matrix, in one launch.

    Args:
        a: [M, K], with the rows of each group together and the groups in order.
        b: [groups, K, N].
        group_sizes: [groups] of int32, which only the device reads. A negative size counts as 0,
            and groups are cut off at row M. Rows past the last group give zeros.
        bias: [groups, N] or [N]. The keywords are those of `gemm`, but for `split_k`, norms
            and `constant_b`.
        scale_b, zero_b, a_columns: may have a first axis of groups.
    """
    return run("grouped_gemm", _translated(locals()), _KEYWORDS)


def pack_weight(
    b: Array,
    *,
    scale_b: Array | None = None,
    b_format: Any = None,
    out: Array | None = None,
    scale_out: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """The copies behind `prepack`: b[..., K, N] as [..., N, K], and with `scale_b` also that table.

    The rows of both are padded with zeros to a multiple of 128 bytes. 4-bit elements come out in
    pairs, as uint8. 6-bit floats, and 4-bit ones if K is odd, become float8_e4m3fn.
    """
    if "b_nested" in format_options("b", b_format):
        b_format = "uint4"  # so that its bytes are copied as they are
    return run("pack_weight", locals())


def prepack(
    b: Array,
    *,
    scale_b: Array | float | None = None,
    zero_b: Array | None = None,
    block_b: tuple[int, int] | None = None,
    b_format: Any = None,
    a_columns: Array | None = None,
    **how: Unpack[Launch],
) -> dict[str, Any]:
    """A weight as kernels read it best, as keywords: `gemm(a, **prepack(b))` never copies it.

    The arguments are those of `gemm`. `b` and its scales are copied once, with the same values, to
    arrays of the same kind. `grouped_gemm` takes the keywords too. A weight with nested scales is
    only aligned, since `gemm` must be free to widen it for many rows.
    """
    nested = "b_nested" in format_options("b", b_format)
    table: Any = scale_b if getattr(scale_b, "ndim", 0) >= 2 else None
    made = pack_weight(b, scale_b=table, b_format=b_format, **how)
    rows, scales = (made, None) if table is None else made
    k = b.shape[-2]
    if b_format is None and dtype_name(rows.dtype) == "u8":
        k, b_format = k // 2, dtype_name(b.dtype)
    keywords = {
        "b": rows[..., :k].swapaxes(-1, -2),
        "scale_b": scale_b if scales is None else scales[..., : table.shape[-1]],
        "zero_b": zero_b,
        "block_b": block_b,
        "b_format": b_format,
        "a_columns": a_columns,
        "prepacked": None if nested else True,
    }
    return {name: value for name, value in keywords.items() if value is not None}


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
    **how: Unpack[Launch],
) -> Array:
    """alpha * einsum(equation, a, b) + beta * out, as one batched GEMM.

    Args:
        equation: as NumPy's, with the result's term given: "bqhd,bkhd->bhqk". The types and the
            keywords are those of `gemm`.
    """
    return run("contract", locals())


def tf32_probe(
    a: Array,
    b: Array,
    *,
    side: int = 16,
    preparation: str = "raw",
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """a[M, K] @ b[K, N] in float32 on one bare atom, to show what TF32 does to the operands.

    Args:
        side: 16 or 32. On gfx942 it chooses between the atoms 16x16x8 and 32x32x4.
        preparation: "raw" gives the atom the same bits, and "carrier" does so by way of an int32.
            "rne" rounds to nearest even on the GPU. "prepacked" takes what `quantize.to_tf32`
            gave. "fp32" is the control, on the float32 atom.
    """
    return run("tf32_probe", locals())


def format_options(prefix: str, named: Any) -> dict[str, Any]:
    """The option for a weight's format. One with nested scales is no element type."""
    nested = isinstance(named, str) and named in _NESTED
    return {f"{prefix}_nested" if nested else f"{prefix}_format": named}


def _with_parts(arguments: dict[str, Any], op: str = "gemm", most: int = 3) -> dict[str, Any]:
    """With each of several b, and its bias, in a port of its own."""
    b, bias = arguments["b"], arguments["bias"]
    parts = b if isinstance(b, tuple) else (b,)
    if not 1 <= len(parts) <= most or any(part is None for part in parts):
        raise TypeError(f"{op}: b is an array, or a tuple of 1 to {most} arrays.")
    biases = bias if isinstance(bias, tuple) else (bias,)
    if bias is not None and len(biases) != len(parts):
        raise TypeError(
            f"{op}: there are {len(parts)} b, so bias is a tuple of {len(parts)} arrays or None."
        )
    return arguments | dict(zip(_PARTS, parts)) | dict(zip(_BIASES, biases))


def _translated(arguments: dict[str, Any]) -> dict[str, Any]:
    """In the op's terms, where a scale that is a number is an option and each operand a port."""
    if LAUNCH.issuperset(how := arguments["how"]):
        return arguments
    epilogue, operands = how.pop("epilogue", None), how.pop("operands", ())
    arguments |= format_options("b", how.pop("b_format", None))
    if "group_sizes" not in arguments:
        below = how.pop("b_below", ())
        if not isinstance(below, (tuple, list)) or len(below) > len(_BELOW):
            raise TypeError(f"b_below is a tuple of at most {len(_BELOW)} arrays.")
        arguments |= dict(zip(_BELOW, below))
    for name in ("scale_a", "scale_b"):
        if is_number(how.get(name)):
            alpha, scale = arguments["alpha"], float(how.pop(name))
            arguments["alpha"] = scale if alpha is None else alpha * scale
    if is_number(how.get("scale_out")):
        arguments["divisor"] = float(how.pop("scale_out"))
    if not isinstance(operands, (tuple, list)) or len(operands) > len(_OPERANDS):
        raise TypeError(f"operands is a tuple of at most {len(_OPERANDS)} arrays.")
    if hasattr(epilogue, "as_epilogue"):
        epilogue = epilogue.as_epilogue(len(operands))
    elif not isinstance(epilogue, str | None):
        raise TypeError(
            f"epilogue is a kernel-language function or IR text, not {epilogue!r}. "
            "Decorate a def with @rocke.lang.kernel."
        )
    return arguments | dict(zip(_OPERANDS, operands), epilogue=epilogue)
