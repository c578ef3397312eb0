"""The cross-entropy of a linear layer's logits, and its gradients."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ULP, Real, real, worst_error
from rocke.catalogue._fields import FLOATS, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem


class _Loss:
    """Each result in float64, with the slack that the rounding of the steps before it allows."""

    def __init__(
        self,
        x: Any,
        weight: Any,
        target: Any,
        bias: Any = None,
        dloss: Any = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        tf32: bool = False,
    ) -> None:
        self._limits = ml_dtypes.finfo(np.asarray(x).dtype)
        self._product_slack = 2.0**-9 if tf32 else 0
        self._shape, self._reduction = np.shape(target), reduction
        target = np.asarray(target).reshape(-1)
        self._weight, self._x = real(weight), real(x).reshape(len(target), np.shape(x)[-1])
        self._counted = target != ignore_index
        self._x[~self._counted] = 0
        self._divisor = self._counted.sum() if reduction == "mean" else 1
        self._dloss = np.broadcast_to(real(1 if dloss is None else dloss), self._shape).reshape(-1)
        vocabulary = len(self._weight)
        self._wanted = (target[:, None] == np.arange(vocabulary)) * (1 - label_smoothing)
        self._wanted += label_smoothing / vocabulary
        self._wanted[(target < 0) | (target >= vocabulary)] = np.nan

        logits = self._x @ self._weight.T + (0 if bias is None else real(bias))
        slack = self._sum_slack(abs(self._x), abs(self._weight.T)) + self._rounding(logits)
        logits, slack = logits * logit_scale, slack * logit_scale
        self._slope = np.full_like(logits, logit_scale)
        self._slope_slack = np.zeros_like(logits)
        if softcap is not None:
            logits = softcap * np.tanh(logits / softcap)
            self._slope *= 1 - (logits / softcap) ** 2
            self._slope_slack += logit_scale * (slack / softcap + 3e-6)
            slack += 2e-6 * abs(logits)
        logits -= logits.max(1, keepdims=True)
        self._logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        slack += ULP * (4 + 2 * np.nan_to_num(abs(logits), posinf=0))
        of_sum = np.log((np.exp(self._logs) * np.exp(slack)).sum(1, keepdims=True))
        self._log_slack = slack + of_sum + 32 * ULP

    def loss(self) -> tuple[Real, Real]:
        with np.errstate(invalid="ignore"):
            terms = np.where(self._wanted == 0, 0, -self._wanted * self._logs)
            slack = self._wanted * self._log_slack + 32 * ULP * terms
            return self._reduced(terms.sum(1)), self._reduced(slack.sum(1))

    def gradients(self) -> dict[str, tuple[Real, Real]]:
        scale = (self._dloss / max(self._divisor, 1))[:, None]
        chances, counted = np.exp(self._logs), self._counted[:, None]
        of_logits = np.where(counted, scale * (chances - self._wanted) * self._slope, 0)
        slack = chances * np.expm1(self._log_slack) + 4 * ULP * self._wanted
        slack = slack * self._slope + (abs(chances - self._wanted) + slack) * self._slope_slack
        slack = np.where(counted, abs(scale) * slack + self._rounding(of_logits), 0)

        def product(a: Real, a_slack: Real, b: Real, roundings: int = 0) -> tuple[Real, Real]:
            parts = roundings * self._rounding(abs(a) @ abs(b))
            return a @ b, a_slack @ abs(b) + self._sum_slack(abs(a), abs(b)) + parts

        dx, dx_slack = product(of_logits, slack, self._weight)
        shape = (*self._shape, self._x.shape[1])
        return {
            "dx": (dx.reshape(shape), dx_slack.reshape(shape)),
            "dweight": product(of_logits.T, slack.T, self._x, 3 * (self._limits.nmant == 7)),
            "dbias": product(of_logits.T, slack.T, np.ones(len(self._x))),
        }

    def _reduced(self, values: Real) -> Real:
        values = np.where(self._counted, values, 0)
        if self._reduction == "none":
            return values.reshape(self._shape)
        return real(values.sum() / self._divisor)

    def _rounding(self, values: Real) -> Real:
        relative = np.nan_to_num(abs(values), posinf=0) * float(self._limits.eps) / 2
        return real(relative + float(self._limits.smallest_subnormal))

    def _sum_slack(self, a: Real, b: Real) -> Real:
        return real(((8 + a.shape[1] ** 0.5) * ULP + self._product_slack) * (a @ b))


def linear_cross_entropy(x: Any, weight: Any, target: Any, **keywords: Any) -> Real:
    """With the keywords of the op."""
    return _Loss(x, weight, target, **keywords).loss()[0]


def linear_cross_entropy_backward(
    x: Any, weight: Any, target: Any, **keywords: Any
) -> tuple[Real, ...]:
    """The loss, dx, dweight and, with a bias, dbias."""
    loss = _Loss(x, weight, target, **keywords)
    gradients = [exact for exact, _ in loss.gradients().values()]
    return loss.loss()[0], *gradients[: 2 if keywords.get("bias") is None else 3]


def linear_cross_entropy_error(
    results: Arrays, x: Any, weight: Any, target: Any, **keywords: Any
) -> float:
    """The worst error of the op's results, by name, as a fraction of what rounding allows."""
    loss = _Loss(x, weight, target, **keywords)
    expected = {"loss": loss.loss()} | (loss.gradients() if results.keys() - {"loss"} else {})
    return max(worst_error(results[name], *expected[name]) for name in results)


