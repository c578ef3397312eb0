"""What a kernel read from outside itself, so that each call can tell whether that has changed."""

import builtins
import operator
from types import FunctionType, ModuleType
from typing import Any

MISSING = object()


class OuterNames:
    def __init__(self) -> None:
        # Each entry is where a value was read, then the value.
        self._names: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._lists: dict[int, tuple[list[Any], list[Any]]] = {}

    def look_up(self, function: FunctionType, name: str) -> Any:
        """What the name means in the function, or MISSING."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if name in cells:
            try:
                return self.attribute(cells[name], "cell_contents")
            except ValueError:
                return MISSING
        found = self._in_scope(function.__globals__, name)
        return vars(builtins).get(name, MISSING) if found is MISSING else found

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ModuleType) and name in vars(owner):
            return self._in_scope(vars(owner), name)
        found = getattr(owner, name, MISSING)
        self._attributes[id(owner), name] = owner, name, found
        return found

    def items(self, sequence: list[Any]) -> list[Any]:
        return self._lists.setdefault(id(sequence), (sequence, list(sequence)))[1]

    def unchanged(self) -> bool:
        for scope, name, value in self._names.values():
            if scope.get(name, MISSING) is not value:
                return False
        try:
            for owner, name, value in self._attributes.values():
                found = getattr(owner, name)
                if found is not value and not _is_made_anew(found, value):
                    return False
        except (AttributeError, ValueError):
            return False
        return all(
            len(now) == len(then) and all(map(operator.is_, now, then))
            for now, then in self._lists.values()
        )

    def _in_scope(self, scope: dict[str, Any], name: str) -> Any:
        found = scope.get(name, MISSING)
        self._names[id(scope), name] = scope, name, found
        return found


def _is_made_anew(a: Any, b: Any) -> bool:
    """Whether a property gave the same constant as another object."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(x is y or _is_made_anew(x, y) for x, y in zip(a, b))
    return isinstance(a, (int, float, str)) and repr(a) == repr(b)
