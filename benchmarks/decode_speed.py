"""Paged decode on a GPU, beside PyTorch's SDPA on the same values unpaged.

Each sequence has one query, with 32 heads on 8 of 128 in bf16. Pages hold 16 tokens and are
shuffled. The status is 1 if a result is wrong.
"""

import argparse
import warnings
from functools import partial

import torch
from gpu_timing import seconds_each
from torch.nn.attention import SDPBackend, sdpa_kernel

import rocke

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
TOKENS, DIM = 2**18, 128


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def sdpa(backend: SDPBackend, *qkv: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)


def decode(length: int, fp8: bool, configs: list[str]) -> None:
    """With `fp8`, rocke's cache has 8 bits and SDPA's 16. Rates count SDPA's bytes."""
    batch = max(TOKENS // length, 1)
    q = normal(batch, 1, 32, DIM)
    stored = torch.float8_e4m3fn if fp8 else q.dtype
    k, v = (normal(batch, length, 8, DIM).to(stored).to(q.dtype) for _ in "kv")
    order = torch.randperm(batch * length // 16, device="cuda")
    caches = [x.view(-1, 16, 8, DIM)[order].to(stored) for x in (k, v)]
    table = order.argsort().int().view(batch, -1)
    starts = torch.arange(batch + 1, device="cuda", dtype=torch.int32)
    lengths = torch.full_like(starts[1:], length)
    theirs = {name: partial(sdpa, backend, q, k, v) for name, backend in BACKENDS.items()}
    paged = partial(rocke.ops.paged_attention, q[:, 0], *caches, table, starts, lengths)
    ours = {config or "rocke": partial(paged, config=config) for config in [None, *configs]}

    label = f"{length} keys, batch={batch} fp8={fp8:d}"
    expected = theirs["flash"]().float().flatten()
    for name, call in ours.items():
        error = float((call().float().flatten() - expected).norm() / expected.norm())
        if not error < 2**-7:
            raise SystemExit(f"{label} {name}: the relative error is {error}")
    times = seconds_each(theirs | ours)
    best = min(times[name] for name in theirs)
    for name, seconds in times.items():
        rate = (k.nbytes + v.nbytes) / seconds / 1e12
        print(f"{label} {rate:7.2f} TB/s {best / seconds:5.3f}x {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[2048, 4096, 8192, 16384])
    parser.add_argument("--config", action="append", default=[], help="also time this one")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for length in options.lengths:
        for fp8 in (False, True):
            decode(length, fp8, options.config)


if __name__ == "__main__":
    main()
