"""Plot an agent's learning curve."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from qforest._core.arrays import Floats
from qforest._core.files import PathLike
from qforest.reporting.curves import compute_moving_average, save_figure
from qforest.training.evaluation.result import Evaluation
from qforest.training.history import EvaluationRecord, History

_MAX_POINTS = 5_000
_MIN_TRIMMED_EPISODES, _VISIBLE_QUANTILES = 100, (0.03, 0.97)


def save_learning_curve(
    history: History, title: str, path: PathLike, final: Evaluation | None, saved_step: int
) -> None:
    """Write a PNG plot of the training and evaluation returns by step, with a panel below for each metric.

    `final` is the evaluation of the saved policy, which is from `saved_step`, with any rules among its baselines.
    If no episode has ended, the training curve is the reward per step, and the evaluations get their own panel.
    """
    metrics, evaluations, keys = history.metrics, history.evaluations, history.metric_keys
    heights = [2] * (1 + bool(not history and (evaluations or final))) + [1] * len(keys)
    figure = Figure(figsize=(8, 1.3 + 1.6 * sum(heights)), layout="constrained")
    panels = list(figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0])
    return_axes = panels[-len(keys) - 1]
    return_axes.set_ylabel("return")
    if history:
        _plot_training_values(return_axes, history, history.returns)
    else:
        label = "training: mean since the last point"
        panels[0].plot(*np.reshape(history.reward_rates, (-1, 2)).T, ".-", color="navy", label=label)
        panels[0].set_ylabel("reward per step")
    _plot_evaluation_values(return_axes, history, [evaluation.mean for evaluation in evaluations])
    if evaluations:
        _plot_standard_errors(return_axes, evaluations)
    if final:
        _plot_final_values(return_axes, final, saved_step)
    lines = [line for axes in panels for line in (*axes.lines, *axes.collections)]
    for text in figure.legend(handles=lines, loc="outside lower center", ncols=2, frameon=False).get_texts():
        text.set_parse_math(False)
    for axes, key in zip(panels[len(panels) - len(keys) :], keys, strict=True):
        if key in metrics:
            _plot_training_values(axes, history, metrics[key])
        _plot_evaluation_values(axes, history, [evaluation.metrics.get(key, np.nan) for evaluation in evaluations])
        if final and key in final.metrics:
            _plot_final_values(axes, final, saved_step, key)
        axes.set_ylabel(key, parse_math=False)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    panels[0].set_title(title, parse_math=False)
    panels[-1].set_xlabel("training steps")
    panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    save_figure(figure, path)


def _plot_training_values(axes: Axes, history: History, values: Floats) -> None:
    """Plot one value for each training episode, and their moving average. NaN is left out."""
    steps, values = history.steps[~np.isnan(values)], values[~np.isnan(values)]
    window, sample = max(len(values) // 25, 10), slice(None, None, len(values) // _MAX_POINTS + 1)
    steps, means = steps[sample], compute_moving_average(values, window)[sample]
    axes.plot(steps, values[sample], ".", color="tab:blue", alpha=0.3, markersize=4, label="training episode")
    if len(values) > _MIN_TRIMMED_EPISODES:  # a few exploratory outliers would flatten the curves
        axes.dataLim.intervaly = np.quantile(values, _VISIBLE_QUANTILES)
    axes.plot(steps, means, color="navy", label=f"{window:,}-episode mean")


def _plot_standard_errors(axes: Axes, evaluations: Sequence[EvaluationRecord]) -> None:
    """Add error bars, since periodic evaluations have few episodes, and other seeds than the final evaluation."""
    steps, means, errors = np.array([(item.steps, item.mean, item.estimate.standard_error) for item in evaluations]).T
    counts = sorted({item.episodes for item in evaluations})
    sizes = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    label = f"greedy evaluation: standard error of {sizes} episodes"
    axes.vlines(steps, means - errors, means + errors, color="tab:orange", alpha=0.5, label=label)


def _plot_final_values(axes: Axes, final: Evaluation, saved_step: int, key: str | None = None) -> None:
    """Mark the final evaluation's mean of the metric `key`, or else of the return, with a line for each rule."""
    mean, *rule_means = ((result.metrics[key] if key else result).mean for result in (final, *final.named_baselines))
    axes.plot(saved_step, mean, "*", color="black", markersize=12, label="saved policy, final evaluation")
    for index, (rule, rule_mean) in enumerate(zip(final.named_baselines, rule_means, strict=True)):
        axes.axhline(rule_mean, color=f"C{2 + index}", linestyle="--", label=f"baseline {rule.name}")


def _plot_evaluation_values(axes: Axes, history: History, means: list[float]) -> None:
    if means:
        steps = [evaluation.steps for evaluation in history.evaluations]
        axes.plot(steps, means, "o-", color="tab:orange", markersize=4, label="greedy evaluation")
