"""The inference-only forest that every agent converts to: each leaf adds a linear model to a range of the outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Arrays, Floats, Ints
from qforest._core.jit import inline
from qforest._core.storage import check_stored, is_in_range, restore_state
from qforest.forest.trees import TreeStore, check_trees, count_used_slots, descend_trees, get_leaf_slot, make_trees


class FrozenForest(NamedTuple):
    """Tree t adds `intercepts[slot, t, k] + slopes[slot, t, k] @ x[inputs[t]]` to output `first_output[t] + k`."""

    trees: TreeStore
    first_output: Ints
    inputs: Ints
    intercepts: Floats
    slopes: Floats


def make_frozen_forest(tree_count: int, leaf_count: int, output_count: int, input_count: int) -> FrozenForest:
    """Return zeroed trees that each add to `output_count` outputs. With an `input_count` of 0, leaves are constants."""
    shape = leaf_count, tree_count, output_count
    first_output, inputs = np.zeros(tree_count, np.uint32), np.zeros((tree_count, input_count), np.uint32)
    slopes = np.zeros((*shape, input_count), np.float32)
    return FrozenForest(make_trees(tree_count, leaf_count), first_output, inputs, np.zeros(shape), slopes)


def freeze_trees(trees: TreeStore, tree_indices: Ints, output_count: int, input_count: int) -> FrozenForest:
    """Return a copy of the trees at `tree_indices`, with zeroed leaf models."""
    forest = make_frozen_forest(len(tree_indices), count_used_slots(trees), output_count, input_count)
    forest.trees.nodes[:] = trees.nodes[: len(forest.trees.nodes), tree_indices]
    forest.trees.sizes[:] = trees.sizes[tree_indices]
    return forest


def concatenate_forests(forests: Sequence[FrozenForest]) -> FrozenForest:
    """Return the trees of all `forests`, in order. Each leaf model is zero-padded to the most outputs and inputs."""
    leaf_count, _, output_count, input_count = np.max([forest.slopes.shape for forest in forests], axis=0).tolist()
    tree_count = sum(len(forest.trees.sizes) for forest in forests)
    joined, start = make_frozen_forest(tree_count, leaf_count, output_count, input_count), 0
    for forest in forests:
        leaf_count, tree_count, output_count, input_count = forest.slopes.shape
        trees, start = slice(start, start + tree_count), start + tree_count
        joined.trees.nodes[: len(forest.trees.nodes), trees] = forest.trees.nodes
        joined.trees.sizes[trees], joined.first_output[trees] = forest.trees.sizes, forest.first_output
        joined.inputs[trees, :input_count] = forest.inputs
        joined.intercepts[:leaf_count, trees, :output_count] = forest.intercepts
        joined.slopes[:leaf_count, trees, :output_count, :input_count] = forest.slopes
    return joined


def read_frozen_forest(saved: Arrays, prefix: str, column_count: int, output_count: int) -> FrozenForest:
    """Return the forest that is stored under `prefix`, after checking all of its indices."""
    leaf_count, tree_count, leaf_output_count = shape = saved[f"{prefix}.intercepts"].shape
    slopes = saved[f"{prefix}.slopes"]
    check_stored(all(shape), "it has no trees")
    check_stored(slopes.shape[:-1] == shape, f"{prefix}.slopes has the wrong shape")
    forest = make_frozen_forest(tree_count, leaf_count, leaf_output_count, slopes.shape[-1])
    restore_state(forest, prefix, saved)
    check_trees(forest.trees, column_count)
    check_stored(is_in_range(forest.inputs, 0, column_count - 1), f"{prefix}.inputs must be below {column_count}")
    check_stored(is_in_range(forest.first_output, 0, output_count - leaf_output_count), "first_output is out of range")
    return forest


@inline
def predict_outputs(forest: FrozenForest, x: Floats, leaves: Ints, pending: Ints, outputs: Floats) -> None:
    """Write the sum of the leaf models at `x` to `outputs`. `leaves` and `pending` are scratch arrays, by tree."""
    predict_range_outputs(forest, 0, len(leaves), x, leaves, pending, outputs)


@inline
def predict_range_outputs(
    forest: FrozenForest, start: int, stop: int, x: Floats, leaves: Ints, pending: Ints, outputs: Floats
) -> None:
    """Do as `predict_outputs` with the trees from `start` to `stop`. Outputs past the end of `outputs` are skipped."""
    leaves[start:stop] = outputs[:] = 0
    descend_trees(forest.trees, start, stop, x, leaves, pending)
    for tree in range(np.uint64(start), np.uint64(stop)):
        slot = get_leaf_slot(forest.trees, leaves[tree], tree)
        for output in range(min(forest.intercepts.shape[2], len(outputs) - forest.first_output[tree])):
            value = forest.intercepts[slot, tree, output]
            for term in range(forest.inputs.shape[1]):
                value += np.float64(forest.slopes[slot, tree, output, term]) * x[forest.inputs[tree, term]]
            outputs[forest.first_output[tree] + output] += value
