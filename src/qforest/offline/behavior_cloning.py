"""Behavior cloning: a classifier of the logged action, as a frozen forest."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from qforest._core.arrays import Floats, Ints
from qforest.datasets.dataset import OfflineDataset
from qforest.forest.frozen import FrozenForest
from qforest.forest.trees import TreeStore
from qforest.offline.freezing import freeze_decision_trees, freeze_linear_model
from qforest.offline.inputs import PolicyInputs

_TREE_COUNT, _MAX_LEAVES, _MIN_LEAF_ROWS, _MAX_ROWS = 16, 256, 3, 20_000
_MIN_Z_SCORE = 3
_UNSEEN_ACTION_SCORE = -1e30


class BehaviorClone(NamedTuple):
    forest: FrozenForest  # its highest output is the predicted action
    trees: TreeStore  # the extra trees, whose leaves define similar rows
    is_predictive: bool  # whether it predicts the action significantly better than the best constant does


def clone_behavior(dataset: OfflineDataset, inputs: PolicyInputs, rows: Ints, seed: int) -> BehaviorClone:
    """Fit extra trees to the first of the shuffled `rows`.

    For two actions, a logistic regression replaces them as the classifier if it has under half their error rate.
    """
    x, labels = inputs.get_columns(rows[:_MAX_ROWS]), dataset.action_indices[rows[:_MAX_ROWS]]
    model = ExtraTreesClassifier(
        _TREE_COUNT, max_features=None, max_leaf_nodes=_MAX_LEAVES, min_samples_leaf=_MIN_LEAF_ROWS, bootstrap=True,
        oob_score=True, random_state=seed,
    )  # fmt: skip
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a perfect fit, or a row never out of bag
        model.fit(x, labels)
        scores, trees = _score_predictions(dataset)[model.classes_], [estimator.tree_ for estimator in model]
        forest = freeze_decision_trees(trees, [tree.value[:, 0] @ scores / len(trees) for tree in trees])
        linear_model = _fit_logistic_model(x, labels, dataset.actions.count, (1 - model.oob_score_) / 2)
    row_scores = scores[model.classes_.searchsorted(labels)]
    predictions = (np.nan_to_num(model.oob_decision_function_) @ scores).argmax(axis=1)
    gains = row_scores[np.arange(len(x)), predictions] - row_scores[:, row_scores.sum(axis=0).argmax()]
    is_predictive = gains.sum() > _MIN_Z_SCORE * np.linalg.norm(gains)
    return BehaviorClone(linear_model or forest, forest.trees, bool(is_predictive))


def _score_predictions(dataset: OfflineDataset) -> Floats:
    """Return [logged action, prediction]. The mean score is highest at the mode, or at an ordinal action's median."""
    indices = np.arange(dataset.actions.count)
    if dataset.has_ordinal_actions and len(indices) > 2:
        return -abs(np.subtract.outer(indices, indices)) * 1.0
    return np.eye(len(indices))


def _fit_logistic_model(x: Floats, labels: Ints, action_count: int, max_error_rate: float) -> FrozenForest | None:
    """Return a model whose values are 0 and the log odds, if there are two labels and it has few enough errors."""
    if len(np.unique(labels[(test_size := len(x) // 5) :])) != 2:
        return None
    scaled = (scaler := StandardScaler()).fit_transform(x)
    model: Any = LogisticRegression(alpha=1e-4).fit(scaled[test_size:], labels[test_size:])
    if 1 - model.score(scaled[:test_size], labels[:test_size]) >= max_error_rate or len(np.unique(labels)) != 2:
        return None
    (first, second), slopes = model.fit(scaled, labels).classes_, np.zeros((action_count, x.shape[1]))
    intercepts, slopes[second] = np.full(action_count, _UNSEEN_ACTION_SCORE), model.coef_[0] / scaler.scale_
    intercepts[first], intercepts[second] = 0, model.intercept_[0] - slopes[second] @ scaler.mean_
    return freeze_linear_model(intercepts, slopes)
