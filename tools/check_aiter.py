"""Runs the hand-written kernels of a checkout of ROCm/aiter in the emulator, and prints two tables.

The first has their answers against NumPy's. The second has the time model's cross-validated error
against the times that AMD published of them.

It exits with status 1 if a code object does not load, if an answer is wrong, if the sanitizer
finds something that a case does not list, if it does not find something that a case lists, or if
the model misses its limits on all the runs. A case may say that a listed finding spoils its
answer, and then a right answer is the failure.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import rocke
from aiter_kernels import (
    attention,
    attention_backward,
    attention_mixed,
    checking,
    command_line,
    gemm,
    mla,
    moe,
    moe_stages,
    paged,
    timing,
    topk,
)
from aiter_kernels.case import ARCHES, Case, MeasuredRun, Suite
from aiter_kernels.checking import name_of
from rocke._workers import Workers

SUITES: list[Suite] = [
    Suite(gemm.OBJECTS, gemm.cases, gemm.measured_runs),
    Suite(topk.OBJECTS, topk.cases),
    Suite(attention.OBJECTS, attention.cases, attention.measured_runs),
    Suite(attention_mixed.OBJECTS, attention_mixed.cases),
    Suite(attention_backward.OBJECTS, attention_backward.cases, attention_backward.measured_runs),
    Suite(paged.OBJECTS, paged.cases),
    Suite(mla.OBJECTS, mla.cases),
    Suite(moe.OBJECTS, moe.cases),
    Suite(moe_stages.OBJECTS, moe_stages.cases),
]


def check_loading(checkout: Path, files: Sequence[Path], workers: Executor) -> list[str]:
    """Prints how many of the files load and decode, and gives a line for each that does not."""
    problems = dict(zip(files, workers.map(checking.load, files)))
    for arch in ARCHES:
        own = [problems[f] for f in files if name_of(f, checkout).startswith(f"{arch}/")]
        print(f"{arch}: {own.count(None)} of {len(own)} code objects load and decode.")
    return [f"{name_of(file, checkout)}: {why}" for file, why in problems.items() if why]


def label_of(case: Case, checkout: Path) -> str:
    return f"{case.family}: {name_of(case.file, checkout)}, {case.problem}"


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = command_line.parser_for(__doc__)
    parser.add_argument(
        "--only",
        default="",
        metavar="PATTERN",
        help="a regular expression to find in a case's 'FAMILY: ARCH/FILE, PROBLEM', and in a "
        "timed run's 'FAMILY: ARCH, PROBLEM'. Those runs are timed with the shipped constants.",
    )
    parser.add_argument("--table", choices=("answers", "times"), help="by default, both")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="print a line for each case and each run"
    )
    parser.add_argument("--no-sanitize", action="store_true", help="check only the answers")
    options = command_line.parse(parser, words)
    if options.no_sanitize and options.table == "times":
        parser.error("--no-sanitize has no effect with --table times.")
    try:
        options.only = re.compile(options.only, re.IGNORECASE)
    except re.error as error:
        parser.error(f"--only takes a regular expression, but {options.only!r} has: {error}.")
    return options


def measured_runs(checkout: Path, suites: Sequence[Suite] = SUITES) -> list[MeasuredRun]:
    """A table that has gone or changed must not leave the model judged by the others alone."""
    runs = []
    for suite in suites:
        if suite.measured_runs is None:
            continue
        if not (own := list(suite.measured_runs(checkout))):
            sys.exit(f"{checkout} has no measured time of {' or '.join(suite.objects)}.")
        runs += own
    return runs


def check_answers(
    options: argparse.Namespace, suites: Sequence[Suite], workers: Executor
) -> list[str] | None:
    """Prints the first table, and gives its failures. None if the pattern matches nothing."""
    checkout = options.checkout.resolve()
    chosen = [
        (case, suite.cases, index)
        for suite in suites
        for index, case in enumerate(checking.listed(suite.cases, checkout))
        if options.only.search(label_of(case, checkout))
    ]
    launched = {case.file for case, _, _ in chosen}
    files = [
        file
        for file in checking.objects_of(checkout)
        if file in launched or options.only.search(name_of(file, checkout))
    ]
    if not files:
        return None

    results = []
    failures = check_loading(checkout, files, workers)
    futures = [
        workers.submit(checking.run, cases, checkout, index, not options.no_sanitize)
        for _, cases, index in chosen
    ]
    for (case, _, _), future in zip(chosen, futures):
        label = label_of(case, checkout)
        try:
            outcome = future.result()
        except ChildProcessError as error:
            outcome = checking.Outcome(None, str(error))
        results.append((case, outcome))
        if outcome.failure:
            failures.append(f"{label}: {outcome.failure}")
        if options.verbose:
            verdict = "FAILED" if outcome.failure else f"{outcome.error:.2f} of the bound"
            print(f"{label}: {verdict}, {outcome.seconds:.2f} s", flush=True)

    families = {name: patterns for suite in suites for name, patterns in suite.objects.items()}
    how = f"rocke {rocke.__version__} with the sanitizer {'off' if options.no_sanitize else 'on'}"
    print(f"\nEmulated by {how}. The columns count code objects.\n")
    print(checking.family_table(checkout, families, results))
    if findings := checking.true_findings(results):
        print("\nTrue findings:\n", *findings, sep="\n", flush=True)
    return failures


def check_times(
    options: argparse.Namespace, suites: Sequence[Suite], workers: Executor
) -> list[str] | None:
    """The same for the second table. A few runs are too few to fit to, or to judge the model by."""
    published = measured_runs(options.checkout, suites)
    chosen = [run for run in published if options.only.search(timing.label_of(run))]
    if not chosen:
        return None
    runs, constants = timing.survey_all(chosen, workers), timing.shipped_constants()
    if whole := len(chosen) == len(published):
        predicted = timing.cross_validate(runs, constants)
        how = f"in {timing.FOLDS} folds, each with constants that are fitted to the others"
    else:
        predicted, how = timing.Model(runs).seconds(constants), "with the shipped constants"
    if options.verbose:
        for run, seconds in zip(chosen, predicted):
            times = f"{run.seconds * 1e6:.1f} us measured, {seconds * 1e6:.1f} modelled"
            print(f"{timing.label_of(run)}: {times}")
    errors = list(timing.errors_of(runs, predicted))
    print(f"\nModelled {how}, against AMD's measurements.\n\n{timing.error_table(errors)}")
    return [miss for row in errors for miss in row.misses()] if whole else []


def main(words: Sequence[str] | None = None, suites: Sequence[Suite] = SUITES) -> int:
    options = parse(words)
    tables = {"answers": check_answers, "times": check_times}
    with command_line.whole_checkout(), Workers(options.workers) as workers:
        found = [
            check(options, suites, workers)
            for name, check in tables.items()
            if options.table in (None, name)
        ]
    if all(each is None for each in found):
        pattern = options.only.pattern
        sys.exit(f"no case, timed run or code object in {options.checkout} matches {pattern!r}.")
    if failures := [failure for each in found for failure in each or ()]:
        print("\nFailures:\n", *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
