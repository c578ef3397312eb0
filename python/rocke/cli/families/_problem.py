"""What the families share: a problem is a dataclass whose fields are its flags."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from rocke._arrays import numpy_dtype, placeholder
from rocke._invoke import Invocation, invoke, operation
from rocke._native import KernelDef, Plan
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.devices import Device

T = TypeVar("T")


def flag(default: T, help: str = "", **more: Any) -> T:
    """A field, and what argparse should know of it. An int is a size, and a bool a switch."""
    return field(default=default, metadata={"help": help, **more})


def flag_name(field: str) -> str:
    return "-" * min(len(field), 2) + field.replace("_", "-")


class Data:
    """Makes a problem's inputs: random arrays or, with no generator, tensors with no memory."""

    def __init__(self, random: np.random.Generator | None) -> None:
        self._random = random
        self.has_values = random is not None

    def normal(
        self, shape: Sequence[int], dtype: str, scale: float = 1, by_columns: bool = False
    ) -> Any:
        if self._random is None:
            return placeholder(shape, dtype, by_columns)
        stored = (*shape[:-2], shape[-1], shape[-2]) if by_columns else shape
        values = np.asarray(self._random.standard_normal(stored, np.float32) * scale)
        values = values.astype(numpy_dtype(dtype))
        return values.swapaxes(-1, -2) if by_columns else values

    def made(
        self, shape: Sequence[int], dtype: str, make: Callable[[np.random.Generator], Any]
    ) -> Any:
        """A dense array whose values matter, such as lengths or indices."""
        if self._random is None:
            return placeholder(shape, dtype)
        return np.ascontiguousarray(make(self._random), numpy_dtype(dtype)).reshape(shape)


@dataclass(frozen=True)
class OpProblem:
    """A subclass names its op, and gives its fields, inputs(), options() and error()."""

    op: ClassVar[str]
    config: str | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "a kernel configuration in place of the dispatcher's"},
    )

    def inputs(self, data: Data) -> dict[str, Any]:
        """The op's tensors by name, but for the outputs that it makes."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        return {}

    def error(self, arrays: Arrays) -> float:
        raise NotImplementedError

    def error_on(self, arrays: Arrays, arch: str) -> float:
        """For a problem whose allowance depends on the target."""
        return self.error(arrays)

    def __str__(self) -> str:
        changed = [f for f in fields(self) if getattr(self, f.name) != f.default]
        return " ".join(f"{f.name}={getattr(self, f.name)}" for f in changed) or "of default size"

    def plan(self, arch: str) -> Plan:
        return self._invocation(self.inputs(Data(None)), None).plan(arch)

    @property
    def flops(self) -> int:
        return round(self._bare().plan("gfx950").flops)

    def flops_on(self, arrays: Arrays) -> float:
        """For a problem whose work depends on its data."""
        return self.flops

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        """The share of its bytes that a call reads or writes, for each tensor that has more."""
        return {}

    def arrays(self, random: np.random.Generator) -> Arrays:
        arrays = self.inputs(Data(random))
        for name, shape, dtype in self._bare().plan("gfx950").outputs:
            kind = numpy_dtype(dtype)
            arrays[name] = np.full(shape, np.iinfo(kind).max if kind.kind in "iu" else np.nan, kind)
        return arrays

    def run(self, arrays: Arrays, device: Device, codegen: str = "llvm") -> None:
        invoke(operation(self.op), dict(arrays), self.options(), device, self.config, codegen)

    def plan_on(self, arrays: Arrays, device: Device) -> Plan:
        return self._invocation(dict(arrays), device).plan()

    def explain(self, arrays: Arrays, device: Device) -> tuple[str, str]:
        plan = self.plan_on(arrays, device)
        return ", ".join(dict.fromkeys(k.name for k in plan.kernels)) or "none", plan.explanation

    def kernel(self, arch: str) -> KernelDef:
        return self.plan(arch).kernel

    def _bare(self) -> "OpProblem":
        return replace(self, config=None)

    def _invocation(self, arrays: dict[str, Any], device: Device | None) -> Invocation:
        return Invocation(operation(self.op), arrays, self.options(), device, self.config, "llvm")

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        for each in sorted(fields(cls), key=lambda f: f.kw_only is True):
            settings: dict[str, Any] = {"default": each.default, **each.metadata}
            if each.default is False:
                settings["action"] = "store_true"
            elif "type" not in settings:
                kinds = {int: flags.size, float: float}
                settings["type"] = kinds.get(type(each.default), str.lower)
            if each.default is not None and each.default is not False:
                settings["help"] = f"{settings.get('help', '')} (default: {each.default})"
            parser.add_argument(flag_name(each.name), **settings)

    @classmethod
    def from_flags(cls, options: argparse.Namespace) -> "OpProblem":
        return cls(**{each.name: getattr(options, each.name) for each in fields(cls)})
