"""Matplotlib helpers for the lecture's figures."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qforest._core.arrays import Floats


def make_figure(column_count: int = 1, height: float = 4.0, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """Return a figure and its single row of axes. `height` is in inches."""
    figure = Figure(figsize=(11, height), layout="constrained")
    return figure, list(figure.subplots(1, column_count, squeeze=False, sharey=sharey).flat)


def style_axes(axes: Axes, legend_location: Any = None, **properties: Any) -> None:
    """Set `properties` on `axes`, add a grid, and add a legend if `legend_location` is given."""
    axes.set(**properties)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if legend_location:
        axes.legend(loc=legend_location, fontsize=9, framealpha=0.85)


def plot_by_episode(axes: Axes, values: Floats, **style: Any) -> None:
    axes.plot(range(1, len(values) + 1), values, **style)


def format_run_count(run_count: int) -> str:
    return f"{run_count:,} run{'s' * (run_count != 1)}"
