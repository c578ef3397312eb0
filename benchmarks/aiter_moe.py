"""rocke's two expert products in the time model, beside AITER's best measured times.

Rows are drawn from aiter/moe.csv under ROCKE_REFERENCE_DATA, among those for a whole MI300X or
MI355X. A row is left out if reading the weights of the chosen experts, and x, would take more than
the card's peak bandwidth. No GPU is needed. The status is 1 if a type of weight is behind.

Routing: each token takes the top k of normal random logits, as AITER's tuner does by default.
Time: the launches that multiply. The sort, the weighted sum and any quantising are left out, though
some of AITER's times include the last two. The whole layer's time is printed beside it. No
product counts as quicker than reading its weights at the rate that memory sustains.

    The row's           Ours
    per_1x128           float32 scales for blocks of 128x128; rows quantised in groups of 128
    per_Token           a float32 scale for each row of weights; rows quantised in groups of 128
    per_1x32, floats    E8M0 scales; rows quantised to a_type in groups of 32, unless it is bfloat16
    per_1x32, int4      bfloat16 scales for groups of 32, and no zero points; rows in bfloat16
    Silu, Gelu, Swiglu  swiglu, geglu and swiglu_clamped, with no biases
    Situv2              swiglu, which has less arithmetic, as rocke lacks that gate

Weights are contiguous along K and not shuffled. Their scales are as rocke.quantize's loaders give.
"""

import argparse
import csv
import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from drawn.report import Goal, Result, report
from modelled_time import Blank

import rocke
from rocke import tuning

# The compute units and the peak bytes a second.
CARDS = {"gfx942": (304, 5.3e12), "gfx950": (256, 8e12)}
SUSTAINED = 0.8  # the part of the peak that the model's memory reaches
# The name of each type of weight's goal, its name in rocke, and its bytes.
TYPES = {
    "bfloat16": ("bf16", None, 2),
    "float8_e4m3fn": ("fp8", "fp8e4m3", 1),
    "float8_e4m3fnuz": ("fp8", "fp8e4m3fnuz", 1),
    "float4_e2m1fn_x2": ("MXFP4", "fp4e2m1", 0.5),
    "int4": ("int4", "i4", 0.5),
}
SCALES = {"No": None, "per_1x128": "block", "per_Token": "row", "per_1x32": "mx"}
GATES = {"Silu": "swiglu", "Gelu": "geglu", "Swiglu": "swiglu_clamped", "Situv2": "swiglu"}


@dataclass(frozen=True)
class Row:
    group: str
    arch: str
    problem: Any
    seconds: float

    def arrays(self) -> dict[str, Any]:
        problem = self.problem
        logits = np.random.default_rng(0).standard_normal((problem.tokens, problem.experts), "f")
        ids = np.argpartition(logits, -problem.k, -1)[:, -problem.k :].astype(np.int32)
        return dict(problem.inputs(Blank(None)), topk_ids=ids)


def read_rows(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            units, bandwidth = CARDS[row["gfx"]]
            if int(row["cus"]) != units:
                continue
            tokens, experts, k, hidden, inner = (
                int(row[name]) for name in ("tokens", "experts", "topk", "hidden", "inter")
            )
            (group, weights, size), seconds = TYPES[row["w_type"]], float(row["us"]) * 1e-6
            chosen = experts * (1 - (1 - k / experts) ** tokens)
            least = chosen * 3 * hidden * inner * size + tokens * hidden * TYPES[row["a_type"]][2]
            if least > bandwidth * seconds:
                continue
            fields = {"scales": SCALES[row["scales"]], "quantize_dtype": TYPES[row["a_type"]][1]}
            problem = tuning.problem(
                "fused_moe",
                tokens=tokens,
                experts=experts,
                k=k,
                hidden=hidden,
                inner=inner,
                **({"scales": "group", "group_size": 32} if group == "int4" else fields),
                weight_dtype=weights,
                activation=GATES[row["activation"]],
            )
            yield Row(group, row["gfx"], problem, seconds)


def draw(rows: list[Row], seed: int, count: int) -> list[Row]:
    """One from each of `count` equal shares of a type's rows, in the order of their tokens."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.problem.tokens):
        groups[row.group].append(row)
    drawn = []
    for group, own in sorted(groups.items()):
        draws, shares = random.Random(f"{seed} {group}"), min(count, len(own))
        for i in range(shares):
            drawn.append(draws.choice(own[len(own) * i // shares : len(own) * (i + 1) // shares]))
    return drawn


def compare(row: Row) -> Result | None:
    device, arrays = rocke.device(f"emu:{row.arch}"), row.arrays()
    launches = rocke.profile(lambda: row.problem.run(arrays, device), partial=True)
    products = [each for each in launches if each.use["products"] > 0]
    if not products:
        print(f"left out, as its sort is too large for the model to run: {row.problem}")
        return None
    if len(products) != 2:
        raise SystemExit(f"{row.problem} has {len(products)} launches that multiply.")
    # The model follows a sample of the workgroups, and can miss some of the weights' traffic.
    share = len(np.unique(arrays["topk_ids"])) / row.problem.experts
    rate = SUSTAINED * CARDS[row.arch][1]
    floors = (share * arrays[name].nbytes / rate for name in ("w_gate_up", "w_down"))
    ours = sum(max(each.seconds, floor) for each, floor in zip(products, floors))
    # A copy of the weights or of their scales is a part of their product.
    ours += sum(each.seconds for each in launches if "repack" in each.kernel)
    note = f"{row.arch}; the layer takes {sum(each.seconds for each in launches) * 1e6:.1f} us"
    return Result(row.group, str(row.problem), ours, row.seconds, note)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=32, help="rows of each type of weight")
    parser.add_argument("--only", choices=sorted({t[0] for t in TYPES.values()}), action="append")
    parser.add_argument("-j", "--workers", type=int, default=1)
    parser.add_argument("--plot", type=Path, help="an SVG, PNG or PDF file")
    options = parser.parse_args()
    if "ROCKE_REFERENCE_DATA" not in os.environ:
        parser.error("set ROCKE_REFERENCE_DATA to the folder that holds aiter/moe.csv")
    table = read_rows(Path(os.environ["ROCKE_REFERENCE_DATA"], "aiter", "moe.csv"))
    rows = [row for row in table if not options.only or row.group in options.only]
    results = []
    with ProcessPoolExecutor(options.workers) as workers:
        for each in filter(None, workers.map(compare, draw(rows, options.seed, options.count))):
            print(each, flush=True)
            results.append(each)
    goals = {each.group: Goal(1) for each in results}
    return 0 if report(results, goals, f"modelled, seed {options.seed}", options.plot) else 1


if __name__ == "__main__":
    sys.exit(main())
