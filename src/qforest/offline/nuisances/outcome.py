"""The outcome model: a baseline that all actions share, plus each action's advantage over it, cross-fitted.

The baseline removes the variation that no action causes. The advantages are a linear model and boosted trees on its
residuals, which are also two of the candidate policies.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sklearn
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import SplineTransformer
from sklearn.tree import ExtraTreeRegressor

from qforest._core.arrays import Floats, Ints
from qforest.datasets.column_values import center_by_group
from qforest.datasets.dataset import OfflineDataset
from qforest.forest.frozen import FrozenForest, concatenate_forests
from qforest.offline.folds import Folds
from qforest.offline.freezing import average_forests, freeze_decision_trees, freeze_linear_model
from qforest.offline.kernels import predict_rows
from qforest.offline.nuisances.design import Design

_MAX_BASELINE_ROWS, _MAX_ADVANTAGE_ROWS, _MAX_TREE_ROWS = 40_000, 100_000, 10_000
_RIDGE_PENALTIES = np.logspace(-1, 6, 12)
_INTERCEPT_SCALE = 100  # of the columns of the actions' intercepts, so that the ridge penalty hardly shrinks them
_MIN_RIDGE_ROWS = 5
_MIN_SPLINE_ACTIONS, _MAX_SPLINE_PARAMETERS = 7, 1_024
_MAX_SPLIT_OUTPUTS, _MAX_SPLIT_COLUMNS = 16, 32
_LEARNING_RATE, _MAX_ROUNDS, _ROUNDS_WITHOUT_GAIN = 0.3, 80, 8
_LEAF_PENALTY = 20  # in samples


class CrossFittedModel(NamedTuple):
    """A model of each action's value."""

    forest: FrozenForest  # the mean of the folds' models
    values: Floats  # [row, action], each from the model that excludes the row's fold
    gap_scale: float = 1.0  # as in `Policy`
    heterogeneity: float = 0.0  # the z-score of a test that the differences between actions vary as `values` predict


