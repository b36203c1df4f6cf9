"""Probe a policy by perturbing features: permutation importances and counterfactuals."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Floats
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.inspection.items import FeatureGroup, list_feature_groups
from qforest.inspection.rules.candidates import drop_missing
from qforest.inspection.rules.formatting import get_code_range
from qforest.inspection.states import StateBatch, is_autoregressive, split_actions
from qforest.inspection.targets import Target, find_differences
from qforest.policy import Policy
from qforest.spaces.observations import Feature

_MAX_PERMUTED_CELLS = 200_000


class FeatureImportance(NamedTuple):
    group: FeatureGroup
    change_rates: Floats  # for each target, the fraction of choices that change
    mean_changes: Floats  # for each target, the mean absolute change
    mean_regret: float  # per decision, under the policy's own action values. NaN for an autoregressive policy

    @property
    def change_rate(self) -> float:
        return float(self.change_rates.mean())


def compute_permutation_importances(
    policy: Policy, targets: Sequence[Target], states: StateBatch, rng: np.random.Generator
) -> list[FeatureImportance]:
    """Return the permutation importance on `states` of each feature or item attribute, largest first."""
    states = states.sample(max(_MAX_PERMUTED_CELLS // states.rows.shape[1], 500), rng)
    choices, results = states.select_choices(policy), []
    regrets = None if is_autoregressive(policy) else states.compute_regrets(policy)
    order = rng.permutation(len(choices))
    for group in list_feature_groups(policy):
        permuted_states = states.replace_features(group.features, states.rows[np.ix_(order, group.features)])
        permuted_choices = permuted_states.select_choices(policy)
        change_rates = find_differences(targets, permuted_choices, choices).mean(axis=0)
        regret = np.nan if regrets is None else np.take_along_axis(regrets, permuted_choices.astype(int), 1).mean()
        mean_changes = np.abs(permuted_choices - choices).mean(axis=0)
        results.append(FeatureImportance(group, change_rates, mean_changes, float(regret)))
    return sorted(results, key=lambda importance: -importance.change_rate)


def sort_by_target(ranking: Sequence[FeatureImportance], target_index: int) -> list[FeatureImportance]:
    """Return `ranking` in order of importance for one target."""
    return sorted(ranking, key=lambda importance: -importance.change_rates[target_index])


def is_integer_valued(feature: Feature, observed: Floats) -> bool:
    """Return whether the feature is discrete, or is a float column that holds only integers."""
    return bool(feature.codes) or not (observed % 1).any()


class Counterfactual(NamedTuple):
    feature: int
    value: float
    action: Any  # the stored form of the greedy action at that value
    distance: float  # in standard deviations of the visited states; 1 for another level of a category


def find_counterfactuals(
    policy: Policy, targets: Sequence[Target], state: StateBatch, visited: StateBatch, feature_indices: Iterable[int]
) -> list[Counterfactual]:
    """Return, for each feature, the nearest value above and below that changes a choice, nearest first."""
    (row,), choices, results = state.rows, state.select_choices(policy), []
    for index in feature_indices:
        feature = policy.observations.features[index]
        observed = drop_missing(visited.rows[:, index])
        current_value = float(np.median(observed)) if np.isnan(row[index]) else row[index]
        grid = _make_search_grid(feature, np.append(observed, current_value))
        grid_states = state.take(np.zeros(len(grid), np.intp)).replace_features([index], grid[:, None])
        actions = grid_states.select_actions(policy)
        flips = np.flatnonzero(find_differences(targets, split_actions(policy, actions), choices).any(axis=1))
        below, above = flips[grid[flips] < current_value], flips[grid[flips] > current_value]
        for point in flips if feature.levels else [*below[-1:], *above[:1]]:
            distance = 1.0 if feature.levels else abs(grid[point] - current_value) / (observed.std() or np.ptp(grid))
            results.append(Counterfactual(index, float(grid[point]), actions[point].tolist(), float(distance)))
    return sorted(results, key=lambda counterfactual: counterfactual.distance)


def _make_search_grid(feature: Feature, observed: Floats) -> Floats:
    """Return 100 to 1,000 round numbers that span `observed`, or every code of a category."""
    if feature.levels:
        return np.array(get_code_range(feature), np.float64)
    is_integer = is_integer_valued(feature, observed)
    (low, high) = np.quantile(np.unique(observed), [0.05, 0.95], method="nearest")
    grid = _compute_round_numbers(float(observed.min()), float(observed.max()), is_integer)
    has_sentinel = high - low < np.ptp(observed) / 100  # the other values would share a few points of the grid
    return np.union1d(grid, _compute_round_numbers(low, high, is_integer)) if has_sentinel else grid


def _compute_round_numbers(low: float, high: float, is_integer: bool) -> Floats:
    power = int(np.floor(np.log10((high - low) / 100 or 1)))
    power = max(power, 0) if is_integer else power
    multiples = range(int(np.ceil(low / 10.0**power)), int(np.floor(high / 10.0**power)) + 1)
    return np.array([float(f"{multiple}e{power}") for multiple in multiples])


def compute_typical_state(policy: Policy, states: StateBatch) -> Floats:
    """Return a row with each numeric feature's rounded median, and each category's mode."""
    row = []
    for feature, observed in zip(policy.observations.features, map(drop_missing, states.rows.T), strict=True):
        if feature.levels:
            codes, counts = np.unique(observed, return_counts=True)
            row.append(codes[counts.argmax()])
        else:
            row.append(_round_to_grid(feature, float(np.quantile(observed, 0.5, method="lower")), observed))
    return np.array(row)


def round_first_state(policy: Policy, states: StateBatch) -> Floats:
    """Return the first row of `states`, with each feature rounded to a hundredth of its range or less."""
    features, columns = policy.observations.features, map(drop_missing, states.rows.T)
    return np.array(list(map(_round_to_grid, features, states.rows[0], columns, strict=True)))


def _round_to_grid(feature: Feature, value: float, observed: Floats) -> float:
    grid = _make_search_grid(feature, observed)
    return float(grid[np.abs(grid - value).argmin()]) if len(grid) and np.isfinite(value) else value


def parse_query_features(policy: Policy, cells: Mapping[str, Any]) -> dict[int, float]:
    """Return the validated values in `cells`, by feature index instead of by name."""
    names, query_features = policy.observations.names, {}
    for name, cell in cells.items():
        if name not in names:
            raise make_unknown_name_error("feature", name, names)
        feature = policy.observations.features[names.index(name)]
        try:
            query_features[names.index(name)] = value = feature.encode_value(cell)
            if validation_error := feature.get_validation_error(value):
                raise ValueError(validation_error)
        except ValueError as error:
            raise QForestError(f"In the decision to explain, {error}.") from None
    return query_features
