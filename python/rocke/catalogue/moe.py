"""Mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rocke._arrays import dtype_name, numpy_dtype
from rocke._invoke import operation
from rocke._native import Device
from rocke.catalogue._accuracy import (
    ACTIVATIONS,
    GATES,
    ULP,
    Real,
    activated,
    mismatch,
    real,
    worst_error,
)
from rocke.catalogue._fields import FLOATS, FP8, HALVES, dtype_among, flag, size
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.gemm import _nested_weights, is_rounded, product_error
from rocke.catalogue.rows import softmax, softmax_error
from rocke.ops._moe import in_terms_of_layer
from rocke.quantize import expand, unpack

Indices = NDArray[np.intp]
_BLOCK, _MICRO_BLOCK = 128, 32
_PACKED = ("fp4e2m1", "i4", "u4")
_SCALES = ("block", "row", "group", "mx")
_CLAMPED = "swiglu_clamped"


def topk_softmax(logits: Any, k: int, *, renormalize: bool = False) -> tuple[Real, Indices]:
    ids = np.argsort(-real(logits), axis=-1, kind="stable")[..., :k]
    weights = np.take_along_axis(softmax(logits), ids, -1)
    return weights / weights.sum(-1, keepdims=True) if renormalize else weights, ids


def topk_softmax_error(weights: Any, ids: Any, logits: Any, *, renormalize: bool = False) -> float:
    """Infinite if any id is wrong."""
    exact, wanted = topk_softmax(logits, np.shape(ids)[-1], renormalize=renormalize)
    if not np.array_equal(ids, wanted):
        return np.inf
    if renormalize:
        chosen = np.take_along_axis(real(logits), wanted, -1)
        return softmax_error(weights, np.where(np.isnan(exact), np.nan, chosen))
    everything = softmax(logits).astype(weights.dtype)
    np.put_along_axis(everything, wanted, weights, -1)
    return softmax_error(everything, logits)


def moe_sort(topk_ids: Any, experts: int) -> tuple[Indices, Indices, Indices]:
    ids = np.ravel(topk_ids)
    keys = np.where((ids >= 0) & (ids < experts), ids, experts)
    order = np.argsort(keys, kind="stable")
    rows = np.where(keys < experts, np.argsort(order), -1).reshape(np.shape(topk_ids))
    return order, rows, np.bincount(keys, minlength=experts + 1)[:experts]


def _between(low: Real, high: Real) -> tuple[Real, Real]:
    return (low + high) / 2, (high - low) / 2


def _rounded(x: Real, slack: Real, dtype: Any) -> tuple[Real, Real]:
    """The middle and the half width of what x ± slack may round to."""
    slack = slack + ULP * np.abs(x)
    return _between(real((x - slack).astype(dtype)), real((x + slack).astype(dtype)))


def _float16_error(x: Real, slack: Real) -> Real:
    """What rounding rows to float16 may add. The op computes a row again if it loses more."""
    sizes = np.abs(x) + slack
    subnormal = np.minimum(2.0**-25, 2.0**-13 * sizes.max(-1, keepdims=True, initial=0))
    return real(np.maximum(2.0**-11 * sizes, subnormal))


def _quantized(x: Real, slack: Real, dtype: Any, micro: bool) -> tuple[Real, Real]:
    """The same for quantisation in blocks, where the scale is uncertain too."""
    whole, length = dtype == np.int8, _MICRO_BLOCK if micro else _BLOCK
    limit = 127.0 if whole else float(ml_dtypes.finfo(dtype).max)
    columns, short = x.shape[1], -x.shape[1] % length
    blocks, slack = (
        np.pad(each, [(0, 0), (0, short)]).reshape(len(x), (columns + short) // length, length)
        for each in (x, slack)
    )
    sizes = np.abs(blocks)
    least, most = (
        np.maximum((sizes + side * slack).max(-1, keepdims=True), 2.0**-100) for side in (-1, 1)
    )

    def code(values: Real, scale: Real) -> Real:
        within = np.clip(values / scale, -limit, limit)
        return real(np.rint(within) if whole else within.astype(dtype))

    if micro:
        scales = [np.exp2(np.frexp(each)[1] - np.frexp(limit)[1]) for each in (least, most)]
        low = np.minimum(*(code(sizes - slack, scale) * scale for scale in scales))
        high = np.maximum(*(code(sizes + slack, scale) * scale for scale in scales))
    else:
        small, large = least / limit * (1 - 2 * ULP), most / limit * (1 + 2 * ULP)
        low, high = code(sizes - slack, large) * small, code(sizes + slack, small) * large
    middle, half = _between(low, high)
    middle = np.where(blocks < 0, -middle, middle)
    return middle.reshape(len(x), -1)[:, :columns], half.reshape(len(x), -1)[:, :columns]


@dataclass(frozen=True)
class _Matrix:
    """One of an expert's two, with its 4-bit elements unpacked."""

    stored: Any
    scale: Any
    zero: Any
    bias: Any
    columns: Any
    offsets: Any = None  # of nested weights, which are then given as their values
    rounded: bool = False  # to 16 bits, with its scale

    @property
    def is_micro(self) -> bool:
        if self.scale is None or "e8m0" not in self.scale.dtype.name:
            return False
        count = -(-self.stored.shape[1] // _MICRO_BLOCK)
        return "float" in self.stored.dtype.name and bool(self.scale.shape[1] == count)

    def values(self, group: int | None) -> Real:
        if self.scale is None:
            return real(self.stored)
        (rows, k), (down, across) = self.stored.shape, self.scale.shape
        fitting = (1 << i for i in range(4, 32) if -(-k // (1 << i)) == across)
        block = (1 if down == rows else _BLOCK, group or next(fitting, k // max(across, 1)))
        zero = 0 if self.zero is None else expand(self.zero, (rows, k), block)
        return (real(self.stored) - zero) * expand(self.scale, (rows, k), block)


@dataclass(frozen=True, kw_only=True)
class _Layer:
    """The options of the op. With a `product_error`, the steps round as the op's do."""

    activation: str = "swiglu"
    interleaved: bool = False
    gate_alpha: float | None = None
    gate_limit: float | None = None
    w_format: Any = None
    w_nested: str | None = None
    down_format: Any = None
    down_nested: str | None = None
    shared_gate_up_format: Any = None
    shared_gate_up_nested: str | None = None
    shared_down_format: Any = None
    shared_down_nested: str | None = None
    group_size: int | None = None
    quantize: bool | None = None
    quantize_dtype: Any = None
    product_error: float | None = None
    out_dtype: Any = None

    def format_of(self, tensors: Arrays, port: str) -> Any:
        prefix = {"w_gate_up": "w", "w_down": "down"}.get(port, port)
        named = getattr(self, f"{prefix}_format") or getattr(self, f"{prefix}_nested")
        before = "w_down" if port == "shared_down" else "w_gate_up"
        inherits = port != before and tensors[port].dtype == tensors[before].dtype
        return named or (self.format_of(tensors, before) if inherits else None)

    def matrices(self, tensors: Arrays, expert: int | None) -> Iterator[_Matrix]:
        """The shared expert is None."""
        for end in ("gate_up", "down"):
            starts = ("w_", "scale_", "zero_", "bias_", "columns_")
            if expert is None:
                own = [tensors.get(f"shared_{start.removeprefix('w_')}{end}") for start in starts]
            else:
                every = (tensors.get(start + end) for start in starts)
                own = [None if each is None else each[expert] for each in every]
            stored: Any = own[0]
            named = self.format_of(tensors, ("shared_" if expert is None else "w_") + end)
            if str(named).startswith("planar_"):
                values, offsets = _nested_weights(stored.T, named)
                yield _Matrix(values.T, own[1], own[2], own[3], own[4], offsets)
            else:
                stored = unpack(stored, named) if named and not is_rounded(named) else stored
                rounded = is_rounded(named) or "int4" in stored.dtype.name
                yield _Matrix(stored, own[1], own[2], own[3], own[4], rounded=rounded)

    def quantized_type(self, first: _Matrix, down: _Matrix) -> Any:
        kind, micro = first.stored.dtype, first.is_micro and down.is_micro
        fp8 = dtype_name(kind) in FP8
        asked = fp8 or self.quantize_dtype is not None if self.quantize is None else self.quantize
        plain = all(each.zero is None and each.columns is None for each in (first, down))
        if (
            not asked
            or not plain
            or kind != down.stored.dtype
            or not (micro or fp8 or kind == np.int8)
        ):
            return None
        named = dtype_name(self.quantize_dtype or kind).removesuffix("x2")
        return numpy_dtype(named) if micro or named not in _PACKED else kind

    def gated(self, both: Real, slack: Real) -> tuple[Real, Real]:
        name, clamped = self.activation, self.activation == _CLAMPED
        if name in ACTIVATIONS:
            return activated(name, both, slack)
        (gate, up), (gate_slack, up_slack) = (
            (each[:, ::2], each[:, 1::2]) if self.interleaved else np.split(each, 2, -1)
            for each in (both, slack)
        )
        limit = self.gate_limit or (7 if clamped else np.inf)
        alpha = (1.702 if self.gate_alpha is None else self.gate_alpha) if clamped else 1
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + clamped
        gate_slack = activated(GATES.get(name, "silu"), gate, gate_slack)[1]
        if clamped:
            gate = gate * np.exp(-np.logaddexp(0, -alpha * gate))
        else:
            gate = ACTIVATIONS[GATES[name]](gate)
        return gate * up, gate_slack * (abs(up) + up_slack) + abs(gate) * up_slack

    def expert(self, x: Any, first: _Matrix, down: _Matrix) -> tuple[Real, Real]:
        rounds = self.product_error is not None
        narrow = self.quantized_type(first, down) if rounds else None
        in_float16 = rounds and x.dtype == np.float16 and narrow is None

        def product(a: Real, slack: Real, matrix: _Matrix) -> tuple[Real, Real]:
            w, digit = matrix.values(self.group_size).T, float(ml_dtypes.finfo(x.dtype).eps) / 2
            doubt = ((len(w) / 8 + 8) * ULP + (self.product_error or 0)) * abs(w)
            if matrix.columns is not None:
                inside = (matrix.columns >= 0) & (matrix.columns < len(w))
                a, slack = (np.where(inside, y[:, matrix.columns * inside], 0) for y in (a, slack))
            if narrow is not None:
                a, slack = _quantized(a, slack, narrow, first.is_micro and down.is_micro)
            elif matrix.offsets is not None:
                doubt += digit * (abs(w) + 2 * abs(matrix.offsets))
            elif matrix.rounded and matrix.scale.shape[1] > 1:
                doubt += digit * abs(w)
            bias = real(0 if matrix.bias is None else matrix.bias)
            return a @ w + bias, slack @ abs(w) + (abs(a) + slack) @ doubt + ULP * abs(bias)

        def stored(y: Real, slack: Real) -> tuple[Real, Real]:
            if in_float16:
                return y, slack + _float16_error(y, slack)
            return _rounded(y, slack, ml_dtypes.bfloat16) if rounds else (y, slack)

        y, slack = product(*stored(*self.gated(*product(real(x), np.zeros(x.shape), first))), down)
        wide = in_float16 and self.out_dtype != np.float16
        held, held_slack = (y, slack) if wide else stored(y, slack)
        return np.stack([held, y]), np.stack([held_slack, slack])

    def bounded(self, tensors: Arrays) -> tuple[Real, Real]:
        """Twice: with the experts' results rounded, and in float32 as for few tokens."""
        x, ids = tensors["x"], tensors["topk_ids"]
        total, total_slack = np.zeros((2, 2, *np.shape(x)))

        def add(expert: int | None, tokens: Any, weights: Real) -> None:
            y, slack = self.expert(x[tokens], *self.matrices(tensors, expert))
            slack = slack + (ids.shape[1] + 4 * (expert is None)) * ULP * abs(y)
            for way in range(2):
                np.add.at(total[way], tokens, weights[:, None] * y[way])
                np.add.at(total_slack[way], tokens, abs(weights[:, None]) * slack[way])

        for expert in np.intersect1d(ids, np.arange(len(tensors["w_down"]))):
            tokens, choices = np.nonzero(ids == expert)
            add(int(expert), tokens, real(tensors["topk_weights"][tokens, choices]))
        if tensors.get("shared_down") is not None:
            logits = tensors.get("shared_logits")
            logits = np.full(len(x), np.inf) if logits is None else real(logits).ravel()
            add(None, np.arange(len(x)), np.exp(-np.logaddexp(0, -logits)))
        if tensors.get("residual") is not None:
            if x.dtype == np.float16 and self.out_dtype is not None:  # the sum is rounded first
                total_slack[0] += ml_dtypes.finfo(self.out_dtype).eps / 2 * abs(total[0])
            total_slack += ULP * (abs(total) + abs(real(tensors["residual"])))
            total += real(tensors["residual"])
        return total, total_slack


def _layer(*arrays: Any, **keywords: Any) -> tuple[Real, Real]:
    names = ("x", "w_gate_up", "w_down", "topk_weights", "topk_ids")
    tensors = dict(zip(names, arrays)) | keywords
    if not any(name.endswith(("_nested", "_format")) for name in tensors.keys() - {"w_format"}):
        tensors = in_terms_of_layer(tensors)
    options = {name: tensors.pop(name) for name in _Layer.__annotations__ if name in tensors}
    if unknown := tensors.keys() - {port.name for port in operation("fused_moe").ports}:
        raise TypeError(f"fused_moe takes no {', '.join(sorted(unknown))}.")
    return _Layer(**options).bounded(tensors)


def fused_moe(*arrays: Any, **keywords: Any) -> Real:
    """What `ops.fused_moe` computes, with nothing rounded or quantised on the way."""
    return real(_layer(*arrays, **keywords)[0][0])


def fused_moe_error(result: Any, *arrays: Any, product_error: float = 0, **keywords: Any) -> float:
    """The worst error as a fraction of what rounding allows; the arguments are those of the op.

    The op's steps round to 16 bits and may quantise. Both are followed here as intervals, so the
    bound is wide only where an element may round either way. `product_error` is as in `gemm_error`.
    """
    keywords |= {"product_error": product_error, "out_dtype": np.asarray(result).dtype}
    return min(worst_error(result, *each) for each in zip(*_layer(*arrays, **keywords)))


class _Routing(Problem):
    tokens: int = 32
    experts: int = 8
    k: int = flag(2, "experts for each token")

    def ids(self, data: Data) -> Any:
        """Now and then one names no expert."""
        shape = (self.tokens, self.k)
        return data.made(shape, "i32", lambda random: random.integers(-1, self.experts, shape))


class TopkSoftmax(_Routing):
    """The largest of each row's softmax, and their ids."""

    op = "topk_softmax"
    dtype: str = flag("f32", type=dtype_among(*FLOATS))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"logits": data.normal((self.tokens, self.experts), self.dtype)}

    def error(self, arrays: Arrays) -> float:
        return topk_softmax_error(**self.arguments(arrays, "k"))


class MoeSort(_Routing):
    """A stable sort of the tokens' choices by expert."""

    op = "moe_sort"

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"topk_ids": self.ids(data)}

    def error(self, arrays: Arrays) -> float:
        results = (arrays[name] for name in ("order", "rows", "sizes"))
        exact = moe_sort(arrays["topk_ids"], self.experts)
        return max(map(mismatch, results, exact))


class FusedMoe(_Routing):
    """A layer of experts, with random routing."""

    op = "fused_moe"
    # These follow from the types.
    w_format = w_nested = down_format = down_nested = quantize = None
    shared_gate_up_format = shared_gate_up_nested = shared_down_format = shared_down_nested = None
    hidden: int = 256
    inner: int = 128
    dtype: str = flag("bf16", type=dtype_among(*HALVES))
    weight_dtype: str | None = flag(None, "with scales", type=dtype_among(*FP8, "i8", *_PACKED))
    scales: str | None = flag(
        None, "by default block for 8-bit floats, mx for 4-bit ones, else group", choices=_SCALES
    )
    activation: str | None = flag(None, choices=(*GATES, _CLAMPED, *ACTIVATIONS))
    bias: bool = flag(False, "add biases to both products")
    shared: int | None = flag(None, "the inner size of a gated shared expert", type=size)

    def options(self) -> dict[str, Any]:
        packed = self.weight_dtype in _PACKED
        return super().options() | ({"w_format": self.weight_dtype} if packed else {})

    def matrix(self, data: Data, shape: tuple[int, ...]) -> dict[str, Any]:
        """By the start of each tensor's name. The products' results are about 1."""
        *lead, rows, k = shape
        kind, spread = self.weight_dtype, max(k, 1) ** -0.5
        arrays = {"bias_": data.normal((*lead, rows), self.dtype)} if self.bias else {}
        if kind is None:
            if self.scales:
                raise ValueError("scales are for narrow weights. Give weight_dtype too.")
            return arrays | {"w_": data.normal(shape, self.dtype, spread)}
        if kind in _PACKED:
            arrays["w_"], spread = data.uniform((*lead, rows, k // 2), "u8", 0, 256), spread / 4
        else:
            arrays["w_"] = data.normal(shape, kind, 16 if kind == "i8" else 1)
            spread /= 16 if kind == "i8" else 1
        scales = self.scales or ("block" if kind in FP8 else "mx" if kind == "fp4e2m1" else "group")
        group = _MICRO_BLOCK if scales == "mx" else self.options().get("group_size") or _BLOCK
        table = (*lead, -(-rows // _BLOCK) if scales == "block" else rows, -(-k // group))
        if scales == "block":
            return arrays | {"scale_": data.normal(table, "f32", spread)}
        table = (*lead, rows, 1) if scales == "row" else table
        held = {"mx": "e8m0", "group": self.dtype, "row": "f32"}[scales]
        arrays["scale_"] = data.uniform(table, held, spread / 2, spread * 2, by_columns=True)
        if kind == "u4":
            arrays["zero_"] = data.uniform(table, "u8", 6, 10, by_columns=True)
        return arrays

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = {
            "x": data.normal((self.tokens, self.hidden), self.dtype),
            "topk_weights": data.normal((self.tokens, self.k), "f32"),
            "topk_ids": self.ids(data),
        }
        halves = 1 if self.activation in ACTIVATIONS else 2
        for shared in range(1 + bool(self.shared)):
            lead, inner = ((), self.shared or 0) if shared else ((self.experts,), self.inner)
            sizes = {"gate_up": (halves * inner, self.hidden), "down": (self.hidden, inner)}
            for end, shape in sizes.items():
                for start, array in self.matrix(data, (*lead, *shape)).items():
                    arrays[(f"shared_{start.removeprefix('w_')}" if shared else start) + end] = (
                        array
                    )
        if self.shared:
            arrays["shared_logits"] = data.normal((self.tokens,), "f32")
        return arrays

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        chosen = len(np.unique(arrays["topk_ids"])) / self.experts
        return {name: chosen for name in arrays if name.startswith(("w_", "scale_", "zero_"))}

    def error(self, arrays: Arrays) -> float:
        inexact = product_error(None, arrays["w_down"], arrays["w_down"])
        return fused_moe_error(arrays["out"], product_error=inexact, **self.arguments(arrays))


def selftest_problems(device: Device) -> Iterator[Problem]:
    yield from (TopkSoftmax(9, 60, 4, "bf16", renormalize=True), MoeSort(300, 5, 3))
    yield FusedMoe(20, 3, hidden=72, inner=40, dtype="f16")
    yield FusedMoe(6, 2, hidden=128, weight_dtype="fp8e4m3")
    yield FusedMoe(40, 20, hidden=64, inner=32, weight_dtype="u4", group_size=32, shared=64)
    gpt_oss = {"activation": _CLAMPED, "interleaved": True, "bias": True}
    yield FusedMoe(9, 3, hidden=96, inner=64, weight_dtype="fp4e2m1", **gpt_oss)
    if not device.emulated:
        yield from (TopkSoftmax(4096, 256, 8), MoeSort(4096, 256, 8), FusedMoe(1))
        yield from (
            FusedMoe(2048, hidden=512, inner=384, weight_dtype=w) for w in (None, *FP8[::2])
        )
