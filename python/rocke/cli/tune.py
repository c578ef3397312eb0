"""Find the fastest kernel for a problem, or for a table of them, and keep the result."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocke import devices
from rocke._files import shown
from rocke._workers import Workers
from rocke.cli import flags, kernels, output, problems

if TYPE_CHECKING:
    from rocke.tuning import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for op in problems.op_parsers(parser):
        flags.add_device(op)
        op.add_argument("--store", type=Path, metavar="FILE", help="default: the dispatcher's")
        op.add_argument(
            "--candidates", type=flags.count, metavar="N", help="of the first candidates to try"
        )
        op.add_argument("--workers", type=flags.count, metavar="N", help="tune in N processes")
        op.add_argument("--again", action="store_true", help="also tune what the store has")
        if kernels.is_for_kernel(op):
            op.add_argument("--no-check", action="store_true", help="let their results differ")
        else:
            flags.add_table(op)
            op.add_argument("--train", action="store_true", help="then train a ranker on the store")
        op.set_defaults(train=False, no_check=False)
        flags.add_json(op)


def run(options: argparse.Namespace) -> int:
    from rocke import tuning

    device = devices.device(options.device)
    work = problems.from_table_or_flags(options, device.arch)
    store = tuning.Store(options.store)
    more = {"candidates": options.candidates, "check": not options.no_check}
    with _workers(options.workers) if options.workers else nullcontext() as pool:
        outcomes = tuning.tune(
            work, device=device, store=store, executor=pool, again=options.again, **more
        )
    if not options.json:
        for outcome in outcomes:
            output.print_rows(_rows(outcome))
        print(f"results are in {shown(store.path)}")
    for note in store.read().notes:
        print(f"rocke: warning: in {shown(store.path)}, {note}", file=sys.stderr)
    trained = None
    try:
        trained = tuning.train(options.op, device.arch, store) if options.train else None
    finally:
        if options.json:
            report = {"store": str(store.path), "problems": list(map(_report, outcomes))}
            print(output.to_json(report | {"trained": trained}))
    if trained and not options.json:
        print(f"a ranker has learned from {trained} problems")
    if failed := sum(outcome.result is None for outcome in outcomes):
        print(f"rocke: error: {failed} of {len(outcomes)} problems failed.", file=sys.stderr)
    return output.FAILED if failed else 0


class _Stopped(BaseException):
    """Carries a signal's number."""


@contextmanager
def _workers(count: int) -> Iterator[Executor]:
    """SIGTERM and SIGHUP unwind as Ctrl-C does, so that finished results are stored first."""

    def stop(number: int, _: object) -> None:
        raise _Stopped(number)

    may_catch = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    caught = fatal if may_catch else []
    try:
        for number in caught:
            signal.signal(number, stop)
        with Workers(count) as pool:
            yield pool
    except _Stopped as stopped:
        signal.signal(stopped.args[0], signal.SIG_DFL)
        signal.raise_signal(stopped.args[0])
        raise
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def _rows(outcome: "Outcome") -> list[tuple[str, str]]:
    rows = [("problem", outcome.problem)]
    if (result := outcome.result) is None:
        return [*rows, ("failed", str(outcome.error))]
    best = result.timings[0]
    evidence = f"{'measured' if result.measured else 'modelled'} on {result.device}"
    source = "from the store" if outcome.resumed else f"the best of {len(result.timings)}"
    rows += [
        ("config", best.config),
        ("time", f"{best.seconds * 1e6:.1f} us, {evidence}, {source}"),
    ]
    return rows + [("no", f"{t.config} ({t.failure})") for t in result.timings if t.failure]


def _report(outcome: "Outcome") -> dict[str, Any]:
    report = {"problem": outcome.problem, "error": outcome.error, "resumed": outcome.resumed}
    if (result := outcome.result) is None:
        return report
    return report | {
        "call": result.call,
        "device": result.device,
        "evidence": "measured" if result.measured else "modelled",
        "results": [
            {"config": t.config, "seconds": t.seconds or None, "failure": t.failure or None}
            for t in result.timings
        ],
    }
