"""The gated delta rule and the causal convolution of recurrent layers.

Transformers has no registry for these. A layer calls functions of its own file by name, so its
class here has the same code with other globals, and no other model is touched.
"""

import inspect
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rocke.torch._accelerate.probes import (
    Random,
    agrees,
    attempt,
    for_probing,
    mentions,
    methods_naming,
    probing,
    undecorated,
)
from rocke.torch._accelerate.rebinding import globals_of, until_patched, version_of, with_globals
from rocke.torch._layers import FLOATS, Replaced, records_gradient
from rocke.torch._library import autocast
from rocke.torch._operations import call

Arguments = dict[str, Any]

_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_MOST_KEYS, _MOST_TAPS = 256, 32  # the ops' limits


def _convolve(given: Arguments) -> Tensor | None:
    """x is [batch, channels, seq]. None if PyTorch must take the call."""
    x, weight, state = given["hidden_states"], given["weight"], given.get("conv_state")
    if weight.dtype != x.dtype:
        (weight,) = autocast(weight)
    if x.ndim != 3 or weight.ndim != 2 or x.dtype not in FLOATS or weight.dtype != x.dtype:
        return None
    if given.get("dilation", 1) != 1 or given["activation"] not in _ACTIVATIONS:
        return None
    taps = weight.shape[-1]
    history = taps if state is None else state.shape[-1]
    if not taps - 1 <= history <= _MOST_TAPS or taps > _MOST_TAPS:
        return None
    if state is not None and state.dtype not in (x.dtype, torch.float32):
        return None
    tensors = {"x": x.mT, "w": weight, "bias": given["bias"], "state": state}
    if state is not None and records_gradient(*tensors.values()):
        return None
    if packed := given.get("seq_idx") is not None:
        starts = given.get("cu_seq_lens_q")
        if starts is None or given["seq_idx"].shape != (1, x.shape[-1]) or state is not None:
            return None
        tensors |= {"x": x[0].mT, "cu_seqlens": starts}
    options = {"activation": _ACTIVATIONS[given["activation"]]}
    out = call("causal_conv1d", tensors | options, *tensors.values())
    return (out[None] if packed else out).mT


def _delta_rule(given: Arguments) -> tuple[Tensor, Tensor | None] | None:
    """Each tensor is [batch, seq, heads, ...]. None if PyTorch must take the call."""
    q, k, v, g, beta = (given[name] for name in ("query", "key", "value", "g", "beta"))
    state, starts = given["initial_state"], given.get("cu_seqlens")
    if q.dtype not in FLOATS or not q.dtype == k.dtype == v.dtype or q.shape[-1] > _MOST_KEYS:
        return None
    if starts is not None and q.shape[0] != 1:
        return None
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    options = {"normalize": bool(given["use_qk_l2norm_in_kernel"])}
    wanted = bool(given["output_final_state"])
    decodes = q.shape[1] == 1 and state is not None and starts is None
    if decodes and not records_gradient(q, k, v, g, beta, state):
        state = state.to(torch.float32, copy=True)  # the caller may keep the one that it gave
        tensors = {name: each[:, 0] for name, each in tensors.items()} | {"state": state}
        out = call("gated_delta_step", tensors | options, *tensors.values())
        return out[:, None], state if wanted else None
    if q.shape[-1] % 8 or v.shape[-1] % 8:
        return None
    if starts is not None:
        tensors = {name: each[0] for name, each in tensors.items()}
    tensors |= {"initial_state": state, "cu_seqlens": starts}
    options["return_state"] = wanted
    out, state = call("gated_delta_rule", tensors | options, *tensors.values())
    return out if starts is None else out[None], state


def _probe_convolution(function: Any, random: Random) -> bool:
    x, weight, bias, state = random(2, 6, 5), random(6, 4), random(6), random(2, 6, 4)
    given = {"hidden_states": x, "weight": weight, "bias": bias, "activation": "silu"}
    cached = "conv_state" in inspect.signature(function).parameters
    seen = torch.cat([state if cached else torch.zeros_like(state), x], -1)
    wanted = (seen.unfold(-1, 4, 1)[:, :, 1:] * weight[:, None]).sum(-1) + bias[:, None]
    out = function(**given, **({"conv_state": state} if cached else {}))
    return agrees(out, functional.silu(wanted)) and (not cached or agrees(state, seen[..., -4:]))


