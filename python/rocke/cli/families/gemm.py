"""Matrix products."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from rocke import ops, quantize, reference
from rocke._arrays import placeholder
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.cli.families._problem import Data, OpProblem, flag
from rocke.devices import Device

_LAYOUTS = ("rc", "rr", "cr", "cc")
_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh")
_WIDE = ("f16", "bf16", "f32")
FP8 = ("fp8e4m3", "bf8e5m2", "fp8e4m3fnuz", "bf8e5m2fnuz")
_PACKED = ("fp4e2m1", "i4", "u4")
_OPERANDS = (*_WIDE, *FP8, "i8", "fp6e2m3", "fp6e3m2", *_PACKED)
_PREPARATIONS = ("raw", "carrier", "rne", "prepacked", "fp32")
_TF32_TARGETS = ("gfx942", "sm_90a")
_LEAST_EXACT = "sm_90a"  # in sums of 8-bit floats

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


def _dtype(text: str) -> str:
    if (name := flags.bare_dtype(text)) in _SHORTHANDS:
        return name
    return flags.dtype_among(*_OPERANDS, *_SHORTHANDS)(text)


def _uniform(
    data: Data, shape: tuple[int, ...], dtype: str, low: float, high: float, by_columns: bool
) -> Any:
    stored = (*shape[:-2], shape[-1], shape[-2]) if by_columns else shape
    made = data.made(stored, dtype, lambda random: random.uniform(low, high, stored))
    if not isinstance(made, np.ndarray):
        return placeholder(shape, dtype, by_columns)
    return made.swapaxes(-1, -2) if by_columns else made


def _operand(data: Data, shape: tuple[int, ...], dtype: str, by_columns: bool = False) -> Any:
    if dtype == "i8":
        return _uniform(data, shape, dtype, -128, 128, by_columns)
    return data.normal(shape, dtype, by_columns=by_columns)


@dataclass(frozen=True)
class _Product(OpProblem):
    m: int = 512
    n: int = 512
    k: int = 512
    dtype: str = flag("f16", f"a type, or one of {', '.join(_SHORTHANDS)}", type=_dtype)
    layout: str = flag("rc", "whether a and b are stored by rows or by columns", choices=_LAYOUTS)
    b_dtype: str | None = flag(None, "if not a's", type=flags.dtype_among(*_OPERANDS))
    out_dtype: str | None = flag(None, type=flags.dtype_among(*_WIDE, *FP8, "i8", "i32"))
    scales: str | None = flag(None, "what shares a scale", choices=tuple(_BLOCKS))
    tf32: bool = flag(False, "multiply f32 as TF32")
    fast_sums: bool = flag(False, "let Hopper sum 8-bit floats with about 14 bits")
    bias: bool = flag(False, "add a row of biases")
    activation: str | None = flag(None, choices=_ACTIVATIONS)
    residual: bool = flag(False, "add a matrix after the activation")

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> OpProblem:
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
        return super().from_flags(whole)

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
            if dtype not in _PACKED:
                arrays[port] = _operand(data, (*leading[port], *shape), dtype, order == "c")
            elif self.k % 2:
                raise ValueError(f"K is {self.k}, but 4-bit elements come in pairs along it.")
            else:
                pairs = (self.m, self.k // 2) if port == "a" else (self.k // 2, self.n)
                arrays[port] = _uniform(data, (*leading[port], *pairs), "u8", 0, 256, order == "c")
            if block := _BLOCKS.get(self.scales or "", {}).get(port):
                counts = (-(-size // side) if side else 1 for size, side in zip(shape, block))
                table = (*leading[port], *counts)
                kind, along_k = ("e8m0", port == "b") if self.scales == "mx" else ("f32", False)
                arrays[f"scale_{port}"] = _uniform(data, table, kind, 0.1, 1, along_k)
                if port == "b" and dtype == "u4":
                    arrays["zero_b"] = _uniform(data, table, "u8", 0, 16, False)
        added = self.dtype if self.dtype in _WIDE else "f32"
        if self.bias:
            arrays["bias"] = data.normal((*leading["bias"], self.n), added)
        if self.residual:
            columns = self.n // 2 if "glu" in (self.activation or "") else self.n
            arrays["residual"] = data.normal((*leading["a"], self.m, columns), added)
        return arrays

    def meaning(self) -> dict[str, Any]:
        """The options that the reference takes too."""
        options: dict[str, Any] = {"activation": self.activation, "tf32": self.tf32}
        options |= {f"{port}_format": kind for port, kind in self.types.items() if kind in _PACKED}
        for port, block in _BLOCKS.get(self.scales or "", {}).items():
            if all(block):
                options[f"block_{port}"] = block
        return options

    def options(self) -> dict[str, Any]:
        return self.meaning() | {"out_dtype": self.out_dtype, "fast_sums": self.fast_sums}

    def error(self, arrays: Arrays, arch: str = _LEAST_EXACT) -> float:
        inputs = {name: array for name, array in arrays.items() if name != "out"}
        allowed = reference.product_error(arch, arrays["a"], arrays["b"], self.fast_sums)
        return reference.gemm_error(
            arrays["out"], **inputs, **self.meaning(), product_error=allowed
        )

    def error_on(self, arrays: Arrays, arch: str) -> float:
        return self.error(arrays, arch)


@dataclass(frozen=True)
class Gemm(_Product):
    """A matrix product: [M, K] by [K, N]."""

    op = "gemm"
    batch: int = 1
    split_k: int | None = flag(None, "how many workgroups share each sum", type=flags.size)

    def inputs(self, data: Data) -> dict[str, Any]:
        return self.matrices(data, a=(self.batch,), b=(self.batch,), bias=())

    def options(self) -> dict[str, Any]:
        return super().options() | {"split_k": self.split_k}


@dataclass(frozen=True)
class GroupedGemm(_Product):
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


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(flags.size, text.lower().split("x")))


@dataclass(frozen=True)
class Contract(OpProblem):
    """A sum of products of two tensors over named axes, as NumPy's einsum."""

    op = "contract"
    equation: str = flag("bqhd,bkhd->bhqk", type=str)
    a_shape: tuple[int, ...] = flag((2, 128, 4, 64), "such as 2x128x4x64", type=_sizes)
    b_shape: tuple[int, ...] = flag((2, 96, 4, 64), type=_sizes)
    dtype: str = flag("f16", type=flags.dtype_among(*_WIDE, *FP8, "i8"))

    def inputs(self, data: Data) -> dict[str, Any]:
        shapes = {"a": self.a_shape, "b": self.b_shape}
        return {port: _operand(data, shape, self.dtype) for port, shape in shapes.items()}

    def options(self) -> dict[str, Any]:
        return {"equation": self.equation}

    def error(self, arrays: Arrays, arch: str = _LEAST_EXACT) -> float:
        out, a, b = arrays["out"], arrays["a"], arrays["b"]
        allowed = reference.product_error(arch, a, b)
        return reference.contract_error(out, self.equation, a, b, product_error=allowed)

    def error_on(self, arrays: Arrays, arch: str) -> float:
        return self.error(arrays, arch)


