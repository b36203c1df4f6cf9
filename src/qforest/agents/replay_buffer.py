"""The replay buffer: a ring buffer with one row per observation, and the transition that starts there.

A transition's next observation is in the next row. Rows have increasing IDs from 0, and the index of a row is its ID
modulo the capacity.
"""

from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record, Records
from qforest._core.jit import inline, make_record
from qforest._core.storage import MAX_STORED_COUNT, check_stored, is_in_range
from qforest.spaces import columns as encoding
from qforest.spaces.action_selection import count_allowed_actions

# A row's outcome. The last observation of a truncated episode has NO_TRANSITION, and is used only to bootstrap.
NO_TRANSITION, CONTINUED, TERMINATED = range(3)

CURSOR_DTYPE = np.dtype([(name, np.int64) for name in ("row_count", "step_count", "episode_count", "is_mid_episode")])

_MAX_CALIBRATION_ROWS = 128


class ReplayRows(NamedTuple):
    x: Floats  # [row, column]: the encoded observation
    action_masks: Flags  # [row, action]
    transitions: Records  # [row]: action, outcome and reward


class ReplayBuffer(NamedTuple):
    rows: ReplayRows
    cursor: Record  # the counts include overwritten rows
    columns: Records  # the encoding of features as columns
    latest_features: Floats  # of the newest row
    calibration_features: Floats  # of the first rows, to which the scaling of the columns is fitted
    value_samples: Records  # for `refine_scaling`


def make_replay_buffer(capacity: int, columns: Records, width: int, mask_size: int, warm_up: int) -> ReplayBuffer:
    """Return an empty buffer that fits the scaling of `columns` within `warm_up` steps. At 0, it must be preset."""
    feature_count = int(columns["feature"].max()) + 1
    dtype = np.dtype([("action", np.uint16), ("outcome", np.uint8), ("reward", np.float32)], align=True)
    action_masks = np.zeros((capacity, mask_size), np.bool_)
    rows = ReplayRows(np.zeros((capacity, width), np.float32), action_masks, np.zeros(capacity, dtype))
    calibration_features = np.zeros((min(warm_up, capacity, _MAX_CALIBRATION_ROWS), feature_count))
    cursor, samples = make_record(CURSOR_DTYPE), encoding.make_value_samples(len(columns), is_final=not warm_up)
    return ReplayBuffer(rows, cursor, columns, np.zeros(feature_count), calibration_features, samples)


def load_transitions(
    buffer: ReplayBuffer, x: Floats, masks: Flags, actions: Ints, rewards: Floats, terminated: Flags, has_action: Flags
) -> None:
    """Fill an empty buffer with a whole dataset, whose rows are in episode order and already encoded as `x`.

    A row where `has_action` is false starts no transition, and is used only to bootstrap. A sentinel row follows the
    last one, as the newest observation does online, so the capacity must exceed `len(x)`.
    """
    rows, count, transitions = buffer.rows, len(x), buffer.rows.transitions[: len(x)]
    rows.x[:count, : x.shape[1]], rows.action_masks[:count], rows.action_masks[count] = x, masks, True
    transitions["action"], transitions["reward"] = actions, rewards
    transitions["outcome"] = np.select([terminated, has_action], [TERMINATED, CONTINUED], NO_TRANSITION)
    buffer.cursor["step_count"], buffer.cursor["row_count"] = count, count + 1


def get_used_rows(buffer: ReplayBuffer) -> ReplayRows:
    """Return views of the rows that have been written, in storage order."""
    return ReplayRows._make(array[: max(buffer.cursor["row_count"], 0)] for array in buffer.rows)


def check_replay_buffer(buffer: ReplayBuffer) -> None:
    """Reject a loaded buffer with an invalid count, action, outcome or action mask."""
    _, masks, transitions = get_used_rows(buffer)
    row_count, step_count, episode_count, _ = buffer.cursor
    check_stored(0 <= episode_count <= step_count <= row_count <= MAX_STORED_COUNT, "agent.cursor has invalid counts")
    check_stored(is_in_range(transitions["action"], 0, max(masks.shape[1] - 1, 0)), "a stored action is out of range")
    check_stored(is_in_range(transitions["outcome"], NO_TRANSITION, TERMINATED), "a stored outcome is out of range")
    has_allowed_actions = masks.any(axis=1).all() or not masks.shape[1]  # continuous actions have an empty mask
    check_stored(is_in_range(masks.view(np.uint8), 0, 1) and has_allowed_actions, "a stored action mask is invalid")
    encoding.check_value_samples(buffer.value_samples)


