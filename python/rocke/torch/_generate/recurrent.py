"""The ops of linear attention, traced for one whole sequence, on packed ones with their states."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocke.torch._fusion.nodes import arguments, name_of
from rocke.torch._generate.nodes import tensors_of
from rocke.torch._generate.pages import Form

RECURRENT = ("rocke.causal_conv1d", "rocke.gated_delta_rule")
_OWN_STATE = ("state", "slots", "initial_state", "has_initial_state", "cu_seqlens")


def state_form(node: Node, traced: int) -> Form:
    """Of one sequence."""
    given = arguments(node)
    value = {name: tensors_of(each)[0] for name, each in given.items() if isinstance(each, Node)}
    tokens = value["x" if "x" in value else "v"]
    if value.keys() & _OWN_STATE or tokens.shape[:2] != (1, traced):
        raise NotImplementedError(f"it keeps a state of its own for {name_of(node)}")
    if "x" in value:
        channels, taps = value["w"].shape
        return (channels, max(taps - 1, 1)), tokens.dtype
    return (tokens.shape[2], value["k"].shape[3], tokens.shape[3]), torch.float32


def run_with_state(given: dict[str, Any], state: Tensor, starts: Tensor | None) -> Any:
    """Without `starts`, each sequence has one token."""
    ops = torch.ops.rocke
    if "x" in given:
        packed = {"x": given["x"][0], "state": state, "cu_seqlens": starts}
        return ops.causal_conv1d.default(**given | packed)[None]
    packed = {key: given[key][0] for key in ("q", "k", "v", "g", "beta")}
    packed |= {key: given[key] for key in ("scale", "normalize")}
    if starts is None:
        return ops.gated_delta_step.default(**packed, state=state)[None], None
    states = {"initial_state": state, "final_state": state}
    return ops.gated_delta_rule.into(**packed, **states, cu_seqlens=starts)[0][None], None
