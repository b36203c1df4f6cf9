"""A dataset's features as the input of a policy's forest, and the support bounds of each action on that input."""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from qforest._core.arrays import Flags, Floats, Ints
from qforest.datasets.dataset import OfflineDataset
from qforest.forest.frozen import FrozenForest
from qforest.offline.behavior_features import fit_discriminant_projections
from qforest.offline.kernels import apply_support_bounds
from qforest.policy import Policy, PolicyOrigin
from qforest.policy.support_bounds import SupportBounds
from qforest.spaces.columns import compute_scaling, encode_rows, make_columns
from qforest.tables.normalization import make_name_key

MIN_ACTION_SAMPLES = 10  # an action with fewer is never allowed

_TRIMMED_ROWS = 2  # at each end of a support range, so that one random action or sentinel value cannot extend it
_MIN_EXPECTED_SAMPLES = 8  # beyond the end of an action's range, if the action were independent of the column
_EMPTY_RANGE_BOUND = 1e30
_FAMILYWISE_ERROR_RATE = 1e-3  # the probability that a uniformly randomized action counts as restricted


class Support(NamedTuple):
    """The support of each action in some rows of a dataset."""

    bounds: SupportBounds
    x: Floats  # the rows as a policy clips and projects them, with the columns sorted
    action_masks: Flags  # [row, action]: whether the action is allowed, and within its bounds


