"""A Q-function on one linear forest, for actions that are few enough to evaluate all of them.

Its *head* maps a state and an action to an input and an output of the forest. See `heads.py`.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record
from qforest._core.jit import inline, make_record
from qforest._core.rng import sample_uniform
from qforest._core.simd import prefetch_line
from qforest.agents.forest_q import heads
from qforest.agents.forest_q import q_function as interface
from qforest.agents.forest_q.prior import Prior, make_prior, select_with_prior
from qforest.agents.forest_q.settings import ForestQSettings
from qforest.agents.forest_q.state import compute_batch_capacity
from qforest.agents.replay_buffer import CONTINUED, ReplayBuffer, get_newest_id, get_row_index, store_action_mask
from qforest.forest import linear, linear_growth, ordering, regularization, relevance, smoothing
from qforest.forest.frozen import FrozenForest, concatenate_forests
from qforest.forest.trees import count_used_slots
from qforest.spaces import action_selection
from qforest.spaces.action_selection import INVALID, get_max_allowed_value, get_max_value
from qforest.spaces.items import ItemLayout

# A multiplier on `split_after`. The items of a state reach different leaves, whose errors do not cancel in the argmax.
_ITEM_SPLIT_DELAY = 10


class DiscreteQFunction(NamedTuple):
    head: heads.Head
    forest: linear.LinearForest
    relevance: relevance.FeatureRelevance
    output_order: ordering.OutputOrder
    smoother: smoothing.OutputSmoother
    regularization: Record
    split_data: linear_growth.SplitData  # its `x` is the head's `inputs`
    greedy_actions: Ints  # [row]: the greedy action when the row was observed
    leaf_offsets: Ints  # [item, tree]
    q_values: Floats  # scratch, by action
    uncertainty_penalties: Floats  # [row, action]: subtracted from the Q-values in offline backups. Empty online
    prior: Prior

    def allocate_actions(self, action_count: int) -> Ints:
        return np.zeros(action_count, np.int64)

    def count_action_indices(self) -> int:
        return len(self.q_values)

    def freeze_forest(self) -> FrozenForest:
        column_count = len(self.relevance.feature_indices)
        forest = linear.freeze_forest(self.forest, column_count)
        if not self.prior.weight[0]:
            return forest
        return concatenate_forests([forest, self.prior.freeze_forest(column_count)])

    def count_frozen_trees(self) -> int:
        return len(self.forest.first_input) + len(self.prior.forest.first_input) * bool(self.prior.weight[0])

    def attach_priors(self, weight: Floats) -> Self:
        return self._replace(prior=make_prior(self.head, self.forest, len(self.relevance.feature_indices), weight))

    def shift_values(self, shift: float) -> None:
        linear.shift_outputs(self.forest, shift)
        self.regularization["shared_mean"] += shift

    def count_leaf_slots(self) -> int:
        return max(count_used_slots(self.forest.trees), self.prior.count_leaf_slots())

    def get_stored_state(self, leaf_count: int, row_count: int) -> dict[str, Any]:
        return {
            "forest": linear.get_linear_forest_arrays(self.forest, leaf_count),
            "greedy": self.greedy_actions[:row_count],
            "residuals": self.split_data.residuals[:row_count],
            "relevance": self.relevance.statistics,
            "order": self.output_order.statistics,
            "decay": self.regularization,
            "prior": linear.get_linear_forest_arrays(self.prior.forest, leaf_count) if self.prior.weight[0] else {},
        } | self.head.get_stored_state(row_count)

    def check_stored_state(self, leaf_count: int) -> None:
        for forest in (self.forest, self.prior.forest):
            linear.check_linear_forest(forest, leaf_count, len(self.relevance.feature_indices), len(self.head.inputs))


def make_discrete_q_function(
    settings: ForestQSettings, buffer: ReplayBuffer, layout: ItemLayout | None = None
) -> DiscreteQFunction:
    """Return an untrained Q-function for `buffer`. It has the per-item head if there is a `layout`."""
    (capacity, action_count), features = buffer.rows.action_masks.shape, buffer.columns["feature"]
    output_count = 1 if layout else action_count
    if layout:
        features, split_after = _get_item_features(features, layout), _ITEM_SPLIT_DELAY * settings.split_after
        settings = dataclasses.replace(settings, split_after=min(split_after, linear.MAX_SPLIT_AFTER))
    forest = linear.make_linear_forest(settings, len(features), output_count)
    tree_count, feature_relevance = len(forest.first_input), relevance.make_feature_relevance(features, output_count)
    head = (
        heads.make_per_item_head(buffer, layout, tree_count, settings.memory_mb)
        if layout
        else heads.make_joint_head(buffer, tree_count, settings.memory_mb)
    )
    return DiscreteQFunction(
        head,
        forest,
        feature_relevance,
        ordering.make_output_order(output_count),
        smoothing.make_output_smoother(0),
        make_record(regularization.REGULARIZATION_DTYPE),
        linear_growth.make_split_data(head.inputs, feature_relevance.statistics, tree_count),
        np.zeros(capacity, buffer.rows.transitions.dtype["action"]),
        np.zeros((compute_batch_capacity(settings), tree_count), np.uint32),
        np.zeros(action_count, np.float32),
        np.zeros((0, action_count), np.float32),
        make_prior(head, forest, len(features)),
    )


def _get_item_features(features: Ints, layout: ItemLayout) -> Ints:
    """Return a feature index for each column of an item's input, given those of the encoded columns."""
    attributes = features[layout.item_columns[0]]
    item_features = np.concat([attributes, attributes + len(features), features[layout.shared_columns]])
    return np.unique_inverse(item_features).inverse_indices


