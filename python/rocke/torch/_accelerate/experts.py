"""Experts, through Transformers' interface for them.

`fused_moe` takes 16 bits and the gates that it knows. Any other layer is two grouped products with
the module's own gate between them. Both ways have gradients, unless the weights are quantised.
"""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rocke.torch._accelerate.changes import Changes
from rocke.torch._accelerate.probes import agrees, attempt, first_line, probing
from rocke.torch._layers import (
    FLOATS,
    HALVES,
    is_plain,
    obstacle,
    records_gradient,
    with_parameters,
)
from rocke.torch._library import autocast, autocasting
from rocke.torch._operations import call
from rocke.torch._registries import why_unknown_experts

_NAME = "rocke"
_OPTION = "_experts_implementation_internal"
_FP8 = "transformers.integrations.finegrained_fp8"
_TANH_GELU = partial(functional.gelu, approximate="tanh")
_GATED: dict[str, Any] = {
    "swiglu": functional.silu,
    "geglu": functional.gelu,
    "geglu_tanh": _TANH_GELU,
}
_UNGATED: dict[str, Any] = {
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": _TANH_GELU,
}


@dataclass(frozen=True)
class Plan:
    """How one module runs. The name of the implementation is shared by all those of a model."""

    before: str  # the implementation that takes the calls that rocke does not
    refusal: str | None = None
    gate: dict[str, Any] | None = None  # options of fused_moe, if it has this gate


def is_experts(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("config", "has_gate", "has_bias", "is_transposed"))


def take(modules: list[Any], changes: Changes) -> None:
    modules = [each for each in modules if _plan_of(each) is None]
    for module in modules:
        changes.register(_register)
        before = module.config._experts_implementation
        before = "eager" if before in (None, _NAME) else before
        gate = _find_gate(module)
        changes.set(module, "_rocke_experts", Plan(before, _refusal(module, gate), gate))
    for module in modules:
        if module._rocke_experts.refusal is None and module.config._experts_implementation != _NAME:
            changes.set(module.config, _OPTION, _NAME)


def describe(module: Any) -> tuple[bool, str] | None:
    """Whether it is on rocke, and its ops or else the reason. None if it was never looked at."""
    if (plan := _plan_of(module)) is None:
        return None
    if plan.refusal is not None:
        return False, plan.refusal
    if _is_fp8(module):
        return True, "fused_moe, on quantised weights and 16-bit activations"
    if plan.gate is None:
        return True, "grouped_gemm, with the model's own gate on PyTorch"
    if module.down_proj.dtype == torch.float32:
        return True, "grouped_gemm in float32, with the gate on PyTorch"
    return True, "fused_moe"


def _plan_of(module: Any) -> Plan | None:
    plan: Plan | None = vars(module).get("_rocke_experts")
    on = plan is not None and (plan.refusal or module.config._experts_implementation == _NAME)
    return plan if on else None


def _register() -> None:
    interfaces = [import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS]
    if _FP8 in sys.modules:
        interfaces.append(sys.modules[_FP8].ALL_FP8_EXPERTS_FUNCTIONS)
    for interface in interfaces:
        interface.register(_NAME, partial(_forward, interface))


def _forward(interface: Any, module: Any, /, *args: Any, **keywords: Any) -> Any:
    plan = getattr(module, "_rocke_experts", None)
    given = (*args, *keywords.values())
    if plan is not None and plan.refusal is None and len(given) == 3:
        names = _eager(module).__code__.co_varnames[1 + len(args) : 4] if keywords else ()
        x, ids, weights = (*args, *[keywords[name] for name in names])
        if _takes(module, x, ids, weights):
            rows = autocast(x)[0] if _follows_autocast(module, x) else x
            if plan.gate is not None and rows.dtype in HALVES:
                return _fused(module, plan.gate, rows, ids, weights).to(x.dtype)
            return _grouped(module, rows, ids, weights).to(x.dtype)
    eager = _eager(module)
    before = eager if plan is None else interface.get_interface(plan.before, eager)
    return before(module, *args, **keywords)


def _eager(module: Any) -> Any:
    """The forward that Transformers wrapped. A subclass may have another, which calls that."""
    kinds: Any = type(module).__mro__
    for kind in kinds:
        if hasattr(forward := kind.forward, "__wrapped__"):
            break
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    return forward


