"""Running statistics of rewards and episode lengths, from which ForestQ derives its discount and exploration."""

import math

import numpy as np

from qforest._core.arrays import Record
from qforest._core.jit import inline

REWARD_STATISTICS_DTYPE = np.dtype(
    [
        ("min_reward", np.float64),
        ("max_reward", np.float64),
        ("constant_reward_steps", np.int64),  # before the first termination or change in the reward
        ("unrewarded_step", np.int64),  # the end of the last episode that timed out with the lowest return, 0
        ("episode_steps", np.int64),  # of the current episode
        ("termination_count", np.int64),  # halved by each truncation
        ("mean_length", np.float64),  # a running mean over terminated episodes
        ("episode_return", np.float64),  # of the current episode
        ("best_return", np.float64),  # of the terminated episodes
        ("best_length", np.int64),  # of the shortest episode with that return
    ]
)

_LONG_HORIZON, _SHORT_HORIZON, _SHORT_HORIZON_STEPS = 100, 25, 50_000
_HORIZON_IN_EPISODES, _SPARSE_HORIZON_IN_EPISODES = 10, 2
_HORIZON_PER_TERMINATION = 5
_HORIZON_PER_STEP = 1 / 400
_WINDOW_EPISODES = 20


@inline
def update_reward_statistics(stats: Record, step_index: int, reward: float, terminated: bool, truncated: bool) -> None:
    """Add one transition to the statistics. `step_index` is the number of earlier transitions."""
    stats.min_reward = min(stats.min_reward, reward) if step_index else reward
    stats.max_reward = max(stats.max_reward, reward) if step_index else reward
    is_constant = stats.min_reward == stats.max_reward
    stats.constant_reward_steps += stats.constant_reward_steps == step_index and is_constant and not terminated
    stats.unrewarded_step *= reward >= 0  # where there are penalties, a return of 0 may be a success
    stats.episode_steps += 1
    stats.episode_return += reward
    if terminated:
        is_shorter_tie = stats.episode_return == stats.best_return and stats.episode_steps < stats.best_length
        if is_shorter_tie or stats.episode_return > stats.best_return or not stats.best_length:
            stats.best_return, stats.best_length = stats.episode_return, stats.episode_steps
        stats.termination_count += 1
        stats.mean_length += (stats.episode_steps - stats.mean_length) / min(stats.termination_count, _WINDOW_EPISODES)
    elif truncated:
        stats.termination_count //= 2
        if stats.episode_return == 0 == stats.min_reward:
            stats.unrewarded_step = step_index + 1
    if terminated or truncated:
        stats.episode_steps, stats.episode_return = 0, 0.0


@inline
def compute_adaptive_gamma(stats: Record, cursor: Record, is_continuous: bool) -> float:
    """Return a discount factor whose horizon 1 / (1 − γ) grows with the evidence that episodes terminate.

    The objective is the undiscounted return. The horizon covers the best episode as well as the mean one, or a discount
    that favors early termination would keep episodes short, which would in turn keep γ low. It is shorter once
    an episode has timed out unrewarded, because then only the discount favors progress over standing still.

    With continuous actions it grows with the step count instead. They allow a policy to stand still, which a long
    horizon would prefer to the risk of termination before the policy has learned to move.
    """
    episode_count = _SPARSE_HORIZON_IN_EPISODES if stats.unrewarded_step else _HORIZON_IN_EPISODES
    max_horizon = episode_count * max(stats.mean_length, stats.best_length)
    horizon = (
        _HORIZON_PER_STEP * cursor.step_count if is_continuous else _HORIZON_PER_TERMINATION * stats.termination_count
    )
    return 1 - 1 / max(min(max_horizon, horizon), _compute_min_horizon(stats, cursor))


@inline
def _compute_min_horizon(stats: Record, cursor: Record) -> float:
    """Return the horizon before the evidence of terminations.

    A short one regularizes (Jiang et al., 2015), so it starts short and grows with the data. It is long if the outcome
    may lie at an episode's end. Where costs buy later gains, a discount can exceed the margin, so it spans an episode.
    """
    if not stats.unrewarded_step and (stats.mean_length > 0 or stats.min_reward == stats.max_reward):
        return _LONG_HORIZON
    horizon = _SHORT_HORIZON * math.sqrt(1 + cursor.step_count / _SHORT_HORIZON_STEPS)
    if stats.min_reward < 0 < stats.max_reward:
        horizon = max(horizon, cursor.step_count / max(cursor.episode_count, 1))
    return min(horizon, _LONG_HORIZON)
