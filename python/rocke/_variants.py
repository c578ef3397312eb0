"""Functions that differ only in their first argument, such as sum and mean."""

from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

Rest = ParamSpec("Rest")
Result = TypeVar("Result")


def variant(
    general: Callable[Concatenate[str, Rest], Result], name: str, doc: str
) -> Callable[Rest, Result]:
    """`general` with `name` as its first argument, as a function of that name in its module."""
    function = partial(general, name)
    vars(function).update(__name__=name, __qualname__=name, __doc__=doc)
    function.__module__ = general.__module__
    return function
