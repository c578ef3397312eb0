"""Matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from rocke import ops, reference
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.cli.families._problem import Data, OpProblem, flag
from rocke.devices import Device

_LAYOUTS = ("rc", "rr", "cr", "cc")
_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


@dataclass(frozen=True)
class Gemm(OpProblem):
    """A matrix product: [M, K] by [K, N]."""

    op = "gemm"
    m: int = 512
    n: int = 512
    k: int = 512
    dtype: str = flag("f16", type=flags.dtype_among("f16", "bf16"))
    layout: str = flag("rc", "whether a and b are stored by rows or by columns", choices=_LAYOUTS)
    batch: int = 1
    bias: bool = flag(False, "add a row of biases")
    activation: str | None = flag(None, choices=_ACTIVATIONS)

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}x{self.k}", self.dtype, self.layout]
        words += [f"batch {self.batch}"] * (self.batch != 1) + ["bias"] * self.bias
        return " ".join(words + [word for word in (self.activation, self.config) if word])

    def inputs(self, data: Data) -> dict[str, Any]:
        a_by_columns, b_by_columns = (order == "c" for order in self.layout)
        arrays = {
            "a": data.normal((self.batch, self.m, self.k), self.dtype, by_columns=a_by_columns),
            "b": data.normal((self.batch, self.k, self.n), self.dtype, by_columns=b_by_columns),
        }
        return arrays | ({"bias": data.normal((self.n,), self.dtype)} if self.bias else {})

    def options(self) -> dict[str, Any]:
        return {"activation": self.activation}

    def error(self, arrays: Arrays) -> float:
        a, b, bias = arrays["a"], arrays["b"], arrays.get("bias")
        return reference.gemm_error(arrays["out"], a, b, bias=bias, activation=self.activation)


PROBLEMS = (Gemm,)


def selftest_problems(device: Device) -> Iterator[OpProblem]:
    for config, layout in product(ops.gemm_configs(device.arch), _LAYOUTS):
        yield Gemm(264, 328, 200, "bf16" if layout[0] == "c" else "f16", layout, config=config)
    for dtype, layout in zip(("f16", "bf16") * 2, _LAYOUTS):
        yield Gemm(67, 129, 33, dtype, layout)
    fused = Gemm(72, 80, 96, "bf16", batch=3, bias=True)
    for activation in _ACTIVATIONS:
        yield replace(fused, activation=activation)
    yield from (Gemm(1, 8, 6144, "bf16"), Gemm(16, 16, 0))
    if not device.emulated:  # enough workgroups to fill a GPU several times
        yield Gemm(4096, 4096, 1024, "bf16")
