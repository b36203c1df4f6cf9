"""Online feature selection: column weights that scale a linear forest's learning rates and split probabilities.

A column gets weight from its lag-1 autocorrelation, which state variables have, or from either of two score tests on
rows that have not been fitted yet. The slope test checks whether the sign of its learned effect predicts the error.
The curvature test detects an effect that is symmetric about the mean, and so has no slope. Any other column learns at
1/1000 of the full rate: too slowly to add noise, but enough to give its slopes a sign to test.
"""

import math
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record
from qforest._core.jit import inline, noinline
from qforest._core.rng import sample_uniform
from qforest.forest.linear import LinearForest, compute_row_width, compute_slopes, set_feature_learning_rates

_MIN_WEIGHT = 0.001
_MIN_Z_SCORE, _MAX_Z_SCORE = 2.5, 4.0  # the weight rises from 0 to 1 between these
_WINDOW_ROWS = 20_000
_DECAY = 1 - 1 / _WINDOW_ROWS
_MAX_BASE_WEIGHT, _BASE_WEIGHT_PER_ROW = 0.1, 2e-6  # every column is eventually split on, in case both tests miss it
_SLOPE_TEST, _CURVATURE_TEST = range(2)


class ColumnStatistics(NamedTuple):
    """Exponentially weighted running statistics. The last axis is the column."""

    means: Floats
    variances: Floats
    mean_squared_differences: Floats  # between consecutive rows of an episode
    mean_absolute_deviations: Floats
    curvature_scores: Floats  # [output, column]: the sum of error × (absolute deviation − its mean)
    score_sums: Floats  # [test, column]: the sum of the errors, each multiplied by its predicted sign
    score_variances: Floats  # [test, column]: the variance of that sum if the column is irrelevant
    cumulative_weights: Floats  # for sampling the columns of split tests
    counts: Ints  # two totals: rows, and pairs of consecutive rows


class FeatureRelevance(NamedTuple):
    statistics: ColumnStatistics
    feature_indices: Ints  # [column]. The one-hot columns of a categorical feature are tested together
    slopes: Floats  # scratch, by column
    effects: Floats  # scratch, by feature or column


def make_feature_relevance(feature_indices: Ints, output_count: int) -> FeatureRelevance:
    """Return zeroed statistics, with equal split probabilities for all columns."""
    count = len(feature_indices)
    sums = *np.zeros((4, count)), np.zeros((output_count, count)), *np.zeros((2, 2, count))
    statistics = ColumnStatistics._make((*sums, np.arange(1.0, count + 1), np.zeros(2, np.int64)))
    slopes = np.zeros(compute_row_width(count), np.float32)
    return FeatureRelevance(statistics, feature_indices.astype(np.uint32), slopes, np.zeros(count))


@inline
def update_column_moments(statistics: ColumnStatistics, x: Floats) -> None:
    """Add the row `x` to the running means, variances and mean absolute deviations."""
    statistics.counts[0] += 1
    rate, absolute_deviations = 1 / min(statistics.counts[0], _WINDOW_ROWS), statistics.mean_absolute_deviations
    for column in range(len(statistics.means)):
        deviation = x[column] - statistics.means[column]
        statistics.means[column] += rate * deviation
        statistics.variances[column] = (1 - rate) * (statistics.variances[column] + rate * deviation**2)
        absolute_deviations[column] += rate * (abs(deviation) - absolute_deviations[column])


@inline
def update_squared_differences(statistics: ColumnStatistics, x: Floats, next_x: Floats) -> None:
    """Add a pair of consecutive rows to the running mean squared differences."""
    statistics.counts[1] += 1
    rate, differences = 1 / min(statistics.counts[1], _WINDOW_ROWS), statistics.mean_squared_differences
    for column in range(len(differences)):
        differences[column] += rate * ((np.float64(next_x[column]) - x[column]) ** 2 - differences[column])


