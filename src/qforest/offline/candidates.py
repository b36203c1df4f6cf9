"""The candidate policies of `fit`: the behavior clone, the constant actions, a linear model and the forest."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest.offline.behavior_cloning import clone_behavior
from qforest.offline.continuous_actions import convert_to_grid_policy, select_grid_actions, uses_grid
from qforest.offline.cross_fitting import CrossFit
from qforest.offline.estimators.base import GainEstimate, TargetActions
from qforest.offline.freezing import freeze_linear_model
from qforest.offline.inputs import MIN_ACTION_SAMPLES
from qforest.offline.kernels import predict_rows
from qforest.offline.nuisances.outcome import CrossFittedModel
from qforest.policy import Policy

CLONING, CONSTANT, LINEAR, FOREST = "behavior cloning", "constant", "linear", "forest"

_MAX_CLONED_ROWS, _MAX_AVERAGED_ROWS, _MAX_COMPARED_ROWS = 20_000, 100_000, 10_000
_RANKING_MARGIN = 1e-6  # relative, and above the rounding error of a float32


class Candidate(NamedTuple):
    """A policy and the estimate of its gain, in which no row is scored by a model that was fitted to it."""

    kind: str  # CLONING, CONSTANT, LINEAR or FOREST
    estimate: GainEstimate
    build_policy: Callable[[], Policy]
    action: int | None = None  # the index that a constant policy takes wherever it is allowed and supported
    heterogeneity: float = 0.0  # as in `CrossFittedModel`
    is_bounded: bool = False  # whether support bounds exclude a constant policy's `action` in some states
    unbounded_estimate: GainEstimate | None = None  # of a one-step constant policy, if the bounds change a decision


def evaluate_candidates(fit: CrossFit) -> list[Candidate]:
    """Return the behavior clone if the features predict the logged action, the constants, and the learned policies."""
    candidates = [_evaluate_clone(fit)] if fit.clone and fit.clone.is_predictive else []
    candidates += _evaluate_constants(fit)
    models = {LINEAR: fit.linear_model, FOREST: fit.forest_model} if fit.inputs.column_count else {}
    return candidates + [_evaluate_model(fit, kind, model) for kind, model in models.items()]


def evaluate_most_frequent_action(fit: CrossFit) -> Candidate:
    """Return the behavior clone of a log whose features do not predict the action."""
    frequencies = np.bincount(fit.dataset.logged_actions, minlength=fit.dataset.actions.count) / len(fit.dataset)
    return _evaluate_constant(fit, frequencies, int(frequencies.argmax()), CLONING)


def compute_mean_advantages(fit: CrossFit) -> Floats:
    """Return each action's mean value minus the logged action's, over the rows where both have support, or NaN."""
    dataset, model = fit.dataset, fit.forest_model
    rows = fit.folds.shuffled_rows[:_MAX_AVERAGED_ROWS]
    with np.errstate(invalid="ignore"):  # an unsupported action has a value of −∞
        gaps = model.gap_scale * (model.values[rows] - model.values[rows, dataset.action_indices[rows], None])
        weights = dataset.weights[rows, None] * (np.isfinite(gaps) & fit.inputs.support.action_masks[rows])
        weights *= fit.estimator.has_support[rows]
        return np.where(weights > 0, weights * gaps, 0).sum(axis=0) / weights.sum(axis=0)


def _evaluate_clone(fit: CrossFit) -> Candidate:
    assert fit.clone is not None
    dataset, inputs, folds, forest = fit.dataset, fit.inputs, fit.folds, fit.clone.forest
    splits = folds.split_sample(_MAX_CLONED_ROWS)
    forests = (clone_behavior(dataset, inputs, rows, fit.seed).forest for rows, _ in splits)
    scores = folds.predict_held_out(
        forests, lambda forest, rows: predict_rows(forest, inputs.get_columns(rows)), dataset.actions.count
    )
    estimate = fit.estimator.estimate_gain(_select_actions(fit, scores, dataset.action_masks))
    return Candidate(CLONING, estimate, lambda: _convert_policy(fit, inputs.make_policy("imitation", forest, None)))


def _evaluate_constants(fit: CrossFit) -> list[Candidate]:
    """Evaluate each action that is frequent enough. In episodes that is slow, so only the most promising one."""
    dataset = fit.dataset
    counts = np.bincount(dataset.logged_actions, minlength=dataset.actions.count)
    actions = np.flatnonzero(counts >= min(MIN_ACTION_SAMPLES, int(counts.max()))).tolist()
    if dataset.is_independent:
        values = np.full(len(counts), np.nan)
        for action in actions:  # in a row that forbids the action, the logged one stands in
            choices = np.where(dataset.action_masks[:, action], action, dataset.action_indices)
            allowed_fraction = np.mean(dataset.weights * dataset.action_masks[:, action])
            values[action] = fit.estimator.estimate_gain(choices).gain / allowed_fraction
    else:
        values = np.where(np.isin(range(len(counts)), actions), compute_mean_advantages(fit), np.nan)
        actions = [max(actions, key=lambda action: np.nan_to_num(values[action], nan=-np.inf))]
    return [_evaluate_constant(fit, values + dataset.mean_return, action, CONSTANT) for action in actions]


def _evaluate_constant(fit: CrossFit, values: Floats, action: int, kind: str) -> Candidate:
    """Evaluate taking `action` where it is allowed and supported, and else the one with the highest of `values`."""
    dataset, values = fit.dataset, np.nan_to_num(values, nan=-1e30)
    # An action with a higher but less certain value is ranked just below `action`.
    is_other, margin = np.arange(len(values)) != action, _RANKING_MARGIN * (abs(values[action]) or 1)
    values[is_other] = values[is_other].clip(max=values[action] - margin)
    choices = unbounded_choices = _select_constant_actions(values, action, dataset.action_masks)
    if uses_grid(dataset):  # a grid policy has no support bounds
        values = -((np.arange(len(values)) - action) ** 2.0)  # so that the interpolated maximum is at that bin
        is_bounded = False
    else:
        (_, low, high, action_min, action_max), _, action_masks = fit.inputs.constant_support
        choices = _select_constant_actions(values, action, action_masks)
        is_bounded = bool(((action_min[action] > low) | (action_max[action] < high)).any())
    is_changed = dataset.is_independent and (choices != unbounded_choices).any()
    return Candidate(
        kind,
        fit.estimator.estimate_gain(choices),
        functools.partial(_build_constant_policy, fit, values, "imitation" if kind == CLONING else "fit"),
        action,
        is_bounded=is_bounded,
        unbounded_estimate=fit.estimator.estimate_gain(unbounded_choices) if is_changed else None,
    )


def _select_constant_actions(values: Floats, action: int, action_masks: Flags) -> Ints:
    """Return `action` in each row whose mask has it, and else the action of that mask with the highest value."""
    choices, rows = np.full(len(action_masks), action), ~action_masks[:, action]
    choices[rows] = np.where(action_masks[rows], values, -np.inf).argmax(axis=1)
    return choices


def _build_constant_policy(fit: CrossFit, values: Floats, method: str) -> Policy:
    forest = freeze_linear_model(values, np.zeros((len(values), 0)))
    bounds = fit.inputs.constant_support.bounds if fit.inputs.column_count else None
    return _convert_policy(fit, fit.inputs.make_policy(method, forest, bounds))


def _evaluate_model(fit: CrossFit, kind: str, model: CrossFittedModel) -> Candidate:
    def build_policy() -> Policy:
        policy = fit.inputs.make_policy("fit", model.forest, fit.inputs.support.bounds)
        return _convert_policy(fit, dataclasses.replace(policy, gap_scale=model.gap_scale))

    actions = _select_actions(fit, model.values, fit.inputs.support.action_masks)
    estimate = fit.estimator.estimate_gain(actions)
    if not fit.dataset.is_independent:
        estimate = estimate._replace(averaging_error=_estimate_averaging_gain(fit, build_policy(), actions))
    return Candidate(kind, estimate, build_policy, heterogeneity=model.heterogeneity)


def _estimate_averaging_gain(fit: CrossFit, policy: Policy, held_out_actions: TargetActions) -> float:
    """Return the gain per episode of `policy`, the mean of the folds' models, over the actions that were evaluated.

    Its own values overstate that gain, because they select its action. So the result is the midpoint of theirs and 0.
    """
    dataset, rows = fit.dataset, fit.folds.shuffled_rows[:_MAX_COMPARED_ROWS]
    values = policy.values(dataset.features[rows], dataset.action_masks[rows])
    gaps = values.max(axis=1) - values[np.arange(len(rows)), held_out_actions[rows]]
    return float(gaps.mean(where=np.isfinite(gaps)) * dataset.episode_lengths.mean() / 2)


def _select_actions(fit: CrossFit, values: Floats, action_masks: Flags) -> TargetActions:
    """Return the greedy action in each row, as the result of `_convert_policy` would select it."""
    if uses_grid(fit.dataset):
        return select_grid_actions(fit.dataset, values)
    return np.where(action_masks, np.nan_to_num(values), -np.inf).argmax(axis=1)


def _convert_policy(fit: CrossFit, policy: Policy) -> Policy:
    return convert_to_grid_policy(fit.dataset, policy) if uses_grid(fit.dataset) else policy
