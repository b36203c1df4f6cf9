"""The doubly robust estimator for episodic logs.

The policy's trajectories are stitched from logged transitions: each state is matched with similar rows that took the
policy's action (Fonteneau et al., 2013). The value function corrects for the difference between the matched rows, which
makes the estimate doubly robust (Kallus and Uehara, 2020). The behavior policy is stitched in the same way, so that
the errors common to both cancel. The interval comes from each episode's influence on the difference.
"""

import math

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.scaling import standardize
from qforest.datasets.dataset import OfflineDataset
from qforest.offline.confounding.adjustment import RegressionAdjustment
from qforest.offline.estimators.base import (
    UNOBSERVED_SAMPLES,
    Estimator,
    GainEstimate,
    TargetActions,
    compute_effective_sample_size,
)
from qforest.offline.estimators.matching import EFFECTIVE_HORIZON, MatchedChain
from qforest.offline.folds import Folds
from qforest.offline.nuisances.q_learning import StatePartition

_RIDGE_PENALTY = 1
_MAX_STANDARD_SCORE = 4
_MAX_CORRECTION_ROWS = 50_000
# The factors of two biases that more episodes would not remove. docs/benchmarks.md has the coverage without each.
_STITCHING_ERROR_FACTOR = 3.0  # times the error in the stitched behavior return, for a policy that always deviates
_VALUE_ERROR_FACTOR = 0.3  # times the gain that comes from values and not from rewards; less if it is small beside them
_RELATIVE_ROUNDING_ERROR = 1e-6


class StitchingEstimator(Estimator):
    """Subtracts the stitched return of the behavior policy from that of the evaluated one.

    Parameters
    ----------
    adjustment
        Holds the dataset, whose rewards are adjusted for confounders that are not features.
    values
        The cross-fitted state value of each row. They need not be the evaluated policy's.
    """

    def __init__(
        self, adjustment: RegressionAdjustment, folds: Folds, values: Floats, partition: StatePartition
    ) -> None:
        self._adjustment, self._folds, self._values, self._partition = adjustment, folds, values, partition
        self._dataset, self.has_support = (dataset := adjustment.dataset), partition.has_support
        if not adjustment.has_overlap:
            self.has_support = dataset.action_indices[:, None] == np.arange(dataset.actions.count)
        # A final observation has no logged action, so it is matched with any transition in its leaves.
        self._behavior = MatchedChain(dataset, partition.slots, dataset.action_indices, dataset.weights)
        scores = [standardize(x, _MAX_STANDARD_SCORE) for x in partition.top_columns.T]
        scores += [standardize(1.0 * dataset.timesteps, _MAX_STANDARD_SCORE)] * dataset.has_fixed_horizon
        self._state_scores = np.stack(scores, axis=1, dtype=np.float32)

    def estimate_gain(self, actions: TargetActions) -> GainEstimate:
        dataset, behavior, is_known = self._dataset, self._behavior, ~np.isnan(actions)
        indices = np.rint(np.nan_to_num(actions)).clip(0, dataset.actions.count - 1).astype(np.intp)
        # Inverse propensities correct for whatever the behavior policy used that the leaves do not resolve.
        weights = dataset.weights / self._partition.propensities
        target = MatchedChain(dataset, self._partition.slots, indices, weights)
        values = _correct_values(dataset, self._state_scores, self._values, indices)
        gain = target.compute_return(values) - behavior.compute_return(values)
        influences = target.compute_influences(values) - behavior.compute_influences(values)
        adjustment_error = self._adjustment.compute_error(target.weights - behavior.weights)
        is_supported = (self.has_support[np.arange(len(dataset)), indices] & is_known) | ~dataset.is_decision
        return GainEstimate(
            gain - self._adjustment.selection_gain,
            self._folds.sum_by_batch((influences - influences.mean()) / dataset.episode_count),
            math.hypot(self._compute_matching_error(target, values, indices), adjustment_error),
            min(float(target.occupancy @ is_supported), 1.0) * self._compute_state_overlap(target),
            compute_effective_sample_size(target.weights),
        )

    def _compute_state_overlap(self, target: MatchedChain) -> float:
        """Return exp(−d²/2), where d is the largest standardized mean difference between states and their matches.

        A policy that leaves the logged states is matched with rows on one side of its own, and so appears to stay.
        The unit of d is the standard deviation of the log's states or of the policy's, whichever is larger.
        """
        first, second = (each.weights / each.weights.sum() - each.occupancy for each in (target, self._behavior))
        x, occupancy = self._state_scores, target.occupancy
        variances = (occupancy @ x**2 - (occupancy @ x) ** 2).clip(1)
        return math.exp(-np.max(((first - second) @ x) ** 2 / variances) / 2)

    def _compute_matching_error(self, target: MatchedChain, values: Floats, actions: Ints) -> float:
        """Return the allowance for errors that the variation between episodes does not show, as a standard error."""
        dataset, behavior = self._dataset, self._behavior
        target_return, behavior_return = target.compute_return(values), behavior.compute_return(values)
        deviation_rate = target.occupancy @ (dataset.is_decision & (actions != dataset.action_indices))
        value_gain = abs(target_return - behavior_return - (target.weights - behavior.weights) @ dataset.rewards)
        reward_scale = dataset.rewards[dataset.is_decision].std() * dataset.episode_lengths.mean()
        return math.hypot(
            _STITCHING_ERROR_FACTOR * (behavior_return - dataset.mean_return) * math.sqrt(deviation_rate),
            _VALUE_ERROR_FACTOR * value_gain * (value_gain / reward_scale if value_gain < reward_scale else 1),
            UNOBSERVED_SAMPLES / dataset.episode_count * dataset.sum_by_episode(dataset.rewards).std(),
            _RELATIVE_ROUNDING_ERROR * behavior_return,
            _compute_infeasible_excess(dataset, target_return),
        )


