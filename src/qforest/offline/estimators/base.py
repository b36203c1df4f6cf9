"""The interface of an estimator, its result, and the interval of a gain."""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit

from qforest._core.arrays import Flags, Floats, Ints

MIN_OVERLAP, MIN_EFFECTIVE_SAMPLE_SIZE = 0.88, 10  # below either, an estimate is withheld
UNOBSERVED_SAMPLES = 3  # the rule of three: a case that no sample shows can still have this expected count

_CONFIDENCE_LEVEL = 0.9
_DRAW_COUNT = 10_000

# A policy's action index in each row. A continuous action is a fractional index, between the centers of two bins.
# NaN is an action that the log lacks.
type TargetActions = Ints | Floats


class Gain(NamedTuple):
    """A mean return minus the behavior policy's, and its 90% interval. All are NaN if the overlap is too poor."""

    estimate: float
    low: float
    high: float


class GainEstimate(NamedTuple):
    """A doubly robust estimate of a gain, with its sources of error."""

    gain: float
    influences: Floats  # the part of the sampling error that comes from each independent batch of episodes
    model_error: float  # the part of the standard error that `influences` do not cover
    overlap: float  # the fraction of the policy's decisions whose action the log takes in similar states
    effective_sample_size: float  # Kish's, of the weights of the logged decisions
    averaging_error: float = 0.0  # for the gain of a mean of the folds' models over them. Only the interval needs it

    @property
    def has_overlap(self) -> bool:
        return self.overlap >= MIN_OVERLAP and self.effective_sample_size >= MIN_EFFECTIVE_SAMPLE_SIZE

    @property
    def standard_error(self) -> float:
        return math.hypot(_compute_sampling_error(self.influences), self.model_error)

    def compute_z_score(self, other: GainEstimate) -> float:
        """Return the difference from `other` in paired standard errors, and 0 if there is none."""
        sampling_error = _compute_sampling_error(self.influences - other.influences)
        error = math.hypot(sampling_error, self.model_error, other.model_error)
        return (self.gain - other.gain) / error if error else 0.0

    def compute_interval(self, rivals: Sequence[GainEstimate] = ()) -> Gain:
        """Return the gain with a t interval. It is simultaneous with those of `rivals`, to allow for a selection."""
        if not self.has_overlap:
            return Gain(math.nan, math.nan, math.nan)
        probability = ndtr(_compute_max_t_quantile([self, *rivals])) if rivals else (1 + _CONFIDENCE_LEVEL) / 2
        degrees_of_freedom = min(len(self.influences), self.effective_sample_size) - 1
        margin = float(stdtrit(degrees_of_freedom, probability)) * math.hypot(self.standard_error, self.averaging_error)
        return Gain(self.gain, self.gain - margin, self.gain + margin)


class Estimator(abc.ABC):
    """Estimates the gain of any policy on one dataset, from nuisance models that are fitted once."""

    has_support: Flags  # [row, action]: whether the log takes the action in similar states

    @abc.abstractmethod
    def estimate_gain(self, actions: TargetActions) -> GainEstimate:
        """Return the estimate for a policy whose action in each row was not fitted to that row's outcome."""


def compute_effective_sample_size(weights: Floats) -> float:
    return float(abs(weights).sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def _compute_sampling_error(influences: Floats) -> float:
    return math.sqrt(len(influences) * influences.var(ddof=1))


def _compute_max_t_quantile(estimates: Sequence[GainEstimate]) -> float:
    """Return the critical value of the largest z-score among correlated `estimates`, by simulation.

    Each tail gets half the error rate. A bound on the absolute z-scores would not do: the better of two arms always
    errs upward, so all of its misses would be false gains.
    """
    influences, errors = np.array([each.influences for each in estimates]), [each.model_error for each in estimates]
    covariance = influences.shape[1] * np.cov(influences) + np.outer(errors, errors)
    deviations = np.sqrt(covariance.diagonal()).clip(1e-150)
    correlation, rng = covariance / np.outer(deviations, deviations), np.random.default_rng(0)
    draws = rng.multivariate_normal(np.zeros(len(estimates)), correlation, _DRAW_COUNT, method="eigh")
    return float(np.quantile(draws.max(axis=1), (1 + _CONFIDENCE_LEVEL) / 2))
