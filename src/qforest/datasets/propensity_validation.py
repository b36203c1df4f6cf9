"""Test that a log's propensity column can be the probability of the logged action."""

import math

import numpy as np

from qforest._core.arrays import Floats
from qforest._core.exceptions import QForestError
from qforest.datasets.dataset import OfflineDataset

_FALSE_ALARM_RATE = 1e-4
_MAX_MEAN_WEIGHT = 1.2  # a smaller excess is accepted even if significant, since the propensities may be estimates
_BET_FRACTIONS = 0.9 / 3.0 ** np.arange(8)  # a rare action needs a small one
_MAX_ROUNDED_DECIMALS = 4
_MIN_CLIPPING_LIMIT = 0.75


def check_propensities(dataset: OfflineDataset, column_name: str) -> None:
    """Raise QForestError if, for an action a, the weighted mean of 1{A = a} / propensity significantly exceeds 1.

    The terms are heavy-tailed, so a t-test has little power. The product of 1 + λ (term − 1) is an e-value for each
    bet fraction λ in [0, 1), which Markov's inequality bounds with no assumption on the tails or on the row count.
    """
    assert dataset.propensities is not None
    rows, actions, action_count = dataset.is_decision, dataset.logged_actions, dataset.actions.count
    propensities, masks, weights = dataset.propensities[rows], dataset.action_masks[rows], dataset.weights[rows]
    inverses, allowed_weights = 1 / _compute_upper_bounds(propensities), np.einsum("r,ra->a", weights, masks)
    is_excessive = np.bincount(actions, weights * inverses, action_count) > _MAX_MEAN_WEIGHT * allowed_weights
    if not is_excessive.any():
        return
    log_e_values = np.zeros(action_count)
    for bets in (fraction * weights / weights.max() for fraction in _BET_FRACTIONS):
        losses = np.log1p(-bets)  # of a row that allows the action and takes another
        totals = np.einsum("r,ra->a", losses, masks)
        totals += np.bincount(actions, np.log1p(bets * (inverses - 1)) - losses, action_count)
        log_e_values = np.maximum(log_e_values, totals * is_excessive)
    if log_e_values.max() > math.log(action_count * len(_BET_FRACTIONS) / _FALSE_ALARM_RATE):
        action = int(log_e_values.argmax())
        mean = weights @ ((actions == action) / propensities) / allowed_weights[action]
        raise QForestError(
            f"The propensity column, {column_name}, cannot be the probability of the logged action: the mean of "
            f"1/{column_name} where the action is {dataset.actions.labels[action]!r}, and 0 elsewhere, is {mean:,.2f}, "
            "and must be at most 1. It may be another score, or the probability of one action in every row: a control "
            "row needs 1 - P(treated). If rows were sampled or filtered by action or outcome, give their sampling "
            "weights with --weight (weight=). Or omit --propensity (propensity=), and the propensities are estimated."
        )


def _compute_upper_bounds(propensities: Floats) -> Floats:
    """Return the largest probabilities that could have been rounded or clipped to `propensities`."""
    units = (10.0**-decimals for decimals in range(1, _MAX_ROUNDED_DECIMALS + 1))
    unit = next((unit for unit in units if np.allclose(propensities, np.rint(propensities / unit) * unit)), 0)
    return np.where(propensities >= max(float(propensities.max()), _MIN_CLIPPING_LIMIT), 1, propensities + unit / 2)