def _takes(module: Any, x: Any, ids: Any, weights: Any) -> bool:
    if x.ndim != 2 or ids.ndim != 2 or ids.shape != weights.shape:
        return False
    if not is_plain(module.down_proj):
        return False
    # A quantised weight has no gradient, although Transformers leaves it asking for one.
    if _is_fp8(module):
        return x.dtype in HALVES and not records_gradient(x, weights)
    # An adapter may have put another tensor in a parameter's place.
    matrices = [getattr(module, name) for name in _names(module)]
    if x.dtype not in FLOATS or not is_plain(matrices[0]):
        return False
    allowed = FLOATS if _follows_autocast(module, x) else (x.dtype,)
    return all(each.dtype in allowed for each in matrices)


def _follows_autocast(module: Any, x: Tensor) -> bool:
    """Only in training, since inference may read far fewer weights than a cast of them all."""
    return autocasting(x) and not _is_fp8(module) and (module.training or records_gradient(x))


def _is_fp8(module: Any) -> bool:
    return bool(module.down_proj.itemsize == 1)


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _products(module: Any) -> list[tuple[Tensor, Tensor | None]]:
    """The weights as [experts, outputs, inputs], each with its bias."""
    return [
        (
            getattr(module, name).mT if module.is_transposed else getattr(module, name),
            getattr(module, f"{name}_bias") if module.has_bias else None,
        )
        for name in _names(module)
    ]


