"""Kernels for greedy and uniformly random action selection under an action mask."""

import numpy as np

from qforest._core.arrays import Flags, Floats, Record
from qforest._core.jit import inline, noinline
from qforest._core.rng import sample_gumbel, sample_integer, sample_uniform

INVALID = -1  # returned by a kernel that rejects its input, with its state unchanged


@inline
def count_allowed_actions(allowed: Flags) -> int:
    count = 0
    for action in range(len(allowed)):
        count += allowed[action]
    return count


@inline
def mask_prefix_levels(allowed: Flags, allowed_levels: Flags) -> None:
    """Allow each level that has an allowed action in its part of `allowed`, the joint actions with one prefix."""
    stride = len(allowed) // len(allowed_levels)
    for level in range(len(allowed_levels)):
        action, stop = level * stride, (level + 1) * stride
        while action < stop and not allowed[action]:
            action += 1
        allowed_levels[level] = action < stop


@inline
def get_max_allowed_value(values: Floats, allowed: Flags) -> float:
    """Return the maximum of `values` over the allowed actions, or minus infinity if there is none."""
    max_value = -np.inf
    for action in range(len(allowed)):
        value = values[action]  # an unconditional load, so that the loop has no branch
        max_value = max(max_value, value if allowed[action] else -np.inf)
    return max_value


@inline
def get_max_value(values: Floats) -> float:
    max_value = -np.inf
    for action in range(len(values)):
        max_value = max(max_value, values[action])
    return max_value


@inline
def select_greedy_action(values: Floats, allowed: Flags) -> int:
    """Return the argmax over the allowed actions, with ties to the lowest index, or INVALID if none is allowed."""
    greedy = INVALID
    for action in range(len(allowed)):
        if allowed[action] and (greedy == INVALID or values[action] > values[greedy]):
            greedy = action
    return greedy


@inline
def sample_allowed_action(stream: Record, allowed: Flags) -> int:
    """Return a uniformly random allowed action, or INVALID if none is allowed."""
    skip_count = sample_integer(stream, count_allowed_actions(allowed))
    for action in range(len(allowed)):
        skip_count -= allowed[action]
        if skip_count < 0:
            return action
    return INVALID


@noinline
def sample_softmax_action(stream: Record, values: Floats, allowed: Flags, temperature: float) -> int:
    """Return an allowed action with probability proportional to exp(value / `temperature`), by the Gumbel-max trick."""
    selected, max_key = INVALID, -np.inf
    for action in range(len(allowed)):
        key = values[action] + temperature * sample_gumbel(stream)
        if allowed[action] and (selected == INVALID or key > max_key):
            selected, max_key = action, key
    return selected


@inline
def sample_greedy_action(stream: Record, values: Floats, allowed: Flags) -> int:
    """Return the argmax over the allowed actions, with ties broken uniformly. Only a tie advances `stream`."""
    max_value, greedy, is_tied = -np.inf, INVALID, False
    for action in range(len(allowed)):  # branch-free, to avoid mispredictions
        value = values[action]
        value = value if allowed[action] else -np.inf
        greedy, is_tied = (action, False) if value > max_value else (greedy, is_tied | (value == max_value))
        max_value = value if value > max_value else max_value
    return _break_tie(stream, values, allowed) if is_tied else greedy


@noinline
def _break_tie(stream: Record, values: Floats, allowed: Flags) -> int:
    """Return one of the greedy actions, by reservoir sampling."""
    greedy, tie_count = select_greedy_action(values, allowed), 1
    for action in range(greedy + 1, len(allowed)):
        if allowed[action] and values[action] == values[greedy]:
            tie_count += 1
            if sample_uniform(stream) * tie_count < 1:
                greedy = action
    return greedy
