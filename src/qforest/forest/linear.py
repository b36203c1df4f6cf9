"""A forest with linear leaf models, fitted jointly: every tree takes a gradient step on the whole forest's error.

A leaf has one model per output, and one that all outputs share. A model is one SIMD vector: slopes on up to 15
columns, relative to the leaf's center, and an intercept in the last lane. With more columns, each tree has slopes on
one group of 15. Split tests may use any column.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from qforest._core import simd
from qforest._core.arrays import Floats, Ints, Record, Records
from qforest._core.jit import cold, inline, noinline
from qforest._core.settings import Settings, setting
from qforest._core.simd import Vector, load_vector, store_vector, sum_lanes
from qforest._core.storage import check_stored, is_in_range
from qforest.forest import trees
from qforest.forest.frozen import FrozenForest, freeze_trees
from qforest.forest.trees import (
    LeafIndexCache,
    TreeStore,
    count_used_slots,
    descend_trees,
    get_leaf_slot,
    get_used_nodes,
)

LANE_COUNT = simd.CACHE_LINE_BYTES // 4
MAX_SLOPES = INTERCEPT = LANE_COUNT - 1  # the slopes fill the lanes before the intercept's
CENTER, PRECISION, SHARED, PER_OUTPUT = range(4)  # a leaf's vectors. The model of output k is at PER_OUTPUT + k
RESERVOIR_SIZE = 48
MAX_SAMPLE_COUNT = 2**30  # per leaf
MAX_SPLIT_AFTER = 10**9
OUTLIER_DISTANCE = 100.0  # in a column's scaled units, or in a leaf's standard deviations

LEAF_GROWTH_DTYPE = np.dtype(
    [("sample_count", np.int32), ("min_samples_split", np.int32), ("reservoir", np.uint32, RESERVOIR_SIZE)]
)

_NARROW_COLUMN_COUNT = 36
_SHARING_RADIUS = 0.35  # as a fraction of the output count
_KERNEL_PEAK, _OWN_WEIGHT = 0.65, 0.15  # multipliers on `step_size` under full sharing. The fitted output gets both
_SLOPE_MASK = (np.arange(LANE_COUNT) < MAX_SLOPES).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class LinearForestSettings(Settings):
    trees: int = setting(24, "The number of trees. It is raised to at least one per 15 features.", 1, 1024)
    max_leaves: int = setting(512, "The maximum number of leaves per tree.", 1, 2**15)
    memory_mb: float = setting(512.0, "The forest stops growing at this size, in MB.", 0, 10**5)
    split_after: int = setting(100, "The number of samples that a root needs before it splits.", 8, MAX_SPLIT_AFTER)
    split_spread: float = setting(1000.0, "A few trees need up to this multiple of it, and stay shallow.", 1, 10**6)
    screening: bool = setting(True, "Ignore a feature with no autocorrelation until it is shown to be predictive.")
    split_growth: float = setting(1.3, "Each level multiplies the samples needed to split by this.", 1, 100)
    tests: int = setting(6, "Candidate tests per split. Beyond 36 features, it grows as their square root.", 1, 1024)
    contrastive_tests: bool = setting(True, "A candidate test uses features in which two rows of the leaf differ.")
    oblique: float = setting(0.5, "The fraction of candidate tests that combine two features.", 0, 1)
    variance_floor: float = setting(0.1, "A feature's minimum variance in a leaf, relative to its total.", 1e-6, 100)
    step_size: float = setting(0.03, "Learning rate: the fraction of an error that the action's model removes.", 0, 1)
    shared_step_size: float = setting(0.2, "The fraction of an error that the shared model removes.", 0, 1)


class LinearLeaves(NamedTuple):
    models: Floats  # [slot, tree, vector, lane]
    averages: Floats  # the Polyak averages of the vectors from SHARED on
    growth: Records  # [slot, tree]


class LinearForest(NamedTuple):
    trees: TreeStore
    leaves: LinearLeaves
    first_input: Ints  # [tree]: the column of its first slope
    group_count: int  # of the columns
    settings: Record
    flat_models: Floats  # a flat view of `leaves.models`
    feature_learning_rates: Floats  # one vector per tree, of multipliers on the step size
    scratch: Floats  # one vector per tree
    neighbor_weights: Floats  # [distance between outputs]: multipliers on `step_size`, or zeros without sharing


def compute_row_width(column_count: int) -> int:
    """Return the width of a zero-padded row, from which any tree can load a whole vector."""
    return max(column_count, MAX_SLOPES) + 1


def allocate_vectors(*shape: int) -> Floats:
    return simd.make_aligned_zeros((*shape, LANE_COUNT), np.float32)


def count_trees(settings: LinearForestSettings, column_count: int) -> int:
    """Return `settings.trees`, raised so that each column has slopes in some tree."""
    return max(settings.trees, math.ceil(column_count / MAX_SLOPES))


def compute_leaf_bytes(output_count: int) -> int:
    """Return the size of one leaf's models, averages and reservoir."""
    return 4 * LANE_COUNT * (2 * (PER_OUTPUT + output_count) - SHARED) + LEAF_GROWTH_DTYPE.itemsize


