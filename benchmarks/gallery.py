"""The kernels of examples/gallery beside their Triton twins, each side at its best configuration.

By default the times are modelled for AMD's GPUs. A ratio is the other side's time over rocke's, and
a configuration is shown as its values, in the order of its file's CONFIGS. A star marks one that
is known to spill. The status is 1 if a result is wrong, a kernel has no time, or a goal is missed.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Iterable

from gallery_problems import NAMES, SIZES, Trial, sizes_of

MODELLED = ["gfx942", "gfx950", "gfx1201"]
MEAN, LEAST = 1.10, 0.8  # of Triton's speed
LIBRARY = 0.85  # of cuBLAS's speed, and of rocke.ops.attention's
COMPILE = 5.0  # of Triton's speed of compiling


class Table:
    """Prints each row as it comes, and keeps what went wrong."""

    def __init__(self, title: str, verbose: bool, unit: str = "µs") -> None:
        self.ratios: dict[str, float] = {}
        self.right = True
        self._verbose, self._scale = verbose, {"µs": 1e6, "ms": 1e3}[unit]
        print(f"\n{title}\n{'':20} {'rocke':15} {unit:>8}  {'other side':22} {unit:>8}  ratio")

    def add(self, name: str, trials: list[Trial], other: str = "Triton") -> None:
        ours, theirs = (_best(t for t in trials if t.side == side) for side in ("rocke", other))
        row = f"{name:20} {self._cells(ours, 15)}  {self._cells(theirs, 22)}"
        if ours and theirs:
            self.ratios[name] = theirs.seconds / ours.seconds
            doubt = ours.doubt or theirs.doubt
            row += f"  {self.ratios[name]:5.2f}" + (f"  ({doubt})" if doubt else "")
        print(row)
        self.right &= name in self.ratios and not any(trial.wrong for trial in trials)
        for trial in trials:
            if trial.failure:
                verdict = "WRONG" if trial.wrong else "did not run"
                print(f"    {trial.side} {trial.label} {verdict}: {trial.failure}")
            elif self._verbose:
                print(f"    {trial.side:7} {self._cells(trial, 22)}{' (brief)' * trial.screened}")

    def meets(self, mean: float, least: float) -> bool:
        if not self.ratios:
            return False
        found = statistics.geometric_mean(self.ratios.values())
        lowest = min(self.ratios, key=self.ratios.__getitem__)
        met = self.right and found >= mean and self.ratios[lowest] >= least
        print(
            f"geometric mean of {len(self.ratios)}: {found:.2f}{_goal(mean)}; "
            f"least: {self.ratios[lowest]:.2f}, {lowest}{_goal(least)}; "
            f"{'met' if met else 'MISSED' if self.right else 'FAILED'}"
        )
        return met

    def _cells(self, trial: Trial | None, width: int) -> str:
        if trial is None:
            return f"{'none':{width}} {'':8}"
        return f"{trial.label or trial.side:{width}} {trial.seconds * self._scale:8.1f}"


def _goal(target: float) -> str:
    return f" (target {target:.2f})" if target else ""


def _best(trials: Iterable[Trial]) -> Trial | None:
    timed = (trial for trial in trials if trial.seconds and not trial.screened)
    return min(timed, key=lambda trial: trial.seconds, default=None)


def on_gpu(options: argparse.Namespace) -> bool:
    from gallery_measured import Bench, measure, measure_tutorial

    met, beside_libraries = True, []
    with Bench(options.kernels, options.seed, options.jobs) as bench:
        if options.kernels:
            table = Table(f"Beside Triton, measured on {bench.gpu}", options.verbose)
            for name in options.kernels:
                table.add(name, trials := bench.trials(measure, name, options.seed))
                if name == "gemm":
                    beside_libraries.append((name, trials, "cuBLAS"))
            met = table.meets(MEAN, LEAST)
        if "tutorial" in options.only:
            for name, causal in (("tutorial attention", False), ("the same, causal", True)):
                beside_libraries.append((name, bench.trials(measure_tutorial, causal), "library"))
    if beside_libraries:
        table = Table("Beside libraries, in the same run", options.verbose)
        for row in beside_libraries:
            table.add(*row)
        met &= table.meets(0, LIBRARY)
    return met


def by_model(options: argparse.Namespace, arch: str) -> bool:
    from gallery_modelled import modelled

    table = Table(f"Beside Triton, modelled for {arch}", options.verbose)
    results = modelled(options.kernels, arch, options.seed, options.jobs)
    for trials, name in zip(results, options.kernels):
        table.add(name, trials)
    return table.meets(MEAN, LEAST)


def compile_times(options: argparse.Namespace, arch: str) -> bool:
    from gallery_modelled import compiled

    table = Table(f"Cold compiles for {arch}, measured on this CPU", False, "ms")
    for trials, name in zip(compiled(options.kernels, arch, options.seed), options.kernels):
        table.add(name, trials)
    return table.meets(COMPILE, 0)


def check_twins(options: argparse.Namespace, arch: str) -> bool:
    from gallery_modelled import twin_fault

    right, fine = True, "compiles" if arch == "sm_90a" else "is right, emulated"
    for name in options.kernels:
        fault = twin_fault(name, arch)
        print(f"{arch:8} {name:20} {fault or fine}")
        right &= not fault
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--gpu", action="store_true", help="measure on Hopper, through PyTorch")
    mode.add_argument("--compile", action="store_true", help="compare cold compile times")
    mode.add_argument("--twins", action="store_true", help="only check Triton's results")
    parser.add_argument("--arch", nargs="+", choices=[*MODELLED, "sm_90a"])
    rows = [*sorted(NAMES, key=list(SIZES).index), "tutorial"]
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, metavar="NAME")
    parser.add_argument("--seed", type=int, default=0, help="other than 0, draws other sizes")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--verbose", action="store_true", help="show sizes and every time")
    options = parser.parse_args()
    options.kernels = [name for name in options.only if name != "tutorial"]
    if options.gpu and options.arch:
        parser.error("--gpu measures the GPU that is there, so it takes no --arch")
    sys.stdout.reconfigure(line_buffering=True)
    if options.verbose or options.seed:
        for name in options.kernels:
            print(f"{name:20}", *(f"{k}={v}" for k, v in sizes_of(name, options.seed).items()))
    if options.gpu:
        return 0 if on_gpu(options) else 1
    job = compile_times if options.compile else check_twins if options.twins else by_model
    if job is by_model and "sm_90a" in (options.arch or ()):
        parser.error("there is no model of sm_90a; measure it with --gpu")
    arches = options.arch or MODELLED + ["sm_90a"] * (job is not by_model)
    results = [job(options, arch) for arch in arches]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
