"""Supervised learning with one online random forest. One output is a regression, and several are one-hot classes."""

import math
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints, Record, Records
from qforest._core.jit import Handle, inline, kernel, make_record
from qforest.forest import online_learning
from qforest.forest.moments import COUNT, SUMS, TOTAL, SampleTarget, get_cell, prefetch_table
from qforest.forest.online import OnlineForest, collect_votes, make_vote_buffer
from qforest.forest.trees import NODE_INDEX_DTYPE
from qforest.spaces import columns as encoding
from qforest.spaces.observations import Feature

COUNTERS_DTYPE = np.dtype(
    [
        ("output_count", np.int64),
        ("row_count", np.int64),  # learned so far
        ("planned_row_count", np.int64),  # the total over all epochs of `fit`
        ("is_eta_adaptive", np.int64),
        ("target_mean", np.float64),
        ("target_variance", np.float64),
        ("oob_row_count", np.int64),
        ("oob_loss", np.float64),  # summed over those rows
    ]
)

MIN_ETA = 8

_CALIBRATION_ROWS = 128
_RECENT_ROWS = 32
_MAX_INTERPOLATION = 0.5
_ERROR_TOLERANCE = 0.5  # in standard deviations of the target: Algorithm 5 counts a larger residual as an error


class EstimatorState(NamedTuple):
    forest: OnlineForest
    columns: Records  # the scaling of the features
    value_samples: Records  # for `refine_scaling`
    target_column: Records  # the scaling of a regression target
    counters: Record
    x: Floats  # the current row, scaled
    y: Floats  # the current target, scaled
    leaves: Ints  # [tree]: the leaf that holds `x`
    votes: Floats  # [tree]
    weights: Floats  # [tree]: the reciprocal of that leaf's sample count


def make_estimator_state(forest: OnlineForest, output_count: int) -> EstimatorState:
    """Return the state of an unfitted estimator, and set the options of the new `forest` for supervised learning."""
    tree_count, feature_count = len(forest.trees.sizes), len(forest.ranges)
    forest.options["max_interpolation"], forest.options["has_inherited_votes"] = _MAX_INTERPOLATION, True
    forest = forest._replace(ranges=np.zeros((feature_count, _RECENT_ROWS)))
    columns, target_column = (encoding.make_columns([Feature("x")] * count) for count in (feature_count, 1))
    value_samples, counters = encoding.make_value_samples(feature_count), make_record(COUNTERS_DTYPE)
    counters["output_count"] = output_count
    x, y = np.zeros(feature_count, np.float32), np.zeros(1, np.float32)
    tree_arrays = np.zeros(tree_count, NODE_INDEX_DTYPE), make_vote_buffer(tree_count), np.zeros(tree_count)
    return EstimatorState(forest, columns, value_samples, target_column, counters, x, y, *tree_arrays)


@kernel
def predict_rows(handle: Handle, rows: Floats, predictions: Floats) -> None:
    """Write each row's regression value or class probabilities to `predictions`."""
    state = handle.state
    for row in range(len(rows)):
        _write_prediction(state, _collect_row_votes(state, rows[row]), predictions[row])


@kernel
def learn_rows(handle: Handle, rows: Floats, targets: Floats, predictions: Floats) -> None:
    """Learn `rows` in order. A class is given by its index. A nonempty `predictions` gets prequential predictions."""
    state = handle.state
    if not state.counters.row_count:
        encoding.fit_scaling(state.columns, rows[:_CALIBRATION_ROWS])
        for features in rows[:_CALIBRATION_ROWS]:
            encoding.refine_scaling(state.columns, state.value_samples, features, rows[:0])
        _update_eta(state)
        for tree in range(len(state.leaves)):
            online_learning.initialize_tree(state.forest, tree)
    for row in range(len(rows)):
        encoding.scale_constant_columns(state.columns, rows[row])
        encoding.refine_scaling(state.columns, state.value_samples, rows[row], state.forest.ranges.T)
        mean_vote = _collect_row_votes(state, rows[row])
        if len(predictions):
            _write_prediction(state, mean_vote, predictions[row])
        _learn_row(state, targets[row])


@inline
def _collect_row_votes(state: EstimatorState, features: Floats) -> float:
    """Set `state.x`, `state.leaves` and `state.votes` for `features`, and return the mean vote."""
    encoding.encode_columns(state.columns, features, state.x)
    state.leaves[:] = 0
    return collect_votes(state.forest, 0, len(state.leaves), state.x, state.leaves, state.votes)


