"""The arrays and records that ForestQ's kernels read and write."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qforest._core.arrays import Floats, Ints, Record, Records
from qforest._core.jit import inline, make_record
from qforest._core.rng import make_stream
from qforest.agents.forest_q.noise import NOISE_STATISTICS_DTYPE
from qforest.agents.forest_q.q_function import QFunction, compute_regularization_strength
from qforest.agents.forest_q.rewards import REWARD_STATISTICS_DTYPE, compute_adaptive_gamma
from qforest.agents.forest_q.settings import ForestQSettings
from qforest.agents.replay_buffer import ReplayBuffer, make_replay_buffer
from qforest.forest.linear import compute_row_width

BLOCK_SIZE = 32  # consecutive rows that are replayed together, and so the maximum length of a λ-return
MAX_TRAIN_INTERVAL_FACTOR = 4  # the interval between training updates grows to this multiple of `train_every`
_MIN_WINDOW_ROWS, _MAX_WINDOW_ROWS = 50_000, 200_000  # that are replayed, if `replay_capacity` is unset
_DEFAULT_BUFFER_CELLS = 10**7  # between those limits, the replay buffer's observations take 40 MB

PROGRESS_DTYPE = np.dtype(
    [
        ("processed_row_count", np.int64),  # rows that have been through a training update
        ("last_train_step", np.int64),
        ("last_average_step", np.int64),  # of the last Polyak update
        ("earlier_episodes", np.int64),  # the episode count at the last detected drop in returns
        ("restart_row", np.int64),  # the ID of the first row that is replayed
        ("restart_step", np.int64),  # the origin of the replay and averaging schedules
    ]
)


class ActionRepeats(NamedTuple):
    """The random action that εz-greedy exploration is repeating in each environment."""

    actions: NDArray[Any]
    remaining_steps: Ints


class ReplayBatch(NamedTuple):
    rows: Ints  # indices in the replay buffer
    targets: Floats
    td_errors: Floats  # before any row of the batch is fitted
    order: Ints  # the permutation in which the items are fitted


class ForestQState(NamedTuple):
    settings: Record
    stream: Record
    progress: Record
    reward_statistics: Record
    noise_statistics: Record
    prior_weight: Floats  # [1]: 0 unless the agent has imitated a rule
    action_repeats: ActionRepeats
    action_counts: Ints  # scratch, by action index. It is empty if actions are vectors
    buffer: ReplayBuffer
    batch: ReplayBatch
    q_function: QFunction
    has_continuous_actions: bool = False


def compute_batch_capacity(settings: ForestQSettings) -> int:
    """Return the maximum number of items in a training batch."""
    return max(settings.replay_ratio, MAX_TRAIN_INTERVAL_FACTOR) * settings.train_every + 2 * BLOCK_SIZE


def make_action_repeats(q_function: QFunction, env_count: int) -> ActionRepeats:
    return ActionRepeats(q_function.allocate_actions(env_count), np.zeros(env_count, np.int64))


def make_forest_q_buffer(
    settings: ForestQSettings, columns: Records, mask_size: int, level_column_count: int = 0
) -> ReplayBuffer:
    """Return an empty replay buffer whose rows hold `columns` and the level columns, padded for a linear forest."""
    width = compute_row_width(len(columns) + level_column_count)
    default_capacity = min(max(_DEFAULT_BUFFER_CELLS // width, _MIN_WINDOW_ROWS), _MAX_WINDOW_ROWS)
    return make_replay_buffer(settings.replay_capacity or default_capacity, columns, width, mask_size, settings.warm_up)


def make_forest_q_state(
    settings: ForestQSettings, buffer: ReplayBuffer, q_function: QFunction, seed: int
) -> ForestQState:
    """Return the state of an untrained agent."""
    targets, td_errors = np.zeros((2, compute_batch_capacity(settings)), np.float32)
    rows, order = np.zeros((2, compute_batch_capacity(settings)), np.uint32)
    return ForestQState(
        settings.to_record(),
        make_stream(seed, "agent"),
        make_record(PROGRESS_DTYPE),
        make_record(REWARD_STATISTICS_DTYPE),
        make_record(NOISE_STATISTICS_DTYPE),
        np.zeros(1),
        make_action_repeats(q_function, 1),
        np.zeros(q_function.count_action_indices(), np.int64),
        buffer,
        ReplayBatch(rows, targets, td_errors, order),
        q_function,
    )


@inline
def compute_gamma(state: ForestQState) -> float:
    """Return the current discount factor. An unset `gamma` is NaN in the settings record."""
    if not math.isnan(state.settings.gamma):
        return state.settings.gamma
    return compute_adaptive_gamma(state.reward_statistics, state.buffer.cursor, state.has_continuous_actions)


@inline
def compute_window_size(state: ForestQState) -> int:
    """Return how many of the newest rows are replayed: all, unless `replay_capacity` is unset, and so NaN.

    Old rows average out noise, but their λ-returns follow an outdated policy. So the window grows with the noise.
    """
    capacity = len(state.buffer.rows.x)
    if not math.isnan(state.settings.replay_capacity):
        return capacity
    return _MIN_WINDOW_ROWS + int(compute_regularization_strength(state.q_function) * (capacity - _MIN_WINDOW_ROWS))


@inline
def compute_thinning_factor(state: ForestQState) -> float:
    """Return the multiplier on `train_every`, which grows in proportion to the step count from `thin_after` on."""
    step_count = state.buffer.cursor.step_count - state.progress.restart_step
    return min(max(step_count / state.settings.thin_after, 1), MAX_TRAIN_INTERVAL_FACTOR)
