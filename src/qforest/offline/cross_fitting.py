"""Fit the nuisance models of a one-step or an episodic log, and build the estimator on them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats
from qforest._core.exceptions import QForestError
from qforest._core.rng import derive_seed_sequence
from qforest.datasets.dataset import OfflineDataset
from qforest.offline.behavior_cloning import BehaviorClone, clone_behavior
from qforest.offline.confounding.adjustment import RegressionAdjustment, compute_value_changes
from qforest.offline.estimators.aipw import AIPWEstimator
from qforest.offline.estimators.base import Estimator
from qforest.offline.estimators.stitching import StitchingEstimator
from qforest.offline.folds import Folds
from qforest.offline.horizon import center_rewards
from qforest.offline.inputs import PolicyInputs
from qforest.offline.nuisances.design import Design
from qforest.offline.nuisances.outcome import AdvantageRegression, CrossFittedModel, estimate_baseline
from qforest.offline.nuisances.propensity import estimate_propensities
from qforest.offline.nuisances.q_learning import QLearner, compute_default_gamma, partition_states

type ProgressCallback = Callable[[float], None]


_MIN_PROPENSITY_RANGE = 0.1  # below it for every action, the behavior policy is a randomizer, and is not cloned


class CrossFit(NamedTuple):
    """The estimator of a dataset, and the models on which both it and the candidate policies are built."""

    dataset: OfflineDataset  # with the adjustment for confounders described in its column roles and its warning
    inputs: PolicyInputs
    folds: Folds
    seed: int  # for scikit-learn
    estimator: Estimator
    clone: BehaviorClone | None
    linear_model: CrossFittedModel
    forest_model: CrossFittedModel


def cross_fit(dataset: OfflineDataset, gamma: float | None, seed: int, on_progress: ProgressCallback) -> CrossFit:
    """Fit the models for a `dataset` from `resolve_episode_boundaries`. `on_progress` gets the completed fraction."""
    if gamma is not None and not 0 <= gamma <= 1:
        raise QForestError(f"gamma must be in [0, 1], got {gamma}.")
    inputs, folds = PolicyInputs(dataset, seed), Folds(dataset, seed)
    model_seed = int(derive_seed_sequence(seed, "nuisances").generate_state(1)[0])
    if dataset.is_independent:
        return _fit_one_step_models(dataset, inputs, folds, model_seed, on_progress)
    learner = QLearner(inputs, folds, compute_default_gamma(dataset) if gamma is None else gamma, seed, on_progress)
    return _fit_episodic_models(dataset, inputs, folds, model_seed, learner)


def _fit_one_step_models(
    dataset: OfflineDataset, inputs: PolicyInputs, folds: Folds, seed: int, on_progress: ProgressCallback
) -> CrossFit:
    adjustment, design = RegressionAdjustment(dataset), _make_design(inputs, folds)
    propensities = estimate_propensities(dataset, _add_context(design, adjustment, folds), folds, seed)
    is_cloned = inputs.column_count and np.ptp(propensities, axis=0).max() > _MIN_PROPENSITY_RANGE
    clone = clone_behavior(dataset, inputs, folds.shuffled_rows, seed) if is_cloned else None
    on_progress(0.3)
    baseline = estimate_baseline(adjustment.dataset, design, folds, seed)
    on_progress(0.5)
    regression = AdvantageRegression(dataset, targets := adjustment.dataset.rewards - baseline, design, folds, seed)
    linear_model, forest_model = regression.get_linear_model(baseline), regression.fit_boosted_model(baseline)
    on_progress(0.9)
    residuals = targets - forest_model.values[np.arange(len(dataset)), dataset.action_indices]
    estimator = AIPWEstimator(adjustment, folds, residuals, forest_model.values, propensities)
    return CrossFit(adjustment.annotate(dataset), inputs, folds, seed, estimator, clone, linear_model, forest_model)


def _fit_episodic_models(
    logged: OfflineDataset, inputs: PolicyInputs, folds: Folds, seed: int, learner: QLearner
) -> CrossFit:
    (dataset, value_offset), gamma = center_rewards(logged, learner.gamma), learner.gamma
    q_model = learner.fit_q_model(dataset)
    # A covariate can also act through the next state, so the adjustment needs the values of a first fit.
    adjustment = RegressionAdjustment(dataset, compute_value_changes(dataset, q_model.values.max(axis=1), gamma))
    if adjustment.dataset is not dataset:
        q_model = learner.fit_q_model(dataset := adjustment.dataset)
    values: Floats = q_model.values.max(axis=1).astype(float)
    clone = clone_behavior(dataset, inputs, folds.shuffled_rows, seed)
    estimator = StitchingEstimator(adjustment, folds, values, partition_states(dataset, inputs, q_model, clone))
    # The linear model is one step of policy improvement: a regression of the forest's TD errors.
    td_errors = dataset.rewards + gamma * dataset.get_next_values(values) - values
    regression = AdvantageRegression(dataset, td_errors, _make_design(inputs, folds), folds, seed)
    q_model.forest.intercepts[:, 0] += value_offset
    linear_model = regression.get_linear_model(values + value_offset)
    return CrossFit(adjustment.annotate(logged), inputs, folds, seed, estimator, clone, linear_model, q_model)


def _make_design(inputs: PolicyInputs, folds: Folds) -> Design:
    return Design(inputs.support.x[:, : inputs.column_count], folds.shuffled_rows)


def _add_context(design: Design, adjustment: RegressionAdjustment, folds: Folds) -> Design:
    """Return `design` with what else the behavior policy may have used: other confounders, and the action mask."""
    masks = adjustment.dataset.logged_masks
    context = np.hstack([adjustment.encode_confounders(folds), *([] if masks is None else [masks])])
    return Design(np.hstack([design.x, context], dtype=np.float32), folds.shuffled_rows) if context.size else design
