"""The backward passes of the norms, softmax and rotary embedding."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue import elementwise, rows
from rocke.catalogue._accuracy import TINY, ULP, Real, real, worst_error
from rocke.catalogue._fields import flag
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.elementwise import _sum_ulps, _summed_to

# Gradients by name, each with how far float32's rounding may lead from it.
_Bounded = dict[str, tuple[Real, Real]]


def _bounded_norm(
    layer: bool,
    dout: Any,
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float | None = None,
    offset: float | None = None,
    residual: Any = None,
    dresidual: Any = None,
    dout_slack: Any = 0,
) -> _Bounded:
    def mean(terms: Real) -> Real:
        return real(terms.sum(-1, keepdims=True) / max(terms.shape[-1], 1))

    def summed(terms: Real, slack: Any, like: Any) -> tuple[Real, Real]:
        ulps = _sum_ulps(terms.size // max(np.size(like), 1))
        return _summed_to(terms, like), _summed_to(slack + ULP * ulps * abs(terms), like)

    eps = (1e-5 if layer else 1e-6) if eps is None else eps
    grad, extra = real(dout), real(0 if dresidual is None else dresidual)
    scaling = real(1) if weight is None else real(weight) + (offset or 0)
    with np.errstate(all="ignore"):
        total = real(x) + (0 if residual is None else real(residual))
        centred = total - layer * mean(total)
        factor = 1 / np.sqrt(mean(centred**2) + eps)
        unit, g = centred * factor, grad * scaling
        dx = factor * (g - layer * mean(g) - unit * mean(g * unit)) + extra

        relative = ULP * _sum_ulps(total.shape[-1])
        size = abs(unit) + layer * mean(abs(total)) * factor
        doubt = 2 * relative * abs(g) + dout_slack * abs(scaling)
        slack = doubt + layer * mean(doubt) + size * mean(doubt * abs(unit))
        slack = factor * (slack + abs(unit) * mean(doubt * size)) + ULP * abs(extra)
        found = {"dx": (dx, slack + TINY)}
        if weight is not None:
            found["dweight"] = summed(
                grad * unit, (relative * abs(grad) + dout_slack) * size, weight
            )
        if bias is not None:
            found["dbias"] = summed(grad, 0, bias)
    return found


def _exact(bounded: _Bounded) -> tuple[Real, ...]:
    return tuple(exact for exact, _ in bounded.values())


def _error(results: Sequence[Any], bounded: _Bounded) -> float:
    pairs = zip(results, bounded.values())
    return max(worst_error(result, *each) for result, each in pairs if result is not None)


def rms_norm_backward(dout: Any, x: Any, weight: Any = None, **keywords: Any) -> tuple[Real, ...]:
    """dx, then any dweight. The keywords are eps, offset, residual and dresidual."""
    return _exact(_bounded_norm(False, dout, x, weight, **keywords))


def layer_norm_backward(
    dout: Any, x: Any, weight: Any = None, bias: Any = None, **keywords: Any
) -> tuple[Real, ...]:
    """dx, then any dweight, then any dbias."""
    return _exact(_bounded_norm(True, dout, x, weight, bias, **keywords))


def norm_backward_error(
    results: Sequence[Any], *arrays: Any, layer: bool, **keywords: Any
) -> float:
    """`results` stand as the reference gives them, with None for any that was left out."""
    return _error(results, _bounded_norm(layer, *arrays, **keywords))


def _bounded_softmax(dout: Any, y: Any, axis: int, log: bool) -> tuple[Real, Real]:
    grad, result = real(dout), real(y)
    terms = grad if log else grad * result
    share = np.exp(result) if log else result
    own = grad if log else terms
    ulps = _sum_ulps(result.shape[axis]) + log * 2 * abs(np.nan_to_num(result, neginf=0))
    size = abs(terms).sum(axis, keepdims=True)
    slack = ULP * (abs(own) + ulps * abs(share) * size) + TINY * (1 + size)
    return own - share * terms.sum(axis, keepdims=True), slack


def softmax_backward(dout: Any, y: Any, axis: int = -1, *, log: bool = False) -> Real:
    return _bounded_softmax(dout, y, axis, log)[0]


def softmax_backward_error(
    result: Any, dout: Any, y: Any, axis: int = -1, *, log: bool = False
) -> float:
    return worst_error(result, *_bounded_softmax(dout, y, axis, log))


def _bounded_rotary(
    dout: Any,
    cos: Any,
    sin: Any,
    positions: Any = None,
    *,
    interleaved: bool = False,
    x: Any = None,
    norm_weight: Any = None,
    norm_eps: float | None = None,
    norm_offset: float | None = None,
) -> _Bounded:
    turned = elementwise.rotary(dout, cos, -real(sin), positions, interleaved=interleaved)
    largest = max(np.abs(real(table)).max(initial=0) for table in (cos, sin))
    slack = 2 * ULP * largest * np.abs(real(dout)).max(-1, keepdims=True, initial=0)
    if norm_weight is None:
        return {"dx": (turned, slack)}
    return _bounded_norm(
        False, turned, x, norm_weight, eps=norm_eps, offset=norm_offset, dout_slack=slack
    )


def rotary_backward(
    dout: Any, cos: Any, sin: Any, positions: Any = None, **keywords: Any
) -> tuple[Real, ...]:
    """dx, then any dnorm_weight. The keywords are those of the op."""
    return _exact(_bounded_rotary(dout, cos, sin, positions, **keywords))


def rotary_backward_error(results: Sequence[Any], *arrays: Any, **keywords: Any) -> float:
    return _error(results, _bounded_rotary(*arrays, **keywords))


class RmsNormBackward(elementwise.Matrix):
    """The gradients of an RMS norm."""

    op = "rms_norm_backward"
    dresidual: bool = flag(False, "add the gradient of the residual stream")

    def inputs(self, data: Data) -> dict[str, Any]:
        matrices = ("dout", "x", *["dresidual"] * self.dresidual)
        vectors = ("weight", "bias") if self.op == "layer_norm_backward" else ("weight",)
        arrays = {name: data.normal((self.m, self.n), self.dtype) for name in matrices}
        return arrays | {name: data.normal((self.n,), self.dtype) for name in vectors}

    def error(self, arrays: Arrays) -> float:
        outputs, layer = ("dx", "dweight", "dbias"), self.op == "layer_norm_backward"
        given = self.arguments(arrays, *outputs, "frozen_weight")
        return norm_backward_error([arrays.get(name) for name in outputs], layer=layer, **given)


class LayerNormBackward(RmsNormBackward):
    """The gradients of a layer norm."""

    op = "layer_norm_backward"


class SoftmaxBackward(rows.AlongAxis):
    """The gradient of a softmax."""

    op = "softmax_backward"

    def inputs(self, data: Data) -> dict[str, Any]:
        shape = (self.m, self.n)

        def result(random: np.random.Generator) -> Real:
            return rows.softmax(random.standard_normal(shape), **self.keywords())

        return {"dout": data.normal(shape, self.dtype), "y": data.made(shape, self.dtype, result)}

    def error(self, arrays: Arrays) -> float:
        return softmax_backward_error(arrays["dx"], **self.arguments(arrays, "dx"))


class RotaryBackward(elementwise.Rotary):
    """The gradients of a rotary embedding."""

    op = "rotary_backward"

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = super().inputs(data)
        arrays["dout"] = data.normal((self.tokens, self.heads, self.head_dim), self.dtype)
        return {name: each for name, each in arrays.items() if self.head_norm or name != "x"}

    def error(self, arrays: Arrays) -> float:
        outputs = ("dx", "dnorm_weight")
        given = self.arguments(arrays, *outputs, "frozen_weight")
        return rotary_backward_error([arrays.get(name) for name in outputs], **given)


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (RmsNormBackward(9, 1000, dresidual=True), LayerNormBackward(7, 193, "f32"))
    yield from (SoftmaxBackward(33, 120), RotaryBackward(9, 3, 64, head_norm=True))
    yield RotaryBackward(5, 4, 32, "f16")
    if not device.emulated:
        yield from (RmsNormBackward(2048, 2048), LayerNormBackward(40, 40000, "f16"))
