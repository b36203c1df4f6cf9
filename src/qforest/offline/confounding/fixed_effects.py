"""The fixed effect of each group of a confounder, and the error that its estimate adds to a gain."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from scipy.sparse import csr_array

from qforest._core.arrays import Floats
from qforest.offline.confounding.regression import StateRegression, Term, build_design, multiply_designs


class Grouping(NamedTuple):
    name: str
    indicators: csr_array  # [transition, group]
    has_overlap: bool
    is_applied: bool  # if not, its adjustment may be wrong, and only widens the interval


class FixedEffects:
    """The groups' coefficients, with the regression on features and actions partialled out (Frisch and Waugh, 1933)."""

    def __init__(self, regression: StateRegression, groupings: Sequence[Grouping]) -> None:
        self._targets, self._has_overlap = regression.targets, all(entry.has_overlap for entry in groupings)
        ridge, buckets = regression.outcome_model, regression.actions.argmax(axis=1)
        self._factor = ridge.factor  # its design matrix is large, and is not kept
        terms, deviations = [Term(grouping.indicators.indices) for grouping in groupings], []
        for groups in (grouping.indicators for grouping in groupings):
            propensities = groups @ (groups.T @ regression.action_residuals / groups.sum(axis=0)[:, None])
            deviations.append(propensities - propensities.mean(axis=0))
            terms.append(Term(buckets, deviations[-1][regression.actions], regression.actions.shape[1]))
        self._design = design = build_design(terms)
        # Only the fixed effects are centered. The interactions already average 0 for each fixed action.
        frequencies = np.concatenate([grouping.indicators.mean(axis=0) for grouping in groupings])
        self._means = np.pad(frequencies, (0, design.shape[1] - len(frequencies)))
        self._penalties = 1.0 * (self._means == 0)
        self._gram, self._cross = multiply_designs(design, design), multiply_designs(ridge.design, design)
        coefficients = self._solve_normal_equations(design.T @ regression.target_residuals)
        self.offsets = design @ coefficients - self._means @ coefficients
        slopes = coefficients[len(frequencies) :].reshape(len(groupings), -1)
        self.interactions = np.einsum("gtb,gb->tb", deviations, slopes)  # [transition, bucket]
        self._parameter_fraction = min(len(frequencies) / len(buckets), 0.9)
        residuals = ridge.compute_residuals(regression.targets - design @ coefficients)
        self._variance = residuals.var() / (1 - self._parameter_fraction)

    def compute_error(self, weights: Floats, policy_weights: Floats) -> float:
        """Return the standard error that the estimated effects add to the gain. Both weights are by transition."""
        if not self._has_overlap:  # any deviation of a target from the mean may be the groups' effect
            return float(abs(weights) @ abs(self._targets))
        loadings = self._design.T @ policy_weights - policy_weights.sum() * self._means
        # The second term restores the noise that the fixed effects have absorbed from the rewards.
        leverage = abs(loadings @ self._solve_normal_equations(loadings)) + self._parameter_fraction * weights @ weights
        return math.sqrt(self._variance * leverage)

    def _solve_normal_equations(self, moments: Floats) -> Floats:
        """Solve the normal equations by conjugate gradients, because there can be a group for every few rows."""

        def multiply_vector(vector: Floats) -> Floats:
            explained = self._cross.T @ scipy.linalg.cho_solve(self._factor, self._cross @ vector)
            return self._gram @ vector + self._penalties * vector - explained

        operator = scipy.sparse.linalg.LinearOperator(self._gram.shape, multiply_vector, dtype=np.float64)
        preconditioner = scipy.sparse.diags_array(1 / (self._gram.diagonal() + self._penalties))
        return scipy.sparse.linalg.cg(operator, moments, rtol=1e-7, maxiter=1_000, M=preconditioner)[0]
