"""What a module's forward does with its one argument, found by running it on no numbers.

Its children only note their calls. The values that it handles allow a few functions, and raise at
any other use, so code that asks for a shape or a type, or that computes anything else, is not read.
"""

import copy
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rocke.torch._accelerate.probes import undecorated

_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__)
_ACTIVATIONS = (functional.silu, functional.gelu, functional.relu, torch.relu, Tensor.relu)
_SETTINGS = (bool, int, float, str, type(None))


class Step(NamedTuple):
    """Its operands are places in the list of steps, where the module's argument is the first."""

    kind: str  # "argument", "child", "function", "product", "first half" or "second half"
    operands: tuple[int, ...] = ()
    what: Any = None  # a child's name, or a function of one tensor


class _Value(Tensor):  # type: ignore[misc]
    steps: list[Step]
    place: int

    @staticmethod
    def of(steps: list[Step], step: Step) -> "_Value":
        value: _Value = Tensor._make_subclass(_Value, torch.empty(0, device="cpu"))
        value.steps, value.place = steps, len(steps)
        steps.append(step)
        return value

    def then(self, kind: str, what: Any = None) -> "_Value":
        return _Value.of(self.steps, Step(kind, (self.place,), what))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, keywords: Any = None) -> Any:
        (x, *rest), keywords = args, keywords or {}
        if function in _PRODUCTS and not keywords:
            return _Value.of(x.steps, Step("product", (x.place, rest[0].place)))
        if function in _ACTIVATIONS and not rest:
            return x.then("function", partial(function, **keywords))
        if function in (torch.chunk, Tensor.chunk) and [*rest, *keywords.values()] == [2, -1]:
            return x.then("first half"), x.then("second half")
        if function is functional.dropout and keywords["p"] == 0:
            return x
        raise NotImplementedError(function)


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that its forward names, other than children. It raises for a complex one."""
    forward = undecorated(type(module).forward)
    found = {}
    for name in set(forward.__code__.co_names) - module._modules.keys() - {"training", "forward"}:
        if name in vars(module):
            each = found[name] = vars(module)[name]
            simple = isinstance(each, _SETTINGS) or each in _ACTIVATIONS
        else:
            each = forward.__globals__.get(name, torch)
            simple = isinstance(each, ModuleType) or callable(each)
            simple = simple and not hasattr(module, name)
        if not simple:
            raise NotImplementedError(name)
    return found


def forward_in_training(twin: nn.Module, x: Tensor) -> Any:
    """Runs a copy of a module, and raises if that keeps anything."""
    twin.training = True
    before = dict(vars(twin))
    result = type(twin).forward(twin, x)
    if any(before.get(name) is not each for name, each in vars(twin).items()):
        raise NotImplementedError("it sets an attribute")
    return result


def steps_of(module: nn.Module) -> list[Step]:
    """In training. The last one is the result. It raises if the forward cannot be read."""
    steps: list[Step] = []
    twin = copy.copy(module)
    twin._modules = {name: partial(_Value.then, kind="child", what=name) for name in twin._modules}
    if forward_in_training(twin, _Value.of(steps, Step("argument"))).place != len(steps) - 1:
        raise NotImplementedError("its last step is not its result")
    return steps
