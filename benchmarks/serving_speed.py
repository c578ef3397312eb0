"""Paged decode, mixed batches, MLA and sampling on a GPU, beside FlashInfer.

A seed draws the problems. FlashInfer plans on the host, which is not timed, and the quickest of its
back ends counts. Caches are used in rotation, so that they come from memory. The status is 1 if a
result differs from FlashInfer's.
"""

import argparse
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle
from typing import Any

import flashinfer
import torch
from flashinfer import sampling
from gpu_timing import seconds_each

import rocke

HEADS = ((32, 8), (64, 8), (28, 4), (32, 4), (40, 8), (16, 2))
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
LATENT, ROTARY = 512, 64
VOCABULARY = 151936
COLD_BYTES = 2e8  # well over what L2 holds
Call = Callable[[], Any]


@dataclass(frozen=True)
class Batch:
    heads: int
    kv_heads: int
    dim: int
    page: int
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    spare: int = 1  # how many times as wide as it need be our table is

    def __str__(self) -> str:
        return (
            f"{self.heads}/{self.kv_heads}x{self.dim} page {self.page}, {len(self.keys)} sequences"
            f" of {min(self.keys)} to {max(self.keys)} keys, {sum(self.queries)} queries"
            + (f", table x{self.spare}" if self.spare > 1 else "")
        )


def integers(values: Any) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


class Paged:
    """A batch's tensors, and each library's calls on them."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.latent = batch.dim == LATENT + ROTARY
        counts = [-(-keys // batch.page) for keys in batch.keys]
        self.pages = torch.randperm(sum(counts), device="cuda", dtype=torch.int32)
        self.page_starts = integers(accumulate(counts, initial=0))
        self.starts = integers(accumulate(batch.queries, initial=0))
        self.lengths = integers(batch.keys)
        self.last = (self.lengths - 1) % batch.page + 1
        table = torch.nn.utils.rnn.pad_sequence(list(self.pages.split(counts)), batch_first=True)
        self.table = torch.nn.functional.pad(table, (0, table.shape[1] * (batch.spare - 1)))
        self.q = normal(sum(batch.queries), batch.heads, batch.dim)
        shape = (1 if self.latent else 2, sum(counts), batch.page, batch.kv_heads, batch.dim)
        self.copies = min(math.ceil(COLD_BYTES / 2 / math.prod(shape)), 50)
        self.caches = [normal(*shape)]
        self.caches += [self.caches[0].clone() for _ in range(self.copies - 1)]
        self.scale = (192 if self.latent else batch.dim) ** -0.5

    def ours(self, dtype: torch.dtype = torch.bfloat16, queries: Any = None, **how: Any) -> Call:
        caches = [cache.to(dtype) for cache in self.caches]
        pairs = cycle([(c[0], c[0][..., :LATENT] if self.latent else c[1]) for c in caches])
        q, places = self.q.to(queries), (self.table, self.starts, self.lengths)
        return lambda: rocke.ops.paged_attention(q, *next(pairs), *places, scale=self.scale, **how)

    def theirs(self, name: str) -> Call:
        """`name` is a wrapper and its back end."""
        kind, backend = name.split()
        batch, half = self.batch, torch.bfloat16
        room = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
        lists = (self.page_starts, self.pages)
        sizes = (batch.heads, batch.kv_heads, batch.dim)
        types = {"q_data_type": half, "kv_data_type": half}
        if kind == "mla":
            wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(room, backend=backend)
            sizes = (batch.heads, LATENT, ROTARY)
            wrapper.plan(
                self.starts, *lists, self.lengths, *sizes, batch.page, True, self.scale, **types
            )
            q = self.q.split(LATENT, -1)
            halves = cycle([cache[0, :, :, 0].split(LATENT, -1) for cache in self.caches])
            return lambda: wrapper.run(*q, *next(halves))
        if kind == "decode":
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                room, use_tensor_cores=backend == "tensor"
            )
            wrapper.plan(*lists, self.last, *sizes, batch.page, **types)
        elif kind == "prefill":
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(room, backend=backend)
            wrapper.plan(self.starts, *lists, self.last, *sizes, batch.page, causal=True, **types)
        else:
            wrapper = flashinfer.BatchAttention()
            wrapper.plan(
                self.starts, *lists, self.lengths, *sizes, batch.dim, batch.page, True, **types
            )
        pairs = cycle([tuple(cache) for cache in self.caches])
        if kind == "mixed":
            return lambda: wrapper.run(self.q, next(pairs))[0]
        return lambda: wrapper.run(self.q, next(pairs))

    def peers(self) -> list[str]:
        batch = self.batch
        if self.latent:
            return ["mla fa2", "mla fa3"]
        if max(batch.queries) > 1:
            return ["prefill fa2", "prefill fa3", "mixed fa2"]
        plain = batch.heads // batch.kv_heads in (1, 2, 3, 4, 8)
        return ["decode tensor", *(["decode plain"] if plain else [])]


def draw_keys(draw: random.Random, count: int, least: int, most: int) -> tuple[int, ...]:
    """All alike, or from a quarter of the longest."""
    most = min(most, 2**20 // count)
    longest = round(math.exp(draw.uniform(math.log(least), math.log(most))))
    shortest = draw.choice((longest, longest // 4))
    return tuple(draw.randint(shortest, longest) for _ in range(count))


def decodes(draw: random.Random) -> Iterator[Batch]:
    for dim in (64, 128):
        for count in BATCHES:
            keys = draw_keys(draw, count, 512, 32768)
            page, spare = draw.choice((1, 16, 16, 64)), draw.choice((1, 1, 8))
            yield Batch(*draw.choice(HEADS), dim, page, (1,) * count, keys, spare)


def mixtures(draw: random.Random) -> Iterator[Batch]:
    for count in (4, 16, 32, 64, 128, 200):
        chunks = [draw.randint(128, 2048) for _ in range(draw.randint(1, 3))]
        keys = [chunk + draw.choice((0, draw.randint(1, 8192))) for chunk in chunks]
        keys += draw_keys(draw, count, 1024, 16384)
        yield Batch(*draw.choice(HEADS), 128, 16, (*chunks, *[1] * count), tuple(keys))


def latents(heads: int, draw: random.Random) -> Iterator[Batch]:
    for count in (1, 4, 16, 64, 128, 256):
        keys = draw_keys(draw, count, 1024, 32768)
        yield Batch(heads, 1, LATENT + ROTARY, draw.choice((1, 16, 64)), (1,) * count, keys)


def contest(label: str, rivals: dict[str, Call], multiple: int = 1) -> float:
    """The quickest rival's time over that of the first, which is ours."""
    times = seconds_each(rivals, 3, 0.003, multiple)
    ours = times.pop(next(iter(rivals)))
    best = min(times, key=times.__getitem__)
    ratio = times[best] / ours
    print(f"  {label}: {ours * 1e6:.1f} us, {best} {times[best] * 1e6:.1f} us, {ratio:.2f}x")
    return ratio


