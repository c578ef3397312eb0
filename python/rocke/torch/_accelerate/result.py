"""What `accelerate` returns."""

import copy
from typing import Any

from torch import nn

from rocke.torch._accelerate.changes import Changes
from rocke.torch._accelerate.table import Table


class Acceleration:
    """What `accelerate` did. Print it for the table. As a context manager it undoes itself.

    In all else it stands for the model, so that `model = accelerate(model)` works.
    """

    __slots__ = ("__dict__", "__weakref__", "_rocke_call", "_rocke_model", "_rocke_table")
    _rocke_call: Changes
    _rocke_model: nn.Module
    _rocke_table: Table

    def __init__(self, model: nn.Module, changes: Changes, table: Table) -> None:
        object.__setattr__(self, "__dict__", vars(model))  # torch.compile reads it directly
        object.__setattr__(self, "_rocke_model", model)
        object.__setattr__(self, "_rocke_call", changes)
        object.__setattr__(self, "_rocke_table", table)

    @property
    def swapped(self) -> dict[str, nn.Module]:
        """By name, the modules that run on rocke in their present mode."""
        return {row.name: row.module for row in self._rocke_table.rows() if row.on_rocke}

    @property
    def kept(self) -> dict[str, str]:
        """By name, the modules that stay on PyTorch, each with its reason."""
        return {row.name: row.detail for row in self._rocke_table.rows() if not row.on_rocke}

    def undo(self) -> None:
        """Takes back what this call changed. What was on rocke before it stays there."""
        self._rocke_call.undo(self._rocke_model)
        object.__setattr__(self, "_rocke_table", Table([], []))

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return str(self._rocke_table)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._rocke_model)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._rocke_model(*args, **keywords)

    @property
    def forward(self) -> Any:
        """torch.compile looks for it in the class."""
        return self._rocke_model.forward

    def __bool__(self) -> bool:
        return bool(self._rocke_model)

    def __len__(self) -> int:
        return len(self._rocke_model)

    def __iter__(self) -> Any:
        return iter(self._rocke_model)

    def __getitem__(self, key: Any) -> Any:
        return self._rocke_model[key]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rocke_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._rocke_model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._rocke_model, name)

    def __copy__(self) -> nn.Module:
        return copy.copy(self._rocke_model)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self._rocke_model, memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return unwrapped, (self._rocke_model,)


def unwrapped(model: Any) -> Any:
    """The model itself, if given what `accelerate` returned."""
    return model._rocke_model if type(model) is Acceleration else model
