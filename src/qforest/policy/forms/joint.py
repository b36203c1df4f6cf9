"""The joint form: the forest has one output for each joint action."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Records
from qforest._core.jit import Handle, bind_kernel, inline, kernel
from qforest.forest.frozen import FrozenForest, predict_outputs
from qforest.policy.forms.base import ActionSelector, PolicyForm, make_descent_buffers, scale_action_gaps
from qforest.policy.support_bounds import (
    SupportBounds,
    clip_and_project,
    get_input_width,
    make_support_bounds,
    mask_unsupported_actions,
)
from qforest.spaces.action_selection import INVALID, select_greedy_action
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.columns import encode_columns, is_valid_row


class _JointWorkspace(NamedTuple):
    columns: Records
    forest: FrozenForest
    bounds: SupportBounds
    gap_scale: float
    x: Floats
    values: Floats
    leaves: Ints
    pending: Ints


class JointForm(PolicyForm):
    """Selects the allowed action with the highest output, within the support bounds."""

    def __init__(
        self,
        actions: DiscreteActionSpace,
        columns: Records,
        forest: FrozenForest,
        bounds: SupportBounds | None,
        gap_scale: float,
    ) -> None:
        self.input_width = get_input_width(bounds, len(columns))
        buffers = np.zeros(self.input_width, np.float32), np.zeros(actions.count), *make_descent_buffers(forest)
        self._workspace = _JointWorkspace(columns, forest, bounds or make_support_bounds(0, 0, 0), gap_scale, *buffers)

    @functools.cached_property
    def select_action(self) -> ActionSelector:
        return bind_kernel(_select_action, self._workspace, np.empty(0), np.empty(0, np.bool_))

    def select_actions(self, features: Floats, allowed: Flags, stored_actions: Ints) -> int:
        values = np.empty(allowed.shape)
        stop = self.compute_values(features, allowed, values)
        stored_actions[:stop] = values[:stop].argmax(axis=1)
        return stop

    def compute_values(self, features: Floats, allowed: Flags, values: Floats) -> int:
        return self._compute_values_kernel(features, allowed, values)

    @functools.cached_property
    def _compute_values_kernel(self) -> Callable[[Floats, Flags, Floats], int]:
        matrix = np.empty((0, 0))
        return bind_kernel(_compute_batch_values, self._workspace, matrix, matrix.astype(np.bool_), matrix)


@inline
def _compute_row_values(workspace: _JointWorkspace, features: Floats, allowed: Flags, values: Floats) -> bool:
    """Write the action values for one row to `values`. Return False, and write nothing, if the row is invalid."""
    if not is_valid_row(workspace.columns, features):
        return False
    encode_columns(workspace.columns, features, workspace.x)
    clip_and_project(workspace.bounds, workspace.x)
    predict_outputs(workspace.forest, workspace.x, workspace.leaves, workspace.pending, values)
    scale_action_gaps(values, workspace.gap_scale)
    mask_unsupported_actions(workspace.bounds, workspace.x, allowed, values)
    return True


@kernel
def _select_action(handle: Handle, features: Floats, allowed: Flags) -> int:
    workspace = handle.state
    has_values = _compute_row_values(workspace, features, allowed, workspace.values)
    return select_greedy_action(workspace.values, allowed) if has_values else INVALID


@kernel
def _compute_batch_values(handle: Handle, features: Floats, allowed: Flags, values: Floats) -> int:
    workspace = handle.state
    for row in range(len(features)):
        if not _compute_row_values(workspace, features[row], allowed[row], values[row]):
            return row
    return len(features)
