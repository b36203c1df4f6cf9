"""The scores that each stage of an autoregressive policy gives to the levels of its component."""

import itertools

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Records
from qforest._core.jit import kernel
from qforest.forest.frozen import FrozenForest, predict_range_outputs
from qforest.policy import Policy
from qforest.policy.forms.autoregressive import (
    decode_continuous_output,
    encode_level,
    get_stage_sizes,
    make_component_records,
)
from qforest.spaces.actions import ActionSpace
from qforest.spaces.columns import encode_columns
from qforest.spaces.factored import FactoredActionSpace


def compute_stage_scores(policy: Policy, rows: Floats, allowed: Flags, levels: Ints) -> list[Floats]:
    """Return the scores of each stage but the final one as [row, level], or minus infinity where a level is masked.

    `rows` must be valid features. Each stage is conditioned on the zero-based `levels[row, stage]` of the earlier
    discrete components, and on the best levels of the earlier grids.
    """
    starts = np.cumsum([0, *get_stage_sizes(policy.actions, policy.grid_size)[:-1]])
    scores, tree_starts = np.empty((len(rows), starts[-1])), np.array(policy.stage_starts, np.int64)
    rows, levels = np.array(rows, order="C"), np.array(levels, np.int64, order="C")
    _write_scores(policy.columns, policy.forest, tree_starts, starts, rows, levels, scores)
    stage_scores: list[Floats] = [
        policy.gap_scale * scores[:, start:stop] for start, stop in itertools.pairwise(starts)
    ]
    for stage, mask in enumerate(_list_level_masks(policy.actions, allowed, levels)):
        stage_scores[stage][~mask] = -np.inf
    return stage_scores


def list_grid_values(policy: Policy, index: int) -> list[float]:
    """Return the value of continuous component `index` at each level of the policy's grid, if it has one."""
    assert isinstance(policy.actions, FactoredActionSpace)
    return _decode_grid(make_component_records(policy.actions), index, policy.grid_size).tolist()


def _list_level_masks(actions: ActionSpace, allowed: Flags, levels: Ints) -> list[Flags]:
    """Return each discrete component's mask. Under a joint mask, an allowed action must extend the earlier levels."""
    if isinstance(actions, FactoredActionSpace):
        return np.split(allowed, actions.mask_starts[1:], axis=1)[:-1]
    masks = []
    for component, selected_levels in zip(actions.components, levels.T, strict=True):
        allowed = allowed.reshape(len(allowed), component.size, -1)
        masks.append(allowed.any(axis=2))
        allowed = allowed[np.arange(len(allowed)), selected_levels]
    return masks


@kernel
def _write_scores(
    columns: Records, forest: FrozenForest, tree_starts: Ints, starts: Ints, rows: Floats, levels: Ints, scores: Floats
) -> None:
    """Write the scores of stage s to `scores[:, starts[s]:starts[s + 1]]`."""
    x = np.zeros(len(columns) + len(starts) - 1, np.float32)
    leaves, pending = np.zeros(tree_starts[-1], np.uint32), np.zeros(tree_starts[-1], np.uint32)
    for row in range(len(rows)):
        x[:] = 0
        encode_columns(columns, rows[row], x)
        for stage in range(len(starts) - 1):
            outputs = scores[row, starts[stage] : starts[stage + 1]]
            predict_range_outputs(forest, tree_starts[stage], tree_starts[stage + 1], x, leaves, pending, outputs)
            level = levels[row, stage] if stage < levels.shape[1] else int(outputs.argmax())
            x[len(columns) + stage] = encode_level(level, len(outputs))


@kernel
def _decode_grid(components: Records, index: int, grid_size: int) -> Floats:
    values = np.empty(grid_size)
    for level in range(grid_size):
        values[level] = decode_continuous_output(components[index], encode_level(level, grid_size))
    return values
