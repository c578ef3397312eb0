"""Quantised linear layers. The weights keep their width, and the activations their 16 bits."""

import copy
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from rocke.torch._accelerate import weights
from rocke.torch._accelerate.changes import Changes, put_forward_aside, put_forward_back
from rocke.torch._accelerate.probes import attempt, first_line, probing
from rocke.torch._layers import HALVES, Replaced, records_gradient
from rocke.torch._library import autocast
from rocke.torch._operations import call


class QuantizedLinear(Replaced):
    _rocke_part = "quantized"
    _rocke_form: weights.Form

    @property
    def _rocke_ops(self: Any) -> str:
        form = self._rocke_form
        own = str(self.weight.dtype).removeprefix("torch.") if form.kind == "scaled" else form.kind
        return f"gemm, on {own} weights and 16-bit activations"

    def forward(self: Any, input: Tensor) -> Tensor:
        keywords, bias = weights.keywords_of(self, self._rocke_form), getattr(self, "bias", None)
        (x,) = autocast(input)
        if keywords["b"].itemsize > 1:  # the model was cast, and this weight with it
            return self._rocke_original.forward(self, input)
        if x.dtype not in HALVES or records_gradient(x, bias):
            out = x @ weights.dequantized(keywords).to(x.dtype)
            return out if bias is None else out + bias.to(x.dtype)
        return (
            _multiply(x[None], keywords, bias)[0] if x.ndim == 1 else _multiply(x, keywords, bias)
        )

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._rocke_original._save_to_state_dict(self, destination, prefix, keep_vars)
        if (form := self._rocke_form).kind != "scaled":
            destination[prefix + form.codes] = weights.original_codes(self, form)

    def _load_from_state_dict(self: Any, *args: Any, **keywords: Any) -> None:
        weights.restore(self, self._rocke_form)
        try:
            self._rocke_original._load_from_state_dict(self, *args, **keywords)
        finally:
            _install(self, *weights.load(self, self._rocke_form))

    def _rocke_release(self: Any) -> None:
        weights.restore(self, vars(self).pop("_rocke_form"))
        put_forward_back(self)


def _multiply(x: Tensor, keywords: dict[str, Any], bias: Tensor | None) -> Tensor:
    tensors = [keywords.get(name) for name in ("b", "scale_b", "zero_b", "a_columns")]
    return call("gemm", {"a": x, "bias": bias} | keywords, x, bias, *tensors)


def _install(layer: Any, form: weights.Form, keywords: dict[str, Any]) -> None:
    weights.repack(layer, form, keywords)
    layer._rocke_form = form


def take(model: nn.Module, changes: Changes) -> dict[nn.Module, str]:
    """Gives the reason for each quantised layer that stays."""
    kept, taken = {}, []
    for layer in model.modules():
        if isinstance(layer, Replaced) or not weights.is_quantized(layer):
            continue
        if isinstance(found := _study(layer), str):
            kept[layer] = found
        else:
            changes.replace(layer, QuantizedLinear)
            put_forward_aside(layer)
            _install(layer, *found)
            taken.append(layer)
    # compressed-tensors widens all of its layers for good, in a hook before the model's first call.
    for owner in model.modules():
        if (hook := vars(owner).get("ct_decompress_hook")) is None:
            continue
        own = [each for each in owner.modules() if _is_compressed(each)]
        if all(isinstance(each, QuantizedLinear) for each in own):
            changes.set(owner._forward_pre_hooks, hook.id, _nothing)
            continue
        for layer in set(own).intersection(taken):
            changes.revert(layer)
            kept[layer] = "compressed-tensors widens it along with a layer that rocke cannot take"
    return kept


def _nothing(*args: object) -> None:
    return None


def _is_compressed(layer: Any) -> bool:
    status = getattr(getattr(layer, "quantization_status", None), "value", None)
    scheme = getattr(layer, "quantization_scheme", None)
    return status == "compressed" and getattr(scheme, "weights", None) is not None


