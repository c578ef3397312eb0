"""bf16 GEMMs of language models' layers, beside cuBLAS and autotuned Triton, with cold caches."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from triton_peer import matmul

import rocke
from rocke import timing
from rocke.benchmark import bench
from rocke.tuning import read_problems

SHAPES = Path(__file__).with_name("gemm_shapes.csv")
# A tile's M, N and K, then warps and stages.
TRITON_CONFIGS = [
    *((16, 32, 256, 2, 4), (16, 64, 256, 4, 4), (16, 128, 128, 4, 5), (32, 64, 256, 4, 4)),
    *((64, 32, 256, 4, 4), (64, 64, 128, 4, 6), (64, 128, 128, 4, 4), (64, 256, 64, 4, 4)),
    *((128, 64, 128, 4, 4), (128, 128, 64, 4, 3), (128, 128, 64, 8, 6), (128, 256, 64, 8, 4)),
]
MATMUL = triton.jit(matmul.fn, do_not_specialize=["m"])


def tuned_triton(tensors: dict[str, Any], options: dict[str, Any]) -> Callable[[], Any]:
    a, b = tensors["a"][0], tensors["b"][0]
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n))

    def run(tm: int, tn: int, tk: int, warps: int, stages: int) -> torch.Tensor:
        grid = (triton.cdiv(m, tm) * triton.cdiv(n, tn),)
        MATMUL[grid](a, b, c, m, n, k, k, k, n, tm, tn, tk, num_warps=warps, num_stages=stages)
        return c

    rivals = {str(config): partial(run, *config) for config in TRITON_CONFIGS}
    times = timing.in_turns(rocke.device(a.device), rivals, rounds=3)
    return rivals[min(times, key=lambda name: min(times[name]))]


def main() -> None:
    ratios: dict[str, list[float]] = {}
    for problem in read_problems(SHAPES, "gemm", dtype="bf16"):
        report = bench(problem, peers={"Triton": tuned_triton}, rounds=21)
        ours, *_ = report.times.values()
        line = f"{report.problem:28} {ours.seconds * 1e6:8.1f} us {ours.tflops:6.1f} TFLOP/s"
        for name, theirs in list(report.times.items())[1:]:
            ratios.setdefault(name, []).append(theirs.seconds / ours.seconds)
            line += f"  {ratios[name][-1]:.3f}x {name}"
        print(line, *report.notes, flush=True)
    print(f"{report.evidence}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    for name, each in ratios.items():
        mean = statistics.geometric_mean(each)
        print(f"over {name}, {len(each)} shapes: geometric mean {mean:.3f}, least {min(each):.3f}")


if __name__ == "__main__":
    main()
