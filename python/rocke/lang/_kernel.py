"""The decorator, and calling what it gives."""

import inspect
import json
import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial, update_wrapper
from types import FunctionType
from typing import Any, Generic, ParamSpec, Protocol, overload

import numpy as np

from rocke import _native, devices
from rocke._dynamo import hidden_from_dynamo
from rocke._invoke import Invocation, invoke
from rocke._lazy import cached_property
from rocke._native import Device, KernelDef, Operation
from rocke.lang import _parameters, _printing, _types
from rocke.lang._outer import OuterNames
from rocke.lang._parameters import Declared, constant, python_function
from rocke.lang._source import definition_of
from rocke.lang._translate import Functions

_REVISION = 2
# That a kernel keeps, for the values that its outer names and function parameters have had.
_MOST_PROGRAMS = 64

P = ParamSpec("P")
Config = str | Mapping[str, Any] | None
# Python functions that a call gives, with the names of their parameters.
_Given = tuple[tuple[str, FunctionType], ...]


@dataclass(frozen=True)
class _Translation:
    program: str
    native: _native.Program
    outer_names: OuterNames
    names: dict[tuple[str, FunctionType], str]  # of the functions that each parameter can be
    epilogues: dict[int, str] = field(default_factory=dict)


class Kernel(Generic[P]):
    """A Python function as a GPU kernel. Calling it with arrays compiles, caches and launches.

    A name from outside it counts as a constant. When one changes, the kernel is compiled again.
    """

    def __init__(
        self, function: Callable[P, object], configs: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a kernel is made from a Python function, not {function!r}.")
        update_wrapper(self, function)
        self._rocke_function: FunctionType = function
        self._place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        self._signature = inspect.signature(function)
        self._names = tuple(self._signature.parameters)
        self._configs = _parameters.completed_configs(configs, self._signature, self._place)
        # The engine says what is missing, since it knows which constants the configs set.
        self._bind = self._signature.bind_partial if self._configs else self._signature.bind
        self._translations: dict[_Given, _Translation] = {}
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
    def configs(self) -> list[dict[str, Any]]:
        """Its candidates for tuning. Each names every constant that any of them sets."""
        return [dict(each) for each in self._configs]

    @property
    def program(self) -> str:
        """The function as JSON, which the engine replays with no Python."""
        return self._current().program

    @property
    def operation(self) -> Operation:
        """The engine's op for it."""
        return self._current().native.operation

    def _current(self, given: _Given = ()) -> _Translation:
        found = self._translations.get(given)
        if found is None or not found.outer_names.unchanged():
            if len(self._translations) >= _MOST_PROGRAMS:
                self._translations.clear()
            with _showing_source():
                found = self._translations[given] = self._translate(given)
        return found

    def _translate(self, given: _Given) -> _Translation:
        function = self._rocke_function
        translated = Functions(function)
        functions = translated.entries
        # Arguments reach the engine as integers, so the program begins with `name = bool(name)`.
        _, at, _, _, body = functions[0]["code"]
        for name in self._flags:
            truth = ["call", at, None, ["builtin", at, "bool"], ["name", at, name]]
            body.insert(3, ["assign", at, None, ["name", at, name], truth])

        declared = {name: dict(each) for name, each in self._declared.items()}
        names: dict[tuple[str, FunctionType], str] = {}

        def named(name: str, value: Any) -> Any:
            """A Python function joins the program, as a choice of that parameter."""
            own = python_function(value) if name in self._functions else None
            if own and (name, own) not in names:
                choices = declared[name].setdefault("choices", {})
                names[name, own] = _parameters.name_for(own, choices)
                choices[names[name, own]] = translated.index(own)
            return names[name, own] if own else value

        for name in self._functions:
            default = self._signature.parameters[name].default
            if default is not inspect.Parameter.empty:
                declared[name]["default"] = constant(declared[name], named(name, default))
        configs = [
            _parameters.config_of({k: named(k, v) for k, v in each.items()}, declared, self._place)
            for each in self._configs
        ]
        for name, value in given:
            named(name, value)
        whole = {"name": function.__name__, "revision": _REVISION}
        whole |= {"parameters": list(declared.values()), "functions": functions}
        whole |= {"configs": configs} if configs else {}
        program = json.dumps(whole, separators=(",", ":"))
        return _Translation(program, self._compiled(program), translated.outer_names, names)

    def _specialized(self, arguments: Mapping[str, Any]) -> tuple[_Translation, dict[str, Any]]:
        """The program that has these arguments' functions, and them as the engine takes them."""
        values = dict(arguments)
        given: _Given = ()
        for name in self._functions:
            if own := python_function(values.get(name)):
                given += ((name, own),)
        current = self._current(given)
        for pair in given:
            values[pair[0]] = current.names[pair]
        for name in self._converted:
            if name in values:
                values[name] = constant(self._declared[name], values[name])
        return current, values

    # Python's typing cannot add keywords to a function's own, so a call with one of the launch's
    # keywords has its other arguments checked only when it runs.
    @overload
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> None: ...
    @overload
    def __call__(
        self, /, *args: Any, device: str | Device | None, config: Config = ..., codegen: str = ...,
        **kwargs: Any,
    ) -> None: ...  # fmt: skip
    @overload
    def __call__(
        self, /, *args: Any, config: Config, codegen: str = ..., **kwargs: Any
    ) -> None: ...
    @overload
    def __call__(self, /, *args: Any, codegen: str, **kwargs: Any) -> None: ...

    @hidden_from_dynamo
    def __call__(
        self,
        /,
        *args: Any,
        device: Any = None,
        config: Any = None,
        codegen: Any = "llvm",
        **kwargs: Any,
    ) -> None:
        if len(args) != len(self._names) or kwargs:
            bound = self._bind(*args, **kwargs).arguments
        else:
            bound = dict(zip(self._names, args))
        arrays = {name: bound.pop(name, None) for name in self._tensors}
        if config is not None and isinstance(config, Mapping):
            bound, config = self._constants_in(config) | bound, None
        current, options = self._specialized(self._scalar_defaults | bound)
        native = current.native
        try:
            if native.prints:
                call = Invocation(native.operation, arrays, options, device, config, codegen)
                _run_and_print(native, call)
            else:
                invoke(native.operation, arrays | options, device, config, codegen)
        except (TypeError, ValueError) as error:
            _show_source(error)
            raise

    def build(self, arch: str = "gfx950", **constants: Any) -> KernelDef:
        """The kernel for dense, aligned tensors as annotated, and without the optional ones.

        For other tensors, see rocke.ops.explain.
        """
        current, values = self._specialized(constants)
        with _showing_source():
            return current.native.build(arch, values)

    def as_epilogue(self, operands: int) -> str:
        """The function of one element, in the form that rocke.ops.gemm inlines."""
        current = self._current()
        if operands not in current.epilogues:
            with _showing_source():
                current.epilogues[operands] = current.native.epilogue(operands)
        return current.epilogues[operands]

    def _constants_in(self, config: Mapping[str, Any]) -> dict[str, Any]:
        constants = self._of_kind("integer", "real", "string", "function")
        for name in config:
            if name not in constants:
                raise TypeError(
                    f"{self._place}: config sets {name}, but the kernel's constants are: "
                    f"{', '.join(constants) or 'none'}."
                )
        return dict(config)

    @cached_property
    def _annotated(self) -> list[tuple[inspect.Parameter, Any]]:
        annotations = inspect.get_annotations(self._rocke_function, eval_str=True)
        parameters = self._signature.parameters.values()
        return [(each, annotations.get(each.name, _types.Tensor)) for each in parameters]

    @cached_property
    def _declared(self) -> dict[str, Declared]:
        return {p.name: _parameters.declare(p, kind, self._place) for p, kind in self._annotated}

    def _of_kind(self, *kinds: str) -> list[str]:
        return [name for name, each in self._declared.items() if each["kind"] in kinds]

    @cached_property
    def _flags(self) -> list[str]:
        return [p.name for p, kind in self._annotated if _parameters.is_flag(p, kind)]

    @cached_property
    def _tensors(self) -> list[str]:
        return self._of_kind("tensor")

    @cached_property
    def _functions(self) -> list[str]:
        return self._of_kind("function")

    @cached_property
    def _converted(self) -> list[str]:
        optional = [name for name, each in self._declared.items() if "optional" in each]
        return self._of_kind("real", "string", "function") + optional

    @cached_property
    def _scalar_defaults(self) -> dict[str, Any]:
        parameters = (self._signature.parameters[name] for name in self._of_kind("scalar"))
        return {p.name: p.default for p in parameters if p.default is not p.empty}


def _run_and_print(native: _native.Program, call: Invocation) -> None:
    arrays = {name: array for name, array in call.arrays.items() if array is not None}
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        devices.warn("a kernel prints only when it is called with NumPy arrays.")
    else:
        arrays["print_log"] = np.zeros(_printing.LOG_WORDS, np.int32)
    try:
        invoke(call.operation, arrays | call.options, call.device, call.config, call.codegen)
    finally:  # what it printed before a fault is what the author most wants to see
        if (log := arrays.get("print_log")) is not None and log[0] > 0:
            plan = call.plan()
            print(_printing.text_of(log, native.formats(plan.arch, plan.specs[0][1])))


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, object], /) -> Kernel[P]: ...


@overload
def kernel(
    function: Callable[P, object], *, configs: Iterable[Mapping[str, Any]] = ()
) -> Kernel[P]: ...
@overload
def kernel(*, configs: Iterable[Mapping[str, Any]] = ()) -> _Decorator: ...
def kernel(
    function: Callable[..., object] | None = None, *, configs: Iterable[Mapping[str, Any]] = ()
) -> Any:
    """Makes a function a kernel. Its parameters are tensors, unless annotated otherwise.

    `configs` are its candidates for `rocke.tune`, each a dict of values for Const parameters. A
    call takes the one that tuning found fastest for it, and else the first that builds.
    """
    return partial(Kernel, configs=configs) if function is None else Kernel(function, configs)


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
