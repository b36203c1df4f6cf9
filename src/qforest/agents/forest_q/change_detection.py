"""Change detection, and the warm restart that follows it.

After a change, a full replay buffer outweighs the new transitions for tens of thousands of steps. A warm restart
keeps the forest, replays only the new transitions, and restarts the schedules of replay and of weight averaging.
"""

from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qforest._core.jit import Handle, bind_kernel, kernel
from qforest.agents.forest_q.state import ForestQState, compute_gamma
from qforest.agents.replay_buffer import NO_TRANSITION
from qforest.training.history import History

# Rank tests as (window_size, low_count, percentile). Each has a false positive rate of about one in a million windows.
# The second uses the quartile, because exploration can put a tenth of the earlier returns far below the rest.
_RANK_TESTS = (8, 7, 10), (24, 19, 25)
COOLDOWN_EPISODES = 2 * max(window_size for window_size, _, _ in _RANK_TESTS)  # so that one drop is detected once
_REFERENCE_EPISODES = 100
_LOOKBACK_EPISODES = 2_000  # assumed to cover one period of a periodic problem
_MIN_DROP_RATIO = 1.25  # to the largest earlier drop
_MIN_ABRUPT_FRACTION = 0.7  # of the drop from the reference median, between two adjacent windows
_REWARD_QUANTILES = np.linspace(0.25, 0.75, 5)  # the tails hold the exploratory steps, whose number varies
_MIN_SHIFT_FRACTION = 0.8  # of the drop in mean reward. A constant shift of that size needs no new policy


def detect_return_drop(history: History) -> int:
    """Return the number of episodes since an abrupt drop in the returns, or 0 if there is none."""
    for window_size, low_count, percentile in _RANK_TESTS:
        if _is_abrupt_drop(history, window_size, low_count, percentile) and _is_largest_drop(history, window_size):
            return low_count
    return 0


def _is_abrupt_drop(history: History, window_size: int, low_count: int, percentile: int) -> bool:
    """Return whether `low_count` of the last `window_size` returns are below `percentile` of the earlier ones.

    Most of the drop must lie between the last two windows, which excludes a gradual trend.
    """
    returns = history.get_recent_returns(_REFERENCE_EPISODES + window_size)
    if len(returns) < _REFERENCE_EPISODES + window_size:
        return False
    reference, window = sorted(returns[:-window_size]), sorted(returns[-window_size:])
    if window[low_count - 1] >= reference[_REFERENCE_EPISODES * percentile // 100 - 1]:
        return False
    latest, previous = median(window), median(returns[-2 * window_size : -window_size])
    return previous - latest > _MIN_ABRUPT_FRACTION * (median(reference) - latest)


def _is_largest_drop(history: History, window_size: int) -> bool:
    """Return whether the last window's median is well below every earlier one's, which excludes a periodic problem."""
    medians = np.median(sliding_window_view(history.get_recent_returns(_LOOKBACK_EPISODES), window_size), axis=1)
    earlier_medians = medians[:-window_size]
    baseline = np.median(earlier_medians)
    min_median = earlier_medians[np.argmax(earlier_medians >= baseline) :].min()  # excludes the initial learning phase
    return bool(baseline - medians[-1] > _MIN_DROP_RATIO * (baseline - min_median))


def apply_warm_restart(state: ForestQState, window_steps: int) -> bool:
    """Adapt `state` to a change `window_steps` ago. Return False instead if the rewards only shifted by a constant.

    The constant part of the shift is added to all values at once. If it were learned, it would reach the greedy
    action first and reorder the actions.
    """
    cursor, transitions = state.buffer.cursor, state.buffer.rows.transitions
    end = cursor["row_count"]
    recent = transitions[np.arange(end - min(5 * window_steps, len(transitions), end), end) % len(transitions)]
    rewards = recent["reward"][recent["outcome"] != NO_TRANSITION].astype(np.float64)  # oldest first
    old_rewards, new_rewards = rewards[:-window_steps], rewards[-window_steps // 2 :]
    if not len(old_rewards):  # the whole buffer is newer than the change
        return False
    quantile_drops = np.quantile(old_rewards, _REWARD_QUANTILES) - np.quantile(new_rewards, _REWARD_QUANTILES)
    constant_drop = max(quantile_drops.min(), 0.0)
    if constant_drop >= _MIN_SHIFT_FRACTION * (old_rewards.mean() - new_rewards.mean()):
        return False
    horizon = 1 / max(1 - bind_kernel(_compute_gamma, state)(), 1 / cursor["step_count"])
    state.q_function.shift_values(-constant_drop * horizon)
    state.progress["restart_step"] = cursor["step_count"] - window_steps
    state.progress["restart_row"] = end - window_steps
    return True


@kernel
def _compute_gamma(handle: Handle) -> float:
    return compute_gamma(handle.state)
