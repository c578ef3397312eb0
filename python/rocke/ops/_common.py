"""What the wrappers of the ops share."""

from typing import Any, TypedDict

from rocke._arrays import Array
from rocke._invoke import invoke, operation
from rocke._native import Device


class Launch(TypedDict, total=False):
    """Keywords that every op takes."""

    device: str | Device | None  # where host arrays run
    config: str | None  # a kernel configuration in place of the dispatcher's
    codegen: str


def run(op: str, arrays: dict[str, Any], options: dict[str, Any], how: Launch) -> dict[str, Array]:
    if how and (unknown := how.keys() - Launch.__optional_keys__):
        raise TypeError(f"{op} takes no argument {min(unknown)}.")
    return invoke(operation(op), arrays, options, **how)
