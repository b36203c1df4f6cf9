"""Target leakage: columns that were recorded after the action, and reveal it or its outcome."""

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest._core.scaling import standardize
from qforest.datasets.column_values import center_by_group, factorize
from qforest.datasets.dataset import OfflineDataset

_MAX_TESTED_ROWS = 20_000
_MIN_CLASS_ROWS = 30
_MIN_Z_SCORE = 6
_MAX_EXPLAINED_FRACTION = 0.5  # of the reward's variance. A column that explains more counts as an outcome


def check_target_leakage(dataset: OfflineDataset) -> None:
    """Raise `QForestError` for a feature that encodes the action or the outcome of its own row."""
    rows = _sample_decisions(dataset)
    action_codes, reward_codes = factorize(dataset.action_indices[rows]), factorize(dataset.rewards[rows])
    is_mode = reward_codes == np.bincount(reward_codes).argmax()
    mode = dataset.rewards[rows][is_mode][0] * (-1 if dataset.is_cost else 1)
    for feature, values in zip(dataset.observations.features, dataset.features.T, strict=True):
        codes = factorize(values[rows])
        if _is_bijection(codes, action_codes):
            reason = "only relabels the action"
        elif _is_bijection(codes, reward_codes) or _is_monotone(values[rows], dataset.rewards[rows]):
            reason = f"only restates {dataset.outcome_name}"
        elif (dataset.is_independent or codes.max() == 1) and _is_separable(codes, is_mode, not feature.levels):
            reason = f"determines exactly when {dataset.outcome_name} is {mode:zg}, for every action"
        else:
            continue
        raise QForestError(
            f"The column {feature.name} {reason}, which suggests target leakage. If it was known before the action, "
            "list it with the other features in --features (features=). If not, name it with --exclude (exclude=)."
        )


def is_post_action(dataset: OfflineDataset, values: Floats, is_numeric: bool) -> bool:
    """Return whether a column that is not a feature is caused by the action or by the outcome."""
    rows = _sample_decisions(dataset)
    values, rewards = values[rows], dataset.rewards[rows]
    codes, actions = factorize(values), factorize(dataset.action_indices[rows])
    if not codes.any():
        return False
    # Such as the offer's name; a click, without which nothing is sold; the cost of an offer, which is 0 with no offer.
    is_constant = _is_constant_by_group(codes, actions)
    if is_constant.all() or _is_constant_by_group(factorize(rewards), codes).any():
        return True
    if codes.max() > 1 and (is_constant.any() or not is_numeric):
        return is_numeric
    x, y = (standardize(center_by_group(array, actions)) for array in (standardize(values), rewards))
    return bool(np.mean(x * y) ** 2 > _MAX_EXPLAINED_FRACTION)


def _sample_decisions(dataset: OfflineDataset) -> Ints:
    return np.flatnonzero(dataset.is_decision)[:: -(-dataset.decision_count // _MAX_TESTED_ROWS)]


def _is_constant_by_group(codes: Ints, groups: Ints) -> Flags:
    """Return, for each group, whether its `codes` are constant beyond chance."""
    first_codes = codes[np.unique(groups, return_index=True)[1]]
    p_values = (np.bincount(codes)[first_codes] / len(codes)) ** np.bincount(groups)
    return (np.bincount(groups, codes != first_codes[groups]) == 0) & (p_values < 1e-6)


def _is_bijection(codes: Ints, others: Ints) -> bool:
    """Return whether `codes` map one to one to `others`. They must repeat, or any two columns would."""
    count = codes.max() + 1
    return bool(1 < count == others.max() + 1 < len(codes) / 5 and len(np.unique(codes * count + others)) == count)


def _is_monotone(values: Floats, rewards: Floats) -> bool:
    """Return whether `values` are an increasing or decreasing function of `rewards`, up to rounding."""
    if np.isnan(values).any() or np.ptp(values) == 0 or np.ptp(rewards) == 0:
        return False
    is_sorted = any((np.diff(signed[np.lexsort([signed, rewards])]) >= 0).all() for signed in (values, -values))
    has_many_values = len(np.unique(values)) > max(len(np.unique(rewards)) / 2, 2)
    # Two sparse columns are in the same order by chance, so their ranks must be correlated too.
    is_correlated = abs(np.corrcoef(factorize(values), factorize(rewards))[0, 1]) * np.sqrt(len(values)) > _MIN_Z_SCORE
    return (is_sorted and has_many_values and is_correlated) or abs(np.corrcoef(values, rewards)[0, 1]) > 0.99999


def _is_separable(codes: Ints, labels: Flags, is_ordered: bool) -> bool:
    """Return whether `codes` separate the two classes of `labels` perfectly, as "bought" does a margin of 0."""
    positive, negative = codes[labels], codes[~labels]
    if min(len(positive), len(negative)) < _MIN_CLASS_ROWS:
        return False
    are_ranges_disjoint = positive.max() < negative.min() or negative.max() < positive.min()
    return bool(are_ranges_disjoint if is_ordered else not np.isin(positive, negative).any())
