"""Matrix products."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np

from rocke import quantize
from rocke._arrays import dtype_name
from rocke._native import Device, gemm_configs
from rocke.catalogue._accuracy import (
    ACTIVATIONS,
    GATES,
    Real,
    activated,
    mismatch,
    real,
    worst_error,
)
from rocke.catalogue._fields import FLOATS, FP8, dtype_among, flag, several, size
from rocke.catalogue._problem import Arrays, Data, Problem
from rocke.catalogue.rows import bounded_norm
from rocke.core.arch import ArchTarget

_LAYOUTS = ("rc", "rr", "cr", "cc")
_PACKED = ("fp4e2m1", "i4", "u4")
_OPERANDS = (*FLOATS, *FP8, "i8", "fp6e2m3", "fp6e3m2", *_PACKED)
_PREPARATIONS = ("raw", "carrier", "rne", "prepacked", "fp32")

# What else --dtype takes, and the flags that each stands for.
_SHORTHANDS: dict[str, dict[str, Any]] = {
    "tf32": {"dtype": "f32", "tf32": True},
    "fp8": {"dtype": "fp8e4m3"},
    "bf8": {"dtype": "bf8e5m2"},
    "mxfp8": {"dtype": "fp8e4m3", "scales": "mx"},
    "mxfp6": {"dtype": "fp6e2m3", "scales": "mx"},
    "mxfp4": {"dtype": "fp4e2m1", "scales": "mx"},
    "w4a16": {"dtype": "f16", "b_dtype": "u4", "scales": "group"},
}
# The block of a that shares a scale, and that of b. 0 is a whole axis.
_BLOCKS = {
    "tensor": {"a": (0, 0), "b": (0, 0)},
    "row": {"a": (1, 0), "b": (0, 1)},
    "block": {"a": (1, 128), "b": (128, 128)},
    "mx": {"a": (1, 32), "b": (32, 1)},
    "group": {"b": (128, 1)},
}
# The other values that a flag may have beside a shorthand. Any besides would contradict its name.
_VARIANTS = {("w4a16", "b_dtype"): _PACKED, ("w4a16", "scales"): (*_BLOCKS, "none")}


@dataclass(frozen=True, kw_only=True)
class _Product:
    """The keywords of the op. `c` is what `out` held, and `epilogue` a function of NumPy arrays."""

    alpha: float = 1.0
    beta: float = 0.0
    c: Any = None
    bias: Any = None
    activation: str | None = None
    residual: Any = None
    epilogue: Callable[..., Real] | None = None
    operands: Sequence[Any] = ()
    scale_a: Any = None
    scale_b: Any = None
    scale_out: Any = None
    zero_b: Any = None
    block_a: tuple[int, int] | None = None
    block_b: tuple[int, int] | None = None
    a_format: Any = None
    b_format: Any = None
    a_columns: Any = None
    tf32: bool = False
    group_sizes: Any = None
    norm: str | None = None
    norm_weight: Any = None
    norm_bias: Any = None
    norm_eps: float | None = None
    norm_offset: float = 0.0
    # The relative error of a product, where the hardware keeps less than float32 of it.
    product_error: float = 0.0

    def bounded(self, a: Any, b: Any) -> tuple[Real, Real]:
        """The result, and how far from it rounding may lead before the last one."""
        a = quantize.unpack(a, self.a_format, -1) if self.a_format else np.asarray(a)
        rows, doubt = self._normalized(a)
        scale_a = _by_blocks(self.scale_a, a.shape, self.block_a, -1, 1)
        left = self._gathered(rows * scale_a)
        offsets = None
        if nested := str(self.b_format).startswith("planar_"):
            b, offsets = _nested_weights(np.asarray(b), self.b_format)
        else:
            packed = self.b_format and not is_rounded(self.b_format)
            b = quantize.unpack(b, self.b_format, -2) if packed else np.asarray(b)
        right = real(b) - _by_blocks(self.zero_b, b.shape, self.block_b, -2, 0)
        right = right * _by_blocks(self.scale_b, b.shape, self.block_b, -2, 1)
        x = self._linear(left, right, real)
        size = self._linear(abs(left), abs(right), lambda term: abs(real(term)))
        slack = size * self.precision(a, b, a.shape[-1])
        if doubt is not None:
            bare = replace(self, bias=None, beta=0.0)
            slack = slack + abs(
                bare._linear(self._gathered(doubt * abs(scale_a)), abs(right), real)
            )
        if nested:
            # The weight is rounded to 16 bits, and before that its offset may be, twice.
            rounded = abs(right) + 2 * abs(real(offsets))
            slack = slack + self._linear(abs(left), rounded, lambda x: abs(real(x))) * _digit(a)

        if self.activation is not None:
            x, slack = activated(self.activation, x, slack)
        if self.residual is not None:
            x = x + real(self.residual)
            slack = slack + abs(x) * 2.0**-23
        if self.epilogue is not None:
            rest = (*np.indices(x.shape[-2:]), *map(real, self.operands))
            low, x, high = (self.epilogue(x + side * slack, *rest) for side in (-1, 0, 1))
            slack = np.maximum(abs(low - x), abs(high - x)) + 1e-6 * np.maximum(abs(x), 1)
        if self.scale_out is not None:
            x = x / real(self.scale_out)
            slack = slack / abs(real(self.scale_out)) + abs(x) * 2.0**-22
        if self.group_sizes is None:
            return x, slack
        grouped = np.arange(len(x))[:, None] < np.maximum(self.group_sizes, 0).sum()
        return np.where(grouped, x, 0), np.where(grouped, slack, 0)

    def _normalized(self, a: Any) -> tuple[Real, Real | None]:
        """With a norm, also the error of each element, which is rounded to a's type."""
        if self.norm is None:
            return real(a), None
        rows, slack = bounded_norm(
            self.norm == "layer",
            a,
            self.norm_weight,
            self.norm_bias,
            self.norm_eps,
            None,
            self.norm_offset,
        )
        limits = ml_dtypes.finfo(a.dtype)
        return rows, slack + (abs(rows) * float(limits.eps) + float(limits.smallest_subnormal)) / 2

    def _gathered(self, a: Real) -> Real:
        if self.a_columns is None:
            return a
        columns, k = np.asarray(self.a_columns), a.shape[-1]
        if self.group_sizes is None or columns.ndim == 1:
            columns = columns[..., None, :]
        else:
            ends = np.maximum(self.group_sizes, 0).cumsum()[: len(columns) - 1]
            columns = columns[np.searchsorted(ends, np.arange(len(a)), "right")]
        a, columns = np.broadcast_arrays(a, columns)
        inside = (columns >= 0) & (columns < k)
        return np.where(inside, np.take_along_axis(a, np.where(inside, columns, 0), -1), 0)

    def _linear(self, a: Real, b: Real, term: Callable[[Any], Real]) -> Real:
        bias = term(0 if self.bias is None else self.bias)
        if self.group_sizes is None:
            total = term(self.alpha) * (a @ b) + bias
        else:
            total, start = np.zeros((len(a), b.shape[-1])), 0
            for n, matrix, row in zip(self.group_sizes, b, np.broadcast_to(bias, b.shape[::2])):
                rows = slice(start, start := start + max(int(n), 0))
                total[rows] = term(self.alpha) * (a[rows] @ matrix) + row
        return total + term(self.beta) * term(self.c) if self.beta != 0 else total

    def precision(self, a: Any, b: Any, terms: int) -> float:
        """A matrix unit adds at least 8 narrower products at a time to a sum, and may truncate."""
        additions = terms / (2 if a.dtype == np.float32 else 8) + 8
        error = additions * 2.0**-23 + self.product_error + self.tf32 * 2.0**-9
        for own, other, scale, k in ((a, b, self.scale_a, -1), (b, a, self.scale_b, -2)):
            whole = "int4" in own.dtype.name or (
                own is b and is_rounded(self.b_format) and other.itemsize == 2
            )
            if whole and np.ndim(scale) >= 2 and np.shape(scale)[k] > 1:
                # Such a weight may be rounded to 16 bits with its scale.
                error += _digit(other)
        return float(error)


