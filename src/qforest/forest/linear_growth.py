"""Leaf splitting in a linear forest: a leaf with enough samples splits on the best of a few random tests.

Each leaf keeps a reservoir sample of its rows. A test is scored by the variance of their residuals that it explains.
"""

import math
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints, Record, Records
from qforest._core.jit import cold, inline, noinline
from qforest._core.rng import sample_integer, sample_normal, sample_uniform
from qforest._core.simd import load_vector, store_vector, sum_lanes
from qforest.forest import linear, trees
from qforest.forest.linear import CENTER, INTERCEPT, MAX_SLOPES, PRECISION, RESERVOIR_SIZE, SHARED, LinearForest
from qforest.forest.relevance import ColumnStatistics, sample_column, sample_differing_column

_BAGGING_PROBABILITY = 1 - 1 / math.e  # that a bootstrap sample contains a given row
_MIN_SAMPLES_LEAF = 4
_MIN_RENORMALIZATION_ROWS = 16


class SplitData(NamedTuple):
    """The rows that the reservoirs index, and scratch space for choosing a split."""

    x: Floats  # [row, column]
    residuals: Floats  # [row]: the error when the row was last fitted
    statistics: ColumnStatistics
    rows: Ints  # scratch: the valid rows of one reservoir
    candidate: Records  # scratch: one test
    leaves: Ints  # scratch for `descend_trees`
    pending: Ints  # scratch for `descend_trees`


def make_split_data(x: Floats, statistics: ColumnStatistics, tree_count: int) -> SplitData:
    rows, candidate = np.zeros(RESERVOIR_SIZE, np.uint32), np.zeros(1, trees.NODE_DTYPE)
    leaves, pending = np.zeros(tree_count, trees.NODE_INDEX_DTYPE), np.zeros(tree_count, np.uint32)
    return SplitData(x, np.zeros(len(x), np.float32), statistics, rows, candidate, leaves, pending)


@cold
def normalize_roots(forest: LinearForest, data: SplitData) -> None:
    """Set each root's center and precision from the running means and variances of the columns."""
    for tree in range(len(forest.first_input)):
        for lane in range(_count_slopes(data)):
            column = forest.first_input[tree] + lane
            forest.leaves.models[0, tree, CENTER, lane] = data.statistics.means[column]
            forest.leaves.models[0, tree, PRECISION, lane] = 1 / (_count_slopes(data) * _get_variance(data, column))


@cold
def renormalize_leaves(forest: LinearForest, data: SplitData) -> None:
    """Recompute each leaf's center and precision from its reservoir. Predictions do not change.

    The distribution of the rows moves as the policy improves, and a stale normalization slows the gradient steps.
    """
    for tree in range(len(forest.first_input)):
        for node in range(forest.trees.sizes[tree]):
            if forest.trees.nodes[node, tree].child <= 0:
                slot = trees.get_leaf_slot(forest.trees, node, tree)
                row_count = _collect_valid_rows(forest, data, forest.leaves.growth[slot, tree], node, tree)
                if row_count >= _MIN_RENORMALIZATION_ROWS:
                    _normalize_leaf(forest, data, data.rows[:row_count], slot, tree)


@inline
def update_leaf_reservoirs(forest: LinearForest, data: SplitData, stream: Record, row: int, leaves: Ints) -> None:
    """Add `row` to its `leaves` in a random subset of the trees, and split those that reach `min_samples_split`."""
    for tree in range(len(leaves)):
        if sample_uniform(stream) >= _BAGGING_PROBABILITY or not trees.has_capacity(forest.trees, tree):
            continue
        growth = forest.leaves.growth[trees.get_leaf_slot(forest.trees, leaves[tree], tree), tree]
        count = growth.sample_count
        index = count if count < RESERVOIR_SIZE else sample_integer(stream, count + 1)
        if index < RESERVOIR_SIZE:
            growth.reservoir[index] = row
        growth.sample_count += 1
        if growth.sample_count >= growth.min_samples_split:
            _split_leaf(forest, data, stream, leaves[tree], tree)


@cold
def _split_leaf(forest: LinearForest, data: SplitData, stream: Record, leaf: int, tree: int) -> None:
    """Split on the best valid candidate test, if there is one. The children inherit the leaf's models."""
    slot = trees.get_leaf_slot(forest.trees, leaf, tree)
    growth, test, candidate = forest.leaves.growth[slot, tree], forest.trees.nodes[leaf, tree], data.candidate[0]
    rows = data.rows[: _collect_valid_rows(forest, data, growth, leaf, tree)]
    growth.sample_count = 0
    if len(rows) < 2 * _MIN_SAMPLES_LEAF:
        return
    candidate.child, best_gain = test.child, -1.0
    for _ in range(forest.settings.tests):
        _sample_test(candidate, data, rows, forest.settings, stream)
        gain = _compute_gain(candidate, data, rows)
        if gain > best_gain:
            best_gain, forest.trees.nodes[leaf, tree] = gain, candidate
    if best_gain < 0:
        return
    right_slot = trees.add_children(forest.trees, leaf, tree)
    growth.min_samples_split = min(growth.min_samples_split * forest.settings.split_growth, linear.MAX_SAMPLE_COUNT)
    forest.leaves.growth[right_slot, tree].min_samples_split = growth.min_samples_split
    for vectors in (forest.leaves.models, forest.leaves.averages):
        for vector in range(vectors.shape[2]):
            store_vector(vectors, (right_slot, tree, vector), load_vector(vectors, (slot, tree, vector)))
    left_count = _partition_rows(test, data, rows)
    _normalize_leaf(forest, data, rows[:left_count], slot, tree)
    _normalize_leaf(forest, data, rows[left_count:], right_slot, tree)


