"""Mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocke import reference
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.cli.families._problem import Data, OpProblem, flag
from rocke.devices import Device

_FP8 = ("fp8e4m3", "fp8e4m3fnuz", "bf8e5m2", "bf8e5m2fnuz")


@dataclass(frozen=True)
class _Routing(OpProblem):
    tokens: int = 32
    experts: int = 8
    k: int = flag(2, "experts for each token")

    def ids(self, data: Data) -> Any:
        """Now and then one names no expert."""
        shape = (self.tokens, self.k)
        return data.made(shape, "i32", lambda random: random.integers(-1, self.experts, shape))


@dataclass(frozen=True)
class TopkSoftmax(_Routing):
    """The largest of each row's softmax, and their ids."""

    op = "topk_softmax"
    dtype: str = flag("f32", type=flags.dtype_among("f16", "bf16", "f32"))
    renormalize: bool = False

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"logits": data.normal((self.tokens, self.experts), self.dtype)}

    def options(self) -> dict[str, Any]:
        return {"k": self.k, "renormalize": self.renormalize}

    def error(self, arrays: Arrays) -> float:
        tensors = (arrays[name] for name in ("weights", "ids", "logits"))
        return reference.topk_softmax_error(*tensors, renormalize=self.renormalize)


@dataclass(frozen=True)
class MoeSort(_Routing):
    """A stable sort of the tokens' choices by expert."""

    op = "moe_sort"

    def inputs(self, data: Data) -> dict[str, Any]:
        return {"topk_ids": self.ids(data)}

    def options(self) -> dict[str, Any]:
        return {"experts": self.experts}

    def error(self, arrays: Arrays) -> float:
        results = (arrays[name] for name in ("order", "rows", "sizes"))
        exact = reference.moe_sort(arrays["topk_ids"], self.experts)
        return 0.0 if all(map(np.array_equal, results, exact)) else np.inf


@dataclass(frozen=True)
class FusedMoe(_Routing):
    """A layer of gated experts, with random routing."""

    op = "fused_moe"
    hidden: int = 256
    inner: int = 128
    dtype: str = flag("bf16", type=flags.dtype_among("f16", "bf16"))
    weight_dtype: str | None = flag(None, "with block scales", type=flags.dtype_among(*_FP8))

    def inputs(self, data: Data) -> dict[str, Any]:
        arrays = {
            "x": data.normal((self.tokens, self.hidden), self.dtype),
            "topk_weights": data.normal((self.tokens, self.k), "f32"),
            "topk_ids": self.ids(data),
        }
        sizes = {"gate_up": (2 * self.inner, self.hidden), "down": (self.hidden, self.inner)}
        for name, (rows, columns) in sizes.items():
            shape, scale = (self.experts, rows, columns), max(columns, 1) ** -0.5
            if self.weight_dtype is None:
                arrays[f"w_{name}"] = data.normal(shape, self.dtype, scale)
                continue
            arrays[f"w_{name}"] = data.normal(shape, self.weight_dtype)
            blocks = (self.experts, -(-rows // 128), -(-columns // 128))
            arrays[f"scale_{name}"] = data.normal(blocks, "f32", scale)
        return arrays

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        chosen = len(np.unique(arrays["topk_ids"])) / self.experts
        return {name: chosen for name in arrays if name.startswith(("w_", "scale_"))}

    def error(self, arrays: Arrays) -> float:
        names = ("out", "x", "w_gate_up", "w_down", "topk_weights", "topk_ids")
        scales = {name: arrays.get(name) for name in ("scale_gate_up", "scale_down")}
        # That of the least exact target.
        inexact = reference.product_error("sm_90a", arrays["w_down"], arrays["w_down"])
        return reference.fused_moe_error(*map(arrays.get, names), product_error=inexact, **scales)


PROBLEMS = (TopkSoftmax, MoeSort, FusedMoe)


def selftest_problems(device: Device) -> Iterator[OpProblem]:
    yield from (TopkSoftmax(9, 60, 4, "bf16", True), MoeSort(300, 5, 3))
    yield FusedMoe(20, 3, hidden=72, inner=40, dtype="f16")
    yield FusedMoe(6, 2, hidden=128, weight_dtype="fp8e4m3")
    if not device.emulated:
        yield from (TopkSoftmax(4096, 256, 8), MoeSort(4096, 256, 8), FusedMoe(1))
        yield from (
            FusedMoe(2048, hidden=512, inner=384, weight_dtype=w) for w in (None, *_FP8[:2])
        )
