"""The stages of an autoregressive Q-function. Each sees the replay buffer as that of a problem with one component."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from qforest._core.jit import inline
from qforest.agents.forest_q.discrete import DiscreteQFunction, make_discrete_q_function
from qforest.agents.forest_q.settings import ForestQSettings
from qforest.agents.replay_buffer import ReplayBuffer, ReplayRows
from qforest.forest.linear import compute_leaf_bytes, count_trees
from qforest.forest.ordering import make_output_order
from qforest.forest.smoothing import make_output_smoother
from qforest.forest.trees import compute_max_leaf_count
from qforest.spaces.actions import ActionSpace, DiscreteActionSpace

_MAX_JOINT_ACTIONS = 32  # up to this many, each joint action has its own output
_MAX_TREE_DIVISOR = 3  # the components divide `trees` among them, and each gets at least this fraction
_CORRELATION_LENGTH = 0.3  # of the gradient steps on a grid, as a fraction of its range
_KERNEL_PEAK = 2.0  # a multiplier on `step_size`. The part of a step that all levels share changes no choice
_BOUND_PROBABILITY = 0.6  # a repeated extreme action reaches states that a moderate one does not


class Stage(NamedTuple):
    q: DiscreteQFunction
    buffer: ReplayBuffer  # shares `x` and the cursor with the agent's. `load_stage_row` writes its actions and masks
    level_column: int  # of `x`. The stage's input is the columns before it
    mask_start: int = 0  # its part of a stored mask, which is empty unless its component is discrete
    mask_stop: int = 0
    bound_probability: float = 0.0  # that a random level is drawn from the lowest and the highest only


def requires_stages(actions: ActionSpace) -> bool:
    """Return whether a new agent selects the components of `actions` one at a time."""
    return not isinstance(actions, DiscreteActionSpace) or (
        len(actions.sizes) > 1 and actions.count > _MAX_JOINT_ACTIONS
    )


def compute_grid_size(actions: ActionSpace) -> int:
    """Return the number of levels of each continuous component, or 0 if there is none. They include the midpoint."""
    count = sum(not component.is_discrete for component in actions.components)
    return 0 if not count else 33 if count == 1 else 17


def make_stages(settings: ForestQSettings, buffer: ReplayBuffer, actions: ActionSpace, sizes: list[int]) -> list[Stage]:
    """Return an untrained stage for each of `sizes`, and then one with a single output for the state value."""
    mask_sizes = [component.size for component in actions.components if component.is_discrete]
    mask_ranges = list(itertools.pairwise(itertools.accumulate(mask_sizes, initial=0)))
    component_settings, value_settings = _divide_settings(settings, len(buffer.columns), sizes)
    stages = []
    for index, size in enumerate(sizes):
        stage = _make_stage(component_settings, buffer, len(buffer.columns) + index, size)
        if index < len(mask_ranges):
            stages.append(stage._replace(mask_start=mask_ranges[index][0], mask_stop=mask_ranges[index][1]))
        else:
            stages.append(stage._replace(q=_adapt_to_grid(stage.q), bound_probability=_BOUND_PROBABILITY))
    return [*stages, _make_stage(value_settings, buffer, len(buffer.columns), 1)]


def _divide_settings(
    settings: ForestQSettings, column_count: int, sizes: list[int]
) -> tuple[ForestQSettings, ForestQSettings]:
    """Return the settings of a component and of the state value. All stages together fit in `memory_mb`."""
    component_settings = dataclasses.replace(
        settings, trees=math.ceil(settings.trees / min(len(sizes), _MAX_TREE_DIVISOR))
    )
    tree_counts = [count_trees(component_settings, column_count + index) for index in range(len(sizes))]
    tree_counts.append(count_trees(settings, column_count))
    leaf_bytes = math.ceil(np.average([compute_leaf_bytes(size) for size in (*sizes, 1)], weights=tree_counts))
    max_leaves = min(settings.max_leaves, compute_max_leaf_count(settings.memory_mb, sum(tree_counts), leaf_bytes))
    value_settings = dataclasses.replace(settings, max_leaves=max_leaves)
    return dataclasses.replace(component_settings, max_leaves=max_leaves), value_settings


def _make_stage(settings: ForestQSettings, buffer: ReplayBuffer, column_count: int, size: int) -> Stage:
    """Return a stage of `size` levels over the first `column_count` columns. Each level column is its own feature."""
    columns = np.resize(buffer.columns, column_count)
    columns["feature"][len(buffer.columns) :] = np.arange(len(buffer.columns), column_count)
    x, _, transitions = buffer.rows
    rows = ReplayRows(x, np.zeros((len(x), size), np.bool_), np.zeros(len(x), transitions.dtype))
    stage_buffer = buffer._replace(rows=rows, columns=columns)
    return Stage(make_discrete_q_function(settings, stage_buffer), stage_buffer, column_count)


def _adapt_to_grid(q: DiscreteQFunction) -> DiscreteQFunction:
    """Return `q` for a grid: every gradient step is shared through a Laplace kernel, and the levels are smoothed."""
    weights = _KERNEL_PEAK * np.exp(-np.linspace(0, 1, len(q.q_values), dtype=np.float32) / _CORRELATION_LENGTH)
    forest, smoother = q.forest._replace(neighbor_weights=weights), make_output_smoother(len(weights))
    return q._replace(forest=forest, smoother=smoother, output_order=make_output_order(0))


@inline
def load_stage_row(stage: Stage, buffer: ReplayBuffer, row: int) -> None:
    """Copy the stage's part of a row of the agent's `buffer` to its own: the outcome, its level and its mask."""
    transition, allowed = stage.buffer.rows.transitions[row], stage.buffer.rows.action_masks[row]
    transition.outcome = buffer.rows.transitions[row].outcome
    fraction = (min(max(buffer.rows.x[row, stage.level_column], -1), 1) + 1) / 2
    transition.action = fraction * (len(allowed) - 1) + 0.5
    allowed[:] = True
    for level in range(stage.mask_stop - stage.mask_start):
        allowed[level] = buffer.rows.action_masks[row, stage.mask_start + level]
