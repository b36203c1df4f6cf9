"""The doubly robust estimator for one-step logs: augmented inverse propensity weighting (Dudík et al., 2011)."""

import math

import numpy as np

from qforest._core.arrays import Floats
from qforest.offline.confounding.adjustment import RegressionAdjustment
from qforest.offline.estimators.base import (
    UNOBSERVED_SAMPLES,
    Estimator,
    GainEstimate,
    TargetActions,
    compute_effective_sample_size,
)
from qforest.offline.folds import Folds


class AIPWEstimator(Estimator):
    """Scores each row by the model's value of the policy's action, plus the weighted residual if the log took it.

    Parameters
    ----------
    adjustment
        Holds the dataset, whose rewards are adjusted for confounders that are not features.
    residuals
        Each reward minus its cross-fitted prediction.
    advantages, propensities
        Cross-fitted, as [row, action]. Only the differences between a row's advantages matter.
    """

    def __init__(
        self, adjustment: RegressionAdjustment, folds: Folds, residuals: Floats, advantages: Floats,
        propensities: Floats,
    ) -> None:  # fmt: skip
        self._adjustment, self._folds, self._dataset = adjustment, folds, (dataset := adjustment.dataset)
        self._residuals, self._advantages = residuals, advantages
        self._rows, logged = np.arange(len(dataset)), dataset.action_indices
        # The truncation level falls with the row count, and is lower for an action that is rare everywhere.
        frequencies = np.bincount(logged, dataset.weights) / len(dataset)
        min_propensities = np.minimum(5 / (math.sqrt(len(dataset)) * math.log(len(dataset))), frequencies / 5)
        min_propensities = np.pad(min_propensities, (0, dataset.actions.count - len(frequencies)))
        self.has_support = propensities > min_propensities
        self._propensities = propensities[self._rows, logged].clip(min_propensities[logged])
        if dataset.propensities is not None:
            self._propensities = dataset.propensities

    def estimate_gain(self, actions: TargetActions) -> GainEstimate:
        dataset, rows, sample_weights = self._dataset, self._rows, self._dataset.weights
        logged, is_known = dataset.action_indices, ~np.isnan(actions)
        actions = np.where(is_known, actions, logged)
        # A continuous action is interpolated between two bins. For a discrete one, `fractions` is 0 or 1.
        lower = np.floor(actions).clip(0, dataset.actions.count - 2).astype(np.intp)
        fractions, nearest = actions - lower, np.rint(actions).clip(0, dataset.actions.count - 1).astype(np.intp)
        values = (1 - fractions) * self._advantages[rows, lower] + fractions * self._advantages[rows, lower + 1]
        weights = ((1 - fractions) * (logged == lower) + fractions * (logged == lower + 1)) / self._propensities
        scores = values - self._advantages[rows, logged] + (weights - 1) * self._residuals
        scores += self._adjustment.compute_interaction_gains(nearest)
        gain, overlap = (
            np.mean(sample_weights * scores),
            np.mean(sample_weights * (self.has_support[rows, nearest] & is_known)),
        )
        if dataset.propensities is not None:  # the weights average 1, less the rows in which the action is impossible
            terms = sample_weights * weights
            overlap = min(overlap, terms.mean() + 3 * terms.std() / math.sqrt(len(rows)))
        # Without support, the outcome model extrapolates, and may be wrong by as much as a residual.
        extrapolation_error = (1 - overlap + UNOBSERVED_SAMPLES / len(rows)) * self._residuals.std()
        adjustment_error = self._adjustment.compute_error(sample_weights * (weights - 1) / len(rows))
        return GainEstimate(
            float(gain),
            self._folds.sum_by_batch(sample_weights * (scores - gain) / len(rows)),
            math.hypot(extrapolation_error, adjustment_error),
            float(overlap),
            compute_effective_sample_size(sample_weights * weights * is_known),
        )
