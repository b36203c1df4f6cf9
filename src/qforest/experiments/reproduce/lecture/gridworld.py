"""Trace and draw the paths of greedy policies in a deterministic gridworld."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from qforest._core.arrays import Floats
from qforest.tabular.grid import parse_grid
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.planning import solve

type PathCounts = collections.Counter[tuple[Any, ...]]  # a path is its (row, column) cells, from start to goal


def count_greedy_paths(mdp: FiniteMDP, drawing: str, q_tables: Iterable[Floats]) -> PathCounts:
    """Count the greedy path of each Q-table, leaving out those that cycle or that terminate away from the goal."""
    goal = (parse_grid(drawing) == "G").argmax()
    paths: PathCounts = collections.Counter()
    for q in q_tables:
        states = [int(mdp.start.argmax())]
        while not mdp.terminal[states[-1]] and len(states) <= len(mdp.states):
            pair = states[-1] * len(mdp.actions) + q[states[-1]].argmax()
            states.append(int(mdp.outcomes.next_state[mdp.offsets[pair]]))
        if states[-1] == goal:
            paths[tuple(mdp.states.names[state] for state in states)] += 1
    return paths


def format_optimal_count(mdp: FiniteMDP, paths: PathCounts, run_count: int) -> str:
    """Return "k of n", where k counts the paths that are optimal in `mdp`, which has a reward of −1 per step."""
    optimal_steps = -round(solve(mdp).start_value)
    return f"{sum(count for path, count in paths.items() if len(path) - 1 == optimal_steps)} of {run_count}"


def draw_grid(axes: Axes, drawing: str, title: str, wind: Sequence[int] | None = None) -> None:
    """Draw the cells, with the cliff in gray, the start and goal labeled, and any `wind` below each column."""
    grid, colormap = parse_grid(drawing), ListedColormap(["white", "#d5d9df"])
    height, width = grid.shape
    axes.pcolormesh(range(width), range(height), grid == "C", cmap=colormap, vmin=0, vmax=1, ec="#c4c9d1", lw=0.5)
    for row, column in np.argwhere(np.isin(grid, ["S", "G"])):
        axes.text(column - 0.42, row + 0.42, grid[row, column], weight="bold")
    axes.set(title=title, aspect="equal", ylim=(height - 0.5, -0.5), yticks=[], xticks=[])
    if wind:
        axes.set_xticks(range(width), map(str, wind))
        axes.tick_params(length=0)
        axes.set_xlabel("upward wind")


def draw_modal_path(axes: Axes, paths: PathCounts, name: str, offset: float = 0, **style: Any) -> None:
    """Draw the most frequent path, shifted by `offset` cells so that overlapping paths stay visible."""
    if not paths:
        axes.plot([], [], " ", label=f"{name}: no path reaches the goal")
        return
    rows, columns = np.transpose(paths.most_common(1)[0][0]) + offset
    axes.plot(columns, rows, label=f"{name}: {len(rows) - 1} steps", **style)
