"""A bar chart of reports."""

import io
from collections.abc import Sequence

from rocke.benchmark._measure import Report

FORMATS = ("svg", "png", "pdf")
_MOST_INCHES = 200


def plot(reports: Sequence[Report], format: str = "svg") -> bytes:
    """A group of bars for each problem, in TFLOP/s or, for ops with no products, TB/s."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("a plot needs matplotlib: pip install matplotlib") from None
    names = list(dict.fromkeys(name for report in reports for name in report.times))
    by_flops = all(report.times["rocke"].tflops > 0 for report in reports)
    inches = min(1.5 + len(reports) * (0.15 + 0.15 * len(names)), _MOST_INCHES)
    figure = Figure(figsize=(9, inches), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / max(len(names), 1)
    for slot, name in enumerate(names):
        found = {row: each.times[name] for row, each in enumerate(reports) if name in each.times}
        times = list(found.values())
        rates = [each.tflops if by_flops else each.terabytes_per_second for each in times]
        below = [rate * (1 - t.seconds / t.high) for rate, t in zip(rates, times) if t.low > 0]
        above = [rate * (t.seconds / t.low - 1) for rate, t in zip(rates, times) if t.low > 0]
        spread = [below, above] if len(below) == len(rates) else None
        axes.barh([row + slot * height for row in found], rates, height, xerr=spread, label=name)
    labels = [f"{report.op} {report.problem}" for report in reports]
    rows = [row + 0.4 - height / 2 for row in range(len(reports))]
    axes.set_yticks(rows, labels, parse_math=False)
    axes.invert_yaxis()
    evidence = "; ".join(dict.fromkeys(report.evidence for report in reports))
    axes.set_xlabel(f"{'TFLOP/s' if by_flops else 'TB/s'}, {evidence}", parse_math=False)
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format=format)
    return image.getvalue()