def _study(layer: Any) -> tuple[weights.Form, dict[str, Any]] | str:
    if isinstance(layer, nn.Embedding):
        return "it only looks rows up"
    if parametrize.is_parametrized(layer):
        return "it is parametrized"
    if "forward" in vars(layer) and ("_hf_hook" in vars(layer) or not _is_compressed(layer)):
        return "it has a forward of its own"
    reason = "rocke does not know its format"
    for form in weights.possible_forms(layer):
        try:
            form, keywords = weights.load(layer, form)
            _check_shapes(keywords)
        except (TypeError, ValueError) as error:
            return first_line(error)
        agrees = attempt(_probe, layer, form, keywords)
        if agrees:
            return form, keywords
        if agrees is None:
            return "its own forward does not run here, so no probe can show what it computes"
        reason = "a probe shows that its tensors are in a layout that rocke does not know"
    return reason


def _check_shapes(keywords: dict[str, Any]) -> None:
    empty = {k: v.to("meta") if isinstance(v, Tensor) else v for k, v in keywords.items()}
    inputs = len(keywords["b"]) * (
        2 if keywords.get("b_format") in (torch.int4, torch.uint4) else 1
    )
    _multiply(torch.empty(1, inputs, dtype=torch.bfloat16, device="meta"), empty, None)


def _probe(layer: Any, form: weights.Form, keywords: dict[str, Any]) -> bool:
    """One input in each group reads a row of weights, so that a wrong zero point shows."""
    with probing() as random:
        weight, scales = weights.dequantized(keywords), keywords["scale_b"]
        bias = getattr(layer, "bias", None)
        dtype = next((t.dtype for t in (scales, bias) if t is not None and t.dtype in HALVES), None)
        if dtype is None:
            dtype = torch.bfloat16 if weight.is_cuda else torch.float32
        places = torch.arange(0, len(weight), form.block[0], device=weight.device)
        if keywords.get("a_columns") is not None:
            places = keywords["a_columns"][places].long()
        mixed = random(4, len(weight)).to(weight.device)
        x = torch.cat([nn.functional.one_hot(places, len(weight)), mixed]).to(dtype)
        with torch.device(weight.device), torch.autocast(weight.device.type, enabled=False):
            given = _own_forward(layer, weight.to(dtype))(x[None].clone())[0]
            bias = weight.new_zeros(()) if bias is None else bias.float()
            products = torch.cat([weight[places], x[-4:].float() @ weight])
    if given.shape != products.shape:
        return False
    # Some kernels work in float16 whatever they are given.
    unit = max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
    excess = (given.float() - products - bias).abs() - 2 * unit * (products.abs() + bias.abs())
    packed = form.kind != "scaled"
    slack = 0.3 * scales.float().abs() if packed else unit * products[:-4].abs().max()
    # A layer of 8-bit weights may also round its inputs to 8 bits.
    sums = excess[-4:].clamp(min=0).norm() <= (0.02 if packed else 0.08) * products[-4:].norm()
    return bool((excess[:-4] <= slack).all() and sums)


def _own_forward(layer: Any, weight: Tensor) -> Callable[[Tensor], Tensor]:
    """That of a twin, since some layers widen themselves for good when they first run."""
    twin = copy.copy(layer)
    twin._parameters, twin._buffers = dict(layer._parameters), dict(layer._buffers)
    twin._non_persistent_buffers_set = set(layer._non_persistent_buffers_set)
    fp8 = getattr(sys.modules.get("transformers.integrations.finegrained_fp8"), "FP8Linear", None)
    if type(layer) is fp8:  # its 8-bit product is a kernel that it would have to download
        twin._parameters["weight"] = weight.mT
        twin._parameters["bias"] = None if layer.bias is None else layer.bias.to(weight.dtype)
    elif _is_compressed(layer) and "forward" in vars(layer):
        twin._parameters = {k: copy.copy(v) for k, v in twin._parameters.items()}
        twin.quantization_scheme = copy.copy(layer.quantization_scheme)
        sys.modules["compressed_tensors.compressors"].decompress_module(twin)
        twin.quantization_enabled = False  # of the activations
        twin.weight = nn.Parameter(twin.weight.to(weight.dtype), requires_grad=False)
        return MethodType(layer.forward.__func__, twin)
    return MethodType(type(layer).forward, twin)
