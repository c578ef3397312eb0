"""Makes the rankers that rocke ships, from tuning stores of drawn problems.

    python -m drawn --seed 2 --candidates 20 --store hopper.jsonl    on a Hopper GPU
    python train_rankers.py model gfx950 gemm amd.jsonl              in the time model
    python train_rankers.py ship hopper.jsonl amd.jsonl              needs LightGBM
    python layer_sweep.py layers.jsonl                               on a Hopper GPU
    python train_rankers.py refine layers.jsonl                      after `ship`

`ship` writes src/dispatch/rankers.jsonl, and judges each ranker on problems that it did not learn
from. One that is no better than the estimator alone is left out. `refine` adds trees to GEMM's
ranker for the fused products of transformers' layers, and leaves its other choices as they are.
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
# The calls that `refine` is for. Each feature is above the first number, and at most the second.
LAYERS = {
    "a[-2]": (32, None),
    "a.bits": (8, 16),
    "b.bits": (8, 16),
    "a.contiguous": (-1.5, -0.5),
    "b.contiguous": (None, -1.5),
}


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


def score(record: dict[str, Any], row: dict[str, float]) -> float:
    """The sum of a ranker's trees."""
    values, total = [row.get(name, 0) for name in record["features"]], 0.0
    for tree in record["trees"]:
        at = 0
        while isinstance(tree[at], list):
            at = at + 1 if values[tree[at][0]] <= tree[at][1] else tree[at][2]
        total += tree[at]
    return total


def refined(base: dict[str, Any], problems: Sequence[Any]) -> dict[str, Any]:
    """`base` with more trees, which give zero outside LAYERS."""
    more = fit(problems, "gemm", base["arch"], 60, lambda row: score(base, row))[0]
    names = list(dict.fromkeys([*base["features"], *more["features"], *LAYERS]))

    def moved(tree: list[Any], by: int, features: Sequence[str] = names) -> list[Any]:
        return [
            [names.index(features[node[0]]), node[1], node[2] + by]
            if isinstance(node, list)
            else node
            for node in tree
        ]

    trees = [moved(tree, 0, more["features"]) for tree in more["trees"]]
    for name, (low, high) in LAYERS.items():
        index = names.index(name)
        if low is not None:
            trees = [[[index, low, 2], 0, *moved(tree, 2)] for tree in trees]
        if high is not None:
            trees = [[[index, high, len(tree) + 1], *moved(tree, 1), 0] for tree in trees]
    return base | {"features": names, "trees": base["trees"] + trees}


def refine(options: argparse.Namespace) -> None:
    problems = [each for path in options.stores for each in tuning.Store(path).read().problems]
    records = [json.loads(line) for line in SHIPPED.read_text(encoding="utf-8").splitlines()]
    at = [(each["ranker"], each["arch"]) for each in records].index(("gemm", problems[0].arch))

    def shares(record: dict[str, Any], own: Sequence[Any]) -> Iterator[float]:
        for timed in filter(None, map(timed_features, own)):
            chosen = max(timed, key=lambda each: score(record, each[0]) - np.log(each[0]["cost"]))
            yield min(seconds for _, seconds in timed) / chosen[1]

    after: list[float] = []
    for fold in range(FOLDS):
        others = [each for index, each in enumerate(problems) if index % FOLDS != fold]
        after += shares(refined(records[at], others), problems[fold::FOLDS])
    for label, own in (("before", list(shares(records[at], problems))), ("after", after)):
        print(
            f"{label:6} {len(own)} problems {statistics.geometric_mean(own):6.1%} {min(own):6.1%}"
        )
    records[at] = refined(records[at], problems)
    lines = (json.dumps(each, separators=(",", ":")) + "\n" for each in records)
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
    refining = steps.add_parser("refine")
    refining.add_argument("stores", nargs="+", type=Path)
    refining.set_defaults(step=refine)
    arguments = parser.parse_args()
    arguments.step(arguments)
