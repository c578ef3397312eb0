"""The causal convolution of a recurrent layer."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ACTIVATIONS, TINY, ULP, Real, activated, real, worst_error
from rocke.catalogue._fields import FLOATS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem


def _filtered(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    state: Any = None,
    slots: Any = None,
    cu_seqlens: Any = None,
    has_initial_state: Any = None,
) -> tuple[Real, Real, Real]:
    """The result, how far float32 sums may be from it, and the state afterwards."""
    x, w, shift = real(x), real(w), 0 if bias is None else real(bias)
    channels, taps = w.shape
    spans: list[Any] = [(i, None) if x.ndim == 2 else i for i in range(len(x))]
    if cu_seqlens is not None:
        spans = [slice(*ends) for ends in pairwise(np.clip(cu_seqlens, 0, len(x)))]
    states = np.zeros((len(spans), channels, taps - 1)) if state is None else real(state)
    out, slack = np.zeros((2, *x.shape))
    for i, span in enumerate(spans):
        slot, length = i if slots is None else slots[i], len(x[span])
        if length == 0 or not 0 <= slot < len(states):
            continue
        if has_initial_state is not None and not has_initial_state[i]:
            states[slot] = 0
        tokens = np.concatenate([states[slot].T, x[span]])
        states[slot] = tokens[length:].T
        tokens = tokens[len(tokens) - length - taps + 1 :]
        terms = np.stack([tokens[tap : tap + length] * w[:, tap] for tap in range(taps)])
        sums, doubt = terms.sum(0) + shift, taps * (ULP * (abs(terms).sum(0) + abs(shift)) + TINY)
        out[span], slack[span] = activated(activation, sums, doubt) if activation else (sums, doubt)
    return out, slack, states


def causal_conv1d(*tensors: Any, **keywords: Any) -> tuple[Real, Real]:
    """(output, the state afterwards), from the arguments of the op, which stay as they are."""
    return _filtered(*tensors, **keywords)[::2]


def causal_conv1d_error(result: Any, updated: Any, *tensors: Any, **keywords: Any) -> float:
    """`updated` is the state as the op left it, or None. The keyword is that from before."""
    out, slack, states = _filtered(*tensors, **keywords)
    exact = updated is None or np.array_equal(real(updated), states, equal_nan=True)
    return worst_error(result, out, slack) if exact else np.inf


def _slope(activation: str | None, x: Real, doubt: Real) -> tuple[Real, Real]:
    """The activation's derivative at x ± doubt, and how far a kernel's may be from it."""
    if activation is None:
        return np.ones_like(x), np.zeros_like(x)
    function, step = ACTIVATIONS[activation], 1e-7 * np.maximum(abs(x), 1)
    low, middle, high = (
        (function(at + step) - function(at - step)) / (2 * step)
        for at in (x - doubt - step, x, x + doubt + step)
    )
    return middle, np.maximum(abs(high - middle), abs(low - middle)) + 3e-6 + ULP * abs(middle)


def _gradients(
    dout: Any, x: Any, w: Any, bias: Any = None, *, activation: Any = None, cu_seqlens: Any = None
) -> tuple[list[Real], list[Real]]:
    """dx, dw and dbias, and how far float32 sums may be from each."""
    dout, x, w = real(dout), real(x), real(w)
    channels, taps = w.shape
    slope, unsure = _slope(activation, *_filtered(x, w, bias, cu_seqlens=cu_seqlens)[:2])
    spans: list[Any] = list(range(len(x)))
    if cu_seqlens is not None:
        spans = [slice(*ends) for ends in pairwise(np.clip(cu_seqlens, 0, len(x)))]

    def sums(for_dx: Real, for_dw: Real, x: Real, w: Real) -> list[Real]:
        dx, dw, dbias = np.zeros(x.shape), np.zeros(w.shape), np.zeros(channels)
        for span in spans:
            dbias += for_dw[span].sum(0)
            for ahead in range(min(taps, length := len(x[span]))):
                dx[span][: length - ahead] += for_dx[span][ahead:] * w[:, -1 - ahead]
                dw[:, -1 - ahead] += (for_dw[span][ahead:] * x[span][: length - ahead]).sum(0)
        return [dx, dw, dbias]

    d, tokens = dout * slope, x.size / max(channels, 1)
    doubts = (abs(dout) * unsure + n * (ULP * abs(d) + TINY) for n in (taps + 1, 4 + tokens**0.5))
    return sums(d, d, x, w), sums(next(doubts), next(doubts), abs(x), abs(w))


def causal_conv1d_backward(*tensors: Any, **keywords: Any) -> tuple[Real, ...]:
    """(dx, dw, dbias), from the arguments of the op."""
    return tuple(_gradients(*tensors, **keywords)[0])


def causal_conv1d_backward_error(gradients: Any, *tensors: Any, **keywords: Any) -> float:
    """`gradients` is a sequence of dx and then, if there are such, dw and dbias."""
    return max(map(worst_error, gradients, *_gradients(*tensors, **keywords)))


class _Filter(Problem):
    batch: int = 2
    seqlen: int = 128
    channels: int = 512
    taps: int = 4
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))
    activation: str = flag("silu", choices=("none", *ACTIVATIONS))
    channels_first: bool = flag(False, "store x with its tokens side by side")

    def inputs(self, data: Data) -> dict[str, Any]:
        shape = (self.batch, self.seqlen, self.channels)
        return {
            "x": data.normal(shape, self.dtype, by_columns=self.channels_first),
            "w": data.normal((self.channels, self.taps), self.dtype),
            "bias": data.normal((self.channels,), self.dtype),
        }


class CausalConv(_Filter):
    """A causal convolution of each channel, which updates a state."""

    op = "causal_conv1d"

    def inputs(self, data: Data) -> dict[str, Any]:
        return super().inputs(data) | {"state": self.first_state(data.has_values)}

    def first_state(self, has_values: bool = True) -> Any:
        """The same each time, since the op overwrites it."""
        data = Data(np.random.default_rng(0) if has_values else None)
        return data.normal((self.batch, self.channels, self.taps), self.dtype)

    def error(self, arrays: Arrays) -> float:
        tensors = (arrays[name] for name in ("out", "state", "x", "w", "bias"))
        activation = None if self.activation == "none" else self.activation
        return causal_conv1d_error(*tensors, activation=activation, state=self.first_state())


class CausalConvBackward(_Filter):
    """The gradients of a causal convolution."""

    op = "causal_conv1d_backward"

    def inputs(self, data: Data) -> dict[str, Any]:
        shape = (self.batch, self.seqlen, self.channels)
        return super().inputs(data) | {"dout": data.normal(shape, self.dtype)}

    def error(self, arrays: Arrays) -> float:
        gradients = [arrays[name] for name in ("dx", "dw", "dbias") if name in arrays]
        tensors = (arrays[name] for name in ("dout", "x", "w", "bias"))
        activation = None if self.activation == "none" else self.activation
        return causal_conv1d_backward_error(gradients, *tensors, activation=activation)


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (CausalConv(2, 37, 72), CausalConv(3, 1, 64, dtype="f16"))
    yield CausalConv(1, 40, 12, 3, "f32", channels_first=True)
    yield CausalConvBackward(2, 21, 12)
    if not device.emulated:
        yield from (CausalConv(4, 2048, 4096), CausalConvBackward(2, 1000, 1024))
