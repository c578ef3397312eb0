"""Linear attention by the gated delta rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocke import reference
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.cli.families._problem import Data, OpProblem, flag
from rocke.devices import Device

_TOKENS = ("q", "k", "v", "g", "beta")


@dataclass(frozen=True)
class _Rule(OpProblem):
    batch: int = 2
    heads: int = flag(2, "of q and k")
    value_heads: int = 4
    keys: int = flag(128, "the size of a head of q and k")
    values: int = flag(128, "the size of a head of v")
    dtype: str = flag("bf16", type=flags.dtype_among("f16", "bf16"))

    def tokens(self, data: Data, *leading: int) -> dict[str, Any]:
        gates = (*leading, self.value_heads)
        return {
            "q": data.normal((*leading, self.heads, self.keys), self.dtype),
            "k": data.normal((*leading, self.heads, self.keys), self.dtype),
            "v": data.normal((*gates, self.values), self.dtype),
            "g": data.made(gates, "f32", lambda random: -random.exponential(0.05, gates)),
            "beta": data.made(gates, "f32", lambda random: random.random(gates)),
        }

    def state(self, data: Data) -> Any:
        return data.normal((self.batch, self.value_heads, self.keys, self.values), "f32", 0.1)

    def options(self) -> dict[str, Any]:
        return {"normalize": True}


@dataclass(frozen=True)
class DeltaRule(_Rule):
    """The gated delta rule over whole sequences, from a random state."""

    op = "gated_delta_rule"
    seqlen: int = 128

    def inputs(self, data: Data) -> dict[str, Any]:
        return self.tokens(data, self.batch, self.seqlen) | {"initial_state": self.state(data)}

    def options(self) -> dict[str, Any]:
        return super().options() | {"return_state": True}

    def error(self, arrays: Arrays) -> float:
        tensors = (arrays[name] for name in ("out", "final_state", *_TOKENS))
        first = arrays["initial_state"]
        return reference.gated_delta_rule_error(*tensors, initial_state=first, normalize=True)


@dataclass(frozen=True)
class DeltaStep(_Rule):
    """One token of the gated delta rule, which updates the state."""

    op = "gated_delta_step"

    def inputs(self, data: Data) -> dict[str, Any]:
        return self.tokens(data, self.batch) | {"state": self.first_state(data.has_values)}

    def first_state(self, has_values: bool = True) -> Any:
        """The same each time, since the op overwrites it."""
        return self.state(Data(np.random.default_rng(0) if has_values else None))

    def error(self, arrays: Arrays) -> float:
        tensors = (arrays[name] for name in ("out", "state", *_TOKENS))
        return reference.gated_delta_step_error(*tensors, self.first_state(), normalize=True)


PROBLEMS = (DeltaRule, DeltaStep)


def selftest_problems(device: Device) -> Iterator[OpProblem]:
    yield from (DeltaRule(1, 1, 2, 56, 40, seqlen=70), DeltaStep(3, 1, 2, 56, 40, "f16"))
    if not device.emulated:
        yield from (DeltaRule(seqlen=300), DeltaRule(keys=256, dtype="f16"), DeltaStep(16))
