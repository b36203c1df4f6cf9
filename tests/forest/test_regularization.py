import functools

import gymnasium
import numpy as np
from gymnasium import spaces

import qforest

ROWS = np.random.default_rng(1).uniform(-1, 1, (500, 3))


def compute_linear_reward(x):
    return x[..., 0]


def compute_curved_reward(x):
    return np.sin(4 * x[..., 0]) * x[..., 1]


class RegressionEnv(gymnasium.Env):
    """One-step episodes. It has one generator, since seeding one per episode would cost more than training."""

    observation_space, action_space = spaces.Box(-1, 1, (3,), np.float64), spaces.Discrete(1)

    def __init__(self, compute_reward, noise_scale):
        self.compute_reward, self.noise_scale, self.rng = compute_reward, noise_scale, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.observation = self.rng.uniform(-1, 1, 3)
        return self.observation, {}

    def step(self, action):
        reward = self.compute_reward(self.observation) + self.noise_scale * self.rng.normal()
        return self.observation, float(reward), True, False, {}


@functools.cache
def train_agent(compute_reward, noise_scale, regularization=True):
    env = RegressionEnv(compute_reward, noise_scale)
    return qforest.ForestQ(env, seed=0, screening=False, regularization=regularization).learn(10_000)


def test_decay_lowers_the_error_and_the_forest_size_under_noise():
    policies = [train_agent(compute_linear_reward, 3, regularization).policy() for regularization in (True, False)]
    error, undecayed_error = (np.mean((policy.values(ROWS)[:, 0] - ROWS[:, 0]) ** 2) for policy in policies)
    assert error < undecayed_error / 2
    assert policies[0].forest.trees.sizes.sum() < policies[1].forest.trees.sizes.sum() / 2


def test_decay_vanishes_where_the_deep_trees_generalize():
    agent = train_agent(compute_curved_reward, 0)
    assert agent._state.q_function.regularization["log_rate"] < 1
    expected = compute_curved_reward(ROWS)
    assert np.mean((agent.policy().values(ROWS)[:, 0] - expected) ** 2) < 0.02 * expected.var()


class NoisySetPointEnv(RegressionEnv):
    """The best action is `x[0] / 2`. An error of 0.3 costs less than a tenth of the noise."""

    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def step(self, action):
        reward = -((action[0] - self.observation[0] / 2) ** 2) + self.rng.normal()
        return self.observation, reward, True, False, {}


def compute_set_point_regret(regularization):
    agent = qforest.ForestQ(NoisySetPointEnv(None, 1), seed=0, trees=8, regularization=regularization).learn(12_000)
    return np.mean((agent.policy().predict(ROWS) - ROWS[:, :1] / 2) ** 2)


def test_regularization_locates_a_continuous_optimum_under_noise():
    assert compute_set_point_regret(True) < min(0.03, compute_set_point_regret(False) / 2)