@inline
def update_test_scores(
    relevance: FeatureRelevance, forest: LinearForest, x: Floats, leaf_offsets: Ints, output: int, error: float
) -> None:
    """Add a row's prediction `error` to both score tests. The row must be unfitted, or noise would test as relevant."""
    statistics, effects = relevance.statistics, relevance.effects
    compute_slopes(forest, leaf_offsets, output, relevance.slopes)
    effects[:], curvatures = 0, statistics.curvature_scores[output]
    for column, feature in enumerate(relevance.feature_indices):
        effects[feature] += relevance.slopes[column] * (x[column] - statistics.means[column])
    for column, feature in enumerate(relevance.feature_indices):
        _add_score(statistics, _SLOPE_TEST, column, (error + effects[feature]) * np.sign(effects[feature]))
        curvature = error * (abs(x[column] - statistics.means[column]) - statistics.mean_absolute_deviations[column])
        _add_score(statistics, _CURVATURE_TEST, column, curvature * np.sign(curvatures[column]))
        curvatures[column] = _DECAY * curvatures[column] + curvature


@inline
def _add_score(statistics: ColumnStatistics, test: int, column: int, score: float) -> None:
    statistics.score_sums[test, column] = _DECAY * statistics.score_sums[test, column] + score
    statistics.score_variances[test, column] = _DECAY**2 * statistics.score_variances[test, column] + score**2


@inline
def mark_features_relevant(statistics: ColumnStatistics, is_relevant: Flags) -> None:
    """Give the columns where `is_relevant` is true a slope test score that maps to the full weight."""
    for column in range(len(is_relevant)):
        if is_relevant[column]:
            statistics.score_sums[_SLOPE_TEST, column] = _MAX_Z_SCORE
            statistics.score_variances[_SLOPE_TEST, column] = 1.0


@inline
def update_column_weights(relevance: FeatureRelevance, forest: LinearForest) -> None:
    """Recompute the split probabilities of the columns, and their learning rates in `forest`."""
    statistics, weights, total = relevance.statistics, relevance.effects, 0.0
    base_weight = min(_BASE_WEIGHT_PER_ROW * statistics.counts[0], _MAX_BASE_WEIGHT)
    for column in range(len(weights)):
        weight = _compute_autocorrelation_weight(statistics, column)
        for test in (_SLOPE_TEST, _CURVATURE_TEST):
            weight = max(weight, _compute_test_weight(statistics, test, column))
        weights[column] = _MIN_WEIGHT + weight
        total += weights[column]
        statistics.cumulative_weights[column] = total + base_weight * (column + 1)
    set_feature_learning_rates(forest, weights, len(weights) / total)


@inline
def sample_column(statistics: ColumnStatistics, stream: Record) -> int:
    """Return a random column index, with probability proportional to the column's weight."""
    draw, column = sample_uniform(stream) * statistics.cumulative_weights[-1], 0
    for cumulative_weight in statistics.cumulative_weights[:-1]:
        column += cumulative_weight <= draw
    return column


@noinline
def sample_differing_column(statistics: ColumnStatistics, x: Floats, other: Floats, stream: Record) -> int:
    """Return a column in which the rows `x` and `other` differ, with probability proportional to its weight, or else 0.

    In a wide and sparse observation, most columns are constant within a leaf, and a test on them would be wasted.
    """
    selected, total, previous, threshold = 0, 0.0, 0.0, 0.0
    for column, cumulative_weight in enumerate(statistics.cumulative_weights):  # weighted reservoir sampling
        total += (cumulative_weight - previous) * (x[column] != other[column])
        previous = cumulative_weight
        if total > threshold:
            selected, threshold = column, total / (1 - sample_uniform(stream))
    return selected


@inline
def _compute_autocorrelation_weight(statistics: ColumnStatistics, column: int) -> float:
    """Return the squared lag-1 autocorrelation, after shrinking it by `_MIN_Z_SCORE` standard errors."""
    if not (statistics.counts[1] and statistics.variances[column]):
        return 0.0
    correlation = 1 - statistics.mean_squared_differences[column] / (2 * statistics.variances[column])
    return max(abs(max(correlation, -1.0)) - _MIN_Z_SCORE / math.sqrt(statistics.counts[1]), 0.0) ** 2


@inline
def _compute_test_weight(statistics: ColumnStatistics, test: int, column: int) -> float:
    """Return the z-score of a test, mapped linearly to a weight in [0, 1]."""
    if statistics.score_sums[test, column] <= 0:
        return 0.0
    z_score = statistics.score_sums[test, column] / math.sqrt(statistics.score_variances[test, column])
    return min(max((z_score - _MIN_Z_SCORE) / (_MAX_Z_SCORE - _MIN_Z_SCORE), 0.0), 1.0)
