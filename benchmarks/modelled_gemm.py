"""rocke's 256x256 GEMMs beside Triton's best, in the cycle model. No GPU is needed.

Triton is cross-compiled over a grid of configurations, and its best is the one with the highest
modelled matrix-unit use: of any tile, and of 256x256. The status is 1 if one of rocke's kernels has
a bank conflict in its main loop or uses the matrix unit less than 95% of the time.
"""

import argparse
import sys
from itertools import product

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import rocke

M, N, K = 8192, 8192, 2048
TARGET_USE = 0.95


@triton.jit
def matmul(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """With no masks, which favours it: rocke's kernels take any size."""
    tl.assume(n > 0)
    tl.assume(k > 0)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    x = a + rows * k + tl.arange(0, BK)[None, :]
    y = b + columns * k + tl.arange(0, BK)[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, k, BK):
        total = tl.dot(tl.load(x), tl.load(y), total)
        x += BK
        y += BK
    tl.store(c + rows * n + columns, total.to(tl.float16))


def operands():
    """The model does not depend on the values, and only one workgroup runs."""
    return np.zeros((M, K), np.float16), np.zeros((N, K), np.float16), np.zeros((M, N), np.float16)


def model_rocke(arch, config=None):
    a, b, c = operands()
    (profile,) = rocke.profile(
        lambda: rocke.ops.gemm(a, b.T, out=c, config=config, device=f"emu:{arch}"), partial=True
    )
    return profile


def model_triton(arch, tile, **options):
    """Nothing if it needs more LDS than the GPU has."""
    constants = dict(zip(("BM", "BN", "BK"), tile))
    signature = dict.fromkeys("abc", "*fp16") | dict.fromkeys("mnk", "i32")
    hints = {
        (i,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (i < 3) for i in range(6)
    }
    source = triton.compiler.ASTSource(
        matmul, signature | dict.fromkeys(constants, "constexpr"), constants, hints
    )
    target = GPUTarget("hip", arch, 64)
    compiled = triton.compile(source, target=target, options=options | {"enable_fp_fusion": True})
    binary, shared = compiled.asm["hsaco"], compiled.metadata.shared
    if rocke.analyze_hsaco(binary, shared_bytes=shared).kernel().occupancy.workgroups == 0:
        return None
    kernel = rocke.open_emulator(arch, sanitize=False).load(binary)["matmul"]
    args = [*operands(), *np.int32([M, N, K]), None, None]  # Triton appends two scratch pointers
    grid, block = (M // tile[0], N // tile[1]), 64 * options["num_warps"]
    (profile,) = rocke.profile(lambda: kernel.launch(grid, block, args, shared), partial=True)
    return profile


def triton_configurations(arch):
    tiles = [(256, 256, 64), (256, 256, 32), (256, 128, 64), (128, 128, 64)]
    stages, packs = ((1, 2), (1, 2)) if arch == "gfx942" else ((2, 3), (1,))
    for tile, warps, depth, atom, pack in product(tiles, (4, 8), stages, (16, 32), packs):
        options = {"num_warps": warps, "num_stages": depth, "matrix_instr_nonkdim": atom}
        yield tile, options | {"kpack": pack}


def row(label, profile):
    loop = profile.loop
    return (
        f"  {loop.matrix_use:6.1%} {loop.cycles:7.0f} {loop.bank_conflicts:9.0f} "
        f"{profile.vgprs:5} {profile.spills:6}  {label}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=("gfx942", "gfx950"), action="append")
    parser.add_argument("--all", action="store_true", help="show every configuration of Triton's")
    options = parser.parse_args()

    met = True
    print(f"fp16 {M}x{N}x{K}, modelled. Triton {triton.__version__}.")
    for arch in options.arch or ("gfx942", "gfx950"):
        print(f"\n{arch}\n     use  cycles conflicts VGPRs spills")
        config = rocke.ops.gemm_configs(arch)[0]
        ours = model_rocke(arch, config)
        print(row(f"rocke {config}", ours), flush=True)
        met = met and ours.loop.matrix_use >= TARGET_USE and ours.loop.bank_conflicts == 0

        theirs = []
        for tile, settings in triton_configurations(arch):
            if profile := model_triton(arch, tile, **settings):
                words = ["x".join(map(str, tile)), *(f"{k}={v}" for k, v in settings.items())]
                theirs.append((f"Triton {' '.join(words)}", profile))
        theirs.sort(key=lambda entry: -entry[1].loop.matrix_use)
        best_large = next(entry for entry in theirs if entry[0].startswith("Triton 256x256"))
        for label, profile in dict(theirs if options.all else (theirs[0], best_large)).items():
            print(row(label, profile))
        print(f"  ({len(theirs)} configurations of Triton's fit in LDS)")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
