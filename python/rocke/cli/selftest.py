"""Check every op against float64 on one device, and write a report fit for a bug."""

import argparse
import sys
from pathlib import Path
from typing import Any

from rocke import devices
from rocke._files import shown
from rocke.catalogue import Problem, families
from rocke.cli import doctor, flags, output
from rocke.devices import Device
from rocke.emulator import open_emulator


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
        device = open_emulator(device.arch, strict=True)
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
    for name in dict.fromkeys(options.only or families()):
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
    if options.json:
        print(output.to_json(report))
    summary = (
        f"{len(cases) - failures} of {len(cases)} passed. The report is {shown(options.output)}."
    )
    print(summary, file=sys.stderr if failures else progress)
    return output.FAILED if failures else 0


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
