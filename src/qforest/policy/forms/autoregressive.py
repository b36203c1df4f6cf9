"""The autoregressive form: stages of trees select the discrete components in order (Metz et al., 2017).

The forest's input is the encoded observation, and then a column for each discrete component, which is 0 until its
level is selected. Stage s scores the levels of discrete component s. The final stage predicts the continuous components
of a factored space, scaled to [−1, 1], or the state value of a discrete space.

With a positive `grid_size`, each continuous component has a stage and a column too, after those of the discrete ones.
That stage scores `grid_size` evenly spaced levels, and the final stage is empty.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record, Records
from qforest._core.jit import Handle, bind_kernel, inline, kernel, noinline
from qforest.forest.frozen import FrozenForest, predict_range_outputs
from qforest.policy.forms.base import ActionSelector, PolicyForm, make_descent_buffers
from qforest.spaces.action_selection import INVALID, get_max_allowed_value, mask_prefix_levels, select_greedy_action
from qforest.spaces.actions import ActionSpace, DiscreteActionSpace
from qforest.spaces.columns import encode_columns, is_valid_row
from qforest.spaces.factored import FactoredActionSpace

MAX_GRID_SIZE = 1024
COMPONENT_DTYPE = np.dtype(
    [
        ("low", np.float64),
        ("high", np.float64),
        ("is_discrete", np.bool_),
        ("is_integer", np.bool_),
        ("is_single", np.bool_),  # whether the environment takes it in single precision, or less
    ],
    align=True,
)


class _StageWorkspace(NamedTuple):
    columns: Records
    forest: FrozenForest
    stage_starts: Ints
    stage_sizes: Ints  # the number of outputs of each stage
    x: Floats
    scores: Floats  # the outputs of the current stage
    allowed_levels: Flags  # the mask of the current stage for a discrete space, and else all True
    leaves: Ints
    pending: Ints


def get_grid_size_error(actions: ActionSpace, grid_size: int) -> str | None:
    """Return why `grid_size` is invalid for `actions`, or None if it is valid."""
    if grid_size == 0 or (isinstance(actions, FactoredActionSpace) and 2 <= grid_size <= MAX_GRID_SIZE):
        return None
    return f"grid_size must be 0, or from 2 to {MAX_GRID_SIZE} for a factored action space, got {grid_size}"


def get_stage_sizes(actions: ActionSpace, grid_size: int = 0) -> list[int]:
    """Return the number of outputs of each stage, the final one included."""
    sizes = [component.size for component in actions.components if component.is_discrete]
    if isinstance(actions, DiscreteActionSpace):
        return [*sizes, 1]
    continuous_count = len(actions.components) - len(sizes)
    return [*sizes, *[grid_size] * continuous_count, 0] if grid_size else [*sizes, continuous_count]


def make_component_records(actions: FactoredActionSpace) -> Records:
    """Return the bounds and the rounding of each component, for `decode_continuous_output`."""
    is_single = [part.dtype in ("float16", "float32") for part in actions.parts for _ in range(part.size)]
    fields = actions.lows, actions.highs, actions.is_discrete, actions.is_integer, is_single
    return np.array(list(zip(*fields, strict=True)), COMPONENT_DTYPE)


def _make_workspace(columns: Records, forest: FrozenForest, starts: Ints, stage_sizes: list[int]) -> _StageWorkspace:
    sizes = np.array(stage_sizes, np.int64)
    x, scores = np.zeros(len(columns) + len(sizes) - 1, np.float32), np.zeros(sizes.max())
    buffers = x, scores, np.ones(len(scores), np.bool_), *make_descent_buffers(forest)
    return _StageWorkspace(columns, forest, starts.astype(np.int64), sizes, *buffers)


class AutoregressiveFactoredForm(PolicyForm):
    """Selects a vector of components, under a mask for each discrete one."""

    def __init__(
        self, actions: FactoredActionSpace, columns: Records, forest: FrozenForest, starts: Ints, grid_size: int
    ) -> None:
        self._workspace = _make_workspace(columns, forest, starts, get_stage_sizes(actions, grid_size))
        self._components = make_component_records(actions)
        self.input_width = len(self._workspace.x)

    @functools.cached_property
    def select_action(self) -> ActionSelector:
        state, component_count = (self._workspace, self._components), len(self._components)
        write_action = bind_kernel(_select_vector, state, np.empty(0), np.empty(0, np.bool_), np.empty(0))

        def select_action(features: Floats, allowed: Flags) -> Floats | int:
            stored_action = np.empty(component_count)
            return stored_action if write_action(features, allowed, stored_action) else INVALID

        return select_action

    def allocate_actions(self, row_count: int) -> Floats:
        return np.empty((row_count, len(self._components)))


class AutoregressiveDiscreteForm(PolicyForm):
    """Selects a joint action under a joint mask, without evaluating the other joint actions.

    A level is allowed if an allowed joint action extends the selected prefix with it. An action's value is the state
    value plus `gap_scale` times the sum, over stages, of its level's score minus the best allowed score.
    """

    def __init__(
        self, actions: DiscreteActionSpace, columns: Records, forest: FrozenForest, starts: Ints, gap_scale: float
    ) -> None:
        self._workspace, self._gap_scale = _make_workspace(columns, forest, starts, get_stage_sizes(actions)), gap_scale
        self.input_width = len(self._workspace.x)

    @functools.cached_property
    def select_action(self) -> ActionSelector:
        return bind_kernel(_select_index, self._workspace, np.empty(0), np.empty(0, np.bool_))

    def compute_values(self, features: Floats, allowed: Flags, values: Floats) -> int:
        for row in range(len(features)):
            if not self._compute_values_kernel(features[row], allowed[row], values[row], self._gap_scale):
                return row
        return len(features)

    @functools.cached_property
    def _compute_values_kernel(self) -> Callable[[Floats, Flags, Floats, float], bool]:
        return bind_kernel(_compute_values, self._workspace, np.empty(0), np.empty(0, np.bool_), np.empty(0), 1.0)


@inline
def encode_level(level: int, size: int) -> float:
    """Return the column value of a zero-based `level`, in [−1, 1]."""
    return 2 * level / (size - 1) - 1 if size > 1 else 0.0


@inline
def decode_continuous_output(component: Record, output: float) -> float:
    """Map `output` from [−1, 1] to the bounds of `component`, which it reaches exactly, and round it to its dtype."""
    fraction = (min(max(output, -1.0), 1.0) + 1) / 2
    value = component.low * (1 - fraction) + component.high * fraction
    value = min(max(np.floor(value + 0.5) if component.is_integer else value, component.low), component.high)
    return float(np.float64(np.float32(value))) if component.is_single else value


@inline
def _encode_state(workspace: _StageWorkspace, features: Floats) -> bool:
    """Write the input of the first stage. Return False, and write nothing, if `features` is invalid."""
    if not is_valid_row(workspace.columns, features):
        return False
    encode_columns(workspace.columns, features, workspace.x)
    workspace.x[len(workspace.columns) :] = 0
    return True


@noinline
def _evaluate_stage(workspace: _StageWorkspace, stage: int) -> None:
    """Write the outputs of `stage` to the start of `workspace.scores`."""
    start, stop = workspace.stage_starts[stage], workspace.stage_starts[stage + 1]
    scores = workspace.scores[: workspace.stage_sizes[stage]]
    predict_range_outputs(workspace.forest, start, stop, workspace.x, workspace.leaves, workspace.pending, scores)


@inline
def _set_level(workspace: _StageWorkspace, stage: int, level: int) -> None:
    workspace.x[len(workspace.columns) + stage] = encode_level(level, workspace.stage_sizes[stage])


@inline
def _select_level(workspace: _StageWorkspace, stage: int, allowed_levels: Flags) -> int:
    """Return the best allowed level of `stage`, or INVALID if there is none, and write it to the input."""
    _evaluate_stage(workspace, stage)
    level = select_greedy_action(workspace.scores, allowed_levels)
    _set_level(workspace, stage, level)
    return level


@inline
def _predict_continuous_output(workspace: _StageWorkspace, first_stage: int, output: int) -> float:
    """Return the scaled value of continuous component `output`. The earlier ones must have been predicted."""
    if workspace.stage_sizes[-1]:  # without a grid, the final stage predicts all of them
        if output == 0:
            _evaluate_stage(workspace, first_stage)
        return float(workspace.scores[output])
    grid_size = workspace.stage_sizes[first_stage]
    return encode_level(_select_level(workspace, first_stage + output, workspace.allowed_levels[:grid_size]), grid_size)


@kernel
def _select_vector(handle: Handle, features: Floats, allowed: Flags, stored_action: Floats) -> bool:
    """Write the greedy action. Return False if `features` is invalid, or a component has no allowed level."""
    workspace, components = handle.state
    if not _encode_state(workspace, features):
        return False
    stage = mask_start = output = 0
    for index in range(len(components)):
        if components[index].is_discrete:
            mask_stop = mask_start + workspace.stage_sizes[stage]
            level = _select_level(workspace, stage, allowed[mask_start:mask_stop])
            if level == INVALID:
                return False
            stored_action[index] = components[index].low + level
            stage, mask_start = stage + 1, mask_stop
    for index in range(len(components)):
        if not components[index].is_discrete:
            scaled_value = _predict_continuous_output(workspace, stage, output)
            stored_action[index] = decode_continuous_output(components[index], scaled_value)
            output += 1
    return True


@inline
def _select_joint_action(workspace: _StageWorkspace, allowed: Flags) -> int:
    """Return the index of the greedy joint action, or INVALID if none is allowed, and write its levels to the input."""
    first, count = 0, len(allowed)  # the joint actions that extend the selected prefix
    for stage in range(len(workspace.stage_sizes) - 1):
        allowed_levels = workspace.allowed_levels[: workspace.stage_sizes[stage]]
        mask_prefix_levels(allowed[first : first + count], allowed_levels)
        level = _select_level(workspace, stage, allowed_levels)
        if level == INVALID:
            return INVALID
        count //= len(allowed_levels)
        first += level * count
    return first


@kernel
def _select_index(handle: Handle, features: Floats, allowed: Flags) -> int:
    workspace = handle.state
    return _select_joint_action(workspace, allowed) if _encode_state(workspace, features) else INVALID


@inline
def _add_stage_advantages(workspace: _StageWorkspace, stage: int, allowed: Flags, advantages: Floats) -> None:
    """Add its level's score minus the best allowed score to each joint action with the prefix that is in the input."""
    allowed_levels = workspace.allowed_levels[: workspace.stage_sizes[stage]]
    mask_prefix_levels(allowed, allowed_levels)
    _evaluate_stage(workspace, stage)
    best_score, stride = get_max_allowed_value(workspace.scores, allowed_levels), len(allowed) // len(allowed_levels)
    for action in range(len(advantages)):
        advantages[action] += workspace.scores[action // stride] - best_score


@inline
def _set_prefix(workspace: _StageWorkspace, stage: int, prefix: int) -> None:
    """Write the input of `stage`, given the row-major index `prefix` of the earlier levels."""
    workspace.x[len(workspace.columns) + stage :] = 0
    for earlier_stage in range(stage - 1, -1, -1):
        prefix, level = divmod(prefix, workspace.stage_sizes[earlier_stage])
        _set_level(workspace, earlier_stage, level)


@kernel
def _compute_values(handle: Handle, features: Floats, allowed: Flags, values: Floats, gap_scale: float) -> bool:
    """Write the value of each joint action. Return False if `features` is invalid."""
    workspace = handle.state
    if not _encode_state(workspace, features):
        return False
    final_stage, count = len(workspace.stage_sizes) - 1, len(values)
    _select_joint_action(workspace, allowed)
    _evaluate_stage(workspace, final_stage)
    state_value, values[:] = workspace.scores[0], 0
    for stage in range(final_stage):
        for first in range(0, len(values), count):
            _set_prefix(workspace, stage, first // count)
            _add_stage_advantages(workspace, stage, allowed[first : first + count], values[first : first + count])
        count //= workspace.stage_sizes[stage]
    for action in range(len(values)):
        values[action] = state_value + gap_scale * values[action] if allowed[action] else -np.inf
    return True
