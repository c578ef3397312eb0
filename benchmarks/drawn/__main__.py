"""Measures rocke beside its peers on a Hopper GPU, on shapes that no tuning store holds.

The status is 1 if a goal is missed or a result is wrong.
"""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

import rocke
from drawn import contest
from drawn.compiling import ARCH, DEVICE, compiling
from drawn.report import report
from drawn.sizes import is_tuned
from rocke import tuning

FAMILIES = ("gemm", "attention", "backward", "convolution", "rows")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m drawn", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}; by default all")
    add("--seed", type=int, default=1)
    add("--problem", action="append", default=[], help='in place of the draw: "gemm m=8 n=64 k=64"')
    add("--candidates", type=int, default=0, help="also time the estimator's best few")
    add("--config", action="append", default=[], help="also time this configuration")
    add("--store", type=Path, help="add the candidates' times to this tuning store")
    add("--plot", type=Path, help="an SVG, PNG or PDF file")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family {unknown.pop()}")
    if options.problem and len(options.families) != 1:
        parser.error("--problem needs one family")
    return options


def problem_from(text: str) -> Any:
    op, *words = text.split()
    fields = dict(word.split("=") for word in words)
    flags = {name: value == "True" for name, value in fields.items() if value in ("True", "False")}
    return tuning.problem(op, **fields | flags)


def configs_of(problem: Any, options: argparse.Namespace) -> list[str]:
    runnable = [each for each in problem.plan(ARCH).candidates if not each.obstacle]
    runnable.sort(key=lambda each: each.cost)
    configs = [each.config for each in runnable[: options.candidates]]
    for config in options.config:
        try:
            problem.replace(config=config).plan(ARCH)
        except ValueError as error:
            print(f"{problem} cannot use {config}: {error}")
        else:
            configs.append(config)
    return configs


def main() -> int:
    options = arguments()
    families = [importlib.import_module(f"drawn.{name}") for name in options.families or FAMILIES]
    drawn = {}
    for family in families:
        given = [family.case(problem_from(text)) for text in options.problem]
        drawn[family] = given or [
            case for case in family.draw(options.seed) if not is_tuned(case.problem, ARCH)
        ]
    cases = [(case, configs_of(case.problem, options)) for own in drawn.values() for case in own]
    calls = [(case.problem.plan(ARCH).call, each) for case, own in cases for each in ["", *own]]
    with compiling(calls) as workers:
        for family, own in drawn.items():
            if hasattr(family, "prepare"):  # compiles its peers
                family.prepare(own, workers)
        device = rocke.device(DEVICE)

    results, right = [], True
    for case, configs in cases:
        try:
            result, times = contest.run(case, device, configs)
        except (ValueError, rocke.CompileError) as error:
            print(f"FAILED {case.problem.op} {case.problem}: {error}")
            right = False
            continue
        results.append(result)
        print(result)
        ranked = sorted(times.items(), key=lambda item: item[1])
        for config, seconds in ranked if configs else ():
            print(f"    {result.theirs / seconds:5.2f}x {seconds * 1e6:9.1f} us  {config}")
        if options.store:
            place = {"arch": ARCH, "compute_units": device.compute_units, "device": device.product}
            record = {"evidence": "measured", "call": case.problem.plan(ARCH).call}
            tuning.Store(options.store).append(place | record | {"results": ranked})
    goals = {name: goal for family in families for name, goal in family.GOALS.items()}
    evidence = f"measured on {device.product}, seed {options.seed}"
    return 0 if report(results, goals, evidence, options.plot) and right else 1


if __name__ == "__main__":
    sys.exit(main())
