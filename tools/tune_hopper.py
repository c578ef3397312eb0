"""Makes the tuning store that rocke ships for Hopper, and judges its ranker on other shapes.

`measure FOLDER` needs the GPU. `ship FOLDER` needs LightGBM, and writes src/dispatch/hopper.jsonl.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from rocke import _native, tuning
from rocke._workers import Workers

ROOT = Path(__file__).resolve().parent.parent
SHIPPED = ROOT / "src" / "dispatch" / "hopper.jsonl"
TRAINING_SHAPES, HELD_OUT_SHAPES = 160, 40
MOST_PRODUCTS = 2**38


def random_problems(seed: int, count: int) -> list[Any]:
    random = np.random.default_rng(seed)
    problems: list[Any] = []
    while len(problems) < count:
        m = round(
            2 ** random.uniform(0, 13) if random.random() < 0.4 else 2 ** random.uniform(6, 13)
        )
        n, k = (64 * round(2 ** random.uniform(3, top)) for top in (9, 8.3))
        layout = "rr" if random.random() < 0.2 else "rc"
        if m * n * k <= MOST_PRODUCTS:
            problems.append(tuning.problem("gemm", m=m, n=n, k=k, dtype="bf16", layout=layout))
    return problems


def measure(folder: Path) -> None:
    layers = tuning.read_problems(ROOT / "benchmarks" / "gemm_shapes.csv", "gemm", dtype="bf16")
    training = [*layers, *random_problems(1, TRAINING_SHAPES)]
    held_out = [each for each in random_problems(2, HELD_OUT_SHAPES) if each not in training]
    with Workers(6) as pool:
        for name, problems in (("held_out", held_out), ("training", training)):
            store = folder / f"{name}.jsonl"
            for outcome in tuning.tune(problems, device="cuda:0", store=store, executor=pool):
                if outcome.error:
                    print(f"{outcome.problem}: {outcome.error}")


def ship(folder: Path) -> None:
    SHIPPED.write_bytes((folder / "training.jsonl").read_bytes())
    print(f"the ranker learned from {tuning.train('gemm', 'sm_90a', SHIPPED)} shapes")
    held_out = tuning.Store(folder / "held_out.jsonl").read().problems
    choosers = {"estimator": _native.TuningStore(""), "ranker": tuning.Store(SHIPPED).read()}
    for name, chooser in choosers.items():
        shares = []
        for each in held_out:
            times = {timing.config: timing.seconds for timing in each.timings if not timing.failure}
            choice = chooser.untuned_choice(each.call, each.arch, each.compute_units)
            shares.append(each.timings[0].seconds / times[choice])
        mean = statistics.geometric_mean(shares)
        print(f"{name}: {mean:.1%} of tuned speed on {len(shares)} shapes, least {min(shares):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("measure", "ship"))
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    (measure if options.step == "measure" else ship)(options.folder)
