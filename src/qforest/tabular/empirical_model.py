"""The maximum-likelihood model of an MDP from transition counts, and count-based exploration values."""

from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest._core.jit import inline
from qforest.spaces.action_selection import get_max_allowed_value
from qforest.tabular.outcomes import MAX_PAIRS
from qforest.tabular.rules import TabularTransition

_EXPLORATION_GAMMA, _EXPLORATION_STEP_SIZE = 0.99, 0.5


class EmpiricalModel(NamedTuple):
    transition_counts: Ints  # [state, action, next_state], where one extra next state stands for termination
    mean_rewards: Floats  # [state, action]
    exploration_values: Floats  # [state, action]: the discounted sum of 1/√visits − 1, so an untried pair has the max
    start_counts: Ints  # [state]: the number of episodes that began there
    has_varying_mask: Flags  # [state]: whether its mask has forbidden an action that was taken there before


def make_empirical_model(state_count: int, action_count: int) -> EmpiricalModel:
    if state_count * action_count * (state_count + 1) > MAX_PAIRS:
        raise QForestError(
            f"A model needs states² × actions <= {MAX_PAIRS:,}, got {state_count:,} states and {action_count:,} "
            "actions. Use the q-learning or forest-q agent."
        )
    shape = state_count, action_count
    counts, start_counts = np.zeros((*shape, state_count + 1), np.int64), np.zeros(state_count, np.int64)
    return EmpiricalModel(counts, np.zeros(shape), np.zeros(shape), start_counts, np.zeros(state_count, np.bool_))


@inline
def update_model(model: EmpiricalModel, transition: TabularTransition, visit_count: int, action_masks: Flags) -> None:
    """Count `transition`, and update its pair's mean reward and exploration value. `visit_count` includes this visit.

    The exploration value is learned by Q-learning on a count-based bonus. A terminating transition is treated as
    a self-loop, since training continues after it.
    """
    state, action, reward, next_state, terminated = transition
    transition_counts, mean_rewards, values = model.transition_counts, model.mean_rewards, model.exploration_values
    transition_counts[state, action, len(values) if terminated else next_state] += 1
    mean_rewards[state, action] += (reward - mean_rewards[state, action]) / visit_count
    successor = state if terminated else next_state
    next_value = get_max_allowed_value(values[successor], action_masks[successor])
    target = 1 / np.sqrt(visit_count) - 1 + _EXPLORATION_GAMMA * next_value
    values[state, action] += _EXPLORATION_STEP_SIZE * (target - values[state, action])
