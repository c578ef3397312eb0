"""A problem's tensors, made on the GPU."""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

import rocke

MOST_ELEMENTS = 2**29
TYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "fp8e4m3": torch.float8_e4m3fn,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
}


def tensors_in(call: str) -> Iterator[tuple[str, torch.dtype, list[int], list[int]]]:
    for name, dtype, *lists in re.findall(r"(\w+)=(\w+)\[([\d,]*)\](?:/\[([\d,]*)\])?", call):
        shape, strides = ([int(each) for each in text.split(",") if each] for text in lists)
        yield name, TYPES[dtype], shape, strides


@cache
def _noise(dtype: torch.dtype) -> torch.Tensor:
    if dtype in (torch.int8, torch.uint8):
        return torch.randint(256, (MOST_ELEMENTS,), dtype=torch.uint8, device="cuda").view(dtype)
    return (torch.randn(MOST_ELEMENTS, device="cuda") / (10 if dtype.itemsize > 1 else 1)).to(dtype)


def _values(problem: Any, name: str, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    """Flat. Indices are valid and evenly spread, and gates and scales are of a usual size."""
    count = math.prod(shape)
    if name == "block_table":
        return torch.randperm(count)
    if name.startswith("cu_seqlens") and getattr(problem, "ragged", False):
        tokens = problem.batch * problem.seqlen
        order = torch.randperm(tokens - 1, generator=torch.Generator().manual_seed(tokens))
        return torch.tensor([0, *sorted((order[: count - 2] + 1).tolist()), tokens])
    if name == "cu_seqlens_q":
        return torch.arange(count) * problem.queries
    if name == "seqlens_k":
        return torch.full((count,), problem.seqlen)
    if name == "topk_ids":
        return torch.rand(shape[0], problem.experts).topk(shape[1]).indices.flatten()
    if name == "group_sizes":
        return torch.randint(count, (problem.m,)).bincount(minlength=count)
    if dtype in (torch.int32, torch.int64):
        return torch.arange(count, device="cuda")
    if "scale" in name or name in ("g", "beta", "topk_weights", "smooth"):
        return (torch.rand(count, device="cuda") / 2 + 0.25) * (-0.1 if name == "g" else 1)
    return torch.full((count,), 8) if name == "zero_b" else _noise(dtype)[:count].clone()


def tensors_for(problem: Any, arch: str) -> dict[str, torch.Tensor]:
    """All of a problem's, made on the GPU, since the host would take longer than the timing."""
    made = {}
    for name, dtype, shape, strides in tensors_in(problem.plan(arch).call):
        flat = _values(problem, name, dtype, shape).to("cuda", dtype)
        made[name] = flat.as_strided(shape, strides) if strides else flat.view(shape)
    if problem.op == "attention_backward":
        starts = {name: each for name, each in made.items() if name.startswith("cu_seqlens")}
        made["out"], made["lse"] = rocke.ops.attention(
            *(made[name] for name in "qkv"), causal=problem.causal, return_lse=True, **starts
        )
    return made
