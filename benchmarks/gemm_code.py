"""Registers, spills and the K step's instructions of the 256x256 GEMMs, beside Triton's.

These are counted in the code objects. Nothing runs.
"""

from triton_peer import compile_like

import rocke
from rocke.catalogue.gemm import Gemm


def main() -> None:
    print(f"{'target':7} {'kernel':10} {'VGPRs':>5} {'spills':>6} {'MFMA':>5} {'VALU':>5}")
    for arch in ("gfx942", "gfx950"):
        config = rocke.ops.gemm_configs(arch)[0]
        binaries = {}
        for layout in ("rc", "rr", "cr", "cc"):
            kernel = Gemm(4096, 4096, 4096, layout=layout, config=config).kernel(arch)
            binaries[f"rocke {layout}"] = rocke.compile_kernel(kernel).hsaco
            binaries[f"Triton {layout}"] = compile_like(config, arch, layout=layout).asm["hsaco"]
        for label, binary in binaries.items():
            report = rocke.analyze_hsaco(binary).kernel()
            used, step = report.resources, report.main_loop.isa
            spills = used.vgpr_spills + used.sgpr_spills
            print(f"{arch:7} {label:10} {used.vgpr_count:5} {spills:6} {step.mfma:5} {step.valu:5}")


if __name__ == "__main__":
    main()
