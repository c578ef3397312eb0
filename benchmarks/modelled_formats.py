"""The dispatcher's kernels for narrow formats at 8192x8192x4096, in the time model.

No GPU is needed. The status is 1 if one spills, or uses the matrix unit less than 90% of the time.
"""

import argparse
import sys

import ml_dtypes
import numpy as np
from modelled_rows import HEADING, main_launch, row

import rocke

M, N, K = 8192, 8192, 4096
TARGET_USE = 0.9
CASES = ("gfx942:fp8", "gfx950:fp8", "gfx950:mxfp4")


def model(arch, kind, config=None):
    """The model does not depend on the values."""
    fp8 = ml_dtypes.float8_e4m3fnuz if arch == "gfx942" else ml_dtypes.float8_e4m3fn
    dtype, depth = (np.uint8, K // 2) if kind == "mxfp4" else (fp8, K)
    a, b = np.zeros((M, depth), dtype), np.zeros((N, depth), dtype).T
    keywords = {"a_format": "fp4", "b_format": "fp4"} if kind == "mxfp4" else {}
    blocks, scale = (1, np.float32) if kind == "fp8" else (K // 32, ml_dtypes.float8_e8m0fnu)
    keywords |= {"scale_a": np.ones((M, blocks), scale), "scale_b": np.ones((N, blocks), scale).T}
    keywords |= {"config": config, "device": f"emu:{arch}"}
    profile = main_launch(rocke.profile(lambda: rocke.ops.gemm(a, b, **keywords), partial=True))
    return profile, rocke.ops.explain(rocke.ops.gemm, a, b, **keywords).config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="ARCH:fp8, :mxfp8 or :mxfp4")
    parser.add_argument("--config", help="in place of the dispatcher's")
    options = parser.parse_args()
    met = True
    print(f"modelled      {HEADING}")
    for case in options.cases:
        profile, config = model(*case.split(":"), options.config)
        print(f"{case:13} {row(profile, 2 * M * N * K)}  {config}", flush=True)
        met = met and profile.loop.matrix_use >= TARGET_USE and profile.spills == 0
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
