"""What torch.compile does with rocke's own Python. This does not import PyTorch."""

from collections.abc import Callable
from functools import update_wrapper
from sys import modules
from types import NoneType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_WHY = (
    "rocke.lang's kernels run between graphs, and so do rocke.ops with an argument that a graph "
    "cannot hold. To stay in one, pass only tensors, numbers, strings and PyTorch's types, or make "
    "an op with rocke.torch.register_kernel."
)
_disabled: dict[Callable[..., Any], Any] = {}


def hidden_from_dynamo(function: Function, in_graph: Callable[..., Any] | None = None) -> Function:
    """Decorates a function whose code torch.compile must not read.

    It ends its graph and runs the function as it is. Given `in_graph`, and arguments that a graph
    can hold, it instead runs that on fake tensors, and records the ops of PyTorch that it calls.
    """

    def traced(args: Any, keywords: Any) -> Any:
        assert in_graph is not None
        return _hide_none([in_graph(*_restore_none(args), **dict(_restore_none(keywords)))])

    traced.__name__ = function.__name__

    def call(*args: Any, **keywords: Any) -> Any:
        if "torch._dynamo" in modules and modules["torch.compiler"].is_dynamo_compiling():
            if in_graph is not None and _fit_a_graph((*args, *keywords.values())):
                given = _hide_none([args, list(keywords.items())])
                return _restore_none(modules["torch._dynamo"].nonstrict_trace(traced)(*given))[0]
            modules["torch._dynamo"].graph_break(msg=_WHY)
            return untraced(function)(*args, **keywords)
        return function(*args, **keywords)

    # torch.compile keeps a few versions of each code object, and complains when it needs more.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, update_wrapper(call, function))


def _fit_a_graph(value: Any) -> bool:
    if isinstance(value, dict):
        return len(value) > 0 and _fit_a_graph(list(value.items()))
    if isinstance(value, (tuple, list)):
        return all(_fit_a_graph(each) for each in value)
    torch = modules["torch"]
    return isinstance(value, (torch.Tensor, torch.dtype, int, float, str, NoneType))


def _hide_none(value: Any) -> Any:
    """nonstrict_trace neither takes nor gives None. An empty dict stands in, which no op has."""
    return _replaced(value, NoneType, {})


def _restore_none(value: Any) -> Any:
    return _replaced(value, dict, None)


def _replaced(value: Any, kind: type, by: Any) -> Any:
    if isinstance(value, dict) and len(value) > 0:
        return {key: _replaced(each, kind, by) for key, each in value.items()}
    if not isinstance(value, (tuple, list)):
        return by if isinstance(value, kind) and not value else value
    items = [_replaced(each, kind, by) for each in value]
    return items if isinstance(value, list) else tuple(items)


def untraced(function: Function) -> Function:
    """Under torch.compile, even a function that is not traced has those that it calls traced."""
    if "torch._dynamo" not in modules:
        return function
    if function not in _disabled:
        _disabled[function] = modules["torch.compiler"].disable(function)
    return cast(Function, _disabled[function])