@inline
def set_visible_row_count(buffer: ReplayBuffer, row_count: int) -> None:
    """Expose only the first `row_count` rows of a dataset from `load_transitions`, as if the rest had not arrived."""
    buffer.cursor.row_count = row_count


@inline
def get_row_index(buffer: ReplayBuffer, row_id: int) -> int:
    return np.uint64(row_id) % np.uint64(len(buffer.rows.x))  # type: ignore[return-value]


@inline
def get_newest_id(buffer: ReplayBuffer) -> int:
    return buffer.cursor.row_count - 1


@inline
def get_oldest_id(buffer: ReplayBuffer) -> int:
    return max(buffer.cursor.row_count - len(buffer.rows.x), 0)


@inline
def add_observation(buffer: ReplayBuffer, features: Floats, mask: Flags) -> bool:
    """Store an observation and its mask of all actions. On invalid input, return False and change nothing."""
    if not (encoding.is_valid_row(buffer.columns, features) and count_allowed_actions(mask)):
        return False
    store_observation(buffer, features)
    store_action_mask(buffer, mask)
    return True


@inline
def store_observation(buffer: ReplayBuffer, features: Floats) -> None:
    """Make the validated `features` the newest row, unless it already is."""
    if not (buffer.cursor.is_mid_episode and are_rows_equal(features, buffer.latest_features)):
        _append_row(buffer, features)
    buffer.cursor.is_mid_episode = True


@inline
def are_rows_equal(row: Floats, other: Floats) -> bool:
    is_equal = True
    for index in range(len(row)):
        is_equal &= row[index] == other[index]
    return is_equal


@inline
def add_transition(
    buffer: ReplayBuffer, action: int, reward: float, features: Floats, mask: Flags, terminated: bool, truncated: bool
) -> bool:
    """Store the transition from the newest row to `features`. On invalid input, return False and change nothing."""
    is_done = terminated or truncated
    if not (encoding.is_valid_row(buffer.columns, features) and (is_done or count_allowed_actions(mask))):
        return False
    buffer.rows.transitions[get_row_index(buffer, get_newest_id(buffer))].action = action
    store_outcome(buffer, reward, features, terminated, truncated)
    if not terminated:
        store_action_mask(buffer, mask)
    return True


@inline
def store_outcome(buffer: ReplayBuffer, reward: float, features: Floats, terminated: bool, truncated: bool) -> None:
    """Store the transition from the newest row to the validated `features`, except for its action and mask."""
    transition, is_done = buffer.rows.transitions[get_row_index(buffer, get_newest_id(buffer))], terminated or truncated
    transition.reward, transition.outcome = reward, TERMINATED if terminated else CONTINUED
    if not terminated:
        _append_row(buffer, features)
    buffer.cursor.step_count += 1
    buffer.cursor.episode_count += is_done
    buffer.cursor.is_mid_episode = not is_done


@inline
def _append_row(buffer: ReplayBuffer, features: Floats) -> None:
    """Append and encode an observation. The calibration rows are encoded together, once the last of them arrives."""
    row_id, calibration_features = buffer.cursor.row_count, buffer.calibration_features
    buffer.cursor.row_count += 1
    buffer.rows.transitions[get_row_index(buffer, row_id)].outcome = NO_TRANSITION
    for feature in range(len(features)):
        buffer.latest_features[feature] = features[feature]
    if row_id >= len(calibration_features):
        encoding.scale_constant_columns(buffer.columns, features)
        encoding.refine_scaling(buffer.columns, buffer.value_samples, features, buffer.rows.x[:row_id])
        encoding.encode_columns(buffer.columns, features, buffer.rows.x[get_row_index(buffer, row_id)])
        return
    for feature in range(len(features)):
        calibration_features[row_id, feature] = features[feature]
    if row_id == len(calibration_features) - 1:
        encoding.fit_scaling(buffer.columns, calibration_features)
        for row in range(len(calibration_features)):
            encoding.refine_scaling(buffer.columns, buffer.value_samples, calibration_features[row], buffer.rows.x[:0])
        for row in range(len(calibration_features)):
            encoding.encode_columns(buffer.columns, calibration_features[row], buffer.rows.x[row])


@inline
def store_action_mask(buffer: ReplayBuffer, mask: Flags) -> None:
    """Store the newest row's mask. An all-false mask, as some environments give on truncation, allows all actions."""
    row, is_empty = get_row_index(buffer, get_newest_id(buffer)), count_allowed_actions(mask) == 0
    for action in range(len(mask)):
        buffer.rows.action_masks[row, action] = mask[action] or is_empty
