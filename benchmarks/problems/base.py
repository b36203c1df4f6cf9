"""The base class of the benchmark suite's environments."""

import gymnasium
import numpy as np
from gymnasium import spaces


class BenchmarkEnv(gymnasium.Env):
    """A subclass defines `sample_initial_state` and `apply_action`, which update `state`, and a `reference_policy`.

    `sample_initial_state` draws all of an episode's noise, so that policies share common random numbers for a seed.
    """

    feature_count: int
    action_count: int
    horizon: int

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.feature_count,), np.float64)
        self.action_space = spaces.Discrete(self.action_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.sample_initial_state(self.np_random)
        return np.array(self.state, np.float64), {}

    def step(self, action):
        reward, terminated = self.apply_action(int(action))
        self.time += 1
        return np.array(self.state, np.float64), float(reward), bool(terminated), self.time >= self.horizon, {}
