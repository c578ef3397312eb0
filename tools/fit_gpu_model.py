"""Fits the time model's constants to AMD's measurements of the kernels in a checkout of ROCm/aiter.

It prints the constants and their cross-validated error. With --write it also puts them in the
source, and draws the manual's plot.
"""

import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from aiter_kernels import command_line, timing
from aiter_kernels.timing import Constants, Seconds, SurveyedRun
from check_aiter import measured_runs
from rocke._workers import Workers

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src/emulator/timing/fitted.cpp"
PLOT = ROOT / "docs/images/predicted-time.png"


def source_of(constants: Constants) -> str:
    fields = "".join(f"    .{name} = {value:.4g},\n" for name, value in constants.items())
    return (
        '// Written by tools/fit_gpu_model.py.\n#include "emulator/timing/cards.h"\n\n'
        f"namespace rocke::emu {{\n\nconst Calibration kFitted = {{\n{fields}}};\n\n"
        "}  // namespace rocke::emu\n"
    )


def plot(runs: Sequence[SurveyedRun], predicted: Seconds) -> Figure:
    """A column for each GPU: predicted against measured time, and below it their ratio."""
    measured = np.array([run.seconds for run in runs])
    cards, families = np.array([(run.card, run.family.split(", causal")[0]) for run in runs]).T
    names = sorted(set(cards), reverse=True)
    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(
        2, len(names), sharex=True, sharey="row", height_ratios=[5, 3], squeeze=False
    )
    span = np.array([measured.min() / 1.5, measured.max() * 1.5]) * 1e6
    for card, (times, ratios) in zip(names, grid.T):
        times.loglog(span, span, color="0.6", linewidth=0.8)
        ratios.axhspan(0.8, 1.2, color="0.92")
        ratios.axhline(1, color="0.6", linewidth=0.8)
        for number, family in enumerate(dict.fromkeys(families)):
            own = (cards == card) & (families == family)
            style = {"s": 7, "color": f"C{number}", "alpha": 0.6, "linewidths": 0, "zorder": 3}
            times.scatter(measured[own] * 1e6, predicted[own] * 1e6, label=family, **style)
            ratios.scatter(measured[own] * 1e6, predicted[own] / measured[own], **style)
        times.set_title(f"{card}: {np.sum(cards == card):,} runs")
        ratios.set_xlabel("measured by AMD, µs")
    grid[0, 0].set_ylabel("modelled, with the run held out, µs")
    grid[1, 0].set_ylabel("modelled / measured")
    grid[0, 0].legend(frameon=False, markerscale=2.5, fontsize="small")
    return figure


def main(words: Sequence[str] | None = None) -> None:
    parser = command_line.parser_for(__doc__)
    parser.add_argument("--write", action="store_true", help="update the source and the plot")
    parser.add_argument(
        "--surveys",
        type=Path,
        metavar="FILE",
        help="keeps what was learned of the launches, for as long as only prediction.cpp changes",
    )
    options = command_line.parse(parser, words)

    if options.surveys and options.surveys.exists():
        runs = pickle.loads(options.surveys.read_bytes())
    else:
        with command_line.whole_checkout(), Workers(options.workers) as workers:
            runs = timing.survey_all(measured_runs(options.checkout), workers)
        if options.surveys:
            options.surveys.write_bytes(pickle.dumps(runs))

    constants = timing.fit(runs, timing.shipped_constants())
    print(*(f"{name} = {value:.4g}" for name, value in constants.items()), sep="\n")
    predicted = timing.cross_validate(runs, constants)
    table = timing.error_table(timing.errors_of(runs, predicted))
    print(f"\nModelled, in {timing.FOLDS} folds.\n\n{table}")
    if options.write:
        SOURCE.write_text(source_of(constants))
        PLOT.parent.mkdir(exist_ok=True)
        plot(runs, predicted).savefig(PLOT, dpi=110)


if __name__ == "__main__":
    main()
