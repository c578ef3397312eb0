"""Time an op beside PyTorch's kernel for it."""

import argparse
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rocke import devices
from rocke.cli import flags, kernels, output, problems

if TYPE_CHECKING:
    from rocke.benchmark import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for op in problems.op_parsers(parser):
        flags.add_device(op)
        flags.add_codegen(op)
        if not kernels.is_for_kernel(op):
            flags.add_table(op)
        op.add_argument("--rounds", type=flags.count, metavar="N", help="timed calls of each")
        op.add_argument("--warm", action="store_true", help="leave the caches as a call left them")
        op.add_argument("--no-peers", action="store_true", help="time rocke alone")
        op.add_argument("--plot", type=Path, metavar="FILE", help="an .svg, .png or .pdf")
        flags.add_json(op)


def run(options: argparse.Namespace) -> int:
    from rocke.benchmark import bench, plot
    from rocke.benchmark._plot import FORMATS

    kind = options.plot and options.plot.suffix[1:].lower()
    if options.plot and kind not in FORMATS:
        options.usage_error(f"--plot takes a file that ends in .{', .'.join(FORMATS)}")
    if options.plot and find_spec("matplotlib") is None:
        raise ValueError("a plot needs matplotlib: pip install matplotlib")
    settings = {"device": options.device, "codegen": options.codegen, "flush": not options.warm}
    settings |= {} if options.rounds is None else {"rounds": options.rounds}
    device = devices.device(options.device)
    if options.warm and device.emulated:
        options.usage_error(
            f"--warm needs a GPU: the model of {device.name} starts each launch cold"
        )
    work = problems.from_table_or_flags(options, device.arch)
    for problem in work:  # a bad row is found before any time is spent
        try:
            problem.plan(device.arch)
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot time {problem.op} {problem}: {error}") from None
    reports = []
    for problem in work:
        reports.append(bench(problem, peers=not options.no_peers, **settings))
        if not options.json:
            output.print_rows(_rows(reports[-1]))
    if options.json:
        print(output.to_json({"problems": [asdict(report) for report in reports]}))
    if options.plot:
        output.write_file(options.plot, plot(reports, kind))
    return 0


def _rows(report: "Report") -> list[tuple[str, str]]:
    rows = [(report.op, f"{report.problem}, {report.evidence}")]
    ours = report.times["rocke"].seconds
    for name, each in report.times.items():
        if not each.seconds > 0:
            rows.append((name, "no time: it runs nothing, or is too long to model"))
            continue
        text = f"{each.seconds * 1e6:9.1f} us ± {(each.high - each.low) / 2 / each.seconds:4.1%}"
        text += f" {each.tflops:7.1f} TFLOP/s" * (each.tflops > 0)
        text += f" {each.terabytes_per_second:6.2f} TB/s"
        text += f"  rocke is {each.seconds / ours:.2f}x as fast" * (name != "rocke")
        rows.append((name, text))
    return rows + [("note", note) for note in report.notes]
