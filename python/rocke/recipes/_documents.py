"""Finished kernels and recipes."""

import json
import numbers
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rocke
from rocke._files import as_utf8, replace_file
from rocke.core.lower_llvm import current, lower_kernel_to_llvm
from rocke.recipes import _reader

if TYPE_CHECKING:
    from rocke import _native
    from rocke.lang import Kernel

PathLike = str | os.PathLike[str]


class _Document:
    @property
    def _held(self) -> "_native.Recipe":
        raise NotImplementedError

    def to_cbor(self) -> bytes:
        return self._held.to_cbor()

    def to_json(self) -> str:
        return self._held.to_json()

    def save(self, path: PathLike) -> None:
        """As JSON if the name ends in .json, else as CBOR."""
        as_json = Path(path).suffix.lower() == ".json"
        replace_file(path, self.to_json().encode() if as_json else self.to_cbor())


@dataclass(frozen=True, repr=False)
class FinishedKernel(_Document):
    """A kernel after all passes. Loading and lowering one need no native code."""

    name: str
    arch: str  # empty if it is for any target
    text: str

    @staticmethod
    def of(kernel: "_native.KernelDef") -> "FinishedKernel":
        made = rocke._native.Recipe.of_kernel(current(kernel))
        return FinishedKernel(made.name, made.arch, made.text)

    def __repr__(self) -> str:
        return f"<finished kernel {self.name} for {self.arch or 'any target'}>"

    @property
    def _held(self) -> "_native.Recipe":
        return rocke._native.finished_kernel(self.name, self.arch, self.text)

    def build(self, arch: str | None = None) -> "_native.KernelDef":
        return self._held.build(arch or "")

    def lower(self, arch: str | None = None, llvm_flavor: str | None = None) -> str:
        """Its LLVM IR."""
        return lower_kernel_to_llvm(self.text, arch=arch, llvm_flavor=llvm_flavor)


class Recipe(_Document):
    """What to build and how to launch it, with named integer and string parameters left open."""

    def __init__(self, held: "_native.Recipe") -> None:
        self._recipe = held

    @staticmethod
    def of(
        source: "Kernel[Any] | _native.Plan", root: PathLike | None = None, /, **defaults: Any
    ) -> "Recipe":
        """Of a kernel-language function, or of the main kernel of what rocke.ops.explain gives.

        A function's source files are named from the folder `root`, if one is given, so that the
        recipe is the same from any checkout.
        """
        if isinstance(source, rocke._native.Plan):
            return Recipe(rocke._native.Recipe.of_plan(source)).bind(**defaults)
        if not isinstance(source, rocke.lang.Kernel):
            raise TypeError(
                "a recipe is made of a kernel-language function or a plan, not a "
                f"{type(source).__name__}. Save a KernelDef with FinishedKernel.of."
            )
        current, defaults = source._specialized(defaults)
        program = json.loads(current.program)
        if root is not None:
            folder = as_utf8(os.path.abspath(root))
            for each in program["functions"]:
                each["file"] = os.path.relpath(as_utf8(os.path.abspath(each["file"])), folder)
        return Recipe(rocke._native.Recipe.of_program(json.dumps(program), _arguments(defaults)))

    @staticmethod
    def of_spec(family: str, spec: str, arch: str = "gfx950") -> "Recipe":
        """Of one kernel of a library family. It has no launch plan."""
        return Recipe(rocke._native.Recipe.of_spec(family, spec, arch))

    def __repr__(self) -> str:
        return f"<recipe {self.name} {self.parameters}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.to_cbor(),)

    @property
    def _held(self) -> "_native.Recipe":
        return self._recipe

    @property
    def name(self) -> str:
        return self._recipe.name

    @property
    def parameters(self) -> dict[str, int | str]:
        """Each one's default."""
        return self._recipe.parameters

    def bind(self, /, **defaults: Any) -> "Recipe":
        """The recipe with other defaults."""
        if not all(isinstance(each, (int, str)) for each in defaults.values()):
            defaults = _converted(json.loads(self.to_json()).get("program"), defaults)
        return Recipe(self._recipe.with_arguments(_arguments(defaults)))

    def build(self, /, arch: str | None = None, **parameters: Any) -> "_native.KernelDef":
        """`arch` defaults to the target that the recipe was made for, else gfx950."""
        return self.bind(**parameters)._recipe.build(arch or "")

    def lower(
        self, /, arch: str | None = None, llvm_flavor: str | None = None, **parameters: Any
    ) -> str:
        """Its LLVM IR."""
        return lower_kernel_to_llvm(self.build(arch, **parameters), llvm_flavor=llvm_flavor)


def load(source: PathLike | bytes) -> FinishedKernel | Recipe:
    """From a path, or from a file's bytes, in CBOR or JSON."""
    if not isinstance(source, (bytes, bytearray, memoryview)):
        with Path(source).open("rb") as file:
            source = file.read(_reader.MAX_BYTES + 1)
    try:
        from rocke import _native
    except ImportError as error:
        return FinishedKernel(*_reader.read_finished(bytes(source), str(error)))
    return wrap(_native.Recipe.read(bytes(source)))


def wrap(held: "_native.Recipe") -> FinishedKernel | Recipe:
    return FinishedKernel(held.name, held.arch, held.text) if held.finished else Recipe(held)


def _converted(program: dict[str, Any] | None, given: dict[str, Any]) -> dict[str, Any]:
    """Floats, functions and None as the strings that stand for them in a program."""
    if program is None:
        return given
    from rocke.lang._parameters import constant, python_function

    values = dict(given)
    for declared in program["parameters"]:
        if (name := declared["name"]) not in given:
            continue
        if declared["kind"] == "function" and python_function(given[name]):
            raise TypeError(
                f"a recipe cannot take in a Python function. Give {name} to Recipe.of, or name one "
                f"that the recipe has: {', '.join(declared.get('choices', ())) or 'it has none'}."
            )
        values[name] = constant(declared, given[name])
    return values


def _arguments(given: dict[str, Any]) -> dict[str, int | str]:
    arguments: dict[str, int | str] = {}
    for name, value in given.items():
        if isinstance(value, (str, rocke.lang._types.DType)):
            arguments[name] = value if isinstance(value, str) else value.name
        elif not isinstance(value, numbers.Integral):
            raise TypeError(f"parameter {name} must be an integer or a string, not {value!r}.")
        elif -(2**63) <= int(value) < 2**63:
            arguments[name] = int(value)
        else:
            raise ValueError(f"parameter {name} is {value}, which does not fit in 64 bits.")
    return arguments
