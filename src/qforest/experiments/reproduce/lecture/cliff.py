"""Cliff walking (Sutton and Barto, example 6.6): on-policy SARSA against off-policy Q-learning, and ε decay."""

from typing import Any

from qforest.experiments.reproduce.lecture import gridworld
from qforest.experiments.reproduce.lecture.plotting import format_run_count, make_figure, plot_by_episode, style_axes
from qforest.experiments.reproduce.lecture.styles import BLUE, EXACT_STYLE, GREEN, Q_LEARNING, RED, SARSA
from qforest.reporting.curves import compute_moving_average
from qforest.reporting.page import Plot, ReportTable, Section
from qforest.tabular.learner import Method
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.planning import solve
from qforest.tabular.policies import greedy_over_q
from qforest.tabular.policy_evaluation import start_value
from qforest.tabular.problems import CLIFF_GRID, cliff_walking
from qforest.tabular.runs import TabularRuns, repeat

N_RUNS, N_EPISODES, ALPHA, EPSILON = 100, 500, 0.5, 0.1
FINAL_EPISODES, SMOOTHING_WINDOW = 100, 10
VARIANTS = {"lecture": "A fall terminates the episode (lecture)", "book": "A fall leads to the start (book)"}

DECAY_EPISODES = 3_000
HARMONIC_DECAY = {"epsilon": 0, "epsilon_start": 1, "epsilon_episodes": 1}
SCHEDULES: dict[str, tuple[dict[str, Any], str]] = {
    "ε = 0.1, α = 0.5": ({"epsilon": EPSILON, "alpha": ALPHA}, BLUE),
    "ε = 1/k, α = 0.5": (HARMONIC_DECAY | {"alpha": ALPHA}, RED),
    "ε = 1/k, α = 0.05": (HARMONIC_DECAY | {"alpha": 0.05}, GREEN),
}


def run_cliff_walking(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report the learning curves and greedy paths of SARSA and Q-learning, beside the exact returns."""
    curve_figure, curve_panels = make_figure(2, sharey=True)
    path_figure, path_panels = make_figure(2, height=2.7)
    rows = []
    for (variant, title), curve_axes, path_axes in zip(VARIANTS.items(), curve_panels, path_panels, strict=True):
        mdp = cliff_walking(fall_ends=variant == "lecture")
        gridworld.draw_grid(path_axes, CLIFF_GRID, title)
        for (name, method, color), offset, exact_label, exact_return in (
            (SARSA, -0.08, "best ε-greedy policy", solve(mdp, epsilon=EPSILON).start_value),
            (Q_LEARNING, 0.08, "ε-greedy on Q*", start_value(mdp, greedy_over_q(mdp, solve(mdp).q, EPSILON))),
        ):
            runs = repeat(method, mdp, runs=run_count, episodes=N_EPISODES, seed=seed, alpha=ALPHA, epsilon=EPSILON)
            final_return, optimal_count = _plot_runs(runs, mdp, curve_axes, path_axes, name, color, offset)
            label = f"{exact_label}, exact: {exact_return:.1f}"
            curve_axes.axhline(exact_return, **EXACT_STYLE, label=label).set_color(color)
            rows.append([f"{name}, {variant}", final_return, f"{exact_return:.1f}", optimal_count])
        style_axes(curve_axes, "lower right", title=title, xlabel="episodes", ylabel="episode return", ylim=(-100, -10))
        path_axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False, fontsize=9)

    summary = (
        f"Each step has reward −1, and a fall −100. Both methods use α = {ALPHA} and ε = {EPSILON}. Q-learning learns "
        "the shortest path, along the edge, where its exploratory actions cause falls. SARSA's values include that "
        "exploration, so it learns a safer path."
    )
    curve_caption = f"Example 6.6. Means of {format_run_count(run_count)}, smoothed over {SMOOTHING_WINDOW} episodes."
    path_caption = f"The most frequent greedy path after {N_EPISODES} episodes. The cliff is gray."
    plots = Plot("cliff-walking", curve_figure, curve_caption), Plot("cliff-walking-routes", path_figure, path_caption)
    table = ReportTable(["method", f"return, last {FINAL_EPISODES} episodes", "exact", "optimal greedy paths"], rows)
    return [Section("Cliff walking: on-policy against off-policy", [summary, *plots, table])]


def run_epsilon_decay(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report SARSA's learning curve and greedy path under each of the SCHEDULES."""
    mdp = cliff_walking()
    optimal_return = solve(mdp).start_value
    figure, (curve_axes, path_axes) = make_figure(2)
    gridworld.draw_grid(path_axes, CLIFF_GRID, "The most frequent greedy path")
    rows = []
    for (name, (settings, color)), offset in zip(SCHEDULES.items(), (-0.15, 0, 0.15), strict=True):
        runs = repeat(Method.SARSA, mdp, runs=run_count, episodes=DECAY_EPISODES, seed=seed, **settings)
        rows.append([name, *_plot_runs(runs, mdp, curve_axes, path_axes, name, color, offset)])
    curve_axes.axhline(optimal_return, label=f"optimal, exact: {optimal_return:g}", **EXACT_STYLE)
    style_axes(curve_axes, "lower right", xlabel="episodes", ylabel="episode return", ylim=(-50, -10))
    path_axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False, fontsize=9)

    summary = (
        "As ε decays to 0, the policy that SARSA evaluates becomes the greedy one, and the edge becomes safe. The "
        "slide says to decay it carefully. With a large α, one early fall lowers the value of the edge, and too little "
        "exploration remains to correct it. With a small α, the optimistic initial values of 0 keep every path "
        "explored until falls have become rare."
    )
    caption = f"SARSA on the lecture's cliff, where k counts episodes. Means of {format_run_count(run_count)}."
    table = ReportTable(["schedule", f"return, last {FINAL_EPISODES} episodes", "optimal greedy paths"], rows)
    return [Section("SARSA with a decaying ε", [summary, Plot("cliff-decay", figure, caption), table])]


def _plot_runs(
    runs: TabularRuns, mdp: FiniteMDP, curve_axes: Any, path_axes: Any, name: str, color: str, offset: float
) -> tuple[str, str]:
    """Draw the learning curve and the modal greedy path. Return the final return and the optimal count, as text."""
    returns, paths = runs.returns.mean(axis=0), gridworld.count_greedy_paths(mdp, CLIFF_GRID, runs.tables[:, -1])
    plot_by_episode(curve_axes, compute_moving_average(returns, SMOOTHING_WINDOW), color=color, lw=1.2, label=name)
    gridworld.draw_modal_path(path_axes, paths, name, offset, color=color)
    return f"{returns[-FINAL_EPISODES:].mean():.1f}", gridworld.format_optimal_count(mdp, paths, len(runs.returns))
