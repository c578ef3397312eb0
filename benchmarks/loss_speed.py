"""A head's loss and an embedding's gradient on an NVIDIA GPU, beside Liger and PyTorch.

    python benchmarks/loss_speed.py                              # two Llamas' heads, drawn shapes
    python benchmarks/loss_speed.py 4096x2304x256000 --softcap 30 --compiled

A shape is TOKENSxHIDDENxVOCABULARY, in bfloat16. Liger is run as its module is, and with chunks of
a quarter, a half and all of the tokens. It waits for the device, so no rival is replayed from a
graph. A ratio is the best peer's time over ours. The memory is the most that a call has allocated,
which includes its gradients.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from gpu_timing import seconds_each
from torch import Tensor
from torch.nn import functional

import rocke.torch

Shape = tuple[int, ...]
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

HEADS = ((8192, 2048, 128256), (8192, 4096, 128256))
TABLES = ((8192, 2048, 128256), (32768, 768, 512))
MOST_ERROR = 0.02  # of a result's norm, against the first peer's


def drawn(count: int, seed: int) -> Iterator[Shape]:
    draw = random.Random(seed)
    for _ in range(count):
        hidden = draw.choice((768, 896, 1536, 2304, 2880, 3584, 5120))
        vocabulary = draw.choice((32000, 32003, 49152, 50257, 100352, 151936, 201088, 262144))
        yield draw.randrange(1000, 12000), hidden, vocabulary


def losses(shape: Shape, softcap: float | None = None, compiled: bool = False) -> dict[str, Loss]:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as liger

    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        logits = functional.linear(x, weight).float()
        capped = softcap * torch.tanh(logits / softcap) if softcap else logits
        return functional.cross_entropy(capped, target)

    rivals = {
        "rocke": partial(rocke.torch.linear_cross_entropy, softcap=softcap),
        "liger": partial(liger, softcap=softcap),
    }
    for chunks in (4, 2, 1):
        budget = -(-shape[2] // (chunks * shape[1]))
        rivals[f"liger/{chunks}"] = partial(liger, softcap=softcap, chunk_mem_const=budget)
    return rivals | ({"compiled": torch.compile(plain, dynamic=False)} if compiled else {})


def head(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    tokens, hidden, vocabulary = shape
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(vocabulary, hidden, device="cuda", dtype=torch.bfloat16).mul_(0.02)
    target = torch.randint(vocabulary, (tokens,), device="cuda")
    return x.requires_grad_(), weight.requires_grad_(), target


def step(loss: Loss, tensors: tuple[Tensor, Tensor, Tensor], backward: bool) -> list[Tensor]:
    x, weight, target = tensors
    if not backward:
        return [loss(x.detach(), weight.detach(), target)]
    result = loss(x, weight, target)
    return [result.detach(), *torch.autograd.grad(result, (x, weight))]


def measure(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 7, calls: int = 2
) -> dict[str, tuple[float, int]]:
    """The median seconds of a call and its peak of bytes, with the rivals in turns."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    peaks, order = {}, random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(rivals), len(rivals)):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            start.record()
            for _ in range(calls):
                rivals[name]()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop) / 1e3 / calls)
            peaks[name] = torch.cuda.max_memory_allocated() - before
    return {name: (statistics.median(times[name]), peaks[name]) for name in rivals}


def report(title: str, measured: Mapping[str, tuple[float, int]]) -> None:
    best = min(seconds for name, (seconds, _) in measured.items() if not name.startswith("rocke"))
    cells = (f"{name} {s * 1e3:.2f} ms {peak / 1e9:.2f} GB" for name, (s, peak) in measured.items())
    print(f"{title:<28} {best / measured['rocke'][0]:.3f}x  {', '.join(cells)}", flush=True)


def check(ours: list[Tensor], theirs: list[Tensor]) -> None:
    for given, wanted in zip(ours, theirs, strict=True):
        error = (given - wanted).norm(dtype=torch.float32) / wanted.norm(dtype=torch.float32)
        if not error <= MOST_ERROR:
            raise SystemExit(f"a result of shape {tuple(given.shape)} is off by {error:.1%}.")


def table_rivals(shape: Shape, repeated: float) -> dict[str, Callable[[], Tensor]]:
    """`repeated` is the share of the tokens that have one id."""
    tokens, dim, rows = shape
    dout = torch.randn(tokens, dim, device="cuda", dtype=torch.bfloat16)
    ids = torch.randint(rows, (tokens,), device="cuda")
    ids[torch.rand(tokens, device="cuda") < repeated] = 7
    theirs = torch.ops.aten.embedding_dense_backward
    return {
        "rocke": lambda: torch.ops.rocke.embedding_backward(dout, ids, rows=rows),
        "pytorch": lambda: theirs(dout, ids, rows, -1, False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--softcap", type=float)
    parser.add_argument("--compiled", action="store_true", help="also times torch.compile")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn shapes")
    given = parser.parse_args()
    for shape in given.shapes or (*HEADS, *drawn(8, given.seed)):
        tensors, rivals = head(shape), losses(shape, given.softcap, given.compiled)
        for backward in (True, False):
            steps = {name: partial(step, each, tensors, backward) for name, each in rivals.items()}
            check(steps["rocke"](), steps["liger/1"]())
            measure(steps, 1, 1)
            report("x".join(map(str, shape)) + ("" if backward else " forward"), measure(steps))
    for shape in () if given.shapes else TABLES:
        for repeated in (0, 0.5):
            calls = table_rivals(shape, repeated)
            check([calls["rocke"]()], [calls["pytorch"]()])
            times = (f"{name} {s * 1e6:.1f} us" for name, s in seconds_each(calls).items())
            print(f"embedding {shape}, {repeated:.0%} of one id: {', '.join(times)}")


if __name__ == "__main__":
    main()
