"""A layer of experts on a GPU, beside PyTorch's grouped products and its products by expert.

Each rival takes several routings in turn, so that the weights of a few tokens come from memory.
With --train, it times the forward and the backward pass of freshly drawn layers instead.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from gpu_timing import in_rotation, seconds_each
from torch import Tensor
from torch.nn import functional

import rocke.torch
from rocke import ops, quantize

ROUTINGS = 8


def gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def grouped(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(len(down), device=x.device, dtype=ids.dtype)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    inner = gated(torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends))
    rows = torch._grouped_mm(inner, down.mT, ends)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, -1)
    return (weights.to(x.dtype)[:, None] @ rows)[:, 0]


def by_expert(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor
) -> Callable[[], Tensor]:
    """The host reads the routing here, once, so PyTorch is not charged for that."""
    shares = []
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        shares.append((expert, tokens, weights[tokens, choices, None].to(x.dtype)))

    def run() -> Tensor:
        out = torch.zeros_like(x)
        for expert, tokens, weight in shares:
            rows = gated(x[tokens] @ gate_up[expert].T) @ down[expert].T
            out.index_add_(0, tokens, rows * weight)
        return out

    return run


def in_blocks(weights: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weights.unflatten(2, (-1, 128)).unflatten(1, (-1, 128)).float()
    scales = blocks.abs().amax((2, 4), keepdim=True) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).view(weights.shape), scales[:, :, 0, :, 0]


def in_mxfp4(weights: Tensor) -> dict[str, object]:
    """Random codes in the shape of `weights`."""
    shape = (*weights.shape[:2], weights.shape[2] // 32)
    codes = torch.randint(256, (*shape, 16), dtype=torch.uint8, device="cuda")
    return quantize.from_mxfp4(codes, torch.full(shape, 120, dtype=torch.uint8, device="cuda"))


class Layer(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int
    tokens: int


def drawn(draw: random.Random, most_bytes: float) -> Layer:
    """One whose weights and rows take at most so many bytes."""
    while True:
        layer = Layer(
            draw.choice([8, 16, 32, 64, 128, 256]),
            draw.choice([2, 4, 6, 8]),
            draw.choice([1024, 1536, 2048, 2880, 4096, 5120, 6144, 7168]),
            draw.choice([512, 768, 1024, 1408, 2048, 2880, 4096, 8192, 14336]),
            draw.choice([2048, 3000, 4096, 8192, 16384]),
        )
        experts, top, hidden, inner, tokens = layer
        size = 6 * experts * hidden * inner + 2 * tokens * top * (hidden + 3 * inner)
        if 2 * top <= experts and size <= most_bytes:
            return layer


def training_inputs(layer: Layer) -> tuple[list[Tensor], Tensor, Tensor]:
    """The tensors that have gradients, the ids, and the result's gradient."""
    experts, top, hidden, inner, tokens = layer
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    # The most popular experts get several times their share.
    weights, ids = ops.topk_softmax(
        normal(tokens, experts) + 0.5 * normal(experts), top, renormalize=True
    )
    gate_up = normal(experts, 2 * inner, hidden).div_(hidden**0.5)
    down = normal(experts, hidden, inner).div_(inner**0.5)
    leaves = [normal(tokens, hidden), gate_up, down, weights.bfloat16()]
    return leaves, ids.long(), normal(tokens, hidden)


def as_transformers(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """The steps of its grouped_mm experts, less those for ids that name no expert."""
    sorted_ids, order = ids.flatten().sort()
    ends = sorted_ids.int().histc(len(down), 0, len(down) - 1).cumsum(0, dtype=torch.int32)
    inner = gated(torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends))
    rows = torch._grouped_mm(inner, down.mT, ends) * weights.flatten()[order, None]
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device=x.device)
    return rows[places].view(*ids.shape, -1).sum(1)


