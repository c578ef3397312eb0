"""The decorator, and calling what it gives."""

import inspect
import json
import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, update_wrapper
from types import FunctionType
from typing import Annotated, Any, get_args, get_origin

import numpy as np

from rocke import _native, devices
from rocke._dynamo import hidden_from_dynamo
from rocke._invoke import Invocation, invoke
from rocke._lazy import cached_property
from rocke._native import Device, KernelDef
from rocke.lang import _printing, _types
from rocke.lang._outer import OuterNames
from rocke.lang._source import definition_of
from rocke.lang._translate import Functions, type_name

_RESERVED = ("device", "codegen", "config", "arch")
_SCALARS = {int: "i32", float: "f32", bool: "i1"}
_REVISION = 2
_MOST_PROGRAMS = 16  # that a kernel keeps, for the values that its outer names have had


@dataclass(frozen=True)
class _Translation:
    program: str
    native: _native.Program
    outer_names: OuterNames
    epilogues: dict[int, str] = field(default_factory=dict)


class Kernel:
    """A Python function as a GPU kernel. Calling it with arrays compiles, caches and launches.

    A name from outside it counts as a constant. When one changes, the kernel is compiled again.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a kernel is made from a Python function, not {function!r}.")
        update_wrapper(self, function)
        self._rocke_function = function
        self._signature = inspect.signature(function)
        self._names = tuple(self._signature.parameters)
        self._latest: _Translation | None = None
        self._compiled = lru_cache(_MOST_PROGRAMS)(_native.Program)
        # The file may be edited before the first call.
        with suppress(ValueError):
            definition_of(function.__code__)

    def __repr__(self) -> str:
        return f"<kernel {self._rocke_function.__name__}>"

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return self._rocke_function.__qualname__

    @property
    def program(self) -> str:
        """The function as JSON, which the engine replays with no Python."""
        return self._current().program

    @property
    def _native(self) -> _native.Program:
        return self._current().native

    def _current(self) -> "_Translation":
        latest = self._latest
        if latest is None or not latest.outer_names.unchanged():
            latest = self._latest = self._translate()
        return latest

    def _translate(self) -> "_Translation":
        function = self._rocke_function
        with _showing_source():
            translated = Functions(function)
        functions = translated.entries
        # Arguments reach the engine as integers, so the program begins with `name = bool(name)`.
        _, at, _, _, body = functions[0]["code"]
        for name in self._flags:
            truth = ["call", at, None, ["builtin", at, "bool"], ["name", at, name]]
            body.insert(3, ["assign", at, None, ["name", at, name], truth])
        head = {"name": function.__name__, "revision": _REVISION, "parameters": self._parameters}
        program = json.dumps(head | {"functions": functions}, separators=(",", ":"))
        return _Translation(program, self._compiled(program), translated.outer_names)

    @hidden_from_dynamo
    def __call__(
        self,
        /,
        *args: Any,
        device: str | Device | None = None,
        config: str | None = None,
        codegen: str = "llvm",
        **kwargs: Any,
    ) -> None:
        if len(args) != len(self._names) or kwargs:
            bound = self._signature.bind(*args, **kwargs).arguments
        else:
            bound = dict(zip(self._names, args))
        arrays = {name: bound.pop(name, None) for name in self._tensors}
        options = self._scalar_defaults | {name: _plain(value) for name, value in bound.items()}
        native = self._native
        call = Invocation(native.operation, arrays, options, device, config, codegen)
        try:
            if native.prints:
                self._run_and_print(call)
            else:
                invoke(call.operation, arrays | options, device, config, codegen)
        except (TypeError, ValueError) as error:
            _show_source(error)
            raise

    def build(self, arch: str = "gfx950", **constants: Any) -> KernelDef:
        """The kernel for dense, aligned tensors as annotated. For others, see rocke.ops.explain."""
        with _showing_source():
            return self._native.build(arch, {k: _plain(v) for k, v in constants.items()})

    def as_epilogue(self, operands: int) -> str:
        """The function of one element, in the form that rocke.ops.gemm inlines."""
        current = self._current()
        if operands not in current.epilogues:
            with _showing_source():
                current.epilogues[operands] = current.native.epilogue(operands)
        return current.epilogues[operands]

    @cached_property
    def _parameters(self) -> list[dict[str, Any]]:
        function = self._rocke_function
        annotations = inspect.get_annotations(function, eval_str=True)
        place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        return [
            _declare(parameter, annotations.get(name, _types.Tensor), place)
            for name, parameter in self._signature.parameters.items()
        ]

    @cached_property
    def _flags(self) -> list[str]:
        annotations = inspect.get_annotations(self._rocke_function, eval_str=True)
        return [
            name
            for name, parameter in self._signature.parameters.items()
            if annotations.get(name) == _types.Const[bool]
            or (annotations.get(name) is _types.Const and isinstance(parameter.default, bool))
        ]

    @cached_property
    def _tensors(self) -> list[str]:
        return [each["name"] for each in self._parameters if each["kind"] == "tensor"]

    @cached_property
    def _scalar_defaults(self) -> dict[str, Any]:
        names = (each["name"] for each in self._parameters if each["kind"] == "scalar")
        parameters = (self._signature.parameters[name] for name in names)
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    def _run_and_print(self, call: Invocation) -> None:
        arrays = dict(call.arrays)
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            devices.warn("a kernel prints only when it is called with NumPy arrays.")
        else:
            arrays["print_log"] = np.zeros(_printing.LOG_WORDS, np.int32)
        try:
            invoke(call.operation, arrays | call.options, call.device, call.config, call.codegen)
        finally:  # what it printed before a fault is what the author most wants to see
            if (log := arrays.get("print_log")) is not None and log[0] > 0:
                plan = call.plan()
                print(_printing.text_of(log, self._native.formats(plan.arch, plan.specs[0][1])))


def kernel(function: Callable[..., Any]) -> Kernel:
    """Makes a function a kernel. Its parameters are tensors, unless annotated otherwise."""
    return Kernel(function)


def _plain(value: Any) -> Any:
    return value.name if isinstance(value, _types.DType) else value


def _declare(parameter: inspect.Parameter, annotation: Any, place: str) -> dict[str, Any]:
    name = parameter.name
    if name in _RESERVED:
        raise ValueError(f"{place}: a parameter cannot be named {name}, which the launch takes.")
    if annotation is _types.Tensor:
        annotation = _types.TensorType()
    if isinstance(annotation, _types.TensorType):
        details = {
            "dtype": annotation.dtype and type_name(annotation.dtype),
            "rank": annotation.rank,
        }
        return {"name": name, "kind": "tensor"} | {
            k: v for k, v in details.items() if v is not None
        }
    if isinstance(annotation, _types.DType) or annotation in _SCALARS:
        dtype = _SCALARS.get(annotation, str(annotation))
        scalar: dict[str, Any] = {"name": name, "kind": "scalar", "dtype": dtype}
        return scalar | {"python": True} if annotation is float else scalar
    if get_origin(annotation) is Annotated and _types.COMPILE_TIME in get_args(annotation):
        default, kind = _plain(parameter.default), get_args(annotation)[0]
        is_text = kind in (str, _types.DType) or (
            annotation is _types.Const and isinstance(default, str)
        )
        declared = {"name": name, "kind": "string" if is_text else "integer"}
        if is_text or kind in (int, bool) or annotation is _types.Const:
            if default is parameter.empty:
                return declared
            if isinstance(default, str if is_text else int):
                return declared | {"default": default if is_text else int(default)}
    raise TypeError(
        f"{place}: {name} must be a Tensor, a scalar (int, float, bool, i64 or f64), or a "
        "Const[int], Const[bool] or Const[str] with a default of that kind."
    )


def _show_source(error: Exception) -> None:
    """Adds the author's line to a message that names it."""
    message = str(error)
    found = re.match(r"(?:\w+: )?(.+?):(\d+): ", message)
    if found and (line := linecache.getline(found[1], int(found[2])).strip()):
        if f"\n    {line}" in message:
            return
        first, *callers = message.split("\n")
        error.args = ("\n".join([first, f"    {line}", *callers]),)


@contextmanager
def _showing_source() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        _show_source(error)
        raise
