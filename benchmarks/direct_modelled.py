"""The direct code generator beside LLVM's, in the cycle model. No GPU is needed.

The status is 1 if direct code takes more cycles for any launch, or if a 256x256 GEMM keeps the
matrix unit busy less than 97% of the time.
"""

import sys
from collections.abc import Iterator

import numpy as np

import rocke
from rocke.cli.families._problem import OpProblem
from rocke.cli.families.gemm import Gemm

ARCHES = ("gfx942", "gfx950", "gfx1151", "gfx1201")
TARGET_USE = 0.97
FOUR_WAVES = {
    "gfx942": ["tile=256x256x64 waves=2x2 atom=32x32x8 schedule=single stages=1 store=direct"],
    "gfx950": ["tile=256x256x64 waves=2x2 atom=16x16x32 copy=direct store=direct"],
}


def problems(arch: str) -> Iterator[tuple[str, OpProblem]]:
    for config in rocke.ops.gemm_configs(arch) + FOUR_WAVES.get(arch, []):
        yield "gemm " + " ".join(config.split()[:2]), Gemm(4096, 4096, 2048, config=config)


def main() -> int:
    print("modelled: cycles of the launch, matrix-unit use in the main loop, VGPRs, spills")
    print(f"{'':47}{'LLVM':^30}{'direct':^30}")
    met = True
    for arch in sys.argv[1:] or ARCHES:
        device = rocke.device(f"emu:{arch}")
        for label, problem in problems(arch):
            arrays = problem.arrays(np.random.default_rng(0))
            llvm, direct = (
                rocke.profile(
                    lambda p=problem, a=arrays, d=device, g=g: p.run(a, d, g), partial=True
                )[0]
                for g in ("llvm", "direct")
            )
            cells = [
                f"{p.cycles:11.0f} {p.loop.matrix_use:7.1%} {p.vgprs:4} {p.spills:4}"
                for p in (llvm, direct)
            ]
            print(
                f"{arch:8}{label:39}{' '.join(cells)}  {direct.cycles / llvm.cycles:.3f}",
                flush=True,
            )
            busy = direct.loop.matrix_use >= TARGET_USE or "tile=256x256" not in label
            met = met and busy and direct.cycles <= llvm.cycles
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
