"""ForestQ's training update: λ-returns over blocks of the replay buffer, one shuffled pass of fitting, then splits."""

import math
from collections.abc import Callable
from typing import Any

from qforest._core.arrays import Flags, Floats
from qforest._core.jit import Handle, bind_kernel, inline, kernel, noinline
from qforest._core.rng import sample_integer, sample_uniform, shuffle_in_place
from qforest.agents.forest_q import q_function, targets
from qforest.agents.forest_q.noise import update_noise_statistics
from qforest.agents.forest_q.prior import update_prior_weight
from qforest.agents.forest_q.rewards import update_reward_statistics
from qforest.agents.forest_q.state import (
    BLOCK_SIZE,
    ForestQState,
    compute_gamma,
    compute_thinning_factor,
    compute_window_size,
)
from qforest.agents.replay_buffer import (
    NO_TRANSITION,
    TERMINATED,
    get_newest_id,
    get_oldest_id,
    get_row_index,
    store_outcome,
)
from qforest.spaces.action_selection import INVALID
from qforest.spaces.columns import is_valid_row

_TRAINING_DUE = 1
_PREFETCH_DISTANCE = 2
_MAX_ATTEMPTS_PER_BLOCK = 4  # a sampled block may hold few transitions, or none
_MAX_EPOCHS = 2  # over a short replay buffer, in one training update
_RECENT_ROWS = 2_000
_POLYAK_UPDATES_PER_WINDOW = 16
_RESTART_STEP_REDUCTION = 0.6
_LOG_RENORMALIZATION_RATIO = math.log(1.3)  # of the step counts at consecutive renormalizations


def add_training_updates(state: ForestQState, observe_kernel: Callable[..., int]) -> Callable[..., int]:
    """Return a function that calls `observe_kernel`, and then runs a training update on `state` if one is due.

    The update is a separate kernel, which head selection also calls, so that it is compiled only once.
    """
    train = bind_kernel(train_q_function, state)

    def observe_and_train(*transition: Any) -> int:
        if (status := observe_kernel(*transition)) == _TRAINING_DUE:
            train()
        return status

    return observe_and_train


@kernel
def observe_transition(
    handle: Handle, action: Any, reward: float, features: Floats, mask: Flags, terminated: bool, truncated: bool
) -> int:
    """Store a transition. Return INVALID if the input is invalid, `_TRAINING_DUE` if an update is due, or else 0."""
    state = handle.state
    is_mask_valid = terminated or truncated or q_function.is_valid_mask(state.q_function, mask)
    if not (is_mask_valid and is_valid_row(state.buffer.columns, features)):
        return INVALID
    q_function.store_action(state.q_function, state.buffer, get_newest_id(state.buffer), action)
    store_outcome(state.buffer, reward, features, terminated, truncated)
    if not terminated:
        q_function.store_mask(state.q_function, state.buffer, mask)
    settings, progress, step_count = state.settings, state.progress, state.buffer.cursor.step_count
    update_reward_statistics(state.reward_statistics, step_count - 1, reward, terminated, truncated)
    factor = compute_thinning_factor(state)
    if step_count >= settings.warm_up and step_count - progress.last_train_step >= settings.train_every * factor:
        return _TRAINING_DUE
    return 0


@kernel
def train_q_function(handle: Handle) -> None:
    """Fit a batch of new and replayed transitions, grow the trees from the new ones, and update the Polyak average."""
    state = handle.state
    first_new_id = max(state.progress.processed_row_count, get_oldest_id(state.buffer))
    fit_batch(state, add_replay_blocks(state, add_new_transitions(state, first_new_id)))
    for row_id in range(first_new_id, get_newest_id(state.buffer)):
        grow_from_row(state, row_id)
    state.progress.processed_row_count = get_newest_id(state.buffer)
    if _is_renormalization_due(state):
        q_function.renormalize_leaves(state.q_function)
    _average_and_decay(state)
    update_prior_weight(state.prior_weight, state.noise_statistics.mean_absolute_error, state.buffer.cursor.step_count)
    state.progress.last_train_step = state.buffer.cursor.step_count


