"""Two linear layers with an activation or a gate between them.

Training keeps only the activation's argument. The product that takes the gradient back through the
second layer applies the activation's derivative, and works out the activation's result again.
"""

from typing import Any

import torch
from torch import Tensor

from rocke._invoke import with_outputs
from rocke.torch._gemm import matrix_gradient
from rocke.torch._gradients import Wanted, summed
from rocke.torch._library import Backward, autocast, define, device_for
from rocke.torch._operations import call, results_of, run_op

GATES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


def mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    gate: Tensor | None = None,
    up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    residual: Tensor | None = None,
) -> Tensor:
    """down(activation(up(x))) + residual, or with a gate down(activation(gate(x)) * up(x)).

    The weights are those of `nn.Linear`, [outputs, inputs].

    Args:
        activation: "silu", "gelu" or "gelu_tanh"; with no gate also "relu" or "relu2". With
            "swiglu", "geglu" or "geglu_tanh", the first half of `up` is the gate.
    """
    if gate is None and gate_bias is not None:
        raise ValueError("mlp: gate_bias needs a gate.")
    if gate is not None and activation not in GATES:
        raise ValueError(
            f"mlp: a gate's activation is one of {', '.join(GATES)}, not {activation!r}."
        )
    if gate is not None and gate.shape != up.shape:
        raise ValueError(f"mlp: gate has shape {tuple(gate.shape)}, but up {tuple(up.shape)}.")
    x, up, gate, down = autocast(x, up, gate, down)
    first: dict[str, Any] = {"a": x[None] if x.ndim == 1 else x, "b": up.t(), "bias": up_bias}
    if gate is not None:
        first |= {"b": gate.t(), "bias": gate_bias, "b1": up.t(), "bias1": up_bias}
        activation = GATES[activation]
    # A sum with a wider residual has that one's type.
    fused = residual if residual is not None and residual.dtype == x.dtype and x.ndim > 1 else None
    tensors = [each for each in first.values() if each is not None]
    first["activation"] = activation
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        inner, kept = call("gemm_activation", first, *tensors)
        out = _down(inner.detach(), kept, down.t(), down_bias, fused, activation=activation)
    else:
        inner = call("gemm", first, *tensors)
        second = {"a": inner, "b": down.t(), "bias": down_bias, "residual": fused}
        out = call("gemm", second, inner, down, down_bias, fused)
    out = out[0] if x.ndim == 1 else out
    return out if residual is fused else out + residual


def _backward(
    grad_out: Tensor,
    wanted: Wanted,
    preactivation: Tensor,
    b: Tensor,
    activation: str,
    tf32: bool | None,
) -> dict[str, Tensor]:
    found, grad = summed(wanted, bias=grad_out, residual=grad_out), grad_out.contiguous()
    found["preactivation"], a = torch.ops.rocke.gemm_activation_backward.default(
        grad, b.mT, preactivation, activation=activation, tf32=tf32, return_activated="b" in wanted
    )
    if "b" in wanted:
        found["b"] = matrix_gradient(grad, a, False, b, tf32=tf32)
    return found


def _as_gemm(given: dict[str, Any]) -> dict[str, Any]:
    return {key: given.get(key) for key in ("a", "b", "bias", "residual", "tf32")}


def _run(given: dict[str, Any]) -> list[Tensor]:
    return [run_op(with_outputs("gemm")[0], _as_gemm(given), device_for(given["a"]))["out"]]


# gemm, where `a` is the activation of `preactivation`, to which its gradient goes.
_down = define(
    "rocke::mlp_down",
    [
        *("Tensor a", "Tensor preactivation", "Tensor b"),
        *("Tensor? bias=None", "Tensor? residual=None", "*", "str activation", "bool? tf32=None"),
    ],
    1,
    _run,
    lambda given: results_of("gemm", _as_gemm(given)),
    Backward(
        "rocke::mlp_down",
        _backward,
        ("a", "preactivation", "b", "bias", "residual", "activation", "tf32"),
        ("out",),
        regardless=("a", "bias", "residual"),
    ),
    direct=True,
)
