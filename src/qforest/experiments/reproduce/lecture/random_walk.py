"""Monte Carlo against TD(0) prediction on the random walk (Sutton and Barto, example 6.2, exercises 6.3 to 6.6)."""

from typing import Any

import numpy as np

from qforest._core.arrays import Floats
from qforest.experiments.reproduce.lecture.plotting import format_run_count, make_figure, style_axes
from qforest.experiments.reproduce.lecture.styles import AMBER, BLUE, EXACT_STYLE, GREEN, RED
from qforest.reporting.page import Plot, ReportTable, Section
from qforest.tabular.learner import Method
from qforest.tabular.policy_evaluation import evaluate_v
from qforest.tabular.problems import random_walk
from qforest.tabular.runs import repeat

N_RUNS, N_EPISODES = 100, 100
TD, MC = Method.TD_PREDICTION, Method.MONTE_CARLO_PREDICTION
# (label, method, color, the step sizes in the book's figure)
METHODS = ("TD", TD, BLUE, (0.05, 0.1, 0.15)), ("MC", MC, RED, (0.01, 0.02, 0.03, 0.04))

STATES = list("ABCDE")
MDP = random_walk()


def compute_true_values(method: str | None = None) -> Floats:
    return evaluate_v(MDP, method=method)[: len(STATES)]


def estimate_values(method: Method, run_count: int, seed: int, snapshot_every: int | None = 1, **kwargs: Any) -> Floats:
    """Return V [run, snapshot, state]. As in the book, it starts at 0.5 and Monte Carlo is every-visit by default."""
    kwargs = {"episodes": N_EPISODES, "initial_value": 0.5} | ({"first_visit": False} if method == MC else {}) | kwargs
    runs = repeat(method, MDP, runs=run_count, seed=seed, snapshot_every=snapshot_every, **kwargs)
    return runs.tables[:, :, : len(STATES), 0]


def _compute_rms_error(method: Method, run_count: int, seed: int, **options: Any) -> Floats:
    """Return the RMS error over the states at each snapshot, averaged over the runs."""
    errors = estimate_values(method, run_count, seed, **options) - compute_true_values()
    return np.sqrt((errors**2).mean(axis=2)).mean(axis=0)


def _find_left_exit_run(seed: int) -> Floats:
    """Return V [episode, state] of a TD run whose first episode exits on the left, as in the book. Half of all do."""
    values = estimate_values(TD, 40, seed, alpha=0.1)
    return values[values[:, 1, 0].argmin()]  # only such an episode lowers V(A)


