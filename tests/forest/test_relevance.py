import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import qforest
from qforest._core.jit import kernel
from qforest._core.rng import make_stream
from qforest.forest import relevance


class NoisyFeaturesEnv(gymnasium.Env):
    """Feature 0 is constant in an episode, and twelve are i.i.d. The reward is `action * reward_function(x)`."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (13,), np.float64), spaces.Discrete(2)

    def __init__(self, reward_function):
        self.reward_function = reward_function

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rows, self.time = self.np_random.normal(size=(21, 13)), 0
        self.rows[:, 0] = self.rows[0, 0]
        return self.rows[0], {}

    def step(self, action):
        self.time += 1
        reward = action * self.reward_function(self.rows[self.time - 1])
        return self.rows[self.time], reward, False, self.time == 20, {}


@pytest.mark.parametrize(
    "reward_function",
    [lambda x: x[5], lambda x: x[5] * np.sign(x[0]), lambda x: abs(x[5]) - 0.7],
    ids=["slope", "pure interaction", "symmetric"],
)
def test_screening_keeps_a_predictive_iid_feature_and_ignores_the_others(reward_function):
    policy = qforest.ForestQ(NoisyFeaturesEnv(reward_function), seed=0, gamma=0.5).learn(12_000).policy()
    rows, resampled_rows = np.random.default_rng(0).normal(size=(2, 1000, 13))
    resampled_rows[:, [0, 5]] = rows[:, [0, 5]]
    assert np.mean(policy.predict(rows) == [reward_function(row) > 0 for row in rows]) > 0.9
    assert np.mean(policy.predict(rows) == policy.predict(resampled_rows)) > 0.95


def test_cartpole_is_solved_with_sixteen_irrelevant_features():
    rng, space = np.random.default_rng(0), spaces.Box(-np.inf, np.inf, (20,), np.float64)
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda x: np.append(rng.normal(size=16), x), space
    )
    policy = qforest.ForestQ(env, seed=0).learn(30_000).policy()
    assert qforest.evaluate(policy, env, 10, baselines=False).mean >= 475


def test_split_columns_are_sampled_by_weight_among_those_in_which_two_rows_differ():
    sample_column = kernel(lambda *arguments: relevance.sample_differing_column(*arguments))
    statistics, stream = relevance.make_feature_relevance(np.arange(5), 1).statistics, make_stream(0, "test")
    statistics.cumulative_weights[:] = np.cumsum([5, 1, 9, 3, 4])
    x, other = np.array([[0, 1, 0, 1, 1], [0, 0, 0, 2, 0]], np.float32)
    counts = np.bincount([sample_column(statistics, x, other, stream) for _ in range(2_000)])
    assert counts[0] == counts[2] == 0
    assert stats.chisquare(counts[[1, 3, 4]], [250, 750, 1_000]).pvalue > 0.001
