"""Learning curves that are averaged over restarts, with standard-error bands."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from scipy import stats

from qforest._core.arrays import Floats
from qforest.experiments.results import SeriesResult
from qforest.experiments.specs import format_count
from qforest.reporting.curves import compute_moving_average

type XAxis = Literal["episode", "steps", "seconds"]

X_LABELS: dict[XAxis, str] = {"episode": "episode", "steps": "training steps", "seconds": "CPU seconds of training"}

_POINT_COUNT = 400
_LINE_STYLES = "-", "--", "-.", ":"


class MeanCurve(NamedTuple):
    """A learning curve that is averaged over restarts."""

    x: Floats
    mean: Floats
    standard_error: Floats  # 0 with one restart


def compute_mean_curve(result: SeriesResult, axis: XAxis, window: int) -> MeanCurve | None:
    """Return the mean of the restarts' moving averages over the x range that all of them cover, or None if empty."""
    histories = [restart.episodes for restart in result.restarts]
    if not histories or not all(map(len, histories)):
        return None
    positions = [np.arange(1, len(episodes) + 1) if axis == "episode" else episodes[axis] for episodes in histories]
    # The first moving averages are skipped, since their variance would set the y range.
    start_index = min(window // 5, min(map(len, histories)) - 1)
    x_min, x_max = max(x[start_index] for x in positions), min(x[-1] for x in positions)
    if x_min > x_max:
        return None
    grid = np.linspace(x_min, x_max, _POINT_COUNT)
    grid = np.unique(grid if axis == "seconds" else grid.round())
    averages = (compute_moving_average(episodes["return"], window) for episodes in histories)
    curves = np.array([np.interp(grid, x, y) for x, y in zip(positions, averages, strict=True)])
    # Subtracting one curve leaves the standard error unchanged, and avoids SciPy's precision loss on equal values.
    standard_error = stats.sem(curves - curves[0]) if len(curves) > 1 else np.zeros_like(grid)
    return MeanCurve(grid, curves.mean(axis=0), standard_error)


def plot_learning_curves(
    results: Sequence[SeriesResult], axis: XAxis, window: int, title: str, *, show_bands: bool = True
) -> Figure:
    """Return a figure with each agent's mean training return, smoothed over `window` episodes."""
    figure = Figure(figsize=(8, 4.1 + 0.22 * ((len(results) + 1) // 2)), layout="constrained")
    axes = figure.subplots()
    curves = [compute_mean_curve(result, axis, window) for result in results]
    for index, (result, curve) in enumerate(zip(results, curves, strict=True)):
        label = f"{result.agent} ({format_count(len(result.restarts), 'restart')})"
        color, line_style = colormaps["tab10"](index % 10), _LINE_STYLES[index // 10 % 4]
        if result.restarts and not result.series.has_training:
            level = np.mean([restart.final_return or 0.0 for restart in result.restarts])
            axes.axhline(level, linestyle="--", color=color, linewidth=1.5, label=label)
            continue
        if curve is None:
            axes.plot([], [], " ", label=f"{label}: no curve")
            continue
        x, mean, error = curve
        axes.plot(x, mean, line_style, marker="o" if len(x) == 1 else "", color=color, linewidth=1.5, label=label)
        if show_bands:
            axes.fill_between(x, mean - error, mean + error, color=color, alpha=0.2, linewidth=0)
    _configure_x_axis(axes, axis, [curve.x[-1] for curve in curves if curve])
    axes.set_title(title, parse_math=False)
    axes.set(xlabel=X_LABELS[axis], ylabel=f"return, mean of the last {format_count(window, 'episode')}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    add_legend(figure)
    return figure


def add_legend(figure: Figure) -> None:
    """Replace the legend of `figure` with one below the plot that lists all its lines, with their labels verbatim."""
    lines: list[Any] = list(figure.axes[0].lines)
    column_count = 2 if max(len(line.get_label()) for line in lines) < 52 else 1
    figure.legends.clear()
    labels = [""] * len(lines)  # set below, since Matplotlib treats a leading _ and any $ specially
    legend = figure.legend(lines, labels, loc="outside lower center", ncols=column_count, frameon=False, fontsize=9)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)


def _configure_x_axis(axes: Axes, axis: XAxis, x_maxima: Sequence[float]) -> None:
    """Use a log scale if the curves' lengths differ more than tenfold, and otherwise integer ticks for counts."""
    if x_maxima and max(x_maxima) > 10 * min(x_maxima) > 0:
        axes.set_xscale("log")
    elif axis != "seconds":
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        if max(x_maxima, default=0) >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
