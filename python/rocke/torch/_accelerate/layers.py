"""Convolutions, and the norms that `swap_layers` does not take."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rocke.torch._accelerate.probes import agrees, attempt, probing
from rocke.torch._conv import conv1d, conv2d, conv3d
from rocke.torch._layers import (
    FLOATS,
    Replaced,
    epsilon,
    is_plain,
    norm_trains_as,
    normalized,
    obstacle,
    takes,
    type_under_autocast,
    with_parameters,
)
from rocke.torch._library import autocasting
from rocke.torch._norms import layer_norm, rms_norm
from rocke.torch._operations import call

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Convolution(Replaced):
    """`forward` stays PyTorch's, and calls this."""

    _rocke_part = "convolutions"

    @property
    def _rocke_ops(self: Any) -> str:
        axes = self.weight.ndim - 2
        return "conv1d" if axes == 1 else f"conv{axes}d, with copies unless it is channels_last"

    def _conv_forward(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        alike = x.dtype == weight.dtype or (autocasting(x) and weight.dtype in FLOATS)
        alike = alike and is_plain(weight)
        if not alike or x.dtype not in FLOATS or x.is_nested or x.layout is not torch.strided:
            return self._rocke_original._conv_forward(self, x, weight, bias)
        padding = self.padding
        if self.padding_mode != "zeros":
            x = functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        convolve = (conv1d, conv2d, conv3d)[weight.ndim - 3]
        out = convolve(x, weight, bias, self.stride, padding, self.dilation, self.groups)
        # The model may take views of the result, so it gets the layout that PyTorch gives.
        return out if _is_channels_last(x, weight) else out.contiguous()


def _is_channels_last(x: Tensor, weight: Tensor) -> bool:
    if x.ndim != weight.ndim or x.ndim not in _CHANNELS_LAST:
        return False
    layout = _CHANNELS_LAST[x.ndim]
    return any(
        t.is_contiguous(memory_format=layout) and t.stride(1) == 1 < t.stride(-1)
        for t in (x, weight)
    )


def recognize_convolution(layer: nn.Module) -> type[Replaced] | str | None:
    base = next((each for each in _CONVOLUTIONS if isinstance(layer, each)), None)
    if base is None:
        return None
    kind = type(layer)
    if kind._conv_forward is not base._conv_forward or kind.forward is not base.forward:
        return "it has a forward of its own"
    return obstacle(layer) or Convolution


class CentredNorm(Replaced):
    """A model's own class for a layer norm with no bias, such as Cohere's."""

    _rocke_part, _rocke_ops = "norms", "layer_norm"

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if len(args) == 1 and not keywords and takes(self, layer_norm, args[0]):
            return normalized("layer_norm", self, args[0])
        return self._rocke_original.forward(self, *args, **keywords)


class _GatedNorm(Replaced):
    """An RMS norm with a second argument."""

    _rocke_part, _rocke_ops = "norms", "rms_norm, elementwise"

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        given = (*args, *keywords.values())
        if len(given) == 2 and list(keywords) in ([], ["gate"]) and _takes(self, *given):
            x = given[0]
            dtype = type_under_autocast(self, *given) if autocasting(x) else x.dtype
            return self._rocke_gated(*given, dtype)
        return self._rocke_original.forward(self, *args, **keywords)


class NormThenSilu(_GatedNorm):
    def _rocke_gated(self: Any, x: Tensor, gate: Tensor, dtype: Any) -> Tensor:
        return _elementwise("swiglu", gate, rms_norm(x, self.weight, eps=epsilon(self, x)), dtype)


class NormThenSigmoid(_GatedNorm):
    def _rocke_gated(self: Any, x: Tensor, gate: Tensor, dtype: Any) -> Tensor:
        unit = rms_norm(x, self.weight, eps=epsilon(self, x))
        return _elementwise("mul", _elementwise("sigmoid", gate, None, torch.float32), unit, dtype)


class SiluThenNorm(_GatedNorm):
    def _rocke_gated(self: Any, x: Tensor, gate: Tensor, dtype: Any) -> Tensor:
        wide = _elementwise("swiglu", gate, x, torch.float32)
        options = {"eps": epsilon(self, x), "out_dtype": dtype}
        return call("rms_norm", {"x": wide, "weight": self.weight} | options, wide, self.weight)[0]


def _elementwise(function: str, x: Tensor, y: Tensor | None, dtype: Any = None) -> Tensor:
    return call("elementwise", {"x": x, "y": y, "function": function, "out_dtype": dtype}, x, y)


def _takes(layer: Any, x: Any, gate: Any) -> bool:
    if not (isinstance(x, Tensor) and isinstance(gate, Tensor)) or x.shape != gate.shape:
        return False
    return (
        takes(layer, rms_norm, x) and x.dtype == gate.dtype and x.shape[-1:] == layer.weight.shape
    )


def recognize_norm(layer: Any) -> type[Replaced] | str | None:
    if "Norm" not in type(layer).__name__:
        return None
    others = list(inspect.signature(layer.forward).parameters)[1:]
    if others == ["gate"]:
        found = attempt(_probe_norm, layer, gated=True)
        return obstacle(layer) or found or "a probe shows that it is no gated norm that rocke has"
    pytorchs = type(layer).__module__.startswith("torch.")
    own = not others and not pytorchs and obstacle(layer) is None
    return attempt(_probe_norm, layer, gated=False) if own else None


def _probe_norm(layer: Any, gated: bool) -> type[Replaced] | None:
    if [(name, each.ndim) for name, each in layer.named_parameters()] != [("weight", 1)]:
        return None
    with probing() as random:
        size = len(layer.weight)
        weight, x, gate = random(size), 1 + random(1, 2, size), 4 * random(1, 2, size)
        eps = epsilon(layer, x)
        x[:, 1] *= eps**0.5  # so that eps counts

        def norm(w: Tensor, rows: Tensor) -> Tensor:
            return rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * w

        forms: dict[type[Replaced], Callable[..., Tensor]]
        if gated:
            forms = {
                NormThenSilu: lambda w, x, gate: norm(w, x) * functional.silu(gate),
                NormThenSigmoid: lambda w, x, gate: norm(w, x) * gate.sigmoid(),
                SiluThenNorm: lambda w, x, gate: norm(w, x * functional.silu(gate)),
            }
        else:
            forms = {CentredNorm: lambda w, x: norm(w, x - x.mean(-1, keepdim=True))}
        inputs = (x, gate) if gated else (x,)
        twin = with_parameters(layer, lambda _: weight)
        given = type(layer).forward(twin, *(each.clone() for each in inputs))
        for kind, form in forms.items():
            if agrees(given, form(weight, *inputs)):
                return kind if norm_trains_as(layer, form, weight, *inputs) else None
        return None
