"""Modules and attributes that are made on first use, in ways that a fork cannot catch half done."""

import functools
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from rocke._fork import delay_fork

T = TypeVar("T")


def load(name: str) -> Any:
    """Imports a module. A child forked during the import would wait for its lock for ever."""
    with delay_fork():
        return import_module(name)


def modules_of(package: str) -> dict[str, ModuleType]:
    """Imports each module of a package, so that a new one needs no entry in any list."""
    names = (each.name for each in pkgutil.iter_modules(load(package).__path__))
    return {name: load(f"{package}.{name}") for name in names}


def functions_of(module: ModuleType) -> dict[str, Callable[..., Any]]:
    """The public functions that a module itself defines."""
    kinds = (FunctionType, functools.partial)
    return {
        name: each
        for name, each in vars(module).items()
        if isinstance(each, kinds) and each.__module__ == module.__name__ and name[0] != "_"
    }


def submodules(package: str, *names: str) -> Callable[[str], Any]:
    """A package's __getattr__, which imports one of `names` on first use."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return load(f"{package}.{name}")

    return find


class cached_property(functools.cached_property[T]):
    """Without the lock that, before Python 3.12, all objects of the class share."""

    lock: Any

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