def make_linear_forest(settings: LinearForestSettings, column_count: int, output_count: int) -> LinearForest:
    """Return a forest of single leaves that predicts 0, with capacity up to `max_leaves` and `memory_mb`."""
    group_count = math.ceil(column_count / MAX_SLOPES)
    tree_count, vector_count = count_trees(settings, column_count), PER_OUTPUT + output_count
    leaf_bytes = compute_leaf_bytes(output_count)
    slot_count = min(settings.max_leaves, trees.compute_max_leaf_count(settings.memory_mb, tree_count, leaf_bytes))
    models, averages = (allocate_vectors(slot_count, tree_count, vector_count - start) for start in (0, SHARED))
    models[0, :, CENTER, INTERCEPT], models[0, :, PRECISION, INTERCEPT] = -1, 1
    growth = np.zeros((slot_count, tree_count), LEAF_GROWTH_DTYPE)
    ranks, groups = np.divmod(np.arange(tree_count), group_count)  # every column group gets the same range of delays
    split_delays = settings.split_spread ** ((ranks / max(ranks[-1], 1) * (1 - 1 / tree_count)) ** 4)
    growth["min_samples_split"][0] = np.minimum(settings.split_after * split_delays, MAX_SAMPLE_COUNT)
    first_input = np.minimum(groups * MAX_SLOPES, max(column_count - MAX_SLOPES, 0)).astype(np.uint32)
    learning_rates, scratch = allocate_vectors(2, tree_count).reshape(2, -1)
    learning_rates[:] = 1
    store, leaves = trees.make_trees(tree_count, slot_count), LinearLeaves(models, averages, growth)
    weights = np.zeros(math.ceil(_SHARING_RADIUS * output_count), np.float32)
    record = settings.to_record()
    record["tests"] = round(settings.tests * math.sqrt(max(column_count / _NARROW_COLUMN_COUNT, 1)))
    return LinearForest(
        store, leaves, first_input, group_count, record, models.ravel(), learning_rates, scratch, weights
    )


def get_linear_forest_arrays(forest: LinearForest, slot_count: int) -> dict[str, Any]:
    """Return views of the learned arrays for the first `slot_count` slots, by stored key."""
    leaves = LinearLeaves._make(array[:slot_count] for array in forest.leaves)
    return {"trees": get_used_nodes(forest.trees, slot_count), "leaves": leaves}


def check_linear_forest(forest: LinearForest, slot_count: int, column_count: int, row_count: int) -> None:
    """Reject a loaded forest whose first `slot_count` slots hold an index or a count that is out of range."""
    trees.check_trees(get_used_nodes(forest.trees, slot_count), column_count)
    growth = forest.leaves.growth[:slot_count]
    check_stored(is_in_range(growth["reservoir"], 0, row_count - 1), f"a leaf's row indices must be below {row_count}")
    check_stored(is_in_range(growth["sample_count"], 0, MAX_SAMPLE_COUNT), "a leaf's sample count is out of range")