@inline
def _collect_valid_rows(forest: LinearForest, data: SplitData, growth: Record, leaf: int, tree: int) -> int:
    """Copy the reservoir rows that still reach `leaf` to `data.rows`, and return their count.

    The other rows have been overwritten in the ring buffer since they were sampled.
    """
    count = 0
    for index in range(min(growth.sample_count, RESERVOIR_SIZE)):
        row = data.rows[count] = growth.reservoir[index]
        data.leaves[tree] = 0
        trees.descend_trees(forest.trees, tree, tree + 1, data.x[row], data.leaves, data.pending)
        count += data.leaves[tree] == leaf
    return count


@inline
def _sample_test(test: Record, data: SplitData, rows: Ints, settings: Record, stream: Record) -> None:
    """Set `test` to a random direction, with its threshold at the midpoint of two random `rows`."""
    if settings.contrastive_tests:
        x, other = _sample_row_pair(data, rows, stream)
        test.first = sample_differing_column(data.statistics, x, other, stream)
        test.second = sample_differing_column(data.statistics, x, other, stream)
        test.mix = _sample_mix(test, data, settings.oblique, stream)
    else:
        test.first, test.second = sample_column(data.statistics, stream), sample_column(data.statistics, stream)
        test.mix = _sample_mix(test, data, settings.oblique, stream)
        x, other = _sample_row_pair(data, rows, stream)
    test.threshold = (trees.compute_projection(test, x) + trees.compute_projection(test, other)) / 2


@inline
def _sample_row_pair(data: SplitData, rows: Ints, stream: Record) -> tuple[Floats, Floats]:
    return data.x[rows[sample_integer(stream, len(rows))]], data.x[rows[sample_integer(stream, len(rows))]]


@inline
def _sample_mix(test: Record, data: SplitData, oblique: float, stream: Record) -> float:
    """Return the coefficient of the test's second column, which is nonzero with probability `oblique`."""
    if test.first == test.second or sample_uniform(stream) >= oblique:
        return 0.0
    return sample_normal(stream) * math.sqrt(_get_variance(data, test.first) / _get_variance(data, test.second))


@inline
def _compute_gain(test: Record, data: SplitData, rows: Ints) -> float:
    """Return a multiple of the residual variance that `test` explains, or −1 if a child would have too few rows."""
    right_count, right_sum, total = 0, 0.0, 0.0
    for row in rows:
        is_right = trees.is_above_threshold(test, data.x[row])
        right_count += is_right
        right_sum += is_right * data.residuals[row]
        total += data.residuals[row]
    left_count = len(rows) - right_count
    if min(left_count, right_count) < _MIN_SAMPLES_LEAF:
        return -1.0
    return left_count * right_count * (right_sum / right_count - (total - right_sum) / left_count) ** 2


@inline
def _partition_rows(test: Record, data: SplitData, rows: Ints) -> int:
    """Reorder `rows` so that those of the left child come first, and return their count."""
    left_count = 0
    for index in range(len(rows)):
        if not trees.is_above_threshold(test, data.x[rows[index]]):
            rows[left_count], rows[index] = rows[index], rows[left_count]
            left_count += 1
    return left_count


@noinline
def _normalize_leaf(forest: LinearForest, data: SplitData, rows: Ints, slot: int, tree: int) -> None:
    """Set a leaf's center and precision from `rows`, and adjust its intercepts so that predictions do not change."""
    models, averages = forest.leaves.models[slot, tree], forest.leaves.averages[slot, tree]
    old_center = load_vector(models, (CENTER,))
    for lane in range(_count_slopes(data)):
        column = forest.first_input[tree] + lane
        total = square_sum = 0.0
        for row in rows:
            value = np.float64(data.x[row, column])
            total, square_sum = total + value, square_sum + value**2
        mean, variance_floor = total / len(rows), forest.settings.variance_floor * _get_variance(data, column)
        variance = max(square_sum / len(rows) - mean**2, 0) + variance_floor
        models[CENTER, lane], models[PRECISION, lane] = mean, 1 / (_count_slopes(data) * variance)
    shift = load_vector(models, (CENTER,)) - old_center
    for model in range(len(averages)):
        models[SHARED + model, INTERCEPT] += sum_lanes(shift * load_vector(models, (SHARED + model,)))
        averages[model, INTERCEPT] += sum_lanes(shift * load_vector(averages, (model,)))


@inline
def _count_slopes(data: SplitData) -> int:
    return min(len(data.statistics.means), MAX_SLOPES)


@inline
def _get_variance(data: SplitData, column: int) -> float:
    """Return a column's running variance, or 1 if it has been constant: its first change will be scaled to 1."""
    variance = data.statistics.variances[column]
    return max(variance, 1e-24) if variance else 1.0
