"""The products of an MLP that meet its activation in training."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from rocke._native import Device
from rocke.catalogue import elementwise, gemm
from rocke.catalogue._accuracy import ACTIVATIONS, GATES, Real, activated, real, worst_error
from rocke.catalogue._fields import FLOATS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem


def gemm_activation(a: Any, b: Any, *, activation: str, **keywords: Any) -> tuple[Real, Real]:
    """(out, preactivation), with no rounding between them."""
    preactivation = gemm.gemm(a, b, **keywords)
    return activated(activation, preactivation, preactivation * 0)[0], preactivation


def gemm_activation_error(
    out: Any, preactivation: Any, a: Any, b: Any, *, activation: str, **keywords: Any
) -> float:
    """`out` must be the activation of this very `preactivation`."""
    x = real(preactivation)
    with np.errstate(invalid="ignore"):
        exact, slack = activated(activation, x, x * 0)
    return max(
        gemm.gemm_error(preactivation, a, b, **keywords),
        worst_error(out, exact, slack + abs(exact) * 2.0**-23),
    )


def gemm_activation_backward(
    a: Any, b: Any, preactivation: Any, *, activation: str, **keywords: Any
) -> Real:
    """dpreactivation."""
    dout = gemm.gemm(a, b, **keywords)
    return elementwise.activation_backward(activation, dout, preactivation)[0]


def gemm_activation_backward_error(
    dpreactivation: Any, a: Any, b: Any, preactivation: Any, *, activation: str, **keywords: Any
) -> float:
    """It allows for the product's rounding to the type of `a`."""
    dout, doubt = gemm._Product(**keywords).bounded(a, b)
    limits = ml_dtypes.finfo(np.asarray(a).dtype)
    doubt = doubt + (abs(dout) + doubt) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
    [(exact, slack)] = elementwise._bounded_gradients(activation, dout, preactivation, None)
    [moved] = elementwise.activation_backward(activation, doubt, preactivation)
    return worst_error(dpreactivation, exact, slack + abs(moved))


class _Activated(Problem):
    m: int = 512
    n: int = flag(512, "the columns of the activation's result")
    k: int = 512
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))
    activation: str = flag("swiglu", choices=(*ACTIVATIONS, *GATES))

    @property
    def columns(self) -> int:
        """Of the preactivation."""
        return self.n * (2 if self.activation in GATES else 1)


class GemmActivation(_Activated):
    """A matrix product and its activation, which gives both."""

    op = "gemm_activation"
    bias: bool = flag(False, "add a row of biases")
    parts: int = flag(1, "the matrices that b's columns are dealt out among", choices=(1, 2))

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = {"a": data.normal((self.m, self.k), self.dtype, max(self.k, 1) ** -0.5)}
        for index in range(self.parts):
            columns = (self.columns + index) // self.parts
            arrays[f"b{index or ''}"] = data.normal((self.k, columns), self.dtype, by_columns=True)
            if self.bias:
                arrays[f"bias{index or ''}"] = data.normal((columns,), self.dtype)
        return arrays

    def error(self, arrays: Arrays) -> float:
        return gemm_activation_error(arrays["out"], **self.arguments(arrays))


class GemmActivationBackward(_Activated):
    """The gradient of an activation's argument, from that of the next layer's result."""

    op = "gemm_activation_backward"
    return_activated: bool = flag(False, "also give the activation's result")

    def inputs(self, data: Data) -> dict[str, Any]:
        return {
            "a": data.normal((self.m, self.k), self.dtype),
            "b": data.normal((self.k, self.n), self.dtype),
            "preactivation": data.normal((self.m, self.columns), self.dtype, 2),
        }

    def error(self, arrays: Arrays) -> float:
        arguments = self.arguments(arrays, "activated", "return_activated")
        errors = [gemm_activation_backward_error(**arguments)]
        if self.return_activated:
            x = arrays["preactivation"]
            errors.append(elementwise.elementwise_error(arrays["activated"], self.activation, x))
        return max(errors)


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield GemmActivation(70, 72, 40, bias=True, parts=2)
    yield GemmActivation(33, 21, 24, "f32", "gelu")
    yield GemmActivationBackward(70, 72, 40, return_activated=True)
    yield GemmActivationBackward(33, 21, 24, "f32", "gelu")
    if not device.emulated:  # several tiles for each compute unit
        yield GemmActivation(2100, 2056, 256, parts=2)
        yield GemmActivationBackward(2100, 4104, 256, return_activated=True)