def _probe_rule(by_channel: bool, function: Any, random: Random) -> bool:
    (q, k, v), first = random(3, 1, 5, 2, 8) / 3, random(1, 2, 8, 8)
    g, beta = -random(1, 5, 2, 8 if by_channel else 1).abs(), random(1, 5, 2).sigmoid()
    q[:, 1] *= 1e-3  # so that the norm's epsilon counts
    for normalize in (False, True):
        queries, keys = (
            x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() if normalize else x
            for x in (q, k)
        )
        state, outs = first, []
        for t in range(5):
            state = state * g[:, t, ..., None].exp()
            change = beta[:, t, :, None] * (v[:, t] - (keys[:, t, ..., None] * state).sum(-2))
            state = state + keys[:, t, ..., None] * change[..., None, :]
            outs.append((queries[:, t, ..., None] * state).sum(-2) / 8**0.5)
        out, last = function(
            query=q, key=k, value=v, g=g.squeeze(-1), beta=beta, initial_state=first.clone(),
            output_final_state=True, use_qk_l2norm_in_kernel=normalize,
        )  # fmt: skip
        if not (agrees(out, torch.stack(outs, 1)) and agrees(last, state)):
            return False
    return True


# What stands in for a function, its probe, its op, and the parameters that it may have.
_CONVOLUTION = (
    _convolve,
    _probe_convolution,
    "causal_conv1d",
    "hidden_states conv_state weight bias activation dilation seq_idx",
)
_RULE = """query key value g beta chunk_size initial_state output_final_state
    use_qk_l2norm_in_kernel cu_seqlens"""
_BY_HEAD = (_delta_rule, partial(_probe_rule, False), "gated_delta_rule", _RULE)
_BY_CHANNEL = (_delta_rule, partial(_probe_rule, True), "gated_delta_rule", _RULE)
_FUNCTIONS: dict[str, tuple[Callable[[Arguments], Any], Callable[..., bool], str, str]] = {
    "causal_conv1d_fn": _CONVOLUTION,
    "causal_conv1d_update": _CONVOLUTION,
    "torch_chunk_gated_delta_rule": _BY_HEAD,
    "torch_recurrent_gated_delta_rule": _BY_HEAD,
    "chunk_kimi_delta_attention": _BY_CHANNEL,
    "recurrent_kimi_delta_attention": _BY_CHANNEL,
}
_HELPER = "causal_conv1d_forward"  # keeps the cache, and calls the first two
_NAMES = frozenset((*_FUNCTIONS, _HELPER))


class LinearAttention(Replaced):
    _rocke_part = "linear_attention"
    _rocke_ops: str

    @classmethod
    def _rocke_version_of(cls, original: Any) -> Hashable:
        methods = _methods(original).values()
        helpers = (undecorated(each).__globals__.get(_HELPER) for each in methods)
        return version_of([*methods, *filter(None, helpers)])

    @classmethod
    def _rocke_members(cls, original: Any) -> dict[str, Any]:
        methods, ops = _study(original, cls._rocke_version_of(original))
        return methods | {"_rocke_ops": ops}


def recognize(module: nn.Module) -> type[Replaced] | str | None:
    kind: Any = type(module)
    if not _methods(kind):
        return None
    if "forward" in vars(module):
        return "it has a forward of its own"
    if not _study(kind, LinearAttention._rocke_version_of(kind))[0]:
        return "a probe shows that its functions are not those that rocke has"
    return LinearAttention


@cache
def _method_names(kind: Any) -> list[str]:
    return list(methods_naming(kind, _NAMES))


def _methods(kind: Any) -> dict[str, Any]:
    return {name: getattr(kind, name) for name in _method_names(kind)}


@cache
def _study(kind: Any, version: Hashable) -> tuple[dict[str, Any], str]:
    """The methods with rocke's functions in them, and the names of the ops. None if one fails."""
    methods, ops = {}, set()
    for key, method in _methods(kind).items():
        scope = globals_of(method)
        users = [method]
        if _HELPER in scope and mentions(method, frozenset([_HELPER])):
            users.append(scope[_HELPER])
            scope[_HELPER] = with_globals(undecorated(scope[_HELPER]), scope)
        for name in _FUNCTIONS.keys() & scope.keys():
            if any(mentions(each, frozenset([name])) for each in users):
                scope[name] = attempt(_stand_in, scope[name], *_FUNCTIONS[name])
                if scope[name] is None:
                    return {}, ""
                ops.add(_FUNCTIONS[name][2])
        ours = attempt(with_globals, method, scope)
        methods[key] = ours and until_patched(kind, key, ours, users[1:])
    return (methods, ", ".join(sorted(ops))) if ops and all(methods.values()) else ({}, "")


def _stand_in(
    theirs: Any, ours: Callable[[Arguments], Any], probe: Any, op: str, known: str
) -> Callable[..., Any] | None:
    parameters = inspect.signature(undecorated(theirs)).parameters.values()
    defaults = {
        each.name: None if each.default is each.empty else each.default
        for each in parameters
        if each.kind != each.VAR_KEYWORD
    }
    with probing() as random:
        if not defaults.keys() <= set(known.split()) or not probe(for_probing(theirs), random):
            return None

    def run(*args: Any, **keywords: Any) -> Any:
        result = ours({**defaults, **dict(zip(defaults, args)), **keywords})
        return theirs(*args, **keywords) if result is None else result

    return run
