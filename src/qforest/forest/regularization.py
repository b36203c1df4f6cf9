"""The strength of a linear forest's regularization, which follows its errors on rows that it has not fitted yet.

The strength sets a weight decay on every tree but the shallowest, a lower learning rate and a delay of the splits.
Under the right strength the forest is calibrated: a new row's error is uncorrelated with what the penalized trees
predict. If they overfit, that correlation is negative, and drives the strength up. Otherwise it falls to 0.

Only the models of single outputs are tested. They decide the action, and the shared models have so much gradient noise
that they would always appear to overfit.
"""

import math

import numpy as np

from qforest._core.arrays import Floats, Ints, Record
from qforest._core.jit import cold, inline
from qforest.forest import linear
from qforest.forest.linear import LinearForest

REGULARIZATION_DTYPE = np.dtype(
    [
        ("sample_count", np.int64),
        ("log_rate", float),  # log(1 + decay rate / _RATE_UNIT)
        ("shared_mean", float),  # of the predictions of the penalized trees' shared models
        ("output_mean", float),  # of those of their models for the fitted output
        ("output_variance", float),
        ("mean_squared_error", float),
    ]
)

_WINDOW_SAMPLES = 1_000
_RATE_UNIT, _MAX_LOG_RATE = 0.4, 5.0
_CORRELATION_TOLERANCE = 0.01  # a weaker negative correlation is not worth the bias of a decay
_MAX_CORRELATION_TERM = 10.0
_MIN_TREES_PER_FREE_TREE = 6
_MIN_STEP_FACTOR = 0.1
_SPLIT_DELAY_PER_RATE = 0.1


@inline
def update_strength(
    statistics: Record, forest: LinearForest, x: Floats, leaf_offsets: Ints, output: int, error: float
) -> None:
    """Take a Robbins-Monro step on the log rate, from the prediction `error` of a row that has not been fitted."""
    tree_count = _count_penalized_trees(forest)
    if not tree_count:
        return
    shared, own = linear.predict_leaf_means(forest, x, leaf_offsets[:tree_count], output)
    statistics.sample_count += 1
    weight = 1 / min((statistics.sample_count + 3) / 4, _WINDOW_SAMPLES)
    deviation = own - statistics.output_mean
    statistics.shared_mean += weight * (shared - statistics.shared_mean)
    statistics.output_mean += weight * deviation
    statistics.output_variance += weight * (deviation**2 - statistics.output_variance)
    statistics.mean_squared_error += weight * (error**2 - statistics.mean_squared_error)
    scale = math.sqrt(statistics.output_variance * statistics.mean_squared_error)
    if scale > 0:
        correlation = min(max(deviation * error / scale, -_MAX_CORRELATION_TERM), _MAX_CORRELATION_TERM)
        step = (correlation + _CORRELATION_TOLERANCE) / math.sqrt(statistics.sample_count + _WINDOW_SAMPLES)
        statistics.log_rate = min(max(statistics.log_rate - step, 0.0), _MAX_LOG_RATE)


@inline
def compute_strength(statistics: Record) -> float:
    """Return the strength, from 0 where the deep trees generalize to 1 where they fit mostly noise."""
    return statistics.log_rate / _MAX_LOG_RATE


@inline
def compute_decay_rate(statistics: Record) -> float:
    """Return the exponential rate of the weight decay, per time in which the training data is renewed."""
    return _RATE_UNIT * (math.exp(statistics.log_rate) - 1)


@inline
def compute_step_factor(statistics: Record) -> float:
    """Return the multiplier on `step_size`. A maximum over the outputs turns their gradient noise into a bias."""
    return _MIN_STEP_FACTOR ** (compute_strength(statistics) ** 2)


@inline
def compute_growth_probability(statistics: Record) -> float:
    """Return the probability that a new row counts toward splits."""
    return 1 / (1 + _SPLIT_DELAY_PER_RATE * compute_decay_rate(statistics))


@cold
def apply_weight_decay(statistics: Record, forest: LinearForest, decay: float) -> None:
    """Shrink the penalized trees by the factor exp(−`decay`).

    They shrink toward their mean prediction. Bootstrapping would multiply a bias toward 0 by the horizon.
    """
    if decay > 0:
        tree_count, factor = _count_penalized_trees(forest), math.exp(-decay)
        linear.shrink_trees(forest, tree_count, factor, statistics.shared_mean, statistics.output_mean)


@inline
def _count_penalized_trees(forest: LinearForest) -> int:
    """Return the number of trees before the free ones: one for each group of columns, unless that leaves too few."""
    tree_count = len(forest.first_input)
    return tree_count - min(forest.group_count, max(tree_count // _MIN_TREES_PER_FREE_TREE, 1))
