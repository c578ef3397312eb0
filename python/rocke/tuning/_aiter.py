"""What the GEMM tables of AMD's AITER mean, in gemm's flags. See docs/tuning.md."""

import re
from typing import Any

from rocke.catalogue._fields import FP8
from rocke.catalogue.gemm import Gemm
from rocke.core.arch import ArchTarget

# Its columns for which gemm's flags have other names, or none; and the flag that each gives.
COLUMNS = {"b": "batch", "q_dtype_w": "dtype", "scale_ab": "scales", "bpreshuffle": "bpreshuffle"}
TYPES = {"b": "int", "scale_ab": "bool", "bpreshuffle": "bool"}

_FP8 = (*FP8, "fp8", "bf8")


def gemm_flags(
    file_name: str, row: dict[str, Any], defaults: dict[str, Any], arch: str | None
) -> dict[str, Any]:
    """The row outranks `defaults`, and those outrank what AITER's tuner assumes of such a file."""
    if row.get("bpreshuffle"):
        raise ValueError("bpreshuffle is true, but gemm reads plain weights. Make it false.")
    flags = defaults | {COLUMNS.get(name, name): value for name, value in row.items()}
    flags.pop("bpreshuffle", None)

    words = set(re.split(r"[^a-z0-9]", file_name.lower()))
    named = words if {"untuned", "gemm"} <= words else set()
    if "dtype" in flags:
        flags |= Gemm.read({"dtype": flags["dtype"]})
    elif "a8w8" in named:
        fnuz = arch and "fnuz_fp8" in ArchTarget.from_gfx(arch).features
        fp8 = "fp8e4m3fnuz" if fnuz else "fp8e4m3"
        flags["dtype"] = "i8" if "batched" in named else fp8
    elif "a4w4" in named:
        flags["dtype"] = "fp4e2m1"
    elif "bf16" in named:
        flags["dtype"] = "bf16"

    dtype = flags.get("dtype")
    if "scale_ab" in row:
        flags["scales"] = "none" if not row["scale_ab"] else "row" if dtype in _FP8 else "tensor"
    if dtype in (*_FP8, "i8") and ("a8w8" in named or "q_dtype_w" in row):
        return {"scales": "block" if "blockscale" in named else "row", "out_dtype": "bf16"} | flags
    if dtype == "fp4e2m1" and "a4w4" in named:
        return {"scales": "mx", "out_dtype": "bf16"} | flags
    return flags