@inline
def _write_prediction(state: EstimatorState, mean_vote: float, prediction: Floats) -> None:
    """Write the mean vote in the target's units, or each class's frequency averaged over the current leaves."""
    if len(prediction) == 1:
        column = state.target_column[0]
        prediction[0] = column.offset + (mean_vote / column.scale if column.scale else 0.0)
        return
    tree_count, tables, leaf_offsets = len(state.leaves), state.forest.tables, state.forest.scratch.leaf_offsets
    for tree in range(tree_count):
        online_learning.select_leaf(state.forest, tree, state.leaves[tree])
        prefetch_table(tables, leaf_offsets[tree], COUNT, len(prediction))
    prediction[:] = 0
    for tree in range(tree_count):
        sample_count = get_cell(tables, leaf_offsets[tree], COUNT, TOTAL)
        state.weights[tree] = 1 / sample_count if sample_count else 0.0
        if not sample_count:
            prediction[int(state.votes[tree])] += 1
    for output in range(len(prediction)):
        total = prediction[output]
        for tree in range(tree_count):
            total += state.weights[tree] * get_cell(tables, leaf_offsets[tree], SUMS + output, TOTAL)
        prediction[output] = total / tree_count


@inline
def _learn_row(state: EstimatorState, raw_target: Floats) -> None:
    """Update the forest with the current row, by online bagging and temporal knowledge weighting."""
    forest, tree_count, output_count = state.forest, len(state.leaves), state.counters.output_count
    state.counters.row_count += 1
    _update_eta(state)
    y = raw_target[0] if output_count > 1 else _scale_target(state, raw_target)
    for column in range(len(state.x)):
        forest.ranges[column, state.counters.row_count % _RECENT_ROWS] = state.x[column]
    bag_size = online_learning.draw_bag(forest, 0, tree_count)
    _update_oob_loss(state, y)
    online_learning.update_oobe(forest, 0, tree_count, state.votes, y)
    target = SampleTarget(1.0, int(y), output_count) if output_count > 1 else SampleTarget(y, 0, output_count)
    online_learning.update_node(forest, bag_size, state.x, state.leaves, target)
    replaced_tree = online_learning.weigh_temporal_knowledge(forest, 0, tree_count)
    if replaced_tree != online_learning.NO_TREE:
        online_learning.initialize_tree(forest, replaced_tree)


@inline
def _update_eta(state: EstimatorState) -> None:
    """Set the default `eta` to the cube root of a tree's row count: on large data, fewer splits generalize better."""
    settings, row_count = state.forest.settings, max(state.counters.row_count, state.counters.planned_row_count)
    if state.counters.is_eta_adaptive:
        settings.eta = max(np.cbrt(min(row_count, 1 / settings.phi)), MIN_ETA)
    state.forest.options.grace_period = settings.eta


@inline
def _scale_target(state: EstimatorState, raw_target: Floats) -> float:
    """Return the scaled regression target. Its running standard deviation becomes the unit of gains and errors."""
    counters, options = state.counters, state.forest.options
    if counters.row_count == 1:  # an offset from more targets would leak them into prequential predictions
        state.target_column[0].offset = raw_target[0]
    encoding.scale_constant_columns(state.target_column, raw_target)
    encoding.encode_columns(state.target_column, raw_target, state.y)
    rate, deviation = 1 / counters.row_count, state.y[0] - counters.target_mean
    counters.target_mean += rate * deviation
    counters.target_variance = (1 - rate) * (counters.target_variance + rate * deviation**2)
    options.gain_scale = math.sqrt(counters.target_variance) if counters.target_variance else 1.0
    options.error_tolerance = _ERROR_TOLERANCE * options.gain_scale
    return np.float64(state.y[0])


@inline
def _update_oob_loss(state: EstimatorState, y: float) -> None:
    """Add the squared error of the out-of-bag trees' mean vote, or the 0-1 loss of their majority vote."""
    poisson_counts, counters, oob_tree_count, vote_sum = state.forest.scratch.poisson_counts, state.counters, 0, 0.0
    for tree in range(len(poisson_counts)):
        oob_tree_count += poisson_counts[tree] == 0
    if not oob_tree_count:
        return
    counters.oob_row_count += 1
    if counters.output_count == 1:
        for tree in range(len(poisson_counts)):
            vote_sum += (poisson_counts[tree] == 0) * state.votes[tree]
        counters.oob_loss += (vote_sum / oob_tree_count - y) ** 2
        return
    majority_class = max_count = 0
    for output in range(counters.output_count):
        vote_count = 0
        for tree in range(len(poisson_counts)):
            vote_count += (poisson_counts[tree] == 0) & (state.votes[tree] == output)
        majority_class, max_count = (output, vote_count) if vote_count > max_count else (majority_class, max_count)
    counters.oob_loss += majority_class != y
