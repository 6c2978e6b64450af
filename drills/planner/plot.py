"""Draws the chart of `kvrelay plan --plot`: the attainment of each size that was tried."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kvrelay.drills.planner.search import Trial


def draw(trials: list[Trial], chosen: Trial, goal: float, title: str, kind: str) -> bytes:
    """Return the image's bytes. `goal` is the attainment asked for, and `kind` the image format."""
    figure = Figure(figsize=(9, 1.6 + 0.4 * len(trials)), layout="constrained")
    axes = figure.subplots()
    for row, trial in enumerate(trials):
        colour = "C2" if trial is chosen else "C0" if trial.figures else "C7"
        axes.barh(row, trial.attainment, color=colour)
        note = "  the plan" if trial is chosen else ""
        if trial.trace_share < 1:
            note = f"  over the first {trial.trace_share:.0%} of the trace"
        axes.text(1.01, row, f"{trial.attainment:.1%}{note}", va="center")
    axes.set_yticks(range(len(trials)), [f"{t.size.total} workers: {t.size}" for t in trials])
    axes.axvline(goal, color="black", linestyle="--")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(0, 1), xlabel="Requests that meet both targets (dashed: the goal)")
    axes.invert_yaxis()
    figure.suptitle(title)
    figure.savefig(image := io.BytesIO(), format=kind)
    return image.getvalue()
