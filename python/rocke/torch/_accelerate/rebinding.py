"""Methods of a model's class that call other functions than their file's, for that class alone."""

from collections.abc import Iterable
from functools import wraps
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from rocke.torch._accelerate.probes import undecorated


def globals_of(method: Any) -> dict[str, Any]:
    """A copy. Dynamo looks a global up in the module that __name__ names, so that is left out."""
    return {key: each for key, each in undecorated(method).__globals__.items() if key != "__name__"}


def with_globals(function: Any, scope: dict[str, Any]) -> Any:
    """A copy of a function and of its decorators' wrappers, whose own code sees `scope`."""
    cells, members = function.__closure__, dict(vars(function))
    if (inner := members.get("__wrapped__")) is not None:
        if not any(cell.cell_contents is inner for cell in cells):
            raise LookupError(f"{function.__name__} does not show where it keeps what it wraps.")
        members["__wrapped__"] = new = with_globals(inner, scope)
        cells = tuple(CellType(new) if cell.cell_contents is inner else cell for cell in cells)
        scope = function.__globals__
    # Compilers keep their results by code object.
    code = function.__code__.replace()
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    vars(copy).update(members)
    return copy


def until_patched(kind: type, name: str, ours: Any, helpers: Iterable[Any] = ()) -> Any:
    """`ours` is made from a method as it is now, and serves every model of the class.

    So this calls the class's own method once that has been replaced, or a global that it or one of
    its `helpers` names.
    """
    method = getattr(kind, name)
    named = _named_by((method, *helpers))

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def is_current() -> bool:
        same = all(scope.get(key) is each for scope, key, each in named)
        return same and getattr(kind, name) is method

    @wraps(method)
    def either(self: Any, *args: Any, **keywords: Any) -> Any:
        return (ours if is_current() else getattr(kind, name))(self, *args, **keywords)

    return either


def version_of(functions: Iterable[Any]) -> tuple[int, ...]:
    """It changes with them and with any global that they name, which `until_patched` keeps."""
    listed = list(functions)
    return *map(id, listed), *(id(each) for _, _, each in _named_by(listed))


def _named_by(functions: Iterable[Any]) -> list[tuple[dict[str, Any], str, Any]]:
    return [
        (function.__globals__, key, function.__globals__[key])
        for function in map(undecorated, functions)
        for key in sorted(function.__globals__.keys() & _names_in(function.__code__))
    ]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
