import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from qforest import OnlineForestClassifier, OnlineForestRegressor

X, Y = datasets.make_friedman1(3_000, n_features=8, noise=1, random_state=0)
LABELS = np.where(np.median(Y) < Y, "high", "low")
CLASSES = {"classes": ["high", "low"]}
parametrize_estimators = pytest.mark.parametrize(
    ("estimator_type", "y", "fit_params"),
    [(OnlineForestRegressor, Y, {}), (OnlineForestClassifier, LABELS, CLASSES)],
    ids=["regressor", "classifier"],
)


@parametrize_with_checks([OnlineForestRegressor(), OnlineForestClassifier()])
def test_passes_scikit_learns_checks(estimator, check):
    check(estimator)


@parametrize_estimators
def test_works_in_a_pipeline_and_a_grid_search(estimator_type, y, fit_params):
    pipeline = make_pipeline(StandardScaler(), estimator_type(10, random_state=0))
    depth_parameter = f"{pipeline.steps[-1][0]}__max_depth"
    search = GridSearchCV(pipeline, {depth_parameter: [1, 40]}, cv=2).fit(X, y)
    assert search.best_params_ == {depth_parameter: 40}
    assert search.best_score_ > 0.7


@parametrize_estimators
def test_batch_test_then_train_equals_row_by_row_prediction(estimator_type, y, fit_params):
    batch_model, row_model = (
        estimator_type(8, random_state=0).partial_fit(X[:50], y[:50], **fit_params) for _ in range(2)
    )
    predictions = []
    for row in range(50, 1_500):
        predictions.append(row_model.predict(X[row : row + 1])[0])
        row_model.partial_fit([X[row]] if row % 100 == 0 else X[row : row + 1], [y[row]])
    assert batch_model.test_then_train(X[50:1_500], y[50:1_500]).tolist() == predictions


def test_no_prediction_depends_on_its_own_target_or_a_later_one():
    modified_targets = np.where(np.arange(200) < 2, Y[:200], 1e3)
    original, modified = (
        OnlineForestRegressor(random_state=0).test_then_train(X[:200], y) for y in (Y[:200], modified_targets)
    )
    assert original[0] == 0
    assert original[:3].tolist() == modified[:3].tolist()


@parametrize_estimators
def test_oob_error_approximates_the_held_out_error(estimator_type, y, fit_params):
    model = estimator_type(random_state=0).fit(X[:1_500], y[:1_500])
    test_rows, test_targets = datasets.make_friedman1(20_000, n_features=8, noise=1, random_state=1)
    predicted = model.predict(test_rows)
    expected = test_targets if y is Y else np.where(np.median(Y) < test_targets, "high", "low")
    error = np.mean((predicted - expected) ** 2 if estimator_type is OnlineForestRegressor else predicted != expected)
    assert model.oob_error_ == pytest.approx(error, rel=0.25)


@parametrize_estimators
def test_importances_rank_the_five_informative_features_first(estimator_type, y, fit_params):
    importances = estimator_type(random_state=0).partial_fit(X, y, **fit_params).feature_importances_
    assert importances.sum() == pytest.approx(1)
    assert set(importances.argsort()[-5:]) == {0, 1, 2, 3, 4}
    assert importances.argmax() == 3


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e15, 0), (1, 1e6)])
def test_predictions_are_equivariant_to_the_target_scale(scale, shift):
    baseline, scaled = (OnlineForestRegressor(10, random_state=0).fit(X, y) for y in (Y, Y * scale + shift))
    assert (scaled.predict(X) - shift) / scale == pytest.approx(baseline.predict(X), abs=0.3)
    assert scaled.oob_error_ / scale**2 == pytest.approx(baseline.oob_error_, rel=0.02)


@pytest.mark.parametrize(
    "distort", [lambda rows: np.where(rows == rows[5, 3], 1e6, rows), lambda rows: np.exp(15 * rows)]
)
def test_score_is_robust_to_an_outlier_or_a_skewed_feature(distort):
    baseline_score, distorted_score = (
        OnlineForestRegressor(30, random_state=0).partial_fit(rows[:2_000], Y[:2_000]).score(rows[2_000:], Y[2_000:])
        for rows in (X, distort(X))
    )
    assert distorted_score > baseline_score - 0.05


def test_default_eta_is_the_cube_root_of_the_row_count():
    rows, targets = datasets.make_friedman1(31**3 + 100, random_state=0)
    default, cube_root, minimum = (
        OnlineForestRegressor(10, eta=eta, random_state=0).fit(rows, targets) for eta in (None, 31, 8)
    )
    assert np.array_equal(default.predict(rows), cube_root.predict(rows))
    assert default.oob_error_ < 0.9 * minimum.oob_error_