@interface.is_valid_mask.register(DiscreteQFunction)
def _is_valid_mask(q: DiscreteQFunction, mask: Flags) -> bool:
    return action_selection.count_allowed_actions(mask) > 0


@interface.store_mask.register(DiscreteQFunction)
def _store_mask(q: DiscreteQFunction, buffer: ReplayBuffer, mask: Flags) -> None:
    store_action_mask(buffer, mask)


@interface.select_action.register(DiscreteQFunction)
def _select_action(
    q: DiscreteQFunction, x: Floats, row_id: int, mask: Flags, stream: Record, temperature: float
) -> int:
    greedy = select_greedy(q, x, row_id, mask)
    if row_id != interface.UNSTORED_ROW_ID:
        q.greedy_actions[row_id % len(q.greedy_actions)] = greedy
    return sample_softmax(q, mask, stream, temperature) if temperature else greedy


@inline
def select_greedy(q: DiscreteQFunction, x: Floats, row_id: int, mask: Flags) -> int:
    """Return the greedy action for the encoded row `x`."""
    heads.find_action_leaves(q.head, q.forest, x, row_id, 0, q.leaf_offsets[0])
    heads.predict_q_values(q.head, q.forest, x, row_id, q.leaf_offsets[0], q.q_values)
    if q.prior.weight[0]:
        return select_with_prior(q.prior, x, row_id, 0, mask, q.q_values)
    return action_selection.select_greedy_action(q.q_values, mask)


@inline
def sample_softmax(q: DiscreteQFunction, mask: Flags, stream: Record, temperature: float) -> int:
    """Return a sample from the softmax of the values that `select_greedy` has just maximized."""
    values = q.prior.scores if q.prior.weight[0] else q.q_values
    return action_selection.sample_softmax_action(stream, values, mask, temperature)


@interface.sample_action.register(DiscreteQFunction)
def _sample_action(q: DiscreteQFunction, stream: Record, mask: Flags, actions: Ints, index: int) -> None:
    actions[index] = action_selection.sample_allowed_action(stream, mask)


@interface.select_if_allowed.register(DiscreteQFunction)
def _select_if_allowed(q: DiscreteQFunction, action: int, mask: Flags) -> int:
    return action if mask[action] else INVALID


@interface.store_action.register(DiscreteQFunction)
def _store_action(q: DiscreteQFunction, buffer: ReplayBuffer, row_id: int, action: int) -> None:
    buffer.rows.transitions[get_row_index(buffer, row_id)].action = action


@inline
def _find_row_leaves(q: DiscreteQFunction, buffer: ReplayBuffer, row_id: int, item: int) -> int:
    """Store under `item` the leaves of a row and its action, and return their entry in the head's leaf cache."""
    row = get_row_index(buffer, row_id)
    x, action = buffer.rows.x[row], buffer.rows.transitions[row].action
    return heads.find_action_leaves(q.head, q.forest, x, row_id, action, q.leaf_offsets[item])


@interface.update_input_statistics.register(DiscreteQFunction)
def _update_input_statistics(q: DiscreteQFunction, buffer: ReplayBuffer, first_id: int, max_effect: float) -> None:
    statistics, rows = q.relevance.statistics, buffer.rows
    for row_id in range(first_id, get_newest_id(buffer)):
        row, next_row = get_row_index(buffer, row_id), get_row_index(buffer, row_id + 1)
        _find_row_leaves(q, buffer, row_id, 0)
        relevance.update_column_moments(statistics, q.head.inputs[row])
        if linear.has_outlier(q.head.inputs[row]):
            linear.clear_extrapolating_slopes(q.forest, q.head.inputs[row], q.leaf_offsets[0], max_effect)
        if rows.transitions[row].outcome == CONTINUED:
            heads.update_autocorrelation(q.head, statistics, row, rows.transitions[row].action, rows.x[next_row])


