"""Matrix products."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocke.torch._activations import before_activation
from rocke.torch._gradients import Gradient, Wanted, summed
from rocke.torch._library import autocast, check_constant
from rocke.torch._operations import call, gradient, when_recording


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(alpha * a @ b + bias) + residual, as `rocke.ops.gemm`.

    The result has the wider operand's type; two 8-bit operands need `out_dtype`. A product with
    scales or 8-bit operands has no gradient.
    """
    if type(alpha) is not float:
        check_constant("alpha", alpha)
    a, b = autocast(a, b)
    if out_dtype is None and a.itemsize == 1 == b.itemsize:
        raise TypeError(f"gemm: a and b hold {a.dtype} and {b.dtype}, so give out_dtype.")
    arguments = {
        "a": a, "b": b, "bias": bias, "residual": residual, "scale_a": scale_a, "scale_b": scale_b,
        "alpha": alpha, "activation": activation, "out_dtype": out_dtype,
    }  # fmt: skip
    return call("gemm", arguments, a, b, bias, residual, scale_a, scale_b)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """torch.nn.functional.linear, with an activation in the same kernel."""
    if x.ndim == 1:
        return linear(x[None], weight, bias, activation=activation)[0]
    return gemm(x, weight.t(), bias=bias, activation=activation)


_KEPT_WITH = {"a", "b", "b1", "bias", "bias1", "alpha", "activation", "tf32"}


@when_recording("gemm")
def _keeping_preactivation(given: dict[str, Any]) -> Any:
    """float16 repeats the product instead, as the gradient before it may be outside its range."""
    types = {given[name].dtype for name in ("a", "b")}
    if "activation" not in given or not given.keys() <= _KEPT_WITH:
        return NotImplemented
    if types not in ({torch.bfloat16}, {torch.float32}):
        return NotImplemented
    return torch.ops.rocke.gemm_activation.default(**given)[0]


def _input_of_frozen(values: dict[str, Any]) -> list[str]:
    """Only the matrices' gradients read `a`, unless the product must be repeated."""
    repeats = values["activation"] is not None and "preactivation" not in values
    return [] if repeats or values["wanted"].keys() & {"b", "b1", "b2"} else ["a"]


@gradient(
    "gemm",
    regardless=("residual", "out_dtype", "split_k", "constant_b", "batch_invariant"),
    unread=_input_of_frozen,
)
def _backward(
    grad_out: Tensor,
    wanted: Wanted,
    a: Tensor,
    b: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    bias: Tensor | None,
    bias1: Tensor | None,
    bias2: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    alpha: float | None,
    activation: str | None,
    tf32: bool | None,
) -> dict[str, Tensor]:
    if (
        scale_a is not None
        or scale_b is not None
        or any(t is not None and t.itemsize == 1 for t in (a, b))
    ):
        raise NotImplementedError("rocke::gemm has no gradient with scales or 8-bit operands.")
    grad, how = grad_out, {"alpha": alpha, "tf32": tf32}
    if activation is not None:  # its argument was never stored, so it is worked out again
        others = {"b1": b1, "b2": b2, "bias": bias, "bias1": bias1, "bias2": bias2}
        grad = before_activation(activation, grad, _product(a, b, True, **others, **how))
    found = _through_product(grad, grad_out.dtype, wanted, a, (b, b1, b2), how)
    return found | summed(wanted, residual=grad_out)


@gradient(
    "gemm_activation", regardless=("bias", "bias1", "batch_invariant"), unread=_input_of_frozen
)
def _backward_from_preactivation(
    grad_out: Tensor | None,
    grad_preactivation: Tensor | None,
    wanted: Wanted,
    preactivation: Tensor,
    a: Tensor,
    b: Tensor,
    b1: Tensor | None,
    alpha: float | None,
    activation: str,
    tf32: bool | None,
) -> dict[str, Tensor]:
    grad = grad_preactivation
    if grad_out is not None:
        op = torch.ops.rocke.activation_backward.default
        through = op(grad_out, preactivation, function=activation)[0]
        grad = through if grad is None else grad + through
    return _through_product(grad, b.dtype, wanted, a, (b, b1), {"alpha": alpha, "tf32": tf32})


def matrix_gradient(grad: Tensor, a: Tensor, wide: bool, b: Tensor, **how: Any) -> Tensor:
    """That of b in a @ b. It has b's own layout, so that a weight's gradient needs no copy."""
    if b.ndim == 2:  # one long sum, in place of a matrix for each batch
        a, grad = a.flatten(0, -2), grad.flatten(0, -2)
    if b.stride(-2) == 1:
        return _product(grad.mT, a, wide, **how).mT
    return _product(a.mT, grad, wide, **how)


def _product(x: Tensor, y: Tensor, wide: bool, **how: Any) -> Tensor:
    return torch.ops.rocke.gemm.default(x, y, out_dtype=torch.float32 if wide else None, **how)


def _through_product(
    grad: Tensor,
    arrived: torch.dtype,
    wanted: Wanted,
    a: Tensor,
    matrices: tuple[Tensor | None, ...],
    how: dict[str, Any],
) -> dict[str, Tensor]:
    """The gradients of a, the matrices and their biases, from that of alpha * a @ b + bias."""
    parts = {suffix: b for suffix, b in zip(("", "1", "2"), matrices) if b is not None}
    b, batch, widths = parts[""], grad.shape[:-2], [each.shape[-1] for each in parts.values()]
    columns = dict(zip(parts, grad.split(widths, -1)))
    found = summed(wanted, **{f"bias{suffix}": each for suffix, each in columns.items()})
    narrow = Gradient(grad, arrived, b.dtype)
    if "a" in wanted:
        for_a = partial(_input_gradient, others=[*parts.values()][1:], **how)
        shape = wanted["a"][0]
        found["a"] = narrow.times(b, for_a, shape[:-2] != batch).sum_to_size(shape)
    trained = [suffix for suffix in parts if f"b{suffix}" in wanted]
    for_b = partial(matrix_gradient, b=b, **how)
    if len(parts) == 1 and trained:
        wide = b.ndim > 2 and b.shape[:-2] != batch
        found["b"] = narrow.times(a, for_b, wide).sum_to_size(b.shape)
    elif len(trained) == len(parts) and b.stride(-2) == 1:  # each piece is dense
        found |= zip((f"b{suffix}" for suffix in parts), narrow.times(a, for_b).split(widths, -1))
    else:
        for suffix in trained:
            for_b = partial(matrix_gradient, b=parts[suffix], **how)
            found[f"b{suffix}"] = Gradient(columns[suffix], arrived, b.dtype).times(a, for_b)
    return found


def _input_gradient(
    grad: Tensor, b: Tensor, wide: bool, others: list[Tensor], **how: Any
) -> Tensor:
    """grad @ cat((b, *others), -1).mT"""
    below = {f"b_below{index}": each.to(b.dtype).mT for index, each in enumerate(others, 1)}
    return _product(grad, b.mT, wide, **below, **how)
