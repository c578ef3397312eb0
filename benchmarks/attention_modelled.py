"""Attention's forward pass at D=128 beside Triton's best, in the cycle model. No GPU is needed.

The figure is a compute unit's cycles in the main loop for 256 queries by 64 keys. The status is 1
if rocke spills, has a bank conflict, or takes more than 0.8 of Triton's cycles.
"""

import argparse
import sys
from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import rocke

HEADS, QUERIES, KEYS, DIM = 64, 8192, 1024, 128
TARGET = 0.8
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


@triton.jit
def flash(q, k, v, out, queries, keys, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    """With no masks and fixed strides, which favours it: rocke's kernel takes any."""
    tl.assume(keys > 0)
    columns = tl.arange(0, D)
    own = (tl.program_id(1) * queries + tl.program_id(0) * BM + tl.arange(0, BM))[
        :, None
    ] * D + columns
    passing = (tl.program_id(1) * keys + tl.arange(0, BN))[:, None] * D + columns
    rows = tl.load(q + own)
    top = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    sums = tl.zeros((BM, D), tl.float32)
    for first in range(0, keys, BN):
        scores = tl.dot(rows, tl.trans(tl.load(k + first * D + passing)))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        correction = tl.exp2(top - higher)
        total = total * correction + tl.sum(weights, 1)
        values = tl.load(v + first * D + passing)
        sums = tl.dot(weights.to(values.dtype), values, sums * correction[:, None])
        top = higher
    tl.store(out + own, (sums / total[:, None]).to(out.dtype.element_ty))


def operands(dtype):
    """Only the first workgroup runs. Its data is random, since rocke's rescaling depends on it."""
    arrays = [np.zeros((HEADS, n, 1, DIM), DTYPES[dtype]) for n in (QUERIES, KEYS, KEYS, QUERIES)]
    random = np.random.default_rng(0)
    for x in arrays[:3]:
        x[0] = random.standard_normal(x.shape[1:], np.float32)
    return arrays


def cycles(profile, tile):
    return profile.loop.cycles * 256 * 64 / (tile[0] * tile[1] * profile.resident)


def model_rocke(arch, arrays, config):
    def run():
        return rocke.ops.attention(*arrays[:3], out=arrays[3], config=config, device=f"emu:{arch}")

    config = rocke.ops.explain(run).config
    tile = [int(side) for side in config.split()[0].removeprefix("tile=").split("x")]
    (profile,) = rocke.profile(run, partial=True)
    return cycles(profile, tile), profile, f"rocke {config}"


def model_triton(arch, dtype, arrays):
    """Every configuration that fits in LDS."""
    shapes = [
        ((256, 64), 8),
        ((256, 32), 8),
        ((128, 128), 4),
        ((128, 64), 4),
        ((128, 32), 4),
        ((128, 64), 8),
    ]
    for (tile, warps), stages, atom in product(shapes, (1, 2, 3), (16, 32)):
        options = {"num_warps": warps, "num_stages": stages, "matrix_instr_nonkdim": atom}
        options |= {"waves_per_eu": 2, "kpack": 2 if arch == "gfx942" else 1}
        constants = dict(zip(("BM", "BN", "D"), (*tile, DIM)))
        kinds = [f"*{dtype}"] * 4 + ["i32", "i32", "fp32"] + ["constexpr"] * 3
        hints = {
            (i,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (i < 4) for i in range(6)
        }
        source = triton.compiler.ASTSource(
            flash, dict(zip(flash.arg_names, kinds)), constants, hints
        )
        compiled = triton.compile(source, target=GPUTarget("hip", arch, 64), options=options)
        binary, shared = compiled.asm["hsaco"], compiled.metadata.shared
        if rocke.analyze_hsaco(binary, shared_bytes=shared).kernel().occupancy.workgroups == 0:
            continue
        kernel = rocke.open_emulator(arch, sanitize=False).load(binary)["flash"]
        # Triton appends two scratch pointers.
        args = [*arrays, *np.int32([QUERIES, KEYS]), np.float32(0.1275), None, None]
        launch = partial(kernel.launch, (QUERIES // tile[0], HEADS), 64 * warps, args, shared)
        (profile,) = rocke.profile(launch, partial=True)
        settings = " ".join(f"{name}={value}" for name, value in options.items())
        yield cycles(profile, tile), profile, f"Triton {tile[0]}x{tile[1]} {settings}"


def show(figure, profile, label):
    loop = profile.loop
    print(
        f"  {figure:7.0f} {loop.matrix_use:6.1%} {loop.bank_conflicts:9.0f} {profile.vgprs:5} "
        f"{profile.spills:6}  {label}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=("gfx942", "gfx950"), action="append")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--config", help="rocke's, in place of the dispatcher's")
    options = parser.parse_args()

    met = True
    arrays = operands(options.dtype)
    print(f"{options.dtype}, modelled. Triton {triton.__version__}.")
    for arch in options.arch or ("gfx942", "gfx950"):
        print(f"\n{arch}\n   cycles    use conflicts VGPRs spills")
        ours, profile, label = model_rocke(arch, arrays, options.config)
        show(ours, profile, label)
        theirs = sorted(model_triton(arch, options.dtype, arrays), key=lambda entry: entry[0])
        show(*theirs[0])
        print(f"  {ours / theirs[0][0]:.2f} of the cycles of the best of {len(theirs)}")
        clean = profile.spills == 0 and profile.loop.bank_conflicts == 0
        met = met and clean and ours <= TARGET * theirs[0][0]
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
