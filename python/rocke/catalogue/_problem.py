"""A problem: the sizes, types and options of one call of an op, from which its data is made."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from rocke._arrays import numpy_dtype, placeholder
from rocke._invoke import Invocation, invoke, operation
from rocke._native import Device, KernelDef, Plan
from rocke.catalogue import _fields

Arrays = Mapping[str, Any]
Kind = TypeVar("Kind", bound="Problem")

# Turns off a field that has no default. It is kept apart from the field's being left out.
_OFF = "none"
# The reader of a field, by the type of its default.
_READERS: dict[type, Any] = {bool: bool, int: _fields.size, float: _fields.finite}
# The type, default and reader of the field for each kind of option.
_OPTIONS: dict[str, tuple[Any, Any, Callable[[Any], Any]]] = {
    "flag": (bool, False, bool),
    "integer": (int | None, None, _fields.integer),
    "real": (float | None, None, _fields.finite),
    "text": (str | None, None, str),
    "integers": (tuple[int, ...] | None, None, _fields.several(_fields.integer)),
    "type": (str | None, None, _fields.dtype_among()),
}


class Data:
    """Makes a problem's inputs: random arrays or, with no generator, tensors with no memory."""

    def __init__(self, random: np.random.Generator | None) -> None:
        self._random = random
        self.has_values = random is not None

    def made(
        self,
        shape: Sequence[int],
        dtype: str,
        make: Callable[[np.random.Generator], Any],
        by_columns: bool = False,
    ) -> Any:
        """An array whose values matter, such as lengths or indices. `make` gives them as stored."""
        if self._random is None:
            return placeholder(shape, dtype, by_columns)
        values = np.ascontiguousarray(make(self._random), numpy_dtype(dtype))
        if by_columns:
            return values.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
        return values.reshape(shape)

    def normal(
        self, shape: Sequence[int], dtype: str, scale: float = 1, by_columns: bool = False
    ) -> Any:
        def make(random: np.random.Generator) -> Any:
            return random.standard_normal(math.prod(shape), np.float32) * scale

        return self.made(shape, dtype, make, by_columns)

    def uniform(
        self, shape: Sequence[int], dtype: str, low: float, high: float, by_columns: bool = False
    ) -> Any:
        count = math.prod(shape)
        return self.made(shape, dtype, lambda random: random.uniform(low, high, count), by_columns)


@dataclass(frozen=True)
class Checked:
    arrays: Arrays
    plan: Plan
    error: float  # as a fraction of what rounding allows

    @property
    def kernel(self) -> str:
        return ", ".join(dict.fromkeys(kernel.name for kernel in self.plan.kernels)) or "none"

    @property
    def passed(self) -> bool:
        return self.error <= 1  # false for NaN


