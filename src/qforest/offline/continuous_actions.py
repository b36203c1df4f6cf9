"""A continuous action: the models have a value for each bin, and the policy maximizes their interpolation on a grid."""

import dataclasses

import numpy as np
from scipy.interpolate import make_interp_spline

from qforest._core.arrays import Floats
from qforest.datasets.dataset import ActionBins, OfflineDataset
from qforest.policy import Policy
from qforest.spaces.actions import ActionComponent
from qforest.spaces.factored import ActionPart, FactoredActionSpace

_GRID_SIZE = 49
_BATCH_ROWS = 2**16


def uses_grid(dataset: OfflineDataset) -> bool:
    """Return whether the policies answer on a grid. In episodes they answer bin centers, to keep support bounds."""
    return dataset.action_bins is not None and dataset.is_independent


def compute_fractional_indices(bins: ActionBins, actions: Floats) -> Floats:
    """Return the position of each action among the bin centers, or NaN outside the logged range."""
    indices = make_interp_spline(bins.centers, np.arange(len(bins.centers)), 1)(actions)
    return np.where((bins.low <= actions) & (actions <= bins.high), indices, np.nan)


def select_grid_actions(dataset: OfflineDataset, values: Floats) -> Floats:
    """Return, as a fractional index, the grid level with the highest interpolation of `values` [row, bin]."""
    bins, _, levels, interpolation = _make_grid(dataset)
    batches = np.array_split(values, len(values) // _BATCH_ROWS + 1)
    best_levels = np.concatenate([(batch @ interpolation.T).argmax(axis=1) for batch in batches])
    return compute_fractional_indices(bins, levels)[best_levels]


def convert_to_grid_policy(dataset: OfflineDataset, policy: Policy) -> Policy:
    """Return the policy that answers a number, given a `policy` over the bins whose forest uses no projection."""
    (_, component, _, interpolation), forest = _make_grid(dataset), policy.forest
    actions = FactoredActionSpace((ActionPart((), None, "int64" if component.is_integer else "float64"),), (component,))
    slopes = np.ascontiguousarray(interpolation @ forest.slopes, np.float32)
    forest, tree_count = (
        forest._replace(intercepts=forest.intercepts @ interpolation.T, slopes=slopes),
        len(forest.inputs),
    )
    stage_starts = np.array([0, tree_count, tree_count])
    return dataclasses.replace(
        policy, actions=actions, forest=forest, support_bounds=None, stage_starts=stage_starts, grid_size=_GRID_SIZE
    )


def _make_grid(dataset: OfflineDataset) -> tuple[ActionBins, ActionComponent, Floats, Floats]:
    """Return the bins, the action's bounds, the levels from the first center to the last, and [level, bin] weights."""
    bins = dataset.action_bins
    assert bins is not None
    low, high = (type(bins.low)(dataset.actions.choices[index]) for index in (0, -1))
    levels, count = np.linspace(low, high, _GRID_SIZE), len(bins.centers)
    # The spline is a function of the index, because one of unevenly spaced centers would overshoot.
    spline = make_interp_spline(np.arange(count), np.eye(count), min(2, count - 1))
    interpolation = spline(np.interp(levels, bins.centers, np.arange(count)))
    return bins, ActionComponent(bins.name, low, high, False), levels, interpolation
