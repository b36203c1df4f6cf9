"""The nuisance models, against scikit-learn and against logs whose answer is known."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge

import qforest
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset
from qforest.offline.nuisances import outcome, q_learning


def test_spline_ridge_matches_the_explicit_design_at_its_generalized_cross_validation_optimum():
    rng = np.random.default_rng(0)
    basis, x, actions, weights = (
        rng.random((7, 3)),
        rng.normal(size=(200, 4)),
        rng.integers(7, size=200),
        rng.random(200),
    )
    targets, scales = rng.normal(0.1 * actions * x[:, 0]), np.array([100, 1, 1, 1, 1])
    design = (basis[actions][:, :, None] * (np.insert(x, 0, 1, axis=1) * scales)[:, None]).reshape(200, -1)

    def compute_error(penalty):
        weighted = design * np.sqrt(weights)[:, None]
        hat = weighted @ np.linalg.solve(weighted.T @ weighted + penalty * np.eye(15), weighted.T)
        return np.sum(((np.eye(200) - hat) @ (targets * np.sqrt(weights))) ** 2) / (200 - hat.trace()) ** 2

    ridge = Ridge(min(np.logspace(-1, 6, 12), key=compute_error), fit_intercept=False).fit(design, targets, weights)
    expected = basis @ ridge.coef_.reshape(3, -1) * scales
    assert outcome._fit_spline_ridge(basis, x, actions, targets, weights) == pytest.approx(expected, abs=1e-6)


def test_a_long_log_is_learned_from_a_sample_of_whole_episodes(monkeypatch):
    """Sowing costs 1, and pays 3 in the next row. A third action is never taken in a dry field."""
    monkeypatch.setattr(q_learning, "_MAX_TRAINING_ROWS", 700)
    rng, rows = np.random.default_rng(0), np.arange(3_000)
    is_dry = rng.random(3_000) < 0.5
    actions = np.array(["sow", "rest", "drain"])[rng.integers(3 - is_dry)]
    is_ripe = np.roll(actions == "sow", 1)
    log = pl.DataFrame({"field": rows // 30, "is_dry": is_dry, "is_ripe": is_ripe, "action": actions})
    log = log.with_columns(profit=3 * is_ripe - (actions == "sow"))
    policy = qforest.fit(log, action="action", reward="profit", episode="field")
    assert set(policy.predict(log)) == {"sow"}
    adjusted = {summary["action"]: summary["adjusted"] for summary in policy.report.to_json()["actions"]}
    assert adjusted["sow"] - adjusted["rest"] == pytest.approx(0.95 * 3 - 1, abs=0.4)
    assert adjusted["drain"] is None


@pytest.mark.parametrize(
    ("length", "terminated_fraction", "expected"), [(5, 1, 0.99), (5, 0.5, 0.95), (100, 1, 0.98), (100, 0, 0.95)]
)
def test_default_discount_depends_on_how_episodes_end(length, terminated_fraction, expected):
    rng, (episode, step) = np.random.default_rng(0), np.divmod(np.arange(1_000), length)
    log = pl.DataFrame({"id": episode, "x": rng.random(1_000), "action": step % 2, "reward": rng.random(1_000)})
    log = log.with_columns(done=(step == length - 1) & (episode < terminated_fraction * 1_000 / length))
    dataset = read_dataset(log, DatasetLayout("action", "reward", episode="id", terminal="done"))
    assert q_learning.compute_default_gamma(dataset) == pytest.approx(expected)
