"""Attention's backward pass alone, beside that of each back end of PyTorch's SDPA.

The peers are never asked to be deterministic. Ragged batches have only flash for a peer, since
cuDNN's pass for those cannot be captured in a graph.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from drawn.attention import BACKENDS, MOST_PRODUCTS, MOST_TOKENS
from drawn.contest import Call, Case, Tensors
from drawn.report import Goal
from drawn.sizes import Sizes
from rocke import tuning

ANY_ORDER, DETERMINISTIC = "Attention, backward", "Attention, deterministic backward"
GOALS = {ANY_ORDER: Goal(1.10, 0.95), DETERMINISTIC: Goal(1.05, 0.95)}
DIMS = (64, 64, 128, 128, 128, 256)


def draw(seed: int) -> list[Case]:
    sizes = Sizes(seed)
    cases = []
    for dim in DIMS * 4:
        while True:
            length = sizes.size(300, 16384, sizes.pick(1, 128))
            batch = sizes.size(1, min(MOST_TOKENS // length, 32))
            heads = sizes.pick(8, 12, 16, 16, 24, 32, 32)
            if batch * heads * length**2 * dim <= MOST_PRODUCTS:
                break
        group = sizes.pick(1, 1, *(each for each in (2, 4, 8) if heads % each == 0))
        fields = {"batch": batch, "heads": heads, "kv_heads": heads // group, "seqlen": length}
        fields |= {"causal": sizes.pick(False, True), "dtype": sizes.pick("bf16", "bf16", "f16")}
        fields["ragged"] = batch > 2 and sizes.pick(False, False, True)
        for deterministic in (False, True):
            options = {"head_dim": dim, "deterministic": deterministic}
            cases.append(case(tuning.problem("attention_backward", **options | fields)))
    return cases


def case(problem: Any) -> Case:
    return Case(DETERMINISTIC if problem.deterministic else ANY_ORDER, problem, _peers)


def _forward_passes(problem: Any, tensors: Tensors) -> dict[str, Callable[..., torch.Tensor]]:
    causal = bool(problem.causal)

    def dense(name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(BACKENDS[name]):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
            )

    if not problem.ragged:
        return {name: partial(dense, name) for name in ("flash", "cuDNN")}
    starts, flash = tensors["cu_seqlens_q"], torch.ops.aten._flash_attention_forward
    lengths = starts, starts, *[int(starts.diff().max())] * 2
    return {"flash": lambda *qkv: flash(*qkv, *lengths, 0.0, causal, False)[0]}


def _peers(problem: Any, tensors: Tensors) -> dict[str, Call]:
    def turned(x: torch.Tensor) -> torch.Tensor:
        return x if problem.ragged else x.transpose(1, 2)

    # Autograd's engine would go back to the forward pass's stream, which no graph captures.
    @torch.no_grad()
    def backward(out: torch.Tensor) -> Tensors:
        gradients = out.grad_fn(turned(tensors["dout"]))
        return dict(zip(("dq", "dk", "dv"), map(turned, gradients[:3])))

    peers = {}
    for name, forward in _forward_passes(problem, tensors).items():
        # A back end that does not take the problem warns, and then raises.
        with warnings.catch_warnings(), suppress(RuntimeError):
            warnings.simplefilter("ignore")
            out = forward(*(turned(tensors[each]).detach().requires_grad_() for each in "qkv"))
            backward(out)
            peers[name] = partial(backward, out)
    return peers
