"""The layers that rocke can stand in for, and the classes that they take on."""

import copy
import inspect
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.utils import parametrize

from rocke.torch._gemm import gemm, linear
from rocke.torch._library import autocasting
from rocke.torch._operations import call

# What a layer computes from its one argument, on rocke's kernels.
Forward = Callable[[Any, Tensor], Tensor]

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def _linear(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _transposed_linear(layer: Any, x: Tensor) -> Tensor:
    return (
        linear(x, layer.weight.t(), layer.bias)
        if x.ndim == 1
        else gemm(x, layer.weight, bias=layer.bias)
    )


def _layer_norm(layer: Any, x: Tensor) -> Tensor:
    return normalized("layer_norm", layer, x, bias=layer.bias)


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    return normalized("rms_norm", layer, x)


def _offset_rms_norm(layer: Any, x: Tensor) -> Tensor:
    return normalized("rms_norm", layer, x, offset=1.0)


def normalized(op: str, layer: Any, x: Tensor, **more: Any) -> Tensor:
    weight = layer.weight
    arguments = {"x": x, "weight": weight, "eps": epsilon(layer, x), **more}
    if autocasting(x):
        arguments["out_dtype"] = type_under_autocast(layer, x)
    return call(op, arguments, x, weight, more.get("bias"))[0]


_result_types: dict[tuple[Any, ...], torch.dtype] = {}


def type_under_autocast(layer: Any, *inputs: Tensor) -> Any:
    """A norm's result type differs by class and device, so its own code runs on no rows to tell."""
    kind, place = getattr(layer, "_rocke_original", type(layer)), inputs[0].device.type

    def ask() -> Any:
        with torch.no_grad():
            return kind.forward(layer, *(x.new_empty(0, 1, x.shape[-1]) for x in inputs)).dtype

    if torch.compiler.is_compiling():
        return ask()
    types = (getattr(each, "dtype", None) for each in (layer.weight, *inputs))
    key = (kind, place, torch.get_autocast_dtype(place), *types)
    return _result_types.get(key) or _result_types.setdefault(key, ask())


def records_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def epsilon(layer: Any, x: Tensor) -> float:
    eps = layer.variance_epsilon if hasattr(layer, "variance_epsilon") else layer.eps
    # nn.RMSNorm's default is that of the type in which it sums.
    return torch.finfo(torch.float32).eps if eps is None else eps  # type: ignore[no-any-return]


# The op behind each.
OPS: dict[Forward, str] = {
    _linear: "gemm",
    _transposed_linear: "gemm",
    _layer_norm: "layer_norm",
    _rms_norm: "rms_norm",
    _offset_rms_norm: "rms_norm",
}


def recognize(layer: nn.Module) -> Forward | str | None:
    """rocke's form of a linear or norm layer, or else why it has none.

    None for a module that has no weights of its own, or only looks them up.
    """
    kind = type(layer)
    if isinstance(layer, Replaced):
        return "it is swapped already"
    if isinstance(layer, nn.Embedding):
        return None
    if isinstance(layer, parametrize.ParametrizationList):
        return None  # its weights are its layer's
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention uses its weights without calling it"
    if isinstance(layer, nn.TransformerEncoderLayer) and layer.self_attn.batch_first:
        return "in inference, PyTorch may run it as one op that calls none of its layers"
    forward: Forward | None
    if isinstance(layer, nn.Linear):
        forward = _linear if kind.forward is nn.Linear.forward else None
    elif kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        forward = _transposed_linear
    elif kind.forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        if len(layer.normalized_shape) != 1:
            return "it normalises over several axes"
        forward = _layer_norm if isinstance(layer, nn.LayerNorm) else _rms_norm
    elif kind.__name__.endswith(("RMSNorm", "LayerNorm")):
        forward = _probe_norm(layer)
    else:
        return f"rocke has no form of {kind.__name__}" if holds_weights(layer) else None
    return "it has a forward of its own" if forward is None else obstacle(layer) or forward


def obstacle(layer: nn.Module) -> str | None:
    """Why a layer of a class that rocke knows may still compute something else."""
    if "forward" in vars(layer):
        return "it has a forward of its own"
    # Pruning and the older weight_norm put a plain attribute in a parameter's place.
    if parametrize.is_parametrized(layer) or {"weight", "bias"} & vars(layer).keys():
        return "it is parametrized"
    for parameter in layer.parameters():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            return "its parameters are not plain tensors"
        if parameter.dtype not in FLOATS:
            return f"it holds {parameter.dtype}"
    return None


def is_hooked(layer: nn.Module) -> bool:
    """Whether a call of it runs more than the forward of its class."""
    hooks = layer._forward_hooks or layer._forward_pre_hooks
    hooks = hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(hooks or "forward" in layer.__dict__ or nn.modules.module._has_any_global_hook())


def holds_weights(layer: nn.Module) -> bool:
    """Quantised layers keep theirs in buffers or packed objects, but every layer saves them."""
    state: dict[str, Any] = {}
    layer._save_to_state_dict(state, "", keep_vars=True)
    return bool(state) or parametrize.is_parametrized(layer)


def _probe_norm(layer: Any) -> Forward | None:
    """Each family of models has a class of its own for RMS norm, known only by what it computes."""
    parameters = dict(layer.named_parameters())
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if (
        list(parameters) != ["weight"]
        or parameters["weight"].ndim != 1
        or not isinstance(eps, float)
        or len(inspect.signature(layer.forward).parameters) != 1
    ):
        return None
    size = len(layer.weight)
    random = {
        "generator": torch.Generator().manual_seed(0),
        "dtype": torch.float32,
        "device": "cpu",
    }
    weight = torch.randn(size, **random)
    # The mean is not zero, and the second row is so small that eps counts.
    x = 1 + torch.randn(1, 2, size, **random)
    x[:, 1] *= eps**0.5

    def norm(offset: int, weight: Tensor, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + weight)

    try:
        given = own_forward(with_parameters(layer, lambda _: weight), x)
    except Exception:  # whatever else it is, it is not a plain norm
        return None
    if not isinstance(given, Tensor) or (given.shape, given.dtype) != (x.shape, x.dtype):
        return None
    for offset, forward in enumerate((_rms_norm, _offset_rms_norm)):
        if torch.allclose(given, norm(offset, weight, x), rtol=1e-4, atol=1e-5):
            return forward if norm_trains_as(layer, partial(norm, offset), weight, x) else None
    return None


def same_gradients(
    theirs: Callable[..., Tensor], ours: Callable[..., Tensor], *inputs: Tensor
) -> bool:
    """Equal results do not show a `detach`, or a backward pass that is not the derivative."""

    def gradients(function: Callable[..., Tensor]) -> Any:
        leaves = [each.detach().clone().requires_grad_() for each in inputs]
        out = function(*(each.clone() for each in leaves)).flatten()
        if not out.requires_grad:
            return list(map(torch.zeros_like, leaves))
        weights = torch.arange(len(out), dtype=out.dtype, device=out.device).cos()
        return torch.autograd.grad(out, leaves, weights, materialize_grads=True)

    with torch.inference_mode(False), torch.enable_grad():
        try:
            given = gradients(theirs)
        except RuntimeError:  # code for inference alone has no gradient to differ from
            return True
        pairs = zip(given, gradients(ours))
        return all((a - b).abs().max() <= 1e-3 * b.abs().max() + 1e-3 for a, b in pairs)


def norm_trains_as(layer: nn.Module, form: Callable[..., Tensor], *inputs: Tensor) -> bool:
    """In training mode, whatever its mode is now. The first of the inputs is its weight."""

    def theirs(weight: Tensor, *rest: Tensor) -> Any:
        twin = with_parameters(layer, lambda _: weight)
        twin.training = True
        return type(layer).forward(twin, *rest)

    drops = any(isinstance(each, nn.Dropout) and each.p > 0 for each in layer.modules())
    return not drops and same_gradients(theirs, form, *inputs)


def with_parameters(layer: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    """A shallow copy of the layer with each parameter changed."""
    twin = copy.copy(layer)
    twin._parameters = {
        name: None if each is None else change(each.detach())
        for name, each in layer._parameters.items()
    }
    return twin


def own_forward(layer: nn.Module, x: Tensor) -> Tensor:
    """The layer's result, without its hooks."""
    return type(layer).forward(layer, x)


def is_plain(weight: Tensor) -> bool:
    """A quantiser may have put a subclass with its own ops in its place since the swap."""
    return type(weight) in (nn.Parameter, Tensor, FakeTensor, FunctionalTensor)


def takes(layer: Any, forward: Forward, x: Any) -> bool:
    """Whether `forward` gives what the layer would for this argument, in the same type."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        return False
    if x.is_nested or x.layout is not torch.strided or x.ndim == 0:
        return False
    weight = layer.weight
    if weight is not None and not is_plain(weight):
        return False
    if cast := autocasting(x):
        trains = layer.training and torch.is_grad_enabled()
        if not trains and forward not in (_linear, _transposed_linear):
            return False
    if weight is None:
        return bool(x.shape[-1] == layer.normalized_shape[0])
    return bool(weight.dtype in FLOATS if cast else weight.dtype == x.dtype)


class Replaced:
    """Comes before a layer's own class, so the layer keeps its parameters, hooks and methods."""

    _rocke_original: type[nn.Module]
    # What `put_on_rocke` was given: a function for `Swapped`, or another subclass of this.
    _rocke_forward: Forward
    # Classes that come after the layer's own, where its calls of super() find them.
    _rocke_bases: tuple[type, ...] = ()
    _rocke_version: Hashable  # as it was when the class was made

    @classmethod
    def _rocke_version_of(cls, original: type[nn.Module]) -> Hashable:
        """It changes when `_rocke_members` must be made again."""
        return None

    @classmethod
    def _rocke_members(cls, original: type[nn.Module]) -> dict[str, Any]:
        """Methods that depend on the layer's own class."""
        return {}

    def _rocke_release(self) -> None:
        """Takes back whatever was done to the layer besides its class."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        kind = type(self)
        return _blank, (kind._rocke_original, kind._rocke_forward), self.__getstate__()


class ForTraining(Replaced):
    """A module that runs its own code in eval mode."""


class Swapped(Replaced):
    """A layer of one argument."""

    # Ranges of row counts at which PyTorch was faster.
    _rocke_slower: tuple[tuple[int, int], ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kind = type(self)
        if (
            len(args) == 1
            and not kwargs
            and takes(self, kind._rocke_forward, args[0])
            and not (self._rocke_slower and is_slower(self, count_rows(args[0])))
        ):
            return kind._rocke_forward(self, args[0])
        return kind._rocke_original.forward(self, *args, **kwargs)

    def _rocke_release(self) -> None:
        vars(self).pop("_rocke_slower", None)


def is_slower(layer: Swapped, rows: int) -> bool:
    return any(least <= rows <= most for least, most in layer._rocke_slower)


def count_rows(x: Tensor) -> int:
    return x.numel() // max(x.shape[-1], 1)  # type: ignore[no-any-return]


def _base_for(forward: Any) -> Any:
    return forward if isinstance(forward, type) else Swapped


def _present_class(original: Any, forward: Any) -> type:
    return _swapped_class(original, forward, _base_for(forward)._rocke_version_of(original))


@cache
def _swapped_class(original: Any, forward: Any, version: Hashable) -> type:
    base = _base_for(forward)
    members = {"_rocke_original": original, "_rocke_forward": staticmethod(forward)}
    members |= base._rocke_members(original) | {"_rocke_version": version, "__module__": __name__}
    return type(f"Rocke{original.__name__}", (base, original, *base._rocke_bases), members)


def put_on_rocke(layer: Any, forward: Any) -> None:
    """`forward` is a `Forward`, or a subclass of `Replaced`."""
    layer.__class__ = _present_class(layer.__class__, forward)


def take_off_rocke(layer: Any) -> None:
    kind = type(layer)
    original = getattr(kind, "_rocke_original", None)
    if original is None:
        return
    ours = _swapped_class(original, kind._rocke_forward, kind._rocke_version)
    layer._rocke_release()
    if kind is ours:
        layer.__class__ = original
    # A parametrization, say, has since given the layer a class that derives from ours.
    for later in kind.__mro__:
        if ours in later.__bases__:
            later.__bases__ = tuple(original if base is ours else base for base in later.__bases__)


def _blank(original: Any, forward: Any) -> Any:
    return object.__new__(_present_class(original, forward))
