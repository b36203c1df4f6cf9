"""ForestQ on a fixed dataset. The caller schedules tree growth and replay, and supplies the uncertainty penalties."""

import dataclasses

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Records
from qforest._core.jit import Handle, bind_kernel, kernel
from qforest.agents.forest_q.discrete import make_discrete_q_function
from qforest.agents.forest_q.learning import add_new_transitions, add_replay_blocks, fit_batch, grow_from_row
from qforest.agents.forest_q.settings import ForestQSettings
from qforest.agents.forest_q.state import make_forest_q_buffer, make_forest_q_state
from qforest.agents.replay_buffer import load_transitions, set_visible_row_count
from qforest.datasets.dataset import OfflineDataset
from qforest.forest.frozen import FrozenForest
from qforest.forest.linear import INTERCEPT, MAX_SLOPES, PER_OUTPUT, SHARED, update_polyak_average
from qforest.forest.ordering import make_output_order
from qforest.forest.relevance import mark_features_relevant, update_column_moments, update_column_weights
from qforest.forest.trees import count_used_slots

_MAX_SCREENED_ROWS = 20_000
_BATCHES_PER_CALL = 256  # a kernel cannot be interrupted


class OfflineForestQ:
    """ForestQ's learning state, with all of `dataset` in its replay buffer.

    `x` holds the dataset's rows, encoded as `columns`. Backups use only the actions in `masks`.
    """

    def __init__(
        self, settings: ForestQSettings, columns: Records, x: Floats, dataset: OfflineDataset, masks: Flags, seed: int
    ) -> None:
        row_count, actions = len(dataset), dataset.action_indices.clip(0)
        settings = dataclasses.replace(settings, replay_capacity=max(row_count + 1, 256))
        buffer = make_forest_q_buffer(settings, columns, dataset.actions.count)
        penalties = np.zeros_like(buffer.rows.action_masks, np.float32)
        q_function = make_discrete_q_function(settings, buffer)
        # Neighboring actions share nothing, since the penalties assume that a value comes from its own samples.
        q_function = q_function._replace(uncertainty_penalties=penalties, output_order=make_output_order(0))
        state = make_forest_q_state(settings, buffer, q_function, seed)
        load_transitions(buffer, x, masks, actions, dataset.rewards, dataset.terminated, dataset.is_transition)
        q_function.greedy_actions[:row_count], rewards = actions, dataset.rewards[dataset.is_transition]
        state.reward_statistics["min_reward"], state.reward_statistics["max_reward"] = rewards.min(), rewards.max()
        mean_discount = (settings.gamma or 0) * (1 - dataset.terminated[dataset.is_transition].mean())
        q_function.forest.leaves.models[0, :, SHARED, INTERCEPT] = rewards.mean() / max(
            1 - mean_discount, 1 / row_count
        )
        self._residuals = q_function.split_data.residuals[:row_count]
        self._residuals[dataset.is_transition] = rewards - rewards.mean()
        self._state, self._q_function = state, q_function
        self._dataset, self._batch_size, self._average_count = dataset, settings.replay_ratio * settings.train_every, 0
        self.trees = q_function.forest.trees
        self._grow_from_rows = bind_kernel(_grow_trees, state, np.arange(0))
        self._replay_batches = bind_kernel(_replay_batches, state, 0, 0.0)

    def compute_residual_deviations(self) -> Floats:
        """Return each action's root mean square TD error at its rows' last update, and at least that of all rows."""
        rows = self._dataset.is_transition
        squares, actions = self._residuals[rows].astype(np.float64) ** 2, self._dataset.action_indices[rows]
        sums, counts = (np.bincount(actions, weights, self._dataset.actions.count) for weights in (squares, None))
        return np.sqrt(np.maximum(sums / counts.clip(1), squares.mean()))

    def screen_features(self, is_required: Flags) -> None:
        """Weight the columns by their relevance in the first rows. Those in `is_required` are always relevant."""
        bind_kernel(_screen_features, self._state, 0, is_required)(len(self._dataset), is_required)

    def grow_trees(self, rows: Ints, action_offsets: Floats) -> None:
        """Split on the TD errors of `rows` plus `action_offsets`, which are in standard deviations of those errors."""
        original = self._residuals.copy()
        offsets = ((original[rows].std(dtype=np.float64) or 1) * action_offsets).astype(np.float32)
        self._residuals += offsets.take(self._dataset.action_indices)
        self._grow_from_rows(np.ascontiguousarray(rows, np.intp))
        self._residuals[:] = original

    def shrink_slopes(self, factor: float) -> None:
        """Multiply the per-action slopes by `factor`. The slopes that all actions share are unchanged."""
        self._q_function.forest.leaves.models[: count_used_slots(self.trees), :, PER_OUTPUT:, :MAX_SLOPES] *= factor

    def replay_transitions(self, sample_count: int, penalties: Floats, should_average: bool) -> None:
        """Fit `sample_count` random transitions, with `penalties` [row, action] subtracted from bootstrap values."""
        self._q_function.uncertainty_penalties[: len(penalties)] = penalties
        batch_count = -(-sample_count // self._batch_size)
        for batches in np.array_split(np.arange(batch_count), max(2, batch_count // _BATCHES_PER_CALL)):
            self._average_count += should_average
            self._replay_batches(len(batches), should_average / max(self._average_count, 1))

    def freeze_forest(self) -> FrozenForest:
        return self._q_function.freeze_forest()


@kernel
def _screen_features(handle: Handle, row_count: int, is_required: Flags) -> None:
    """Fit the first rows in order, as if they arrived online."""
    state, screened_count = handle.state, min(row_count, _MAX_SCREENED_ROWS)
    for row in range(0, row_count, row_count // screened_count):  # the first rows may all be of one episode
        update_column_moments(state.q_function.relevance.statistics, state.buffer.rows.x[row])
    for start in range(0, screened_count, state.settings.train_every):
        state.progress.processed_row_count = start
        set_visible_row_count(state.buffer, min(start + state.settings.train_every, screened_count) + 1)
        fit_batch(state, add_new_transitions(state, start))
    set_visible_row_count(state.buffer, row_count + 1)
    mark_features_relevant(state.q_function.relevance.statistics, is_required)
    update_column_weights(state.q_function.relevance, state.q_function.forest)


@kernel
def _grow_trees(handle: Handle, rows: Ints) -> None:
    for row in rows:
        grow_from_row(handle.state, row)


@kernel
def _replay_batches(handle: Handle, batch_count: int, averaging_rate: float) -> None:
    state = handle.state
    for _ in range(batch_count):
        fit_batch(state, add_replay_blocks(state, 0))
    update_polyak_average(state.q_function.forest, averaging_rate)
