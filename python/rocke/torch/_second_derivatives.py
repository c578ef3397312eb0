"""The backward passes of norms and activations in PyTorch's ops, which have gradients themselves.

They stand in for the kernels under create_graph=True, as a gradient penalty needs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, autograd
from torch.nn import functional as F

from rocke.torch._mlp import GATES
from rocke.torch._operations import when_recording

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_GATED = {gate: _FUNCTIONS[name] for name, gate in GATES.items()}
_NORM_ARGUMENTS = {"dout", "x", "weight", "bias", "eps", "out_dtype", "frozen_weight"}


def _gradient(function: Callable[[Tensor], Tensor], x: Tensor, dout: Tensor) -> Tensor:
    wide = x.float() if x.requires_grad else x.detach().float().requires_grad_()
    return autograd.grad(function(wide), wide, dout.float(), create_graph=True)[0]


@when_recording("activation_backward")
def _activation_backward(given: dict[str, Any]) -> Any:
    name, x = given["function"], given["x"]
    if given.keys() != {"dout", "x", "function"} or name not in _FUNCTIONS | _GATED:
        return NotImplemented

    def gated(both: Tensor) -> Tensor:
        gate, value = both.chunk(2, -1)
        return _GATED[name](gate) * value

    return _gradient(_FUNCTIONS.get(name, gated), x, given["dout"]).to(x.dtype), None, None


def _norm_backward(centred: bool, given: dict[str, Any]) -> Any:
    if not given.keys() <= _NORM_ARGUMENTS:
        return NotImplemented
    x, weight, bias, dout = (
        given["x"],
        given.get("weight"),
        given.get("bias"),
        given["dout"].float(),
    )

    def unit(rows: Tensor) -> Tensor:
        rows = rows - rows.mean(-1, keepdim=True) if centred else rows
        eps = given.get("eps", 1e-5 if centred else 1e-6)
        return rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()

    dx = _gradient(unit, x, dout if weight is None else dout * weight)
    dweight = dbias = None
    if weight is not None and not given.get("frozen_weight"):
        dweight = (dout * unit(x.float())).sum_to_size(weight.shape).to(weight.dtype)
    if bias is not None:
        dbias = dout.sum_to_size(bias.shape).to(bias.dtype)
    return dx.to(given.get("out_dtype", x.dtype)), dweight, dbias


when_recording("rms_norm_backward")(partial(_norm_backward, False))
when_recording("layer_norm_backward")(partial(_norm_backward, True))