def attend(batches: Callable[[random.Random], Iterator[Batch]], draw: random.Random) -> list[float]:
    ratios = []
    for batch in batches(draw):
        paged = Paged(batch)
        rivals = {"rocke": paged.ours()} | {name: paged.theirs(name) for name in paged.peers()}
        ours, theirs, *_ = (call().float() for call in rivals.values())
        if not (ours - theirs).norm() < 0.02 * theirs.norm():
            raise SystemExit(f"{batch}: the results differ")
        ratios.append(contest(str(batch), rivals, paged.copies))
    return ratios


def narrow_caches(draw: random.Random) -> list[float]:
    """Beside our own bf16 cache."""
    ratios = []
    for dim, count, keys in ((128, 8, 32768), (128, 64, 8192), (64, 8, 32768), (64, 64, 8192)):
        batch = Batch(*draw.choice(HEADS), dim, 16, (1,) * count, (keys,) * count)
        paged, fp8 = Paged(batch), torch.float8_e4m3fn
        for name, queries in (("bf16", None), ("fp8", fp8)):
            rivals = {"fp8": paged.ours(fp8, queries), "bf16 cache": paged.ours()}
            ratios.append(contest(f"{batch} in {name}", rivals, paged.copies))
    return ratios


def samplers(logits: torch.Tensor, **filters: Any) -> dict[str, Call]:
    """FlashInfer's ways from logits to tokens."""
    k, p, least = (filters.get(name) for name in ("top_k", "top_p", "min_p"))
    state = {"seed": 1, "offset": 0}

    def after_softmax(sampler: Callable[..., Any], *numbers: Any) -> Call:
        return lambda: sampler(sampling.softmax(logits.float()), *numbers, **state)

    if k and p:
        return {
            "from logits": partial(
                sampling.top_k_top_p_sampling_from_logits, logits, k, p, **state
            ),
            "from probs": after_softmax(sampling.top_k_top_p_sampling_from_probs, k, p),
        }
    if k:
        return {
            "from probs": after_softmax(sampling.top_k_sampling_from_probs, k),
            "masked": lambda: sampling.sampling_from_logits(
                sampling.top_k_mask_logits(logits, k), **state
            ),
        }
    if p:
        return {"from probs": after_softmax(sampling.top_p_sampling_from_probs, p)}
    if least:
        return {"from probs": after_softmax(sampling.min_p_sampling_from_probs, least)}
    return {
        "from logits": partial(sampling.sampling_from_logits, logits, **state),
        "from probs": after_softmax(sampling.sampling_from_probs),
    }


def sample(draw: random.Random) -> list[float]:
    ratios = []
    for rows in (1, 8, 64, 256):
        k, p = draw.choice((20, 50, 200)), draw.choice((0.8, 0.9, 0.95))
        for filters in ({}, {"top_k": k}, {"top_p": p}, {"min_p": 0.05}, {"top_k": k, "top_p": p}):
            spread = draw.choice((1, 3, 6))
            logits = spread * torch.randn(rows, VOCABULARY, device="cuda")
            rivals = {"rocke": partial(rocke.ops.sample, logits, **filters)}
            label = f"{rows} rows of float32, deviation {spread}, {filters}"
            ratios.append(contest(label, rivals | samplers(logits, **filters)))
    return ratios


PARTS: dict[str, Callable[[random.Random], list[float]]] = {
    "decode": partial(attend, decodes),
    "mixed": partial(attend, mixtures),
    "mla16": partial(attend, partial(latents, 16)),
    "mla128": partial(attend, partial(latents, 128)),
    "fp8": narrow_caches,
    "sampling": sample,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    print(f"measured on {torch.cuda.get_device_name()}, FlashInfer {flashinfer.__version__}")
    for name in options.only:
        print(name)
        ratios = PARTS[name](random.Random(options.seed))
        mean = statistics.geometric_mean(ratios)
        print(f"{name}: {mean:.2f}x in the geometric mean, and {min(ratios):.2f}x at least")


if __name__ == "__main__":
    main()
