"""Algorithms 1 and 2 of Min and Elliott, "Q-learning with online random forests".

Algorithms 3 to 5, and the forest's part of Algorithm 1, are in `qforest.forest.online_learning`.
"""

import math
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record
from qforest._core.jit import Handle, inline, kernel
from qforest._core.rng import sample_integer, sample_uniform
from qforest._core.simd import prefetch_line
from qforest.agents import replay_buffer
from qforest.agents.replay_buffer import NO_TRANSITION, TERMINATED, ReplayBuffer, get_oldest_id, get_row_index
from qforest.forest import online_learning
from qforest.forest.moments import SampleTarget
from qforest.forest.online import OnlineForest, collect_votes, extend_ranges
from qforest.forest.trees import LeafIndexCache, get_cache_entry, prefetch_cache_entry, prefetch_nodes
from qforest.spaces.action_selection import INVALID, get_max_allowed_value, sample_allowed_action, sample_greedy_action

PROGRESS_DTYPE = np.dtype(
    [
        ("ensemble_size", np.int64),  # trees per action, or 0 until learning starts
        ("absolute_reward_sum", np.float64),
        ("scanned_row_count", np.int64),  # rows that the observed threshold ranges cover
    ]
)


class RLORFState(NamedTuple):
    settings: Record
    stream: Record
    progress: Record
    buffer: ReplayBuffer
    forest: OnlineForest
    leaf_cache: LeafIndexCache
    q_values: Floats  # scratch, by action
    minibatch: Ints  # row IDs
    votes: Floats  # scratch: the prediction of each tree of one ensemble


@kernel
def next_action(handle: Handle, features: Floats, mask: Flags) -> int:
    """Store the observation and return an ε-greedy action (Algorithm 2). Return INVALID if the input is invalid."""
    state = handle.state
    if not replay_buffer.add_observation(state.buffer, features, mask):
        return INVALID
    settings = state.settings
    epsilon = max(settings.epsilon, settings.epsilon_start * settings.epsilon_decay**state.buffer.cursor.episode_count)
    if sample_uniform(state.stream) < epsilon or not state.progress.ensemble_size:
        return sample_allowed_action(state.stream, mask)
    _compute_q_values(state, replay_buffer.get_newest_id(state.buffer))
    return sample_greedy_action(state.stream, state.q_values, mask)


@kernel
def q_learning_step(
    handle: Handle, action: int, reward: float, features: Floats, mask: Flags, terminated: bool, truncated: bool
) -> int:
    """Store a transition and replay a minibatch (Algorithm 1, lines 4 to 23). Return 0, or INVALID on bad input."""
    state = handle.state
    if not replay_buffer.add_transition(state.buffer, action, reward, features, mask, terminated, truncated):
        return INVALID
    minibatch, progress, step_count = state.minibatch, state.progress, state.buffer.cursor.step_count
    progress.absolute_reward_sum += abs(reward)
    if math.isnan(state.settings.min_gain) and progress.absolute_reward_sum:
        state.forest.options.gain_scale = progress.absolute_reward_sum / step_count
    if step_count < len(minibatch):
        return 0
    _update_observed_ranges(state)
    if not progress.ensemble_size:
        _initialize_ensembles(state)
    for index in range(len(minibatch)):
        minibatch[index] = _sample_transition(state.buffer, state.stream)
    for index in range(len(minibatch)):
        _prefetch_transition(state, minibatch[min(index + 1, len(minibatch) - 1)])
        _replay_transition(state, minibatch[index])
    return 0


@inline
def _sample_transition(buffer: ReplayBuffer, stream: Record) -> int:
    """Return the row ID of a transition, sampled uniformly with replacement (Algorithm 1, line 5)."""
    while True:
        row_id = get_oldest_id(buffer) + sample_integer(stream, buffer.cursor.row_count - get_oldest_id(buffer))
        if buffer.rows.transitions[get_row_index(buffer, row_id)].outcome != NO_TRANSITION:
            return row_id


