"""Methods of a model's class that call other functions than their file's, for that class alone."""

from types import CellType, FunctionType
from typing import Any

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
