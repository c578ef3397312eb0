"""A copy of a model's modules that shares its weights, so that tracing leaves the model alone."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rocke.torch._generate.reachable import describe

_DEVICES = ("cpu", "cuda")
_PLAIN = frozenset((bool, int, float, str, type(None)))
_TABLES = frozenset(vars(nn.Module())) - {"training"}


@dataclass(frozen=True)
class Survey:
    """What a model is now. It is taken at every call, and so has to be quick."""

    weights: list[Tensor]
    form: list[Any]  # all that a trace depends on; it refers to no module and no tensor
    configs: list[Any]


def survey(model: nn.Module) -> Survey:
    weights: list[Tensor] = []
    places: dict[int, int] = {}
    configs: dict[int, Any] = {}
    form: list[Any] = [torch.backends.cuda.matmul.fp32_precision]
    form += (torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in _DEVICES)
    modules = [model]
    seen = {id(model)}
    others = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    for module in modules:
        own = module.__dict__
        form += type(module), type(module).forward
        if own["_forward_hooks"] or own["_forward_pre_hooks"]:
            others += module, own["_forward_hooks"], own["_forward_pre_hooks"]
        tensors = [*own["_parameters"].values(), *own["_buffers"].values()]
        for name, value in own.items():
            if name in _TABLES:
                continue
            if (kind := type(value)) in _PLAIN:
                form.append(value)
            elif kind is Tensor:
                tensors.append(value)
            else:
                others.append(value)
        for tensor in tensors:
            if tensor is not None and id(tensor) not in places:
                places[id(tensor)] = len(weights)
                weights.append(tensor)
                form += type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device
            form.append(places.get(id(tensor)))
        if "config" in own:
            configs[id(own["config"])] = own["config"]
        for child in own["_modules"].values():
            form.append(id(child))
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    form += describe(others, seen | configs.keys())
    return Survey(weights, form, [getattr(each, "__dict__", None) for each in configs.values()])


def make_twin(model: nn.Module) -> Any:
    """Its modules and configurations are its own, and may be changed freely."""
    twins = {id(module): object.__new__(type(module)) for module in model.modules()}
    configs: dict[int, Any] = {}
    config_type = import_module("transformers").PreTrainedConfig

    def moved(value: Any) -> Any:
        if id(value) in twins:
            return twins[id(value)]
        if isinstance(value, config_type):
            return copy.deepcopy(value, configs)
        if hasattr(value, "_torchdynamo_orig_callable") and not isinstance(value, nn.Module):
            return moved(value._torchdynamo_orig_callable)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, moved(value.__self__))
        if type(value) is partial:
            return partial(moved(value.func), *map(moved, value.args), **value.keywords)
        if isinstance(value, dict):
            same = copy.copy(value)
            same.update({key: moved(each) for key, each in value.items()})
            return same
        return list(map(moved, value)) if type(value) is list else value

    for module in model.modules():
        own = {name: moved(value) for name, value in vars(module).items()}
        vars(twins[id(module)]).update(own | {"_compiled_call_impl": None})
    return twins[id(model)]


def replace_tensors(twin: nn.Module, by_id: Mapping[int, Tensor]) -> None:
    for table in _tables(twin):
        table.update({name: by_id[id(each)] for name, each in table.items() if id(each) in by_id})


def _tables(twin: nn.Module) -> Iterator[dict[str, Any]]:
    for module in twin.modules():
        yield from (module._parameters, module._buffers, vars(module))
