"""Convert between a stored action and its *levels*: one zero-based choice for each stage of an autoregressive policy.

The stages are the discrete components in order, and then the continuous ones, whose levels are an even grid.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Records
from qforest._core.jit import inline
from qforest.policy.forms.autoregressive import (
    COMPONENT_DTYPE,
    decode_continuous_output,
    encode_level,
    make_component_records,
)
from qforest.spaces.action_selection import INVALID, count_allowed_actions, mask_prefix_levels
from qforest.spaces.actions import ActionSpace
from qforest.spaces.factored import FactoredActionSpace


class LevelCodec(NamedTuple):
    """Both kinds of action space have this one type, so that they share their compiled kernels."""

    is_joint: bool  # whether an action is the row-major index of its levels, and a mask has a flag for each action
    sizes: Ints  # [stage]: the number of levels
    action: Floats  # the result of `write_action`: the components in the user's units, or else the joint index
    components: Records  # [stage]. This and the rest are empty if `is_joint`
    component_indices: Ints  # [stage]
    mask_starts: Ints  # as in `FactoredActionSpace`


def make_codec(actions: ActionSpace, grid_size: int) -> LevelCodec:
    """Return the codec for `actions`, with `grid_size` levels for each continuous component."""
    sizes, no_indices = np.array([component.size or grid_size for component in actions.components]), np.zeros(0, int)
    if not isinstance(actions, FactoredActionSpace):
        return LevelCodec(True, sizes, np.zeros(1), np.zeros(0, COMPONENT_DTYPE), no_indices, no_indices)
    order = np.argsort(~actions.is_discrete, kind="stable")
    components = make_component_records(actions)[order]
    return LevelCodec(False, sizes[order], np.zeros(len(sizes)), components, order, actions.mask_starts)


@inline
def has_allowed_action(codec: LevelCodec, mask: Flags) -> bool:
    has_action = not codec.is_joint or count_allowed_actions(mask) > 0
    for stage in range(len(codec.mask_starts) - 1):
        has_action &= count_allowed_actions(mask[codec.mask_starts[stage] : codec.mask_starts[stage + 1]]) > 0
    return has_action


@inline
def mask_levels(codec: LevelCodec, mask: Flags, levels: Ints, stage: int, allowed_levels: Flags) -> None:
    """Write which levels of `stage` the action mask allows, after the earlier stages have selected `levels`."""
    if not codec.is_joint:
        for level in range(len(allowed_levels)):
            allowed_levels[level] = not codec.components[stage].is_discrete or mask[codec.mask_starts[stage] + level]
        return
    first, count = 0, len(mask)  # the joint actions that extend the earlier levels
    for earlier_stage in range(stage):
        count //= codec.sizes[earlier_stage]
        first += levels[earlier_stage] * count
    mask_prefix_levels(mask[first : first + count], allowed_levels)


@inline
def write_action(codec: LevelCodec, levels: Ints) -> None:
    """Write the stored form of `levels` to `codec.action`."""
    codec.action[0] = 0
    for stage, level in enumerate(levels):
        if codec.is_joint:
            codec.action[0] = codec.action[0] * codec.sizes[stage] + level
            continue
        component, index = codec.components[stage], codec.component_indices[stage]
        if component.is_discrete:
            codec.action[index] = component.low + level
        else:
            codec.action[index] = decode_continuous_output(component, encode_level(level, codec.sizes[stage]))


@inline
def read_action(codec: LevelCodec, action: Floats, levels: Ints) -> None:
    """Write the `levels` of an `action` in the form of `codec.action`. A continuous value gets the nearest level."""
    if codec.is_joint:
        index = int(action[0])
        for stage in range(len(levels) - 1, -1, -1):
            index, levels[stage] = divmod(index, codec.sizes[stage])
    for stage, index in enumerate(codec.component_indices):
        low, high = codec.components[stage].low, codec.components[stage].high
        fraction = (action[index] - low) / (high - low) if high > low else 0.0
        levels[stage] = round(fraction * (codec.sizes[stage] - 1))


def wrap_selection_kernel(codec: LevelCodec, kernel: Callable[..., int]) -> Callable[..., Any]:
    """Return a function that calls `kernel`, and returns the stored action that it wrote, or INVALID."""
    if codec.is_joint:
        return lambda *arguments: INVALID if kernel(*arguments) == INVALID else int(codec.action[0])
    return lambda *arguments: INVALID if kernel(*arguments) == INVALID else codec.action.copy()


def wrap_observe_kernel(codec: LevelCodec, kernel: Callable[..., int]) -> Callable[..., int]:
    """Return a function that takes a stored action, and calls `kernel` with it in the form of `codec.action`."""
    return (lambda action, *outcome: kernel(np.array([action], np.float64), *outcome)) if codec.is_joint else kernel
