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
        # An object, a name, and the value that it had if it had one.
        self._attributes: list[tuple[Any, str, tuple[Any, ...]]] = []
        self._registrations: list[Callable[[], object]] = []

    def replace(self, layer: nn.Module, forward: Forward | type[Replaced]) -> None:
        put_on_rocke(layer, forward)
        self._layers.append(layer)

    def set(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner)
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
            vars(owner).pop(name, None)
            vars(owner).update(dict.fromkeys([name], *before) if before else {})
        if others := tuple(each for each in vars(model).pop(_KEY, ()) if each is not self):
            vars(model)[_KEY] = others

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for function in self._registrations:
            function()


def undo_all(model: nn.Module) -> None:
    for changes in reversed(vars(model).get(_KEY, ())):
        changes.undo(model)
