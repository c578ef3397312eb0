"""What the families share: a problem is a dataclass whose fields are its flags."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from numbers import Number
from typing import Any, ClassVar, TypeVar

import numpy as np

from rocke._arrays import dtype_name, numpy_dtype, placeholder
from rocke._invoke import Invocation, invoke, operation
from rocke._native import KernelDef, Plan
from rocke.cli import flags
from rocke.cli.families import Arrays
from rocke.devices import Device

T = TypeVar("T")

# For a flag that has no default. It is kept apart from the flag's being left out.
_NONE = "none"


def flag(default: T, help: str = "", **more: Any) -> T:
    """A field with its help, `type` and `choices`. An int is a size, and a bool a switch."""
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
        """Only those that the user gives appear among the options."""
        for each in sorted(fields(cls), key=lambda f: f.kw_only is True):
            settings: dict[str, Any] = {"help": each.metadata.get("help", "")}
            if each.default is False:
                settings["action"] = "store_true"
            else:
                settings["type"] = partial(_read, each)
            if choices := each.metadata.get("choices"):
                settings["metavar"] = f"{{{','.join(map(str, choices))}}}"
            if each.default is not None and each.default is not False:
                settings["help"] += f" (default: {_as_typed(each.default)})"
            parser.add_argument(flag_name(each.name), default=argparse.SUPPRESS, **settings)

    @classmethod
    def parse(cls, name: str, value: Any) -> Any:
        """One flag's value, from Python or from a table, as the command line would give it."""
        known = {each.name: each for each in sorted(fields(cls), key=lambda f: f.kw_only is True)}
        if name not in known:
            raise ValueError(f"{cls.op} has no {name}. It has {', '.join(known)}.")
        if value is None:
            return None
        if known[name].default is False:
            if value not in (False, True):
                raise ValueError(f"{name} is true or false, not {value!r}.")
            return bool(value)
        try:
            return _read(known[name], _as_typed(value))
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"argument {flag_name(name)}: {error}") from None

    @classmethod
    def parse_all(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """None leaves a flag out."""
        parsed = {name: cls.parse(name, value) for name, value in given.items()}
        return {name: value for name, value in parsed.items() if value is not None}

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> "OpProblem":
        """`given` has the flags that were asked for, and no others."""
        return cls(**{name: None if value == _NONE else value for name, value in given.items()})


def _read(each: Field[Any], text: str) -> Any:
    if each.default is None and text.lower() == _NONE:
        return _NONE
    usual: dict[type, Any] = {int: flags.size, float: flags.real}
    value = each.metadata.get("type", usual.get(type(each.default), str.lower))(text)
    if value not in (choices := each.metadata.get("choices", [value])):
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r} (choose from {', '.join(map(str, choices))})"
        )
    return value


def _as_typed(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return "x".join(map(_as_typed, value))
    if isinstance(value, (float, np.floating)) and float(value).is_integer():
        return str(int(value))  # a data frame's row holds its sizes so
    return str(value) if isinstance(value, (str, Number)) else dtype_name(value)
