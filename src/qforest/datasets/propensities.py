"""Detection of propensity columns: the behavior policy's probability of the logged action, or of each action."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.scaling import standardize
from qforest.datasets.column_values import ColumnValues, center_by_group, split_name
from qforest.datasets.dataset import OfflineDataset
from qforest.tables.table import Column

_MAX_TESTED_ROWS, _MAX_CLASSIFIED_ROWS = 20_000, 4_000
_MAX_MODELED_COLUMNS = 6
_MIN_PROBABILITY = 0.01  # bounds the weights, and covers a probability that was rounded to 0
_MAX_UNCERTAIN_PROBABILITY = 0.9
_MAX_Z_SCORE = 4
_ROUNDING_ERROR = 0.02
_DECIMALS = 6  # removes floating-point error, as in 1 - 0.9, also in float32
_MIN_CORRELATION = 0.4
_PROPENSITY_NAME_PATTERN = re.compile(
    r"propensit|\bp ?score|\blog ?p(rob\w*)?\b|\bip[sw]\b|\b(action|logging|behaviou?r|treatment) prob|prob\w* action"
)


class Propensity(NamedTuple):
    reason: str
    action_probabilities: Floats | None  # of one fixed action, where the column determines that


type Propensities = dict[Column, Propensity]


def find_propensities(dataset: OfflineDataset, candidates: ColumnValues, features: ColumnValues) -> Propensities:
    """Return the `candidates` that hold propensities, as probabilities, percentages, logarithms or inverses.

    `features` are the other columns that the behavior policy may have used.
    """
    rows, actions, action_count = np.flatnonzero(dataset.is_decision), dataset.action_indices, dataset.actions.count
    rows = rows[np.argsort(dataset.rewards[rows], kind="stable")][:: len(rows) // _MAX_TESTED_ROWS + 1]
    decoded = [
        (column, probabilities)
        for column, values in candidates.items()
        if column.is_numeric and len(np.unique(values[rows])) > 1 and np.isnan(values[rows]).mean() < 0.5
        for probabilities in _decode_probabilities(values)
    ]
    matches = _find_per_action_columns(dataset, decoded, rows)
    screened = [
        (deviation, column, probabilities)
        for column, probabilities in decoded
        if column not in matches and (deviation := _test_inverse_weights(dataset, probabilities, rows)) is not None
    ]
    columns = list((candidates | features).values())
    if np.count_nonzero(np.diff(actions)) >= action_count:  # unless sorted by action, the row index is a proxy for time
        columns.append(np.arange(len(dataset), dtype=np.float64))
    for rank, (_, column, probabilities) in enumerate(sorted(screened, key=lambda entry: entry[0])):
        known_rows = rows[~np.isnan(probabilities[rows])]
        # The probability of the second action, if there are two.
        p_second = np.where(actions == 1, probabilities, 1 - probabilities) if action_count == 2 else None
        is_propensity = _has_propensity_name(column) or _is_epsilon_greedy(probabilities[known_rows], action_count)
        is_calibrated = p_second is None or _is_calibrated(p_second[rows], actions[rows] == 1)
        if not is_propensity and is_calibrated and rank < _MAX_MODELED_COLUMNS:
            x = _select_predictors(columns, probabilities, known_rows)
            is_propensity = _is_behavior_estimate(x, actions[known_rows], probabilities[known_rows])
            if p_second is not None:
                is_propensity |= _is_function_of_one_column(x, known_rows, p_second, probabilities)
                if np.nanmax(candidates[column]) <= 1:
                    is_propensity |= _is_uninformative(dataset, probabilities, known_rows)
        if is_propensity:
            matches[column] = Propensity("it is a propensity: the probability of the logged action", p_second)
    return matches


def _decode_probabilities(values: Floats) -> Iterator[Floats]:
    """Yield each decoding of `values` as probabilities that their range allows."""
    low, high = (round(float(bound), _DECIMALS) for bound in (np.nanmin(values), np.nanmax(values)))
    if high <= 0 or low >= 0:
        yield np.exp(-abs(values))
    if low >= 0 and high <= 100:
        yield values / (1 if high <= 1 else 100)
    if low >= 1:
        yield 1 / values


def _has_propensity_name(column: Column) -> bool:
    return bool(_PROPENSITY_NAME_PATTERN.search(" ".join(split_name(column))))


def _find_per_action_columns(dataset: OfflineDataset, decoded: list[tuple[Column, Floats]], rows: Ints) -> Propensities:
    """Return the columns that are calibrated probabilities of one action each.

    One such column alone is a risk score that the behavior policy used, unless it is named as a propensity.
    """
    matches, actions, count = {}, dataset.action_indices[rows], dataset.actions.count
    frequencies = np.bincount(actions, minlength=count) / len(rows)
    for column, probabilities in decoded:
        sample = probabilities[rows]
        if np.nanmax(sample * (1 - sample)) > 0:  # 0 and 1 alone are a feature that the behavior policy follows
            for action in np.flatnonzero(abs(frequencies - np.nanmean(sample)) < 0.1):
                is_taken = actions == action
                if _is_calibrated(sample, is_taken) and np.nanmean(sample[is_taken]) > np.nanmean(sample):
                    matches[column] = int(action), probabilities
    by_action = dict(matches.values())
    totals = sum(by_action.values())
    is_complete = len(by_action) >= 2 and (
        np.nanstd(totals) < _ROUNDING_ERROR or (len(by_action) >= count - 1 and np.nanmax(totals) < 1 + _ROUNDING_ERROR)
    )
    return {
        column: Propensity(f"it is a propensity: the probability of {dataset.actions.labels[action]}", probabilities)
        for column, (action, probabilities) in matches.items()
        if is_complete or _has_propensity_name(column)
    }


def _is_calibrated(probabilities: Floats, events: np.ndarray) -> bool:
    """Return whether the frequency of `events` matches `probabilities` in each decile, overall, and in its slope."""
    is_known = ~np.isnan(probabilities)
    probabilities, events = probabilities[is_known], events[is_known]
    errors, variances = events - probabilities, probabilities * (1 - probabilities) + _ROUNDING_ERROR / 4
    deciles = (probabilities * 10).astype(int) == np.arange(11)[:, None]
    contrasts = np.vstack([np.ones(len(errors)), probabilities - probabilities.mean(), deciles])
    limits = _MAX_Z_SCORE * np.sqrt(contrasts**2 @ variances) + _ROUNDING_ERROR / 4 * abs(contrasts).sum(axis=1)
    return bool((abs(contrasts @ errors) <= limits).all())


def _test_inverse_weights(dataset: OfflineDataset, probabilities: Floats, rows: Ints) -> float | None:
    """Return the largest deviation from the identity E[1(A = a) / p] = 1, or None if the identity is rejected.

    The mean is below 1 for an action that some rows never take.
    """
    rows = rows[~np.isnan(probabilities[rows])]
    weights = 1 / probabilities[rows].clip(_MIN_PROBABILITY / dataset.actions.count) / len(rows)
    means, variances = (np.bincount(dataset.action_indices[rows], array) for array in (weights, weights**2))
    margins = np.minimum(_MAX_Z_SCORE * np.sqrt(variances), 1 + 100 * dataset.actions.count / len(rows)) + 0.05
    is_plausible = (means <= 1 + margins).all() and (means >= 0.8 - margins).any() and means.mean() > 0.4
    # The means sum to the mean count of possible actions, which is at least 2 wherever the logged one is uncertain.
    min_total = 1 + np.mean(probabilities[rows] < _MAX_UNCERTAIN_PROBABILITY)
    is_plausible &= means.sum() >= min_total - _MAX_Z_SCORE * weights.std() * np.sqrt(len(rows)) - 0.05
    return float(abs(means - 1).max()) if is_plausible else None


def _is_epsilon_greedy(probabilities: Floats, action_count: int) -> bool:
    """Return whether there is one probability for the greedy action and one for the others, at their frequencies."""
    distinct, counts = np.unique(probabilities.round(_DECIMALS), return_counts=True)
    if len(distinct) != 2 or distinct[0] == 0 or distinct[1] == 1:
        return False
    masses = distinct * [action_count - 1, 1]
    is_normalized = abs(masses.sum() - 1) <= action_count * _ROUNDING_ERROR / 4
    return bool(is_normalized and abs(masses[1] - counts[1] / counts.sum()) < 0.05)


def _select_predictors(columns: list[Floats], probabilities: Floats, rows: Ints) -> Floats:
    """Return the columns as a matrix, without those that are monotone in `probabilities` and so encode the same."""
    order = rows[np.argsort(probabilities[rows])]
    predictors = [x[rows] for x in columns if ((trend := np.diff(x[order])) > 0).any() and (trend < 0).any()]
    return standardize(np.column_stack([np.zeros(len(rows)), *predictors]))


def _is_behavior_estimate(x: Floats, actions: Ints, probabilities: Floats) -> bool:
    """Return whether `probabilities` correlate with a forest's estimate for the logged action."""
    from sklearn.ensemble import ExtraTreesClassifier

    # A score that the behavior policy used also differs between actions, so only variation within them counts.
    deviations = center_by_group(probabilities, actions)
    if deviations.var() < 0.05 * probabilities.var():
        return True
    rows = np.arange(0, len(x), len(x) // _MAX_CLASSIFIED_ROWS + 1)
    model = ExtraTreesClassifier(12, min_samples_leaf=10, max_features=0.7, random_state=0).fit(x[rows], actions[rows])
    estimates = model.predict_proba(x[rows])[np.arange(len(rows)), model.classes_.searchsorted(actions[rows])]
    correlation = np.mean(standardize(center_by_group(estimates, actions[rows])) * standardize(deviations[rows]))
    return bool(abs(estimates.mean() - probabilities.mean()) < 0.2 and correlation > _MIN_CORRELATION)


def _is_function_of_one_column(x: Floats, rows: Ints, p_second: Floats, p_logged: Floats) -> bool:
    """Return whether, sorted by some column and then by row, `p_second` has under half the variation of `p_logged`.

    `p_second` is the probability of the second of two actions, and `p_logged` that of the logged action.
    """
    orders = (rows[np.lexsort([rows, values])] for values in x.T)
    return any(2 * abs(np.diff(p_second[order])).sum() < abs(np.diff(p_logged[order])).sum() for order in orders)


def _is_uninformative(dataset: OfflineDataset, probabilities: Floats, rows: Ints) -> bool:
    """Return whether the column varies, but predicts neither the action nor any action's reward.

    A propensity that depends on nothing in the log has this property, and ignoring such a feature has no cost.
    """
    columns = probabilities, dataset.action_indices, dataset.rewards
    scores, signs, rewards = (standardize(column[rows] * 1.0) for column in columns)
    z_scores = np.array([signs, rewards, signs * rewards]) @ scores / np.sqrt(len(rows))
    return bool(len(rows) >= 1_000 and probabilities[rows].std() > 0.1 and (abs(z_scores) < _MAX_Z_SCORE).all())
