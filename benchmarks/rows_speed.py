"""Norms, softmax and elementwise ops on a GPU, beside a device copy and PyTorch's own.

    python benchmarks/rows_speed.py 16384x7168
    python benchmarks/rows_speed.py --backward --seed 1    # beside Liger and Inductor

A backward pass is timed through autograd, from a graph, on enough sets of tensors in rotation that
L2 holds none. Liger may overwrite its inputs. A ratio is the better peer's time over ours.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from drawn.sizes import Sizes
from gpu_timing import _stream_and_pool, in_rotation, seconds_each
from torch import Tensor
from torch.nn import functional

import rocke.torch
from rocke import ops

# An op and the shape of its x, in bfloat16. Rotary has tokens, heads of q and of k, and their size.
Case = tuple[str, tuple[int, ...]]

LLAMA: list[Case] = [
    ("rms_norm", (8192, 2048)),
    ("add_rms_norm", (8192, 2048)),
    ("layer_norm", (8192, 2048)),
    ("swiglu", (8192, 8192)),
    ("rotary", (8192, 32, 8, 64)),
]
SEQUENCE = 512
MOST_ERROR = 0.02  # of a gradient's norm, against ours


def quantizing(x: Tensor, y: Tensor, w: Tensor) -> Iterator[tuple[str, partial[Any], int]]:
    """The name of each call that quantises by group, the call, and the bytes that it moves."""
    formats = {
        "fp8/128": {"out_dtype": torch.float8_e4m3fn, "group": 128},
        "mxfp8": {"out_dtype": torch.float8_e4m3fn, "scale_dtype": "e8m0"},
        "mxfp4": {"out_dtype": "fp4", "group": 32},
    }
    for op, arguments in ((ops.smooth_quant, (x,)), (ops.rms_norm, (x, w)), (ops.swiglu, (x, y))):
        for name, keywords in formats.items():
            q, scale = op(*arguments, **keywords)
            call = partial(op, *arguments, **keywords, out=q, scale=scale)
            yield f"{op.__name__} {name}", call, sum(a.nbytes for a in (*arguments, q, scale))


def drawn_cases(seed: int) -> Iterator[Case]:
    sizes = Sizes(seed)
    for op in ("rms_norm", "add_rms_norm", "layer_norm", "swiglu", "softmax"):
        yield op, (sizes.size(1024, 16384), sizes.size(512, 8192, 128))
    yield "rms_norm", (sizes.size(2**16, 2**19), sizes.pick(64, 128))
    tokens, heads = sizes.size(2048, 16384, SEQUENCE), sizes.pick(2, 4, 8)
    yield "rotary", (tokens, heads * sizes.pick(1, 4, 7), heads, sizes.pick(64, 128))


def forward_passes(op: str) -> list[Callable[..., Any]]:
    """Ours, Liger's, and PyTorch's."""
    from liger_kernel.transformers import functional as liger

    def norm(x: Tensor, w: Tensor) -> Tensor:
        return functional.rms_norm(x, w.shape, w, 1e-6)

    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    def our_rotary(q: Tensor, k: Tensor, *tables: Tensor) -> list[Tensor]:
        return [rocke.torch.rotary(x, *(each.chunk(2, -1)[0] for each in tables)) for x in (q, k)]

    def liger_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        both = liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos[None], sin[None])
        return [each.transpose(1, 2) for each in both]

    passes: dict[str, list[Callable[..., Any]]] = {
        "rms_norm": [rocke.torch.rms_norm, partial(liger.liger_rms_norm, eps=1e-6), norm],
        "add_rms_norm": [
            lambda x, stream, w: rocke.torch.rms_norm(x, w, residual=stream),
            partial(liger.liger_fused_add_rms_norm, eps=1e-6, in_place=True),
            lambda x, stream, w: (norm(total := x + stream, w), total),
        ],
        "layer_norm": [
            rocke.torch.layer_norm,
            partial(liger.liger_layer_norm, eps=1e-5),
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        ],
        "swiglu": [
            partial(rocke.torch.activation, "swiglu"),
            liger.liger_swiglu,
            lambda x, y: functional.silu(x) * y,
        ],
        "softmax": [rocke.torch.softmax, liger.liger_softmax, lambda x: x.softmax(-1)],
        "rotary": [our_rotary, liger_rotary, lambda q, k, *t: [rotated(x, *t) for x in (q, k)]],
    }
    return passes[op]


def backward_pass(forward: Callable[..., Any], op: str, shape: Sequence[int]) -> Callable[[], Any]:
    """Of one forward pass on new tensors, which always hold the same values."""
    random = torch.Generator("cuda").manual_seed(0)
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16, generator=random)
    tables = []
    if op == "rotary":
        tokens, q_heads, k_heads, dim = shape
        joined = normal(tokens // SEQUENCE, SEQUENCE, q_heads + 2 * k_heads, dim)
        inputs = joined.split([q_heads, k_heads, k_heads], 2)[:2]
        angles = normal(SEQUENCE, dim // 2).repeat(1, 2)
        tables = [angles.cos(), angles.sin()]
    else:
        inputs = [normal(shape) for _ in range(2 if op in ("add_rms_norm", "swiglu") else 1)]
        inputs += [normal(shape[1]) for _ in range(("norm" in op) + ("layer" in op))]
    leaves = [each.detach().requires_grad_() for each in inputs]
    results = forward(*leaves, *tables)
    results = [results] if isinstance(results, Tensor) else results
    incoming = [normal(each.shape) for each in results]
    return partial(torch.autograd.grad, results, leaves, incoming, retain_graph=True)


def backward_rivals(op: str, shape: Sequence[int]) -> dict[str, list[Callable[[], Any]]]:
    """Each rival's calls, to be made in rotation. Their gradients have been compared."""
    ours, liger, plain = forward_passes(op)
    torch.compiler.reset()
    forwards = {"rocke": ours, "Liger": liger, "Inductor": torch.compile(plain, dynamic=False)}
    elements = shape[0] * (shape[1] if op != "rotary" else (shape[1] + shape[2]) * shape[3])
    sets = min(-(-(2**26) // elements), 16)
    # A backward pass runs on the stream of its forward pass, which must be the one that captures.
    with (
        torch.cuda.stream(_stream_and_pool()[0]),
        torch._functorch.config.patch(donated_buffer=False),
    ):
        rivals = {
            name: [backward_pass(forward, op, shape) for _ in range(sets)]
            for name, forward in forwards.items()
        }
        found = {name: calls[0]() for name, calls in rivals.items()}
        for name, gradients in found.items():
            for given, wanted in zip(gradients, found["rocke"]):
                if not (given - wanted).float().norm() <= MOST_ERROR * wanted.float().norm():
                    raise ValueError(f"{op} {shape}: {name}'s gradient differs from ours")
    return rivals


def time_backward(cases: Sequence[Case]) -> None:
    for op, shape in cases:
        rivals = backward_rivals(op, shape)
        in_turn = {name: in_rotation(calls) for name, calls in rivals.items()}
        times = seconds_each(in_turn, multiple=len(rivals["rocke"]))
        each = ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in times.items())
        ratio = min(times["Liger"], times["Inductor"]) / times["rocke"]
        print(f"{op:13} {'x'.join(map(str, shape)):14} {each}: {ratio:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", nargs="?", default="32768x4096")
    parser.add_argument("--all-configs", action="store_true", help="also time every candidate")
    parser.add_argument("--backward", action="store_true", help="a Llama's shapes, and drawn ones")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn shapes")
    options = parser.parse_args()
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if options.backward:
        return time_backward([*LLAMA, *drawn_cases(options.seed)])
    rows, columns = map(int, options.shape.split("x"))
    x, y, out = torch.randn(3, rows, columns, device="cuda", dtype=torch.bfloat16)
    w, b = torch.randn(2, columns, device="cuda", dtype=torch.bfloat16)
    ids = torch.randperm(rows, device="cuda")
    # Our op and its arguments, PyTorch's, and how many matrices they move.
    cases = [
        (ops.rms_norm, (x, w), out, lambda: functional.rms_norm(x, (columns,), w, 1e-6), 2),
        (ops.layer_norm, (x, w, b), out, lambda: functional.layer_norm(x, (columns,), w, b), 2),
        (ops.softmax, (x,), out, lambda: torch.softmax(x, -1), 2),
        (ops.silu, (x,), out, lambda: functional.silu(x), 2),
        (ops.gelu, (x,), out, lambda: functional.gelu(x), 2),
        (ops.add, (x, y), out, lambda: x + y, 3),
        (ops.swiglu, (x, y), out, lambda: functional.silu(x) * y, 3),
        (ops.cast, (x,), out.view(torch.float16), x.half, 2),
        (ops.transpose, (x,), out.view(columns, rows), lambda: x.T.contiguous(), 2),
        (ops.sum, (x,), out[0].new_empty(rows), lambda: x.sum(-1), 1),
        (ops.argmax, (x,), torch.empty_like(ids), lambda: x.argmax(-1), 1),
        (ops.embedding, (x, ids), out, lambda: functional.embedding(ids, x), 2),
    ]
    for op, arguments, result, theirs, matrices in cases:
        ours = partial(op, *arguments, out=result)
        torch.testing.assert_close(ours(), theirs(), atol=0.02, rtol=0.02)
        rivals = {"copy": partial(out.copy_, x), "rocke": ours, "torch": theirs}
        if options.all_configs:
            rivals |= {
                c.config: partial(ours, config=c.config) for c in ops.explain(ours).candidates
            }
        times = seconds_each(rivals)
        copy = 2 * x.nbytes / times.pop("copy")
        shares = (f"{name} {matrices * x.nbytes / t / copy:.1%}" for name, t in times.items())
        print(
            f"{op.__name__:11} of a copy's {copy / 1e12:.2f} TB/s: {', '.join(shares)}", flush=True
        )
    for name, call, size in quantizing(x, y, w):
        times = seconds_each({"copy": partial(out.copy_, x), "rocke": call})
        share = size / times["rocke"] / (2 * x.nbytes / times["copy"])
        print(f"{name:20} {times['rocke'] * 1e6:7.1f} us, {share:.1%} of a copy", flush=True)


if __name__ == "__main__":
    main()
