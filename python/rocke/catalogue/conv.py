"""Convolution, its gradients and pooling, channels-last and of any rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ACTIVATIONS, ULP, Real, activated, real, worst_error
from rocke.catalogue._fields import FLOATS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem


@dataclass
class _Windows:
    """The windows over an input of this shape, as slices of it once it is padded."""

    shape: tuple[int, ...]
    taps: Any
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        size = np.array(self.shape[1:-1])
        self.taps, self.stride, self.dilation = (
            np.broadcast_to(each, size.shape) for each in (self.taps, self.stride, self.dilation)
        )
        given = np.ravel(self.padding)
        self.padding = np.repeat(given, 2 * size.size // given.size).reshape(-1, 2)
        room = size + self.padding.sum(1) - (self.taps - 1) * self.dilation - 1
        self.out = room // self.stride + 1
        if self.ceil_mode:
            starts_inside = self.out * self.stride < size + self.padding[:, 0]
            self.out += (room % self.stride > 0) & starts_inside

    def padded(self, x: Real, value: float = 0, beyond: float = 0) -> Real:
        x = np.pad(x, [(0, 0), *self.padding, (0, 0)], constant_values=value)
        return np.pad(x, [(0, 0), *((0, s) for s in self.stride), (0, 0)], constant_values=beyond)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for tap in np.ndindex(*self.taps):
            starts = np.array(tap) * self.dilation
            ends = starts + self.out * self.stride
            yield tap, (slice(None), *map(slice, starts, ends, self.stride))


def _by_group(matrix: Real, groups: int) -> Real:
    """[..., C] as [groups, pixels, C / groups]."""
    pixels = int(np.prod(matrix.shape[:-1]))
    return matrix.reshape(pixels, groups, matrix.shape[-1] // groups).swapaxes(0, 1)


def _filters(w: Real, tap: Any, groups: int) -> Real:
    """One tap as [groups, K / groups, C / groups]."""
    return w[(slice(None), *tap)].reshape(groups, w.shape[0] // groups, w.shape[-1])


def _sum_of(*arrays: Any) -> Real:
    return real(sum(real(each) for each in arrays if each is not None))


def _norm_scale(variance: Any, weight: Any, eps: float) -> Real:
    deviation = 1 if variance is None else np.sqrt(real(variance) + eps)
    return real(1 if weight is None else weight) / deviation


def conv(
    x: Any,
    w: Any,
    *,
    groups: int = 1,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    norm_mean: Any = None,
    norm_variance: Any = None,
    norm_weight: Any = None,
    norm_bias: Any = None,
    norm_eps: float = 1e-5,
    **window: Any,
) -> Real:
    w = real(w)
    windows = _Windows(np.shape(x), w.shape[1:-1], **window)
    padded = windows.padded(real(x))
    total: Real = np.zeros((len(padded), *windows.out, len(w)))
    for tap, where in windows:
        product = _by_group(padded[where], groups) @ _filters(w, tap, groups).swapaxes(1, 2)
        total += product.swapaxes(0, 1).reshape(total.shape)
    total += _sum_of(bias) - _sum_of(norm_mean)
    total *= _norm_scale(norm_variance, norm_weight, norm_eps)
    total += _sum_of(norm_bias, residual)
    return total if activation is None else ACTIVATIONS[activation](total)


def conv_data_grad(dy: Any, w: Any, input_size: Any, *, groups: int = 1, **window: Any) -> Real:
    w = real(w)
    shape = (len(dy), *np.broadcast_to(input_size, w.ndim - 2), w.shape[-1] * groups)
    windows = _Windows(shape, w.shape[1:-1], **window)
    padded = windows.padded(np.zeros(shape))
    for tap, where in windows:
        product = _by_group(real(dy), groups) @ _filters(w, tap, groups)
        padded[where] += product.swapaxes(0, 1).reshape(padded[where].shape)
    before = windows.padding[:, 0]
    return real(padded[(slice(None), *map(slice, before, before + shape[1:-1]))])


def conv_weight_grad(x: Any, dy: Any, kernel_size: Any, *, groups: int = 1, **window: Any) -> Real:
    windows = _Windows(np.shape(x), kernel_size, **window)
    padded, rows = windows.padded(real(x)), _by_group(real(dy), groups).swapaxes(1, 2)
    total = np.zeros((np.shape(dy)[-1], *windows.taps, padded.shape[-1] // groups))
    for tap, where in windows:
        total[(slice(None), *tap)] = np.concatenate(rows @ _by_group(padded[where], groups))
    return total


def conv_error(result: Any, op: Callable[..., Real], a: Any, b: Any, /, **keywords: Any) -> float:
    """The worst error of `result` as a fraction of what rounding allows.

    `op` is conv, conv_data_grad or conv_weight_grad of this module, and the rest are its arguments.
    """
    fused = ("bias", "residual", "activation", "norm_")
    plain = {name: value for name, value in keywords.items() if not name.startswith(fused)}

    def sizes(*names: str) -> Real:
        return _sum_of(*(abs(real(keywords[n])) for n in names if keywords.get(n) is not None))

    terms = op(np.ones(np.shape(a)), np.ones(np.shape(b)), **plain)
    size = op(np.abs(real(a)), np.abs(real(b)), **plain) + sizes("bias", "norm_mean")
    variance, weight = keywords.get("norm_variance"), keywords.get("norm_weight")
    size *= abs(_norm_scale(variance, weight, keywords.get("norm_eps", 1e-5)))
    size += sizes("norm_bias", "residual")
    slack = (terms / 8 + 8) * ULP * size
    if activation := keywords.get("activation"):
        _, slack = activated(activation, size, slack)
    return worst_error(result, op(a, b, **keywords), slack)


def _taps(x: Real, kernel_size: Any, window: dict[str, Any], *padding: float) -> Real:
    windows = _Windows(x.shape, kernel_size, **window)
    padded = windows.padded(x, *padding)
    return np.stack([padded[where] for _, where in windows], axis=-2)


def im2col(x: Any, kernel_size: Any, **window: Any) -> Real:
    taps = _taps(real(x), kernel_size, window)
    return taps.reshape(*taps.shape[:-2], taps.shape[-2] * taps.shape[-1])


def max_pool(x: Any, kernel_size: Any, **window: Any) -> Real:
    window = {"stride": kernel_size} | window
    return real(_taps(real(x), kernel_size, window, -np.inf, -np.inf).max(-2))


def avg_pool(x: Any, kernel_size: Any, *, count_include_pad: bool = True, **window: Any) -> Real:
    window = {"stride": kernel_size} | window
    count = _taps(np.ones(np.shape(x)), kernel_size, window, count_include_pad).sum(-2)
    return real(_taps(real(x), kernel_size, window).sum(-2) / count)


def pool_error(result: Any, op: Callable[..., Real], x: Any, /, **keywords: Any) -> float:
    """As conv_error, where `op` is max_pool, avg_pool or im2col."""
    taps = np.prod(np.broadcast_to(keywords["kernel_size"], np.ndim(x) - 2))
    slack = (taps / 2 + 2) * ULP * op(np.abs(real(x)), **keywords) if op is avg_pool else 0
    return worst_error(result, op(x, **keywords), slack)


class _Window(Problem):
    rank: ClassVar[int] = 2
    batch: int = 2
    size: int = flag(14, "of each spatial axis")
    channels: int = 64
    kernel_size: int = 3
    stride: int = 1
    padding: int = 1
    dilation: int = 1
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))

    def image(self, data: Data, size: int, channels: int) -> Any:
        return data.normal((self.batch, *[size] * self.rank, channels), self.dtype)


class _Convolution(_Window):
    filters: int = 64
    groups: int = 1

    def weights(self, data: Data) -> Any:
        taps = [self.kernel_size] * self.rank
        return data.normal((self.filters, *taps, self.channels // max(self.groups, 1)), self.dtype)

    def gradient(self, data: Data) -> Any:
        room = self.size + 2 * self.padding - (self.kernel_size - 1) * self.dilation - 1
        return self.image(data, max(room // max(self.stride, 1) + 1, 0), self.filters)


class Conv2d(_Convolution):
    """A convolution over two axes, channels-last."""

    op = "conv2d"
    bias: bool = False
    norm: bool = flag(False, "a batch norm in eval mode")
    residual: bool = False
    epilogue = None
    activation: str | None = flag(None, choices=tuple(ACTIVATIONS))

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = {"x": self.image(data, self.size, self.channels), "w": self.weights(data)}
        for name in ("mean", "weight", "bias") if self.norm else ():
            arrays[f"norm_{name}"] = data.normal((self.filters,), self.dtype)
        if self.norm:
            arrays["norm_variance"] = data.uniform((self.filters,), self.dtype, 0.1, 2)
        if self.residual:
            arrays["residual"] = self.gradient(data)
        return arrays | ({"bias": data.normal((self.filters,), self.dtype)} if self.bias else {})

    def error(self, arrays: Arrays) -> float:
        out, x, w = arrays["out"], arrays["x"], arrays["w"]
        return conv_error(out, conv, x, w, **self.arguments(arrays, "x", "w"))


class Conv1d(Conv2d):
    """A convolution over one axis, channels-last."""

    op = "conv1d"
    rank = 1


class Conv3d(Conv2d):
    """A convolution over three axes, channels-last."""

    op = "conv3d"
    rank = 3
    size: int = flag(6, "of each spatial axis")


class DataGrad(_Convolution):
    """The gradient of a two-axis convolution's input."""

    op = "conv_data_grad"
    input_size = property(lambda self: self.size)

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"dy": self.gradient(data), "w": self.weights(data)}

    def error(self, arrays: Arrays) -> float:
        out, dy, w = arrays["out"], arrays["dy"], arrays["w"]
        return conv_error(out, conv_data_grad, dy, w, **self.keywords())


