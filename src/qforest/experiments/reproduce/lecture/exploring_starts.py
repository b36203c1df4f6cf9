"""Blackjack by Monte Carlo control with exploring starts (Sutton and Barto, example 5.3)."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from qforest._core.arrays import Ints
from qforest.experiments.reproduce.lecture.plotting import format_run_count, make_figure
from qforest.reporting.page import Plot, ReportTable, Section
from qforest.tabular.blackjack import OBSERVATION_SHAPE
from qforest.tabular.learner import Method
from qforest.tabular.mdp import Blackjack
from qforest.tabular.planning import solve
from qforest.tabular.policy_evaluation import start_value
from qforest.tabular.runs import repeat

N_EPISODES = 500_000
ACTION_COLORS = {"stick": "#bcd8ef", "hit": "#f3c98b"}


def run_exploring_starts(seed: int, run_count: int = 1) -> list[Section]:
    """Report the learned policy and its exact value, beside the optimal policy."""
    mdp = Blackjack()
    solution = solve(mdp)
    runs = repeat(Method.EXPLORING_STARTS, mdp, runs=run_count, episodes=N_EPISODES, seed=seed)
    policies = runs.tables[:, -1].argmax(axis=2)
    optimal_policy, is_decision = solution.actions[: policies.shape[1]], ~mdp.terminal[: policies.shape[1]]

    figure, panels = make_figure(4, height=3.9)
    for usable_ace, label, (left, right) in ((1, "usable ace", panels[:2]), (0, "no usable ace", panels[2:])):
        learned, optimal = np.reshape([policies[0], optimal_policy], (2, *OBSERVATION_SHAPE))[..., usable_ace]
        _draw_policy(left, learned, optimal, 11 + usable_ace, f"Learned, {label}")
        _draw_policy(right, optimal, optimal, 11 + usable_ace, f"Optimal, {label}")
    panels[0].set_ylabel("player's total")
    patches = [Patch(color=color, label=action) for action, color in ACTION_COLORS.items()]
    figure.legend(handles=[*patches, panels[0].lines[0]], loc="outside lower center", ncols=3, frameon=False)

    value = np.mean([start_value(mdp, policy[mdp.observation_indices]) for policy in policies])
    match_count = (policies == optimal_policy)[:, is_decision].sum(axis=1).mean()
    rows = [
        ["learned", f"{value:.6f}", f"{match_count:g} of {is_decision.sum()}"],
        ["optimal", f"{solution.start_value:.6f}", ""],
        ["uniformly random", f"{start_value(mdp):.6f}", ""],
    ]
    summary = (
        f"Each of {N_EPISODES:,} episodes starts from a random state with a random action, and is greedy after that. "
        "Suboptimal actions remain where the action gap is small, which is also where they cost least."
    )
    plot = Plot("exploring-starts", figure, "Figure 5.2, from one run, beside the optimal policy from planning.")
    table = ReportTable(["policy", "exact value", "optimal actions"], rows, f"From {format_run_count(run_count)}.")
    return [Section("Blackjack with exploring starts", [summary, plot, table])]


def _draw_policy(axes: Axes, actions: Ints, optimal_actions: Ints, min_total: int, title: str) -> None:
    """Draw `actions`, and mark where they differ from `optimal_actions`. Both are [player's total, dealer's card]."""
    totals, cards = np.arange(min_total, 22), np.arange(1, 11)
    region, colormap = np.ix_(totals, cards), ListedColormap(list(ACTION_COLORS.values()))
    axes.pcolormesh(cards, totals, actions[region], cmap=colormap, vmin=0, vmax=1, ec="white", lw=0.5)
    rows, columns = (actions != optimal_actions)[region].nonzero()
    axes.plot(cards[columns], totals[rows], "x", color="black", label="not optimal")
    axes.set_xticks(cards, ["A", *map(str, cards[1:])])
    axes.set(title=title, yticks=totals, xlabel="dealer's card")
    axes.tick_params(length=0)
