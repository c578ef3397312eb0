"""Modules and attributes that are made on first use, in ways that a fork cannot catch half done."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any, TypeVar

from rocke._fork import delay_fork

T = TypeVar("T")


def load(name: str) -> Any:
    """Imports a module. A child forked during the import would wait for its lock for ever."""
    with delay_fork():
        return import_module(name)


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
