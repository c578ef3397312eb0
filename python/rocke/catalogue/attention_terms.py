"""The gradients of attention's bias, slopes and sinks, from its whole matrix of scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import Real, worst_error
from rocke.catalogue._fields import flag
from rocke.catalogue._problem import Arrays, Problem
from rocke.catalogue.attention import _Differentiated, _gaps, _sequences


def _term_backward(
    dout: Any, q: Any, k: Any, v: Any, of: str = "bias", dlse: Any = None, **options: Any
) -> Real:
    """The gradient and its slack, stacked."""
    given = np.shape(options[of])
    shape = (1, 1, 1, 1, *given, *((1, 1) if of != "bias" else ()))[-4:]
    result = np.zeros((2, *shape))
    for index, s in enumerate(_sequences(q, k, v, **options)):
        gap, slack, of_row = _gaps(s, dout, dlse, q.dtype)
        weights = s.weights
        if of == "sinks":
            weights = 1 - weights.sum(2, keepdims=True)
            gap, slack = of_row, slack.max(2, keepdims=True, initial=0)
        elif of == "alibi_slopes":
            weights = -weights * abs(s.ahead)
        terms = np.array([weights * gap, abs(weights) * (slack + 4 * s.drift * abs(gap))])
        summed = tuple(axis for axis in (1, 2, 3) if shape[axis] == 1)
        terms = terms.sum(summed, keepdims=True)
        result[:, index % shape[0], :, : terms.shape[2], : terms.shape[3]] += terms
    return result.reshape(2, *given)


def attention_bias_backward(dout: Any, q: Any, k: Any, v: Any, **options: Any) -> Real:
    """The gradient of the bias, or of the argument that `of` names."""
    gradient: Real = _term_backward(dout, q, k, v, **options)[0]
    return gradient


def attention_bias_backward_error(
    result: Any, dout: Any, q: Any, k: Any, v: Any, **options: Any
) -> float:
    """The worst error of that gradient, as a fraction of what rounding allows."""
    return worst_error(result, *_term_backward(dout, q, k, v, **options))


class AttentionBiasBackward(_Differentiated):
    """The gradient of attention's bias, slopes or sinks."""

    op = "attention_bias_backward"
    bias: bool = flag(True, "with a term for each query and key")

    def error(self, arrays: Arrays) -> float:
        given = self.arguments(arrays, "lse")
        return attention_bias_backward_error(given.pop("gradient"), **given)


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield AttentionBiasBackward(batch=2, heads=2, seqlen=70, head_dim=64, dropout=0.2)
    yield AttentionBiasBackward(heads=2, seqlen=40, head_dim=32, sinks=True, of="sinks")
