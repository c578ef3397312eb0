"""Convolution and pooling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from rocke import reference
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.cli.families._problem import Data, OpProblem, flag
from rocke.devices import Device


@dataclass(frozen=True)
class _Window(OpProblem):
    rank: ClassVar[int] = 2
    batch: int = 2
    size: int = flag(14, "of each spatial axis")
    channels: int = 64
    kernel_size: int = 3
    stride: int = 1
    padding: int = 1
    dilation: int = 1
    dtype: str = flag("bf16", type=flags.dtype_among("f16", "bf16", "f32"))

    def image(self, data: Data, size: int, channels: int) -> Any:
        return data.normal((self.batch, *[size] * self.rank, channels), self.dtype)

    def window(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}


@dataclass(frozen=True)
class _Convolution(_Window):
    filters: int = 64
    groups: int = 1

    def window(self) -> dict[str, Any]:
        return super().window() | {"groups": self.groups}

    def weights(self, data: Data) -> Any:
        taps = [self.kernel_size] * self.rank
        return data.normal((self.filters, *taps, self.channels // max(self.groups, 1)), self.dtype)

    def gradient(self, data: Data) -> Any:
        room = self.size + 2 * self.padding - (self.kernel_size - 1) * self.dilation - 1
        return self.image(data, max(room // max(self.stride, 1) + 1, 0), self.filters)


@dataclass(frozen=True)
class Conv2d(_Convolution):
    """A convolution over two axes, channels-last."""

    op = "conv2d"
    bias: bool = False
    activation: str | None = flag(None, choices=("relu", "gelu", "gelu_tanh", "silu"))

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = {"x": self.image(data, self.size, self.channels), "w": self.weights(data)}
        return arrays | ({"bias": data.normal((self.filters,), self.dtype)} if self.bias else {})

    def options(self) -> dict[str, Any]:
        return self.window() | {"activation": self.activation}

    def error(self, arrays: Arrays) -> float:
        out, x, w, bias = (arrays.get(name) for name in ("out", "x", "w", "bias"))
        return reference.conv_error(out, reference.conv, x, w, bias=bias, **self.options())


@dataclass(frozen=True)
class Conv1d(Conv2d):
    """A convolution over one axis, channels-last."""

    op = "conv1d"
    rank = 1


@dataclass(frozen=True)
class Conv3d(Conv2d):
    """A convolution over three axes, channels-last."""

    op = "conv3d"
    rank = 3
    size: int = flag(6, "of each spatial axis")


@dataclass(frozen=True)
class DataGrad(_Convolution):
    """The gradient of a two-axis convolution's input."""

    op = "conv_data_grad"

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"dy": self.gradient(data), "w": self.weights(data)}

    def options(self) -> dict[str, Any]:
        return self.window() | {"input_size": self.size}

    def error(self, arrays: Arrays) -> float:
        out, dy, w = arrays["out"], arrays["dy"], arrays["w"]
        return reference.conv_error(out, reference.conv_data_grad, dy, w, **self.options())


@dataclass(frozen=True)
class WeightGrad(_Convolution):
    """The gradient of a two-axis convolution's weights."""

    op = "conv_weight_grad"

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"x": self.image(data, self.size, self.channels), "dy": self.gradient(data)}

    def options(self) -> dict[str, Any]:
        return self.window() | {"kernel_size": self.kernel_size}

    def error(self, arrays: Arrays) -> float:
        out, x, dy = arrays["out"], arrays["x"], arrays["dy"]
        return reference.conv_error(out, reference.conv_weight_grad, x, dy, **self.options())


@dataclass(frozen=True)
class MaxPool(_Window):
    """The largest element of each window."""

    op = "max_pool"

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"x": self.image(data, self.size, self.channels)}

    def options(self) -> dict[str, Any]:
        return self.window() | {"kernel_size": self.kernel_size}

    def error(self, arrays: Arrays) -> float:
        op = getattr(reference, self.op)
        return reference.pool_error(arrays["out"], op, arrays["x"], **self.options())


@dataclass(frozen=True)
class AvgPool(MaxPool):
    """The mean of each window."""

    op = "avg_pool"


@dataclass(frozen=True)
class Im2col(MaxPool):
    """Each window as a row of a matrix."""

    op = "im2col"


PROBLEMS = (Conv1d, Conv2d, Conv3d, DataGrad, WeightGrad, MaxPool, AvgPool, Im2col)


def selftest_problems(device: Device) -> Iterator[OpProblem]:
    for kind in (Conv2d, DataGrad, WeightGrad):
        problem = kind(size=11, stride=2)
        yield from (problem, replace(problem, groups=64), replace(problem, channels=3, dtype="f16"))
        if not device.emulated:
            yield kind(batch=8, size=28, channels=128, filters=256)
    yield Conv1d(size=100, dilation=3, groups=2, bias=True, activation="silu")
    yield Conv3d(channels=16, filters=24, dtype="f32")
    yield from (MaxPool(stride=2), AvgPool(channels=5), Im2col(channels=8))