@inline
def _is_renormalization_due(state: ForestQState) -> bool:
    """Return whether the step count has passed a power of 1.3 since the last training update."""
    previous_exponent = math.log1p(state.progress.last_train_step) // _LOG_RENORMALIZATION_RATIO
    return math.log1p(state.buffer.cursor.step_count) // _LOG_RENORMALIZATION_RATIO > previous_exponent


@inline
def _compute_step_size(state: ForestQState) -> float:
    """Return `step_size`, reduced while a warm restart excludes rows from replay, to avoid overfitting the rest."""
    start_id = _compute_window_start(state)
    excluded_fraction = max(state.progress.restart_row - start_id, 0) / (state.buffer.cursor.row_count - start_id)
    return state.settings.step_size * (1 - _RESTART_STEP_REDUCTION * excluded_fraction)


@inline
def _compute_window_start(state: ForestQState) -> int:
    """Return the ID of the oldest row that would be replayed without a warm restart."""
    return max(get_oldest_id(state.buffer), state.buffer.cursor.row_count - compute_window_size(state))


@inline
def _compute_gamma_and_bounds(state: ForestQState) -> tuple[float, float, float]:
    """Return the current `(gamma, min_return, max_return)`."""
    rewards, step_count, gamma = state.reward_statistics, state.buffer.cursor.step_count, compute_gamma(state)
    return gamma, *targets.compute_return_bounds(rewards.min_reward, rewards.max_reward, gamma, step_count)


@inline
def add_new_transitions(state: ForestQState, first_new_id: int) -> int:
    """Start a batch with the transitions from `first_new_id` on, and return its size.

    All are fitted immediately, because splits need their residuals. Their TD errors are out of sample, so they also
    update the noise estimate and the feature weights.
    """
    _, min_return, max_return = _compute_gamma_and_bounds(state)
    q_function.update_input_statistics(state.q_function, state.buffer, first_new_id, max_return - min_return)
    if state.progress.processed_row_count == 0:
        q_function.normalize_inputs(state.q_function)
    batch, batch_size, newest_id = state.batch, 0, get_newest_id(state.buffer)
    for start_id in range(first_new_id, newest_id, BLOCK_SIZE):
        if batch_size + BLOCK_SIZE < len(batch.rows):
            batch_size = _add_block(state, start_id, min(start_id + BLOCK_SIZE, newest_id), batch_size)
    for item in range(batch_size):
        update_noise_statistics(state.noise_statistics, batch.td_errors[item])
        q_function.add_held_out_error(state.q_function, state.buffer, batch.rows[item], item, batch.td_errors[item])
    q_function.update_learning_rates(state.q_function, _compute_step_size(state))
    return batch_size


