"""A head's logits, as a tensor that is computed only if something needs its elements.

A model's own code runs on it. What `linear_cross_entropy` can do too is only noted: a cast, a
factor, a bias, a tanh, and views that keep the rows whole. `cross_entropy` of the result is then
that op. Anything else gets the real logits, so no model has to be known in advance.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from rocke.torch._gemm import linear
from rocke.torch._loss import linear_cross_entropy

_WAY_OUT = 'Or leave "loss" out of accelerate\'s only=, and the model stores its logits.'
_CHANGED = (
    "These logits were not stored, and the head's weight has changed since the forward pass. Read "
    "them before the optimizer's step, or in eval mode."
)


class _Formula:
    """cap * tanh(scale * linear(x, weight, bias)), or with no cap only the inner part.

    Attributes:
        types: of the product, and of the result.
        sample: a column of the weight as it was. An optimizer need not change a tensor's version.
    """

    def __init__(
        self,
        head: Any,
        tensors: tuple[Tensor, Tensor, Tensor | None],
        sample: Tensor,
        types: tuple[torch.dtype, torch.dtype],
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        self.head, self.sample, self.types, self.scale, self.cap = head, sample, types, scale, cap
        self.x, self.weight, self.bias = tensors
        self.computed: Tensor | None = None

    def derived(self, x: Tensor, dtype: torch.dtype, scale: float, cap: float | None) -> "_Formula":
        tensors = x, self.weight, self.bias
        return _Formula(self.head, tensors, self.sample, (self.types[0], dtype), scale, cap)

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        if not getattr(self.head, "_rocke_defers", False):  # the forward pass is over
            self._check_weight()
        dtype = self.types[0]
        return x.to(dtype), self.weight.to(dtype), self.bias

    def compute(self) -> Tensor:
        with torch.enable_grad(), torch.autocast(self.x.device.type, enabled=False):
            logits = linear(*self.operands(self.x)).to(self.types[1])
            logits = logits if self.scale == 1 else logits * self.scale
            return logits if self.cap is None else logits.tanh() * self.cap

    def _check_weight(self) -> None:
        now = self.weight.detach()[:, 0].to(self.sample)
        if now.shape != self.sample.shape:
            raise RuntimeError(_CHANGED)
        same = now.isclose(self.sample, 0, 0, equal_nan=True).all()
        if torch.compiler.is_compiling() or (
            same.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            torch._assert_async(same, _CHANGED)
        elif not same:
            raise RuntimeError(_CHANGED)


class DeferredLogits(Tensor):  # type: ignore[misc]
    """Its own storage is one NaN, which gives it a shape, a type and a device."""

    _formula: _Formula  # shared by the views of one tensor
    _rows: Tensor  # the formula's x, viewed as this is
    _views: tuple[tuple[Callable[..., Tensor], Any], ...]  # from the formula's result to this

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in _DESCRIBING or _compiler_is_asking():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **keywords)
        if function == Tensor.requires_grad.__get__ and _is_deferred(args[0]):
            return True
        _refuse_in_function()
        # What is derived from the logits while gradients are off must have none.
        noted = torch.is_grad_enabled() or function is functional.cross_entropy
        if noted and function in _RULES and args and _is_deferred(args[0]):
            result = _RULES[function](*args, **keywords)
            if result is not None:
                return result
        args, keywords = tree_map_only(DeferredLogits, _real, (args, keywords))
        return function(*args, **keywords)


def _compiler_is_asking() -> bool:
    """Dynamo looks at the strides and the like of a graph's input, and guards on what they are."""
    return not torch.compiler.is_dynamo_compiling() and CompileContext.try_get() is not None


def _refuse_in_function() -> None:
    """Only an autograd.Function's forward turns forward-mode derivatives off."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return
    if not torch._C._is_fwd_grad_enabled():
        raise RuntimeError(
            "These logits were not stored, so an autograd.Function cannot give them a gradient. "
            f"Pass it logits + 0, which computes them. {_WAY_OUT}"
        )


def deferred(head: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The result of a linear layer, whose product is in `dtype`."""
    sample = head.weight.detach()[:, 0].clone()
    bias = None if head.bias is None else head.bias.clone()
    return _made(_Formula(head, (x, head.weight, bias), sample, (dtype, dtype)), x, ())


def _made(formula: _Formula, rows: Tensor, views: Any) -> Tensor:
    nan = torch.full((), math.nan, dtype=formula.types[1], device=rows.device)
    logits = nan.expand(*rows.shape[:-1], formula.weight.shape[0]).as_subclass(DeferredLogits)
    logits._formula, logits._rows, logits._views = formula, rows, views
    return logits


def _is_deferred(tensor: Any) -> bool:
    """Once it is computed, it may have been written to."""
    return isinstance(tensor, DeferredLogits) and tensor._formula.computed is None


def _real(logits: DeferredLogits) -> Tensor:
    formula = logits._formula
    if formula.computed is None and torch.compiler.is_compiling():
        formula.computed = formula.compute()
    elif formula.computed is None:
        with torch.inference_mode(False), _outside_checkpoints():
            formula.computed = formula.compute()
    result = formula.computed
    with torch.enable_grad():
        for view, argument in logits._views:
            result = view(result, argument)
    return result


