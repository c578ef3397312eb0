"""What rocke.batch_invariant() costs on a GPU, for a layer of a language model in bf16.

A layer is its two norms, its four products or its router and experts, the cache's write and paged
attention. Layers are used in rotation, so that their weights come from memory.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from gpu_timing import seconds_each

import rocke
from rocke import ops

PAGE = 16
# Sequences, the queries of each, and its keys.
STEPS = ((1, 1, 2000), (1, 1, 16000), (8, 1, 4000), (32, 1, 1000), (128, 1, 2000))
PREFILLS = ((1, 700, 700), (1, 2048, 2048), (4, 2048, 2048), (1, 2048, 8192))


@dataclass(frozen=True)
class Model:
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    dim: int
    experts: int = 0


MODELS = {
    "llama-1b": Model(2048, 8192, 32, 8, 64),
    "llama-8b": Model(4096, 14336, 32, 8, 128),
    "qwen3-30b-a3b": Model(2048, 768, 32, 4, 128, experts=128),
}


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def weight(*shape: int) -> torch.Tensor:
    return normal(*shape).mul_(shape[-1] ** -0.5)


class Layer:
    def __init__(self, model: Model) -> None:
        self.model = model
        each = (model.experts,) if model.experts else ()
        self.gain = normal(model.hidden)
        self.qkv = weight((model.heads + 2 * model.kv_heads) * model.dim, model.hidden)
        self.project = weight(model.hidden, model.heads * model.dim)
        self.router = weight(model.experts, model.hidden)
        self.gate_up = weight(*each, 2 * model.inner, model.hidden)
        self.down = weight(*each, model.hidden, model.inner)

    def __call__(self, x: torch.Tensor, *cache: torch.Tensor) -> torch.Tensor:
        model = self.model
        qkv = ops.gemm(ops.rms_norm(x, self.gain), self.qkv.T).unflatten(1, (-1, model.dim))
        q, k, v = qkv.split((model.heads, model.kv_heads, model.kv_heads), 1)
        ops.append_kv(k, v, *cache)
        x = ops.gemm(ops.paged_attention(q, *cache).flatten(1), self.project.T, residual=x)
        normed = ops.rms_norm(x, self.gain)
        if model.experts:
            routing = ops.topk_softmax(ops.gemm(normed, self.router.T), 8, renormalize=True)
            return ops.fused_moe(normed, self.gate_up, self.down, *routing)
        hidden = ops.gemm(normed, self.gate_up.T, activation="swiglu")
        return ops.gemm(hidden, self.down.T, residual=x)


def rivals(
    layers: list[Layer], count: int, queries: int, keys: int
) -> dict[str, Callable[[], object]]:
    model, pages = layers[0].model, -(-keys // PAGE)
    whole = partial(torch.Tensor.to, device="cuda", dtype=torch.int32)
    table = whole(torch.randperm(count * pages).view(count, pages))
    places = (table, whole(torch.arange(count + 1) * queries), whole(torch.full((count,), keys)))
    x, shape = (
        normal(count * queries, model.hidden),
        (count * pages, PAGE, model.kv_heads, model.dim),
    )
    calls = cycle([partial(layer, x, normal(*shape), normal(*shape), *places) for layer in layers])

    def run(invariant: bool) -> object:
        with rocke.batch_invariant(invariant):
            return next(calls)()

    return {"usual": partial(run, False), "invariant": partial(run, True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    print(f"measured on {torch.cuda.get_device_name()}")
    for name in parser.parse_args().model:
        layers = [Layer(MODELS[name]) for _ in range(2)]
        for count, queries, keys in STEPS + PREFILLS:
            usual, invariant = seconds_each(
                rivals(layers, count, queries, keys), 5, 0.004, 2
            ).values()
            print(
                f"{name}, {count} x {queries} queries on {keys} keys: {usual * 1e6:.1f} us, "
                f"invariant {invariant * 1e6:.1f} us, {invariant / usual - 1:+.1%}"
            )


if __name__ == "__main__":
    main()
