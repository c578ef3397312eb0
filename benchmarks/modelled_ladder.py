"""Checks the time model against what others measured on AMD GPUs. No GPU is needed.

On gfx950 it must rank five ways to build a GEMM as the published ladders do. On gfx942 it must put
an unscheduled loop of four waves within 10 points of the published 70% matrix-unit use. The status
is 1 if it does not.
"""

import re
import sys
from itertools import pairwise

import numpy as np
from modelled_gemm import FLOPS, ORDERS, K, M, N, model_rocke, operands
from modelled_rows import HEADING, row
from triton_modelled import model_matmul

import rocke

# With TFLOP/s as measured for like steps by ROCm/gfx950-gluon-tutorials and by AMD's rocKE, and for
# ping-pong by HipKittens. Those are other kernels, so only the order is compared.
TILE = "tile=256x256x64 waves=2x4 atom=16x16x32 store=direct"
PLAINEST = "schedule=single stages=1 copy=registers swizzle=no"
LADDER = [
    ("direct-to-LDS", "schedule=single stages=1 copy=direct swizzle=no", "672, 650"),
    ("double-buffered", "schedule=double copy=direct swizzle=no", "1123, 1040"),
    ("swizzled", "schedule=double copy=direct", "1420"),
    ("ping-pong", "schedule=pingpong copy=direct", "1610"),
]

# The order of the loop that the Gluon tutorials measured at 69.7% on an MI300X, from their
# kernels/gemm/gfx942/intra_wave/note.md: MFMAs, LDS reads and writes, global loads, and barriers
# behind a wait for LDS. V waits for all but so many loads. Its address arithmetic and its bank
# conflicts are not published, and are left out.
UNSCHEDULED = """B R4 M1 R4 M3 B M1 R3 M1 V3 W1 V1 W2 V0 W1 G2 M1 G2 W4 M1 G4 M23 R1 M1 R1 M46
                 R1 M1 R1 M1 R1 B W4 G3 W4 G5 M72 R3 M7 R3 M65 R3 M12 R3 M10 R3 M2 R1 M8"""
PUBLISHED_USE = 0.70
LOOP_FLOPS = 304 * 32 * 2 * 256 * 256 * 64  # of its workgroups and steps below

INSTRUCTIONS = {
    "M": "v_mfma_f32_16x16x16_f16 a[0:3], v[2:3], v[4:5], a[0:3]\n",
    "R": "ds_read_b128 v[8:11], v0\n",
    "W": "ds_write_b128 v0, v[12:15]\n",
    "G": "global_load_dwordx4 v[12:15], v0, s[4:5]\n",
    "B": "s_waitcnt lgkmcnt(0)\ns_barrier\n",
}
KERNEL = """
.text
.globl loop
.p2align 8
.type loop,@function
loop:
  s_load_dwordx2 s[4:5], s[0:1], 0
  v_lshlrev_b32 v0, 4, v0
  s_mov_b32 s6, 32
  s_waitcnt lgkmcnt(0)
again:
  BODY
  s_sub_u32 s6, s6, 1
  s_cmp_lg_u32 s6, 0
  s_cbranch_scc1 again
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel loop
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size 65536
  .amdhsa_next_free_vgpr 512
  .amdhsa_next_free_sgpr 16
  .amdhsa_accum_offset 256
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {.name: loop, .symbol: loop.kd, .args: [{.offset: 0, .size: 8, .value_kind: global_buffer}],
     .kernarg_segment_size: 8, .kernarg_segment_align: 8, .group_segment_fixed_size: 65536,
     .private_segment_fixed_size: 0, .wavefront_size: 64, .sgpr_count: 16, .vgpr_count: 512,
     .max_flat_workgroup_size: 256}
.end_amdgpu_metadata
"""


def model_assembly(text, arch, name, **launch):
    module = rocke.open_emulator(arch, sanitize=False).load(rocke.assemble(text, arch))
    (profile,) = rocke.profile(lambda: module[name].launch(**launch), partial=True)
    return profile


def model_naive(config):
    """Even rocke's plainest pipeline loads a step ahead, which the published naive kernels do not.
    This is that pipeline with a wait for the loads before each barrier."""
    a, b, c = operands()
    kernel = rocke.ops.explain(rocke.ops.gemm, a, b.T, out=c, config=config, arch="gfx950").kernel
    assembly = rocke.compile_kernel(kernel, arch="gfx950").assembly
    text = assembly.replace("s_barrier", "s_waitcnt vmcnt(0)\ns_barrier")
    args = [*np.int32([M, N, K])]
    for matrix in (a, b):
        args += [matrix, *np.int64([K, 1]), np.int32(K)]
    args += [c, *np.int64([N, 1])]
    grid = M // 256 * N // 256
    return model_assembly(text, "gfx950", kernel.name, grid=grid, block=512, args=args)


def model_published_loop():
    body = "".join(
        f"s_waitcnt vmcnt({count})\n" if kind == "V" else INSTRUCTIONS[kind] * int(count or 1)
        for kind, count in re.findall(r"([A-Z])(\d*)", UNSCHEDULED)
    )
    launch = {"grid": 304, "block": 256, "args": [np.zeros(4096, np.uint8)]}
    return model_assembly(KERNEL.replace("BODY", body), "gfx942", "loop", **launch)


def show(label, profile, published, flops=FLOPS):
    print(f"  {label:<32}{row(profile, flops)}  {published}", flush=True)
    return profile


def climb_ladder(title, common):
    print(f"{title:<34}{HEADING}  published TFLOP/s")
    steps = [show("naive", model_naive(f"{common} {PLAINEST}"), "525, 590")]
    for label, config, published in LADDER:
        steps.append(show(label, model_rocke("gfx950", f"{common} {config}"), published))
    show("(naive, loading a step ahead)", model_rocke("gfx950", f"{common} {PLAINEST}"), "none")
    ordered = all(lower.seconds > higher.seconds for lower, higher in pairwise(steps))
    print(f"  the order is {'' if ordered else 'NOT '}the published one\n")
    return ordered


def main():
    print("Every figure is modelled, but for the published ones.\n")
    # Left alone, LLVM orders each kernel's LDS reads differently, so that the steps of the ladder
    # differ in more than their pipeline. That ladder is shown, and decides nothing.
    ordered = climb_ladder("gfx950, reads in one order", f"{TILE} interleave=yes")
    climb_ladder("gfx950, reads in LLVM's order", TILE)

    print(f"{'gfx942':<34}{HEADING}  published use")
    # The published kernel is in Triton's Gluon dialect. These options give Triton's own its shape.
    options = {"num_warps": 4, "num_stages": 2, "matrix_instr_nonkdim": 16, "kpack": 2}
    triton = model_matmul("gfx942", operands(), ((256, 256, 64), options), ORDERS[0])
    loops = [
        show("the published unscheduled loop", model_published_loop(), "69.7%", LOOP_FLOPS).loop,
        show("Triton's four waves", triton, "69.7%").loop,
    ]
    close = all(abs(loop.matrix_use - PUBLISHED_USE) <= 0.10 for loop in loops)
    print(f"  they are {'' if close else 'NOT '}both within 10 points")
    four_waves = "tile=256x256x64 waves=2x2 atom=16x16x16 store=direct schedule=single stages=1"
    show("(rocke's four waves)", model_rocke("gfx942", four_waves), "none")
    show("(rocke's ping-pong)", model_rocke("gfx942", rocke.ops.gemm_configs("gfx942")[0]), "99.7%")
    return 0 if ordered and close else 1


if __name__ == "__main__":
    sys.exit(main())
