"""Routing, grouped products and layers of experts."""

from typing import Any

import torch
from torch import Tensor

from rocke.torch._activations import before_activation
from rocke.torch._gradients import Gradient, Wanted, summed
from rocke.torch._library import autocast, check_constant
from rocke.torch._operations import call, gradient, when_recording

_GATE = ("activation", "interleaved", "gate_alpha", "gate_limit")
_ROUTED = ("x", "w_gate_up", "w_down", "topk_weights", "topk_ids", "bias_gate_up", "bias_down")
# The shared expert's tensors, by the names that a routed one has.
_SHARED = {
    "w_gate_up": "shared_gate_up",
    "w_down": "shared_down",
    "bias_gate_up": "shared_bias_gate_up",
    "bias_down": "shared_bias_down",
}
_LAUNCH = ("batch_invariant", "codegen", "host_device")
_TRAINED = (
    *_GATE,
    *_ROUTED,
    *_SHARED.values(),
    *_LAUNCH,
    "shared_logits",
    "residual",
    "out_dtype",
    "config",
)
_WIDER_THAN_FLOAT16 = (
    "rocke::fused_moe has no gradient in float16 with another out_dtype, since float16 may not "
    "hold it. Convert the result instead."
)


def route(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """(weights, ids), as `rocke.ops.route`. The bias steers the choice, and has no gradient."""
    check_constant("scale", scale)
    arguments = {
        "logits": logits, "k": k, "score": score, "bias": bias, "groups": groups,
        "top_groups": top_groups, "renormalize": renormalize, "scale": scale,
    }  # fmt: skip
    weights, ids = call("route", arguments, logits, bias)
    return weights, ids


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Each run of rows of a[M, K] times its own matrix of b[groups, K, N], as in `rocke.ops`."""
    check_constant("alpha", alpha)
    a, b = autocast(a, b)
    arguments = {
        "a": a, "b": b, "group_sizes": group_sizes, "bias": bias, "residual": residual,
        "alpha": alpha, "activation": activation, "out_dtype": out_dtype,
    }  # fmt: skip
    return call("grouped_gemm", arguments, a, b, group_sizes, bias, residual)


def fused_moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "swiglu",
    interleaved: bool = False,
    gate_alpha: float | None = None,
    gate_limit: float | None = None,
    bias_gate_up: Tensor | None = None,
    bias_down: Tensor | None = None,
    shared_gate_up: Tensor | None = None,
    shared_down: Tensor | None = None,
    shared_bias_gate_up: Tensor | None = None,
    shared_bias_down: Tensor | None = None,
    shared_logits: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A layer of experts on 16-bit weights, as `rocke.ops.fused_moe`.

    Every float tensor has a gradient. Under autocast, x and the weights may hold float32.
    """
    check_constant("gate_alpha", gate_alpha)
    check_constant("gate_limit", gate_limit)
    x, w_gate_up, w_down, shared_gate_up, shared_down = autocast(
        x, w_gate_up, w_down, shared_gate_up, shared_down
    )
    tensors = {
        "x": x, "w_gate_up": w_gate_up, "w_down": w_down, "topk_weights": topk_weights,
        "topk_ids": topk_ids, "bias_gate_up": bias_gate_up, "bias_down": bias_down,
        "shared_gate_up": shared_gate_up, "shared_down": shared_down,
        "shared_bias_gate_up": shared_bias_gate_up, "shared_bias_down": shared_bias_down,
        "shared_logits": shared_logits, "residual": residual,
    }  # fmt: skip
    options = {
        "activation": activation, "interleaved": interleaved, "gate_alpha": gate_alpha,
        "gate_limit": gate_limit, "out_dtype": out_dtype,
    }  # fmt: skip
    return call("fused_moe", tensors | options, *tensors.values())


def _is_transposed(matrices: Tensor) -> bool:
    """Its gradient is then made in that layout, so that it needs no copy."""
    return bool(matrices.stride(-2) == 1 and matrices.stride(-1) != 1)


def _dlogits(grad_weights: Tensor, logits: Tensor, ids: Tensor, **options: Any) -> Tensor:
    return torch.ops.rocke.route_backward.default(grad_weights, logits, ids, **options)


@gradient("topk_softmax", regardless=("k", "batch_invariant"))
def _topk_softmax_backward(
    grad_weights: Tensor, logits: Tensor, ids: Tensor, renormalize: bool | None
) -> dict[str, Tensor]:
    return {"logits": _dlogits(grad_weights, logits, ids, renormalize=renormalize)}


@gradient("route", regardless=("k", "bias", "groups", "top_groups", "batch_invariant"))
def _route_backward(
    grad_weights: Tensor,
    logits: Tensor,
    ids: Tensor,
    score: str | None,
    renormalize: bool | None,
    scale: float | None,
) -> dict[str, Tensor]:
    options = {"score": score, "renormalize": renormalize, "scale": scale}
    return {"logits": _dlogits(grad_weights, logits, ids, **options)}


@when_recording("route")
def _route_past_its_bias(given: dict[str, Any]) -> Any:
    """The weights do not depend on the bias, just as those of PyTorch's topk and gather do not."""
    if "bias" not in given or not given["bias"].requires_grad:
        return NotImplemented
    return torch.ops.rocke.route.default(**given | {"bias": given["bias"].detach()})


def _rows_of_frozen(values: dict[str, Any]) -> list[str]:
    read = values["activation"] is not None or "b" in values["wanted"]
    return [] if read or values["a"].itemsize == 1 else ["a"]


@gradient(
    "grouped_gemm",
    regardless=("residual", "out_dtype", "tf32", "batch_invariant"),
    unread=_rows_of_frozen,
)
def _grouped_gemm_backward(
    grad_out: Tensor,
    wanted: Wanted,
    a: Tensor | None,
    b: Tensor,
    group_sizes: Tensor,
    bias: Tensor | None,
    alpha: float | None,
    activation: str | None,
) -> dict[str, Tensor]:
    if b.itemsize == 1 or (a is not None and a.itemsize == 1):
        raise NotImplementedError("rocke::grouped_gemm has no gradient with 8-bit operands.")
    transposed = _is_transposed(b)

    def backward(grad: Tensor, wide: bool, **keywords: Any) -> Any:
        dtype = torch.float32 if wide else None
        return torch.ops.rocke.grouped_gemm_backward.default(
            grad, group_sizes, alpha=alpha, out_dtype=dtype, **keywords
        )

    if "residual" in wanted or activation is not None:  # the rows past the last group are constant
        grouped = torch.arange(grad_out.shape[0], device=b.device) < group_sizes.clamp(min=0).sum()
        grad_out = grad_out.where(grouped[:, None], 0)
    grad, found = grad_out, summed(wanted, residual=grad_out)
    if activation is not None:  # its argument was never stored, so it is worked out again
        argument = torch.ops.rocke.grouped_gemm.default(
            a, b, group_sizes, bias=bias, alpha=alpha, out_dtype=torch.float32
        )
        grad = before_activation(activation, grad, argument)
    if "bias" in wanted:
        found |= summed(wanted, bias=backward(grad, False, return_dbias=True)[2])
    narrow = Gradient(grad, grad_out.dtype, b.dtype)
    if "a" in wanted:
        found["a"] = narrow.times(b, lambda grad, b, wide: backward(grad, wide, b=b)[0])
    if "b" in wanted:
        db = narrow.times(a, lambda g, a, wide: backward(g, wide, a=a, transposed=transposed)[1])
        found["b"] = db.mT if transposed else db
    return found


@gradient("fused_moe", regardless=_TRAINED)
def _fused_moe_refusal() -> dict[str, Tensor]:
    """For a call that cannot train. Any argument of quantised weights is refused before this."""
    raise NotImplementedError(_WIDER_THAN_FLOAT16)


@when_recording("fused_moe")
def _fused_moe_for_training(given: dict[str, Any]) -> Any:
    """A shared expert is a layer of one expert, whose result is the routed ones' residual."""
    x = given["x"]
    dtype = given.get("out_dtype", x.dtype)
    untrained = any(name not in _TRAINED and given[name] is not False for name in given)
    if untrained or x.dtype == torch.float16 != dtype:
        return NotImplemented

    def layer(**own: Any) -> Tensor:
        options = {name: given.get(name) for name in (*_GATE, *_LAUNCH)}
        return torch.ops.rocke.fused_moe_forward.default(**own, **options, out_dtype=dtype)[0]

    residual = given.get("residual")
    if shared := [name for name in given if name.startswith("shared_")]:
        if "shared_gate_up" not in given or "shared_down" not in given:
            raise ValueError(
                f"fused_moe: {shared[0]} is given, but a shared expert needs both shared_gate_up "
                "and shared_down."
            )
        logits, column = given.get("shared_logits"), (x.shape[0], 1)
        if logits is not None and logits.shape not in (column, column[:1]):
            raise ValueError(f"fused_moe: shared_logits must have shape {column[:1]}.")
        residual = layer(
            x=x,
            topk_weights=x.new_ones(column)
            if logits is None
            else logits.float().sigmoid().reshape(column),
            topk_ids=x.new_zeros(column, dtype=torch.int32),
            residual=residual,
            **{port: given[name][None] for port, name in _SHARED.items() if name in given},
        )
    return layer(**{name: given.get(name) for name in (*_ROUTED, "config")}, residual=residual)


@gradient(
    "fused_moe_forward", regardless=("bias_gate_up", "residual", "out_dtype", "batch_invariant")
)
def _fused_moe_backward(
    grad_out: Tensor,
    grad_preactivation: Tensor | None,
    wanted: Wanted,
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    bias_down: Tensor | None,
    preactivation: Tensor,
    activation: str | None,
    interleaved: bool | None,
    gate_alpha: float | None,
    gate_limit: float | None,
) -> dict[str, Tensor]:
    if grad_preactivation is not None:
        raise NotImplementedError("rocke::fused_moe_forward has no gradient for its preactivation.")
    if x.dtype == torch.float16 != grad_out.dtype:
        raise NotImplementedError(_WIDER_THAN_FLOAT16)
    names = [name for name in _ROUTED if name != "topk_ids"]
    found = summed(wanted, residual=grad_out)
    if wanted.keys().isdisjoint(names):
        return found
    transposed = {"w_gate_up": _is_transposed(w_gate_up), "w_down": _is_transposed(w_down)}
    gradients = torch.ops.rocke.fused_moe_backward.default(
        grad_out, x, w_gate_up, w_down, topk_weights, topk_ids, preactivation, bias_down,
        activation=activation, interleaved=interleaved, gate_alpha=gate_alpha,
        gate_limit=gate_limit, transposed_gate_up=transposed["w_gate_up"],
        transposed_down=transposed["w_down"], **{f"return_d{n}": n in wanted for n in names},
    )  # fmt: skip
    for name, each in zip(names, gradients):
        if name in wanted:
            found[name] = each.mT if transposed.get(name) else each
    return found
