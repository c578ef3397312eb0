"""A matrix product: [M, K] by [K, N]."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import numpy as np

from rocke import ops, reference
from rocke._arrays import numpy_dtype, placeholder
from rocke._native import KernelDef
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.devices import Device

_LAYOUTS = ("rc", "rr", "cr", "cc")


@dataclass(frozen=True)
class Gemm:
    m: int
    n: int
    k: int
    dtype: str = "f16"
    layout: str = "rc"
    batch: int = 1
    bias: bool = False
    activation: str | None = None
    config: str | None = None

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}x{self.k}", self.dtype, self.layout]
        words += [f"batch {self.batch}"] * (self.batch != 1) + ["bias"] * self.bias
        return " ".join(words + [word for word in (self.activation, self.config) if word])

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def arrays(self, random: np.random.Generator) -> Arrays:
        def matrix(shape: tuple[int, ...], by_columns: bool) -> Any:
            stored = (*shape[:-2], shape[-1], shape[-2]) if by_columns else shape
            values = random.standard_normal(stored, np.float32).astype(numpy_dtype(self.dtype))
            return values.swapaxes(-1, -2) if by_columns else values

        arrays = self._operands(matrix)
        arrays["out"] = np.full((self.batch, self.m, self.n), np.nan, numpy_dtype(self.dtype))
        return arrays

    def run(self, arrays: Arrays, device: Device) -> None:
        ops.gemm(**arrays, activation=self.activation, config=self.config, device=device)

    def error(self, arrays: Arrays) -> float:
        a, b, bias = arrays["a"], arrays["b"], arrays.get("bias")
        return reference.gemm_error(arrays["out"], a, b, bias=bias, activation=self.activation)

    def explain(self, arrays: Arrays, device: Device) -> tuple[str, str]:
        choice = ops.explain_gemm(
            **arrays, activation=self.activation, config=self.config, device=device
        )
        return choice.kernel.name, choice.explanation

    def kernel(self, arch: str) -> KernelDef:
        arrays = self._operands(lambda shape, by_columns: placeholder(shape, self.dtype, by_columns))
        return ops.explain_gemm(
            **arrays, activation=self.activation, config=self.config, arch=arch
        ).kernel

    def _operands(self, make: Callable[[tuple[int, ...], bool], Any]) -> dict[str, Any]:
        arrays = {
            "a": make((self.batch, self.m, self.k), self.layout[0] == "c"),
            "b": make((self.batch, self.k, self.n), self.layout[1] == "c"),
        }
        return arrays | ({"bias": make((self.n,), False)} if self.bias else {})


def add_flags(parser: argparse.ArgumentParser) -> None:
    for axis in "mnk":
        parser.add_argument(f"-{axis}", type=flags.size, default=512, help="default: 512")
    parser.add_argument("--dtype", type=flags.dtype_among("f16", "bf16"), default="f16")
    parser.add_argument(
        "--layout",
        choices=_LAYOUTS,
        default="rc",
        type=str.lower,
        help="whether a and b are stored by rows or by columns (default: rc)",
    )
    parser.add_argument("--batch", type=flags.size, default=1)
    parser.add_argument("--bias", action="store_true", help="add a row of biases")
    parser.add_argument(
        "--activation", choices=("relu", "gelu", "gelu_tanh", "silu"), type=str.lower
    )
    parser.add_argument("--config", help='in place of the dispatcher\'s: "tile=128x128x32 ..."')


def problem(options: argparse.Namespace) -> Gemm:
    return Gemm(**{field.name: getattr(options, field.name) for field in fields(Gemm)})


def selftest_problems(device: Device) -> Iterator[Gemm]:
    for config, layout in product(ops.gemm_configs(device.arch), _LAYOUTS):
        yield Gemm(264, 328, 200, "bf16" if layout[0] == "c" else "f16", layout, config=config)
    for dtype, layout in zip(("f16", "bf16") * 2, _LAYOUTS):
        yield Gemm(67, 129, 33, dtype, layout)
    fused = Gemm(72, 80, 96, "bf16", batch=3, bias=True)
    for activation in ("relu", "gelu", "gelu_tanh", "silu"):
        yield replace(fused, activation=activation)
    yield from (Gemm(1, 8, 6144, "bf16"), Gemm(16, 16, 0))
    if not device.emulated:  # enough workgroups to fill a GPU several times
        yield Gemm(4096, 4096, 1024, "bf16")
