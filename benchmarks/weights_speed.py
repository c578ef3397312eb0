"""A few tokens times quantised weights on a GPU, beside cuBLAS's product in bfloat16.

Each format is loaded from a random checkpoint by rocke.quantize. Calls take copies of the weight in
rotation, which together are several times the size of L2, so the weights come from memory.
"""

import argparse
from functools import partial
from typing import Any

import torch
from gpu_timing import in_rotation, seconds_each
from torch import Tensor

from rocke import ops, quantize

COPIES = 10
GROUP = 128
# The weights and the bytes of a block, and the places of its float16 scales.
GGUF = {
    "Q4_0": (32, 18, [0]),
    "Q4_K": (256, 144, [0, 1]),
    "Q6_K": (256, 210, [104]),
    "Q8_0": (32, 34, [0]),
}
FORMATS = ("GPTQ", "reordered GPTQ", "AWQ", "MXFP4", *GGUF, "fp8", "16-bit")


def random_bytes(*shape: int, low: int = 0, high: int = 256) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")


def random_words(rows: int, columns: int) -> Tensor:
    return random_bytes(rows, 4 * columns).view(torch.int32)


def weight(kind: str, n: int, k: int, dtype: torch.dtype) -> dict[str, Any]:
    """As keywords of gemm."""
    if kind == "16-bit":
        return {"b": torch.randn(n, k, dtype=dtype, device="cuda").T}
    if kind == "fp8":
        codes = torch.randn(n, k, device="cuda").to(torch.float8_e4m3fn)
        return {"b": codes.T, "scale_b": torch.rand(-(-k // 128), -(-n // 128), device="cuda")}
    if kind == "MXFP4":
        exponents = random_bytes(n, k // 32, low=118, high=124)
        return quantize.from_mxfp4(random_bytes(n, k // 32, 16), exponents)
    if kind in GGUF:
        length, size, scales = GGUF[kind]
        blocks = random_bytes(n, k // length, size)
        blocks.view(torch.float16)[..., scales] = 2**-12
        return quantize.from_gguf(blocks.flatten(1), kind)
    table = (torch.rand(k // GROUP, n, device="cuda") / 100 + 0.01).half()
    zeros = random_words(k // GROUP, n // 8)
    if kind == "AWQ":
        return quantize.from_awq(random_words(k, n // 8), zeros, table)
    groups = (torch.randperm(k, device="cuda") // GROUP).int() if "reordered" in kind else None
    return quantize.from_gptq(random_words(k // 8, n), zeros, table, groups)


def copied(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return copy.copy_(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", nargs="*", type=int, default=[1, 4, 16])
    parser.add_argument("--shape", nargs=2, type=int, action="append", metavar=("N", "K"))
    parser.add_argument("--format", choices=FORMATS, action="append")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    torch.manual_seed(0)
    print(f"measured on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for n, k in options.shape or [(14336, 4096), (4096, 14336)]:
        plain = [weight("16-bit", n, k, torch.bfloat16)["b"] for _ in range(COPIES)]
        copies = {}
        for kind in options.format or FORMATS:
            first = weight(kind, n, k, dtype)
            copies[kind] = [{key: copied(x) for key, x in first.items()} for _ in range(COPIES)]
        for m in options.tokens:
            x = torch.randn(m, k, dtype=dtype, device="cuda")
            out = torch.empty(m, n, dtype=dtype, device="cuda")
            peer = partial(torch.mm, x.bfloat16(), out=out.bfloat16())
            rivals = {"cuBLAS": in_rotation(partial(peer, b) for b in plain)}
            for kind, own in copies.items():
                rivals[kind] = in_rotation(partial(ops.gemm, x, out=out, **each) for each in own)
            seconds = seconds_each(rivals, multiple=COPIES)
            print(f"M = {m}, N = {n}, K = {k}, {options.dtype} activations")
            for kind, each in seconds.items():
                print(f"  {kind:16}{each * 1e6:7.1f} us{seconds['cuBLAS'] / each:6.2f}x")


if __name__ == "__main__":
    main()
