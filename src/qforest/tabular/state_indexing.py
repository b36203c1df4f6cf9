"""Map discrete observations to the rows of a value table, and convert that table to the single tree of a Policy."""

import dataclasses
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from qforest._core.arrays import Flags, Floats, Records
from qforest._core.exceptions import QForestError
from qforest._core.jit import inline
from qforest.forest.frozen import FrozenForest, make_frozen_forest
from qforest.spaces.action_selection import INVALID
from qforest.spaces.actions import DiscreteActionSpace, require_discrete_actions
from qforest.spaces.columns import make_columns
from qforest.spaces.introspection import describe_spaces
from qforest.spaces.observations import ObservationSpace
from qforest.tabular.outcomes import check_table_size

# One axis per feature. The state index is row-major over the axes, so the last feature changes fastest.
_AXIS_DTYPE = np.dtype([("low", np.int64), ("size", np.int64)])
_MAX_AXIS_SIZE = 2**24  # float32 represents every integer up to this


def describe_discrete_spaces(env: Any, mask_as_features: bool = False) -> tuple[ObservationSpace, DiscreteActionSpace]:
    """Return the descriptions of the observation and action spaces of `env`, treating an integer Box as discrete."""
    observations, actions = describe_spaces(env, mask_as_features)
    bounds: list[Any] = []
    for part in observations.parts:
        space = env.observation_space
        for key in part.path:
            space = space[key]
        if isinstance(space, spaces.Box) and space.dtype.kind in "iub":
            bounds += zip(map(int, space.low.flat), map(int, space.high.flat), strict=True)
        else:
            bounds += [None] * math.prod(part.shape)
    features = (
        dataclasses.replace(feature, codes=feature.codes or codes)
        for feature, codes in zip(observations.features, bounds, strict=True)
    )
    return ObservationSpace(observations.parts, tuple(features)), require_discrete_actions(actions, "A tabular agent")


def make_axes(observations: ObservationSpace, action_count: int) -> Records:
    """Return the range of each feature. Raise QForestError if one is continuous, or if the table is too large."""
    axes = []
    for feature in observations.features:
        if feature.codes is None:
            raise QForestError(
                f"A table needs discrete observations, and {feature.name} is continuous. Use the forest-q agent, "
                "or wrap the environment in gymnasium.wrappers.DiscretizeObservation(env, bins=10)."
            )
        axes.append((feature.codes[0], feature.codes[1] - feature.codes[0] + 1))
    check_table_size(math.prod(size for _, size in axes), action_count)
    if sizes := [size for _, size in axes if not 0 < size <= _MAX_AXIS_SIZE]:
        raise QForestError(f"A feature must have 1 to {_MAX_AXIS_SIZE:,} values, got {sizes[0]:,}. Split it into two.")
    return np.array(axes, _AXIS_DTYPE)


@inline
def compute_state_index(axes: Records, features: Floats) -> int:
    """Return the table row of an observation, or INVALID if the observation is outside its space."""
    state = 0
    for index in range(len(axes)):
        position = features[index] - axes[index].low
        if not (0 <= position < axes[index].size and position == np.floor(position)):
            return INVALID
        state = state * axes[index].size + int(position)
    return state


def freeze_table(observations: ObservationSpace, values: Floats, is_forbidden: Flags) -> tuple[Records, FrozenForest]:
    """Return the input columns and a one-tree forest, with a leaf for each row of `values`.

    Forbidden actions get the lowest values of their row, so that the policy avoids them without a mask.
    """
    min_values = np.where(is_forbidden, 0, values).min(axis=1, keepdims=True)
    forest = make_frozen_forest(1, len(values), values.shape[1], 0)
    forest.intercepts[:, 0] = np.where(is_forbidden, 2 * min_values - 1, values)
    axes, columns = make_axes(observations, values.shape[1]), make_columns(observations.features)
    is_numeric = ~columns["is_level"]
    columns["offset"][is_numeric], columns["scale"][is_numeric] = columns["low"][is_numeric], 1
    _build_lookup_tree(forest, axes, columns)
    return columns, forest


def _build_lookup_tree(forest: FrozenForest, axes: Records, columns: Records) -> None:
    """Write the nodes breadth first. Each covers a range of rows, and splits on the first feature that varies in it."""
    strides = np.cumprod([1, *axes["size"][:0:-1]])[::-1]
    first_columns = np.searchsorted(columns["feature"], range(len(axes)))
    tree = forest.trees.nodes[:, 0]
    starts, stops, node_count = np.array([0]), np.array([len(forest.intercepts)]), 1
    while len(starts):
        nodes, is_leaf = np.arange(node_count - len(starts), node_count), stops - starts == 1
        tree["child"][nodes[is_leaf]] = -starts[is_leaf]
        nodes, starts, stops = nodes[~is_leaf], starts[~is_leaf], stops[~is_leaf]
        feature = np.searchsorted(-strides, starts - stops, "right")
        stride, is_one_hot = strides[feature], columns["is_level"][first_columns[feature]]
        # A numeric range is bisected. A categorical feature is one-hot encoded, so its last level is split off.
        splits = np.where(is_one_hot, stops - stride, starts + (stops - starts) // stride // 2 * stride)
        split_value = splits // stride % axes["size"][feature]  # the smallest value in the right child
        tree["first"][nodes] = tree["second"][nodes] = first_columns[feature] + is_one_hot * split_value
        tree["threshold"][nodes] = np.where(is_one_hot, 0.5, split_value - 1)
        tree["child"][nodes] = node_count + 2 * np.arange(len(nodes))
        node_count += 2 * len(nodes)
        starts, stops = np.column_stack([starts, splits]).ravel(), np.column_stack([splits, stops]).ravel()
    forest.trees.sizes[0] = node_count