def rescale(x: Any, factor: Any) -> Real:
    """What x becomes."""
    return real(x) * real(factor)


class LinearCrossEntropy(Problem):
    """The cross-entropy of a linear layer's logits."""

    op = "linear_cross_entropy"
    tokens: int = 64
    hidden: int = 256
    vocabulary: int = 2048
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))
    bias: bool = False
    reduction: str = flag("mean", choices=("mean", "sum", "none"))

    def inputs(self, data: Data) -> dict[str, Any]:
        def targets(random: np.random.Generator) -> Any:
            ignored = random.random(self.tokens) < 0.25
            chosen = random.integers(0, max(self.vocabulary, 1), self.tokens)
            return np.where(ignored, self.options().get("ignore_index", -100), chosen)

        scale = 2 / max(self.hidden, 1) ** 0.5
        return {
            "x": data.normal((self.tokens, self.hidden), self.dtype),
            "weight": data.normal((self.vocabulary, self.hidden), self.dtype, scale),
            "target": data.made((self.tokens,), "i64", targets),
        } | ({"bias": data.normal((self.vocabulary,), self.dtype)} if self.bias else {})

    def error(self, arrays: Arrays) -> float:
        results = {
            name: arrays[name] for name in ("loss", "dx", "dweight", "dbias") if name in arrays
        }
        frozen = ("frozen_x", "frozen_weight", "frozen_bias")
        return linear_cross_entropy_error(results, **self.arguments(arrays, *results, *frozen))


class LinearCrossEntropyBackward(LinearCrossEntropy):
    """The cross-entropy of a linear layer's logits, with its gradients."""

    op = "linear_cross_entropy_backward"
    dloss: bool = flag(False, "gives the loss a gradient other than 1")

    def inputs(self, data: Data) -> dict[str, Any]:
        shape = (self.tokens,) if self.reduction == "none" else ()
        return super().inputs(data) | ({"dloss": data.normal(shape, "f32")} if self.dloss else {})


class Rescale(Problem):
    """A product with one number, in place."""

    op = "rescale"
    elements: int = 65536
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {
            "x": data.made((self.elements,), self.dtype, lambda _: self._before()),
            "factor": data.made((), "f32", lambda _: 0.3),
        }

    def error(self, arrays: Arrays) -> float:
        exact = rescale(self._before(), arrays["factor"])
        return worst_error(arrays["x"], exact, ULP * abs(exact))

    def _before(self) -> Real:
        return real(np.arange(self.elements) % 251 - 125)


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield LinearCrossEntropy(9, 32, 70, "f16", reduction="none", softcap=3.0)
    yield LinearCrossEntropyBackward(21, 32, 264, bias=True, label_smoothing=0.1)
    yield Rescale(777)
    if not device.emulated:
        yield LinearCrossEntropyBackward(300, 256, 50257)
        yield LinearCrossEntropyBackward(200, 128, 32000, "f16", reduction="none", dloss=True)
