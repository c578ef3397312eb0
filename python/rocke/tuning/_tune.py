"""Hands problems to an executor, and stores each result as it comes."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import rocke
from rocke._invoke import intercept
from rocke._native import Device, TunedProblem, TuningStore
from rocke.catalogue import Problem
from rocke.tuning._kernels import KernelCall
from rocke.tuning._problems import Captured, Tunable, call_of, name_if_shared
from rocke.tuning._store import Place, Store
from rocke.tuning._trial import describe, trial

CANDIDATES = 24

Given = Problem | KernelCall | Callable[[], object]
Task = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Outcome:
    problem: str
    result: TunedProblem | None  # None if it failed
    error: str | None = None
    resumed: bool = False  # the store had it already


def tune(
    problems: Given | Iterable[Given],
    *,
    device: str | Device | None = None,
    store: Place = None,
    executor: Executor | None = None,
    candidates: int | None = None,
    configs: Sequence[str] = (),
    again: bool = False,
    check: bool = True,
    progress: bool | None = None,
) -> list[Outcome]:
    """Finds the fastest configuration for each problem. Later calls like it then use that one.

    Args:
        problems: from `rocke.tuning.problem` or `read_problems`; or functions that call an op
            or a kernel with configs, such as `lambda: rocke.ops.gemm(a, b)`. Those are tuned on
            copies of their tensors.
        device: by default where a function's tensors are, else the default device. With an
            executor, its workers open it.
        store: a file in place of the one that the dispatcher reads.
        executor: each problem is one task. By default they run here, one after another.
        candidates: how many of the estimator's best to try, by default 24. Of a kernel's
            configs, by default all.
        configs: more to try.
        again: also tune problems that the store has.
        check: compare the candidates' results. Turn it off for a kernel whose result rightly
            depends on its config, or on the order of its atomics.
        progress: show a bar; by default on a terminal.

    A problem that fails gets an `Outcome.error`, and costs no other its result.
    """
    if candidates is not None and (not isinstance(candidates, int) or candidates < 1):
        raise ValueError(f"candidates is a positive whole number, not {candidates!r}.")
    if isinstance(configs, str):
        raise TypeError("configs is a list of configurations, not one string.")
    work = [_problem(each) for each in _listed(problems)]
    results = Store(store)
    results.check_writable()
    given = name_if_shared(device) if isinstance(device, Device) else device
    names = [given or getattr(each, "device", None) for each in work]
    if executor and any(isinstance(name, Device) for name in names):
        raise ValueError(
            "an executor's workers open the device by name, so they cannot use one from "
            "open_emulator. Pass a name, or no executor."
        )
    places = {
        name: executor.submit(describe, name).result() if executor else describe(name)
        for name in dict.fromkeys(names)
    }

    outcomes: dict[int, Outcome] = {}
    tasks: dict[int, Task] = {}
    titles = [f"{each.op} {each}" for each in work]
    held = results.read()
    for index, (each, name) in enumerate(zip(work, names)):
        place = places[name]
        extra = [*configs, *filter(None, [each.config])]
        try:
            found = _stored(held, each, place["arch"], place["compute_units"])
        except (ValueError, TypeError) as error:
            outcomes[index] = Outcome(titles[index], None, str(error))
            continue
        if found and not again and _covers(found, place["evidence"], extra):
            outcomes[index] = Outcome(titles[index], found, resumed=True)
        else:
            # The new record outranks the stored one, so that one's best is tried again.
            best = [timing.config for timing in found.timings[:1]] if found else []
            most = candidates or (sys.maxsize if isinstance(each, KernelCall) else CANDIDATES)
            tasks[index] = partial(trial, each, name, most, extra + best, check)

    def keep(index: int, finished: Task) -> None:
        try:
            record = finished()
        except Exception as error:  # an executor has errors of its own, for a lost worker
            outcomes[index] = Outcome(titles[index], None, str(error) or repr(error))
        else:
            stored = results.append({"rocke": rocke.__version__} | record)
            outcomes[index] = Outcome(titles[index], stored.problems[0])

    shown = sys.stderr.isatty() if progress is None else progress
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # A thread that redraws the bar might hold the console's lock when the executor forks a worker.
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, disable=not shown) as bar:
        line = bar.add_task("tuning", total=len(work), completed=len(outcomes))
        _run_all(tasks, executor, keep, partial(bar.update, line, advance=1, refresh=True))
    return [outcomes[index] for index in range(len(work))]


def _listed(problems: Any) -> list[Any]:
    several = isinstance(problems, Iterable) and not isinstance(problems, str)
    return list(problems) if several else [problems]


def _problem(given: object) -> Tunable | KernelCall:
    if isinstance(given, rocke.lang.Kernel):
        raise TypeError("a kernel is tuned for a call. Pass one, as in lambda: kernel(x, out).")
    if callable(given):
        call = intercept(given)
        if call.codegen != "llvm":
            raise ValueError(f"tuning times LLVM's code. Leave out codegen={call.codegen!r}.")
        given = KernelCall.of(call) if call.operation.program else Captured.of(call)
    elif not isinstance(given, (Problem, KernelCall)):
        raise TypeError(
            f"{given!r} is not a problem. Pass rocke.tuning.problem(...), read_problems(...), or a "
            "function that calls an op."
        )
    if isinstance(given, KernelCall) and "configs" not in json.loads(given.program):
        raise ValueError(
            f"{given.op} has no configurations to search. List some in @rk.kernel(configs=[...])."
        )
    return given


def _stored(
    store: TuningStore, problem: Tunable | KernelCall, arch: str, units: int
) -> TunedProblem | None:
    if isinstance(problem, KernelCall):
        return store.find_plan(problem.plan(arch), units)
    return store.find(call_of(problem, arch), arch, units)


def _covers(found: TunedProblem, evidence: str, configs: list[str]) -> bool:
    tried = {timing.config for timing in found.timings}
    return (found.measured or evidence == "modelled") and tried.issuperset(configs)


def _run_all(
    tasks: dict[int, Task],
    executor: Executor | None,
    keep: Callable[[int, Task], None],
    advance: Callable[[], None],
) -> None:
    """Gives `keep` each task's result, and if it is interrupted, those that were waiting."""
    waiting: dict[Future[dict[str, Any]], int] = {}
    try:
        for index, task in tasks.items():
            if executor is None:
                keep(index, task)
                advance()
            else:
                waiting[executor.submit(task)] = index
        for future in as_completed(waiting):
            keep(waiting[future], future.result)
            del waiting[future]
            advance()
    finally:
        for future in [each for each in waiting if not each.cancel()]:
            if future.done():
                keep(waiting[future], future.result)
