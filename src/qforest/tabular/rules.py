"""The tabular update rules. Equation numbers are those of Sutton and Barto, second edition.

Both the Gymnasium loop and the compiled loop update their value tables through these functions only.
"""

from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record, Records
from qforest._core.jit import inline, noinline
from qforest.spaces.action_selection import get_max_allowed_value, sample_greedy_action

VISIT_DTYPE = np.dtype([("state", np.uint32), ("action", np.uint32), ("reward", np.float64)])


class ValueTable(NamedTuple):
    """Value estimates, indexed [state, action]. A table of state values has one column."""

    values: Floats
    update_counts: Ints  # N(s, a)


class TabularTransition(NamedTuple):
    state: int
    action: int
    reward: float
    next_state: int
    terminated: bool


@inline
def _compute_step_size(settings: Record, update_count: int) -> float:
    """Return `alpha` if it is set, or else 1 / N to the power `alpha_power`."""
    if not np.isnan(settings.alpha):
        return settings.alpha
    if settings.alpha_power == 1:
        return 1 / update_count
    return float(np.float32(update_count) ** np.float32(-settings.alpha_power))  # a float64 power halves the speed


@inline
def _update_estimate(table: ValueTable, settings: Record, state: int, action: int, target: float) -> None:
    """Apply NewEstimate ← OldEstimate + StepSize × (Target − OldEstimate) (eq. 2.4)."""
    table.update_counts[state, action] += 1
    alpha = _compute_step_size(settings, table.update_counts[state, action])
    table.values[state, action] += alpha * (target - table.values[state, action])


@inline
def _update_td(table: ValueTable, settings: Record, step: TabularTransition, column: int, next_value: float) -> None:
    """Move an entry of the row `step.state` toward the TD target, which bootstraps unless the step terminated."""
    target = step.reward if step.terminated else step.reward + settings.gamma * next_value
    _update_estimate(table, settings, step.state, column, target)


@inline
def update_td_zero(v: ValueTable, settings: Record, step: TabularTransition) -> None:
    """Move V(S) toward R + γ V(S') (eq. 6.2)."""
    _update_td(v, settings, step, 0, v.values[step.next_state, 0])


@inline
def update_sarsa(q: ValueTable, settings: Record, step: TabularTransition, next_action: int) -> None:
    """Move Q(S, A) toward R + γ Q(S', A'), where A' is the action that will be taken next (eq. 6.7)."""
    _update_td(q, settings, step, step.action, q.values[step.next_state, next_action])


@inline
def update_q_learning(q: ValueTable, settings: Record, step: TabularTransition, next_mask: Flags) -> None:
    """Move Q(S, A) toward R + γ max Q(S', a), whichever action is taken next (eq. 6.8)."""
    _update_td(q, settings, step, step.action, get_max_allowed_value(q.values[step.next_state], next_mask))


@inline
def update_double_q_learning(
    q1: ValueTable, q2: ValueTable, settings: Record, step: TabularTransition, next_mask: Flags, stream: Record
) -> None:
    """Move Q1(S, A) toward R + γ Q2(S', argmax Q1(S', a)): Q1 selects the action and Q2 evaluates it (eq. 6.10)."""
    greedy_action = 0 if step.terminated else sample_greedy_action(stream, q1.values[step.next_state], next_mask)
    _update_td(q1, settings, step, step.action, q2.values[step.next_state, greedy_action])


@noinline
def update_monte_carlo(table: ValueTable, settings: Record, episode: Records, counts: Ints, bootstrap: float) -> None:
    """Move each visited entry toward the return G that followed it, from the last step back (sections 5.1 and 5.3).

    `counts` holds the episode's visits to each entry and is decremented, so it reaches 0 at the first visit.
    `bootstrap` is the value that follows the last step.
    """
    discounted_return = bootstrap
    for time in range(len(episode) - 1, -1, -1):
        visit = episode[time]
        discounted_return = visit.reward + settings.gamma * discounted_return
        counts[visit.state, visit.action] -= 1
        if counts[visit.state, visit.action] == 0 or not settings.first_visit:
            _update_estimate(table, settings, visit.state, visit.action, discounted_return)