def is_rounded(named: Any) -> bool:
    """Whether a format lets int8 be rounded with its scale."""
    return bool(named) and not str(named).startswith("planar_") and dtype_name(named) == "i8"


def _digit(activations: Any) -> float:
    return 2.0**-11 if activations.dtype == np.float16 else 2.0**-8


def _nested_weights(b: Any, kind: str) -> tuple[Real, Real]:
    """The weights [..., K, N] in planar rows, and what the middle code of each stands for."""
    rows = np.ascontiguousarray(b.swapaxes(-1, -2))
    k = rows.shape[-1] // (144 if kind == "planar_q4_k" else 210) * 256

    def fields(x: Any, bits: int) -> Any:
        parts = x[..., None] >> np.arange(0, 8, bits) & 2**bits - 1
        return parts.reshape(*x.shape[:-1], -1)

    def by_weight(x: Any) -> Any:
        x = x.reshape(*rows.shape[:-1], -1)
        return real(x).repeat(k // x.shape[-1], -1).swapaxes(-1, -2)

    codes, rest = by_weight(fields(rows[..., : k // 2], 4)), rows[..., k // 2 :]
    if kind == "planar_q4_k":
        headers = rest.reshape(*rows.shape[:-1], -1, 16)
        d, least = (by_weight(headers.view(np.float16)[..., i]) for i in (0, 1))
        scale = d * by_weight(headers[..., 8:] & 63)
        offset = least * by_weight(fields(headers[..., 4:8], 4) | headers[..., 8:] >> 6 << 4)
        return scale * codes - offset, scale * 8 - offset
    high, scales, d, _ = np.split(rest, np.cumsum([k // 4, k // 16, k // 128]), -1)
    codes += 16 * by_weight(fields(high, 2).reshape(-1, 2, 2, 4).swapaxes(1, 2)) - 32
    return by_weight(d.view(np.float16)) * by_weight(scales.view(np.int8)) * codes, codes * 0


def _by_blocks(table: Any, shape: tuple[int, ...], block: Any, k_axis: int, absent: int) -> Real:
    if table is None or np.ndim(table) < 2:
        return real(absent if table is None else table)

    def side(axis: int) -> int:
        usual = 32 if axis == k_axis and "e8m0" in table.dtype.name else 128
        count = int(table.shape[axis])
        return usual if -(-shape[axis] // usual) == count else shape[axis] // count

    return quantize.expand(table, shape, block or (side(-2), side(-1)))


def _concatenated(b: Any, keywords: dict[str, Any]) -> tuple[Any, _Product]:
    """Several b and their biases, in tuples or by the names of their ports, as one of each."""
    below = [*keywords.pop("b_below", ()), *(keywords.pop(f"b_below{i}", None) for i in (1, 2))]
    if below := [each for each in below if each is not None]:
        b = np.concatenate([b, *below], -2)
    parts = [*b] if isinstance(b, tuple) else [b, *(keywords.pop(n, None) for n in ("b1", "b2"))]
    bias = keywords.pop("bias", None)
    if not isinstance(bias, tuple):
        bias = (bias, *(keywords.pop(name, None) for name in ("bias1", "bias2")))
    pairs = [
        (np.asarray(x), real(0 if y is None else y)) for x, y in zip(parts, bias) if x is not None
    ]
    if len(pairs) == 1:
        return parts[0], _Product(bias=bias[0], **keywords)
    rows = np.broadcast_shapes(*(y.shape[:-1] for _, y in pairs))
    biases = np.concatenate([np.broadcast_to(y, (*rows, x.shape[-1])) for x, y in pairs], -1)
    return np.concatenate([x for x, _ in pairs], -1), _Product(bias=biases, **keywords)


def gemm(a: Any, b: Any, **keywords: Any) -> Real:
    """What `ops.gemm` computes, or with `group_sizes=` what `ops.grouped_gemm` does.

    `c=` is what `out` held before the call, and `epilogue=` a function of NumPy arrays.
    """
    b, product = _concatenated(b, keywords)
    with np.errstate(invalid="ignore"):
        return product.bounded(a, b)[0]


def pack_weight(b: Any) -> Any:
    """The rows that `ops.pack_weight` stores for a weight of 8 bits or more."""
    rows = np.swapaxes(b, -1, -2)
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % (128 // b.itemsize))])


def gemm_error(result: Any, a: Any, b: Any, **keywords: Any) -> float:
    """The worst error of `result`, as a fraction of what rounding allows. Up to 1 is right."""
    b, product = _concatenated(b, keywords)
    with np.errstate(invalid="ignore"):
        exact, slack = product.bounded(a, b)
    return _error(result, exact, slack)


def _error(result: Any, exact: Real, slack: Real) -> float:
    result = np.asarray(result)
    if result.dtype == np.int32:
        return mismatch(result, exact)
    if result.dtype == np.int8:
        return worst_error(real(result), np.clip(exact, -128, 127), slack + 0.5)
    if result.itemsize == 1:
        largest = float(ml_dtypes.finfo(result.dtype).max)
        exact = np.clip(exact, -largest, largest)
    return worst_error(result, exact, slack)


def contract_error(result: Any, equation: str, a: Any, b: Any, **keywords: Any) -> float:
    """As `gemm_error`, for `ops.contract`."""
    product, a, b = _Product(**keywords), np.asarray(a), np.asarray(b)

    def total(term: Callable[[Any], Real]) -> Real:
        old = term(product.beta) * term(product.c) if product.beta != 0 else 0
        sums = np.einsum(equation, term(a), term(b), optimize=True)
        return real(term(product.alpha) * sums + old)

    exact = total(real)
    k = np.einsum(equation, np.ones(a.shape), np.ones(b.shape), optimize=True).max(initial=0)
    slack = total(lambda x: abs(real(x))) * product.precision(a, b, k)
    return _error(result, exact, slack)


def tf32_probe_error(result: Any, a: Any, b: Any, preparation: str) -> float:
    """As `gemm_error`, with only float32's allowance: the operands must be just what is said."""
    if preparation != "fp32":
        a, b = (quantize.to_tf32(x, nearest=preparation == "rne") for x in (a, b))
    return gemm_error(result, a, b)


def product_error(arch: str | None, a: Any, b: Any, fast_sums: bool = False) -> float:
    """For `gemm_error`. Hopper cuts the terms of a sum of 8-bit floats to 13 bits of fraction.

    With no `arch`, it is that of the least exact target.
    """
    short = arch is None or "short_fp8_sums" in ArchTarget.from_gfx(arch).features
    both_fp8 = all(np.asarray(x).dtype.name.startswith("float8") for x in (a, b))
    steps = max(np.shape(a)[-1] / 128, 1) if fast_sums else 1
    return 2.0**-10 * steps if both_fp8 and short else 0.0


def _operand(data: Data, shape: tuple[int, ...], dtype: str, by_columns: bool = False) -> Any:
    if dtype in ("i8", "u8"):
        least = -128 if dtype == "i8" else 0
        return data.uniform(shape, dtype, least, least + 256, by_columns)
    return data.normal(shape, dtype, by_columns=by_columns)


class _Summed(Problem):
    beta = None  # it needs a result to add to

    def error(self, arrays: Arrays) -> float:
        return self.error_on(arrays, None)

    def meaning(self, arrays: Arrays, arch: str | None) -> dict[str, Any]:
        """The reference's arguments."""
        allowed = product_error(arch, arrays["a"], arrays["b"], self.options()["fast_sums"])
        unused = ("fast_sums", "split_k", "prepacked", "constant_b")
        return self.arguments(arrays, *unused) | {"product_error": allowed}


class _Matrices(_Summed):
    epilogue = divisor = None
    # These follow from the types and the scales.
    a_format = b_format = b_nested = block_a = block_b = None
    m: int = 512
    n: int = 512
    k: int = 512
    dtype: str = flag(
        "f16",
        f"a type, or one of {', '.join(_SHORTHANDS)}",
        type=dtype_among(*_OPERANDS, *_SHORTHANDS),
    )
    layout: str = flag("rc", "whether a and b are stored by rows or by columns", choices=_LAYOUTS)
    b_dtype: str | None = flag(None, "if not a's", type=dtype_among(*_OPERANDS))
    out_dtype: str | None = flag(None, type=dtype_among(*FLOATS, *FP8, "i8", "i32"))
    scales: str | None = flag(None, "what shares a scale", choices=tuple(_BLOCKS))
    bias: bool = flag(False, "add a row of biases")
    activation: str | None = flag(None, choices=(*ACTIVATIONS, *GATES))
    residual: bool = flag(False, "add a matrix after the activation")
    prepacked: bool = flag(False, "b and its scales are as prepack leaves them")

    @classmethod
    def from_fields(cls, given: Mapping[str, Any]) -> Problem:
        shorthand = given.get("dtype", "")
        implied = _SHORTHANDS.get(shorthand, {})
        asked = {name: value for name, value in given.items() if name != "dtype" or not implied}
        for name, value in asked.items():
            if name in implied and value not in _VARIANTS.get((shorthand, name), [implied[name]]):
                raise ValueError(
                    f"dtype {shorthand} means {name} {implied[name]}, but {name} is {value}. "
                    f"Leave that out, or give dtype {implied['dtype']}."
                )
        whole = implied | asked
        if whole.get("fast_sums") and not {whole.get("dtype"), whole.get("b_dtype")} & set(FP8):
            raise ValueError("fast_sums is for 8-bit floats. Leave it out, or give dtype fp8.")
        return super().from_fields(whole)

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}x{self.k}", self.dtype, self.layout]
        for name, value in list(vars(self).items()):
            usual = getattr(type(self), name, value)
            if name not in ("m", "n", "k", "dtype", "layout", "config") and value != usual:
                words.append(name if value is True else f"{name} {value}")
        return " ".join([*words, self.config or ""]).strip()

    @property
    def types(self) -> dict[str, str]:
        return {"a": self.dtype, "b": self.b_dtype or self.dtype}

    def matrices(self, data: Data, **leading: tuple[int, ...]) -> dict[str, Any]:
        """The inputs, with these leading axes for a, b and the bias."""
        arrays = {}
        for (port, dtype), order in zip(self.types.items(), self.layout):
            shape = (self.m, self.k) if port == "a" else (self.k, self.n)
            prepacked = port == "b" and self.prepacked
            if prepacked and self.k % 32:  # prepack would pad its rows, and these are dense
                raise ValueError(f"K is {self.k}, but a prepacked problem's is a multiple of 32.")
            order = "c" if prepacked else order
            if dtype not in _PACKED:
                arrays[port] = _operand(data, (*leading[port], *shape), dtype, order == "c")
            elif self.k % 2:
                raise ValueError(f"K is {self.k}, but 4-bit elements come in pairs along it.")
            else:
                pairs = (self.m, self.k // 2) if port == "a" else (self.k // 2, self.n)
                arrays[port] = data.uniform((*leading[port], *pairs), "u8", 0, 256, order == "c")
            if block := _BLOCKS.get(self.scales or "", {}).get(port):
                counts = (-(-n // side) if side else 1 for n, side in zip(shape, block))
                table = (*leading[port], *counts)
                kind, along_k = ("e8m0", port == "b") if self.scales == "mx" else ("f32", False)
                along_k &= not prepacked
                arrays[f"scale_{port}"] = data.uniform(table, kind, 0.1, 1, along_k)
                if port == "b" and dtype == "u4":
                    arrays["zero_b"] = data.uniform(table, "u8", 0, 16, False)
        added = self.dtype if self.dtype in FLOATS else "f32"
        if self.bias:
            arrays["bias"] = data.normal((*leading["bias"], self.n), added)
        if self.residual:
            columns = self.n // 2 if self.activation in GATES else self.n
            arrays["residual"] = data.normal((*leading["a"], self.m, columns), added)
        return arrays

    def options(self) -> dict[str, Any]:
        options = {f"{port}_format": kind for port, kind in self.types.items() if kind in _PACKED}
        blocks = _BLOCKS.get(self.scales or "", {})
        return super().options() | options | {f"block_{p}": b for p, b in blocks.items() if all(b)}

    def error_on(self, arrays: Arrays, arch: str | None) -> float:
        return gemm_error(arrays["out"], **self.meaning(arrays, arch))


class Gemm(_Matrices):
    """A matrix product: [M, K] by [K, N]."""

    op = "gemm"
    batch: int = 1
    parts: int = flag(1, "the matrices that b's columns are dealt out among", choices=(1, 2, 3))
    norm: str | None = flag(None, "of the rows of a", choices=("rms", "layer"))

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = self.matrices(data, a=(self.batch,), b=(self.batch,), bias=())
        for port in ("b", "bias"):
            if self.parts > 1 and port in arrays:
                arrays |= self._parts_of(data, port, arrays[port])
        for port in {"rms": ["norm_weight"], "layer": ["norm_weight", "norm_bias"]}.get(
            self.norm or "", []
        ):
            arrays[port] = data.normal((self.k,), self.dtype if self.dtype in FLOATS else "f32")
        return arrays

    def _parts_of(self, data: Data, port: str, whole: Any) -> dict[str, Any]:
        """Arrays like `whole`, each with its share of the columns."""
        dtype = dtype_name(whole.dtype)
        by_columns = port == "b" and (self.layout[1] == "c" or self.prepacked)
        made = {}
        for index in range(self.parts):
            columns = (self.n + index) // self.parts
            shape = (*whole.shape[:-1], columns)
            made[f"{port}{index or ''}"] = _operand(data, shape, dtype, by_columns)
        return made


class PackWeight(Problem):
    """The copy of a [K, N] weight that gemm reads best."""

    op = "pack_weight"
    b_format = None
    n: int = 512
    k: int = 512
    dtype: str = flag("bf16", type=dtype_among(*FLOATS, *FP8, "i8"))

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"b": _operand(data, (self.k, self.n), self.dtype)}

    def error(self, arrays: Arrays) -> float:
        return mismatch(arrays["out"], pack_weight(arrays["b"]))


class GroupedGemm(_Matrices):
    """Runs of the M rows, of random lengths, each by its own [K, N] matrix."""

    op = "grouped_gemm"
    groups: int = 8

    def inputs(self, data: Data) -> dict[str, Any]:
        def sizes(random: np.random.Generator) -> Any:
            return np.bincount(random.integers(0, self.groups, self.m), minlength=self.groups)

        if self.groups == 0:
            raise ValueError("there must be at least one group.")
        arrays = self.matrices(data, a=(), b=(self.groups,), bias=(self.groups,))
        return arrays | {"group_sizes": data.made((self.groups,), "i32", sizes)}

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        used = np.count_nonzero(arrays["group_sizes"]) / self.groups
        return {name: used for name, array in arrays.items() if array.ndim == 3}


class Contract(_Summed):
    """A sum of products of two tensors over named axes, as NumPy's einsum."""

    op = "contract"
    equation: str = flag("bqhd,bkhd->bhqk", type=str)
    a_shape: tuple[int, ...] = flag((2, 128, 4, 64), "such as 2x128x4x64", type=several(size))
    b_shape: tuple[int, ...] = flag((2, 96, 4, 64), type=several(size))
    dtype: str = flag("f16", type=dtype_among(*FLOATS, *FP8, "i8"))

    def inputs(self, data: Data) -> dict[str, Any]:
        shapes = {"a": self.a_shape, "b": self.b_shape}
        return {port: _operand(data, shape, self.dtype) for port, shape in shapes.items()}

    def error_on(self, arrays: Arrays, arch: str | None) -> float:
        return contract_error(arrays["out"], **self.meaning(arrays, arch))


class Tf32Probe(Problem):
    """A float32 product on one bare atom, with each way of making its operands TF32."""

    op = "tf32_probe"
    m: int = 32
    n: int = 32
    k: int = 8
    side: int = flag(16, "of the atom", choices=(16, 32))
    preparation: str = flag("raw", choices=_PREPARATIONS)
    masked: bool = flag(False, "for prepacked: the host cuts off bits, and does not round")

    @classmethod
    def from_fields(cls, given: Mapping[str, Any]) -> Problem:
        if given.get("masked") and given.get("preparation") != "prepacked":
            raise ValueError("masked is for the preparation prepacked. Give that, or leave it out.")
        return super().from_fields(given)

    def inputs(self, data: Data) -> dict[str, Any]:
        def values(shape: tuple[int, int]) -> Any:
            def make(random: np.random.Generator) -> Any:
                x = random.standard_normal(shape)
                by_host = self.preparation == "prepacked"
                return quantize.to_tf32(x, nearest=not self.masked) if by_host else x

            return data.made(shape, "f32", make)

        return {"a": values((self.m, self.k)), "b": values((self.k, self.n))}

    def error(self, arrays: Arrays) -> float:
        return tf32_probe_error(arrays["out"], arrays["a"], arrays["b"], self.preparation)


def selftest_problems(device: Device) -> Iterator[Problem]:
    for index, config in enumerate(gemm_configs(device.arch)):
        # The emulator is slow, so there each tile takes one of the layouts.
        for layout in (_LAYOUTS[index % 4],) if device.emulated else _LAYOUTS:
            yield Gemm(264, 328, 200, "bf16" if layout[0] == "c" else "f16", layout, config=config)
    for dtype, layout in zip(("f16", "bf16") * 2, _LAYOUTS):
        yield Gemm(67, 129, 33, dtype, layout)
    fused = Gemm(72, 80, 96, "bf16", batch=3, bias=True)
    for activation in (*ACTIVATIONS, "swiglu"):
        yield fused.replace(activation=activation, residual=activation == "swiglu")
    yield from (Gemm(1, 8, 6144, "bf16"), Gemm(16, 16, 0), Gemm(17, 33, 2048, split_k=5))

    yield Gemm(3, 96, 256, "bf16", bias=True, parts=3, norm="rms")
    yield Gemm(40, 80, 72, activation="swiglu", parts=2, norm="layer")

    ragged = Gemm(45, 136, 288)
    for shorthand in ("tf32", "mxfp8", "mxfp6", "mxfp4", "w4a16"):
        yield ragged.replace(**_SHORTHANDS[shorthand])
    yield from (ragged.replace(dtype=dtype) for dtype in ("f32", "i8"))
    for dtype, scales in zip(FP8, ("block", "tensor", "block", "row")):
        yield ragged.replace(
            dtype=dtype, scales=scales, out_dtype=dtype if scales == "row" else None
        )
    yield PackWeight(70, 133)
    yield GroupedGemm(200, 72, 96, "bf16", bias=True, groups=5)
    yield Contract("akbl,lck->cab", (5, 8, 7, 6), (6, 24, 8))
    has_tf32 = any(atom.input == "tf32" for atom in ArchTarget.from_gfx(device.arch).atoms)
    for side, preparation in product((16, 32), _PREPARATIONS if has_tf32 else ()):
        for masked in (False, True)[: 1 + (preparation == "prepacked")]:
            yield Tf32Probe(side=side, preparation=preparation, masked=masked)
    if not device.emulated:  # enough workgroups to fill a GPU several times
        yield from (Gemm(4096, 4096, 1024, dtype) for dtype in ("bf16", "fp8e4m3"))
