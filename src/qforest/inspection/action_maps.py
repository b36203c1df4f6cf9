"""Action maps: a policy's choices in the visited states, aggregated on a grid over the two most important features."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest.inspection.probing import FeatureImportance, is_integer_valued, sort_by_target
from qforest.inspection.rules.candidates import drop_missing
from qforest.inspection.rules.formatting import get_code_range
from qforest.inspection.states import StateBatch
from qforest.inspection.targets import DiscreteTarget, Target
from qforest.policy import Policy
from qforest.spaces.observations import Feature

MAX_MAPS = 6

_MIN_BINS, _MAX_BINS, _MAX_INTEGER_BINS = 10, 60, 100  # along one axis
_STATES_PER_CELL = 16
_MAX_ITEM_POINTS = 200_000


class MapPoints(NamedTuple):
    """One point for each state, or for each allowed item of each state."""

    features: list[Feature]  # the x axis, then the y axis; a policy with one feature has no second
    coordinates: Floats  # [axis, point]
    choices: Floats  # [point]
    target: Target | None  # None for items, whose choice is 1 if the item is selected and 0 otherwise


class ActionMap(NamedTuple):
    points: MapPoints
    grids: list[Floats]  # the centers of the cells
    choices: Floats  # [y, x]: the mode for a discrete target, and otherwise the mean. NaN in a cell with no point


def list_map_points(
    policy: Policy, targets: Sequence[Target], states: StateBatch, ranking: Sequence[FeatureImportance]
) -> list[MapPoints]:
    """Return the points of one map for each of the `MAX_MAPS` targets that depend most on a feature."""
    if policy.item_layout is not None:
        return [_make_item_points(policy, states, ranking)]
    max_change_rates = np.array([importance.change_rates for importance in ranking]).max(axis=0)
    choices, results = states.select_choices(policy), []
    for index in sorted(np.argsort(-max_change_rates, kind="stable")[:MAX_MAPS]):
        indices = [importance.group.features[0] for importance in sort_by_target(ranking, index)[:2]]
        features = [policy.observations.features[feature] for feature in indices]
        results.append(MapPoints(features, states.rows.T[indices], choices[:, index], targets[index]))
    return results


def _make_item_points(policy: Policy, states: StateBatch, ranking: Sequence[FeatureImportance]) -> MapPoints:
    """Return the allowed items over the two most important attributes, or one attribute and a shared feature."""
    item_count = states.allowed.shape[1]
    states = states.take(slice(_MAX_ITEM_POINTS // item_count))
    groups = sorted((importance.group for importance in ranking), key=lambda group: not group.is_attribute)[:2]
    features = [
        dataclasses.replace(policy.observations.features[group.features[0]], name=group.name) for group in groups
    ]
    columns = [np.broadcast_to(states.rows[:, group.features], states.allowed.shape) for group in groups]
    is_selected = states.select_choices(policy) == np.arange(item_count)
    return MapPoints(features, np.array(columns)[:, states.allowed], is_selected[states.allowed] * 1.0, None)


def compute_action_map(points: MapPoints, rng: np.random.Generator) -> ActionMap:
    """Return the most frequent or the mean choice of the points in each cell. `rng` breaks ties."""
    state_count = len(points.choices) if points.target else points.choices.sum()  # one item is selected in each state
    bin_count = int(np.clip((state_count / _STATES_PER_CELL) ** (1 / len(points.features)), _MIN_BINS, _MAX_BINS))
    axes = list(zip(points.features, points.coordinates, strict=True))
    grids = [_make_grid(feature, drop_missing(column), bin_count) for feature, column in axes]
    shape = np.array([len(grid) for grid in grids])
    bins = np.array(list(map(np.digitize, points.coordinates, map(compute_bin_edges, grids), strict=True))) - 1
    is_inside = ((bins >= 0) & (bins < shape[:, None])).all(axis=0)  # false for outliers and NaN
    cell_indices = np.ravel_multi_index(tuple(bins[:, is_inside]), tuple(shape), order="F")
    choices, cell_choices = points.choices[is_inside], np.full(shape.prod(), np.nan)
    if isinstance(points.target, DiscreteTarget):
        cell_choices[np.unique(cell_indices)] = _compute_modes(cell_indices, choices, rng)
    else:
        sums, counts = (np.bincount(cell_indices, weights, len(cell_choices)) for weights in (choices, None))
        np.divide(sums, counts, out=cell_choices, where=counts > 0)
    return ActionMap(points, grids, cell_choices.reshape(-1, shape[0]))


def _compute_modes(cell_indices: Ints, choices: Floats, rng: np.random.Generator) -> Floats:
    """Return the most frequent choice for each distinct cell index, in ascending order of the index."""
    votes, counts = np.unique([cell_indices, choices], axis=1, return_counts=True)
    sorted_cells, sorted_choices = votes[:, np.argsort(rng.random(len(counts)) - counts)]
    return sorted_choices[np.unique(sorted_cells, return_index=True)[1]]


def compute_bin_edges(grid: Floats) -> Floats:
    half_width = np.ptp(grid) / (len(grid) - 1) / 2 if len(grid) > 1 else 0.5
    return np.array([grid[0] - half_width, *(grid[:-1] + grid[1:]) / 2, grid[-1] + half_width])


def _make_grid(feature: Feature, observed: Floats, bin_count: int) -> Floats:
    if feature.levels:
        return np.array(get_code_range(feature), np.float64)
    if is_integer_valued(feature, observed) and np.ptp(observed) < _MAX_INTEGER_BINS:
        return np.arange(observed.min(), observed.max() + 1)
    low, high = np.quantile(observed, [0.001, 0.999])
    return np.unique(np.linspace(low, high, bin_count))
