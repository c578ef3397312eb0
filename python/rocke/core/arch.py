"""The table of targets. Only the matrix atoms need native code."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import rocke
from rocke.layout import Layout

__all__ = ["ArchTarget", "MmaOp", "known_arches"]


@dataclass(frozen=True)
class MmaOp:
    """A matrix atom: c[m, n] += a[m, k] b[n, k], and which lane holds which element."""

    op_id: str
    m: int
    n: int
    k: int
    input: str
    accumulator: str
    threads: int
    a: Layout
    b: Layout | None  # None where it is read from LDS
    c: Layout

    @property
    def scaled(self) -> bool:
        """Whether its op takes a and b as i32 words, and their scales and formats after c."""
        return self.op_id.startswith("mfma_scale_")


@dataclass(frozen=True)
class ArchTarget:
    gfx: str
    aliases: tuple[str, ...]
    wave_size: int
    lds_capacity_bytes: int
    lds_banks: int
    max_registers: int
    simds: int
    compute_units: int
    buffer_flags: int
    features: tuple[str, ...]

    @staticmethod
    def from_gfx(name: str) -> "ArchTarget":
        """Takes any usual spelling: "gfx942", "gfx942:sramecc+:xnack-", "MI300X"."""
        if not isinstance(name, str):
            raise TypeError(f"a target is a name such as 'gfx942', not {name!r}.")
        wanted = re.sub(r"(:(sramecc|xnack)[+-])+$", "", name.strip().lower())
        for target in _targets():
            if wanted == target.gfx or wanted in target.aliases:
                return target
        raise ValueError(f"unknown target {name!r}. The targets are {', '.join(known_arches())}.")

    @property
    def atoms(self) -> list[MmaOp]:
        rows = rocke._native.atom_table(self.gfx)
        for row in rows:
            row.update({x: Layout(row[x].threads, row[x].slots) for x in "abc" if row[x]})
        return [MmaOp(**row) for row in rows]


@cache
def _targets() -> list[ArchTarget]:
    rows = json.loads(Path(__file__).with_name("targets.json").read_text(encoding="utf-8"))
    return [
        ArchTarget(**row | {key: tuple(row[key]) for key in ("aliases", "features")})
        for row in rows
    ]


def known_arches() -> tuple[str, ...]:
    return tuple(target.gfx for target in _targets())
