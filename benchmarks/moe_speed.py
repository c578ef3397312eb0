"""A layer of experts on a GPU, beside PyTorch's grouped products and its products by expert.

Each rival takes several routings in turn, so that the weights of a few tokens come from memory.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from gpu_timing import in_rotation, seconds_each
from torch import Tensor
from torch.nn import functional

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", nargs="*", type=int, default=[1, 64, 4096])
    for name, default in (("experts", 8), ("top", 2), ("hidden", 4096), ("inner", 7168)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    experts, hidden, inner = options.experts, options.hidden, options.inner
    torch.manual_seed(0)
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
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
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
