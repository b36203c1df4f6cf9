"""Maximization bias in Q-learning and Double Q-learning (Sutton and Barto, figure 6.5)."""

from qforest.experiments.reproduce.lecture.plotting import format_run_count, make_figure, plot_by_episode, style_axes
from qforest.experiments.reproduce.lecture.styles import DOUBLE_Q_LEARNING, EXACT_STYLE, Q_LEARNING
from qforest.reporting.page import Plot, ReportTable, Section
from qforest.tabular.planning import solve
from qforest.tabular.policies import greedy_over_q
from qforest.tabular.problems import maximisation_bias
from qforest.tabular.runs import repeat

N_RUNS, N_EPISODES, ALPHA, EPSILON = 10_000, 300, 0.1, 0.1


def run_maximization_bias(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report how often each method takes the suboptimal action, left, in state A."""
    mdp = maximisation_bias()
    optimal_rate = greedy_over_q(mdp, solve(mdp).q, EPSILON)[mdp.states.number("A"), mdp.actions.number("left")]
    figure, (axes,) = make_figure()
    rows = []
    for name, method, color in (Q_LEARNING, DOUBLE_Q_LEARNING):
        runs = repeat(method, mdp, runs=run_count, episodes=N_EPISODES, seed=seed, alpha=ALPHA, epsilon=EPSILON)
        left_rate = (runs.lengths == 2).mean(axis=0)  # an episode has a second step only after going left
        plot_by_episode(axes, 100 * left_rate, color=color, label=name)
        rows.append([name, f"{left_rate.max():.1%}", left_rate.argmax() + 1, f"{left_rate[-10:].mean():.1%}"])
    axes.axhline(100 * optimal_rate, label=f"optimal with ε = {EPSILON}, exact: {optimal_rate:.0%}", **EXACT_STYLE)
    style_axes(axes, "upper right", xlabel="episodes", ylabel="left from A, %", ylim=(0, 100))
    summary = (
        "From A, right terminates with reward 0. Left leads to B, whose ten actions each terminate with a reward from "
        "N(−0.1, 1), so left is suboptimal. But the maximum of ten noisy estimates is likely to be positive, and "
        "Q-learning uses it as the value of B. In Double Q-learning, one table selects the action and the other "
        "evaluates it."
    )
    plot = Plot("maximisation-bias", figure, f"Figure 6.5. Means of {format_run_count(run_count)}, with α = {ALPHA}.")
    table = ReportTable(["left from A", "maximum", "at episode", "last 10 episodes"], rows)
    return [Section("Maximization bias and Double Q-learning", [summary, plot, table])]