@dataclass(frozen=True)
class Problem:
    """A subclass names its `op`, and gives its fields, inputs() and error().

    It becomes a frozen dataclass, whose fields are the op's flags in the commands. Each option of
    the op is the attribute of that name. Where the class has none, it gets a field for the option.
    """

    op: ClassVar[str]
    config: str | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "a kernel configuration in place of the dispatcher's"},
    )

    if TYPE_CHECKING:

        def __init__(self, *fields: Any, **named: Any) -> None: ...

    def __init_subclass__(cls) -> None:
        types = inspect.get_annotations(cls)
        for name, kind in operation(cls.op).options if "op" in vars(cls) else ():
            if not hasattr(cls, name):
                types[name], default, reader = _OPTIONS[kind]
                about = {"help": "as the op's keyword", "type": reader}
                setattr(cls, name, field(default=default, kw_only=True, metadata=about))
        cls.__annotations__ = types
        dataclass(frozen=True)(cls)

    def inputs(self, data: Data) -> dict[str, Any]:
        """The op's tensors by name, but for the outputs that it makes."""
        raise NotImplementedError

    def error(self, arrays: Arrays) -> float:
        """The worst error in the results among `arrays`, as a fraction of what rounding allows."""
        raise NotImplementedError

    def error_on(self, arrays: Arrays, arch: str | None) -> float:
        """For a problem whose allowance depends on the target. None is the least exact one."""
        return self.error(arrays)

    def options(self) -> dict[str, Any]:
        """Those of the op's options that are not None."""
        values = {name: getattr(self, name) for name, _ in operation(self.op).options}
        return {name: value for name, value in values.items() if value is not None}

    def keywords(self, *unused: str) -> dict[str, Any]:
        """The options for a reference, which finds the result's type in the result."""
        unused += ("out_dtype", "batch_invariant")
        return {k: v for k, v in self.options().items() if k not in unused}

    def arguments(self, arrays: Arrays, *unused: str) -> dict[str, Any]:
        """The keywords and every tensor but `out`, for a reference with the names of the op."""
        return self.keywords(*unused) | {k: arrays[k] for k in arrays if k not in ("out", *unused)}

    def flops_on(self, arrays: Arrays) -> float:
        """The arrays matter to a problem whose work depends on its data."""
        return round(self.replace(config=None).plan("gfx950").flops)

    def shares_used(self, arrays: Arrays) -> dict[str, float]:
        """The share of its bytes that a call reads or writes, for each tensor that has more."""
        return {}

    def __str__(self) -> str:
        changed = [f for f in self.fields() if getattr(self, f.name) != f.default]
        return " ".join(f"{f.name}={getattr(self, f.name)}" for f in changed) or "of default size"

    def replace(self: Kind, **changes: Any) -> Kind:
        return replace(self, **changes)

    def plan(self, arch: str) -> Plan:
        return self._invocation(self.inputs(Data(None)), None).plan(arch)

    def kernel(self, arch: str) -> KernelDef:
        return self.plan(arch).kernel

    def arrays(self, random: np.random.Generator) -> Arrays:
        """The inputs, and outputs that hold what no right result would."""
        arrays = self.inputs(Data(random))
        for name, shape, dtype in self.replace(config=None).plan("gfx950").outputs:
            kind = numpy_dtype(dtype)
            arrays[name] = np.full(shape, np.iinfo(kind).max if kind.kind in "iu" else np.nan, kind)
        return arrays

    def run(self, arrays: Arrays, device: Device, codegen: str = "llvm") -> None:
        invoke(operation(self.op), {**arrays, **self.options()}, device, self.config, codegen)

    def check(self, device: Device, seed: int = 0, codegen: str = "llvm") -> Checked:
        """Runs it on random data, and compares the result with float64."""
        arrays = self.arrays(np.random.default_rng(seed))
        plan = self._invocation(dict(arrays), device).plan()
        self.run(arrays, device, codegen)
        return Checked(arrays, plan, float(self.error_on(arrays, device.arch)))

    def _invocation(self, arrays: dict[str, Any], device: Device | None) -> Invocation:
        return Invocation(operation(self.op), arrays, self.options(), device, self.config, "llvm")

    @classmethod
    def fields(cls) -> list[Field[Any]]:
        return sorted(fields(cls), key=lambda each: each.name == "config")

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Checks some fields' values, and gives them in their usual form. None is left out."""
        known = {each.name: each for each in cls.fields()}
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name not in known:
                raise ValueError(f"{cls.op} has no {name}. It has {', '.join(known)}.")
            if isinstance(known[name].default, bool) and value not in (None, False, True):
                raise ValueError(f"{name} is true or false, not {value!r}.")
            try:
                values |= {} if value is None else {name: read_field(known[name], value)}
            except ValueError as error:
                raise ValueError(f"{name}: {error}.") from None
        return values

    @classmethod
    def from_fields(cls, given: Mapping[str, Any]) -> "Problem":
        """`given` has been read, and has the fields that were asked for and no others."""
        return cls(**{name: None if value == _OFF else value for name, value in given.items()})


def read_field(each: Field[Any], value: Any) -> Any:
    if each.default is None and _fields.word(value) == _OFF:
        return _OFF
    read = each.metadata.get("type", _READERS.get(type(each.default), _fields.word))(value)
    if read not in (choices := each.metadata.get("choices", [read])):
        raise ValueError(f"invalid choice: {value!r} (choose from {', '.join(map(str, choices))})")
    return read