def step(
    layer: Callable[..., Tensor], leaves: list[Tensor], ids: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    leaves = [each.detach().requires_grad_() for each in leaves]
    return torch.autograd.grad(layer(*leaves, ids), leaves, grad)


def bare_products(leaves: list[Tensor], ids: Tensor) -> Callable[[], None]:
    """PyTorch's six grouped products of a step, with nothing between them."""
    x, gate_up, down, _ = leaves
    ends = ids.flatten().bincount(minlength=len(down)).cumsum(0, dtype=torch.int32)
    rows, both = (x.new_empty(ids.numel(), n).normal_() for n in gate_up.shape[:0:-1])
    inner = both.view(-1)[: both.numel() // 2].view(len(both), -1)

    def run() -> None:
        for given, weight, dresult in ((rows, gate_up, both), (inner, down, rows)):
            for a, b in ((given, weight.mT), (dresult, weight), (dresult.T, given)):
                torch._grouped_mm(a, b, ends)

    return run


def train(count: int, seed: int, most_bytes: float) -> None:
    draw = random.Random(seed)
    ratios: dict[str, list[float]] = {"eager": [], "compiled": [], "bare products": []}
    for layer in (drawn(draw, most_bytes) for _ in range(count)):
        torch.compiler.reset()
        inputs = training_inputs(layer)
        rivals: dict[str, Callable[[], object]] = {
            "rocke": partial(step, rocke.torch.fused_moe, *inputs),
            "eager": partial(step, as_transformers, *inputs),
            "compiled": partial(step, torch.compile(as_transformers, dynamic=False), *inputs),
            "bare products": bare_products(*inputs[:2]),
        }
        for ours, theirs in zip(
            step(rocke.torch.fused_moe, *inputs), step(as_transformers, *inputs)
        ):
            if not (error := float((ours - theirs).norm() / theirs.norm())) < 2**-6:
                raise SystemExit(f"a gradient of {layer} has a relative error of {error}")
        times = seconds_each(rivals, 5)
        for name, own in ratios.items():
            own.append(times[name] / times["rocke"])
        rate = 18e-12 * layer.tokens * layer.top * layer.hidden * layer.inner / times["rocke"]
        shown = ", ".join(f"{own[-1]:.2f}x {name}" for name, own in ratios.items())
        print(f"{layer}: {times['rocke'] * 1e3:.2f} ms, {rate:.0f} TFLOP/s, {shown}")
    for name, own in ratios.items():
        print(f"{name}: geometric mean {geometric_mean(own):.2f}, worst {min(own):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", nargs="*", type=int, default=[1, 64, 4096])
    for name, default in (("experts", 8), ("top", 2), ("hidden", 4096), ("inner", 7168)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--train", type=int, metavar="LAYERS", help="how many to draw")
    parser.add_argument("--seed", type=int, default=0, help="of those layers")
    parser.add_argument("--gigabytes", type=float, default=12, help="of their weights and rows")
    options = parser.parse_args()
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    if options.train:
        return train(options.train, options.seed, options.gigabytes * 1e9)
    experts, hidden, inner = options.experts, options.hidden, options.inner
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    gate_up = normal(experts, 2 * inner, hidden) / hidden**0.5
    down = normal(experts, hidden, inner) / inner**0.5
    narrow, scales = zip(in_blocks(gate_up), in_blocks(down))
    in_fp8 = partial(ops.fused_moe, scale_gate_up=scales[0], scale_down=scales[1])
    tiny = in_mxfp4(gate_up), in_mxfp4(down)
    ways: dict[str, Callable[..., Callable[[], Tensor]]] = {
        "rocke": lambda x, *routing: partial(ops.fused_moe, x, gate_up, down, *routing),
        "grouped": lambda x, *routing: partial(grouped, x, gate_up, down, *routing),
        "by expert": lambda x, *routing: by_expert(x, gate_up, down, *routing),
        "rocke fp8": lambda x, *routing: partial(in_fp8, x, *narrow, *routing),
        "rocke mxfp4": lambda x, *routing: partial(ops.fused_moe, x, *tiny, *routing),
    }
    copy = seconds_each({"copy": partial(torch.empty_like(down).copy_, down)})["copy"]
    for tokens in options.tokens:
        x, count = normal(tokens, hidden), ROUTINGS if tokens <= 8 else 1
        routings = [
            ops.topk_softmax(normal(tokens, experts), options.top, renormalize=True)
            for _ in range(count)
        ]
        exact = by_expert(x.float(), gate_up.float(), down.float(), *routings[0])()
        for name in list(ways)[:-1]:
            error = float((ways[name](x, *routings[0])() - exact).norm() / exact.norm())
            if not error < (0.1 if "fp8" in name else 2**-7):
                raise SystemExit(f"{name} has a relative error of {error}")
        rivals = {name: in_rotation(way(x, *r) for r in routings) for name, way in ways.items()}
        times = seconds_each(rivals, 5, 0.005, count)
        ratio = min(times["grouped"], times["by expert"]) / times["rocke"]
        shown = ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in times.items())
        rate = 6e-12 * tokens * options.top * hidden * inner / times["rocke"]
        # An expert is three matrices, and the copy reads and writes one of each expert.
        chosen = sum(len(ids.unique()) for _, ids in routings) / count
        share = 3 * chosen / times["rocke"] / (2 * experts / copy)
        print(
            f"{tokens:5} tokens: {rate:.0f} TFLOP/s, weights at {share:.0%} of a copy's rate, "
            f"{ratio:.2f}x PyTorch's best; {shown}"
        )


if __name__ == "__main__":
    main()
