"""Our speed over a peer's: the summary, the goals and the plot."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Goal:
    mean: float  # geometric
    least: float = 0


@dataclass(frozen=True)
class Result:
    group: str  # names a goal
    problem: str
    ours: float  # seconds
    theirs: float
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        times = f"{self.ours * 1e6:9.1f} us {self.theirs * 1e6:9.1f} us"
        return f"{self.ratio:5.2f}x {times}  {self.problem}  {self.note}"


def report(
    results: Sequence[Result], goals: Mapping[str, Goal], evidence: str, plot: Path | None
) -> bool:
    """Prints a line for each group, and says whether all met their goals."""
    groups = {name: [each for each in results if each.group == name] for name in goals}
    groups = {name: own for name, own in groups.items() if own}
    print(f"\nrocke's speed over the peer's, {evidence}\n{'':48} count   mean  least   goal")
    met = bool(groups)
    for name, own in groups.items():
        ratios, goal = [each.ratio for each in own], goals[name]
        mean, least = statistics.geometric_mean(ratios), min(ratios)
        good = mean >= goal.mean and least >= goal.least
        wanted = f"{goal.mean:.2f}, least {goal.least:.2f}{'' if good else '  SHORT'}"
        print(f"{name:48} {len(own):5} {mean:6.3f} {least:6.3f}   {wanted}")
        met &= good
    if plot and groups:
        _plot(groups, evidence, plot)
    return met


def _plot(groups: Mapping[str, Sequence[Result]], evidence: str, path: Path) -> None:
    columns = min(len(groups), 3)
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(4 * columns, 0.5 + 2.6 * rows), layout="constrained")
    figure.suptitle(f"rocke's speed over the peer's, {evidence}", parse_math=False)
    for index, (name, own) in enumerate(groups.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        ratios = [each.ratio for each in own]
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.scatter([each.theirs * 1e6 for each in own], ratios, s=12)
        axes.set(xscale="log", xlabel="the peer's time, µs", ylim=(0, max(*ratios, 1.4) * 1.05))
        axes.set_title(f"{name}: {statistics.geometric_mean(ratios):.2f}×", fontsize=9)
    figure.savefig(path)
