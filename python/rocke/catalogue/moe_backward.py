"""The training passes of grouped products and of a layer of experts."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from rocke._native import Device
from rocke.catalogue._accuracy import ACTIVATIONS, GATES, ULP, Real, real, worst_error
from rocke.catalogue._fields import FLOATS, HALVES, dtype_among, flag
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.elementwise import _slopes
from rocke.catalogue.moe import _CLAMPED, _Layer, _Routing, fused_moe, moe_sort

Bounded = tuple[Real, Real]  # values, and how far a right result may be from them
_GRADIENTS = ("dx", "dw_gate_up", "dw_down", "dtopk_weights", "dbias_gate_up", "dbias_down")


def _runs(sizes: Any, rows: int) -> list[slice]:
    ends = np.minimum(np.cumsum(np.maximum(sizes, 0, dtype=np.int64)), rows).tolist()
    return list(map(slice, [0, *ends], ends))


def _exact(x: Any) -> Bounded:
    return real(x), np.zeros(np.shape(x))


def _product(a: Bounded, b: Bounded) -> Bounded:
    """Summed in float32."""
    doubt = b[1] + (len(b[0]) / 8 + 8) * ULP * abs(b[0])
    return a[0] @ b[0], a[1] @ abs(b[0]) + (abs(a[0]) + a[1]) @ doubt


def _held(x: Bounded, dtype: Any) -> Bounded:
    limits = ml_dtypes.finfo(dtype)
    return x[0], x[1] + float(limits.eps) / 2 * (abs(x[0]) + x[1] + float(limits.smallest_normal))


def _each_run(runs: list[slice], rows: Bounded, matrices: Real) -> Bounded:
    """Each run of rows times its matrix."""
    values, slack = np.zeros((2, len(rows[0]), matrices.shape[2]))
    for run, matrix in zip(runs, matrices):
        values[run], slack[run] = _product((rows[0][run], rows[1][run]), _exact(matrix))
    return values, slack


def _down_runs(runs: list[slice], a: Bounded, b: Bounded | None = None) -> Bounded:
    """a' b over each run. With no b, the sums of a's columns."""
    if b is None:
        values, slack = _down_runs(runs, a, _exact(np.ones((len(a[0]), 1))))
        return values[..., 0], slack[..., 0]
    each = [_product((a[0][run].T, a[1][run].T), (b[0][run], b[1][run])) for run in runs]
    return np.stack([pair[0] for pair in each]), np.stack([pair[1] for pair in each])


def _worst(results: Arrays, bounded: dict[str, Bounded]) -> float:
    return max(worst_error(results[name], *bounded[name]) for name in bounded.keys() & results)


def _grouped(
    dout: Any,
    group_sizes: Any,
    *,
    a: Any = None,
    b: Any = None,
    alpha: float = 1,
    transposed: bool = False,
    return_dbias: bool = False,
) -> dict[str, Bounded]:
    runs, grad, found = _runs(group_sizes, len(dout)), _exact(dout), {}
    if b is not None:
        found["da"] = _each_run(runs, grad, real(b).swapaxes(1, 2))
    if a is not None:
        found["db"] = _down_runs(runs, *((grad, _exact(a)) if transposed else (_exact(a), grad)))
    found = {name: (alpha * x, abs(alpha) * slack) for name, (x, slack) in found.items()}
    return found | ({"dbias": _down_runs(runs, grad)} if return_dbias else {})


def grouped_gemm_backward(dout: Any, group_sizes: Any, **keywords: Any) -> tuple[Real, ...]:
    """Those of (da, db, dbias) that are asked for."""
    return tuple(exact for exact, _ in _grouped(dout, group_sizes, **keywords).values())


def _preactivation(x: Any, w_gate_up: Any, topk_ids: Any, bias_gate_up: Any) -> Bounded:
    order, _, sizes = moe_sort(topk_ids, len(w_gate_up))
    runs, tokens = _runs(sizes, len(order)), order // max(np.shape(topk_ids)[1], 1)
    values, slack = _each_run(runs, _exact(real(x)[tokens]), real(w_gate_up).swapaxes(1, 2))
    for run, bias in zip(runs, () if bias_gate_up is None else real(bias_gate_up)):
        values[run] += bias
    return values, slack + ULP * abs(values)


def fused_moe_forward(
    x: Any, w_gate_up: Any, w_down: Any, topk_weights: Any, topk_ids: Any, **keywords: Any
) -> tuple[Real, Real]:
    """(out, preactivation)."""
    kept = _preactivation(x, w_gate_up, topk_ids, keywords.get("bias_gate_up"))
    return fused_moe(x, w_gate_up, w_down, topk_weights, topk_ids, **keywords), kept[0]


def _derivative(layer: _Layer, both: Real) -> Bounded:
    """Of each hidden value by each of its preactivations, in their places."""
    if layer.activation in ACTIVATIONS:
        slope = real(_slopes(layer.activation, both, both)[0])
        return slope, 3e-6 + ULP * abs(slope)
    inner, clamped = both.shape[1] // 2, layer.activation == _CLAMPED
    places = np.s_[::2, 1::2] if layer.interleaved else np.s_[:inner, inner:]
    gate, up = both[:, places[0]], both[:, places[1]]
    limit = layer.gate_limit or (7 if clamped else np.inf)
    alpha = (1.702 if layer.gate_alpha is None else layer.gate_alpha) if clamped else 1
    cut, factor = np.minimum(gate, limit), np.clip(up, -limit, limit) + clamped
    name = GATES.get(layer.activation, "silu")
    activated = cut * np.exp(-np.logaddexp(0, -alpha * cut)) if clamped else ACTIVATIONS[name](cut)
    values, slack = np.zeros((2, *both.shape))
    values[:, places[0]] = _slopes(name, alpha * cut, cut)[0] * factor * (gate <= limit)
    values[:, places[1]] = activated * (abs(up) <= limit)
    slack[:, places[0]], slack[:, places[1]] = 3e-6 * abs(factor), 2e-6 * np.maximum(abs(cut), 1)
    return values, slack


def _gradients(
    dout: Any,
    x: Any,
    w_gate_up: Any,
    w_down: Any,
    topk_weights: Any,
    topk_ids: Any,
    preactivation: Any,
    *,
    bias_down: Any = None,
    transposed_gate_up: bool = False,
    transposed_down: bool = False,
    **options: Any,
) -> dict[str, Bounded]:
    wanted = [name for i, name in enumerate(_GRADIENTS) if options.pop(f"return_{name}", i < 4)]
    layer, dtype = _Layer(**options), x.dtype
    order, rows, sizes = moe_sort(topk_ids, len(w_down))
    runs, tokens = _runs(sizes, len(order)), order // max(rows.shape[1], 1)
    weights = real(topk_weights).reshape(-1, 1)[order]

    def weighted(each: Bounded) -> Bounded:
        return each[0] * weights, (each[1] + ULP * abs(each[0])) * abs(weights)

    def by_choice(each: Real) -> Real:
        return real(np.concatenate([each, np.zeros((1, *each.shape[1:]))])[rows])

    spread = real(dout)[tokens]
    dy = spread, abs(spread - real(spread.astype(dtype)))
    hidden = layer.gated(*_exact(preactivation))
    dhidden = _held(_each_run(runs, dy, real(w_down)), dtype)
    slope, grad = _derivative(layer, real(preactivation)), weighted(dhidden)
    if layer.activation not in ACTIVATIONS:
        twice = (np.repeat(g, 2, 1) if layer.interleaved else np.tile(g, 2) for g in grad)
        grad = (next(twice), next(twice))
    dpre = _held(
        (grad[0] * slope[0], grad[1] * abs(slope[0]) + (abs(grad[0]) + grad[1]) * slope[1]), dtype
    )

    terms = [dhidden[0] * hidden[0]]
    if bias_down is not None:
        chosen = np.clip(np.ravel(topk_ids)[order], 0, len(w_down) - 1)
        terms.append(dy[0] * real(bias_down)[chosen])
    dots = np.concatenate(terms, 1)
    doubt = (dhidden[1] * abs(hidden[0]) + (abs(dhidden[0]) + dhidden[1]) * hidden[1]).sum(1)
    dx = _held(_each_run(runs, dpre, real(w_gate_up)), dtype)
    dresult = _held(weighted(dy), dtype)
    found = {
        "dx": (by_choice(dx[0]).sum(1), by_choice(dx[1] + rows.shape[1] * ULP * abs(dx[0])).sum(1)),
        "dw_gate_up": _down_runs(runs, dpre, _exact(real(x)[tokens])),
        "dw_down": _down_runs(runs, dresult, _held(hidden, dtype)),
        "dtopk_weights": (by_choice(dots.sum(1)), by_choice(doubt + 64 * ULP * abs(dots).sum(1))),
        "dbias_gate_up": _down_runs(runs, dpre),
        "dbias_down": _down_runs(runs, dresult),
    }
    for name, transposed in (("dw_gate_up", transposed_gate_up), ("dw_down", transposed_down)):
        if transposed:
            found[name] = (found[name][0].swapaxes(1, 2), found[name][1].swapaxes(1, 2))
    return {name: found[name] for name in wanted}


def fused_moe_backward(*arrays: Any, **keywords: Any) -> tuple[Real, ...]:
    """The gradients that are asked for, in the order of the op."""
    return tuple(exact for exact, _ in _gradients(*arrays, **keywords).values())


class GroupedGemmBackward(Problem):
    """The gradients of a grouped product, whose groups have random sizes."""

    op = "grouped_gemm_backward"
    m: int = 256
    n: int = 128
    k: int = 128
    groups: int = 4
    dtype: str = flag("bf16", type=dtype_among(*FLOATS))

    def inputs(self, data: Data) -> dict[str, Any]:
        def sizes(random: np.random.Generator) -> Any:
            """The last few rows are in no group."""
            return np.diff(np.sort(random.integers(0, self.m + 1, self.groups)), prepend=0)

        return {
            "dout": data.normal((self.m, self.n), self.dtype),
            "group_sizes": data.made((self.groups,), "i32", sizes),
            "a": data.normal((self.m, self.k), self.dtype),
            "b": data.normal((self.groups, self.k, self.n), self.dtype),
        }

    def error(self, arrays: Arrays) -> float:
        return _worst(arrays, _grouped(**self.arguments(arrays, "da", "db", "dbias")))


class _Training(_Routing):
    hidden: int = 256
    inner: int = 128
    dtype: str = flag("bf16", type=dtype_among(*HALVES))
    activation: str | None = flag(None, choices=(*GATES, _CLAMPED, *ACTIVATIONS))
    bias: bool = flag(False, "add biases to both products")

    def first_rows(self) -> int:
        return self.inner * (1 if self.activation in ACTIVATIONS else 2)

    def inputs(self, data: Data) -> dict[str, Any]:
        def weights(rows: int, k: int) -> Any:
            return data.normal((self.experts, rows, k), self.dtype, max(k, 1) ** -0.5)

        arrays = {
            "x": data.normal((self.tokens, self.hidden), self.dtype),
            "w_gate_up": weights(self.first_rows(), self.hidden),
            "w_down": weights(self.hidden, self.inner),
            "topk_weights": data.normal((self.tokens, self.k), "f32"),
            "topk_ids": self.ids(data),
        }
        if self.bias:
            arrays["bias_down"] = data.normal((self.experts, self.hidden), self.dtype)
        return arrays


class FusedMoeForward(_Training):
    """A layer of experts that keeps its preactivation, with random routing."""

    op = "fused_moe_forward"

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = super().inputs(data)
        if self.bias:
            arrays["bias_gate_up"] = data.normal((self.experts, self.first_rows()), self.dtype)
        return arrays

    def error(self, arrays: Arrays) -> float:
        """The result is checked against the preactivation as it was stored."""
        x, ids, down = arrays["x"], arrays["topk_ids"], real(arrays["w_down"])
        kept = _preactivation(x, arrays["w_gate_up"], ids, arrays.get("bias_gate_up"))
        _, rows, sizes = moe_sort(ids, self.experts)
        hidden = _Layer(**self.keywords()).gated(*_exact(arrays["preactivation"]))
        runs = _runs(sizes, ids.size)
        y, slack = _each_run(runs, _held(hidden, x.dtype), down.swapaxes(1, 2))
        for run, bias in zip(runs, real(arrays.get("bias_down", ()))):
            y[run] += bias
        y, slack = _held((y, slack + (self.k + 1) * ULP * abs(y)), x.dtype)
        weights = np.where(rows >= 0, real(arrays["topk_weights"]), 0)[..., None]
        out = (weights * y[rows]).sum(1), (abs(weights) * slack[rows]).sum(1)
        return _worst(arrays, {"out": out, "preactivation": kept})


class FusedMoeBackward(_Training):
    """The gradients of a layer of experts, with random routing."""

    op = "fused_moe_backward"
    return_dx = return_dtopk_weights = True
    # These follow from `frozen` and `bias`.
    return_dw_gate_up = return_dw_down = return_dbias_gate_up = return_dbias_down = None
    frozen: bool = flag(False, "leave out the gradients of the experts")

    def options(self) -> dict[str, Any]:
        flags = {f"return_{name}": not self.frozen for name in _GRADIENTS[1:3]}
        flags |= {f"return_{name}": self.bias and not self.frozen for name in _GRADIENTS[4:]}
        return super().options() | flags

    def inputs(self, data: Data) -> dict[str, Any]:
        return super().inputs(data) | {
            "dout": data.normal((self.tokens, self.hidden), self.dtype),
            "preactivation": data.normal((self.tokens * self.k, self.first_rows()), self.dtype),
        }

    def error(self, arrays: Arrays) -> float:
        return _worst(arrays, _gradients(**self.arguments(arrays, *_GRADIENTS)))


def selftest_problems(device: Device) -> Iterator[Problem]:
    gpt_oss = {"activation": _CLAMPED, "interleaved": True, "gate_limit": 1.5, "bias": True}
    yield GroupedGemmBackward(90, 24, 40, 3, return_dbias=True)
    yield from (kind(9, 3, 2, 32, 16, **gpt_oss) for kind in (FusedMoeForward, FusedMoeBackward))
    if not device.emulated:
        yield from (GroupedGemmBackward(3000, 520, 264, 9, dtype) for dtype in FLOATS)
        for dtype in HALVES:
            yield from (
                each(1024, 8, 2, 512, 384, dtype) for each in (FusedMoeForward, FusedMoeBackward)
            )
