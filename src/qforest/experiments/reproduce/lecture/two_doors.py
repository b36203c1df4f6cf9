"""Exploration against exploitation: greedy and ε-greedy action selection on a two-armed bandit."""

import numpy as np

from qforest.experiments.reproduce.lecture.plotting import format_run_count, make_figure, plot_by_episode, style_axes
from qforest.experiments.reproduce.lecture.styles import BLUE, EXACT_STYLE, RED
from qforest.reporting.curves import compute_moving_average
from qforest.reporting.page import Plot, ReportTable, Section
from qforest.tabular.learner import Method
from qforest.tabular.planning import solve
from qforest.tabular.problems import DOOR_REWARDS, two_doors
from qforest.tabular.runs import repeat

N_RUNS, N_EPISODES, EPSILON = 2_000, 1_000, 0.1
FINAL_EPISODES, SMOOTHING_WINDOW = 100, 20

# (label, ε, the limiting probability of the left door, color). The first positive reward fixes the greedy action.
# Until then the estimates tie, so each episode fixes the left with probability 0.25, and the right with 0.5.
VARIANTS = ("greedy", 0.0, 0.25 / (0.25 + 0.5), RED), (f"ε = {EPSILON}", EPSILON, 1 - EPSILON / 2, BLUE)


def run_two_doors(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report the frequency of the optimal action and the mean reward by episode, beside their exact limits."""
    mdp = two_doors()
    left_value, right_value = solve(mdp).q[0]
    figure, (rate_axes, reward_axes) = make_figure(2)
    rows = []
    for name, epsilon, rate_limit, color in VARIANTS:
        returns = repeat(
            Method.Q_LEARNING, mdp, runs=run_count, episodes=N_EPISODES, seed=seed, epsilon=epsilon, alpha_power=1
        ).returns
        left_rates, rewards = np.isin(returns, DOOR_REWARDS["left"]).mean(axis=0), returns.mean(axis=0)
        reward_limit = rate_limit * left_value + (1 - rate_limit) * right_value
        for axes, curve, limit in (
            (rate_axes, 100 * left_rates, 100 * rate_limit),
            (reward_axes, compute_moving_average(rewards, SMOOTHING_WINDOW), reward_limit),
        ):
            plot_by_episode(axes, curve, color=color, linewidth=1, label=name)
            axes.axhline(limit, label="exact limits" if epsilon else None, **EXACT_STYLE)
        final_rate, final_reward = left_rates[-FINAL_EPISODES:].mean(), rewards[-FINAL_EPISODES:].mean()
        rows.append([name, f"{final_rate:.1%}", f"{rate_limit:.1%}", f"{final_reward:.3f}", f"{reward_limit:.3f}"])
    style_axes(rate_axes, "lower right", xlabel="episodes", ylabel="left door, %", ylim=(0, 100))
    style_axes(reward_axes, xlabel="episodes", ylabel=f"reward, mean of the last {SMOOTHING_WINDOW}")
    summary = (
        f"The left door's reward is 0 or 6 (mean {left_value:g}), and the right's 1, 2 or 3 (mean {right_value:g}). "
        "Each estimate is the sample average of the door's rewards. A greedy agent keeps the first door with a "
        "positive reward, and never explores the other."
    )
    plot = Plot("two-doors", figure, f"Means of {format_run_count(run_count)}.")
    table = ReportTable([f"last {FINAL_EPISODES} episodes", "left door", "exact limit", "reward", "exact limit"], rows)
    return [Section("Two doors: greedy against ε-greedy", [summary, plot, table])]
