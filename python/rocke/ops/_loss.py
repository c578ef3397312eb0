"""The loss of a language model's head."""

from typing import Any

from typing_extensions import Unpack

from rocke._arrays import Array
from rocke.ops._common import Launch, run


def linear_cross_entropy(
    x: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    tf32: bool = False,
    loss: Array | None = None,
    **how: Unpack[Launch],
) -> Array:
    """The cross-entropy of the logits x @ weight.T + bias, as float32.

    Only the logits of one chunk of tokens are in memory at a time. docs/loss.md has the details.

    Args:
        x: [..., hidden], in float16, bfloat16 or float32. The logits are rounded to this type.
        weight: [vocabulary, hidden], of the same type.
        target: [...], int32 or int64. One outside the vocabulary makes the loss NaN.
        bias: [vocabulary]. An entry may be -inf.
        ignore_index: a token with this target adds nothing to the loss, and is not counted.
        reduction: "mean", "sum", or "none" for a loss for each token. The mean of none is NaN.
        label_smoothing: the share of each target that is spread over the whole vocabulary.
        softcap: the logits become softcap * tanh(logits / softcap).
        logit_scale: multiplies the logits, before any cap.
        tf32: lets the products round float32 operands to 11 bits, as in `gemm`.
        loss: where the result goes.
    """
    return run("linear_cross_entropy", locals())


def linear_cross_entropy_backward(
    x: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    dloss: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    tf32: bool = False,
    frozen_x: bool = False,
    frozen_weight: bool = False,
    frozen_bias: bool = False,
    out_dtype: Any = None,
    loss: Array | None = None,
    dx: Array | None = None,
    dweight: Array | None = None,
    dbias: Array | None = None,
    **how: Unpack[Launch],
) -> tuple[Array, ...]:
    """(loss, dx, dweight, dbias) of `linear_cross_entropy`, from one walk over the logits.

    It needs nothing from a forward pass. The gradient of a frozen or absent tensor is left out.

    Args:
        dloss: the gradient of the loss, in the loss's shape. By default it is 1.
        out_dtype: of the gradients. By default each has the type of its tensor.
        loss, dx, dweight, dbias: where the results go.
    """
    return run("linear_cross_entropy_backward", locals())


def rescale(x: Array, factor: Array, **how: Unpack[Launch]) -> None:
    """Multiplies x in place by `factor`, an array with no axes. If that is 1, x is not read."""
    run("rescale", locals())
