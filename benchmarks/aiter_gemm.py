"""rocke's GEMMs in the time model, beside AITER's, on rows drawn from AITER's tables.

Rows are compared with the best time that AMD measured. A second draw, from the rows that one of
AITER's assembly kernels won, is compared with that kernel in the same model. ROCKE_REFERENCE_DATA
names the folder of the tables. No GPU is needed. The status is 1 if a band is behind in either way.
"""

import csv
import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from drawn.report import Goal, Result, report
from drawn.sizes import is_tuned
from modelled_time import modelled_seconds

import rocke
from rocke import tuning

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from aiter_kernels import command_line, gemm
from aiter_kernels.case import MeasuredRun
from aiter_kernels.published import UNITS

# By the name of each table.
KINDS: dict[str, dict[str, Any]] = {
    "bf16": {"dtype": "bf16"},
    "fp8_block": {"dtype": "fp8", "scales": "block"},
    "fp8_row": {"dtype": "fp8", "scales": "row"},
    "mxfp4": {"dtype": "mxfp4"},
}
FAMILIES = {"bf16": "GEMM, bf16", "fp8_block": "GEMM, block-scaled fp8", "mxfp4": "GEMM, MXFP4"}
BANDS = {"M ≤ 64": 64, "M ≤ 1024": 1024, "larger": sys.maxsize}


@dataclass(frozen=True)
class Row:
    kind: str
    arch: str
    sizes: tuple[int, int, int]
    seconds: float
    packed: bool

    @property
    def group(self) -> str:
        band = next(name for name, most in BANDS.items() if self.sizes[0] <= most)
        return f"{self.kind}, {self.arch}, {band}"

    def problem(self) -> Any:
        fields = KINDS[self.kind] | dict(zip("mnk", self.sizes)) | {"out_dtype": "bf16"}
        if fields["dtype"] == "fp8" and self.arch == "gfx942":
            fields["dtype"] = "fp8e4m3fnuz"
        return tuning.problem("gemm", **fields, prepacked=self.packed)


def read_rows(folder: Path) -> Iterator[Row]:
    for kind in KINDS:
        with (folder / f"gemm_{kind}.csv").open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                if UNITS.get(row["gfx"]) == int(row["cus"]):
                    sizes = (int(row["M"]), int(row["N"]), int(row["K"]))
                    seconds = float(row["us"]) * 1e-6
                    yield Row(kind, row["gfx"], sizes, seconds, row["shuffled"] == "1")


def draw(rows: list[Row], seed: int, count: int) -> list[Row]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    draws = random.Random(seed)
    return [
        row for _, own in sorted(groups.items()) for row in draws.sample(own, min(count, len(own)))
    ]


@cache
def assembly_runs(checkout: Path) -> dict[tuple[str, str, int, str], MeasuredRun]:
    """The quickest for each family, card and size."""
    runs = sorted(gemm.measured_runs(checkout), key=lambda run: -run.seconds)
    return {(r.family, r.arch, r.compute_units, r.problem.split(",")[0]): r for r in runs}


def assembly_for(checkout: Path, row: Row) -> MeasuredRun | None:
    key = (FAMILIES.get(row.kind, ""), row.arch, UNITS[row.arch], "x".join(map(str, row.sizes)))
    run = assembly_runs(checkout).get(key)
    # A table may have the size twice, with and without packed weights.
    return run if run and abs(run.seconds / row.seconds - 1) < 1e-3 else None


def compare(checkout: Path, row: Row, in_model: bool) -> Result:
    problem, theirs = row.problem(), row.seconds
    if in_model and (run := assembly_for(checkout, row)):
        device = rocke.device(f"emu:{row.arch}")
        theirs = sum(p.seconds for p in rocke.profile(lambda: run.launch(device), partial=True))
    group = f"{row.group}, AITER {'modelled' if in_model else 'measured'}"
    ours = modelled_seconds(problem, row.arch)
    return Result(group, str(problem), ours, theirs, problem.plan(row.arch).config)


def main() -> int:
    parser = command_line.parser_for(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=20, help="rows of each type, target and band")
    parser.add_argument("--only", choices=KINDS, action="append")
    parser.add_argument("--plot", type=Path, help="an SVG, PNG or PDF file")
    options = command_line.parse(parser, None)
    if "ROCKE_REFERENCE_DATA" not in os.environ:
        parser.error("set ROCKE_REFERENCE_DATA to the folder that holds aiter/gemm_bf16.csv")
    table = read_rows(Path(os.environ["ROCKE_REFERENCE_DATA"], "aiter"))
    rows = [row for row in table if row.kind in (options.only or KINDS)]
    results = []
    with command_line.whole_checkout(), ProcessPoolExecutor(options.workers) as workers:
        won = [row for row in rows if assembly_for(options.checkout, row)]
        for own, in_model in ((rows, False), (won, True)):
            drawn = [
                row
                for row in draw(own, options.seed, options.count)
                if not is_tuned(row.problem(), row.arch)
            ]
            for each in workers.map(partial(compare, options.checkout, in_model=in_model), drawn):
                print(each, flush=True)
                results.append(each)
    goals = {group: Goal(1) for group in sorted({each.group for each in results})}
    return 0 if report(results, goals, f"modelled, seed {options.seed}", options.plot) else 1


if __name__ == "__main__":
    sys.exit(main())