def test_tree_size_grows_sublinearly_with_the_stream_length():
    rows, targets = datasets.make_friedman1(80_000, random_state=0)
    model = OnlineForestRegressor(5, random_state=0).partial_fit(rows[:10_000], targets[:10_000])
    early_size = model._state.forest.trees.sizes.mean()
    late_size = model.partial_fit(rows[10_000:], targets[10_000:])._state.forest.trees.sizes.mean()
    assert late_size / early_size == pytest.approx(8 ** (2 / 3), rel=0.15)


def test_stump_splits_on_the_largest_gini_decrease():
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(4_000, 3))
    labels = np.where(rng.random(4_000) < 0.9, rows[:, 1] * 2, rows[:, 0])
    model = OnlineForestClassifier(50, eta=500, max_depth=1, random_state=0).fit(rows, labels)
    assert model.feature_importances_[1] > 0.9


@parametrize_estimators
def test_expansion_preserves_predictions_and_the_copies_then_diverge(estimator_type, y, fit_params):
    model = estimator_type(5, random_state=0).partial_fit(X[:500], y[:500], **fit_params)
    before, sizes = model.predict(X), model._state.forest.trees.sizes.tolist()
    assert model.expand(10).predict(X).tolist() == pytest.approx(before.tolist())
    assert sorted(model._state.forest.trees.sizes[5:]) == sorted(sizes)
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[500:2_500], y[500:2_500])
    assert len(set(model._state.forest.trees.sizes)) > 5
    assert (model.n_estimators, model.n_estimators_) == (5, 10)
    assert model.score(X[2_500:], y[2_500:]) > 0.6


@parametrize_estimators
def test_unpickled_model_continues_learning_identically(estimator_type, y, fit_params):
    model = estimator_type(5, phi=0.01, random_state=0).partial_fit(X[:700], y[:700], **fit_params)
    unpickled = pickle.loads(pickle.dumps(model))
    assert np.array_equal(unpickled.test_then_train(X[700:], y[700:]), model.test_then_train(X[700:], y[700:]))


@parametrize_estimators
def test_temporal_knowledge_weighting_recovers_from_concept_drift(estimator_type, y, fit_params):
    def compute_score_after_drift(phi):
        model = estimator_type(20, phi=phi, random_state=0).partial_fit(X, y, **fit_params)
        return model.partial_fit(X[:1_000, ::-1], y[:1_000]).score(X[1_000:, ::-1], y[1_000:])

    assert compute_score_after_drift(1 / 1_000) > compute_score_after_drift(0) + 0.05


@parametrize_estimators
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_invalid_input_raises_value_error_and_leaves_the_model_unchanged(estimator_type, y, fit_params, method):
    model = estimator_type(5, random_state=0).partial_fit(X[:300], y[:300], **fit_params)
    before, with_nan = pickle.dumps(model), np.where(X[-1, -1] == X, np.nan, X)
    invalid_inputs = [
        (with_nan, y, "contains NaN"),
        (X, y[:-1], "inconsistent numbers"),
        (X[:2], [1, np.nan], "y contains NaN"),
    ]
    if method == "partial_fit":
        invalid_inputs.append((X[:, :3], y, "X has 3 features, but .* is expecting 8"))
        if estimator_type is OnlineForestClassifier:
            invalid_inputs.append((X[:2], ["low", "odd"], r"\['odd'\] in y do not exist"))
    for rows, targets, message in invalid_inputs:
        with pytest.raises(ValueError, match=message):
            getattr(model, method)(rows, targets)
    assert pickle.dumps(model) == before


def test_data_frame_columns_are_validated_by_name():
    frame = pd.DataFrame(X[:100], columns=list("abcdefgh"))
    with pytest.raises(ValueError, match="feature names should match"):
        OnlineForestRegressor(2).fit(frame, Y[:100]).predict(frame.iloc[:, ::-1])


def test_rare_class_probability_is_calibrated():
    true_probabilities = 0.1 * X[:, 0]
    model = OnlineForestClassifier(random_state=0).fit(X, np.random.default_rng(0).random(len(X)) < true_probabilities)
    probabilities = model.predict_proba(np.random.default_rng(1).random((3_000, 8)))
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert probabilities[:, 1].mean() == pytest.approx(0.05, abs=0.012)
    assert np.mean(probabilities[:, 1] == 0) < 0.02