@dataclass(frozen=True)
class Tf32Probe(OpProblem):
    """A float32 product on one bare atom, with each way of making its operands TF32."""

    op = "tf32_probe"
    m: int = 32
    n: int = 32
    k: int = 8
    side: int = flag(16, "of the atom", choices=(16, 32))
    preparation: str = flag("raw", choices=_PREPARATIONS)
    masked: bool = flag(False, "for prepacked: the host cuts off bits, and does not round")

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> OpProblem:
        if given.get("masked") and given.get("preparation") != "prepacked":
            raise ValueError("masked is for the preparation prepacked. Give that, or leave it out.")
        return super().from_flags(given)

    def inputs(self, data: Data) -> dict[str, Any]:
        def values(shape: tuple[int, int]) -> Any:
            def make(random: np.random.Generator) -> Any:
                x = random.standard_normal(shape)
                by_host = self.preparation == "prepacked"
                return quantize.to_tf32(x, nearest=not self.masked) if by_host else x

            return data.made(shape, "f32", make)

        return {"a": values((self.m, self.k)), "b": values((self.k, self.n))}

    def options(self) -> dict[str, Any]:
        return {"side": self.side, "preparation": self.preparation}

    def error(self, arrays: Arrays) -> float:
        return reference.tf32_probe_error(arrays["out"], arrays["a"], arrays["b"], self.preparation)


PROBLEMS = (Gemm, GroupedGemm, Contract, Tf32Probe)


def selftest_problems(device: Device) -> Iterator[OpProblem]:
    for index, config in enumerate(ops.gemm_configs(device.arch)):
        # The emulator is slow, so there each tile takes one of the layouts.
        for layout in (_LAYOUTS[index % 4],) if device.emulated else _LAYOUTS:
            yield Gemm(264, 328, 200, "bf16" if layout[0] == "c" else "f16", layout, config=config)
    for dtype, layout in zip(("f16", "bf16") * 2, _LAYOUTS):
        yield Gemm(67, 129, 33, dtype, layout)
    fused = Gemm(72, 80, 96, "bf16", batch=3, bias=True)
    for activation in _ACTIVATIONS[:5]:
        yield replace(fused, activation=activation, residual=activation == "swiglu")
    yield from (Gemm(1, 8, 6144, "bf16"), Gemm(16, 16, 0), Gemm(17, 33, 2048, split_k=5))

    ragged = Gemm(45, 136, 288)
    for shorthand in ("tf32", "mxfp8", "mxfp6", "mxfp4", "w4a16"):
        yield replace(ragged, **_SHORTHANDS[shorthand])
    yield from (replace(ragged, dtype=dtype) for dtype in ("f32", "i8"))
    for dtype, scales in zip(FP8, ("block", "tensor", "block", "row")):
        yield replace(
            ragged, dtype=dtype, scales=scales, out_dtype=dtype if scales == "row" else None
        )
    yield GroupedGemm(200, 72, 96, "bf16", bias=True, groups=5)
    yield Contract("akbl,lck->cab", (5, 8, 7, 6), (6, 24, 8))
    for side, preparation in product((16, 32), _PREPARATIONS * (device.arch in _TF32_TARGETS)):
        for masked in (False, True)[: 1 + (preparation == "prepacked")]:
            yield Tf32Probe(side=side, preparation=preparation, masked=masked)
    if not device.emulated:  # enough workgroups to fill a GPU several times
        yield from (Gemm(4096, 4096, 1024, dtype) for dtype in ("bf16", "fp8e4m3"))
