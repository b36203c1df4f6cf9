import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qforest
from qforest.spaces.columns import compute_scaling

# The sentinel, the lowest real value, and the rows that hold the sentinel.
CASES = {
    "majority": (-8888888888, 0, lambda row: row % 4 > 0),
    "first row": (2**53, 0, lambda row: row == 0),
    "first 300 rows": (1e15, 0, lambda row: row < 300),
    "after calibration": (1e12, 0, lambda row: (row > 200) & (row % 3 == 0)),
    "late and rare": (-1e13, 0, lambda row: (row > 1_500) & (row % 40 == 0)),
    "largest float": (np.finfo(np.float64).max, 0, lambda row: row % 2 == 0),
    "zero beside timestamps": (0, 1.8e9, lambda row: row % 4 < 3),
}
parametrize_cases = pytest.mark.parametrize(("sentinel", "low", "is_missing"), CASES.values(), ids=CASES)


class ThresholdEnv(gymnasium.Env):
    """Action 1 is optimal where the first feature is in the top 30% of its real range, and action 0 elsewhere."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Discrete(2)

    def __init__(self, rows, labels):
        self.rows, self.labels, self.index = rows, labels, -1

    def reset(self, *, seed=None, options=None):
        self.index += 1
        return self.rows[self.index], {}

    def step(self, action):
        return self.rows[self.index], float(action == self.labels[self.index]), True, False, {}


def sample_rows(row_count, low, sentinel=0, is_missing=lambda row: row < 0):
    rows = np.random.default_rng(row_count).uniform(0, 10, (row_count, 2))
    missing = is_missing(np.arange(row_count))
    labels = (rows[:, 0] > 7) & ~missing
    rows[:, 0] = np.where(missing, sentinel, rows[:, 0] + low)
    return rows, labels.astype(int)


@parametrize_cases
def test_forest_q_resolves_the_values_despite_a_sentinel(sentinel, low, is_missing):
    agent = qforest.ForestQ(ThresholdEnv(*sample_rows(6_001, low, sentinel, is_missing)), seed=0).learn(6_000)
    rows, labels = sample_rows(500, low)
    assert np.mean(agent.policy().predict(rows) == labels) > 0.9


@parametrize_cases
@pytest.mark.parametrize("first_batch_size", [1, 500])
def test_an_estimator_is_as_accurate_as_with_a_small_sentinel(sentinel, low, is_missing, first_batch_size):
    def compute_accuracy(sentinel, low):
        rows, labels = sample_rows(2_000, low, sentinel, is_missing)
        model = qforest.OnlineForestClassifier(20, random_state=0)
        model.partial_fit(rows[:first_batch_size], labels[:first_batch_size], classes=[0, 1])
        model = pickle.loads(pickle.dumps(model)).partial_fit(rows[first_batch_size:], labels[first_batch_size:])
        return model.score(*sample_rows(500, low))

    assert compute_accuracy(sentinel, low) > max(compute_accuracy(999, 0) - 0.03, 0.85)


@parametrize_cases
def test_the_scaling_of_a_whole_feature_keeps_its_values_distinct_in_float32(sentinel, low, is_missing):
    values = sample_rows(400, low, sentinel, is_missing)[0][:, 0]
    offset, scale = compute_scaling(values)
    real_values = np.unique(values[values != sentinel].round(2))
    assert len(np.unique(np.float32((real_values - offset) * scale))) == len(real_values)
