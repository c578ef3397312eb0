"""The direct code generator beside LLVM's, in the time model. No GPU is needed.

The status is 1 if direct code takes longer for any launch, or if a 16-bit 256x256 GEMM keeps
the matrix unit busy less than 97% of the time.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial

import ml_dtypes
import numpy as np

import rocke
from rocke.profiling import Profile

ARCHES = ("gfx942", "gfx950", "gfx1151", "gfx1201")
TARGET_USE = 0.97
FOUR_WAVES = {
    "gfx942": ["tile=256x256x64 waves=2x2 atom=32x32x8 schedule=single stages=1 store=direct"],
    "gfx950": ["tile=256x256x64 waves=2x2 atom=16x16x32 copy=direct store=direct"],
}

Run = Callable[..., object]  # takes config= and codegen=
Cases = Iterator[tuple[str, Run]]


def best_configs(run: Run, count: int) -> list[str]:
    """The dispatcher's first choices, one for each tile."""
    ranked = [each.config for each in rocke.ops.explain(run).candidates if not each.obstacle]
    tiles = {config.split()[0]: config for config in reversed(ranked)}
    return sorted(tiles.values(), key=ranked.index)[:count]


def product(arch: str, dtype: type, k: int) -> Run:
    a, out = np.zeros((4096, k), dtype), np.empty((4096, 4096), np.float16)
    return partial(rocke.ops.gemm, a, a.T, out=out, split_k=1, device=f"emu:{arch}")


def gemm(arch: str) -> Cases:
    run = product(arch, np.float16, 2048)
    for config in rocke.ops.gemm_configs(arch) + FOUR_WAVES.get(arch, []):
        yield "gemm f16 " + " ".join(config.split()[:2]), partial(run, config=config)


def fp8(arch: str) -> Cases:
    if arch == "gfx1151":  # it has no 8-bit products, and runs the 16-bit kernels
        return
    dtype = ml_dtypes.float8_e4m3fnuz if arch == "gfx942" else ml_dtypes.float8_e4m3fn
    run = product(arch, dtype, 4096)
    for config in best_configs(run, 3):
        yield "gemm fp8 " + " ".join(config.split()[:2]), partial(run, config=config)


def attention(arch: str) -> Cases:
    for name, dtype in (("f16", np.float16), ("bf16", ml_dtypes.bfloat16)):
        for dim in (64, 128):
            q, k, v, out = (np.zeros((64, n, 1, dim), dtype) for n in (4096, 1024, 1024, 4096))
            run = partial(rocke.ops.attention, q, k, v, out=out, device=f"emu:{arch}")
            for config in best_configs(run, 1):
                yield f"attention {name} D={dim} {config.split()[0]}", partial(run, config=config)


def vector(arch: str) -> Cases:
    """Work for the vector ALU, on the GPUs that can issue two of its instructions at once."""
    if not arch.startswith("gfx1"):
        return
    ops, device = rocke.ops, f"emu:{arch}"
    a, q = np.zeros((1024, 512), np.float32), np.zeros((8, 2048, 1, 64), np.float16)
    x, w = np.zeros((8, 56, 56, 96), np.float16), np.zeros((96, 7, 7, 1), np.float16)
    yield "gemm f32", partial(ops.gemm, a, a.T, split_k=1, device=device)
    yield "depthwise 7x7", partial(ops.conv2d, x, w, padding=3, groups=96, device=device)
    yield "attention with a soft cap", partial(ops.attention, q, q, q, softcap=30, device=device)


KINDS = {"gemm": gemm, "fp8": fp8, "attention": attention, "vector": vector}


def paired(run: Run, arch: str, codegen: str) -> float:
    """The share of the code's vector instructions that are halves of a pair."""
    code = rocke.compile_kernel(rocke.ops.explain(run).kernel, arch=arch, codegen=codegen)
    isa = rocke.analyze_hsaco(code.hsaco).isa
    pairs = sum(count for name, count in isa.mnemonics.items() if name.startswith("v_dual_"))
    return 2 * pairs / (isa.valu + pairs)


def model(run: Run, codegen: str) -> Profile:
    (profile,) = rocke.profile(partial(run, codegen=codegen), partial=True)
    return profile


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ARCHES, action="append")
    parser.add_argument("--only", choices=KINDS, action="append")
    options = parser.parse_args()

    print("modelled: us of the launch, matrix-unit use in the main loop, VGPRs, spills, paired")
    print("The times of gfx1151 and gfx1201 are uncalibrated.")
    print(f"{'':47}{'LLVM':^35}{'direct':^35}")
    met = True
    for kind in options.only or KINDS:
        ratios = []
        for arch in options.arch or ARCHES:
            for label, run in KINDS[kind](arch):
                llvm, direct = model(run, "llvm"), model(run, "direct")
                ratios.append(direct.seconds / llvm.seconds)
                cells = " ".join(
                    f"{p.seconds * 1e6:11.1f} {p.loop.matrix_use:7.1%} {p.vgprs:4} {p.spills:4}"
                    f" {paired(run, arch, codegen):4.0%}"
                    for p, codegen in ((llvm, "llvm"), (direct, "direct"))
                )
                print(f"{arch:8}{label:39}{cells}  {ratios[-1]:.3f}", flush=True)
                busy = direct.loop.matrix_use >= TARGET_USE or "f16 tile=256x256" not in label
                met = met and busy and ratios[-1] <= 1
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{kind}: from {min(ratios):.3f} to {max(ratios):.3f}, geometric mean {mean:.3f}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
