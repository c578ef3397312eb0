"""The atom table against AMD's Matrix Instruction Calculator."""

import json
import os
from pathlib import Path

import pytest

from rocke.core.arch import ArchTarget

DATA = os.environ.get("ROCKE_REFERENCE_DATA")
# The calculator has no gfx950, and one file for each family.
FILES = {
    "gfx90a": "gfx90a",
    "gfx942": "gfx942",
    "gfx1100": "gfx1151",
    "gfx1151": "gfx1151",
    "gfx1200": "gfx1201",
    "gfx1201": "gfx1201",
}


def instruction(atom, table):
    family = "wmma" if "wmma" in atom.op_id else "mfma"
    start = f"v_{family}_{atom.accumulator}_{atom.m}x{atom.n}x{atom.k}"
    kind = "fp8_fp8" if "8e" in atom.input else atom.input  # all 8-bit floats are held alike
    kind = {"tf32": "xf32", "i8": "iu8" if family == "wmma" else "i8"}.get(kind, kind)
    return next(
        table[n] for n in (f"{start}{kind}_1k", f"{start}_{kind}", start + kind) if n in table
    )


@pytest.mark.skipif(DATA is None, reason="needs ROCKE_REFERENCE_DATA")
@pytest.mark.parametrize("arch", FILES)
def test_each_lane_holds_what_amds_calculator_says(arch):
    table = json.loads(Path(DATA, "lane_layouts", f"{FILES[arch]}.json").read_text())
    atoms = ArchTarget.from_gfx(arch).atoms
    assert len(atoms) >= 3
    for atom in atoms:
        for name, layout in (("A", atom.a), ("B", atom.b.transposed()), ("D", atom.c)):
            ours = [
                [list(layout.at(t, s)) for s in range(layout.slot_count)]
                for t in range(atom.threads)
            ]
            assert ours == instruction(atom, table)[name]["lanes"], f"{name} of {atom.op_id}"
