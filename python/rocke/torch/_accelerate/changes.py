"""The record of the attributes that `accelerate` set, which travels with a copy of the model."""

from collections.abc import Callable
from typing import Any

from torch import nn

from rocke.torch._layers import Forward, Replaced, put_on_rocke, take_off_rocke

_KEY = "_rocke_changes"


class Changes:
    """Those of one call."""

    def __init__(self) -> None:
        self._layers: list[nn.Module] = []
        # An object or a dictionary, a name, and the value that it had if it had one.
        self._attributes: list[tuple[Any, Any, tuple[Any, ...]]] = []
        self._registrations: list[Callable[[], object]] = []

    def replace(self, layer: nn.Module, forward: Forward | type[Replaced]) -> None:
        put_on_rocke(layer, forward)
        self._layers.append(layer)

    def revert(self, layer: nn.Module) -> None:
        take_off_rocke(layer)
        self._layers.remove(layer)

    def set(self, owner: Any, name: Any, value: Any) -> None:
        own = _members(owner)
        self._attributes.append((owner, name, (own[name],) if name in own else ()))
        own[name] = value

    def register(self, function: Callable[[], object]) -> None:
        """Calls it now, and again in any process that loads a pickle of the model."""
        if function not in self._registrations:
            function()
            self._registrations.append(function)

    def attach(self, model: nn.Module) -> None:
        if self._attributes:
            vars(model)[_KEY] = (*vars(model).get(_KEY, ()), self)

    def undo(self, model: nn.Module) -> None:
        while self._layers:
            take_off_rocke(self._layers.pop())
        while self._attributes:
            owner, name, before = self._attributes.pop()
            if before:
                _members(owner)[name] = before[0]
            else:
                _members(owner).pop(name, None)
        if others := tuple(each for each in vars(model).pop(_KEY, ()) if each is not self):
            vars(model)[_KEY] = others

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for function in self._registrations:
            function()


def _members(owner: Any) -> dict[Any, Any]:
    return owner if isinstance(owner, dict) else vars(owner)


def put_forward_aside(layer: nn.Module) -> None:
    """One that a quantiser gave the layer itself would hide that of its class."""
    if "forward" in vars(layer):
        vars(layer)["_rocke_own_forward"] = vars(layer).pop("forward")


def put_forward_back(layer: nn.Module) -> None:
    if "_rocke_own_forward" in vars(layer):
        vars(layer)["forward"] = vars(layer).pop("_rocke_own_forward")


def undo_all(model: nn.Module) -> None:
    for changes in reversed(vars(model).get(_KEY, ())):
        changes.undo(model)
