"""A kernel of the user's own as an op of torch.library."""

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rocke._invoke import explain
from rocke.lang import Kernel
from rocke.torch._library import (
    Backward,
    ByName,
    check_constant,
    define,
    device_for,
    refuse_tangents,
)

_CONSTANT_TYPES = {"integer": "int", "string": "str", "real": "float", "function": "str"}
_TYPES = _CONSTANT_TYPES | {"i1": "bool", "f32": "float", "f64": "float"}
_REQUIRED = inspect.Parameter.empty


def register_kernel(
    name: str,
    kernel: Kernel[Any],
    *,
    outputs: Mapping[str, Callable[..., Tensor]] | None = None,
    mutates: Sequence[str] = (),
    backward: Callable[..., Mapping[str, Tensor | None]] | None = None,
) -> Any:
    """Makes a kernel-language function an op, and gives it. It is also in `torch.ops`.

    The op takes the kernel's parameters but for `outputs`, and returns those. Each function given
    here is passed the values that its own parameters name.

    Args:
        name: "namespace::name".
        outputs: for each tensor that the op returns, a function that allocates it from the op's
            arguments, such as `lambda x: torch.empty_like(x)`. It is the shape function too.
        mutates: the caller's tensors that the kernel writes to.
        backward: gives a dict of gradients by the names of the arguments. It may name arguments,
            outputs, and `grad_` followed by an output's name. Only what it names is saved.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{name}: the kernel is a function under @rocke.lang.kernel, not {kernel!r}."
        )
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f'an op is named like "mine::add", not {name!r}.')
    namespace, _, short = name.partition("::")
    if hasattr(getattr(torch.ops, namespace), short):
        raise ValueError(f"PyTorch already has an op {name}. Choose another name.")
    written = [mutates] if isinstance(mutates, str) else mutates
    op = _KernelOp(name, kernel, outputs or {}, written, backward)
    results = len(outputs or {})
    return define(name, op.arguments, results, op.run, op.shapes, op.backward, op.check)


def _default(kernel: Kernel[Any], declared: Mapping[str, Any], own: Any) -> Any:
    """For the schema. None leaves a constant to the kernel's configs, or to its own default."""
    if kernel.configs and declared["name"] in kernel.configs[0]:
        return None
    if declared["kind"] == "real" and own is not _REQUIRED:
        return float(own) if math.isfinite(own) else None
    return declared.get("default", own)


class _KernelOp:
    def __init__(
        self,
        name: str,
        kernel: Kernel[Any],
        outputs: Mapping[str, Callable[..., Tensor]],
        mutates: Sequence[str],
        backward: Callable[..., Any] | None,
    ) -> None:
        self._name, self._kernel, self._mutates = name, kernel, mutates
        declared = {each["name"]: each for each in json.loads(kernel.program)["parameters"]}
        tensors = [key for key, each in declared.items() if each["kind"] == "tensor"]
        self._tensors = tensors
        for key in (*outputs, *mutates):
            if key not in tensors or (key in outputs and key in mutates):
                raise ValueError(
                    f"{name}: outputs and mutates name different tensors of the kernel, which has "
                    f"{', '.join(tensors)}; {key} does not fit."
                )
        if not outputs and not mutates:
            raise ValueError(f"{name}: say what the kernel writes, in outputs= or mutates=.")
        if mutates and backward is not None:
            raise ValueError(f"{name}: an op that mutates its arguments cannot have a backward.")

        parameters = inspect.signature(kernel).parameters
        inputs = [key for key in declared if key not in outputs]
        defaults = {key: _default(kernel, declared[key], parameters[key].default) for key in inputs}
        inputs.sort(key=lambda key: defaults[key] is not _REQUIRED)
        self._defaults = {key: defaults[key] for key in inputs}
        self._constants = [key for key in inputs if declared[key]["kind"] in _CONSTANT_TYPES]
        self._outputs = {
            key: ByName(f"{name}: the function for {key}", function, inputs)
            for key, function in outputs.items()
        }
        self.backward = backward and Backward(name, backward, inputs, list(outputs))
        self._checked: set[tuple[Any, ...]] = set()
        self.arguments = [self._declaration(declared[key]) for key in inputs]

    def _declaration(self, parameter: Mapping[str, Any]) -> str:
        key, default = parameter["name"], self._defaults[parameter["name"]]
        if parameter["kind"] == "tensor":
            kind = f"Tensor(a{self._mutates.index(key)}!)" if key in self._mutates else "Tensor"
            kind += "?" if "optional" in parameter else ""
        else:
            kind = _TYPES.get(parameter.get("dtype", parameter["kind"]), "SymInt")
            kind += "?" if default is None else ""
        if default is _REQUIRED:
            return f"{kind} {key}"
        return f"{kind} {key}={json.dumps(default) if kind == 'str' else default}"

    def _with_outputs(self, given: dict[str, Any]) -> dict[str, Any]:
        values = self._defaults | given
        return values | {key: make(values) for key, make in self._outputs.items()}

    def check(self, /, *arguments: Any, **keywords: Any) -> None:
        """Refuses each gradient that the op would drop."""
        for key, value in (dict(zip(self._defaults, arguments)) | keywords).items():
            if key in self._tensors:
                refuse_tangents([value])
            else:
                check_constant(key, value)

    def shapes(self, given: dict[str, Any]) -> list[Tensor]:
        values = self._with_outputs(given)
        return [values[key] for key in self._outputs]

    def run(self, given: dict[str, Any]) -> list[Tensor]:
        values = self._with_outputs(given)
        tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        device = device_for(next(iter(tensors.values())))
        chosen = {k: v for k, v in values.items() if v is not None or k not in self._constants}
        variant = (
            self._kernel.program,
            *(values[key] for key in self._constants),
            *((key, each.dtype, each.ndim, each.numel() == 0) for key, each in tensors.items()),
        )
        if variant not in self._checked:
            # The compiler reorders and drops ops by what their schemas say that they write.
            for key in explain(self._kernel, **chosen, device=device).written:
                if key in tensors and key not in self._outputs and key not in self._mutates:
                    raise ValueError(
                        f"{self._name} writes to {key}. Name it in outputs= or mutates=."
                    )
            self._checked.add(variant)
        self._kernel(**chosen, device=device)
        return [values[key] for key in self._outputs]
