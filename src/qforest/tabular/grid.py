"""Build the transition model of a gridworld from a text map."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.tabular.outcomes import Labels, ModelArguments, Outcomes, validate_fraction

# Each move is (row offset, column offset). Row 0 is at the top.
_ROOK_MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_KING_MOVES = _ROOK_MOVES | {"up-right": (-1, 1), "down-right": (1, 1), "down-left": (1, -1), "up-left": (-1, -1)}
_MOVE_SETS = {"rook": _ROOK_MOVES, "king": _KING_MOVES, "king-or-stay": _KING_MOVES | {"stay": (0, 0)}}

_START, _WALL, _FLOOR = "S#."


def build_grid_model(
    drawing: str,
    rewards: Mapping[str, float],
    step_reward: float,
    terminal: str,
    restart: str,
    moves: str,
    slip: float,
    wind: Sequence[int] | None,
    gusts: bool,
) -> ModelArguments:
    """Return the arguments of `TransitionModel` for those of `FiniteMDP.from_grid`."""
    if moves not in _MOVE_SETS:
        raise make_unknown_name_error("set of moves", moves, _MOVE_SETS)
    validate_fraction("slip", slip)
    if not all(isinstance(reward, numbers.Real) for reward in (step_reward, *rewards.values())):
        raise QForestError(f"step_reward and the values of rewards must be numbers, got {step_reward!r} and {rewards}.")
    grid = parse_grid(drawing, {_START, _WALL, _FLOOR, *rewards, *terminal, *restart})
    (height, width), symbols, move_set = grid.shape, grid.ravel(), _MOVE_SETS[moves]
    states, starts = np.arange(grid.size), np.flatnonzero(symbols == _START)
    rows, columns = np.divmod(states, width)
    column_winds = np.zeros(width, int) if wind is None else np.asarray(wind)
    if column_winds.shape != (width,) or column_winds.dtype.kind != "i":
        raise QForestError(f"wind must be an integer for each of the {width} columns, got {wind!r}.")
    winds = column_winds[columns]
    entry_rewards = np.array([rewards.get(symbol, step_reward) for symbol in symbols.tolist()], np.float64)
    is_restart = np.isin(symbols, list(restart))

    blocks = []  # each holds the first four columns of Outcomes
    for action, (down, right) in enumerate(move_set.values()):
        branches = [(1 - slip, down, right)] + [(slip / 2, right, -down), (slip / 2, -right, down)] * bool(slip)
        pairs = states * len(move_set) + action
        for (probability, row_step, column_step), gust in itertools.product(branches, (-1, 0, 1) if gusts else (0,)):
            probability /= 3 if gusts else 1
            next_rows = (rows + row_step - winds - gust * (winds != 0)).clip(0, height - 1)
            next_states = next_rows * width + (columns + column_step).clip(0, width - 1)
            next_states = np.where(symbols[next_states] == _WALL, states, next_states)
            move_rewards, restarts = entry_rewards[next_states], is_restart[next_states]
            for block in (
                (pairs[~restarts], probability, next_states[~restarts], move_rewards[~restarts]),
                (pairs[restarts, None], probability / len(starts), starts, move_rewards[restarts, None]),
            ):
                blocks.append(map(np.ravel, np.broadcast_arrays(*block)))

    cells = list(np.ndindex(grid.shape))
    # The agent never acts from a wall or a restart cell, so these count as terminal states too.
    terminal_cells = list(itertools.compress(cells, np.isin(symbols, [_WALL, *terminal, *restart])))
    outcomes = Outcomes(*map(np.concatenate, zip(*blocks, strict=True)))
    start = (symbols == _START) / len(starts)
    return outcomes, Labels("state", cells), Labels("action", list(move_set)), start, terminal_cells


def parse_grid(drawing: str, known_symbols: set[str] | None = None) -> Any:
    """Return `drawing` as a matrix of characters. Spaces and blank lines are ignored."""
    if not isinstance(drawing, str):
        raise QForestError(f"drawing must be one string with a line for each row, got a {type(drawing).__name__}.")
    lines = [symbols for line in drawing.splitlines() if (symbols := "".join(line.split()))]
    for row, line in enumerate(lines):
        if len(line) != len(lines[0]):
            raise QForestError(f"Row {row} of the grid must have {len(lines[0])} cells like row 0, got {len(line)}.")
        if known_symbols and (unknown_symbols := set(line) - known_symbols):
            raise QForestError(
                f"Row {row} of the grid has the undefined symbol {min(unknown_symbols)!r}. Define it in rewards=, "
                "terminal= or restart=."
            )
    if not any(_START in line for line in lines):
        raise QForestError(f"The grid has no start. Mark one or more cells with {_START}.")
    return np.array(list(map(list, lines)))
