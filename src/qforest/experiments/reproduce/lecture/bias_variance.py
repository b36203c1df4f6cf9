"""The bias-variance trade-off on the random walk: Monte Carlo is unbiased, and TD(0) has lower variance."""

from typing import Any

import numpy as np

from qforest.experiments.reproduce.lecture.plotting import format_run_count, make_figure, style_axes
from qforest.experiments.reproduce.lecture.random_walk import MC, STATES, TD, compute_true_values, estimate_values
from qforest.experiments.reproduce.lecture.styles import AMBER, BLUE, EXACT_STYLE, RED
from qforest.reporting.page import Plot, ReportTable, Section
from qforest.tabular.learner import Method

N_RUNS, N_EPISODES, SNAPSHOT_INTERVAL = 1_000, 100, 4
VARIANTS: list[tuple[str, str, Method, dict[str, Any]]] = [
    ("MC, α = 1/N", RED, MC, {"first_visit": True}),
    ("MC, α = 0.1", AMBER, MC, {"first_visit": True, "alpha": 0.1}),
    ("TD, α = 0.1", BLUE, TD, {"alpha": 0.1}),
]


def run_bias_variance(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report the bias and standard deviation of the estimate of V(C) across runs, by episode."""
    state = STATES.index("C")
    true_value, episodes = compute_true_values()[state], np.arange(SNAPSHOT_INTERVAL, N_EPISODES + 1, SNAPSHOT_INTERVAL)
    figure, (left, right) = make_figure(2)
    rows = []
    for name, color, method, settings in VARIANTS:
        values = estimate_values(method, run_count, seed, SNAPSHOT_INTERVAL, initial_value=0, **settings)
        bias, std = values[:, 1:, state].mean(axis=0) - true_value, values[:, 1:, state].std(axis=0)
        left.plot(episodes, bias, color=color, label=name)
        right.plot(episodes, std, color=color, label=name)
        rows.append([name, *(f"{curve[episodes == count][0]:.3f}" for count in (20, 100) for curve in (bias, std))])
    left.axhline(0, label="MC, α = 1/N, exact", **EXACT_STYLE)
    right.plot(episodes, np.sqrt(true_value * (1 - true_value) / episodes), label="MC, α = 1/N, exact", **EXACT_STYLE)
    style_axes(left, "lower right", title="Bias", xlabel="episodes", ylabel="mean estimate − true value")
    style_axes(right, "upper right", title="Standard deviation", xlabel="episodes", ylabel="SD", ylim=(0, None))
    summary = (
        "Monte Carlo's target is the full return, which is unbiased but includes the randomness of every step. TD's "
        "target includes the randomness of one step, and the bias of the next state's estimate. All estimates start "
        "at 0 here, so that this bias is visible."
    )
    caption = f"The estimate of V(C) on the random walk, over {format_run_count(run_count)}. MC uses first visits."
    table = ReportTable(["method", "bias after 20 episodes", "SD after 20", "bias after 100", "SD after 100"], rows)
    return [Section("Bias and variance", [summary, Plot("bias-variance", figure, caption), table])]
