"""The host's time for one cached call on PyTorch tensors, beside PyTorch's own op. It needs a GPU.

The queue is empty at the start of each round and too short to fill, so no call waits for the GPU.
"""

import statistics
import sys
import time
from collections.abc import Callable, Mapping

import torch
from torch.nn import functional

import rocke
import rocke.torch

ROUNDS = 41
CALLS = 100


def microseconds_each(rivals: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    def once(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - start) / CALLS * 1e6

    rounds = [[once(call) for call in rivals.values()] for _ in range(ROUNDS + 1)]
    return dict(zip(rivals, map(statistics.median, zip(*rounds[1:]))))


def report(what: str, rivals: Mapping[str, Callable[[], object]]) -> None:
    times = microseconds_each(rivals)
    print(f"{what:34}", "   ".join(f"{name} {each:.1f}" for name, each in times.items()))


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def product(m: int, n: int, k: int) -> None:
    a, b = randn(m, k), randn(n, k).T
    rivals = {
        "torch.matmul": lambda: torch.matmul(a, b),
        "rocke.ops": lambda: rocke.ops.gemm(a, b),
        "rocke.torch": lambda: rocke.torch.gemm(a, b),
        "torch.ops.rocke": lambda: torch.ops.rocke.gemm(a, b),
    }
    launches = len(rocke.ops.explain(rocke.ops.gemm, a, b).specs)
    report(f"gemm {m}x{n}x{k}, {launches} launch{'es' * (launches > 1)}", rivals)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU that PyTorch can use.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, bf16, median µs a call")
    for shape in [
        (128, 128, 128),
        (1024, 1024, 1024),
        (4096, 4096, 1024),
        (1, 4096, 4096),
        (16, 1024, 16384),
    ]:
        product(*shape)
    x, weight, q = randn(16, 1024), randn(1024), randn(1, 256, 8, 64)
    by_heads = q.transpose(1, 2)
    norms = {
        "torch": lambda: functional.rms_norm(x, (1024,), weight),
        "rocke.ops": lambda: rocke.ops.rms_norm(x, weight),
        "rocke.torch": lambda: rocke.torch.rms_norm(x, weight),
    }
    report("rms_norm 16x1024", norms)
    attentions = {
        "torch": lambda: functional.scaled_dot_product_attention(*[by_heads] * 3, is_causal=True),
        "rocke.ops": lambda: rocke.ops.attention(q, q, q, causal=True),
        "rocke.torch": lambda: rocke.torch.attention(q, q, q, causal=True),
    }
    report("attention 256 x 8 heads", attentions)


if __name__ == "__main__":
    main()
