"""Matrix products."""

import torch
from torch import Tensor

from rocke.torch._activations import before_activation
from rocke.torch._gradients import Gradient, Wanted, summed
from rocke.torch._library import autocast, check_constant
from rocke.torch._operations import call, gradient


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


@gradient("gemm", regardless=("residual", "out_dtype", "split_k"))
def _backward(
    grad_out: Tensor,
    wanted: Wanted,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    alpha: float | None,
    activation: str | None,
) -> dict[str, Tensor]:
    if scale_a is not None or scale_b is not None or 1 in (a.itemsize, b.itemsize):
        raise NotImplementedError("rocke::gemm has no gradient with scales or 8-bit operands.")

    def product(x: Tensor, y: Tensor, wide: bool, bias: Tensor | None = None) -> Tensor:
        dtype = torch.float32 if wide else None
        return torch.ops.rocke.gemm.default(x, y, bias=bias, alpha=alpha, out_dtype=dtype)

    def for_b(grad: Tensor, a: Tensor, wide: bool) -> Tensor:
        if b.ndim == 2:  # one long sum, in place of a matrix for each batch
            a, grad = a.flatten(0, -2), grad.flatten(0, -2)
        # In b's own layout, so that a weight's gradient needs no copy.
        return product(grad.mT, a, wide).mT if b.stride(-2) == 1 else product(a.mT, grad, wide)

    grad, batch = grad_out, grad_out.shape[:-2]
    if activation is not None:  # its argument was never stored, so it is worked out again
        grad = before_activation(activation, grad, product(a, b, True, bias))
    found = summed(wanted, residual=grad_out, bias=grad)
    narrow = Gradient(grad, grad_out.dtype, a.dtype)
    if "a" in wanted:
        found["a"] = narrow.times(b.mT, product, a.shape[:-2] != batch).sum_to_size(a.shape)
    if "b" in wanted:
        wide = b.ndim > 2 and b.shape[:-2] != batch
        found["b"] = narrow.times(a, for_b, wide).sum_to_size(b.shape)
    return found
