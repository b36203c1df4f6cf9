"""Which groupings of the rows, by a covariate or by an integer feature, confound the action."""

from collections.abc import Iterator

import numpy as np
import scipy.special
from scipy.sparse import csr_array

from qforest._core.arrays import Flags, Floats, Ints
from qforest.datasets.column_values import are_equal, factorize
from qforest.datasets.dataset import Covariate, OfflineDataset
from qforest.offline.confounding.fixed_effects import Grouping
from qforest.offline.confounding.regression import StateRegression, Term, build_design

_MIN_Z_SCORE = 3
_STRONG_CORRELATION = 0.05  # intraclass, of the action. Below it, an undetected effect biases by under 0.7 SE
_MIN_GROUP_ROWS = 4  # on average. Each fixed effect uses one degree of freedom
_MIN_GROUP_EPISODES, _MIN_PANEL_ROWS = 5, 8
_MIN_OVERLAP = 0.03  # the fraction of the action's variance that lies within groups
_HOUR_MICROSECONDS = 3_600e6

# For features that identify a group.
_MIN_LEVELS, _MIN_LEVEL_ROWS = 10, 4
_MAX_CHANGE_FRACTION = 0.1  # of the steps of an episode. A feature that changes more often is a state
_MIN_EXTREMUM_Z_SCORE = 2
_EXTREMUM_PROBABILITY = 0.01  # that noise puts a level _MIN_EXTREMUM_Z_SCORE above both neighbors, or below both
_MAX_EXTREMA_P_VALUE = 1e-3


def select_confounders(dataset: OfflineDataset, covariates: list[Covariate], model: StateRegression) -> list[Grouping]:
    """Return each grouping of `covariates` that confounds the action."""
    confounders, episodes = [], dataset.episode_indices[dataset.is_transition]
    ends_early = dataset.is_frequent(dataset.terminated & (dataset.timesteps < dataset.episode_lengths.max() - 1))
    for covariate in covariates:
        for groups in _generate_groupings(covariate, covariate.values[dataset.is_transition]):
            indicators, sizes = build_design([Term(groups)]), np.bincount(groups)
            if not (1 < len(sizes) < len(groups) and _is_confounder(dataset, model, covariate, indicators)):
                continue
            counts = indicators.T @ model.actions
            within = np.sum(counts * (1 - counts / sizes[:, None])) / (len(groups) - len(sizes))
            # An outcome affects the rest of its episode, which biases the fixed effect of few, short episodes
            # (Nickell, 1981), and more so where it can end them.
            has_few_episodes = len(np.unique(episodes * len(sizes) + groups)) < _MIN_GROUP_EPISODES * len(sizes)
            is_biased = has_few_episodes and (ends_early or sizes.mean() < _MIN_PANEL_ROWS)
            is_applied = covariate.is_pre_action and (dataset.is_independent or not is_biased)
            has_overlap = within > _MIN_OVERLAP * model.actions.var(axis=0).sum()
            confounders.append(Grouping(covariate.name, indicators, has_overlap, is_applied))
    return confounders


def _is_confounder(
    dataset: OfflineDataset, model: StateRegression, covariate: Covariate, indicators: csr_array
) -> bool:
    """Return whether a grouping predicts both the action and the target (double selection; Belloni et al., 2014)."""
    if covariate.kind == "feature":  # it predicts the action, and the action residuals are already conditional on it
        return True
    actions, targets = model.action_residuals, model.target_residuals[:, None]
    # Each row's sums over the other rows of its group.
    other_actions, other_targets, other_counts = (
        indicators @ (indicators.T @ array) - array for array in (actions, targets, np.ones_like(targets))
    )
    predicts_action = _compute_z_scores(actions, other_actions, actions, other_actions).max() > _MIN_Z_SCORE
    predicts_target = _compute_z_scores(targets, other_targets, targets, other_targets).max() > _MIN_Z_SCORE
    is_strong = np.sum(actions * other_actions) > _STRONG_CORRELATION * np.sum(actions**2 * other_counts)
    if not dataset.is_independent:  # an outcome affects later actions even where no group has any effect
        other_actions, other_targets = _sum_earlier_rows(actions, indicators.indices), np.zeros_like(targets)
    is_correlated = abs(_compute_z_scores(targets, other_targets, actions, other_actions)).max() > _MIN_Z_SCORE
    if is_correlated or (predicts_action and predicts_target):
        return True
    if covariate.is_index or not covariate.is_pre_action:
        return False
    # The action can hide an effect on the target, and a weak effect on the action can go undetected.
    has_large_groups = dataset.is_independent and _MIN_GROUP_ROWS * indicators.shape[1] <= len(targets)
    return bool((predicts_action and is_strong) or (predicts_target and has_large_groups))


