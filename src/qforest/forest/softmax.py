"""Fit a linear forest to a whole dataset as a classifier, whose outputs are the logits of a softmax.

A sample has either one input row and an output for each class, or an input row for each class and one output.
"""

import math
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record
from qforest._core.jit import Handle, bind_kernel, inline, kernel
from qforest._core.rng import sample_integer, sample_normal, shuffle_in_place
from qforest.forest import linear, linear_growth
from qforest.forest.linear import SHARED, LinearForest
from qforest.forest.relevance import make_feature_relevance
from qforest.forest.trees import LeafIndexCache, make_leaf_cache

_GROWTH_EPOCHS = _AVERAGED_EPOCHS = 12
_LABEL_SMOOTHING = 0.01  # bounds the differences between logits
_MIN_GRADIENT = 0.002  # most gradients are smaller, and are skipped
_GRADIENT_SCALE = 30.0  # a multiplier on the forest's `step_size`


class _Workspace(NamedTuple):
    forest: LinearForest
    data: linear_growth.SplitData  # its rows are the inputs of each sample in turn
    allowed: Flags  # [sample, class]
    labels: Ints  # [sample]
    stream: Record
    leaf_cache: LeafIndexCache
    order: Ints  # of the samples in the current epoch
    projection: Floats  # [output]: a random direction, which reduces a row's gradients to one residual for the splits
    leaf_offsets: Ints  # scratch: [row of the sample, tree]
    logits: Floats  # scratch, by class


def fit_softmax(forest: LinearForest, inputs: Floats, allowed: Flags, labels: Ints, stream: Record) -> None:
    """Fit the untrained `forest` by stochastic gradient descent, so that its outputs approximate log probabilities.

    `inputs` is [sample, row, column], and `allowed` is [sample, class]. The softmax leaves out the other classes.
    """
    (sample_count, row_count, column_count), tree_count = inputs.shape, len(forest.first_input)
    x = np.zeros((sample_count * row_count, linear.compute_row_width(column_count)), np.float32)
    x[:, :column_count] = inputs.reshape(len(x), column_count)
    statistics = make_feature_relevance(np.arange(column_count), 1).statistics
    statistics.means[:], statistics.variances[:] = inputs.mean((0, 1), float), inputs.var((0, 1), float)
    workspace = _Workspace(
        forest,
        linear_growth.make_split_data(x, statistics, tree_count),
        np.ascontiguousarray(allowed),
        labels.astype(np.int64),
        stream,
        make_leaf_cache(tree_count, len(x), forest.settings["memory_mb"]),
        np.arange(sample_count),
        np.zeros(allowed.shape[1] // row_count),
        np.zeros((row_count, tree_count), np.uint32),
        np.zeros(allowed.shape[1], np.float32),
    )
    run_epoch = bind_kernel(_run_epoch, workspace, 0)
    log_normalizers = [run_epoch(epoch) for epoch in range(_GROWTH_EPOCHS + _AVERAGED_EPOCHS)]
    forest.leaves.models[:, :, SHARED:], forest.leaves.growth[:] = forest.leaves.averages, 0
    linear.shift_outputs(forest, -np.mean(log_normalizers[_GROWTH_EPOCHS:]))


@kernel
def _run_epoch(handle: Handle, epoch: int) -> float:
    """Take a step on each sample in random order, and return the mean log normalizer of the softmax."""
    work, total = handle.state, 0.0
    if epoch == 0:
        linear_growth.normalize_roots(work.forest, work.data)
    shuffle_in_place(work.stream, work.order)
    for output in range(len(work.projection)):
        work.projection[output] = sample_normal(work.stream)
    for sample in work.order:
        total += _fit_sample(work, sample)
        if epoch < _GROWTH_EPOCHS:
            _grow_from_sample(work, sample)
    linear.update_polyak_average(work.forest, 1 / max(epoch + 1 - _GROWTH_EPOCHS, 1))
    return total / len(work.order)


@inline
def _fit_sample(work: _Workspace, sample: int) -> float:
    """Take one gradient step on a sample's cross-entropy, store its residuals, and return its log normalizer."""
    forest, logits, allowed, residuals = work.forest, work.logits, work.allowed[sample], work.data.residuals
    first_row, output_count = sample * len(work.leaf_offsets), len(work.projection)
    for index in range(len(work.leaf_offsets)):
        x, offsets = work.data.x[first_row + index], work.leaf_offsets[index]
        linear.find_cached_leaves(forest, work.leaf_cache, first_row + index, x, offsets)
        linear.predict_outputs(forest, x, offsets, logits[index * output_count : (index + 1) * output_count])
        residuals[first_row + index] = 0
    log_normalizer, allowed_count = _compute_log_normalizer(logits, allowed)
    for label in range(len(logits)):
        if not allowed[label]:
            continue
        index, output = label // output_count, label % output_count
        target = (label == work.labels[sample]) * (1 - _LABEL_SMOOTHING) + _LABEL_SMOOTHING / allowed_count
        gradient = target - math.exp(logits[label] - log_normalizer)
        residuals[first_row + index] += work.projection[output] * gradient
        if abs(gradient) > _MIN_GRADIENT:
            x, offsets = work.data.x[first_row + index], work.leaf_offsets[index]
            linear.fit_sample(forest, x, offsets, output, logits[label] + _GRADIENT_SCALE * gradient)
    return log_normalizer


@inline
def _compute_log_normalizer(logits: Floats, allowed: Flags) -> tuple[float, int]:
    """Return the log of the sum of the exponentials of the allowed `logits`, and their count."""
    maximum, total, count = -np.inf, 0.0, 0
    for label in range(len(logits)):
        maximum = max(maximum, logits[label]) if allowed[label] else maximum
    for label in range(len(logits)):
        if allowed[label]:
            total, count = total + math.exp(logits[label] - maximum), count + 1
    return maximum + math.log(total), count


@inline
def _grow_from_sample(work: _Workspace, sample: int) -> None:
    """Add a random row of a sample to the reservoirs of its leaves."""
    row = sample * len(work.leaf_offsets) + sample_integer(work.stream, len(work.leaf_offsets))
    entry = linear.find_cached_leaves(work.forest, work.leaf_cache, row, work.data.x[row], work.leaf_offsets[0])
    linear_growth.update_leaf_reservoirs(work.forest, work.data, work.stream, row, work.leaf_cache.leaves[entry])
