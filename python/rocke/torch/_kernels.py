"""A kernel of the user's own as an op of torch.library."""

import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rocke._invoke import explain
from rocke.lang import Kernel
from rocke.torch._library import check_constant, define, device_for, refuse_tangents

_TYPES = {"integer": "int", "string": "str", "i1": "bool", "f32": "float", "f64": "float"}
_REQUIRED = inspect.Parameter.empty


def register_kernel(
    name: str,
    kernel: Kernel,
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
    if backward is None:
        return define(op.schema, op.run, op.shapes, check=op.check)
    return define(op.schema, op.run, op.shapes, op.backward, op.save, op.check)


class _ByName:
    """A function that takes some of the values on offer."""

    def __init__(self, what: str, function: Callable[..., Any], offered: Collection[str]) -> None:
        self._function = function
        self.names = list(inspect.signature(function).parameters)
        if unknown := [name for name in self.names if name not in offered]:
            raise TypeError(f"{what} takes {unknown[0]}, but may name only {', '.join(offered)}.")

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self._function(**{name: values[name] for name in self.names})


class _KernelOp:
    def __init__(
        self,
        name: str,
        kernel: Kernel,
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
        inputs.sort(key=lambda key: parameters[key].default is not _REQUIRED)
        self._defaults = {
            key: declared[key].get("default", parameters[key].default) for key in inputs
        }
        self._constants = [key for key in inputs if declared[key]["kind"] in ("integer", "string")]
        self._outputs = {
            key: _ByName(f"{name}: the function for {key}", function, inputs)
            for key, function in outputs.items()
        }
        if backward is not None:
            offered = [*inputs, *outputs, *(f"grad_{key}" for key in outputs)]
            self._backward = _ByName(f"{name}: backward", backward, offered)
        self._checked: set[tuple[Any, ...]] = set()
        arguments = ", ".join(self._declaration(declared[key]) for key in inputs)
        results = "Tensor" if len(outputs) == 1 else f"({', '.join(['Tensor'] * len(outputs))})"
        self.schema = f"{name}({arguments}) -> {results}"

    def _declaration(self, parameter: Mapping[str, Any]) -> str:
        key, default = parameter["name"], self._defaults[parameter["name"]]
        if parameter["kind"] == "tensor":
            kind = f"Tensor(a{self._mutates.index(key)}!)" if key in self._mutates else "Tensor"
            kind += "?" if default is None else ""
        else:
            kind = _TYPES.get(parameter.get("dtype", parameter["kind"]), "SymInt")
        if default is _REQUIRED:
            return f"{kind} {key}"
        return f"{kind} {key}={json.dumps(default) if kind == 'str' else default}"

    def _with_outputs(self, arguments: Sequence[Any]) -> dict[str, Any]:
        values = self._defaults | dict(zip(self._defaults, arguments))
        return values | {key: make(values) for key, make in self._outputs.items()}

    def _results(self, values: Mapping[str, Any]) -> Any:
        results = tuple(values[key] for key in self._outputs)
        return results[0] if len(results) == 1 else results or None

    def check(self, /, *arguments: Any, **keywords: Any) -> None:
        """Refuses each gradient that the op would drop."""
        for key, value in (dict(zip(self._defaults, arguments)) | keywords).items():
            if key not in self._tensors:
                check_constant(key, value)
            elif isinstance(value, Tensor):
                refuse_tangents([value])
                if self._mutates and value.requires_grad and torch.is_grad_enabled():
                    raise NotImplementedError(
                        f"{self._name} mutates its arguments, so it has no gradient, but {key} "
                        "requires one. Detach it, or use torch.no_grad()."
                    )

    def shapes(self, *arguments: Any) -> Any:
        return self._results(self._with_outputs(arguments))

    def run(self, *arguments: Any) -> Any:
        values = self._with_outputs(arguments)
        tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        device = device_for(next(iter(tensors.values())))
        variant = (
            self._kernel.program,
            *(values[key] for key in self._constants),
            *((key, each.dtype, each.ndim, each.numel() == 0) for key, each in tensors.items()),
        )
        if variant not in self._checked:
            # The compiler reorders and drops ops by what their schemas say that they write.
            for key in explain(self._kernel, **values, device=device).written:
                if key in tensors and key not in self._outputs and key not in self._mutates:
                    raise ValueError(
                        f"{self._name} writes to {key}. Name it in outputs= or mutates=."
                    )
            self._checked.add(variant)
        self._kernel(**values, device=device)
        return self._results(values)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = output if isinstance(output, tuple) else (output,)
        values = dict(zip(self._defaults, inputs)) | dict(zip(self._outputs, results))
        named = {key: values[key] for key in self._backward.names if key in values}
        ctx.tensors = [key for key, value in named.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*(named.pop(key) for key in ctx.tensors))
        ctx.others = named

    def backward(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        values = ctx.others | dict(zip(ctx.tensors, ctx.saved_tensors))
        found = self._backward(values | {f"grad_{key}": g for key, g in zip(self._outputs, grads)})
        if not isinstance(found, Mapping) or not found.keys() <= self._defaults.keys():
            raise TypeError(
                f"{self._name}: backward must return a dict with keys among "
                f"{', '.join(self._defaults)}."
            )
        wanted = dict(zip(self._defaults, ctx.needs_input_grad))
        if missing := [key for key in wanted if wanted[key] and key not in found]:
            raise NotImplementedError(f"{self._name}: backward gives no gradient for {missing[0]}.")
        return tuple(found.get(key) for key in wanted)
