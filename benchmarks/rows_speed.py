"""Norms, softmax and elementwise ops on a GPU, beside a device copy and PyTorch's own."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from gpu_timing import seconds_each
from torch import Tensor
from torch.nn import functional

from rocke import ops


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="32768x4096")
    parser.add_argument("--all-configs", action="store_true", help="also time every candidate")
    options = parser.parse_args()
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
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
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
