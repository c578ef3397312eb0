"""Attention, forward and with its backward pass, beside each back end of PyTorch's SDPA."""

import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rocke
from drawn.contest import Call, Case, Tensors
from drawn.report import Goal
from drawn.sizes import Sizes
from rocke import tuning

FORWARD, BOTH = "Attention, forward", "Attention, forward and backward"
GOALS = {FORWARD: Goal(1.10, 0.88), BOTH: Goal(1.05, 0.88)}
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
DIMS = (40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256)
MOST_PRODUCTS, MOST_TOKENS = 2**39, 32768


def draw(seed: int) -> list[Case]:
    sizes = Sizes(seed)

    def problem(op: str, dim: int) -> Case:
        while True:
            length = sizes.size(128, 16384, sizes.pick(1, 64, 128, 128))
            batch = sizes.size(1, max(min(MOST_TOKENS // length, 64), 1))
            heads = sizes.pick(8, 12, 16, 16, 20, 24, 32, 32, 40, 64)
            if batch * heads * length**2 * dim <= MOST_PRODUCTS:
                break
        group = sizes.pick(1, 1, 1, *(each for each in (2, 4, 8) if heads % each == 0))
        fields = {"batch": batch, "heads": heads, "kv_heads": heads // group, "seqlen": length}
        fields |= {"causal": sizes.pick(False, True), "dtype": sizes.pick("bf16", "bf16", "f16")}
        return case(tuning.problem(op, head_dim=dim, **fields))

    forward = [problem("attention", dim) for dim in DIMS * 3]
    return forward + [problem("attention_backward", dim) for dim in DIMS * 2]


def case(problem: Any) -> Case:
    if problem.op == "attention":
        return Case(FORWARD, problem, _peers)
    return Case(BOTH, problem, _peers, first=_our_forward)


def _our_forward(problem: Any, tensors: Tensors) -> None:
    q, k, v = (tensors[name] for name in "qkv")
    tensors["out"], tensors["lse"] = rocke.ops.attention(
        q, k, v, causal=problem.causal, return_lse=True
    )


def _peers(problem: Any, tensors: Tensors) -> dict[str, Call]:
    def forward(backend: SDPBackend, *qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (each.transpose(1, 2) for each in qkv)
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=bool(problem.causal), enable_gqa=q.shape[1] != k.shape[1]
            ).transpose(1, 2)

    def both(backend: SDPBackend, *qkv: torch.Tensor) -> Tensors:
        leaves = [each.detach().requires_grad_() for each in qkv]
        gradients = torch.autograd.grad(forward(backend, *leaves), leaves, tensors["dout"])
        return dict(zip(("dq", "dk", "dv"), gradients))

    run = forward if problem.op == "attention" else both
    peers = {}
    for name, backend in BACKENDS.items():
        call = partial(run, backend, *(tensors[each] for each in "qkv"))
        # A back end that does not take the problem warns, and then raises.
        with warnings.catch_warnings(), suppress(RuntimeError):
            warnings.simplefilter("ignore")
            call()
            peers[name] = call
    return peers
