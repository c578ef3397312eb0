"""The Python values that a trace may have read besides a module's numbers and weights.

A LoRA layer keeps its scales in a dictionary, and a hook may read a variable of the user's.
"""

import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from numbers import Number
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, dtype, nn

_DEPTH = 8
# Their functions and objects hold no setting of the user's.
_LIBRARIES = sys.stdlib_module_names | {"rocke", "torch", "transformers"}


def describe(values: Iterable[Any], known: set[int]) -> list[Any]:
    """Changes when these values do, and keeps none alive. The ids in `known` are not entered."""
    found: list[Any] = []
    seen: dict[int, Any] = {}  # it holds each value, so that no later one has the same id
    queue = [(value, 0) for value in values]
    for value, depth in queue:
        if value is None or isinstance(value, (str, bytes, Number)):
            found.append(value)
        elif isinstance(value, Tensor):  # a trace that read it holds it, so its id stays unique
            found += id(value), value.shape, value.dtype, value.device, _address(value)
        elif id(value) in known or isinstance(value, (type, ModuleType, CodeType)):
            found.append(id(value))
        elif depth < _DEPTH and id(value) not in seen:
            seen[id(value)] = value
            queue += ((part, depth + 1) for part in _parts(value))
            found += type(value), len(queue)
        else:
            found.append(type(value))
    return found


def _address(tensor: Tensor) -> int | None:
    plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse
    return tensor.data_ptr() if plain else None


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, (list, tuple, set, frozenset)):
        return value
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        return _read_by(value)
    if isinstance(value, (nn.Module, SimpleNamespace, Namespace)) or _is_users(type(value)):
        return [*getattr(value, "__dict__", {}).values(), type(value).__call__]
    return [str(value)] if isinstance(value, (BuiltinFunctionType, dtype)) else []


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


def _read_by(function: FunctionType) -> list[Any]:
    parts: list[Any] = [function.__code__]
    if _is_users(function):
        parts += function.__defaults__, function.__kwdefaults__
        parts += map(function.__globals__.get, function.__code__.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                parts.append(cell.cell_contents)
    return parts