def freeze_forest(forest: LinearForest, column_count: int) -> FrozenForest:
    """Return the Polyak-averaged forest, with the shared model added to each output and the centers multiplied out."""
    slot_count, input_count = count_used_slots(forest.trees), min(column_count, MAX_SLOPES)
    averages, centers = forest.leaves.averages[:slot_count], forest.leaves.models[:slot_count, :, CENTER]
    models = (averages[:, :, :1] + averages[:, :, 1:]) / np.float32(len(forest.first_input))
    frozen = freeze_trees(forest.trees, np.arange(len(forest.first_input)), models.shape[2], input_count)
    frozen.inputs[:] = forest.first_input[:, None] + np.arange(input_count)
    frozen.slopes[:] = models[..., :input_count]
    frozen.intercepts[:] = -np.einsum("stkl,stl->stk", models, centers, dtype=np.float64)
    return frozen


def shift_outputs(forest: LinearForest, shift: float) -> None:
    """Add `shift` to every output, in the models and in their averages."""
    slot_count = count_used_slots(forest.trees)
    forest.leaves.models[:slot_count, :, SHARED, INTERCEPT] += shift
    forest.leaves.averages[:slot_count, :, 0, INTERCEPT] += shift


@inline
def find_leaves(forest: LinearForest, x: Floats, leaves: Ints, leaf_offsets: Ints, pending: Ints) -> None:
    """Advance `leaves` to those that hold `x`, and write their offsets in `flat_models`, counted in vectors."""
    _, tree_count, vector_count, _ = forest.leaves.models.shape
    descend_trees(forest.trees, 0, tree_count, x, leaves, pending)
    for tree in range(tree_count):
        leaf_offsets[tree] = (get_leaf_slot(forest.trees, leaves[tree], tree) * tree_count + tree) * vector_count


@inline
def find_cached_leaves(forest: LinearForest, cache: LeafIndexCache, row_id: int, x: Floats, leaf_offsets: Ints) -> int:
    """Call `find_leaves` from the leaves that `cache` holds for `row_id`, and return their entry in `cache`."""
    entry = trees.get_cache_entry(cache, row_id)
    find_leaves(forest, x, cache.leaves[entry], leaf_offsets, cache.pending)
    return entry


@inline
def _load_leaf_vector(forest: LinearForest, leaf_offset: int, vector: int) -> Vector:
    return load_vector(forest.flat_models, ((leaf_offset + vector) * LANE_COUNT,))


@inline
def _load_output_model(forest: LinearForest, leaf_offset: int, output: int) -> Vector:
    """Return the sum of a leaf's shared model and its model for `output`."""
    return _load_leaf_vector(forest, leaf_offset, SHARED) + _load_leaf_vector(forest, leaf_offset, PER_OUTPUT + output)


@inline
def _add_to_vector(array: Floats, start: int, increment: Vector) -> None:
    store_vector(array, (start,), load_vector(array, (start,)) + increment)


@inline
def _center_inputs(forest: LinearForest, x: Floats, leaf_offset: int, tree: int) -> Vector:
    """Return a tree's inputs minus the leaf's center. The center's last lane is −1, so the intercept's input is 1."""
    inputs = load_vector(x, (forest.first_input[tree],)) * load_vector(_SLOPE_MASK, (0,))
    return inputs - _load_leaf_vector(forest, leaf_offset, CENTER)


@inline
def predict_outputs(forest: LinearForest, x: Floats, leaf_offsets: Ints, outputs: Floats) -> None:
    """Write the mean of the leaf models at `x` to `outputs`. They are computed in pairs, which share their loads."""
    tree_weight, shared = np.float32(1 / len(leaf_offsets)), simd.broadcast_scalar(np.float32(0))
    for tree in range(len(leaf_offsets)):
        inputs = _center_inputs(forest, x, leaf_offsets[tree], tree)
        shared += inputs * _load_leaf_vector(forest, leaf_offsets[tree], SHARED)
        store_vector(forest.scratch, (tree * LANE_COUNT,), inputs)
    for first in range(0, len(outputs), 2):
        second = min(first + 1, len(outputs) - 1)
        first_sum = second_sum = shared
        for tree in range(len(leaf_offsets)):
            inputs = load_vector(forest.scratch, (tree * LANE_COUNT,))
            first_sum += inputs * _load_leaf_vector(forest, leaf_offsets[tree], PER_OUTPUT + first)
            second_sum += inputs * _load_leaf_vector(forest, leaf_offsets[tree], PER_OUTPUT + second)
        outputs[first], outputs[second] = sum_lanes(first_sum) * tree_weight, sum_lanes(second_sum) * tree_weight


