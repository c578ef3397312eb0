"""bf16 attention at D=128 beside AITER's, on gfx942 and gfx950. No GPU is needed.

rocke's modelled time is compared with the time that AMD measured, and with AITER's assembly kernel
in the same model. The backward pass stands against AITER's with float32 atomics. The status is 1 if
a geometric mean of our speed over AITER's is under 1, or if one of our kernels spills.
"""

import random
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from drawn.report import Goal, Result, report

import rocke
from rocke.devices import Device

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from aiter_kernels import attention, attention_backward, command_line
from aiter_kernels.arrays import BF16, zeros
from aiter_kernels.attention_problem import Attention
from aiter_kernels.case import ARCHES
from aiter_kernels.published import attention_times

PASSES = {"forward": "forward", "backward": "backward, 32"}  # with AITER's columns


@dataclass(frozen=True)
class Row:
    arch: str
    units: int
    problem: Attention
    measured: float
    which: str

    @property
    def group(self) -> str:
        return f"{self.arch} {self.which}{', causal' if self.problem.mask else ''}"


@dataclass(frozen=True)
class Times:
    row: Row
    ours: float
    theirs: float
    spills: int
    config: str


def our_call(row: Row, config: str | None, device: Device) -> Callable[[], object]:
    """AITER's forward pass writes the log-sum-exp, so ours does."""
    q, k, v, out = (zeros(shape, BF16) for shape in row.problem.shapes())
    options = {"causal": bool(row.problem.mask), "config": config, "device": device}
    if row.which == "forward":
        return partial(rocke.ops.attention, q, k, v, return_lse=True, **options)
    dout, lse = zeros(out.shape, BF16), zeros(row.problem.lse_shape(), np.float32)
    return partial(rocke.ops.attention_backward, dout, q, k, v, out, lse, **options)


def compare(checkout: Path, config: str | None, row: Row) -> Times:
    device = rocke.open_emulator(row.arch, compute_units=row.units, threads=1)
    call = our_call(row, config, device)
    ours = rocke.profile(call, partial=True)
    family = attention if row.which == "forward" else attention_backward
    launch = family.timed_launch(checkout, row.arch, row.problem)
    theirs = rocke.profile(lambda: launch(device), partial=True)
    seconds = (sum(p.seconds for p in profiles) for profiles in (ours, theirs))
    return Times(row, *seconds, sum(p.spills for p in ours), rocke.ops.explain(call).config)


def draw(checkout: Path, seed: int, count: int, arches: list[str], passes: list[str]) -> list[Row]:
    """`count` rows of AITER's table for each target, pass and mask."""
    rows = []
    for arch, which, causal in product(arches, passes, (False, True)):
        table = [Row(*row, which) for row in attention_times(checkout, PASSES[which])]
        own = [row for row in table if row.arch == arch and bool(row.problem.mask) == causal]
        rows += random.Random(f"{seed} {own[0].group}").sample(own, min(count, len(own)))
    return rows


def main() -> int:
    parser = command_line.parser_for(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=8, help="rows of each target, pass and mask")
    parser.add_argument("--arch", choices=ARCHES, action="append")
    parser.add_argument("--only", choices=PASSES, action="append")
    parser.add_argument("--config", help="rocke's, in place of the dispatcher's")
    parser.add_argument("--plot", type=Path, help="an SVG, PNG or PDF file")
    options = command_line.parse(parser, None)
    arches, passes = options.arch or list(ARCHES), options.only or list(PASSES)

    print("Times in µs: rocke modelled, AITER measured by AMD, and AITER modelled.")
    results = []
    with command_line.whole_checkout(), ProcessPoolExecutor(options.workers) as workers:
        rows = draw(options.checkout, options.seed, options.count, arches, passes)
        for r in workers.map(partial(compare, options.checkout, options.config), rows):
            times = "".join(f"{t * 1e6:10.1f}" for t in (r.ours, r.row.measured, r.theirs))
            spills = f", {r.spills} spills" if r.spills else ""
            print(f"{r.row.group:24}{r.row.problem!s:38}{times}  {r.config}{spills}", flush=True)
            results.append(r)

    ratios = [
        Result(f"{r.row.group}, {way}", str(r.row.problem), r.ours, theirs)
        for r in results
        for way, theirs in (("AITER measured", r.row.measured), ("AITER modelled", r.theirs))
    ]
    goals = {each.group: Goal(1) for each in ratios}
    met = report(ratios, goals, f"modelled, seed {options.seed}", options.plot)
    return 0 if met and not any(r.spills for r in results) else 1


if __name__ == "__main__":
    sys.exit(main())