@inline
def _prefetch_transition(state: RLORFState, row_id: int) -> None:
    """Prefetch a transition's rows, and the cached leaves of its state and, for every action, of its next state."""
    rows, row = state.buffer.rows, get_row_index(state.buffer, row_id)
    prefetch_line(rows.x, (row,))
    prefetch_line(rows.action_masks, (row,))
    prefetch_cache_entry(state.leaf_cache, row_id, *_get_tree_range(state, rows.transitions[row].action))
    for action in range(len(state.q_values)):
        prefetch_cache_entry(state.leaf_cache, row_id + 1, *_get_tree_range(state, action))


@inline
def _replay_transition(state: RLORFState, row_id: int) -> None:
    """Update the ensemble of a transition's action toward its Q-learning target (Algorithm 1, lines 6 to 23)."""
    forest, rows, row = state.forest, state.buffer.rows, get_row_index(state.buffer, row_id)
    x, transition = rows.x[row], rows.transitions[row]
    target = np.float64(transition.reward)
    if transition.outcome != TERMINATED:
        _compute_q_values(state, row_id + 1)
        next_mask = rows.action_masks[get_row_index(state.buffer, row_id + 1)]
        target += state.settings.gamma * get_max_allowed_value(state.q_values, next_mask)
    start, stop = _get_tree_range(state, transition.action)
    leaves = state.leaf_cache.leaves[get_cache_entry(state.leaf_cache, row_id)]
    prefetch_nodes(forest.trees, start, stop, leaves)
    collect_votes(forest, start, stop, x, leaves, state.votes)
    bag_size = online_learning.draw_bag(forest, start, stop)
    online_learning.update_oobe(forest, start, stop, state.votes, target)
    online_learning.update_node(forest, bag_size, x, leaves, SampleTarget(target, 0, 1))
    replaced_tree = online_learning.weigh_temporal_knowledge(forest, start, stop)
    if replaced_tree != online_learning.NO_TREE:
        online_learning.initialize_tree(forest, replaced_tree)
        state.leaf_cache.leaves[:, replaced_tree] = 0


@inline
def _compute_q_values(state: RLORFState, row_id: int) -> None:
    """Write each ensemble's mean prediction for a row to `state.q_values`."""
    x = state.buffer.rows.x[get_row_index(state.buffer, row_id)]
    leaves = state.leaf_cache.leaves[get_cache_entry(state.leaf_cache, row_id)]
    for action in range(len(state.q_values)):
        start, stop = _get_tree_range(state, action)
        prefetch_nodes(state.forest.trees, start, stop, leaves)
        state.q_values[action] = collect_votes(state.forest, start, stop, x, leaves, state.votes)


@inline
def _update_observed_ranges(state: RLORFState) -> None:
    """Extend the threshold ranges to the new rows. A fixed `ranges` setting leaves no calibration rows."""
    buffer = state.buffer
    if len(buffer.calibration_features):
        for row_id in range(max(state.progress.scanned_row_count, get_oldest_id(buffer)), buffer.cursor.row_count):
            extend_ranges(state.forest, buffer.rows.x[get_row_index(buffer, row_id)])
        state.progress.scanned_row_count = buffer.cursor.row_count


@inline
def _initialize_ensembles(state: RLORFState) -> None:
    state.progress.ensemble_size = state.settings.trees
    for action in range(len(state.q_values)):
        for tree in range(*_get_tree_range(state, action)):
            online_learning.initialize_tree(state.forest, tree)


@inline
def _get_tree_range(state: RLORFState, action: int) -> tuple[int, int]:
    """Return `(start, stop)` of an action's ensemble. The store reserves the expanded size for each action."""
    start = action * (len(state.forest.trees.sizes) // len(state.q_values))
    return start, start + state.progress.ensemble_size
