"""bf16 GEMM on a GPU, beside the vendor's library as PyTorch calls it, on random data."""

import argparse
from functools import partial

import torch
from gpu_timing import seconds_each

import rocke


def compare(m: int, n: int, k: int, layout: str, configs: list[str | None]) -> None:
    def matrix(rows: int, columns: int, order: str) -> torch.Tensor:
        shape = (rows, columns) if order == "r" else (columns, rows)
        values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        return values if order == "r" else values.T

    a, b, out = matrix(m, k, layout[0]), matrix(k, n, layout[1]), matrix(m, n, "r")
    exact = a.float() @ b.float()
    rivals = {"vendor": partial(torch.matmul, a, b, out=out)}
    for config in configs:
        ours = rivals[config or "rocke"] = partial(rocke.ops.gemm, a, b, out=out, config=config)
        out.fill_(float("nan"))
        error = float((ours().float() - exact).norm() / exact.norm())
        if not error < 2**-8:
            raise SystemExit(f"{config}: the relative error is {error}")
    times = seconds_each(rivals)
    for name, seconds in times.items():
        rate, ratio = 2 * m * n * k / seconds / 1e12, times["vendor"] / seconds
        print(f"{m}x{n}x{k} {layout} {rate:6.1f} TFLOP/s {ratio:5.3f}x {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["4096x4096x4096", "8192x8192x8192"])
    parser.add_argument("--layout", action="append", choices=("rc", "rr", "cr", "cc"))
    parser.add_argument("--config", action="append", default=[], help="also time this one")
    options = parser.parse_args()
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for shape in options.shapes:
        m, n, k = map(int, shape.split("x"))
        for layout in options.layout or ("rc", "rr"):
            compare(m, n, k, layout, [None, *options.config])


if __name__ == "__main__":
    main()
