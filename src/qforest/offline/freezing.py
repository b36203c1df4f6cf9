"""Convert linear models and scikit-learn's trees to frozen forests, and average frozen forests."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qforest._core.arrays import Floats
from qforest.forest.frozen import FrozenForest, make_frozen_forest


def freeze_linear_model(intercepts: Floats, slopes: Floats) -> FrozenForest:
    """Return the model with `slopes` [output, column] as a single-leaf tree for each column, and one for `intercepts`.

    Other trees that are concatenated with these are then padded with one slope, and not with one for every column.
    """
    output_count, column_count = slopes.shape
    forest = make_frozen_forest(column_count + 1, 1, output_count, min(column_count, 1))
    forest.intercepts[0, 0] = intercepts
    forest.inputs[1:], forest.slopes[0, 1:] = np.arange(column_count)[:, None], slopes.T[:, :, None]
    return forest


def freeze_decision_trees(trees: Sequence[Any], node_values: Sequence[Floats]) -> FrozenForest:
    """Return the sum of `trees`, which are `tree_` attributes, with each tree's `node_values` as [node, output].

    They must be grown with `max_leaf_nodes`. Best-first growth makes siblings adjacent, as `TreeStore` requires.
    """
    forest = make_frozen_forest(len(trees), max(tree.n_leaves for tree in trees), node_values[0].shape[1], 0)
    for index, (tree, values) in enumerate(zip(trees, node_values, strict=True)):
        nodes, is_leaf = forest.trees.nodes[: tree.node_count, index], tree.children_left < 0
        nodes["child"] = np.where(is_leaf, 1 - is_leaf.cumsum(), tree.children_left)
        nodes["first"], nodes["threshold"] = np.maximum(tree.feature, 0), tree.threshold
        forest.trees.sizes[index] = tree.node_count
        forest.intercepts[: tree.n_leaves, index] = values[is_leaf]
    return forest


def average_forests(forests: Sequence[FrozenForest]) -> FrozenForest:
    """Return the mean of `forests`. Their trees are interleaved, so that the first few represent all of them."""
    count, (_, tree_count, *leaf_shape) = len(forests), forests[0].slopes.shape
    mean = make_frozen_forest(count * tree_count, max(len(forest.slopes) for forest in forests), *leaf_shape)
    for index, forest in enumerate(forests):
        trees, leaves = slice(index, None, count), slice(len(forest.slopes))
        mean.trees.nodes[: len(forest.trees.nodes), trees], mean.trees.sizes[trees] = forest.trees
        mean.intercepts[leaves, trees], mean.slopes[leaves, trees] = forest.intercepts / count, forest.slopes / count
        mean.inputs[trees] = forest.inputs
    return mean
