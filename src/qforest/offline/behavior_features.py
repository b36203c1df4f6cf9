"""The columns, and the linear combination of columns, on which the behavior policy depends."""

import numpy as np
import scipy.linalg

from qforest._core.arrays import Flags, Floats, Ints

_MIN_Z_SCORE = 4
_MAX_ROWS = 20_000
_CLIP_QUANTILE = 0.001  # at each end, so that a sentinel value cannot dominate the projection
_RIDGE_PENALTY = 1e-3  # one-hot columns are collinear
_MAX_CORRELATION = 0.98  # of a projection with one column. Above it, the projection is redundant


def find_behavior_features(x: Floats, action_indices: Ints, action_count: int) -> Flags:
    """Return which columns of `x` have a significantly different mean in one action's rows than in the rest."""
    centered, one_hot = x - x.mean(axis=0), _encode_actions(action_indices, action_count)
    standard_errors = np.outer(one_hot.std(axis=0), centered.std(axis=0)) * np.sqrt(len(x))
    return (abs(one_hot.T @ centered) > _MIN_Z_SCORE * standard_errors).any(axis=0)


def fit_discriminant_projections(x: Floats, action_indices: Ints, action_count: int) -> Floats:
    """Return the first linear discriminant of the logged actions (Fisher, 1936) as one row of weights, or no row.

    A behavior policy often regulates such a sum, as a base-stock policy does the stock on hand plus on order. Its terms
    are then collinear in the log. A policy that relies on one term causes a distribution shift that it cannot detect.
    """
    rows = np.flatnonzero(action_indices >= 0)
    rows = rows[:: len(rows) // _MAX_ROWS + 1]
    x = x[rows].clip(*np.quantile(x[rows], [_CLIP_QUANTILE, 1 - _CLIP_QUANTILE], axis=0))
    projections, columns = np.zeros((1, x.shape[1]), np.float32), np.flatnonzero(np.ptp(x, axis=0))
    scales, one_hot = x[:, columns].std(axis=0), _encode_actions(action_indices[rows], action_count)
    scaled = (x[:, columns] - x[:, columns].mean(axis=0)) / scales
    if len(columns) < 2 or (is_used := _fit_discriminant(scaled, one_hot)[2]).sum() < 2:
        return projections[:0]
    weights, correlations, _ = _fit_discriminant(scaled := scaled[:, is_used], one_hot)
    peak_corr = correlations[abs(correlations).argmax()]
    projections[0, columns[is_used]] = weights / scales[is_used] / np.copysign(abs(scaled @ weights).max(), peak_corr)
    return projections[:0] if abs(peak_corr) > _MAX_CORRELATION else projections


def _fit_discriminant(x: Floats, one_hot: Floats) -> tuple[Floats, Floats, Flags]:
    """Return each standardized column's weight, its correlation with the discriminant, and whether it is significant.

    Significance is conditional on the other columns, because a term of a regulated sum can have no marginal effect.
    """
    sums = one_hot.T @ x
    between, total = sums.T @ (sums / one_hot.sum(axis=0).clip(1)[:, None]) / len(x), x.T @ x / len(x)
    regularized = total + _RIDGE_PENALTY * np.eye(len(total))
    eigenvalues, eigenvectors = scipy.linalg.eigh(between, regularized)
    explained, weights, inverse = eigenvalues[-1], eigenvectors[:, -1], np.linalg.inv(regularized)
    variances = (1 - explained) * (inverse @ total @ inverse).diagonal() / len(x)
    return weights, total @ weights, explained * weights**2 > _MIN_Z_SCORE**2 * variances


def _encode_actions(action_indices: Ints, action_count: int) -> Floats:
    """Return one-hot rows, which are all 0 where there is no action."""
    return (action_indices[:, None] == np.arange(action_count)).astype(np.float32)
