"""The heads of a `DiscreteQFunction`, which map a state and an action to an input and an output of its forest."""

from typing import Any, NamedTuple, Self

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.jit import singledispatch
from qforest.agents.forest_q.q_function import UNSTORED_ROW_ID
from qforest.agents.replay_buffer import ReplayBuffer
from qforest.forest.linear import LinearForest, compute_row_width, find_cached_leaves, predict_outputs
from qforest.forest.relevance import ColumnStatistics, update_squared_differences
from qforest.forest.trees import LeafIndexCache, make_leaf_cache
from qforest.spaces.items import (
    ItemLayout,
    compute_item_inputs,
    get_item_input_width,
    write_item_input,
    write_shared_input,
)


class JointActionHead(NamedTuple):
    """The input is the state, and each action has its own output."""

    inputs: Floats  # [row, column]: the replay buffer's own array
    leaf_cache: LeafIndexCache  # by row

    def get_stored_state(self, row_count: int) -> dict[str, Any]:
        return {}

    def count_inputs(self) -> int:
        """Return the number of inputs of the forest for one state."""
        return 1

    def compute_inputs(self, x: Floats) -> Floats:
        """Return the inputs of the states `x`, as [state, input, column]."""
        return x[:, None]

    def copy_for_forest(self, tree_count: int, memory_mb: float) -> Self:
        """Return a head with the same inputs, for another forest."""
        return self._replace(leaf_cache=make_leaf_cache(tree_count, len(self.leaf_cache.row_ids), memory_mb))


class PerItemHead(NamedTuple):
    """Each action has its own input, from its row of the observation, and all actions share one output."""

    inputs: Floats  # [row, column]: the input of the action that was taken
    leaf_cache: LeafIndexCache  # by row and action
    layout: ItemLayout
    item_input: Floats  # scratch
    item_offsets: Ints  # scratch, by tree

    def get_stored_state(self, row_count: int) -> dict[str, Any]:
        return {"item_inputs": self.inputs[:row_count]}

    def count_inputs(self) -> int:
        return len(self.layout.item_columns)

    def compute_inputs(self, x: Floats) -> Floats:
        items = range(self.count_inputs())
        return np.stack([compute_item_inputs(self.layout, x, np.full(len(x), item)) for item in items], axis=1)

    def copy_for_forest(self, tree_count: int, memory_mb: float) -> Self:
        leaf_cache = make_leaf_cache(tree_count, len(self.leaf_cache.row_ids), memory_mb)
        return self._replace(leaf_cache=leaf_cache, item_offsets=np.zeros(tree_count, np.uint32))


type Head = JointActionHead | PerItemHead


def make_joint_head(buffer: ReplayBuffer, tree_count: int, memory_mb: float) -> JointActionHead:
    return JointActionHead(buffer.rows.x, make_leaf_cache(tree_count, len(buffer.rows.x), memory_mb))


def make_per_item_head(buffer: ReplayBuffer, layout: ItemLayout, tree_count: int, memory_mb: float) -> PerItemHead:
    inputs = np.zeros((len(buffer.rows.x), compute_row_width(get_item_input_width(layout))), np.float32)
    leaf_cache = make_leaf_cache(tree_count, buffer.rows.action_masks.size, memory_mb)
    return PerItemHead(inputs, leaf_cache, layout, np.zeros_like(inputs[0]), np.zeros(tree_count, np.uint32))


@singledispatch
def get_output(head: Head, action: int) -> int:
    """Return the output of the forest that holds the value of `action`."""
    raise NotImplementedError


@singledispatch
def find_action_leaves(head: Head, forest: LinearForest, x: Floats, row_id: int, action: int, offsets: Ints) -> int:
    """Write the leaf offsets for `x` and `action`, and return the cache entry. The input is then in `head.inputs`."""
    raise NotImplementedError


@singledispatch
def predict_q_values(head: Head, forest: LinearForest, x: Floats, row_id: int, offsets: Ints, values: Floats) -> None:
    """Write the value of each action to `values`, after `find_action_leaves` has written `offsets` for any action."""
    raise NotImplementedError


@singledispatch
def update_autocorrelation(head: Head, statistics: ColumnStatistics, row: int, action: int, next_x: Floats) -> None:
    """Add the difference between a row's input and that of the same action in the next state to `statistics`."""
    raise NotImplementedError


@get_output.register(JointActionHead)
def _get_joint_output(head: JointActionHead, action: int) -> int:
    return action


@find_action_leaves.register(JointActionHead)
def _find_joint_leaves(
    head: JointActionHead, forest: LinearForest, x: Floats, row_id: int, action: int, offsets: Ints
) -> int:
    return find_cached_leaves(forest, head.leaf_cache, row_id, x, offsets)


@predict_q_values.register(JointActionHead)
def _predict_joint_values(
    head: JointActionHead, forest: LinearForest, x: Floats, row_id: int, offsets: Ints, values: Floats
) -> None:
    predict_outputs(forest, x, offsets, values)


@update_autocorrelation.register(JointActionHead)
def _update_joint_autocorrelation(
    head: JointActionHead, statistics: ColumnStatistics, row: int, action: int, next_x: Floats
) -> None:
    update_squared_differences(statistics, head.inputs[row], next_x)


@get_output.register(PerItemHead)
def _get_item_output(head: PerItemHead, action: int) -> int:
    return 0


@find_action_leaves.register(PerItemHead)
def _find_item_leaves(
    head: PerItemHead, forest: LinearForest, x: Floats, row_id: int, action: int, offsets: Ints
) -> int:
    write_shared_input(head.layout, x, head.item_input)
    write_item_input(head.layout, x, action, head.item_input)
    if row_id != UNSTORED_ROW_ID:
        row = row_id % len(head.inputs)
        for column in range(len(head.item_input)):
            head.inputs[row, column] = head.item_input[column]
    item_id = row_id * len(head.layout.item_columns) + action
    return find_cached_leaves(forest, head.leaf_cache, item_id, head.item_input, offsets)


@predict_q_values.register(PerItemHead)
def _predict_item_values(
    head: PerItemHead, forest: LinearForest, x: Floats, row_id: int, offsets: Ints, values: Floats
) -> None:
    for item in range(len(values)):
        write_item_input(head.layout, x, item, head.item_input)
        find_cached_leaves(forest, head.leaf_cache, row_id * len(values) + item, head.item_input, head.item_offsets)
        predict_outputs(forest, head.item_input, head.item_offsets, values[item : item + 1])


@update_autocorrelation.register(PerItemHead)
def _update_item_autocorrelation(
    head: PerItemHead, statistics: ColumnStatistics, row: int, action: int, next_x: Floats
) -> None:
    write_shared_input(head.layout, next_x, head.item_input)
    write_item_input(head.layout, next_x, action, head.item_input)
    update_squared_differences(statistics, head.inputs[row], head.item_input)
