"""bf16 attention on a GPU, beside each back end of PyTorch's SDPA, on random data.

The status is 1 if a result is wrong.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpu_timing import seconds_each
from torch.nn.attention import SDPBackend, sdpa_kernel

import rocke

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
TOKENS, HEADS, DIM = 16384, 16, 128
Rivals = dict[str, Callable[[], Any]]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def sdpa(backend: str, *qkv: torch.Tensor, **options: bool) -> torch.Tensor:
    with sdpa_kernel(BACKENDS[backend]):
        heads_first = (x.transpose(1, 2) for x in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(
            1, 2
        )


def report(label: str, work: float, unit: str, theirs: Rivals, ours: Rivals) -> None:
    def flat(result: Any) -> torch.Tensor:
        parts = result if isinstance(result, tuple) else (result,)
        return torch.cat([x.float().flatten() for x in parts])

    expected = flat(theirs["flash"]())
    for name, call in ours.items():
        error = float((flat(call()) - expected).norm() / expected.norm())
        if not error < 2**-7:
            raise SystemExit(f"{label} {name}: the relative error is {error}")
    times = seconds_each(theirs | ours)
    best = min(times[name] for name in theirs)
    for name, seconds in times.items():
        print(
            f"{label} {work / seconds / 1e12:7.2f} {unit} {best / seconds:5.3f}x {name}", flush=True
        )


def each_config(configs: list[str], op: Callable[..., Any], *args: Any, **options: Any) -> Rivals:
    return {
        config or "rocke": partial(op, *args, config=config, **options)
        for config in [None, *configs]
    }


def forward(length: int, causal: bool, configs: list[str]) -> None:
    qkv = [normal(max(TOKENS // length, 1), length, HEADS, DIM) for _ in "qkv"]
    flops = 4 * qkv[0].numel() * length / (1 + causal)
    theirs: Rivals = {name: partial(sdpa, name, *qkv, is_causal=causal) for name in BACKENDS}
    ours = each_config(configs, rocke.ops.attention, *qkv, causal=causal)
    report(f"forward {length} causal={causal:d}", flops, "TFLOP/s", theirs, ours)


def backward(length: int, causal: bool, configs: list[str]) -> None:
    """SDPA's side calls the ops that autograd would, so that a graph can hold them alone."""
    dout, *qkv = (normal(max(TOKENS // length, 1), length, HEADS, DIM) for _ in range(4))
    do, q, k, v = (x.transpose(1, 2) for x in (dout, *qkv))
    aten = torch.ops.aten
    flash = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)
    cudnn = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)

    def gradients(op: Callable[..., Any], *args: Any) -> Any:
        return tuple(x.transpose(1, 2) for x in op(do, q, k, v, *args))

    theirs: Rivals = {
        "cudnn": partial(
            gradients,
            aten._scaled_dot_product_cudnn_attention_backward,
            *cudnn[:2],
            *cudnn[6:8],
            None,
            *cudnn[2:6],
            0.0,
            causal,
        ),
        "flash": partial(
            gradients,
            aten._scaled_dot_product_flash_attention_backward,
            *flash[:6],
            0.0,
            causal,
            *flash[6:8],
        ),
    }
    args = dout, *qkv, *rocke.ops.attention(*qkv, causal=causal, return_lse=True)
    ours = each_config(configs, rocke.ops.attention_backward, *args, causal=causal)
    ours["rocke, deterministic"] = partial(ours["rocke"], deterministic=True)
    flops = 10 * dout.numel() * length / (1 + causal)
    report(f"backward {length} causal={causal:d}", flops, "TFLOP/s", theirs, ours)


def decode(length: int, fp8: bool, configs: list[str]) -> None:
    """One query for each sequence, with 32 heads on 8. Pages hold 16 tokens and are shuffled.

    With `fp8`, rocke's cache has 8 bits and SDPA's the same values in 16. Rates count SDPA's bytes.
    """
    batch = max(16 * TOKENS // length, 1)
    q = normal(batch, 1, 32, DIM)
    stored = torch.float8_e4m3fn if fp8 else q.dtype
    k, v = (normal(batch, length, 8, DIM).to(stored).to(q.dtype) for _ in "kv")
    order = torch.randperm(batch * length // 16, device="cuda")
    caches = [x.view(-1, 16, 8, DIM)[order].to(stored) for x in (k, v)]
    table = order.argsort().int().view(batch, -1)
    starts = torch.arange(batch + 1, device="cuda", dtype=torch.int32)
    theirs: Rivals = {name: partial(sdpa, name, q, k, v, enable_gqa=True) for name in BACKENDS}
    lengths = torch.full_like(starts[1:], length)
    ours = each_config(configs, rocke.ops.paged_attention, q[:, 0], *caches, table, starts, lengths)
    report(f"decode {length} batch={batch} fp8={fp8:d}", k.nbytes + v.nbytes, "TB/s", theirs, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[2048, 4096, 8192, 16384])
    parser.add_argument("--only", choices=("forward", "backward", "decode"))
    parser.add_argument("--config", action="append", default=[], help="also time this one")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for length in options.lengths:
        for run in (forward, backward, decode):
            for variant in (False, True) if options.only in (None, run.__name__) else ():
                run(length, variant, options.config)


if __name__ == "__main__":
    main()
