"""A decode step's layers on a GPU, as one chain in a graph, beside their weights' own time.

A layer is Llama's, in bf16: four products with their norms, gate and residuals, and attention with
its rotation and cache write. The chain has more weights than L2 holds.
"""

import argparse
from functools import partial

import torch
from gpu_timing import seconds_each
from torch import Tensor

from rocke import ops

PAGE, LAYERS = 32, 12
# The hidden and the inner size, the heads of q and of k, and the size of a head.
MODELS = {
    "qwen3-0.6b": (1024, 3072, 16, 8, 128),
    "llama-1b": (2048, 8192, 32, 8, 64),
    "llama-8b": (4096, 14336, 32, 8, 128),
}


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def weight(n: int, k: int) -> Tensor:
    return normal(n, k).mul_(k**-0.5).T


class Layer:
    def __init__(self, model: str) -> None:
        hidden, inner, heads, kv_heads, self.dim = MODELS[model]
        self.heads, self.gain = (heads, kv_heads, kv_heads), normal(hidden)
        self.qkv = tuple(weight(n * self.dim, hidden) for n in self.heads)
        self.project, self.down = weight(hidden, heads * self.dim), weight(hidden, inner)
        self.gate_up = (weight(inner, hidden), weight(inner, hidden))
        self.nbytes = sum(w.nbytes for w in (*self.qkv, self.project, *self.gate_up, self.down))

    def __call__(self, x: Tensor, cache: tuple[Tensor, ...], angles: Tensor, early: bool) -> Tensor:
        product = partial(ops.gemm, constant_b=early)
        normed = partial(product, norm="rms", norm_weight=self.gain)
        q, k, v = normed(x, self.qkv).unflatten(1, (-1, self.dim)).split(self.heads, 1)
        mixed = ops.paged_attention(q, *cache, k=k, v=v, cos=angles[0], sin=angles[1])
        x = product(mixed.flatten(1), self.project, residual=x)
        return product(normed(x, self.gate_up, activation="swiglu"), self.down, residual=x)


def seconds_of_layer(layers: list[Layer], batch: int, keys: int) -> dict[str, float]:
    first, pages = layers[0], -(-keys // PAGE)
    table = torch.arange(batch * pages).view(batch, pages)
    places = (table, torch.arange(batch + 1), torch.full((batch,), keys))
    places = tuple(each.to("cuda", torch.int32) for each in places)
    pools = normal(len(layers), 2, batch * pages, PAGE, first.heads[1], first.dim)
    start, angles = normal(batch, len(first.gain)), normal(2, keys, first.dim // 2).float()

    def step(early: bool) -> None:
        x = start
        for layer, pool in zip(layers, pools):
            x = layer(x, (*pool, *places), angles, early)

    times = seconds_each(
        {"plain": partial(step, False), "constant_b": partial(step, True)}, 5, 0.004
    )
    return {name: seconds / len(layers) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--keys", type=int, default=400)
    given = parser.parse_args()
    source, copy = normal(2, 2**27)
    rate = 2 * source.nbytes / seconds_each({"copy": partial(copy.copy_, source)})["copy"]
    print(f"measured on {torch.cuda.get_device_name()}; a device copy moves {rate / 1e12:.2f} TB/s")
    for model in given.model:
        layers = [Layer(model) for _ in range(LAYERS)]
        print(
            f"{model}: a layer's weights take {layers[0].nbytes / rate * 1e6:.1f} us at that rate"
        )
        for batch in given.batch:
            times = seconds_of_layer(layers, batch, given.keys).items()
            print(f"  batch {batch:2}:", ", ".join(f"{n} {s * 1e6:.1f} us" for n, s in times))


if __name__ == "__main__":
    main()