def _outside_checkpoints() -> Any:
    """A checkpoint that first read the logits would find them computed when it ran again."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return nullcontext()
    return saved_tensors_hooks(Tensor.detach, lambda saved: saved)


# Each rule takes a function's arguments, and gives its result or else None.


def _derived(logits: Any, dtype: torch.dtype, scale: float, cap: float | None) -> Tensor:
    return _made(logits._formula.derived(logits._rows, dtype, scale, cap), logits._rows, ())


def _copied(logits: Any, **keywords: Any) -> Any:
    formula = logits._formula
    return None if keywords else _derived(logits, formula.types[1], formula.scale, formula.cap)


def _contiguous(logits: Any, **keywords: Any) -> Any:
    sliced = any(view is _index for view, _ in logits._views)
    return _copied(logits, **keywords) if sliced or keywords else logits


def _converted(logits: Any, *args: Any, **keywords: Any) -> Any:
    formula = logits._formula
    if any(isinstance(each, Tensor) for each in args) or keywords.keys() - {"device", "dtype"}:
        return None
    like = logits._rows.new_empty(0, dtype=formula.types[1]).to(*args, **keywords)
    if like.device != logits._rows.device or like.dtype not in (formula.types[0], torch.float32):
        return None
    same = like.dtype == formula.types[1] and len(args) <= 1
    return logits if same else _derived(logits, like.dtype, formula.scale, formula.cap)


def _is_factor(number: Any) -> bool:
    return isinstance(number, (int, float)) and 1e-9 < number < 1e9


def _times(logits: Any, other: Any, **keywords: Any) -> Any:
    formula = logits._formula
    if keywords or not _is_factor(other):
        return None
    if formula.cap is None:
        return _derived(logits, formula.types[1], formula.scale * other, None)
    return _derived(logits, formula.types[1], formula.scale, formula.cap * other)


def _over(logits: Any, other: Any, **keywords: Any) -> Any:
    return _times(logits, 1 / other, **keywords) if _is_factor(other) else None


def _tanh(logits: Any, **keywords: Any) -> Any:
    formula = logits._formula
    if keywords or formula.cap is not None:
        return None
    return _derived(logits, formula.types[1], formula.scale, 1.0)


def _plus(logits: Any, other: Any, **keywords: Any) -> Any:
    formula, rows = logits._formula, logits._rows
    if keywords or formula.scale != 1 or formula.cap is not None or formula.bias is not None:
        return None
    if type(other) not in (Tensor, torch.nn.Parameter) or not 0 < other.ndim <= rows.ndim:
        return None
    if not other.numel() == other.shape[-1] == formula.weight.shape[0]:
        return None
    if other.dtype not in (formula.types[1], torch.float32) or other.device != rows.device:
        return None
    biased = formula.derived(rows, other.dtype, 1.0, None)
    biased.bias = other.flatten().clone()
    return _made(biased, rows, ())


def _index(tensor: Tensor, index: Any) -> Tensor:
    return tensor[index]


def _reshape(tensor: Tensor, shape: Any) -> Tensor:
    return tensor.reshape(shape)


def _sliced(logits: Any, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    slices = [each for each in parts if each is not ...]
    if not slices or not all(isinstance(each, slice) for each in slices):
        return None
    skips_axes = len(slices) < len(parts) and parts[-1] is not ...
    if skips_axes or len(slices) >= logits._rows.ndim:  # the last is of the vocabulary
        last = slices[-1]
        if any(each is not None for each in (last.start, last.stop, last.step)):
            return None
    return _made(logits._formula, logits._rows[index], (*logits._views, (_index, index)))


def _reshaped(function: Any, logits: Any, *args: Any, **keywords: Any) -> Any:
    rows, vocabulary = logits._rows, logits._formula.weight.shape[0]
    if any(isinstance(each, torch.dtype) for each in (*args, *keywords.values())):
        return None
    shape = function(
        rows.new_empty(()).expand(*rows.shape[:-1], vocabulary), *args, **keywords
    ).shape
    if shape[-1:] != (vocabulary,):
        return None
    dense, rows = _contiguous(logits), rows.reshape(*shape[:-1], rows.shape[-1])
    return _made(dense._formula, rows, (*dense._views, (_reshape, tuple(shape))))


def _cross_entropy(
    logits: Any,
    target: Tensor,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    formula, rows = logits._formula, logits._rows
    if weight is not None or size_average is not None or reduce is not None:
        return None
    if rows.ndim != 2 or target.dtype != torch.int64 or target.shape != rows.shape[:1]:
        return None
    widened = torch.is_autocast_enabled(rows.device.type)
    with torch.autocast(rows.device.type, enabled=False):
        x, matrix, bias = formula.operands(rows)
        loss = linear_cross_entropy(
            x,
            matrix,
            target,
            bias=bias,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=formula.cap,
            logit_scale=formula.scale * (formula.cap or 1),
        )
    return loss if widened else loss.to(formula.types[1])


_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_RULES: dict[Any, Callable[..., Any]] = {
    functional.cross_entropy: _cross_entropy,
    Tensor.clone: _copied,
    Tensor.contiguous: _contiguous,
    Tensor.to: _converted,
    Tensor.float: lambda logits, **keywords: _converted(logits, torch.float32, **keywords),
    Tensor.__getitem__: _sliced,
    **{each: partial(_reshaped, each) for each in (Tensor.view, Tensor.reshape, Tensor.flatten)},
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul), _times),
    **dict.fromkeys((Tensor.div, Tensor.__truediv__, torch.div), _over),
    **dict.fromkeys((Tensor.add, Tensor.__add__, torch.add), _plus),
    **dict.fromkeys((Tensor.tanh, torch.tanh, functional.tanh), _tanh),
}
