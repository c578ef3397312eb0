"""bf16 GEMM on a GPU, beside the vendor's library as PyTorch calls it, on random data.

With --training, the products are those of a training step of a 1.2B Llama, and then those of layers
drawn from a seed. Each rival runs for so long at a time that the card is at its limit of power.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from drawn.sizes import Sizes
from gpu_timing import seconds_each

import rocke

TOKENS, HIDDEN, INNER, VOCABULARY, CHUNK = 8192, 2048, 8192, 128256, 4096
# The rows of x, and the inputs and outputs of each layer.
LLAMA = {
    "qkv": (TOKENS, HIDDEN, 3072),
    "o": (TOKENS, HIDDEN, HIDDEN),
    "gate and up": (TOKENS, HIDDEN, 2 * INNER),
    "down": (TOKENS, INNER, HIDDEN),
    "head": (CHUNK, HIDDEN, VOCABULARY),
}
PASSES = ("forward", "data gradient", "weight gradient")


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


def normal(rows: int, columns: int, scale: float = 1) -> torch.Tensor:
    return torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) * scale


def sustained(
    label: str, flops: int, vendor: Callable[[], object], ours: Callable[[], object]
) -> float:
    """Our speed over the vendor's, in turns of about 0.15 s."""
    calls = max(round(1e14 / flops), 1)
    times = seconds_each({"vendor": vendor, "rocke": ours}, rounds=3, multiple=min(calls, 4000))
    rate, ratio = flops / times["rocke"] / 1e12, times["vendor"] / times["rocke"]
    print(
        f"{label:44} {times['rocke'] * 1e6:8.1f} us {rate:6.1f} TFLOP/s {ratio:5.3f}x", flush=True
    )
    return ratio


def layer(name: str, tokens: int, inputs: int, outputs: int) -> Iterator[float]:
    """The ratio of each of a linear layer's products, in the order of PASSES."""
    x, dy, weight = normal(tokens, inputs), normal(tokens, outputs), normal(outputs, inputs, 0.02)
    for each, (a, b) in zip(PASSES, ((x, weight.T), (dy, weight), (dy.T, x))):
        out = a.new_empty(len(a), b.shape[1])
        rivals = (partial(op, a, b, out=out) for op in (torch.matmul, rocke.ops.gemm))
        yield sustained(f"{name}, {each}", 2 * tokens * inputs * outputs, *rivals)


def gated_products() -> None:
    """The vendor's side is the bare product, with no activation."""
    x, down = normal(TOKENS, HIDDEN), normal(HIDDEN, INNER, 0.02)
    both = normal(2 * INNER, HIDDEN, 0.02).T
    forward = partial(rocke.ops.gemm_activation, x, both.chunk(2, 1), activation="swiglu")
    backward = partial(rocke.ops.gemm_activation_backward, x, down, forward()[1])
    again = partial(backward, activation="swiglu", return_activated=True)
    for name, b, ours in (("gemm_activation", both, forward), ("its backward", down, again)):
        sustained(name, 2 * TOKENS * b.numel(), partial(torch.matmul, x, b), ours)


def training(seed: int, count: int) -> None:
    for name, sizes in LLAMA.items():
        list(layer(name, *sizes))
    gated_products()
    draw, ratios = Sizes(seed), list[list[float]]()
    while len(ratios) < count:
        tokens, hidden = draw.size(1024, 32768, 256), draw.size(768, 8192, 128)
        other = draw.pick(hidden, 3 * hidden, 4 * hidden, draw.size(2 * hidden, 6 * hidden, 128))
        inputs, outputs = draw.pick((hidden, other), (other, hidden))
        if tokens * inputs * outputs < 2**41:
            ratios.append(list(layer(f"{tokens}x{inputs}x{outputs}", tokens, inputs, outputs)))
    for each, own in zip(PASSES, zip(*ratios)):
        print(f"{each}: geometric mean {statistics.geometric_mean(own):.3f}, least {min(own):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["4096x4096x4096", "8192x8192x8192"])
    parser.add_argument("--layout", action="append", choices=("rc", "rr", "cr", "cc"))
    parser.add_argument("--config", action="append", default=[], help="also time this one")
    parser.add_argument("--training", type=int, metavar="LAYERS", help="how many to draw")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if options.training is not None:
        return training(options.seed, options.training)
    for shape in options.shapes:
        m, n, k = map(int, shape.split("x"))
        for layout in options.layout or ("rc", "rr"):
            compare(m, n, k, layout, [None, *options.config])


if __name__ == "__main__":
    main()
