"""Fits the time model to the times that AMD measured, and tests it on runs that it has not seen."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

import rocke
from aiter_kernels.case import MeasuredRun
from aiter_kernels.checking import markdown_table
from rocke import _native

FOLDS = 5
SHORT = 20e-6
_ALL, _UNDER_SHORT = "all", f"under {SHORT * 1e6:.0f} µs"
# A run that is further off than this counts by its distance and not by its square, since some of
# the measurements are noise.
_USUAL_ERROR = 0.05

Constants = Mapping[str, float]
Seconds = NDArray[np.float64]


@dataclass(frozen=True)
class SurveyedRun:
    """A measured run, with what each of its launches asks of the GPU."""

    family: str
    card: str
    problem: str
    group: str
    seconds: float
    workloads: Sequence[str]


def survey(run: MeasuredRun) -> SurveyedRun:
    device = rocke.open_emulator(run.arch, compute_units=run.compute_units, threads=1)
    profiles = rocke.profile(lambda: run.launch(device), partial=True)
    workloads = [profile._launch.workload() for profile in profiles]
    card = f"{run.arch}, {run.compute_units} units"
    return SurveyedRun(run.family, card, run.problem, run.group, run.seconds, workloads)


def label_of(run: MeasuredRun) -> str:
    return f"{run.family}: {run.arch}, {run.problem}"


def survey_all(runs: Sequence[MeasuredRun], workers: Executor) -> list[SurveyedRun]:
    return list(workers.map(survey, runs))


def shipped_constants() -> dict[str, float]:
    return dict(json.loads(_native.fitted_constants()))


class Model:
    """The times of some runs, with any constants."""

    def __init__(self, runs: Sequence[SurveyedRun]) -> None:
        self._workloads = _native.Workloads([text for run in runs for text in run.workloads])
        self._run_of = [number for number, run in enumerate(runs) for _ in run.workloads]

    def seconds(self, constants: Constants) -> Seconds:
        launches = self._workloads.seconds(json.dumps(constants))
        return np.bincount(self._run_of, launches).astype(np.float64)


def fit(runs: Sequence[SurveyedRun], start: Constants) -> dict[str, float]:
    model, measured = Model(runs), np.array([run.seconds for run in runs])

    def constants(shifts: Seconds) -> dict[str, float]:
        return {name: start[name] * float(np.exp(by)) for name, by in zip(start, shifts)}

    def errors(shifts: Seconds) -> Seconds:
        ratios: Seconds = model.seconds(constants(shifts)) / measured
        return np.log(ratios)

    # The solver's own steps would be lost in the model's rounding.
    def slopes(shifts: Seconds, step: float = 1e-3) -> Seconds:
        here = errors(shifts)
        return np.array([errors(shifts + step * e) - here for e in np.eye(len(start))]).T / step

    found = least_squares(
        errors, np.zeros(len(start)), slopes, loss="soft_l1", f_scale=_USUAL_ERROR, ftol=1e-5
    )
    return constants(found.x)


def cross_validate(runs: Sequence[SurveyedRun], start: Constants) -> Seconds:
    """Each run's time by constants that were fitted without any run of its group."""
    groups = sorted({run.group for run in runs}, key=lambda group: ("x" in group, group))
    fold = np.array([groups.index(run.group) % FOLDS for run in runs])
    model, seconds = Model(runs), np.empty(len(runs))
    for held_out in np.unique(fold):
        constants = fit([run for run, own in zip(runs, fold) if own != held_out], start)
        seconds[fold == held_out] = model.seconds(constants)[fold == held_out]
    return seconds


@dataclass(frozen=True)
class Errors:
    """Of some runs on one GPU. An error is the distance from the measured time, as a part of it."""

    card: str
    runs: str
    count: int
    median: float
    ninetieth: float
    bias: float

    def misses(self) -> Iterator[str]:
        limits = {_ALL: 0.07, _UNDER_SHORT: 0.12}
        most = 0.10 if self.runs.startswith("attention") else limits.get(self.runs, math.inf)
        if not self.median <= most:
            yield f"{self.card}, {self.runs}: the median error is over {most:.0%}."
        if self.runs == _ALL and not self.ninetieth <= 0.20:
            yield f"{self.card}: the 90th percentile of the errors is over 20%."


def errors_of(runs: Sequence[SurveyedRun], predicted: Seconds) -> Iterator[Errors]:
    measured = np.array([run.seconds for run in runs])
    errors = predicted / measured - 1
    cards, families = np.array([(run.card, run.family) for run in runs]).T
    for card in dict.fromkeys(sorted(cards, reverse=True)):
        parts = {_ALL: measured > 0, _UNDER_SHORT: measured < SHORT}
        parts |= {family: families == family for family in sorted(set(families))}
        for name, chosen in parts.items():
            if (own := errors[chosen & (cards == card)]).size:
                median, ninetieth = np.quantile(abs(own), [0.5, 0.9])
                yield Errors(card, name, own.size, median, ninetieth, np.median(own))


def error_table(errors: Iterable[Errors]) -> str:
    head = ["GPU", "Runs", "Count", "Median error", "90th percentile", "Bias"]
    rows = [
        [e.card, e.runs, e.count, f"{e.median:.1%}", f"{e.ninetieth:.1%}", f"{e.bias:+.1%}"]
        for e in errors
    ]
    return markdown_table(head, rows, labels=2)