def run_random_walk(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report the estimates of one TD(0) run, and the RMS error of both methods for the book's step sizes."""
    figure, (left, right) = make_figure(2)
    values = _find_left_exit_run(seed)
    for episode_count, color in ((0, "gray"), (1, AMBER), (10, GREEN), (100, BLUE)):
        left.plot(STATES, values[episode_count], "o-", color=color, markersize=4, label=f"after {episode_count}")
    left.plot(STATES, compute_true_values(), label="true values", **EXACT_STYLE)
    style_axes(left, "upper left", title="TD(0) with α = 0.1, by episodes", xlabel="state", ylabel="estimated value")

    rows = []
    for name, method, color, alphas in METHODS:
        for alpha, line_style in zip(alphas, ("-", "--", ":", "-."), strict=False):
            errors, label = _compute_rms_error(method, run_count, seed, alpha=alpha), f"{name}, α = {alpha}"
            right.plot(errors, line_style, color=color, linewidth=1.3, label=label)
            rows.append([label, *(f"{error:.3f}" for error in errors[[10, 25, 50, 100]])])
    title = f"Mean of {format_run_count(run_count)}"
    style_axes(right, "upper right", title=title, xlabel="episodes", ylabel="RMS error", ylim=(0, 0.25))
    summary = (
        "A walk starts at C, in a row of states A to E, and steps left or right at random. The right exit has "
        "reward 1, so the value of a state is the probability of that exit."
    )
    plot = Plot("random-walk", figure, "Example 6.2. Left: one run's estimates. Right: the error over the five states.")
    table = ReportTable(["RMS error after", "10 episodes", "25", "50", "100"], rows)
    return [Section("The random walk: Monte Carlo against TD(0)", [summary, plot, table])]


def run_exercises(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Answer each of exercises 6.3 to 6.6 with an experiment."""
    return [
        _explain_first_update(seed),
        _sweep_step_sizes(seed, run_count),
        _compare_initial_values(seed, run_count),
        _compare_solution_methods(seed),
    ]


def _explain_first_update(seed: int) -> Section:
    before, after = _find_left_exit_run(seed)[:2]
    rows = [[name, *(f"{value:.2f}" for value in values)] for name, values in (("before", before), ("after", after))]
    answer = (
        "The first episode terminated on the left. Every other step led from one estimate of 0.5 to another with no "
        "reward, so its TD error was 0. Only the step out of A had a TD error, 0 + 0 − 0.5, and so V(A) changed by "
        f"α times that, {after[0] - before[0]:.2f}."
    )
    return Section("Exercise 6.3: why did only V(A) change?", [answer, ReportTable(["first episode", *STATES], rows)])


def _sweep_step_sizes(seed: int, run_count: int) -> Section:
    alphas = 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5
    figure, panels = make_figure(2, sharey=True)
    episode_counts, rows, min_errors = (20, 100), [], {}
    for name, method, color, book_alphas in METHODS:
        errors = np.array(
            [_compute_rms_error(method, run_count, seed, alpha=alpha, snapshot_every=20) for alpha in alphas]
        )
        sample_average_errors = _compute_rms_error(method, run_count, seed, alpha_power=1, snapshot_every=20)
        for axes, count in zip(panels, episode_counts, strict=True):
            curve, sample_average_error = errors[:, count // 20], sample_average_errors[count // 20]
            axes.plot(alphas, curve, "o-", color=color, markersize=4, label=name)
            axes.axhline(sample_average_error, color=color, linestyle=":", label=f"{name}, α = 1/N(s)")
            min_errors[name, count] = curve.min()
            row_errors = curve.min(), curve[np.isin(alphas, book_alphas)].min(), sample_average_error
            rows.append([f"{name} after {count}", alphas[curve.argmin()], *(f"{error:.3f}" for error in row_errors)])
    for axes, count in zip(panels, episode_counts, strict=True):
        style_axes(axes, "upper left", title=f"After {count} episodes", xlabel="α", ylabel="RMS error", xscale="log")
        axes.set_xticks(alphas[1::2], map(str, alphas[1::2]))
    answer = (
        "A small α converges slowly and a large one leaves high variance, so each method has a best α, which decreases "
        "with the number of episodes. The table compares the best over a hundredfold range with the best in the book. "
        "The slide also asks about α = 1/N(s). That makes Monte Carlo a sample average, but it makes TD give its "
        "early, biased targets as much weight as its later ones."
    )
    early, late = ("TD" if min_errors["TD", count] <= min_errors["MC", count] else "MC" for count in episode_counts)
    conclusion = f"With each at its best α, {early} has the lower error after 20 episodes, and {late} after 100."
    table = ReportTable(["episodes", "best α", "its error", "error at the book's best α", "error at 1/N(s)"], rows)
    plot = Plot("exercise-6.4", figure, f"RMS error by step size, over {format_run_count(run_count)}.")
    return Section("Exercise 6.4: would other step sizes change the conclusion?", [answer, plot, table, conclusion])


def _compare_initial_values(seed: int, run_count: int) -> Section:
    stride, alpha = 3, 0.15
    figure, (axes,) = make_figure()
    rows = []
    for value, color in ((0.5, BLUE), (0.0, AMBER), (1.0, GREEN)):
        errors = _compute_rms_error(
            TD, run_count, seed, episodes=300, snapshot_every=stride, alpha=alpha, initial_value=value
        )
        axes.plot(np.arange(len(errors)) * stride, errors, color=color, label=f"from {value}")
        final_error = errors[-100 // stride :].mean()
        rows.append([value, f"{errors.min():.3f}", errors.argmin() * stride, f"{final_error:.3f}"])
    style_axes(axes, "upper right", title=f"TD(0), α = {alpha}", xlabel="episodes", ylabel="RMS error", ylim=(0, 0.25))
    answer = (
        "With a constant α the estimates keep fluctuating, and the error converges to a level that depends on α alone. "
        "An initial value of 0.5 is exact for C and has no variance, so the bias can decay before the variance has "
        "grown, and the error dips below that level. From 0 or 1 the bias decays later, so the dip is an effect of the "
        "initialization."
    )
    table = ReportTable(["initial value", "minimum error", "at episode", "mean of the last 100 episodes"], rows)
    plot = Plot("exercise-6.5", figure, f"Three initial values, over {format_run_count(run_count)}.")
    return Section("Exercise 6.5: why does TD's error go down and then up?", [answer, plot, table])


def _compare_solution_methods(seed: int) -> Section:
    sample_means = estimate_values(MC, 1, seed, snapshot_every=None, episodes=100_000, first_visit=True)[0, -1]
    solutions = {
        "solve the five Bellman equations": compute_true_values("linear"),
        "iterate them": compute_true_values("iterative"),
        "interpolate linearly": np.linspace(0, 1, len(STATES) + 2)[1:-1],
        "average 100,000 episodes": sample_means,
    }
    answer = (
        "Each value is the mean of its two neighbors, with 0 and 1 at the ends. Those five equations can be solved or "
        "iterated. They also imply that the values are linear in the position, which needs no computer and is the most "
        "likely source of the book's fractions. Monte Carlo estimates only approximate them."
    )
    rows = [[name, *(f"{value:.6f}" for value in values)] for name, values in solutions.items()]
    table = ReportTable(["method", *STATES], rows)
    return Section("Exercise 6.6: where do the true values come from?", [answer, table])
