"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from rocke.torch._gradients import Wanted
from rocke.torch._library import check_constant
from rocke.torch._operations import call, gradient


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    norm_offset: float | None = None,
) -> Tensor:
    """As `rocke.ops.rotary`: x is [..., sequence, heads, dim], and a table [positions, pairs].

    x and norm_weight have gradients. Asking for that of cos or sin raises NotImplementedError.
    """
    check_constant("norm_eps", norm_eps)
    check_constant("norm_offset", norm_offset)
    arguments = {
        "x": x, "cos": cos, "sin": sin, "positions": positions, "interleaved": interleaved,
        "norm_weight": norm_weight, "norm_eps": norm_eps, "norm_offset": norm_offset,
    }  # fmt: skip
    return call("rotary", arguments, x, cos, sin, positions, norm_weight)


def _unread(values: dict[str, Any]) -> list[str]:
    return ["x"] if values["norm_weight"] is None else []


@gradient("rotary", unread=_unread)
def _backward(
    grad_out: Tensor,
    wanted: Wanted,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool | None,
    norm_weight: Tensor | None,
    norm_eps: float | None,
    norm_offset: float | None,
) -> dict[str, Tensor]:
    if tables := sorted(wanted.keys() & {"cos", "sin"}):
        raise NotImplementedError(
            f"rocke::rotary has no gradient for {tables[0]}. Detach it, or rotate with PyTorch."
        )
    dx, dweight = torch.ops.rocke.rotary_backward.default(
        grad_out,
        cos,
        sin,
        positions,
        x,
        norm_weight,
        interleaved=interleaved,
        norm_eps=norm_eps,
        norm_offset=norm_offset,
        frozen_weight=None if "norm_weight" in wanted else True,
    )
    return {"x": dx, "norm_weight": dweight}
