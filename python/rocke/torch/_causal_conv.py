"""The causal convolution of recurrent layers, and its gradients."""

from typing import Any

import torch
from torch import Tensor

from rocke.torch._gradients import Wanted
from rocke.torch._library import autocast
from rocke.torch._operations import call, gradient, when_recording


def causal_conv1d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
) -> Tensor:
    """`rocke.ops.causal_conv1d`, on [batch, seq, channels], with gradients for x, w and bias.

    A call with a `state` updates that in place, and so has no gradient.
    """
    x, w, bias = autocast(x, w, bias)
    tensors = {"x": x, "w": w, "bias": bias, "state": state, "slots": slots}
    tensors |= {"cu_seqlens": cu_seqlens, "has_initial_state": has_initial_state}
    return call("causal_conv1d", tensors | {"activation": activation}, *tensors.values())


@when_recording("causal_conv1d")
def _without_state(given: dict[str, Any]) -> Any:
    if "state" in given:
        raise NotImplementedError(
            "rocke::causal_conv1d has no gradient with state, which it overwrites. Put the earlier "
            "tokens in front of x, or use torch.no_grad()."
        )
    return torch.ops.rocke.causal_conv1d.stateless(**given)


@gradient("causal_conv1d")
def _backward(
    grad_out: Tensor,
    wanted: Wanted,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str | None,
    host_device: str | None,
) -> dict[str, Tensor]:
    frozen = wanted.keys() == {"x"}
    grads = torch.ops.rocke.causal_conv1d_backward.default(
        grad_out, x, w, bias, cu_seqlens,
        activation=activation, frozen=frozen, host_device=host_device,
    )  # fmt: skip
    return {name: grad for name, grad in zip(("x", "w", "bias"), grads) if name in wanted}
