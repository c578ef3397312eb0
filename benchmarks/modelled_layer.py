"""The modelled time of one layer's decode step on AMD GPUs, with and without the fusions.

The layer is Llama's, in bf16, with its weights where a checkpoint has them: q, k, v, gate and up
are five matrices. Each step of the plain form is one op. The fused form is five calls.
"""

import argparse
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import rocke
from rocke import ops

PAGE = 32
# The hidden and the inner size, the heads of q and of k, and the size of a head.
MODELS = {"llama-1b": (2048, 8192, 32, 8, 64), "llama-8b": (4096, 14336, 32, 8, 128)}


def zeros(*shape: int) -> Any:
    """They take no memory until they are read."""
    return np.zeros(shape, ml_dtypes.bfloat16)


class Layer:
    def __init__(self, model: str, batch: int, keys: int, device: str) -> None:
        hidden, inner, heads, kv_heads, self.dim = MODELS[model]
        self.on = {"device": device}
        self.x, self.gain = zeros(batch, hidden), zeros(hidden)
        self.qkv = tuple(zeros(n * self.dim, hidden).T for n in (heads, kv_heads, kv_heads))
        self.project, self.down = zeros(hidden, heads * self.dim).T, zeros(hidden, inner).T
        self.gate_up = (zeros(inner, hidden).T, zeros(inner, hidden).T)
        pages = -(-keys // PAGE)
        self.cache = (
            *zeros(2, batch * pages, PAGE, kv_heads, self.dim),
            np.arange(batch * pages, dtype=np.int32).reshape(batch, pages),
            np.arange(batch + 1, dtype=np.int32),
            np.full(batch, keys, np.int32),
        )
        self.angles = dict(zip(("cos", "sin"), np.zeros((2, keys, self.dim // 2), np.float32)))

    def by_heads(self, x: Any) -> Any:
        return x.reshape(len(x), -1, self.dim)

    def plain(self) -> None:
        on, x = self.on, self.x
        normed = ops.rms_norm(x, self.gain, **on)
        q, k, v = (self.by_heads(ops.gemm(normed, each, **on)) for each in self.qkv)
        q = ops.append_kv(k, v, *self.cache, q=q, **self.angles, **on)
        mixed = ops.paged_attention(q, *self.cache, **on).reshape(len(x), -1)
        normed = ops.rms_norm(ops.gemm(mixed, self.project, residual=x, **on), self.gain, **on)
        gate, up = (ops.gemm(normed, each, **on) for each in self.gate_up)
        ops.gemm(ops.elementwise("swiglu", gate, up, **on), self.down, residual=x, **on)

    def fused(self) -> None:
        on, x = self.on, self.x
        norm = {"norm": "rms", "norm_weight": self.gain}
        ends = np.cumsum([each.shape[1] for each in self.qkv[:2]])
        q, k, v = map(self.by_heads, np.split(ops.gemm(x, self.qkv, **norm, **on), ends, 1))
        mixed = ops.paged_attention(q, *self.cache, k=k, v=v, **self.angles, **on)
        ops.gemm(mixed.reshape(len(x), -1), self.project, residual=x, **on)
        inner = ops.gemm(x, self.gate_up, activation="swiglu", **norm, **on)
        ops.gemm(inner, self.down, residual=x, **on)


def modelled(step: Callable[[], None]) -> list[float]:
    """The microseconds of each launch."""
    return [launch.seconds * 1e6 for launch in rocke.profile(step, partial=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=["gfx942", "gfx950", "gfx1201"])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--keys", type=int, default=512)
    parser.add_argument("--launches", action="store_true", help="also give each launch's time")
    given = parser.parse_args()
    print(f"modelled, batch {given.batch}, {given.keys} keys")
    for arch in given.arch:
        for model in given.model:
            layer = Layer(model, given.batch, given.keys, f"emu:{arch}")
            plain, fused = modelled(layer.plain), modelled(layer.fused)
            print(
                f"{arch:8} {model:9} plain {sum(plain):6.1f} us in {len(plain):2} launches, "
                f"fused {sum(fused):6.1f} us in {len(fused)}, {sum(plain) / sum(fused):.2f}x"
            )
            for times in (plain, fused) if given.launches else ():
                print("   ", *(f"{each:.1f}" for each in times))


if __name__ == "__main__":
    main()