def _fused_arguments(module: Any, gate: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    (up, bias_up), (down, bias_down) = _products(module)
    tensors = {"w_gate_up": up, "w_down": down, "bias_gate_up": bias_up, "bias_down": bias_down}
    if not _is_fp8(module):
        return tensors, gate
    up, down = up.detach(), down.detach()
    tensors |= {"w_gate_up": up, "w_down": down}
    packed, block = down.dtype == torch.int8, module.block_size
    for port, name, weight in zip(("scale_gate_up", "scale_down"), _names(module), (up, down)):
        scale, rows = getattr(module, f"{name}_scale_inv").detach(), weight.shape[1]
        each = 1 if packed else block[0] if block else rows // scale.shape[1]
        if each not in (1, 128, rows):
            scale = scale.float().repeat_interleave(each, 1)[:, :rows]
        tensors[port] = scale
    options = {"quantize": False, "group_size": 32 if packed else block[1] if block else None}
    if packed:
        tensors |= {"w_gate_up": up.view(torch.uint8), "w_down": down.view(torch.uint8)}
        options["w_format"] = torch.float4_e2m1fn_x2
    return tensors, gate | options


def _like(weight: Tensor, x: Tensor) -> Tensor:
    return weight if weight.dtype == x.dtype else weight.to(x.dtype)


def _fused(module: Any, gate: dict[str, Any], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    own, options = _fused_arguments(module, gate)
    if not _is_fp8(module):
        own |= {name: _like(own[name], x) for name in ("w_gate_up", "w_down")}
    tensors = {"x": x, "topk_weights": weights, "topk_ids": ids} | own
    return call("fused_moe", tensors | options, *tensors.values())


def _grouped(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tensors = {"a": rows, "b": _like(weight, x).mT, "group_sizes": sizes, "bias": bias}
        return call("grouped_gemm", dict(tensors), *tensors.values())

    up, down = _products(module)
    order, places, sizes = call("moe_sort", {"topk_ids": ids, "experts": up[0].shape[0]}, ids)
    hidden = _activate(module, multiply(x[order // ids.shape[1]], *up))
    results = multiply(hidden.to(x.dtype), *down)
    if getattr(module, "has_post_expert_norm", False):
        owners = ids.flatten()[order].clamp(0, up[0].shape[0] - 1)
        results = module._apply_post_expert_norm(results, owners)
    chosen = places[..., None] >= 0
    terms = results[places].float() * weights[..., None].where(chosen, 0)
    return terms.where(chosen, 0).sum(1)


def _activate(module: Any, hidden: Tensor) -> Tensor:
    return module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)


def _refusal(module: Any, gate: dict[str, Any] | None) -> str | None:
    if not all(isinstance(getattr(module, name, None), Tensor) for name in _names(module)):
        return "its weights are not those that Transformers' experts interface names"
    if not hasattr(type(module).forward, "__wrapped__"):
        return "it has a forward of its own"
    if reason := why_unknown_experts(module.config):
        return reason
    if any(type(each) is not nn.Parameter for each in module.parameters()):
        return "its parameters are not plain tensors"
    if not _is_fp8(module):
        twin = copy.copy(module)
        vars(twin).pop("forward", None)  # a hook there calls the class's, and so the interface
        if reason := obstacle(twin):
            return reason
    elif type(module) is not getattr(sys.modules.get(_FP8), "FP8Experts", None):
        return "its weights are quantised in a way that rocke does not know"
    elif gate is None:
        return "fused_moe lacks its gate"
    if (found := attempt(_is_what_its_flags_say, module)) is None:
        return "its code does not run on a probe's small weights"
    if not found:
        return "a probe shows that it does not compute what its flags say"
    return None if gate is None else _unfit(module, gate)


def _unfit(module: Any, gate: dict[str, Any]) -> str | None:
    """The op's own objection to these shapes and types."""
    twin = with_parameters(module, lambda each: each.to("meta"))
    up = _products(twin)[0][0]
    if up.dtype == torch.float32:
        return None
    dtype, width = torch.bfloat16 if _is_fp8(twin) else up.dtype, _products(twin)[1][0].shape[1]
    x, ids = up.new_empty((1, width), dtype=dtype), up.new_empty((1, 1), dtype=torch.long)
    try:
        _fused(twin, gate, x, ids, ids.float())
    except (TypeError, ValueError) as error:
        return first_line(error)
    return None


def _is_what_its_flags_say(module: Any) -> bool:
    """Runs the class's own loop over the experts, on a twin with small weights."""
    size, count = 16, module.down_proj.shape[0]
    first = size * (2 if module.has_gate else 1)
    with probing() as random:
        twin = with_parameters(module, lambda each: random(*(min(n, size) for n in each.shape)))
        for name, rows in zip(_names(module), (first, size)):
            weight = random(count, rows, size)
            twin._parameters[name] = weight.mT if module.is_transposed else weight
            for suffix, shape in (("bias", (rows,)), ("scale_inv", ()), ("activation_scale", ())):
                if twin._parameters.get(f"{name}_{suffix}") is not None:
                    twin._parameters[f"{name}_{suffix}"] = random(count, *shape)
        for key, value in vars(module).items():
            if type(value) is int and key.startswith(("hidden_", "intermediate_")):
                vars(twin)[key] = size
        x, (weights, ids) = random(5, size), random(5, count).topk(min(count, 2))
        rows, chosen = x.repeat_interleave(ids.shape[1], 0), ids.flatten()
        for index, (weight, bias) in enumerate(_products(twin)):
            rows = (weight[chosen] @ rows[..., None])[..., 0] + (
                0 if bias is None else bias[chosen]
            )
            rows = rows if index else _activate(twin, rows)
        if getattr(module, "has_post_expert_norm", False):
            rows = twin._apply_post_expert_norm(rows, chosen)
        wanted = (rows.view(*ids.shape, size) * weights[..., None]).sum(1)
        return agrees(_eager(module)(twin, x, ids, weights), wanted)


def _find_gate(module: Any) -> dict[str, Any] | None:
    """The options with which fused_moe gives what the module does between its two products."""
    if getattr(module, "has_post_expert_norm", False):
        return None
    if any(True for child in module.children() for _ in child.parameters()):
        return None
    with probing() as random:
        # From a hundredth to some thousands, so that any limit shows.
        hidden = random(32, 64).sign().double() * (3 * random(32, 64) + 1).clamp(-4, 9).exp()
        given = attempt(_activate, module, hidden.clone())
        for options, wanted, scale in _gates(module, hidden):
            fits = isinstance(given, Tensor) and given.shape == wanted.shape
            if fits and ((given - wanted).abs() <= 2e-6 * (scale + wanted.abs())).all():
                return options
    return None


def _gates(module: Any, hidden: Tensor) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
    """Options, what they give, and the size of the numbers that are rounded on the way."""
    if not module.has_gate:
        for name, function in _UNGATED.items():
            yield {"activation": name}, function(hidden), 1 + hidden.abs()
        return
    numbers = {float(each) for each in vars(module).values() if type(each) in (int, float)}
    numbers = {each for each in numbers if each > 0}
    for interleaved, limit in product((False, True), (None, *sorted(numbers))):
        gate, up = (hidden[:, ::2], hidden[:, 1::2]) if interleaved else hidden.chunk(2, -1)
        options: dict[str, Any] = {"interleaved": True} if interleaved else {}
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            options["gate_limit"] = limit
        scale = (1 + gate.abs()) * (1 + up.abs())
        for name, function in _GATED.items():
            yield options | {"activation": name}, function(gate) * up, scale
        for alpha in sorted(numbers | {1.702}) if limit is not None else ():
            wanted = gate * (alpha * gate).sigmoid() * (up + 1)
            yield options | {"activation": "swiglu_clamped", "gate_alpha": alpha}, wanted, scale
