"""The GEMM family on a GPU, beside the vendor's library as PyTorch calls it, on random data.

A case is KIND:MxNxK. Small weights are used in rotation, so that they come from memory as a
model's do, and not from L2. The peer of int4 is the bf16 product.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from gpu_timing import seconds_each

import rocke

CASES = (
    *("fp8:8192x8192x8192", "fp8fast:8192x8192x8192", "fp8block:8192x8192x8192"),
    *("tf32:8192x8192x8192", "f32:4096x4096x4096", "int8:8192x8192x8192"),
    *("bf16:16x14336x4096", "bf16:128x4096x14336", "int4:16x14336x4096", "bf16:4097x4095x4099"),
    "grouped:8192x14336x4096",
)
ROTATED_BYTES = 200e6
GROUPS = 8
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@dataclass
class Case:
    a: torch.Tensor
    b: torch.Tensor
    keywords: dict[str, Any]
    exact: torch.Tensor
    peer: Callable[[torch.Tensor], torch.Tensor]
    peer_b: torch.Tensor
    op: Callable[..., Any] = rocke.ops.gemm


def normal(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def make_case(kind: str, m: int, n: int, k: int) -> Case:
    torch.backends.cuda.matmul.allow_tf32 = False
    if kind == "int4":
        a = normal(m, k)
        codes = torch.randint(0, 16, (n, k), device="cuda", dtype=torch.uint8)
        scales, zeros = normal(k // 128, n), codes[:, : k // 128].T.contiguous()
        weights = (codes.T.float() - zeros.repeat_interleave(128, 0)) * scales.repeat_interleave(
            128, 0
        )
        keywords = {"b_format": "uint4", "scale_b": scales, "zero_b": zeros}
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).T
        dense = weights.to(BF16).T.contiguous().T
        return Case(a, packed, keywords, a.float() @ weights, partial(torch.matmul, a), dense)
    if kind == "grouped":
        a, b = normal(m, k), normal(GROUPS, n, k).mT
        sizes = np.random.default_rng(0).multinomial(m, [1 / GROUPS] * GROUPS)
        on_device = torch.tensor(sizes, device="cuda", dtype=torch.int32)
        peer = partial(torch._grouped_mm, a, offs=on_device.cumsum(0).int())
        return Case(a, b, {"group_sizes": on_device}, peer(b), peer, b, rocke.ops.grouped_gemm)
    dtype = {"bf16": BF16, "f32": torch.float32, "tf32": torch.float32, "int8": torch.int8}.get(
        kind, FP8
    )
    a, b = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype).T
    if dtype != FP8:
        peer = partial(torch._int_mm if kind == "int8" else torch.matmul, a)
        case = Case(a, b, {"tf32": kind == "tf32"}, a.float() @ b.float(), peer, b)
        torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
        return case
    scale_a = scale_b = torch.ones((), device="cuda")
    left, right = a.float(), b.float()
    if kind == "fp8block":
        scale_a = torch.rand(k // 128, m, device="cuda").T
        scale_b = torch.rand(n // 128, k // 128, device="cuda").T
        left *= scale_a.repeat_interleave(128, 1)
        right *= scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    fast = kind == "fp8fast"
    keywords = {"scale_a": scale_a, "scale_b": scale_b}
    peer = partial(torch._scaled_mm, a, **keywords, out_dtype=BF16, use_fast_accum=fast)
    return Case(a, b, keywords | {"fast_sums": fast}, left @ right, peer, b)


def rotating(function: Callable[[torch.Tensor], Any], b: torch.Tensor) -> Callable[[], Any]:
    copies = cycle([b, *(b.clone() for _ in range(min(int(ROTATED_BYTES / b.nbytes), 64)))])
    return lambda: function(next(copies))


def compare(name: str, others: int, configs: list[str]) -> None:
    kind, _, shape = name.partition(":")
    m, n, k = map(int, shape.split("x"))
    case = make_case(kind, m, n, k)
    ranked = rocke.ops.explain(case.op, case.a, case.b, **case.keywords).candidates
    rivals = {"vendor": rotating(case.peer, case.peer_b)}
    errors = {"vendor": relative_error(rivals["vendor"](), case.exact)}
    for config in [each.config for each in ranked[: 1 + others] if not each.obstacle] + configs:
        rivals[config] = rotating(partial(case.op, case.a, config=config, **case.keywords), case.b)
        errors[config] = relative_error(rivals[config](), case.exact)
        if not errors[config] < max(2**-8, 2 * errors["vendor"]):
            raise SystemExit(f"{name} {config}: the relative error is {errors[config]}")
    times = seconds_each(rivals)
    for label, seconds in times.items():
        rate, ratio = 2 * m * n * k / seconds / 1e12, times["vendor"] / seconds
        figures = (
            f"{seconds * 1e6:7.1f} us {rate:6.1f} TFLOP/s {ratio:5.3f}x error {errors[label]:.1e}"
        )
        print(f"{name} {figures} {label}", flush=True)


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.float() - exact.float()).norm() / exact.float().norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--others", type=int, default=0, help="also time this many runners-up")
    parser.add_argument("--config", action="append", default=[], help="also time this one")
    options = parser.parse_args()
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in options.cases:
        compare(name, options.others, options.config)


if __name__ == "__main__":
    main()
