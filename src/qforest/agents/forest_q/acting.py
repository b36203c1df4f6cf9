"""ForestQ's action selection: εz-greedy exploration (Dabney, Ostrovski and Barreto, 2021), or softmax under noise.

A repeated random action reaches distant states. Noisy returns instead need many samples of the actions that are
nearly the best, in the states that the policy visits. The regularization strength shifts from the one to the other.
"""

from qforest._core.arrays import Flags, Floats
from qforest._core.jit import Handle, inline, kernel
from qforest._core.rng import sample_uniform
from qforest.agents.forest_q import q_function
from qforest.agents.forest_q.cycles import select_least_tried_action
from qforest.agents.forest_q.state import ActionRepeats, ForestQState, compute_thinning_factor
from qforest.agents.replay_buffer import get_newest_id, get_row_index, store_observation
from qforest.spaces.action_selection import INVALID
from qforest.spaces.columns import encode_columns, is_valid_row

_MAX_REPEATS = 99  # after the first step
_MAX_SOFTMAX_PROBABILITY, _MAX_EPSILON_REDUCTION = 0.3, 0.9  # at the highest noise level


@kernel
def select_action(handle: Handle, features: Floats, mask: Flags) -> int:
    """Store the observation and return an action index. Return INVALID if `features` or `mask` is invalid."""
    state, buffer = handle.state, handle.state.buffer
    if not (is_valid_row(buffer.columns, features) and q_function.is_valid_mask(state.q_function, mask)):
        return INVALID
    if not buffer.cursor.is_mid_episode:
        state.action_repeats.remaining_steps[0] = 0
    store_observation(buffer, features)
    q_function.store_mask(state.q_function, buffer, mask)
    row_id = get_newest_id(buffer)
    x, temperature = buffer.rows.x[get_row_index(buffer, row_id)], _sample_temperature(state)
    action = q_function.select_action(state.q_function, x, row_id, mask, state.stream, temperature)
    random_action = _select_random_action(state, state.action_repeats, 0, mask)
    if random_action == INVALID and _is_searching_for_reward(state):
        episode_steps = state.reward_statistics.episode_steps
        return select_least_tried_action(buffer, episode_steps, action, mask, state.action_counts, state.stream)
    return action if random_action == INVALID else random_action


@kernel
def select_vector_env_action(handle: Handle, env_index: int, features: Floats, mask: Flags) -> int:
    """Return an action for one sub-environment as `select_action` does, without storing the observation."""
    state, action_repeats, x = handle.state
    if not (is_valid_row(state.buffer.columns, features) and q_function.is_valid_mask(state.q_function, mask)):
        return INVALID
    random_action = _select_random_action(state, action_repeats, env_index, mask)
    if random_action != INVALID:
        return random_action
    encode_columns(state.buffer.columns, features, x)
    row_id, temperature = q_function.UNSTORED_ROW_ID, _sample_temperature(state)
    return q_function.select_action(state.q_function, x, row_id, mask, state.stream, temperature)


@inline
def _sample_temperature(state: ForestQState) -> float:
    """Return the mean absolute TD error, with a probability that rises with the noise, and otherwise 0."""
    is_exploring = sample_uniform(state.stream) < _MAX_SOFTMAX_PROBABILITY * _compute_noise_level(state)
    return state.noise_statistics.mean_absolute_error if is_exploring else 0.0


@inline
def _compute_noise_level(state: ForestQState) -> float:
    """Return how far exploration has shifted from repeated random actions to the softmax, from 0 to 1."""
    return min(state.settings.caution * q_function.compute_regularization_strength(state.q_function), 1.0)


@inline
def _select_random_action(state: ForestQState, repeats: ActionRepeats, env_index: int, mask: Flags) -> int:
    """Continue or randomly start the repetition of a random action. Return its index, or INVALID if there is none.

    A repetition lasts n steps with probability proportional to 1/n².
    """
    if repeats.remaining_steps[env_index] > 0:
        action = q_function.select_if_allowed(state.q_function, repeats.actions[env_index], mask)
        if action != INVALID:
            repeats.remaining_steps[env_index] -= 1
            return action
    repeats.remaining_steps[env_index] = 0
    if sample_uniform(state.stream) >= _compute_epsilon(state):
        return INVALID
    q_function.sample_action(state.q_function, state.stream, mask, repeats.actions, env_index)
    duration = state.settings.persistence / (1 - sample_uniform(state.stream))
    repeats.remaining_steps[env_index] = min(duration - 0.5, _MAX_REPEATS)
    return q_function.select_if_allowed(state.q_function, repeats.actions[env_index], mask)


@inline
def _compute_epsilon(state: ForestQState) -> float:
    """Return the scheduled ε."""
    if state.buffer.cursor.step_count < state.settings.warm_up:
        return 1.0
    return max(state.settings.epsilon_start * (1 - _compute_epsilon_progress(state)), _compute_final_epsilon(state))


@inline
def _compute_epsilon_progress(state: ForestQState) -> float:
    """Return how far ε has decayed.

    The decay starts at the first termination or change in the reward, and again after each unrewarded episode.
    """
    start_step = max(state.reward_statistics.constant_reward_steps, state.reward_statistics.unrewarded_step)
    return (state.buffer.cursor.step_count - start_step) / state.settings.epsilon_steps


@inline
def _is_searching_for_reward(state: ForestQState) -> bool:
    """Return whether ε is still decaying, in an episode that has had no reward."""
    is_enabled = state.settings.breaks_cycles and len(state.action_counts) > 0
    return is_enabled and state.reward_statistics.episode_return == 0 and _compute_epsilon_progress(state) < 1


@inline
def _compute_final_epsilon(state: ForestQState) -> float:
    """Return `epsilon`, reduced under noise.

    With continuous actions it also falls late, to a quarter, so that episodes run to their end.
    """
    reduction = _MAX_EPSILON_REDUCTION * _compute_noise_level(state)
    divisor = max((compute_thinning_factor(state) / 2) ** 2, 1.0) if state.has_continuous_actions else 1.0
    return state.settings.epsilon * (1 - reduction) / divisor
