"""Linear attention by the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from rocke.torch._library import autocast, check_constant
from rocke.torch._operations import call, gradient, when_recording

_DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state")


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """`rocke.ops.gated_delta_rule`, with gradients for every float tensor.

    Autocast applies to q, k and v. The backward pass keeps nothing but the arguments.

    Returns:
        The output, shaped like v. With `return_state`, (output, last state).
    """
    check_constant("scale", scale)
    q, k, v = autocast(q, k, v)
    arguments = {
        "q": q, "k": k, "v": v, "g": g, "beta": beta, "initial_state": initial_state,
        "cu_seqlens": cu_seqlens, "scale": scale, "normalize": normalize,
        "return_state": return_state,
    }  # fmt: skip
    out, state = call("gated_delta_rule", arguments, q, k, v, g, beta, initial_state, cu_seqlens)
    return (out, state) if return_state else out


@when_recording("gated_delta_rule")
def _for_training(given: dict[str, Any]) -> Any:
    if given.keys() & {"training", "config", "out", "final_state"}:
        return NotImplemented
    return torch.ops.rocke.gated_delta_rule.default(**given, training=True)


@gradient("gated_delta_rule", regardless=("return_state", "training"))
def _backward(
    grad_out: Tensor | None,
    grad_final_state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalize: bool | None,
) -> dict[str, Tensor]:
    dout = torch.zeros_like(v) if grad_out is None else grad_out
    found = torch.ops.rocke.gated_delta_rule_backward.default(
        dout, q, k, v, g, beta, initial_state, grad_final_state, cu_seqlens,
        scale=scale, normalize=normalize,
    )  # fmt: skip
    return {name: each for name, each in zip(_DIFFERENTIABLE, found) if each is not None}
