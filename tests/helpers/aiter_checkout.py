"""A folder shaped like a checkout of AITER, with small kernels of our own, and cases for them."""

import os
from dataclasses import replace
from functools import partial

import numpy as np

import rocke
from aiter_kernels.arrays import read_only, unwritten
from aiter_kernels.case import Case, MeasuredRun, Suite
from aiter_kernels.launch import in_slots, launch
from rocke.catalogue._accuracy import worst_error

READS_AHEAD = "It reads one element past its input."

_SCALE = """
kernel scale
block_size 64
param out pointer
param gap 8
param x pointer
param second_gap 8
param factor f32

argument s[4:5], out
argument s[6:7], x
argument s8, factor
v_lshlrev_b32 v1, 2, v0
s_waitcnt lgkmcnt(0)
global_load_dword v2, v1, s[6:7]
{first}
s_waitcnt vmcnt(0)
v_{operation}_f32 v2, s8, v2
global_store_dword v1, v2, s[4:5]
"""
_OVERREAD = "global_load_dword v3, v1, s[6:7] offset:4"
_LOAD_TO_LDS_AT_ONCE = """
lds @tile 256
s_mov_b64 s[12:13], s[6:7]
s_mov_b32 s14, 256
s_mov_b32 s15, 0x20000
s_add_u32 m0, 0, 0
buffer_load_dword v1, s[12:15], 0 offen lds
"""
# By name: what the kernel does first, its operation, and the findings that its case lists.
_KERNELS = {
    "right": ("", "mul", {}),
    "wrong": ("", "add", {}),
    "hazard": (_LOAD_TO_LDS_AT_ONCE, "mul", {}),
    "unlisted": (_OVERREAD, "mul", {}),
    "listed": (_OVERREAD, "mul", {"out-of-bounds": READS_AHEAD}),
    "listed_too": (_OVERREAD, "mul", {"out-of-bounds": READS_AHEAD}),
    "listed_and_wrong": (_OVERREAD, "add", {"out-of-bounds": READS_AHEAD}),
    "listed_another": (_OVERREAD, "mul", {"race": "It races."}),
    "spoiled": (_OVERREAD, "add", {"out-of-bounds": READS_AHEAD}),
    "spoiled_but_right": (_OVERREAD, "mul", {"out-of-bounds": READS_AHEAD}),
    "absent": ("", "mul", {"out-of-bounds": READS_AHEAD}),
}


def write(checkout):
    folder, others = checkout / "hsa/gfx942/scale", checkout / "hsa/gfx950"
    folder.mkdir(parents=True)
    others.mkdir()
    for name, (first, operation, _) in _KERNELS.items():
        text = _SCALE.format(first=first, operation=operation)
        (folder / f"{name}.co").write_bytes(rocke.assemble(text, "gfx942", passes=()))
    (folder / "never_launched.co").write_bytes((folder / "right.co").read_bytes())
    (others / "damaged.co").write_bytes((folder / "right.co").read_bytes()[:100])


def _check(file, factor, device):
    x, out = read_only(np.arange(64), np.float32), unwritten(64, np.float32)
    launch(device, file, 1, 64, in_slots(out, x, factor))
    return worst_error(out, np.arange(64) * factor, 0)


def _cases(checkout):
    for name, (_, _, findings) in _KERNELS.items():
        file = checkout / f"hsa/gfx942/scale/{name}.co"
        for factor in (3.0, 0.5):
            check = partial(_check, file, factor)
            yield Case("Scale", "gfx942", file, f"by {factor}", check, findings, "spoiled" in name)


def _fatal_cases(checkout):
    right = next(_cases(checkout))
    yield replace(right, problem="fatal", check=lambda _: os._exit(3))
    yield right


def _launch_on_zeros(file, grid, device):
    x = np.zeros(64, np.float32)
    launch(device, file, grid, 64, in_slots(x.copy(), x, 1.0))


def _measured_runs(checkout):
    """Their times follow no law that the model could fit."""
    for grid, seconds in enumerate((1e-6, 1e-5, 1e-4, 1e-3, 1e-2), 1):
        run = partial(_launch_on_zeros, checkout / "hsa/gfx942/scale/right.co", grid)
        yield MeasuredRun("Scale", "gfx942", 304, f"grid {grid}", str(grid), seconds, run)


SUITE = Suite({"Scale": ("scale/*",)}, _cases, _measured_runs)
FATAL_SUITE = Suite(SUITE.objects, _fatal_cases)
