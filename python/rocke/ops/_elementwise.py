"""Ops on each element, casts, permutations and rotary embedding."""

from collections.abc import Sequence
from operator import index
from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke._variants import variant
from rocke.ops._common import Launch, number_or_array, run


def elementwise(
    function: str,
    x: Array,
    y: Array | float | None = None,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    group: int | None = None,
    scale: Array | None = None,
    scale_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """A function of x, or of x and y with broadcasting, worked out in float32.

    Of x alone: relu, relu2 (its square), gelu, gelu_tanh, silu, sigmoid, tanh, erf, exp, log,
    sqrt, rsqrt, abs, neg. Of two, where y may be a number: add, sub, mul, div, maximum, minimum,
    leaky_relu (y is the slope). The gates swiglu, geglu and geglu_tanh give activation(x) * y; with
    no y they take the two halves of x's last axis. Operands of different types give float32.

    With `group`, `scale` or `scale_dtype`, this gives (q, scale) as `smooth_quant` does.
    """
    scalar, y = number_or_array(y)
    if group is None and scale is None and scale_dtype is None:
        del group, scale, scale_dtype
        return run("elementwise", locals())
    return run("smooth_quant", locals())


add, sub, mul, div, maximum, minimum, relu, gelu, gelu_tanh, silu, sigmoid, tanh, swiglu, geglu = (
    variant(elementwise, name, f"`elementwise` with the function {name}.")
    for name in (
        *("add", "sub", "mul", "div", "maximum", "minimum"),
        *("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "swiglu", "geglu"),
    )
)


def activation_backward(
    function: str,
    dout: Array,
    x: Array,
    y: Array | float | None = None,
    *,
    only: str | None = None,
    return_activated: bool = False,
    dx: Array | None = None,
    dy: Array | None = None,
    activated: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """The gradients of `elementwise(function, x, y)`, from `dout`, which is that of its result.

    Each has the shape of its operand, so that of an operand which broadcasts is summed. Its type is
    the operand's too, unless `out_dtype` is given.

    Args:
        only: "dx" or "dy", where y is an array and one gradient is enough.
        return_activated: also give the function's result again, in dout's type.

    Returns:
        dx, or a tuple of dx, then dy if y is an array, then any result.
    """
    scalar, y = number_or_array(y)
    return run("activation_backward", locals())


def cast(
    x: Array,
    dtype: Any = None,
    *,
    saturate: bool = False,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """x as another type: that of `out`, unless `dtype` is given.

    Floats round to nearest even. With `saturate`, a number that is out of range becomes the type's
    nearest end; without it a float overflows and an integer wraps. A float becomes an integer
    toward zero, within the integer's range; NaN becomes 0. The 4-bit and 6-bit floats always
    saturate, and have a zero for NaN.
    """
    return run("cast", {"x": x, "out": out, "out_dtype": dtype, "saturate": saturate, "how": how})


def permute(
    x: Array, axes: Sequence[int] | None = None, *, out: Array | None = None, **how: Unpack[Launch]
) -> Array:
    """A copy of x whose axis i is x's axes[i]. By default their order is reversed."""
    return run("permute", locals())


def transpose(
    x: Array, first: int = -2, second: int = -1, *, out: Array | None = None, **how: Unpack[Launch]
) -> Array:
    """A copy of x with two axes exchanged."""
    axes, first, second = list(range(len(x.shape))), index(first), index(second)
    if not all(-len(axes) <= axis < len(axes) for axis in (first, second)):
        raise ValueError(f"transpose: x has {len(axes)} axes, so not both {first} and {second}.")
    axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes, out=out, **how)


def rotary(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: bool = False,
    norm_weight: Array | None = None,
    norm_eps: float | None = None,
    norm_offset: float | None = None,
    out: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """Rotary position embedding.

    Args:
        x: [..., sequence, heads, dim]. Elements past the first 2 * pairs of a head are copied.
        cos, sin: [positions, pairs].
        positions: [..., sequence], the tables' row for each token; by default its index. One that
            is outside the tables gives NaN.
        interleaved: pair element 2i with 2i + 1, and not i with i + pairs.
        norm_weight: [dim]: the weight of an RMS norm of each head, which comes first. The head
            size is then at most 576.
        norm_eps: is added to the mean of the squares; by default 1e-6.
        norm_offset: is added to the weight in float32, as Gemma adds 1.
    """
    return run("rotary", locals())


def rotary_backward(
    dout: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: bool = False,
    x: Array | None = None,
    norm_weight: Array | None = None,
    norm_eps: float | None = None,
    norm_offset: float | None = None,
    frozen_weight: bool = False,
    dx: Array | None = None,
    dnorm_weight: Array | None = None,
    **how: Unpack[Launch],
) -> Any:
    """The gradient of the x of `rotary`, from `dout`, which is that of its result.

    With `norm_weight` it needs x too, and gives (dx, dnorm_weight), or with `frozen_weight` dx.
    """
    return run("rotary_backward", locals())
