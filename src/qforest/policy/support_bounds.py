"""Support bounds restrict an offline RL policy to the states and actions that its dataset covers."""

from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Arrays, Flags, Floats, Records
from qforest._core.jit import inline
from qforest._core.storage import check_stored, restore_state


class SupportBounds(NamedTuple):
    """Bounding boxes over the policy's input: its columns, then their dot product with each row of `projections`.

    The input is clipped to [`column_min`, `column_max`]. The support of an action is the box from `action_min[action]`
    to `action_max[action]`.
    """

    projections: Floats
    column_min: Floats
    column_max: Floats
    action_min: Floats
    action_max: Floats


def make_support_bounds(action_count: int, column_count: int, projection_count: int) -> SupportBounds:
    """Return zeroed bounds. With all counts 0, they restrict nothing."""
    width = column_count + projection_count
    column_bounds, action_bounds = np.zeros((2, width), np.float32), np.zeros((2, action_count, width), np.float32)
    return SupportBounds(np.zeros((projection_count, column_count), np.float32), *column_bounds, *action_bounds)


def get_input_width(bounds: SupportBounds | None, column_count: int) -> int:
    """Return the length of the forest's input: `column_count`, plus the number of projections."""
    return len(bounds.column_min) if bounds else column_count


def restore_support_bounds(saved: Arrays, action_count: int, column_count: int) -> SupportBounds | None:
    """Return the bounds in a file's arrays, or None if it has none."""
    if (weights := saved.get("policy.guards.mixes")) is None:
        return None
    check_stored(len(weights) <= column_count, f"policy.guards.mixes must have at most {column_count} rows")
    restore_state(bounds := make_support_bounds(action_count, column_count, len(weights)), "policy.guards", saved)
    return bounds


def count_outliers(bounds: SupportBounds, columns: Records, features: Floats) -> dict[int, int]:
    """Return, by feature index, how many rows lie outside the bounds by more than the bounds' width."""
    counts = {}
    for column, low, high in zip(columns, bounds.column_min, bounds.column_max, strict=False):
        x = (features[:, column["feature"]] - column["offset"]) * column["scale"]
        if column["scale"] and (count := int(np.sum(abs(x - (low + high) / 2) > 1.5 * (high - low)))):
            counts[int(column["feature"])] = count
    return counts


@inline
def clip_and_project(bounds: SupportBounds, x: Floats) -> None:
    """Compute the projections of `x` and clip it, in place, so that linear leaves do not extrapolate."""
    projection_count, column_count = bounds.projections.shape
    for column in range(column_count + projection_count):
        if column >= column_count:
            x[column] = _compute_dot_product(bounds.projections[column - column_count], x)
        x[column] = min(max(x[column], bounds.column_min[column]), bounds.column_max[column])


@inline
def _compute_dot_product(weights: Floats, x: Floats) -> float:
    total = 0.0
    for column in range(len(weights)):
        total += np.float64(weights[column]) * np.float64(x[column])
    return total


@inline
def mask_unsupported_actions(bounds: SupportBounds, x: Floats, allowed: Flags, values: Floats) -> None:
    """Set `values` to −∞, except for the allowed actions whose support is nearest to `x`, or contains it."""
    min_distance = np.inf
    for action in range(len(values)):
        if allowed[action]:
            min_distance = min(min_distance, _compute_distance(bounds, x, action))
    for action in range(len(values)):
        if not allowed[action] or _compute_distance(bounds, x, action) > min_distance:
            values[action] = -np.inf


@inline
def _compute_distance(bounds: SupportBounds, x: Floats, action: int) -> float:
    """Return the Chebyshev distance from `x` to the support of `action`, which is 0 inside it."""
    distance = 0.0
    for column in range(len(bounds.column_min)):
        value = np.float64(x[column])
        distance = max(distance, bounds.action_min[action, column] - value, value - bounds.action_max[action, column])
    return distance