class WeightGrad(_Convolution):
    """The gradient of a two-axis convolution's weights."""

    op = "conv_weight_grad"

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"x": self.image(data, self.size, self.channels), "dy": self.gradient(data)}

    def error(self, arrays: Arrays) -> float:
        out, x, dy = arrays["out"], arrays["x"], arrays["dy"]
        return conv_error(out, conv_weight_grad, x, dy, **self.keywords())


class _Pool(_Window):
    def inputs(self, data: Data) -> dict[str, Any]:
        return {"x": self.image(data, self.size, self.channels)}

    def error(self, arrays: Arrays) -> float:
        return pool_error(arrays["out"], globals()[self.op], arrays["x"], **self.keywords())


class MaxPool(_Pool):
    """The largest element of each window."""

    op = "max_pool"


class AvgPool(_Pool):
    """The mean of each window."""

    op = "avg_pool"
    count_include_pad: bool = True


class Im2col(_Pool):
    """Each window as a row of a matrix."""

    op = "im2col"


def selftest_problems(device: Device) -> Iterator[Problem]:
    for kind in (Conv2d, DataGrad, WeightGrad):
        problem = kind(size=11, stride=2)
        yield from (problem, problem.replace(groups=64), problem.replace(channels=3, dtype="f16"))
        yield problem.replace(groups=8)
        if not device.emulated:
            yield kind(batch=8, size=28, channels=128, filters=256)
    yield Conv1d(size=100, dilation=3, groups=2, bias=True, activation="silu")
    yield Conv2d(kernel_size=1, padding=0, norm=True, residual=True, activation="relu")
    yield Conv3d(channels=16, filters=24, dtype="f32")
    yield from (MaxPool(stride=2), AvgPool(channels=5), Im2col(channels=8))
