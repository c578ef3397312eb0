"""Makes the rankers that rocke ships, from tuning stores of drawn problems.

    python -m drawn --seed 2 --candidates 20 --store hopper.jsonl    on a Hopper GPU
    python train_rankers.py model gfx950 gemm amd.jsonl              in the time model
    python train_rankers.py ship hopper.jsonl amd.jsonl              needs LightGBM

`ship` writes src/dispatch/rankers.jsonl, and judges each ranker on problems that it did not learn
from. One that is no better than the estimator alone is left out.
"""

import argparse
import importlib
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from drawn.sizes import Sizes
from modelled_time import modelled_seconds

from rocke import _native, tuning
from rocke.core.arch import ArchTarget
from rocke.tuning._ranker import fit, timed_features

SHIPPED = Path(__file__).resolve().parent.parent / "src" / "dispatch" / "rankers.jsonl"
FOLDS, DEPTH = 5, 20


def amd_gemms(arch: str, seed: int) -> Iterator[Any]:
    sizes = Sizes(seed)
    fp8 = {"dtype": "fp8e4m3fnuz" if arch == "gfx942" else "fp8e4m3"}
    kinds = [
        *[{"dtype": "bf16"}] * 4,
        *({"dtype": "bf16", "layout": layout} for layout in ("rr", "cr", "cc")),
        *[fp8 | {"scales": "block"}, fp8 | {"scales": "row"}] * 3,
        *[{"dtype": "mxfp4", "prepacked": True}] * (4 if arch == "gfx950" else 0),
        *({"dtype": dtype} for dtype in ("mxfp8", "i8", "w4a16", "tf32")),
    ]
    while True:
        kind = sizes.pick(*kinds)
        m = sizes.size(*sizes.pick((1, 64), (64, 1024), (64, 1024), (1024, 16384)))
        m = -(-m // 8) * 8 if kind.get("layout", "r")[0] == "c" else m
        n, k = sizes.size(32, 65536, 32), sizes.size(512, 32768, 256)
        if n * k < 2**29 and m * n * k < 2**41:
            yield tuning.problem("gemm", m=m, n=n, k=k, **kind)


def model(options: argparse.Namespace) -> None:
    arch, units = options.arch, ArchTarget.from_gfx(options.arch).compute_units
    if options.family == "gemm":
        problems = amd_gemms(arch, options.seed)
    else:
        cases = importlib.import_module(f"drawn.{options.family}").draw(options.seed)
        problems = (case.problem for case in Sizes(options.seed).random.sample(cases, len(cases)))
    for _, problem in zip(range(options.count), problems):
        call = problem.plan(arch).call
        results = [
            (config, modelled_seconds(problem.replace(config=config), arch))
            for config, seen in _native.candidate_features(call, arch, units, options.candidates)
            if seen["cost_over_least"] < 1.5
        ]
        place = {"arch": arch, "compute_units": units, "device": f"emu:{arch}"}
        tuning.Store(options.store).append(
            place | {"evidence": "modelled", "call": call, "results": results}
        )


def trained(problems: Sequence[Any], op: str, arch: str) -> tuple[dict[str, Any], Any]:
    return fit(problems, op, arch, trees=min(40 + len(problems), 200))


def shares_of_best(problems: Sequence[Any], ranker: Any = None) -> list[float]:
    """The speed of the choice among the candidates that were timed, over the best of them."""
    shares = []
    for timed in filter(None, map(timed_features, problems)):
        rows, times = zip(*timed)
        scores = -np.log([row["cost"] for row in rows])
        if ranker:
            record, trees = ranker
            scores += trees.predict([[row.get(n, 0) for n in record["features"]] for row in rows])
        scores[[row["cost_over_least"] > 1.4 for row in rows]] -= 100  # as in the dispatcher
        shares.append(min(times) / times[scores.argmax()])
    return shares


def ship(options: argparse.Namespace) -> None:
    groups = defaultdict(list)
    for path in options.stores:
        for each in tuning.Store(path).read().problems:
            if len(each.timings) > 1:
                groups[each.arch, each.call.split()[0]].append(each)
    lines = []
    print("share of the best candidate's speed, mean and least: the estimator, then the ranker")
    for (arch, op), own in sorted(groups.items()):
        if len(own) < 2 * FOLDS + 2:
            continue
        alone, ranked = shares_of_best(own), []
        for fold in range(FOLDS):
            others = [each for index, each in enumerate(own) if index % FOLDS != fold]
            ranked += shares_of_best(own[fold::FOLDS], trained(others, op, arch))
        before, after = map(statistics.geometric_mean, (alone, ranked))
        print(
            f"{arch:7} {op:20} {len(own):4} problems  {before:6.1%} {min(alone):6.1%}  "
            f"{after:6.1%} {min(ranked):6.1%}{'' if after > before else '  left out'}"
        )
        if after > before:
            record = {"rocke_tuning": _native.TUNING_FORMAT} | trained(own, op, arch)[0]
            record |= {"general": True, "kinds": [], "ranges": {}, "depth": DEPTH}
            lines.append(json.dumps(record, separators=(",", ":")) + "\n")
    SHIPPED.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = parser.add_subparsers(required=True)
    modelling, shipping = steps.add_parser("model"), steps.add_parser("ship")
    modelling.add_argument("arch", choices=("gfx942", "gfx950"))
    modelling.add_argument("family", choices=("gemm", "attention", "convolution"))
    modelling.add_argument("store", type=Path)
    for name, default in (("seed", 1), ("count", 150), ("candidates", 16)):
        modelling.add_argument(f"--{name}", type=int, default=default)
    shipping.add_argument("stores", nargs="+", type=Path)
    modelling.set_defaults(step=model)
    shipping.set_defaults(step=ship)
    arguments = parser.parse_args()
    arguments.step(arguments)