def _compute_infeasible_excess(dataset: OfflineDataset, mean_return: float) -> float:
    """Return how far `mean_return` lies outside the returns that the logged rewards and episode lengths allow."""
    rewards, max_length = dataset.rewards[dataset.is_decision], int(dataset.episode_lengths.max())
    low, high = max_length * float(rewards.min(initial=0)), max_length * float(rewards.max(initial=0))
    return max(mean_return - high, low - mean_return, 0)


def _correct_values(dataset: OfflineDataset, x: Floats, values: Floats, actions: Ints) -> Floats:
    """Return `values` without the smooth part of their maximization bias, by least-squares TD on a quadratic in `x`."""
    scores, (left, right) = standardize(values, _MAX_STANDARD_SCORE), np.triu_indices(x.shape[1] + 1)

    def expand_rows(rows: Ints) -> Floats:
        linear = np.column_stack([np.ones(len(rows)), x[rows]])
        return np.column_stack([scores[rows], linear[:, left] * linear[:, right]])

    rows = np.flatnonzero(dataset.is_transition & (dataset.action_indices == actions))
    rows = rows[:: len(rows) // _MAX_CORRECTION_ROWS + 1]
    next_rows, discounts = (rows + 1) % len(x), (1 - 1 / EFFECTIVE_HORIZON) * ~dataset.terminated[rows]
    basis = expand_rows(rows)
    system = basis.T @ (basis - discounts[:, None] * expand_rows(next_rows))
    td_errors, identity = dataset.rewards[rows] + discounts * values[next_rows] - values[rows], np.eye(len(system))
    # Off-policy, the system can have negative eigenvalues, so a ridge penalty on it could make it singular.
    projected = np.linalg.solve(basis.T @ basis + identity, system).T
    moments = projected @ (basis.T @ td_errors)
    coefficients = np.linalg.solve(projected @ system + _RIDGE_PENALTY * identity, moments)
    # As a quadratic form, the correction needs no basis for all rows.
    form, linear = np.zeros((x.shape[1] + 1,) * 2), np.column_stack([np.ones(len(x)), x])
    form[left, right] = coefficients[1:]
    return values + coefficients[0] * scores + np.vecdot(linear @ form, linear)