def estimate_baseline(dataset: OfflineDataset, design: Design, folds: Folds, seed: int) -> Floats:
    """Return each row's expected reward, averaged over the actions: a ridge regression plus gradient boosting."""
    mean, scale = dataset.rewards.mean(), dataset.rewards.std() or 1.0
    rewards = (dataset.rewards - mean) / scale
    weights, code_count = dataset.weights, min(dataset.actions.count, _MAX_SPLIT_OUTPUTS)
    codes = (
        _INTERCEPT_SCALE * np.eye(code_count)[np.arange(dataset.actions.count) * code_count // dataset.actions.count]
    )

    def fit_models(rows: Ints) -> tuple[Any, Any, float]:
        inputs = np.hstack([design.expand_rows(rows), codes[dataset.action_indices[rows]]])
        ridge = RidgeCV(_RIDGE_PENALTIES).fit(inputs, rewards[rows], weights[rows])
        slopes, action_effect = ridge.coef_[:-code_count], inputs[:, -code_count:].mean(0) @ ridge.coef_[-code_count:]
        boosting = HistGradientBoostingRegressor(
            learning_rate=0.25, max_iter=40, max_leaf_nodes=8, max_bins=64, early_stopping=True,
            validation_fraction=0.2, n_iter_no_change=3, tol=0.002, random_state=seed,
        )  # fmt: skip
        boosting.fit(design.bins[rows], rewards[rows] - ridge.predict(inputs), _omit_unit_weights(weights[rows]))
        return (
            slopes,
            boosting if boosting.n_iter_ > boosting.n_iter_no_change else None,
            ridge.intercept_ + action_effect,
        )

    def predict_baseline(models: tuple[Any, Any, float], rows: Ints) -> Floats:
        slopes, boosting, intercept = models
        corrections = boosting.predict(design.bins[rows]) if boosting else 0
        return (design.expand_rows(rows) @ slopes + intercept + corrections)[:, None]

    models = (fit_models(rows) for rows, _ in folds.split_sample(_MAX_BASELINE_ROWS))
    return mean + scale * folds.predict_held_out(models, predict_baseline, 1)[:, 0].astype(float)


def _omit_unit_weights(weights: Floats) -> Floats | None:
    """Return None for equal weights, with which gradient boosting is several times faster."""
    return weights if np.ptp(weights) else None


class AdvantageRegression:
    """Regresses `targets`, the residuals of a baseline, on the features for each action."""

    def __init__(self, dataset: OfflineDataset, targets: Floats, design: Design, folds: Folds, seed: int) -> None:
        self._actions, self._weights, self._targets = dataset.action_indices, dataset.weights, targets
        self._design, self._folds, self._seed = design, folds, seed
        self._splits = list(folds.split_sample(_MAX_ADVANTAGE_ROWS))
        fits = [(basis, *self._fit_linear_model(basis)) for basis in _list_action_bases(dataset, design.x.shape[1])]
        self._basis, self._coefficients, self._linear_values = min(fits, key=lambda fit: self._compute_loss(fit[2]))

    def get_linear_model(self, baseline: Floats) -> CrossFittedModel:
        """Return the ridge regressions. The forest also includes a linear fit of `baseline`."""
        return self._make_model(self._freeze_linear_part(baseline)[0], self._linear_values)

    def fit_boosted_model(self, baseline: Floats) -> CrossFittedModel:
        """Return the linear model plus boosted trees. The forest also includes a fit of `baseline`."""
        linear_part, rows, residuals = self._freeze_linear_part(baseline)
        model = ExtraTreesRegressor(4, max_leaf_nodes=16, random_state=self._seed).fit(
            self._design.bins[rows], residuals
        )
        trees, shared = [tree.tree_ for tree in model], np.ones(len(self._basis)) / len(model)
        parts = [linear_part, self._freeze_trees(trees, [tree.value[:, 0] * shared for tree in trees])]
        if not (forests := self._boost_trees()):
            return self._make_model(concatenate_forests(parts), self._linear_values)
        values = self._folds.predict_held_out(
            forests, lambda forest, rows: predict_rows(forest, self._design.x[rows]), len(self._basis)
        )
        values += self._linear_values
        return self._make_model(concatenate_forests([*parts, average_forests(forests)]), values)

    def _make_model(self, forest: FrozenForest, values: Floats) -> CrossFittedModel:
        """Test whether the held-out `values` predict the targets beyond a mean for each action and one for each row."""
        rows = self._folds.shuffled_rows[:_MAX_ADVANTAGE_ROWS]
        actions, groups = self._actions[rows], self._folds.indices[rows] * values.shape[1] + self._actions[rows]
        contrasts = values[rows, actions] - values[rows].mean(axis=1, dtype=np.float64)
        terms = self._weights[rows] * center_by_group(contrasts, groups) * center_by_group(self._targets[rows], groups)
        return CrossFittedModel(forest, values, heterogeneity=float(terms.sum() / (np.linalg.norm(terms) or 1)))

    def _compute_loss(self, values: Floats) -> float:
        rows = self._folds.shuffled_rows[:_MAX_ADVANTAGE_ROWS]
        return float(self._weights[rows] @ (self._targets[rows] - values[rows, self._actions[rows]]) ** 2)

    def _fit_linear_model(self, basis: Floats) -> tuple[Floats, Floats]:
        """Return the coefficients as [fold, action, 1 + column], and the held-out values."""
        coefficients = np.array([self._fit_ridge(basis, rows) for rows, _ in self._splits])
        values = self._folds.predict_held_out(coefficients, self._predict_linear, len(basis))
        return coefficients, values

    def _predict_linear(self, coefficients: Floats, rows: Ints) -> Floats:
        return self._design.standardize_rows(rows) @ coefficients[:, 1:].T + coefficients[:, 0]

    def _fit_ridge(self, basis: Floats, rows: Ints) -> Floats:
        """Return [action, 1 + column]: from one regression for each action, or from one on all of a spline `basis`."""
        x, actions = self._design.standardize_rows(rows), self._actions[rows]
        targets, weights, (action_count, size) = self._targets[rows], self._weights[rows], basis.shape
        if size < action_count:
            return _fit_spline_ridge(basis, x, actions, targets, weights)
        coefficients = np.zeros((action_count, 1 + x.shape[1]))
        for action in np.flatnonzero(np.bincount(actions) >= _MIN_RIDGE_ROWS):
            is_taken = actions == action
            ridge = RidgeCV(_RIDGE_PENALTIES).fit(x[is_taken], targets[is_taken], weights[is_taken])
            coefficients[action] = ridge.intercept_, *ridge.coef_
        return coefficients

    def _freeze_linear_part(self, baseline: Floats) -> tuple[FrozenForest, Ints, Floats]:
        """Return the linear advantages plus a linear fit of `baseline`, and a sample of rows with its residuals."""
        x = self._design.standardize_rows(rows := self._folds.shuffled_rows[:_MAX_TREE_ROWS])
        ridge = RidgeCV(_RIDGE_PENALTIES).fit(x, baseline[rows])
        coefficients = self._coefficients.mean(axis=0) + np.array([ridge.intercept_, *ridge.coef_])
        slopes = coefficients[:, 1:] / self._design.scale
        forest = freeze_linear_model(coefficients[:, 0] - slopes @ self._design.center, slopes)
        return forest, rows, baseline[rows] - ridge.predict(x)

    def _freeze_trees(self, trees: Sequence[Any], node_values: Sequence[Floats]) -> FrozenForest:
        return self._design.convert_thresholds(freeze_decision_trees(trees, node_values))

    def _boost_trees(self) -> list[FrozenForest]:
        """Return each fold's trees, up to the round with the lowest held-out loss. The list is empty if that is 0."""
        rng, boosters = np.random.default_rng(self._seed), []
        for coefficients, split in zip(self._coefficients, self._splits, strict=True):
            rows = np.concatenate(split)
            linear_values = self._predict_linear(coefficients, rows)[np.arange(len(rows)), self._actions[rows]]
            samples = self._design.bins[rows].astype(np.float32), self._actions[rows], self._weights[rows]
            boosters.append(_Booster(*samples, self._targets[rows] - linear_values, len(split[0]), self._basis, rng))
        losses = [sum(booster.compute_held_out_loss() for booster in boosters)]
        with sklearn.config_context(skip_parameter_validation=True):
            while len(losses) <= min(_MAX_ROUNDS, int(np.argmin(losses)) + _ROUNDS_WITHOUT_GAIN):
                for booster in boosters:
                    booster.add_tree()
                losses.append(sum(booster.compute_held_out_loss() for booster in boosters))
        count = int(np.argmin(losses))
        return [self._freeze_trees(each.trees[:count], each.node_values[:count]) for each in boosters if count]


def _fit_spline_ridge(basis: Floats, x: Floats, actions: Ints, targets: Floats, weights: Floats) -> Floats:
    """Return [action, 1 + column] from a ridge regression on the products of `x` with each function of `basis`.

    That design matrix can take gigabytes, so the normal equations are summed by action. The penalty minimizes the
    generalized cross-validation error (Golub et al., 1979).
    """
    x = np.insert(x, 0, _INTERCEPT_SCALE, axis=1)
    subsets = [np.flatnonzero(actions == action) for action in range(len(basis))]
    grams = np.array([x[rows].T * weights[rows] @ x[rows] for rows in subsets])
    moments = basis.T @ np.array([(weights[rows] * targets[rows]) @ x[rows] for rows in subsets])
    gram = np.einsum("af,ag,aij->figj", basis, basis, grams, optimize=True).reshape(moments.size, moments.size)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    projections, inverses = moments.ravel() @ eigenvectors, 1 / (eigenvalues + _RIDGE_PENALTIES[:, None])
    errors = weights @ targets**2 - (inverses * (2 - eigenvalues * inverses)) @ projections**2
    best = np.argmin(errors / (len(x) - inverses @ eigenvalues) ** 2)
    coefficients = basis @ (eigenvectors @ (inverses[best] * projections)).reshape(moments.shape)
    coefficients[:, 0] *= _INTERCEPT_SCALE
    return coefficients


class _Booster:
    """Gradient boosting with trees that all actions share, and that have a value for each action in each leaf.

    The first `train_count` rows are for training, and the rest are held out.
    """

    def __init__(
        self, x: Floats, actions: Ints, weights: Floats, residuals: Floats, train_count: int, basis: Floats,
        rng: np.random.Generator,
    ) -> None:  # fmt: skip
        self._x, self._actions, self._weights, self._residuals = x, actions, weights, residuals
        self._train_count, self._basis, self._rng = train_count, basis, rng
        self._random_state = np.random.RandomState(rng.integers(2**32))
        self.trees, self.node_values = list[Any](), list[Floats]()
        counts = np.bincount(actions[:train_count], minlength=len(basis))
        # A decision needs every action's value, so the loss weights the actions equally, however rare one is.
        action_weights = counts.mean() / (counts + _LEAF_PENALTY)
        self._held_out_weights = (weights * action_weights[actions])[train_count:]
        # With residuals times these as its targets, a split's gain approximates the weighted sum of the actions' gains.
        self._codes = basis * np.sqrt(train_count * action_weights[:, None] / (counts @ basis + _LEAF_PENALTY))

    def add_tree(self) -> None:
        count, (action_count, size), codes = self._train_count, self._basis.shape, self._codes
        if size > _MAX_SPLIT_OUTPUTS:  # a random projection preserves the gains on average
            codes = codes @ self._rng.normal(size=(size, _MAX_SPLIT_OUTPUTS))
        rows = self._rng.choice(count, min(count // 2, _MAX_TREE_ROWS), replace=False, shuffle=False)
        tree = ExtraTreeRegressor(
            max_leaf_nodes=int(np.clip(count**0.5 / 8, 6, 24)), min_samples_leaf=5,
            max_features=min(self._x.shape[1], _MAX_SPLIT_COLUMNS), random_state=self._random_state,
        )  # fmt: skip
        targets = codes[self._actions[rows]] * self._residuals[rows, None]
        tree = tree.fit(self._x[rows], targets, self._weights[rows], check_input=False).tree_
        cells, weights = tree.apply(self._x) * action_count + self._actions, self._weights[:count]
        totals, sums = (
            np.bincount(cells[:count], terms, tree.node_count * action_count).reshape(-1, action_count) @ self._basis
            for terms in (weights, weights * self._residuals[:count])
        )
        values = _LEARNING_RATE * sums / (totals + _LEAF_PENALTY) @ self._basis.T
        self._residuals -= values.ravel()[cells]
        self.trees.append(tree)
        self.node_values.append(values)

    def compute_held_out_loss(self) -> float:
        return float(self._held_out_weights @ self._residuals[self._train_count :] ** 2)


def _list_action_bases(dataset: OfflineDataset, column_count: int) -> list[Floats]:
    """Return [action, function] matrices: the identity, and splines, by which adjacent actions share samples."""
    count, bases = dataset.actions.count, []
    if dataset.has_ordinal_actions and count >= _MIN_SPLINE_ACTIONS:
        splines = SplineTransformer(int(np.clip(count // 3, 4, 8)), 2).fit_transform(np.arange(count)[:, None])
        bases += [splines] * (splines.shape[1] * column_count <= _MAX_SPLINE_PARAMETERS)
    return [np.eye(count), *bases]
