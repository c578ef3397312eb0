"""Keeping torch.compile out of rocke's own Python, without importing PyTorch."""

from collections.abc import Callable
from functools import update_wrapper
from sys import modules
from types import FunctionType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_WHY = (
    "rocke.ops and rocke.lang's kernels run between graphs. To stay in one, use the ops of "
    "rocke.torch, or make one with rocke.torch.register_kernel."
)
_disabled: dict[Callable[..., Any], Any] = {}


def between_graphs(function: Function) -> Function:
    """Decorates a function that torch.compile must run as it is, after it ends its graph."""

    def call(*args: Any, **keywords: Any) -> Any:
        if "torch._dynamo" in modules and modules["torch.compiler"].is_dynamo_compiling():
            modules["torch._dynamo"].graph_break(msg=_WHY)
            return untraced(function)(*args, **keywords)
        return function(*args, **keywords)

    # torch.compile keeps a few versions of each code object, and complains when it needs more.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, update_wrapper(call, function))


def decorate_functions(namespace: dict[str, Any]) -> None:
    """Applies `between_graphs` to each public function in a package's globals."""
    for name, value in list(namespace.items()):
        if isinstance(value, FunctionType) and not name.startswith("_"):
            namespace[name] = between_graphs(value)
            namespace[name].__module__ = namespace["__name__"]  # where pickle finds it


def untraced(function: Function) -> Function:
    """Under torch.compile, even a function that is not traced has those that it calls traced."""
    if "torch._dynamo" not in modules:
        return function
    if function not in _disabled:
        _disabled[function] = modules["torch.compiler"].disable(function)
    return cast(Function, _disabled[function])
