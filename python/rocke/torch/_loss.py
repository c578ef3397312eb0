"""The loss of a language model's head."""

from typing import Any

import torch
from torch import Tensor

from rocke.torch._gradients import Wanted
from rocke.torch._library import autocast, check_constant
from rocke.torch._operations import call, gradient, when_recording

_DIFFERENTIABLE = ("x", "weight", "bias")
_OPTIONS = ("ignore_index", "reduction", "label_smoothing", "softcap", "logit_scale")
_HOW = ("tf32", "batch_invariant", "codegen", "host_device")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """cross_entropy(linear(x, weight, bias).float(), target), without storing the logits whole.

    Args:
        x: [..., hidden]. `target` has its leading axes, and `weight` is [vocabulary, hidden].
        reduction: "mean", "sum" or "none". With the first two, the gradients are computed along
            with the loss, so use torch.no_grad() if there will be no backward pass.
        softcap: the logits become softcap * tanh(logits / softcap).
        logit_scale: multiplies the logits, before any cap.
    """
    check_constant("label_smoothing", label_smoothing)
    check_constant("softcap", softcap)
    check_constant("logit_scale", logit_scale)
    x, weight, bias = autocast(x, weight, bias)
    arguments = {
        "x": x, "weight": weight, "target": target, "bias": bias, "ignore_index": ignore_index,
        "reduction": reduction, "label_smoothing": label_smoothing, "softcap": softcap,
        "logit_scale": logit_scale,
    }  # fmt: skip
    return call("linear_cross_entropy", arguments, x, weight, target, bias)


@when_recording("linear_cross_entropy")
def _with_gradients(given: dict[str, Any]) -> Any:
    """The gradients of one number are known but for a factor, so one walk gives them too."""
    if given.get("reduction", "mean").lower() == "none":
        return NotImplemented
    frozen = {
        f"frozen_{key}": not given[key].requires_grad for key in _DIFFERENTIABLE if key in given
    }
    # In float16, what is rounded now is lost to the loss scale that comes later.
    wide = any(given[key].dtype == torch.float16 for key in _DIFFERENTIABLE if key in given)
    return torch.ops.rocke.linear_cross_entropy_backward.default(
        **given, **frozen, out_dtype=torch.float32 if wide else None
    )[0]


@gradient("linear_cross_entropy")
def _backward(
    grad_loss: Tensor,
    wanted: Wanted,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int | None,
    reduction: str | None,
    label_smoothing: float | None,
    softcap: float | None,
    logit_scale: float | None,
    tf32: bool | None,
    batch_invariant: bool | None,
) -> dict[str, Tensor]:
    _, *gradients = torch.ops.rocke.linear_cross_entropy_backward.default(
        x,
        weight,
        target,
        bias,
        grad_loss,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        softcap=softcap,
        logit_scale=logit_scale,
        tf32=tf32,
        batch_invariant=batch_invariant,
        **{f"frozen_{name}": name not in wanted for name in _DIFFERENTIABLE},
    )
    return {name: each for name, each in zip(_DIFFERENTIABLE, gradients) if name in wanted}


@gradient(
    "linear_cross_entropy_backward",
    regardless=(
        *(*_DIFFERENTIABLE, "target", *_OPTIONS, *_HOW, "out_dtype"),
        *(f"frozen_{name}" for name in _DIFFERENTIABLE),
    ),
)
def _scale_gradients(
    grad_loss: Tensor | None,
    grad_dx: Tensor | None,
    grad_dweight: Tensor | None,
    grad_dbias: Tensor | None,
    wanted: Wanted,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> dict[str, Tensor]:
    """Unless the graph is retained, this uses up the op's gradients: it scales them in place."""
    if grad_loss is None or any(each is not None for each in (grad_dx, grad_dweight, grad_dbias)):
        raise NotImplementedError("rocke::linear_cross_entropy has no second derivatives.")
    if grad_loss.ndim > 0:
        raise NotImplementedError(
            'rocke::linear_cross_entropy_backward has no gradient with reduction="none". '
            "Use rocke::linear_cross_entropy."
        )
    known = zip(_DIFFERENTIABLE, (dx, dweight, dbias))
    return {
        name: _scaled(each, grad_loss, wanted[name][1])
        for name, each in known
        if name in wanted and each is not None
    }


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.is_grad_enabled() or type(gradient) is not Tensor or type(factor) is not Tensor:
        return (gradient.float() * factor).to(dtype)  # a compiler fuses this with what follows
    if gradient.dtype != dtype or torch._C._autograd._get_current_graph_task_keep_graph():
        return torch.ops.rocke.elementwise(gradient, factor, function="mul", out_dtype=dtype)
    torch.ops.rocke.rescale(gradient := gradient.detach(), factor)
    return gradient
