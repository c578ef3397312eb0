"""Norms over the last axis, and softmax."""

from functools import partial
from typing import Any, overload

import torch
from torch import Tensor

from rocke.torch._activations import FLOATS
from rocke.torch._gradients import Wanted, summed
from rocke.torch._library import autocasting, check_constant
from rocke.torch._operations import call, gradient


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float | None = None,
    residual: None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float | None = None,
    residual: Tensor,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """x / sqrt(mean(x**2) + eps) * (weight + offset), by default in x's type.

    With `residual` this is the norm of x + residual, and gives that sum too, in residual's type.
    """
    return _norm("rms_norm", x, weight, None, eps, offset, residual, out_dtype)


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: float | None = None,
    residual: None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: float | None = None,
    residual: Tensor,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: float | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias. The keywords are those of `rms_norm`."""
    return _norm("layer_norm", x, weight, bias, eps, offset, residual, out_dtype)


def _norm(
    name: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float | None,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Any:
    if type(eps) is not float:
        check_constant("eps", eps)
    if offset is not None:
        check_constant("offset", offset)
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(
            f"{name}: out_dtype is float16, bfloat16 or float32, not {out_dtype}. "
            f"For a quantised result and its scales, use rocke.ops.{name}."
        )
    arguments = {
        "x": x, "weight": weight, "bias": bias, "residual": residual,
        "eps": eps, "offset": offset, "out_dtype": out_dtype,
    }  # fmt: skip
    out, total, _ = call(name, arguments, x, weight, bias, residual)
    return out if residual is None else (out, total)


def _unread_by_norm(values: dict[str, Any]) -> list[str]:
    """The sum with a residual stands for its terms, unless it was rounded to another half type."""
    total = values["residual_out"]
    whole = total is not None and total.dtype in (values["x"].dtype, torch.float32)
    return ["x", "residual"] if whole else ["residual_out"]


def _norm_backward(
    name: str,
    grad_out: Tensor | None,
    grad_residual_out: Tensor | None,
    wanted: Wanted,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_out: Tensor | None,
    eps: float | None,
    offset: float | None,
    out_dtype: torch.dtype | None,
) -> dict[str, Tensor | None]:
    if out_dtype is not None and out_dtype not in FLOATS:
        raise NotImplementedError(f"rocke::{name} has no gradient with out_dtype={out_dtype}.")
    dx, dweight, dbias = grad_residual_out, None, None
    if grad_out is not None:
        terms = [wanted[key] for key in ("x", "residual") if key in wanted]
        # Each term's gradient is rounded once, after any sum over the axes that repeat it.
        types = {dtype if shape == grad_out.shape else torch.float32 for shape, dtype in terms}
        dx, dweight, dbias = getattr(torch.ops.rocke, f"{name}_backward").default(
            grad_out,
            residual_out if x is None else x,
            weight,
            bias if "bias" in wanted else None,
            residual,
            grad_residual_out,
            eps=eps,
            offset=offset,
            out_dtype=torch.float32 if len(types) > 1 else next(iter(types), None),
            frozen_weight=None if "weight" in wanted else True,
        )
    return {"weight": dweight, "bias": dbias} | summed(wanted, x=dx, residual=dx)


for _name in ("rms_norm", "layer_norm"):
    gradient(_name, regardless=["batch_invariant"], unread=_unread_by_norm)(
        partial(_norm_backward, _name)
    )


def softmax(
    x: Tensor, axis: int = -1, *, log: bool = False, out_dtype: torch.dtype | None = None
) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis, or with `log` its logarithm.

    By default the result has x's type, or under a GPU's autocast float32, as PyTorch's has.
    """
    if out_dtype is None and x.is_cuda and autocasting(x):
        out_dtype = torch.float32
    return call("softmax", {"x": x, "axis": axis, "log": log, "out_dtype": out_dtype}, x)


def _unread_by_softmax(values: dict[str, Any]) -> list[str]:
    return ["x" if values["out"].dtype in (values["x"].dtype, torch.float32) else "out"]


@gradient("softmax", regardless=["out_dtype", "batch_invariant"], unread=_unread_by_softmax)
def _softmax_backward(
    grad_out: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    out: Tensor | None,
    axis: int | None,
    log: bool | None,
) -> dict[str, Tensor]:
    if out is None:  # it lacks digits or range that x has
        out = torch.ops.rocke.softmax.default(x, axis=axis, log=log, out_dtype=torch.float32)
    op = torch.ops.rocke.softmax_backward.default
    return {"x": op(grad_out, out, axis=axis, log=log, out_dtype=wanted["x"][1])}
