"""The propensity model of a one-step log: the behavior policy's probability of each action, cross-fitted."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from qforest._core.arrays import Floats, Ints
from qforest.datasets.dataset import OfflineDataset
from qforest.offline.folds import Folds
from qforest.offline.nuisances.design import Design

_MAX_ROWS = 20_000
_TREE_COUNT, _MIN_LEAF_ROWS, _MAX_LEAVES, _MAX_SPLIT_COLUMNS = 8, 15, 60, 16
_LOGISTIC_PENALTY = 3  # times the squared norm of the slopes, relative to the summed log loss
_MAX_LOGISTIC_ACTIONS = 64
_UNIFORM_FRACTION = 0.02  # mixed into the probabilities for the log loss, which is otherwise infinite at 0
_CALIBRATION_BINS = 1_024


class _Classifier(NamedTuple):
    model: Any
    get_inputs: Callable[[Ints], Any]


def estimate_propensities(dataset: OfflineDataset, design: Design, folds: Folds, seed: int) -> Floats:
    """Return [row, action] from the marginal frequencies, a logistic regression or a forest, by held-out log loss.

    The probabilities are calibrated, so an action that similar rows never take has exactly 0.
    """
    actions, weights, masks = dataset.action_indices, dataset.weights, dataset.action_masks
    splits = list(folds.split_sample(_MAX_ROWS))

    def fit_classifiers(rows: Ints) -> list[_Classifier]:
        column_count = min(design.x.shape[1], _MAX_SPLIT_COLUMNS)
        leaf_rows = max(_MIN_LEAF_ROWS, len(rows) // (2 * _MAX_LEAVES))
        forest = ExtraTreesClassifier(
            _TREE_COUNT, min_samples_leaf=leaf_rows, max_features=column_count, random_state=seed
        )
        classifiers = [_Classifier(model, design.bins.__getitem__) for model in (DummyClassifier(), forest)]
        if dataset.actions.count <= _MAX_LOGISTIC_ACTIONS and np.ptp(actions[rows]):
            logistic = LogisticRegression(alpha=_LOGISTIC_PENALTY / len(rows), max_iter=40, tol=1e-3)
            classifiers.append(_Classifier(logistic, design.expand_rows))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the actions may be separable
            warnings.filterwarnings("ignore", "The number of unique classes")
            for model, get_inputs in classifiers:
                model.fit(get_inputs(rows), actions[rows], sample_weight=weights[rows])
        return classifiers

    def predict_probabilities(classifier: _Classifier, rows: Ints) -> Floats:
        probabilities = np.full((len(rows), dataset.actions.count), 1e-12)
        probabilities[:, classifier.model.classes_] += classifier.model.predict_proba(classifier.get_inputs(rows))
        probabilities *= masks[rows]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def compute_log_loss(classifiers: tuple[_Classifier, ...]) -> float:
        loss = 0.0
        for classifier, (_, rows) in zip(classifiers, splits, strict=True):
            probabilities = predict_probabilities(classifier, rows)[np.arange(len(rows)), actions[rows]]
            loss -= float(weights[rows] @ np.log(probabilities + _UNIFORM_FRACTION / dataset.actions.count))
        return loss

    best = min(zip(*(fit_classifiers(rows) for rows, _ in splits), strict=False), key=compute_log_loss)
    propensities = folds.predict_held_out(best, predict_probabilities, dataset.actions.count)
    for action, column in enumerate(propensities.T):
        rows = masks[:, action]
        column[rows] = _calibrate_probabilities(column[rows], actions[rows] == action, weights[rows])
    return propensities


def _calibrate_probabilities(scores: Floats, events: Any, weights: Floats) -> Floats:
    """Return the isotonic regression of `events` on `scores`, which stabilizes the inverse weights.

    The scores are binned on the scale of their square root, which resolves small probabilities.
    """
    bins = (np.sqrt(scores) * _CALIBRATION_BINS).astype(np.intp)
    totals, frequencies = np.bincount(bins, weights), np.bincount(bins, weights * events)
    used = np.flatnonzero(totals)
    frequencies[used] = scipy.optimize.isotonic_regression(frequencies[used] / totals[used], weights=totals[used]).x
    return frequencies[bins]
