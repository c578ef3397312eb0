"""Norms over the last axis. Their gradients are written in PyTorch's own ops."""

from functools import partial

from torch import Tensor

from rocke.torch._gradients import Wanted, summed
from rocke.torch._library import check_constant
from rocke.torch._operations import call, gradient


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x**2) + eps) * weight, in x's type."""
    if type(eps) is not float:
        check_constant("eps", eps)
    return call("rms_norm", {"x": x, "weight": weight, "eps": eps}, x, weight)[0]


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, in x's type."""
    if type(eps) is not float:
        check_constant("eps", eps)
    arguments = {"x": x, "weight": weight, "bias": bias, "eps": eps}
    return call("layer_norm", arguments, x, weight, bias)[0]


def _backward(
    centred: bool,
    grad_out: Tensor,
    wanted: Wanted,
    x: Tensor,
    weight: Tensor | None,
    eps: float | None,
) -> dict[str, Tensor]:
    def centre(rows: Tensor) -> Tensor:
        return rows - rows.mean(-1, keepdim=True) if centred else rows

    eps = (1e-5 if centred else 1e-6) if eps is None else eps
    x, grad = centre(x.float()), grad_out.float()
    inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = x * inverse
    d_unit = grad if weight is None else grad * weight
    found = {"x": inverse * (centre(d_unit) - unit * (d_unit * unit).mean(-1, keepdim=True))}
    if "weight" in wanted:
        found |= summed(wanted, weight=grad * unit)
    return found | summed(wanted, bias=grad)


gradient("rms_norm", regardless=["bias"])(partial(_backward, False))
gradient("layer_norm", regardless=["bias"])(partial(_backward, True))
