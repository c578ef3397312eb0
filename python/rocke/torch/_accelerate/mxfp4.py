"""gpt-oss's experts in MXFP4.

A module holds a checkpoint's blocks and scales, or else Transformers has wrapped them for Triton's
kernels. On Hopper it also reorders their bytes, which are put back while rocke has the module.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from rocke.torch._accelerate.changes import Changes, put_forward_aside, put_forward_back
from rocke.torch._accelerate.probes import attempt, first_line, probing
from rocke.torch._layers import HALVES, Replaced, records_gradient
from rocke.torch._operations import call

_PRODUCTS = {"gate_up_proj": "gate_up", "down_proj": "down"}
_MODULE = "transformers.integrations.mxfp4"


class Mxfp4Experts(Replaced):
    _rocke_part, _rocke_ops = "quantized", "fused_moe, on MXFP4 weights"

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        routed = len(args) == 3 and not keywords and all(isinstance(t, Tensor) for t in args)
        if routed and args[0].ndim == 2 and _takes(self, args[0], args[2]):
            return _run(self, *args)
        return self._rocke_original.forward(self, *args, **keywords)

    def _rocke_release(self: Any) -> None:
        for name, layout in vars(self).pop("_rocke_layouts").items():
            storage = getattr(self, name).storage
            storage.data, storage.layout = layout.swizzle_data(storage.data), layout


class Mxfp4Block(Replaced):
    """Transformers' own goes past its router and its experts, to Triton's kernels."""

    _rocke_part, _rocke_ops = "quantized", "its experts, after its own router"

    def forward(self: Any, hidden_states: Tensor) -> Any:
        if _takes(self.experts, hidden_states, self.router.weight):
            return _run_block(self, self.experts, hidden_states)
        own = vars(self).get("_rocke_own_forward")
        return own(hidden_states) if own else self._rocke_original.forward(self, hidden_states)

    def _rocke_release(self: Any) -> None:
        put_forward_back(self)


def _takes(experts: Any, x: Tensor, other: Tensor) -> bool:
    biases = (experts.gate_up_proj_bias, experts.down_proj_bias)
    return x.dtype in HALVES and not records_gradient(x, other, *biases)


def _run_block(block: Any, experts: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    rows = hidden.reshape(-1, hidden.shape[-1])
    logits, weights, ids = block.router(rows)
    return experts(rows, ids, weights).view(hidden.shape), logits


def _run(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    tensors = {"x": x, "topk_weights": weights, "topk_ids": ids}
    for name, port in _PRODUCTS.items():
        codes, scales = _codes_and_scales(experts, name)
        tensors |= {f"w_{port}": codes, f"scale_{port}": scales.view(torch.float8_e8m0fnu)}
        tensors[f"bias_{port}"] = getattr(experts, f"{name}_bias")
    options = {
        "w_format": torch.float4_e2m1fn_x2, "group_size": 32, "activation": "swiglu_clamped",
        "interleaved": True, "gate_alpha": float(experts.alpha), "gate_limit": float(experts.limit),
    }  # fmt: skip
    return call("fused_moe", tensors | options, *tensors.values())


def _codes_and_scales(experts: Any, name: str) -> tuple[Tensor, Tensor]:
    """[experts, N, K / 2] and [experts, N, K / 32]."""
    if (blocks := getattr(experts, f"{name}_blocks", None)) is not None:
        return blocks.flatten(2), getattr(experts, f"{name}_scales")
    codes, scales = (each.layout.unswizzle_data(each.data).mT for each in _storages(experts, name))
    return codes, scales


def _storages(experts: Any, name: str) -> tuple[Any, Any]:
    scales = getattr(experts, f"{name}_precision_config").weight_scale
    return getattr(experts, name).storage, scales.storage


def is_mxfp4(module: nn.Module) -> bool:
    names = ("gate_up_proj_blocks", "gate_up_proj_precision_config")
    return any(hasattr(module, name) for name in names)


def take(model: nn.Module, changes: Changes) -> dict[nn.Module, str]:
    """Gives the reason for each module of such experts that stays."""
    kept = {}
    parents = {child: each for each in model.modules() for child in each.children()}
    for experts in model.modules():
        if isinstance(experts, Replaced) or not is_mxfp4(experts):
            continue
        block = parents.get(experts)
        block = (
            block if getattr(getattr(block, "forward", None), "__module__", "") == _MODULE else None
        )
        if reason := _refusal(experts, block):
            kept[experts] = reason
            continue
        changes.replace(experts, Mxfp4Experts)
        _put_in_order(experts)
        if block is not None:
            changes.replace(block, Mxfp4Block)
            put_forward_aside(block)
    return kept


def _reordered(experts: Any) -> dict[str, Any]:
    """The layouts of the wrapped weights, where they are not the scales' plain one."""
    wrapped = (name for name in _PRODUCTS if not hasattr(experts, f"{name}_blocks"))
    pairs = {name: _storages(experts, name) for name in wrapped}
    return {
        name: a.layout for name, (a, b) in pairs.items() if type(a.layout) is not type(b.layout)
    }


def _put_in_order(experts: Any) -> None:
    experts._rocke_layouts = _reordered(experts)
    for name in experts._rocke_layouts:
        codes, scales = _storages(experts, name)
        codes.data = _codes_and_scales(experts, name)[0].contiguous().mT
        codes.layout = scales.layout


def _can_be_undone(experts: Any) -> bool:
    return all(
        torch.equal(layout.swizzle_data(layout.unswizzle_data(data)), data)
        for name, layout in _reordered(experts).items()
        for data in [getattr(experts, name).storage.data]
    )


def _refusal(experts: Any, block: Any) -> str | None:
    if "forward" in vars(experts) or any(hasattr(each, "_is_hooked") for each in (experts, block)):
        return "it has a forward of its own, or is spread over several devices"
    if not attempt(_can_be_undone, experts):
        return "its weights are in a layout that rocke does not know"
    try:
        agrees = _probe(experts, block)
    except (AttributeError, TypeError, ValueError) as error:
        return first_line(error)
    if agrees is None:
        return "its own forward does not run here, so no probe can show what it computes"
    return None if agrees else "a probe shows that it does not compute gpt-oss's experts"


def _probe(experts: Any, block: Any) -> bool | None:
    count, width = experts.down_proj_bias.shape
    device = experts.down_proj_bias.device
    dtype = torch.bfloat16 if block is None else block.router.weight.dtype
    with probing() as random:
        x = (random(9, width) * torch.logspace(-1, 1, 9)[:, None]).to(device, dtype)
        weights, ids = (
            each.to(device) for each in random(9, count).softmax(-1).topk(min(count, 2))
        )
    with torch.no_grad():
        if block is None:
            ours = _run(experts, x, ids, weights)
            theirs = attempt(experts.forward, x, ids, weights.to(dtype))
        else:
            ours = _run_block(block, lambda *routed: _run(experts, *routed), x)[0]
            # On the host, Transformers' block would download a kernel.
            if device.type == "cpu" and type(experts) is sys.modules[_MODULE].Mxfp4GptOssExperts:
                return True
            theirs = attempt(lambda: block.forward(x[None])[0][0])
    if theirs is None or theirs.shape != ours.shape:
        return None if theirs is None else False
    # Two routers may break a tie in different ways.
    errors = (ours - theirs).float().norm(dim=-1) / theirs.float().norm(dim=-1)
    return bool(errors.sort().values[-1 if block is None else -2] < 0.04)
