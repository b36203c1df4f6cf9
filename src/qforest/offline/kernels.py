"""Compiled loops over a dataset's rows: support bounds, prediction, and action counts by leaf."""

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.jit import kernel
from qforest.forest.frozen import FrozenForest, predict_outputs
from qforest.forest.trees import TreeStore, descend_trees, get_leaf_slot
from qforest.policy.support_bounds import SupportBounds, clip_and_project, mask_unsupported_actions


@kernel
def apply_support_bounds(bounds: SupportBounds, x: Floats, action_masks: Flags, values: Floats) -> None:
    """Clip and project each row of `x` in place, and set `values` to −∞ for each masked or unsupported action."""
    for row in range(len(x)):
        clip_and_project(bounds, x[row])
        mask_unsupported_actions(bounds, x[row], action_masks[row], values[row])


@kernel
def predict_rows(forest: FrozenForest, x: Floats) -> Floats:
    """Return the outputs of `forest` as [row, output]."""
    tree_count, outputs = len(forest.trees.sizes), np.empty((len(x), forest.intercepts.shape[2]))
    leaves, pending = np.empty(tree_count, np.uint32), np.empty(tree_count, np.uint32)
    for row in range(len(x)):
        predict_outputs(forest, x[row], leaves, pending, outputs[row])
    return outputs


@kernel
def count_leaf_actions(trees: TreeStore, x: Floats, action_indices: Ints, leaves: Ints, counts: Floats) -> Ints:
    """Add each row's action to `counts` [slot, tree, action], and return the leaf slots as [row, tree].

    `leaves` [row, tree] holds roots or former leaves, and is advanced in place.
    """
    tree_count = len(trees.sizes)
    slots, pending = np.empty((len(x), tree_count), np.uint16), np.empty(tree_count, np.uint32)
    for row in range(len(x)):
        descend_trees(trees, 0, tree_count, x[row], leaves[row], pending)
        for tree in range(tree_count):
            slots[row, tree] = get_leaf_slot(trees, leaves[row, tree], tree)
            if action_indices[row] >= 0:
                counts[slots[row, tree], tree, action_indices[row]] += 1
    return slots


@kernel
def average_over_trees(slots: Ints, leaf_values: Floats) -> Floats:
    """Return [row, action]: the mean of `leaf_values` [slot, tree, action] over each row's leaves."""
    means = np.zeros((len(slots), leaf_values.shape[2]), np.float32)
    for row in range(len(slots)):
        for tree in range(slots.shape[1]):
            for action in range(leaf_values.shape[2]):
                means[row, action] += leaf_values[slots[row, tree], tree, action] / np.float32(slots.shape[1])
    return means
