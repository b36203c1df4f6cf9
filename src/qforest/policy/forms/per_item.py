"""The per-item form: the forest has one output, and scores each action on the input of `spaces/items.py`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Records
from qforest._core.jit import Handle, bind_kernel, inline, kernel
from qforest.forest.frozen import FrozenForest, predict_outputs
from qforest.policy.forms.base import ActionSelector, PolicyForm, make_descent_buffers, scale_action_gaps
from qforest.spaces.action_selection import INVALID, select_greedy_action
from qforest.spaces.columns import encode_columns, is_valid_row
from qforest.spaces.items import ItemLayout, get_item_input_width, write_item_input, write_shared_input


class _PerItemWorkspace(NamedTuple):
    columns: Records
    forest: FrozenForest
    layout: ItemLayout
    gap_scale: float
    x: Floats
    item_input: Floats
    values: Floats
    leaves: Ints
    pending: Ints


class PerItemForm(PolicyForm):
    """Selects the allowed item with the highest score."""

    def __init__(self, columns: Records, forest: FrozenForest, layout: ItemLayout, gap_scale: float) -> None:
        self.input_width = get_item_input_width(layout)
        x, item_input = np.zeros(len(columns), np.float32), np.zeros(self.input_width, np.float32)
        buffers = x, item_input, np.zeros(len(layout.item_columns)), *make_descent_buffers(forest)
        self._workspace = _PerItemWorkspace(columns, forest, layout, gap_scale, *buffers)

    @functools.cached_property
    def select_action(self) -> ActionSelector:
        return bind_kernel(_select_action, self._workspace, np.empty(0), np.empty(0, np.bool_))

    def compute_values(self, features: Floats, allowed: Flags, values: Floats) -> int:
        for row in range(len(features)):
            if not self._compute_values_kernel(features[row], values[row]):
                return row
        values[~allowed] = -np.inf
        return len(features)

    @functools.cached_property
    def _compute_values_kernel(self) -> Callable[[Floats, Floats], bool]:
        return bind_kernel(_compute_values, self._workspace, np.empty(0), np.empty(0))


@inline
def _score_items(workspace: _PerItemWorkspace, features: Floats, values: Floats) -> bool:
    """Write the value of each item to `values`. Return False, and write nothing, if `features` is invalid."""
    if not is_valid_row(workspace.columns, features):
        return False
    x, item_input = workspace.x, workspace.item_input
    encode_columns(workspace.columns, features, x)
    write_shared_input(workspace.layout, x, item_input)
    for item in range(len(values)):
        write_item_input(workspace.layout, x, item, item_input)
        predict_outputs(workspace.forest, item_input, workspace.leaves, workspace.pending, values[item : item + 1])
    scale_action_gaps(values, workspace.gap_scale)
    return True


@kernel
def _select_action(handle: Handle, features: Floats, allowed: Flags) -> int:
    workspace = handle.state
    has_values = _score_items(workspace, features, workspace.values)
    return select_greedy_action(workspace.values, allowed) if has_values else INVALID


@kernel
def _compute_values(handle: Handle, features: Floats, values: Floats) -> bool:
    return _score_items(handle.state, features, values)
