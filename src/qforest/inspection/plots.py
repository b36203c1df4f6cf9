"""The figures of an explanation: importances, the action map, and the score by number of rules."""

import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from qforest._core.arrays import Floats
from qforest.inspection.action_maps import ActionMap, compute_bin_edges
from qforest.inspection.distillation import DistilledRules
from qforest.inspection.probing import FeatureImportance
from qforest.inspection.rules.candidates import drop_missing
from qforest.inspection.rules.formatting import escape_name, format_value
from qforest.inspection.targets import DiscreteTarget
from qforest.reporting.page import Plot
from qforest.spaces.observations import Feature
from qforest.training.evaluation.result import Evaluation

_MAX_SCATTER_POINTS = 800
_MAX_TICKS = 20
_MAX_LABEL_LENGTH = 40
_MAX_AXIS_STRETCH = 3  # a reference line that would extend an axis by more than this factor is omitted
_PALETTE = matplotlib.color_sequences["tab10"]
_COLOR_MAP = "viridis"


def plot_importances(ranking: Sequence[FeatureImportance]) -> Plot:
    figure, axes = make_figure(0.9 + 0.28 * len(ranking))
    labels = [format_plot_label(importance.group.name) for importance in ranking]
    axes.barh(range(len(ranking)), [importance.change_rate for importance in ranking], tick_label=labels)
    axes.set(xlabel="decisions changed", xlim=(0, None), ylim=(len(ranking) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(format_percent)
    caption = "A feature that changes many decisions with little regret only affects near ties."
    if np.isnan(ranking[0].mean_regret):
        caption = "The fraction of decisions that change when a feature is shuffled."
    return Plot("importances", figure, caption)


def plot_action_map(action_map: ActionMap) -> Plot:
    points, rng = action_map.points, np.random.default_rng(0)
    figure, axes = make_figure(4.8 if len(points.features) > 1 else 2.4)
    count = min(len(points.choices), _MAX_SCATTER_POINTS)
    edges, dots = [np.array([0.0, 1.0])] * 2, [rng.uniform(0.1, 0.9, count)] * 2
    axes.yaxis.set_visible(len(points.features) > 1)
    for index, (feature, grid) in enumerate(zip(points.features, action_map.grids, strict=True)):
        edges[index] = compute_bin_edges(grid)
        dots[index] = points.coordinates[index, :count] + (not (grid % 1).any()) * rng.uniform(-0.3, 0.3, count)
        _label_axis((axes.xaxis, axes.yaxis)[index], feature, grid)
    if isinstance(points.target, DiscreteTarget):
        caption = _draw_modes(figure, action_map, points.target, edges, dots)
    else:
        caption = _draw_means(figure, action_map, edges, dots)
    axes.set(xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
    return Plot("map", figure, caption)


def _draw_modes(
    figure: Figure, action_map: ActionMap, target: DiscreteTarget, edges: Sequence[Floats], dots: Sequence[Floats]
) -> str:
    """Draw the cells and the dots of a discrete target, with a legend. Return the caption."""
    (axes,), dot_choices = figure.axes, action_map.points.choices[: len(dots[0])]
    is_visited = ~np.isnan(action_map.choices)
    choices = np.union1d(action_map.choices[is_visited], dot_choices)
    sequential_colors = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, len(choices)))[:, :3]
    colors = np.array(_PALETTE[: len(choices)]) if len(choices) <= len(_PALETTE) else sequential_colors
    cell_colors = np.ones((*is_visited.shape, 3))
    cell_colors[is_visited] = 0.62 + 0.38 * colors[choices.searchsorted(action_map.choices[is_visited])]
    axes.pcolormesh(*edges, cell_colors)
    axes.scatter(dots[0], dots[1], 9, colors[choices.searchsorted(dot_choices)], linewidths=0)
    stride = len(choices) // _MAX_TICKS + 1
    patches = [Patch(color=color) for color in colors[::stride]]
    labels = [format_plot_label(target.format_choice(choice)) for choice in choices[::stride]]
    figure.legend(patches, labels, title=format_plot_label(target.name), loc="outside right upper", frameon=False)
    subject = f"level of {escape_name(target.name)}" if target.name else "action"
    caption = f"Each cell has the color of the most frequent {subject} among the visited states in it, and is white if "
    caption += "there are none. The dots are a sample of those states, in the color of their own "
    return caption + ("level." if target.name else "action.")


def _draw_means(figure: Figure, action_map: ActionMap, edges: Sequence[Floats], dots: Sequence[Floats]) -> str:
    """Draw the cells of a continuous target with its dots, or those of items, with a color bar. Return the caption."""
    (axes,), points = figure.axes, action_map.points
    values = drop_missing(action_map.choices) if points.target is None else points.choices
    norm = Normalize(float(values.min()), float(values.max()))
    mesh = axes.pcolormesh(*edges, action_map.choices, cmap=_COLOR_MAP, norm=norm)
    if points.target is None:
        figure.colorbar(mesh, label="selection rate", format=FuncFormatter(format_percent))
        return "Each cell shows how often the policy selects an allowed item in it, and is white if there are none."
    figure.colorbar(mesh, label=format_plot_label(points.target.name))
    dot_choices = points.choices[: len(dots[0])]
    axes.scatter(dots[0], dots[1], 12, dot_choices, cmap=_COLOR_MAP, norm=norm, edgecolors="white", linewidths=0.3)
    caption = f"Each cell has the color of the mean {escape_name(points.target.name)} among the visited states in it, "
    return caption + "and is white if there are none. The dots are a sample of those states, in their own color."


def plot_rule_counts(models: Sequence[DistilledRules], chosen: DistilledRules, reference: Evaluation | None) -> Plot:
    figure, axes = make_figure(3.4)
    counts = [candidate.count for candidate in models]
    scores = [candidate.score for candidate in models]
    caption = "The chosen list is the shortest that does nearly as well as the best."
    axes.plot(counts, scores, "o-", label="rules")
    axes.plot(chosen.count, chosen.score, "o", color="C1", markersize=13, fillstyle="none", label="chosen")
    if reference:
        axes.axhline(reference.mean, color="black", linestyle="--", linewidth=1, label="the policy")
        random, returns = reference.baselines[0], [*scores, reference.mean]
        if np.ptp([*returns, random.mean]) <= _MAX_AXIS_STRETCH * np.ptp(returns):
            axes.axhline(random.mean, color="gray", linestyle=":", label=random.name)
        else:
            caption += f" Random actions earn {random.mean:,.{reference.decimals}f}, which is off the axis."
    else:
        axes.yaxis.set_major_formatter(format_percent)
    agreement_label = "agreement" + " by component" * (len(chosen.trees) > 1)
    axes.set(xlabel="rules", ylabel="return" if reference else agreement_label, xticks=counts)
    figure.legend(loc="outside right upper", frameon=False)
    return Plot("ladder", figure, caption)


def make_figure(height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7.5, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def format_percent(fraction: float, _: object) -> str:
    return f"{100 * fraction:g}%"


def _label_axis(axis: Axis, feature: Feature, grid: Floats) -> None:
    axis.set_label_text(format_plot_label(feature.name))
    if feature.levels:
        codes = grid[:: len(grid) // _MAX_TICKS + 1]
        rotation = 90 if isinstance(axis, XAxis) and len(codes) > 5 else 0
        axis.set_ticks(codes, [format_plot_label(format_value(feature, code)) for code in codes], rotation=rotation)
    elif not (grid % 1).any():
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def format_plot_label(name: str) -> str:
    """Return `name` truncated to `_MAX_LABEL_LENGTH`, and escaped from Matplotlib's math mode."""
    first, *rest = textwrap.wrap(escape_name(name), _MAX_LABEL_LENGTH) or [""]
    return (first + "…" * bool(rest)).replace("$", r"\$")
