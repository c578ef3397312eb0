"""An attention layer's three projections of one input, with one backward pass between them.

That has two products in place of six, and no sums of their results. The three layers are still
called, and find their results ready.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocke.torch import _layers
from rocke.torch._gemm import _through_product, linear
from rocke.torch._library import autocast, autocasting

_NAMES = ("q_proj", "k_proj", "v_proj")


class _Projections(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[:3], parameters[3:]
        ctx.save_for_backward(x, *weights)
        ctx.set_materialize_grads(False)
        names = ("a", "b", "b1", "b2", "bias", "bias1", "bias2")
        needed = zip(names, (x, *parameters), ctx.needs_input_grad)
        ctx.names, ctx.wanted = names, {n: (t.shape, t.dtype) for n, t, needs in needed if needs}
        return tuple(map(partial(linear, x), weights, biases))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        whole = [
            x.new_zeros(*x.shape[:-1], len(weight)) if grad is None else grad
            for grad, weight in zip(grads, weights)
        ]
        matrices = tuple(each.t() for each in weights)
        found = _through_product(torch.cat(whole, -1), x.dtype, ctx.wanted, x, matrices, {})
        for_weights = [found[name].t() for name in ctx.names[1:4]]
        own = [*for_weights, *map(found.get, ctx.names[4:])]
        return found.get("a"), *(None if g is None else each for g, each in zip(grads * 2, own))


def _is_free(layer: Any, x: Tensor) -> bool:
    """Whether its result is the same if it is computed early."""
    if getattr(type(layer), "_rocke_forward", None) is not _layers._linear:
        return False
    if _layers.is_hooked(layer) or layer._rocke_slower or "weight" not in layer._parameters:
        return False
    weight = layer.weight
    fits = _layers.takes(layer, _layers._linear, x) and weight.shape[1] == x.shape[-1]
    return fits and weight.requires_grad and type(layer).forward is _layers.Swapped.forward


def _take(layer: Any, x: Tensor, writes: int, ready: list[Tensor], *args: Any, **keys: Any) -> Any:
    if ready and len(args) == 1 and args[0] is x and x._version == writes and not keys:
        return ready.pop()
    return type(layer).forward(layer, *args, **keys)


@contextmanager
def projected(attention: Any, x: Any) -> Iterator[None]:
    """Within this, its projections of `x` are ready."""
    layers = [attention._modules.get(name) for name in _NAMES]
    joins = torch.is_grad_enabled() and type(x) is Tensor and x.ndim > 1
    joins = joins and len(set(layers)) == 3 and all(_is_free(each, x) for each in layers)
    joins = joins and (autocasting(x) or x.dtype in _layers.HALVES)  # float32 may ask for tf32
    if not joins or torch._C._are_functorch_transforms_active():
        yield
        return
    operands = autocast(x, *(each.weight for each in layers))
    results = _Projections.apply(*operands, *(each.bias for each in layers))
    for layer, result in zip(layers, results):
        vars(layer)["forward"] = partial(_take, layer, x, x._version, [result])
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