def _sum_earlier_rows(values: Floats, groups: Ints) -> Floats:
    """Return each row's sum of `values` over the earlier rows of its group."""
    order, sums = np.argsort(groups, kind="stable"), np.empty_like(values)
    totals = values[order].cumsum(axis=0) - values[order]
    sums[order] = totals - totals[groups[order].searchsorted(groups[order])]
    return sums


def _generate_groupings(covariate: Covariate, values: Floats) -> Iterator[Ints]:
    """Yield group indices: by value, by ranges of values, and by the calendar. NaN is a group of its own."""
    _, by_value, counts = np.unique(values, return_inverse=True, return_counts=True)
    if covariate.kind in ("identifier", "feature") or counts.mean() >= _MIN_GROUP_ROWS:
        yield by_value
    if covariate.kind == "feature":
        return
    # Narrow ranges remove a trend, and wide ones detect a weak one.
    narrow_count = 32 if covariate.kind == "continuous" else max(len(values) // 50, min(200, len(values) // 4))
    quantiles = np.where(np.isnan(values), np.nan, (counts.cumsum() - counts)[by_value] / len(values))
    keys = [np.floor(quantiles * count) for count in (8, narrow_count) if count < len(counts)]
    if covariate.kind == "timestamp":
        days = values // (24 * _HOUR_MICROSECONDS)
        keys += [days % 7, values // _HOUR_MICROSECONDS % 24]
        if _MIN_GROUP_ROWS * len(np.unique(days)) <= len(values) and (values % (24 * _HOUR_MICROSECONDS) > 0).any():
            keys.append(days)
    yield from map(factorize, keys)


def _compute_z_scores(x: Floats, x_group_sums: Floats, y: Floats, y_group_sums: Floats) -> Floats:
    """Return, by column, the covariance between different rows of a group over its sandwich standard error.

    A row's group sums leave out that row.
    """
    products = x * y_group_sums
    return products.sum(axis=0) / np.sqrt(np.sum(products**2 + (y * x_group_sums) ** 2, axis=0) + 1e-300)


def find_group_features(dataset: OfflineDataset, actions: Flags) -> Iterator[Covariate]:
    """Yield each integer feature whose level predicts the action beyond a smooth or threshold effect.

    It identifies a group, such as a store, and can confound because a forest pools adjacent levels.
    `actions` is one-hot, by transition.
    """
    for index in np.argsort(dataset.observations.names):
        values = dataset.features[:, index]
        if (values % 1 > 0).any():
            continue
        _, levels, sizes = np.unique(values[dataset.is_transition], return_inverse=True, return_counts=True)
        changes = ~are_equal(values[1:], values[:-1]) & ~dataset.is_first[1:]
        is_static = changes.sum() <= _MAX_CHANGE_FRACTION * np.sum(~dataset.is_first)
        has_repeated_levels = len(sizes) >= _MIN_LEVELS and sizes.mean() >= _MIN_LEVEL_ROWS
        if is_static and has_repeated_levels and _has_many_extrema(levels, sizes, actions):
            yield Covariate(dataset.observations.names[index], values, "feature")


def _has_many_extrema(levels: Ints, sizes: Ints, actions: Flags) -> bool:
    """Return whether an action's frequency by level has more local extrema than chance. A threshold adds none."""
    counts = np.array([np.bincount(levels, indicator) for indicator in actions.T])
    pooled = (counts[:, 1:] + counts[:, :-1]) / (sizes[1:] + sizes[:-1])
    z_scores = np.diff(counts / sizes) / np.sqrt(pooled * (1 - pooled) * (1 / sizes[1:] + 1 / sizes[:-1]) + 1e-300)
    directions = np.sign(z_scores) * (abs(z_scores) > _MIN_EXTREMUM_Z_SCORE)
    extremum_count = np.sum(directions[:, 1:] * directions[:, :-1] < 0, axis=1).max()
    return bool(scipy.special.bdtrc(extremum_count - 1, len(sizes) - 2, _EXTREMUM_PROBABILITY) < _MAX_EXTREMA_P_VALUE)