@inline
def add_replay_blocks(state: ForestQState, batch_size: int) -> int:
    """Fill the batch, which holds `batch_size` items, with random blocks of the replay buffer. Return its new size.

    A block may overlap either end of the buffer, so that every row has the same probability of being replayed.
    """
    settings, newest_id = state.settings, get_newest_id(state.buffer)
    first_id = max(_compute_window_start(state), state.progress.restart_row)
    target_size = min(settings.replay_ratio * settings.train_every, _MAX_EPOCHS * state.buffer.cursor.step_count)
    for _ in range(_MAX_ATTEMPTS_PER_BLOCK * (target_size // BLOCK_SIZE + 1)):
        if batch_size >= target_size:
            break
        min_id = max(first_id, newest_id - _RECENT_ROWS) if sample_uniform(state.stream) < settings.recent else first_id
        end_id = min_id + 1 + sample_integer(state.stream, newest_id - min_id + BLOCK_SIZE - 1)
        batch_size = _add_block(state, max(end_id - BLOCK_SIZE, first_id), min(end_id, newest_id), batch_size)
    return batch_size


@noinline
def _add_block(state: ForestQState, start_id: int, end_id: int, batch_size: int) -> int:
    """Append the transitions from `start_id` to `end_id` with their targets, and return the new batch size.

    The row `end_id` is used only to bootstrap. Action gaps are measured from the best of all actions, masked or not, so
    that `Policy` can undo the gap penalty without a mask. `mask_penalty` is that penalty on the best allowed action.
    """
    batch, gap_penalty = state.batch, state.settings.gap_penalty
    gamma, min_return, max_return = _compute_gamma_and_bounds(state)
    max_gap = (max_return - min_return) / (1 - gap_penalty)
    lambda_return = next_value = trace_decay = 0.0  # of the next row, since the block is traversed backward
    for row_id in range(end_id, start_id - 1, -1):
        row = get_row_index(state.buffer, row_id)
        transition = state.buffer.rows.transitions[row]
        max_value, max_allowed, q_value, is_greedy = q_function.evaluate_row(
            state.q_function, state.buffer, row_id, batch_size
        )
        mask_penalty = gap_penalty * targets.compute_action_gap(max_value, max_allowed, max_gap)
        value = targets.clip_value(max_allowed + mask_penalty, min_return, max_return)
        if row_id == end_id or transition.outcome == NO_TRANSITION:
            lambda_return, next_value, trace_decay = value, value, 0.0
            continue
        reward, terminated = transition.reward, transition.outcome == TERMINATED
        lambda_return = targets.compute_lambda_return(reward, gamma, trace_decay, lambda_return, next_value, terminated)
        gap = targets.compute_action_gap(value, min(q_value + mask_penalty, max_return), max_gap)
        batch.targets[batch_size] = targets.apply_gap_penalty(lambda_return, gap, gap_penalty) - mask_penalty
        batch.rows[batch_size], batch.td_errors[batch_size] = row, batch.targets[batch_size] - q_value
        batch_size, next_value = batch_size + 1, value
        # Cut the trace after a non-greedy action whose action gap is not zero. A prior can make it negative.
        trace_decay = 0.0 if not is_greedy and gap != 0 else state.settings.trace_decay
    return batch_size


@inline
def fit_batch(state: ForestQState, batch_size: int) -> None:
    """Take one gradient step on each item of the batch, in random order, and store the rows' residuals."""
    batch, order = state.batch, state.batch.order[:batch_size]
    for index in range(batch_size):
        order[index] = index
    shuffle_in_place(state.stream, order)
    for index in range(batch_size):
        item, next_item = order[index], order[min(index + _PREFETCH_DISTANCE, batch_size - 1)]
        q_function.prefetch_item(state.q_function, batch.rows[next_item], next_item)
        q_function.fit_item(state.q_function, state.buffer, batch.rows[item], item, batch.targets[item])


@inline
def grow_from_row(state: ForestQState, row_id: int) -> None:
    """Grow the trees from a row, if it has a transition."""
    if state.buffer.rows.transitions[get_row_index(state.buffer, row_id)].outcome != NO_TRANSITION:
        q_function.grow_trees(state.q_function, state.buffer, state.stream, row_id)


@inline
def _average_and_decay(state: ForestQState) -> None:
    """Update the Polyak average and apply weight decay, if due. Both visit every leaf, and become rarer over time."""
    step_count = state.buffer.cursor.step_count
    elapsed_steps = step_count - state.progress.last_average_step
    window_steps = state.settings.averaging * (step_count - state.progress.restart_step)
    if elapsed_steps * _POLYAK_UPDATES_PER_WINDOW >= window_steps:
        decay_duration = elapsed_steps / compute_thinning_factor(state) / min(step_count, compute_window_size(state))
        rate = elapsed_steps / max(window_steps, elapsed_steps)
        q_function.average_and_decay(state.q_function, rate, decay_duration)
        state.progress.last_average_step = step_count
