"""What the functions of the ops share."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypedDict

import numpy as np

from rocke._dynamo import hidden_from_dynamo
from rocke._invoke import handled_by, invoke, with_outputs
from rocke._lazy import load
from rocke._native import Device
from rocke.devices import warn


class Launch(TypedDict, total=False):
    """Keywords that every op takes."""

    device: str | Device | None  # where host arrays run
    config: str | None  # a kernel configuration in place of the dispatcher's
    codegen: str


LAUNCH = Launch.__optional_keys__


def run(name: str, arguments: dict[str, Any], keywords: frozenset[str] = LAUNCH) -> Any:
    """Runs an op on its function's locals(): its tensors and options by name, and `how`.

    `how` may have any of `keywords`. This gives the op's one result, or a tuple of those that it
    has, in the order of its ports.
    """
    op, outputs = with_outputs(name)
    if not (how := arguments.pop("how")):
        invoke(op, arguments)
    elif keywords.issuperset(how):
        arguments |= how
        device, config = arguments.pop("device", None), arguments.pop("config", None)
        invoke(op, arguments, device, config, arguments.pop("codegen", "llvm"))
    else:
        raise TypeError(f"{name} takes no argument {min(how.keys() - keywords)}.")
    if len(outputs) == 1:
        return arguments.get(outputs[0])
    results = [each for port in outputs if (each := arguments.get(port)) is not None]
    return results[0] if len(results) == 1 else tuple(results)


def is_number(value: object) -> bool:
    """Under torch.compile, a number may be a symbol."""
    return value is not None and (
        isinstance(value, (Real, np.generic)) or type(value).__name__ in ("SymInt", "SymFloat")
    )


def number_or_array(value: Any) -> tuple[Any, Any]:
    """(option, tensor) for an argument that may be either. The other is None."""
    return (value, None) if is_number(value) else (None, value)


def as_signed(value: Any) -> Any:
    """An option is an int64, and an unsigned seed of 64 bits goes there with the same bits."""
    unsigned = isinstance(value, Integral) and 2**63 <= int(value) < 2**64
    return int(value) - 2**64 if unsigned else value


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under torch.compile, the ops that the function runs go into the graph as torch.ops.rocke."""

    def in_graph(*args: Any, **keywords: Any) -> Any:
        try:
            with handled_by(load("rocke.torch._operations").record):
                return function(*args, **keywords)
        except (TypeError, ValueError) as error:
            warn(f"torch.compile met a wrong call: {error}")  # its own error may hide this one
            raise

    return hidden_from_dynamo(function, in_graph)