class PolicyInputs:
    """Encodes the features for the learners, and converts a learner's forest to a policy.

    Learners see the columns sorted by name, so that their order in a file has no effect, and then the projections.
    """

    def __init__(self, dataset: OfflineDataset, seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        self._columns = columns = make_columns(dataset.observations.features)
        for column in (column for column in columns if not (column["is_level"] or column["is_missing_indicator"])):
            column["offset"], column["scale"] = compute_scaling(dataset.features[:, column["feature"]])
        self._x = encode_rows(columns, np.ascontiguousarray(dataset.features))
        names = np.array(list(map(make_name_key, dataset.observations.names)))
        order, self.column_count = names[columns["feature"]].argsort(kind="stable"), len(columns)
        projections = fit_discriminant_projections(self._x[:, order], dataset.action_indices, dataset.actions.count)
        self._projections = projections.take(order.argsort(), axis=1)
        self._input_order = np.append(order, len(columns) + np.arange(len(projections)))
        projection_columns = np.zeros(len(projections), columns.dtype)
        projection_columns["feature"] = len(names) + np.arange(len(projections))
        self.sorted_columns = np.append(columns[order], projection_columns)

    @functools.cached_property
    def support(self) -> Support:
        """The support in the whole dataset."""
        return self.compute_support(slice(None))

    @functools.cached_property
    def constant_support(self) -> Support:
        """The support for a constant policy: an action has the bounds of `support` only if it is clearly restricted.

        Each bound is tested alone, so a randomized trial with many columns has a few by chance.
        """
        dataset, (bounds, sorted_x, _) = self._dataset, self.support
        x = self.restore_column_order(sorted_x)
        is_restricted = _find_restricted_actions(bounds, x[dataset.is_decision], dataset.logged_actions)[:, None]
        bounds = bounds._replace(
            action_min=np.where(is_restricted, bounds.action_min, bounds.column_min),
            action_max=np.where(is_restricted, bounds.action_max, bounds.column_max),
        )
        return Support(bounds, sorted_x, _compute_action_masks(bounds, x, dataset.action_masks))

    def get_columns(self, rows: Flags | Ints) -> Floats:
        """Return the sorted columns of `rows`, with no clipping and no projection."""
        return self._x[rows].take(self._input_order[: self.column_count], axis=1)

    def restore_column_order(self, x: Floats) -> Floats:
        """Return a copy of `Support.x` in the column order of a policy and of its bounds."""
        return x.take(self._input_order.argsort(), axis=1)

    def compute_support(self, rows: Flags | slice) -> Support:
        dataset, x = self._dataset, self._x[rows]
        x = np.hstack([x, x @ self._projections.T.astype(np.float64)], dtype=np.float32)
        bounds = compute_support_bounds(x, dataset.action_indices[rows], dataset.actions.count, self._projections)
        action_masks = _compute_action_masks(bounds, x, dataset.action_masks[rows])
        return Support(bounds, x.take(self._input_order, axis=1), action_masks)

    def make_policy(self, method: str, forest: FrozenForest, bounds: SupportBounds | None) -> Policy:
        """Return a policy with a copy of `forest`, whose indices are mapped from the sorted columns to its own."""
        nodes, order, dataset = forest.trees.nodes.copy(), self._input_order.astype(np.uint32), self._dataset
        if self.column_count:
            nodes["first"], nodes["second"] = order[nodes["first"]], order[nodes["second"]]
        forest = forest._replace(trees=forest.trees._replace(nodes=nodes), inputs=order[forest.inputs])
        masked_actions = tuple(np.flatnonzero(~dataset.action_masks.all(axis=0)).tolist())
        origin = PolicyOrigin(method, self._seed, dataset.decision_count, None, bool(masked_actions), masked_actions)
        return Policy(dataset.observations, dataset.actions, self._columns, forest, origin, bounds)


def compute_support_bounds(x: Floats, action_indices: Ints, action_count: int, projections: Floats) -> SupportBounds:
    """Return each action's range in each column of `x`, whose last columns are the `projections`.

    An action is allowed only within its range. A bound applies only if it is statistically significant. Otherwise
    each irrelevant column would exclude more rows.
    """
    sorted_columns = np.sort(x, axis=0).T.copy()
    column_min, column_max = sorted_columns[:, _TRIMMED_ROWS].copy(), sorted_columns[:, -1 - _TRIMMED_ROWS].copy()
    action_min, action_max = np.full((2, action_count, x.shape[1]), _EMPTY_RANGE_BOUND, np.float32)
    for action in np.flatnonzero(np.bincount(action_indices[action_indices >= 0]) >= MIN_ACTION_SAMPLES):
        samples = np.sort(x[action_indices == action], axis=0)
        low, high = samples[_TRIMMED_ROWS], samples[-1 - _TRIMMED_ROWS]
        below_counts = np.array([column.searchsorted(end) for column, end in zip(sorted_columns, low, strict=True)])
        ranks = np.array([x.searchsorted(end, "right") for x, end in zip(sorted_columns, high, strict=True)])
        threshold = _MIN_EXPECTED_SAMPLES * len(x) / len(samples)
        action_min[action] = np.where(below_counts >= threshold, low, column_min)
        action_max[action] = np.where(len(x) - ranks >= threshold, high, column_max)
    return SupportBounds(projections, column_min, column_max, action_min, action_max)


def _compute_action_masks(bounds: SupportBounds, x: Floats, logged_masks: Flags) -> Flags:
    """Return [row, action]: whether the action is allowed and supported. `x` is clipped and projected in place."""
    values = np.zeros(logged_masks.shape, np.float32)
    apply_support_bounds(bounds, x, logged_masks, values)
    return values == 0


def _find_restricted_actions(bounds: SupportBounds, x: Floats, action_indices: Ints) -> Flags:
    """Return whether each action is too rare, or has a bound that passes a Bonferroni-corrected binomial test."""
    counts = np.bincount(action_indices, minlength=len(bounds.action_min))
    excluded_counts = np.full(len(counts), _TRIMMED_ROWS)  # the most rows beyond any one bound
    for column, low, high in zip(map(np.sort, x.T), bounds.action_min.T, bounds.action_max.T, strict=True):
        below_counts, above_counts = column.searchsorted(low), len(x) - column.searchsorted(high, "right")
        excluded_counts = np.max([excluded_counts, below_counts, above_counts], axis=0)
    p_values = bdtr(_TRIMMED_ROWS, excluded_counts, counts / len(x))
    return (counts < MIN_ACTION_SAMPLES) | (p_values * 2 * max(x.shape[1], 1) < _FAMILYWISE_ERROR_RATE)