@interface.normalize_inputs.register(DiscreteQFunction)
def _normalize_inputs(q: DiscreteQFunction) -> None:
    linear_growth.normalize_roots(q.forest, q.split_data)


@interface.evaluate_row.register(DiscreteQFunction)
def _evaluate_row(q: DiscreteQFunction, buffer: ReplayBuffer, row_id: int, item: int) -> interface.RowValues:
    row, q_values = get_row_index(buffer, row_id), q.q_values
    _find_row_leaves(q, buffer, row_id, item)
    heads.predict_q_values(q.head, q.forest, buffer.rows.x[row], row_id, q.leaf_offsets[item], q_values)
    if len(q.uncertainty_penalties):
        for index in range(len(q_values)):
            q_values[index] -= q.uncertainty_penalties[row, index]
    action, mask = buffer.rows.transitions[row].action, buffer.rows.action_masks[row]
    max_value, max_allowed = get_max_value(q_values), get_max_allowed_value(q_values, mask)
    if q.prior.weight[0]:  # bootstrap from the action that the policy selects
        x = buffer.rows.x[row]
        max_value = max_allowed = q_values[select_with_prior(q.prior, x, row_id, action, mask, q_values)]
    return interface.RowValues(max_value, max_allowed, q_values[action], action == q.greedy_actions[row])


@interface.add_held_out_error.register(DiscreteQFunction)
def _add_held_out_error(q: DiscreteQFunction, buffer: ReplayBuffer, row: int, item: int, td_error: float) -> None:
    x, output = q.head.inputs[row], heads.get_output(q.head, buffer.rows.transitions[row].action)
    ordering.update_order_statistics(q.output_order, q.forest, x, q.leaf_offsets[item], output, td_error)
    if q.forest.settings.regularization:
        regularization.update_strength(q.regularization, q.forest, x, q.leaf_offsets[item], output, td_error)
    if q.forest.settings.screening:
        relevance.update_test_scores(q.relevance, q.forest, x, q.leaf_offsets[item], output, td_error)


@interface.update_learning_rates.register(DiscreteQFunction)
def _update_learning_rates(q: DiscreteQFunction, step_size: float) -> None:
    q.forest.settings.step_size = step_size * regularization.compute_step_factor(q.regularization)
    ordering.update_neighbor_sharing(q.output_order, q.forest)
    if q.forest.settings.screening:
        relevance.update_column_weights(q.relevance, q.forest)


@interface.compute_regularization_strength.register(DiscreteQFunction)
def _compute_regularization_strength(q: DiscreteQFunction) -> float:
    return regularization.compute_strength(q.regularization)


@interface.prefetch_item.register(DiscreteQFunction)
def _prefetch_item(q: DiscreteQFunction, row: int, item: int) -> None:
    prefetch_line(q.leaf_offsets, (item,))
    prefetch_line(q.leaf_offsets, (item, q.leaf_offsets.shape[1] - 1))
    prefetch_line(q.head.inputs, (row,))


@interface.fit_item.register(DiscreteQFunction)
def _fit_item(q: DiscreteQFunction, buffer: ReplayBuffer, row: int, item: int, target: float) -> None:
    output = heads.get_output(q.head, buffer.rows.transitions[row].action)
    q.split_data.residuals[row] = linear.fit_sample(q.forest, q.head.inputs[row], q.leaf_offsets[item], output, target)


@interface.grow_trees.register(DiscreteQFunction)
def _grow_trees(q: DiscreteQFunction, buffer: ReplayBuffer, stream: Record, row_id: int) -> None:
    probability = regularization.compute_growth_probability(q.regularization)
    if probability == 1 or sample_uniform(stream) < probability:
        leaves = q.head.leaf_cache.leaves[_find_row_leaves(q, buffer, row_id, 0)]
        linear_growth.update_leaf_reservoirs(q.forest, q.split_data, stream, get_row_index(buffer, row_id), leaves)


@interface.renormalize_leaves.register(DiscreteQFunction)
def _renormalize_leaves(q: DiscreteQFunction) -> None:
    linear_growth.renormalize_leaves(q.forest, q.split_data)


@interface.average_and_decay.register(DiscreteQFunction)
def _average_and_decay(q: DiscreteQFunction, rate: float, decay_duration: float) -> None:
    decay = regularization.compute_decay_rate(q.regularization) * decay_duration
    smoothing.smooth_outputs(q.smoother, q.forest, decay)  # first, so that the average is smooth
    linear.update_polyak_average(q.forest, rate)
    regularization.apply_weight_decay(q.regularization, q.forest, decay)
