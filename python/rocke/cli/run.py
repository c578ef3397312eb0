"""Run an op on random data and check it against float64."""

import argparse
import math
import statistics
import sys
from contextlib import suppress
from pathlib import Path

from rocke import devices, profiling
from rocke._files import shown
from rocke._invoke import invoke
from rocke.catalogue._problem import Arrays, Checked, Problem
from rocke.cli import flags, kernels, output, problems
from rocke.devices import Device

_ROUNDS = 5
_ROUND_SECONDS = 0.02
_MOST_CALLS = 200
_TIMELINE = Path("rocke-timeline.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for op in problems.op_parsers(parser):
        flags.add_device(op)
        flags.add_codegen(op)
        flags.add_json(op)
        op.add_argument(
            "--explain", action="store_true", help="add the runners-up, and each launch"
        )
        if kernels.is_for_kernel(op):
            continue
        with suppress(argparse.ArgumentError):  # an op's own seed chooses the data too
            op.add_argument("--seed", type=flags.size, default=0, help="of the random data")
        op.add_argument(
            "--profile",
            action="store_true",
            help="on the emulator, add the time model's figures and write a timeline",
        )
        op.add_argument(
            "--timeline",
            type=Path,
            metavar="FILE",
            help=f"where the timeline goes; implies --profile (default: {_TIMELINE})",
        )


def run(options: argparse.Namespace) -> int:
    if options.op == kernels.NAME:
        return _run_own(options)
    problem = problems.from_flags(options)
    device = devices.device(options.device)
    timeline = options.timeline or (_TIMELINE if options.profile else None)
    profiles: list[profiling.Profile] = []
    results: list[Checked] = []

    def check() -> None:
        results.append(problem.check(device, getattr(options, "seed", 0) % 2**64, options.codegen))

    if timeline is None:
        seconds = device.time(check)
    elif device.emulated:
        profiles = profiling.profile(check)
        seconds = sum(profile.seconds for profile in profiles)
        output.write_file(timeline, profiling.timeline(profiles).encode())
    else:
        options.usage_error(f"--profile needs the emulator, not {device.name}; add --device emu")
    (result,) = results
    if not device.emulated:  # that time also counted compiling and copying
        seconds = _measure(problem, result.arrays, device, options.codegen)
    evidence = profiling.evidence(device)
    launches = result.plan.specs if options.explain else []
    why = result.plan.explanation
    timed = seconds > 0  # an empty problem launches nothing
    tflops = problem.flops_on(result.arrays) / seconds / 1e12 if timed else math.nan

    if options.json:
        report = {
            "op": options.op,
            "problem": vars(problem),
            "device": device.name,
            "arch": device.arch,
            "emulated": device.emulated,
            "kernel": result.kernel,
            "codegen": options.codegen,
            "explanation": why,
            "error": result.error,
            "passed": result.passed,
            "time": {"seconds": seconds, "tflops": tflops, "evidence": evidence} if timed else None,
        }
        if options.explain:
            report["launches"] = [{"family": family, "spec": spec} for family, spec in launches]
        if timeline:
            report["profile"] = [profile.as_dict() for profile in profiles]
            report["timeline"] = str(timeline)
        print(output.to_json(report))
    else:
        why = why if options.explain else why.partition("\n")[0]
        verdict = "passed" if result.passed else "FAILED"
        rows = [
            (options.op, str(problem)),
            ("device", output.describe(device)),
            ("kernel", f"{result.kernel}\n{why}".strip()),
            *(("launch", f"{family} {spec}") for family, spec in launches),
            ("error", f"{result.error:.3g} of what rounding allows, against float64: {verdict}"),
        ]
        if timed:
            rows.append(("time", f"{seconds * 1e6:.1f} us, {tflops:.3g} TFLOP/s, {evidence}"))
        for profile in profiles:
            rows += [("profile", profile.kernel)] * (len(profiles) > 1) + profile.rows()
        if timeline:
            rows.append(("timeline", f"{shown(timeline)}, which ui.perfetto.dev opens"))
        output.print_rows(rows)

    if result.passed:
        return 0
    print("rocke: the result is wrong. `rocke selftest` writes a report of it.", file=sys.stderr)
    return output.FAILED


def _run_own(options: argparse.Namespace) -> int:
    """A user's kernel has no reference, so only the sanitizer checks it."""
    (call,) = kernels.calls(options, several=False)
    device = devices.device(options.device)
    plan = call.plan(device.arch, device, call.config)
    invoke(
        call.operation, call.tensors(device) | call.options(), device, call.config, options.codegen
    )
    device.synchronize()
    specs = [spec for _, spec in plan.specs] if options.explain else []
    if options.json:
        report = {"op": call.op, "problem": str(call), "device": device.name, "arch": device.arch}
        more = {"config": plan.config, "explanation": plan.explanation}
        launches = {"launches": [{"family": call.op, "spec": spec} for spec in specs]}
        print(output.to_json(report | more | (launches if options.explain else {})))
        return 0
    why = plan.explanation if options.explain else plan.explanation.partition("\n")[0]
    rows = [(call.op, str(call)), ("device", output.describe(device))]
    rows += [("config", f"{plan.config}\n{why}".strip()), *(("launch", spec) for spec in specs)]
    output.print_rows(rows)
    return 0


def _measure(problem: Problem, arrays: Arrays, device: Device, codegen: str) -> float:
    """Median seconds a call, back to back, with the arrays already on the GPU."""
    resident = {name: device.upload(array) for name, array in arrays.items()}

    def seconds_each(calls: int) -> float:
        def work() -> None:
            for _ in range(calls):
                problem.run(resident, device, codegen)

        return device.time(work) / calls

    problem.run(resident, device, codegen)
    estimate = max(seconds_each(1), _ROUND_SECONDS / _MOST_CALLS)
    calls = math.ceil(_ROUND_SECONDS / estimate)
    return statistics.median(seconds_each(calls) for _ in range(_ROUNDS))
