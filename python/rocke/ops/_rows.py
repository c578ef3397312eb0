"""Ops along rows: norms, softmax, reductions and quantisation. They work in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from rocke._arrays import Array
from rocke.ops._common import Launch, run

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _norm(op: str, arrays: dict[str, Any], eps: float, out_dtype: Any, how: Launch) -> Any:
    made = run(op, arrays, {"eps": eps, "out_dtype": out_dtype}, how)
    more = [made[name] for name in ("residual_out", "scale") if made.get(name) is not None]
    return (made["out"], *more) if more else made["out"]


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axis.

    Args:
        residual: added to x first. The sum goes to `residual_out`, which may be `residual` itself.
        out_dtype: with int8 or an 8-bit float, each row is quantised as by `smooth_quant`.

    Returns:
        The result, or a tuple of it, then any sum with the residual, then any scales.
    """
    arrays = {"x": x, "weight": weight, "residual": residual, "residual_out": residual_out}
    return _norm("rms_norm", arrays | {"out": out}, eps, out_dtype, how)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias. The keywords are those of `rms_norm`."""
    arrays = {"x": x, "weight": weight, "residual": residual, "residual_out": residual_out}
    return _norm("layer_norm", arrays | {"bias": bias, "out": out}, eps, out_dtype, how)


def smooth_quant(
    x: Array,
    smooth: Array | None = None,
    *,
    group: int | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> tuple[Array, Array]:
    """(q, scale) such that q * scale is nearest to x * smooth.

    q is int8, or the 8-bit float `out_dtype`. There is a float32 scale for each row, or for each
    `group` elements of one, which takes the largest magnitude to the type's largest.
    """
    options = {"group": group, "out_dtype": out_dtype}
    made = run("smooth_quant", {"x": x, "smooth": smooth, "out": out}, options, how)
    return made["out"], made["scale"]


def softmax(
    x: Array,
    axis: int = -1,
    *,
    log: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
    **how: Unpack[Launch],
) -> Array:
    """exp(x) / sum(exp(x)) along an axis, or with `log` its logarithm."""
    if axis is None:
        raise TypeError("softmax: axis is one axis, not None. For all elements, flatten x first.")
    options = {"axis": axis, "log": log, "out_dtype": out_dtype}
    return run("softmax", {"x": x, "out": out}, options, how)["out"]


class _Reduction(Protocol):
    def __call__(
        self,
        x: Array,
        axis: int | Sequence[int] | None = -1,
        *,
        keepdims: bool = False,
        out: Array | None = None,
        out_dtype: Any = None,
        **how: Unpack[Launch],
    ) -> Array: ...


def _reduction(name: str, gives: str) -> _Reduction:
    def reduce(
        x: Array,
        axis: int | Sequence[int] | None = -1,
        *,
        keepdims: bool = False,
        out: Array | None = None,
        out_dtype: Any = None,
        **how: Unpack[Launch],
    ) -> Array:
        options = {"function": name, "axis": axis, "keepdims": keepdims, "out_dtype": out_dtype}
        return run("reduce", {"x": x, "out": out}, options, how)["out"]

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = f"{gives} along one axis, several, or with None all. A NaN gives NaN."
    return reduce


sum = _reduction("sum", "The sum")
mean = _reduction("mean", "The mean")
max = _reduction("max", "The largest element")
min = _reduction("min", "The smallest element")
