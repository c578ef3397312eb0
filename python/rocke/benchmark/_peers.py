"""The same work through PyTorch, which calls cuBLAS and cuDNN, or hipBLASLt and MIOpen."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from rocke._native import Device
from rocke.timing import Call

Named = dict[str, Any]
# In norm. It is there to show that a peer does the same work, not to judge its rounding.
_MOST_DIFFERENCE = 0.03


def obstacle(device: Device) -> str | None:
    if device.emulated:
        return "peers need a GPU"
    if find_spec("torch") is None:
        return "peers need PyTorch"
    import torch

    usable = torch.cuda.is_available() and bool(torch.version.hip) == device.name.startswith("hip")
    return None if usable else f"this PyTorch cannot use {device.name}"


def to_torch(array: Any, device: Device) -> Any:
    import torch

    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    on_gpu = bits.to(f"cuda:{device.name.partition(':')[2]}")
    return on_gpu.view(getattr(torch, array.dtype.name))


def agreeing(
    op: str,
    tensors: Named,
    options: Named,
    more: Mapping[str, Callable[[Named, Named], Call]],
    notes: list[str],
    expected: Any = None,
) -> dict[str, Call]:
    """The peers that give `expected`, or else the result in `tensors`. The others get a note."""
    peers = _PEERS[op](tensors, options) if op in _PEERS else {}
    peers |= {name: make(tensors, options) for name, make in more.items()}
    if not peers:
        notes.append(f"there is no peer for {op}")
    kept = {}
    for name, call in peers.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result: Any = call()
            ours = (tensors["out"] if expected is None else expected).float()
            difference = float((result.float().reshape(ours.shape) - ours).norm() / ours.norm())
        except (RuntimeError, TypeError, ValueError) as error:
            notes.append(f"{name} cannot run it: {str(error).splitlines()[0]}")
            continue
        if difference <= _MOST_DIFFERENCE:
            kept[name] = call
        else:
            notes.append(f"{name} is left out, since its result differs by {difference:.0%}")
    return kept


def _activated(call: Callable[[], Any], activation: str | None) -> Call:
    from torch.nn import functional

    if activation is None:
        return call
    if activation == "gelu_tanh":
        return lambda: functional.gelu(call(), approximate="tanh")
    function = getattr(functional, activation, lambda x: x)
    return lambda: function(call())


def _gemm(tensors: Named, options: Named) -> dict[str, Call]:
    import torch

    a, b, bias = tensors["a"].squeeze(0), tensors["b"].squeeze(0), tensors.get("bias")
    if bias is None:
        product = partial(torch.matmul, a, b)
    else:
        product = partial(torch.addmm if a.ndim == 2 else torch.baddbmm, bias, a, b)
    name = "hipBLASLt" if torch.version.hip else "cuBLAS"
    return {name: _activated(product, options.get("activation"))}


def _attention(tensors: Named, options: Named) -> dict[str, Call]:
    from torch.nn import attention, functional

    q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
    settings = {"is_causal": bool(options.get("causal")), "enable_gqa": q.shape[1] != k.shape[1]}

    def run(backend: Any) -> Any:
        with attention.sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, **settings).transpose(1, 2)

    backends = {"cuDNN": "CUDNN", "flash": "FLASH", "efficient": "EFFICIENT"}
    return {
        f"SDPA {name}": partial(run, getattr(attention.SDPBackend, f"{prefix}_ATTENTION"))
        for name, prefix in backends.items()
    }


def _conv2d(tensors: Named, options: Named) -> dict[str, Call]:
    import torch

    x, w = (tensors[name].permute(0, 3, 1, 2) for name in "xw")
    settings = {k: options[k] for k in ("stride", "padding", "dilation", "groups") if k in options}

    def run() -> Any:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return torch.conv2d(x, w, tensors.get("bias"), **settings).permute(0, 2, 3, 1)

    return {"MIOpen" if torch.version.hip else "cuDNN": _activated(run, options.get("activation"))}


def _norm(name: str, tensors: Named, options: Named) -> dict[str, Call]:
    from torch.nn import functional

    x, parts = tensors["x"], [tensors[key] for key in ("weight", "bias") if key in tensors]
    return {"PyTorch": partial(getattr(functional, name), x, x.shape[-1:], *parts)}


_PEERS: dict[str, Callable[[Named, Named], dict[str, Call]]] = {
    "gemm": _gemm,
    "attention": _attention,
    "conv2d": _conv2d,
    "rms_norm": partial(_norm, "rms_norm"),
    "layer_norm": partial(_norm, "layer_norm"),
    "softmax": lambda tensors, _: {"PyTorch": partial(tensors["x"].softmax, -1)},
}
