"""Two linear layers with an activation or a gate between them, in training.

`rocke.torch.mlp` keeps less for the backward pass, and has no kernel for the activation alone. It
calls none of the children that it stands for, so each call checks that nobody would notice.
"""

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rocke.torch._accelerate.changes import Changes
from rocke.torch._accelerate.dataflow import Step, forward_in_training, settings_of, steps_of
from rocke.torch._accelerate.probes import attempt, probing
from rocke.torch._accelerate.table import Row
from rocke.torch._layers import (
    FLOATS,
    ForTraining,
    Replaced,
    Swapped,
    is_hooked,
    is_plain,
    obstacle,
    same_gradients,
)
from rocke.torch._library import autocasting
from rocke.torch._mlp import GATES, mlp

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
}


class Plan(NamedTuple):
    """Children are given by name."""

    linear: tuple[str, ...]  # up, down and any gate
    activation: str
    after: tuple[str, ...]  # these are called as they are, such as a dropout
    skipped: dict[str, tuple[nn.Module, type]]  # each child that is not called, and its class
    settings: dict[str, Any]  # the attributes that the module's forward reads
    children: tuple[str, ...]


class MLP(ForTraining):
    @classmethod
    def _rocke_members(cls, original: Any) -> dict[str, Any]:
        @wraps(original.forward)
        def forward(self: Any, *args: Any, **keywords: Any) -> Any:
            if self.training and len(args) == 1 and not keywords:
                plan = getattr(self, "_rocke_mlp", None)
                if (
                    plan is not None
                    and _hindrance(self, plan) is None
                    and _takes(self, plan, *args)
                ):
                    return _run(self, plan, args[0])
            return original.forward(self, *args, **keywords)

        return {"forward": forward}


def _kind_of(child: Any) -> Any:
    return child._rocke_original if isinstance(child, Swapped) else type(child)


def _hindrance(module: Any, plan: Plan) -> str | None:
    if tuple(module._modules) != plan.children:
        return "it has other children now"
    for name, value in plan.settings.items():
        if getattr(module, name) != value:
            return f"its {name} has changed"
    for name, (known, kind) in plan.skipped.items():
        child = module._modules[name]
        if child is not known or _kind_of(child) is not kind:
            return f"its {name} has been replaced"
        if is_hooked(child):
            return f"its {name} has a hook"
        if kind is nn.Dropout and child.p > 0:
            return "it has dropout before its second product"
        if name in plan.linear and not (is_plain(child.weight) and child.weight.dtype in FLOATS):
            return f"its {name} has no plain weight"
    return None


def _takes(module: Any, plan: Plan, x: Any) -> bool:
    if not (isinstance(x, Tensor) and is_plain(x) and x.dtype in FLOATS and x.ndim > 0):
        return False
    if x.is_nested or x.layout is not torch.strided:
        return False
    return autocasting(x) or all(module._modules[n].weight.dtype == x.dtype for n in plan.linear)


def _run(module: Any, plan: Plan, x: Tensor) -> Any:
    given = {}
    for role, name in zip(("up", "down", "gate"), plan.linear):
        layer = module._modules[name]
        given[role] = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
        given[f"{role}_bias"] = layer.bias
    out = mlp(x, **given, activation=plan.activation)
    for name in plan.after:
        out = module._modules[name](out)
    return out


def _is_linear(layer: Any) -> bool:
    kind = _kind_of(layer)
    theirs = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    return (theirs or kind.forward is nn.Linear.forward) and obstacle(layer) is None


def _activation_of(function: Any) -> str | None:
    """Of a module or a function. Its probe reaches far, so that a limit would show."""
    with probing() as random:
        x = random(4, 256).double() * torch.tensor([[1], [4], [100], [1e6]])
        if isinstance(function, nn.Module):
            if function.state_dict() or function._modules:
                return None
            function = partial(forward_in_training, copy.copy(function))
        given = function(x.clone())
        for key, known in _ACTIVATIONS.items():
            if given.shape == x.shape and torch.allclose(given, known(x), 1e-6, 1e-6):
                return key if same_gradients(function, known, x[:2]) else None
    return None


def _plan_of(module: Any) -> Plan | None:
    """It may raise where the module is no MLP."""
    settings, steps, children = settings_of(module), steps_of(module), module._modules
    linear = [
        i
        for i, step in enumerate(steps)
        if step.kind == "child" and _is_linear(children[step.what])
    ]
    down = next(i for i in linear if steps[i].operands != (0,))
    after = steps[down + 1 :]
    if any(step[:2] != ("child", (down + i,)) for i, step in enumerate(after)):
        return None
    used = {0, down}

    def source(step: Step, operand: int = 0) -> Step:
        """What gives an operand, past any layer that does nothing."""
        used.add(place := step.operands[operand])
        found = steps[place]
        idle = found.kind == "child" and type(children[found.what]) in (nn.Dropout, nn.Identity)
        return source(found) if idle else found

    def activation_of(step: Step) -> str | None:
        function = children[step.what] if step.kind == "child" else step.what
        return attempt(_activation_of, function)  # type: ignore[no-any-return]

    inner, gate = source(steps[down]), None
    if inner.kind != "product":
        activation, up = activation_of(inner), source(inner)
    else:
        factors = source(inner, 0), source(inner, 1)
        activated, up = factors if activation_of(factors[0]) else factors[::-1]
        activation, gate = activation_of(activated), source(activated)
        if activation not in GATES:
            return None
        if (gate.kind, up.kind) == ("first half", "second half") and gate.operands == up.operands:
            activation, up, gate = GATES[activation], source(up), None
    layers = [up, steps[down]] if gate is None else [up, steps[down], gate]
    if activation is None or len(used) != down + 1:
        return None
    if {steps[i] for i in linear if i <= down} != set(layers) or any(
        each.operands != (0,) for each in layers[::2]
    ):
        return None
    if gate is not None and children[gate.what].weight.shape != children[up.what].weight.shape:
        return None
    skipped = [step.what for step in steps[: down + 1] if step.kind == "child"]
    return Plan(
        tuple(step.what for step in layers),
        activation,
        tuple(step.what for step in after),
        {name: (children[name], _kind_of(children[name])) for name in skipped},
        settings,
        tuple(children),
    )


def take(model: nn.Module, changes: Changes) -> list[Row]:
    rows = []
    for name, module in model.named_modules():
        if isinstance(module, Replaced) or "forward" in vars(module):
            plan = vars(module).get("_rocke_mlp") if isinstance(module, MLP) else None
        elif sum("weight" in child._parameters for child in module.children()) >= 2:
            plan = attempt(_plan_of, module)
            if plan is not None and _hindrance(module, plan) is None:
                changes.replace(module, MLP)
                changes.set(module, "_rocke_mlp", plan)
        else:
            plan = None
        if plan is None:
            continue
        reason = _hindrance(module, plan)
        rows.append(Row(name, module, "mlp", reason is None, reason or "gemm_activation, gemm"))
        for key, (child, _) in plan.skipped.items():
            if reason is None and key not in plan.linear:
                path = f"{name}.{key}".removeprefix(".")
                rows.append(Row(path, child, "mlp", True, "within its MLP's products"))
    return rows
