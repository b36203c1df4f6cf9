"""Off-policy Q-learning against on-policy SARSA (Sutton and Barto, exercises 6.11 and 6.12)."""

from typing import Any

import numpy as np

from qforest.agents.tabular import QLearning, Sarsa
from qforest.experiments.reproduce.lecture.plotting import format_run_count, make_figure, style_axes
from qforest.experiments.reproduce.lecture.styles import Q_LEARNING, SARSA
from qforest.reporting.page import Plot, ReportTable, Section
from qforest.tabular import problems
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.planning import solve
from qforest.tabular.policy_evaluation import evaluate_q
from qforest.tabular.runs import repeat

N_RUNS, N_EPISODES, INTERVAL = 100, 20_000, 200  # INTERVAL: episodes between snapshots
SMALL_CLIFF_GRID = """
    . . . .
    . . . .
    S C C G
"""
SELF_LOOP_TRANSITIONS = [("start", "wait", 1, "start", -1), ("start", "leave", 1, "end", -1)]


def run_random_behavior(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report the distance of each method's table from Q* and from the Q of the uniform random behavior policy."""
    mdp = FiniteMDP.from_grid(SMALL_CLIFF_GRID, rewards={"C": -100}, terminal="CG")
    targets = {"Q*": solve(mdp).q, "Q of the random policy": evaluate_q(mdp)}
    figure, panels = make_figure(2, sharey=True)
    rows = []
    for name, method, color in (Q_LEARNING, SARSA):
        tables = repeat(
            method, mdp, runs=run_count, episodes=N_EPISODES, seed=seed, snapshot_every=INTERVAL, epsilon=1
        ).tables
        rows.append([name])
        for axes, target in zip(panels, targets.values(), strict=True):
            distance = np.sqrt(((tables - target)[:, :, mdp.allowed] ** 2).mean(axis=2)).mean(axis=0)
            axes.plot(range(0, N_EPISODES + 1, INTERVAL), distance, color=color, label=name)
            rows[-1].append(f"{distance[-1]:.3f}")
    for axes, name in zip(panels, targets, strict=True):
        style_axes(axes, "center right", title=f"Distance from {name}", xlabel="episodes", ylabel="RMS difference")
    answer = (
        "Its target uses the maximum next action value, whichever action is taken next. So its target policy is greedy "
        "and differs from its behavior policy. SARSA's target uses the action that is taken next, so it evaluates its "
        "behavior policy. Here both act uniformly at random, on a cliff of 3 rows by 4 columns."
    )
    plot = Plot("exercise-6.11", figure, f"Both targets are exact. Means of {format_run_count(run_count)}.")
    table = ReportTable(["final distance from", *targets], rows)
    return [Section("Exercise 6.11: why is Q-learning off-policy?", [answer, plot, table])]


def run_greedy_behavior(seed: int, run_count: int = N_RUNS) -> list[Section]:
    """Report in which MDPs greedy Q-learning and greedy SARSA produce identical runs from the same seed."""
    mdps = {
        "maximization bias": problems.maximisation_bias(),
        "random walk, with a choice of direction": problems.random_walk(),
        "cliff walking": problems.cliff_walking(),
        "windy gridworld": problems.windy_gridworld(),
    }
    rows = []
    for name, mdp in mdps.items():
        first, second = (
            repeat(method, mdp, runs=run_count, episodes=100, seed=seed, alpha=0.5, epsilon=0)
            for _, method, _ in (Q_LEARNING, SARSA)
        )
        is_self_loop = (mdp.outcomes.pair // len(mdp.actions) == mdp.outcomes.next_state) & ~mdp.outcomes.terminated
        is_same = (first.tables == second.tables).all(axis=(1, 2, 3)) & (first.lengths == second.lengths).all(axis=1)
        rows.append([name, "yes" if is_self_loop.any() else "no", f"{is_same.sum()} of {run_count}"])
    answer = (
        "Not quite. They have the same target, but SARSA selects its next action before the update and Q-learning "
        "after it. That matters on a self-loop, since the update may change the greedy action of the next state. In an "
        "MDP with no self-loop, the same random numbers give identical runs."
    )
    trace_rows = _trace_episode("Q-learning", QLearning) + _trace_episode("SARSA", Sarsa)
    caption = "One state, where both actions have reward −1 and only leave terminates. α = 0.5; Q starts at (0, −0.25)."
    trace = ReportTable(["method", "step", "action", "Q(wait) after it", "Q(leave)"], trace_rows, caption)
    table = ReportTable(["MDP", "has a self-loop", "identical runs"], rows, "100 greedy episodes, from the same seeds.")
    return [Section("Exercise 6.12: are greedy Q-learning and greedy SARSA the same?", [answer, trace, table])]


def _trace_episode(name: str, agent_type: type[QLearning | Sarsa]) -> list[list[Any]]:
    """Return a table row for each step of one greedy episode on SELF_LOOP_TRANSITIONS."""
    mdp = FiniteMDP.from_transitions(SELF_LOOP_TRANSITIONS, terminal=["end"])
    agent = agent_type(mdp, seed=0, gamma=1, alpha=0.5, epsilon=0)
    agent.act(0)
    agent.observe(1, -0.5, True, False, action=mdp.actions.number("leave"))  # sets Q(leave) to −0.25
    rows: list[list[Any]] = []
    (state, _), terminated = mdp.reset(seed=0), False
    while not terminated:
        action = agent.act(state)
        state, reward, terminated, truncated, _ = mdp.step(action)
        agent.observe(state, reward, terminated, truncated)
        rows.append([name, len(rows) + 1, mdp.actions.names[action], *(f"{q:.3f}" for q in agent.q[0])])
    return rows
