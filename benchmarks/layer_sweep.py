"""Times the best candidates for the products of transformers' layers, each with its epilogue.

    python benchmarks/layer_sweep.py layers.jsonl --seed 1 --count 70

It prints our speed over that of cuBLAS's bare product, and fills a tuning store for
`train_rankers.py refine`. Weights are used in rotation, so that they come from memory.
"""

import argparse
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from gpu_timing import in_rotation, seconds_each

import rocke
from rocke import tuning
from rocke.ops import explain, gemm

KINDS = ("qkv", "residual", "swiglu", "gelu", "plain")
ENCODERS = (384, 512, 768, 1024, 1152, 1280)
DECODERS = (896, 1024, 1536, 2048, 2304, 2560, 3072, 3584, 4096, 5120)
CANDIDATES = 20


def drawn(kind: str, draw: random.Random) -> tuple[int, int, tuple[int, ...]]:
    """M, K and the width of each b."""
    encoder = kind == "gelu" or (kind != "swiglu" and draw.random() < 0.4)
    hidden = draw.choice(ENCODERS if encoder else DECODERS)
    inner = 4 * hidden if encoder else round(hidden * draw.uniform(2.6, 5.4) / 128) * 128
    rows = round(2 ** (draw.uniform(7, 14.6) if encoder else draw.uniform(5.1, 13)))
    keys = hidden if encoder else draw.choice([256, 512, 1024])
    narrowing = draw.choice([hidden, inner]), (hidden,)
    return rows, *{
        "qkv": (hidden, (hidden, keys, keys)),
        "residual": narrowing,
        "swiglu": (hidden, (inner, inner)),
        "gelu": (hidden, (inner,)),
        "plain": draw.choice([narrowing, (hidden, (inner,))]),
    }[kind]


def measure(kind: str, m: int, k: int, widths: tuple[int, ...], store: tuning.Store) -> float:
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    n = sum(widths)
    a, weights = normal(m, k), [normal(n, k) / 32 for _ in range(min(20, 1 + 2**27 // (n * k)))]
    sets = [tuple(part.T for part in each.split(widths)) for each in weights]
    keywords = {
        "bias": None if kind in ("swiglu", "plain") else normal(n).split(widths),
        "activation": kind if kind in ("swiglu", "gelu") else None,
        "residual": normal(m, n) if kind == "residual" else None,
    }
    plan = explain(gemm, a, sets[0], **keywords)
    rivals: dict[str, Callable[[], object]] = {
        each.config: in_rotation(partial(gemm, a, b, config=each.config, **keywords) for b in sets)
        for each in plan.candidates[:CANDIDATES]
        if not each.obstacle
    }
    rivals["cuBLAS"] = in_rotation(partial(torch.mm, a, each.T) for each in weights)
    times = seconds_each(rivals, rounds=3, round_seconds=5e-4)
    ratio = times.pop("cuBLAS") / times[plan.config]
    device = rocke.device("cuda:0")
    place = {"arch": device.arch, "compute_units": device.compute_units, "device": device.name}
    store.append(place | {"evidence": "measured", "call": plan.call, "results": [*times.items()]})
    print(f"{kind:9} {m}x{n}x{k}: {ratio:.2f}x")
    return ratio


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=70, help="problems of each kind")
    given = parser.parse_args()
    draw, store = random.Random(given.seed), tuning.Store(given.store)
    for kind in KINDS:
        ratios = [measure(kind, *drawn(kind, draw), store) for _ in range(given.count)]
        print(f"{kind}: {statistics.geometric_mean(ratios):.3f}x in the geometric mean")
