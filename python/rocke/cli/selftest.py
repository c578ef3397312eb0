"""Check every op against float64 on one device, and write a report fit for a bug.

On an AMD card it also times a few problems, and gives the time model's prediction beside each.
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

from rocke import devices, profiling
from rocke._files import shown
from rocke.catalogue import Problem, families
from rocke.cli import doctor, flags, output
from rocke.devices import Device
from rocke.emulator import emulated_arches, open_emulator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_device(parser)
    parser.add_argument(
        "--only",
        action="append",
        choices=families(),
        type=str.lower,
        metavar="FAMILY",
        help=f"check only this one of: {', '.join(families())}",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("rocke-selftest.json"),
        metavar="FILE",
        help="where the report goes (default: %(default)s)",
    )
    flags.add_json(parser)


def run(options: argparse.Namespace) -> int:
    device = devices.device(options.device)
    if device.emulated:
        device = open_emulator(device.name.removeprefix("emu:"), strict=True)
    cases: list[dict[str, Any]] = []
    report = {
        "device": device.name,
        "arch": device.arch,
        "emulated": device.emulated,
        "passed": False,
        "cases": cases,
        "machine": doctor.examine(),
    }

    def save() -> None:
        output.write_file(options.output, f"{output.to_json(report)}\n".encode())

    progress = sys.stderr if options.json else sys.stdout
    print(f"checking {output.describe(device)}", file=progress)
    chosen = dict.fromkeys(options.only or families())
    for name in chosen:
        for problem in families()[name].selftest_problems(device):
            # Saved first, since a GPU's memory fault can end the process.
            case = {
                "op": problem.op,
                "problem": vars(problem),
                "passed": False,
                "failure": "unfinished",
            }
            cases.append(case)
            save()
            case.update(_outcome(problem, device))
            verdict = "ok    " if case["passed"] else "FAILED"
            detail = case["failure"] or f"error {case['error']:.2g} of the bound"
            print(f"{verdict} {problem.op} {problem}: {detail}", file=progress, flush=True)

    failures = sum(not case["passed"] for case in cases)
    report["passed"] = failures == 0
    save()
    if not device.emulated and device.arch in emulated_arches():
        _time(chosen, device, report, save, progress)
    if options.json:
        print(output.to_json(report))
    summary = (
        f"{len(cases) - failures} of {len(cases)} passed. The report is {shown(options.output)}."
    )
    print(summary, file=sys.stderr if failures else progress)
    return output.FAILED if failures else 0


def _time(
    chosen: Iterable[str],
    device: Device,
    report: dict[str, Any],
    save: Callable[[], None],
    progress: TextIO,
) -> None:
    """Adds times to the report. They check the model, so no ratio fails the test."""
    from rocke.benchmark import _model_check  # it is slow to import

    rows: list[dict[str, Any]] = []
    measured, predicted = map(profiling.evidence, (device, _model_check.twin_of(device)))
    # AMD's times, to which the model is fitted, are of the kernels alone.
    floor = min(device.time(lambda: None) for _ in range(9))
    report["times"] = {
        "measured": measured,
        "predicted": predicted,
        "floor_seconds": floor,
        "rows": rows,
    }
    for problem in (each for name in chosen for each in _model_check.problems_of(name)):
        if not rows:
            print(f"\ntimes in us, {measured} and {predicted}", file=progress)
            print(f"timing no work at all measures {floor * 1e6:.1f} us", file=progress)
            print("  measured  predicted  ratio  bound by", file=progress)
        row: dict[str, Any] = {"op": problem.op, "problem": vars(problem), "failure": "unfinished"}
        rows.append(row)
        save()
        try:
            found = _model_check.compare(problem, device)
            took, due = found["measured_seconds"], found["predicted_seconds"]
            figures = f"{took * 1e6:10.1f} {due * 1e6:10.1f} {due / took:6.2f}  {found['bound']:8}"
            row |= found | {"failure": None}
        except Exception as error:  # such as too little memory for this problem
            row["failure"] = f"{type(error).__name__}: {error}"
            figures = f"not timed ({row['failure']})"
        doubt = f" (in doubt: {row['doubt']})" if row.get("doubt") else ""
        print(f"{figures}  {problem.op} {problem}{doubt}", file=progress, flush=True)
    save()


def _outcome(problem: Problem, device: Device) -> dict[str, Any]:
    try:
        result = problem.check(device)
    except Exception as error:  # one broken case must not hide the others
        return {"failure": f"{type(error).__name__}: {error}"}
    return {
        "passed": result.passed,
        "failure": None if result.passed else f"the error is {result.error:.3g} times the bound",
        "kernel": result.kernel,
        "error": result.error,
    }