@inline
def predict_leaf_means(forest: LinearForest, x: Floats, leaf_offsets: Ints, output: int) -> tuple[float, float]:
    """Return the mean at `x` of the shared models of the first trees' leaves, and that of their models for `output`."""
    shared = own = simd.broadcast_scalar(np.float32(0))
    for tree in range(len(leaf_offsets)):
        inputs = _center_inputs(forest, x, leaf_offsets[tree], tree)
        shared += inputs * _load_leaf_vector(forest, leaf_offsets[tree], SHARED)
        own += inputs * _load_leaf_vector(forest, leaf_offsets[tree], PER_OUTPUT + output)
    return sum_lanes(shared) / len(leaf_offsets), sum_lanes(own) / len(leaf_offsets)


@inline
def shrink_trees(forest: LinearForest, tree_count: int, factor: float, shared_mean: float, output_mean: float) -> None:
    """Multiply by `factor` the deviations of the first `tree_count` trees' models from two constant models."""
    models = forest.leaves.models
    for tree in range(tree_count):
        for slot in range((forest.trees.sizes[tree] + 1) // 2):
            for model in range(SHARED, models.shape[2]):
                store_vector(models, (slot, tree, model), factor * load_vector(models, (slot, tree, model)))
                models[slot, tree, model, INTERCEPT] += (1 - factor) * (shared_mean if model == SHARED else output_mean)


@inline
def fit_sample(forest: LinearForest, x: Floats, leaf_offsets: Ints, output: int, target: float) -> float:
    """Take one normalized least mean squares (NLMS) step on `output`, and return the error before the step."""
    tree_count = len(leaf_offsets)
    prediction = norm = simd.broadcast_scalar(np.float32(0))
    for tree in range(tree_count):
        leaf_offset = leaf_offsets[tree]
        inputs = _center_inputs(forest, x, leaf_offset, tree)
        learning_rates = load_vector(forest.feature_learning_rates, (tree * LANE_COUNT,))
        gradient = inputs * _load_leaf_vector(forest, leaf_offset, PRECISION) * learning_rates
        prediction += inputs * _load_output_model(forest, leaf_offset, output)
        norm += inputs * gradient
        store_vector(forest.scratch, (tree * LANE_COUNT,), gradient)
    error = target - sum_lanes(prediction) / tree_count
    full_step = error * tree_count / sum_lanes(norm)
    output_step, shared_step = forest.settings.step_size * full_step, forest.settings.shared_step_size * full_step
    if forest.neighbor_weights[0]:
        _update_neighbors(forest, leaf_offsets, output, output_step)
        output_step = 0.0
    for tree in range(tree_count):
        leaf_offset, gradient = leaf_offsets[tree], load_vector(forest.scratch, (tree * LANE_COUNT,))
        _add_to_vector(forest.flat_models, (leaf_offset + PER_OUTPUT + output) * LANE_COUNT, output_step * gradient)
        _add_to_vector(forest.flat_models, (leaf_offset + SHARED) * LANE_COUNT, shared_step * gradient)
    return error


@noinline
def _update_neighbors(forest: LinearForest, leaf_offsets: Ints, output: int, step: float) -> None:
    """Add `step` times the gradients in `scratch` to the models of `output` and its neighbors, weighted by distance."""
    weights, output_count = forest.neighbor_weights, forest.leaves.models.shape[2] - PER_OUTPUT
    first, stop = max(output - len(weights) + 1, 0), min(output + len(weights), output_count)
    for tree in range(len(leaf_offsets)):
        increment = step * load_vector(forest.scratch, (tree * LANE_COUNT,))
        for neighbor in range(first, stop):
            start = (leaf_offsets[tree] + PER_OUTPUT + neighbor) * LANE_COUNT
            _add_to_vector(forest.flat_models, start, weights[abs(neighbor - output)] * increment)


@inline
def set_neighbor_sharing(forest: LinearForest, fraction: float) -> None:
    """Spread `fraction` of each output's gradient step over its neighbors, with a triangular kernel."""
    weights = forest.neighbor_weights
    for distance in range(len(weights)):
        weights[distance] = fraction * _KERNEL_PEAK * (1 - distance / len(weights))
    if fraction:
        weights[0] += fraction * _OWN_WEIGHT + 1 - fraction


@inline
def has_outlier(x: Floats) -> bool:
    """Return whether a column of `x` is large enough to require `clear_extrapolating_slopes`."""
    is_found = False
    for column in range(len(x)):
        is_found |= abs(x[column]) > OUTLIER_DISTANCE
    return is_found


@cold
def clear_extrapolating_slopes(forest: LinearForest, x: Floats, leaf_offsets: Ints, max_effect: float) -> None:
    """Zero each slope that the leaves at `leaf_offsets` would extrapolate beyond a limit at `x`, and rescale its input.

    The limits are `OUTLIER_DISTANCE` standard deviations, and a change of `max_effect` in an output. On a sentinel
    such as 9999999999, that slope's error would outweigh every other row's in the choice of splits.
    """
    _, tree_count, vector_count, _ = forest.leaves.models.shape
    for tree in range(tree_count):
        slot = leaf_offsets[tree] // (tree_count * vector_count)
        models, averages = forest.leaves.models[slot, tree], forest.leaves.averages[slot, tree]
        for lane in range(MAX_SLOPES):
            deviation = np.float64(x[forest.first_input[tree] + lane] - models[CENTER, lane])
            is_extrapolating = deviation**2 * models[PRECISION, lane] > OUTLIER_DISTANCE**2
            for model in range(SHARED, vector_count):
                is_extrapolating |= abs(deviation * models[model, lane]) > max_effect
            if is_extrapolating:
                models[PRECISION, lane] = min(models[PRECISION, lane], 1 / (MAX_SLOPES * deviation**2))
                models[SHARED:, lane] = averages[:, lane] = 0


@inline
def compute_slopes(forest: LinearForest, leaf_offsets: Ints, output: int, slopes: Floats) -> None:
    """Write the gradient of `output` with respect to the columns to `slopes`, which has the width of a padded row."""
    tree_weights = load_vector(_SLOPE_MASK, (0,)) * (1 / len(leaf_offsets))
    slopes[:] = 0
    for tree in range(len(leaf_offsets)):
        model = _load_output_model(forest, leaf_offsets[tree], output)
        _add_to_vector(slopes, forest.first_input[tree], model * tree_weights)


@inline
def set_feature_learning_rates(forest: LinearForest, weights: Floats, scale: float) -> None:
    """Set the learning rate multiplier of each column's slopes to `scale * weights[column]`."""
    for tree in range(len(forest.first_input)):
        for lane in range(min(len(weights), MAX_SLOPES)):
            forest.feature_learning_rates[tree * LANE_COUNT + lane] = scale * weights[forest.first_input[tree] + lane]


@inline
def update_polyak_average(forest: LinearForest, rate: float) -> None:
    """Move the average of every leaf model toward the model by the fraction `rate`."""
    models, averages = forest.leaves.models, forest.leaves.averages
    for tree in range(len(forest.trees.sizes)):
        for slot in range((forest.trees.sizes[tree] + 1) // 2):
            for model in range(averages.shape[2]):
                average = load_vector(averages, (slot, tree, model))
                increment = rate * (load_vector(models, (slot, tree, SHARED + model)) - average)
                store_vector(averages, (slot, tree, model), average + increment)
