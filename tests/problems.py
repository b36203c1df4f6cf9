"""Small environments whose optimal policy or values are known in closed form."""

import collections
import copy

import gymnasium
import numpy as np
from gymnasium import spaces

# By the space's repr, then by seed. Tests repeat both, and seeding and sampling a space cost more than a training step.
_OBSERVATION_CACHE = collections.defaultdict(dict)


class ContextualBanditEnv(gymnasium.Env):
    """One-step episodes: the reward is 1 for `get_optimal_action(observation)`, and 0 for any other action."""

    def __init__(self, observation_space, action_space, get_optimal_action):
        self.observation_space, self.action_space = observation_space, action_space
        self.get_optimal_action, self.space_key = get_optimal_action, repr(observation_space)

    def reset(self, *, seed=None, options=None):
        observations = _OBSERVATION_CACHE[self.space_key]
        if seed is None or seed not in observations:
            self.observation_space.seed(seed)
            observations[seed] = self.observation_space.sample()
        self.observation = copy.copy(observations[seed])
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        is_optimal = np.array_equal(action, self.get_optimal_action(self.observation))
        return self.observation, float(is_optimal), True, False, {}


class MatchingEnv(gymnasium.Env):
    """A one-step episode with a reward of `reward` if the action equals the random observation."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, reward=1):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = int(self.np_random.integers(2))
        return self.target, {}

    def step(self, action):
        return self.target, self.reward * float(action == self.target), True, False, {}


class Corridor(gymnasium.Env):
    """A random walk on [0, 1] and an irrelevant feature. The reward is the position, and a negative one terminates."""

    feature_names = ("position", "draught")

    def __init__(self, horizon=20, scale=1.0, shift=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(2)
        self.horizon, self.scale, self.shift, self.total_steps = horizon, np.array(scale), np.array(shift), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.np_random.uniform(0.2, 0.8), 0
        return self.get_observation(), {}

    def step(self, action):
        assert self.time < self.horizon, "stepped after the end of the episode"
        self.position = min(self.position + 0.1 * (2 * action - 1) + self.np_random.normal(0, 0.05), 1.0)
        self.time, self.total_steps = self.time + 1, self.total_steps + 1
        return self.get_observation(), self.position, self.position < 0, self.time == self.horizon, {}

    def get_observation(self):
        return np.array([self.position, self.np_random.random()]) * self.scale + self.shift


class FaultInjectionEnv(Corridor):
    """At step `fault_step` of the run, `step` returns `inject_fault(*result)`. By default that raises."""

    def __init__(self, fault_step=700, inject_fault=lambda *result: 1 / 0):
        super().__init__()
        self.fault_step, self.inject_fault = fault_step, inject_fault

    def step(self, action):
        result = super().step(action)
        return self.inject_fault(*result) if self.total_steps == self.fault_step else result


class SingleStateEnv(gymnasium.Env):
    """Each action has a fixed reward, and every step returns the given `terminated` and `truncated`."""

    def __init__(self, rewards=(1.0, 1.0), terminated=False, truncated=False):
        self.observation_space, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(len(rewards))
        self.rewards, self.end_flags = rewards, (terminated, truncated)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.rewards[action], *self.end_flags, {}


class ActionRewardEnv(gymnasium.Env):
    """One-step episodes with a constant observation and the reward `get_reward(action)`. `actions` records them."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, get_reward=lambda action: 0):
        self.action_space, self.get_reward, self.actions = action_space, get_reward, []

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        return 0, float(self.get_reward(action)), True, False, {}


class OptimalStoppingEnv(gymnasium.Env):
    """Action 0 sells for (1 + growth) ** age and terminates, action 1 waits, and action 2 does nothing."""

    def __init__(self, max_age, growth, is_discrete=True, action_count=2):
        self.max_age, self.growth, self.is_discrete = max_age, growth, is_discrete
        self.observation_space = spaces.Discrete(max_age + 1) if is_discrete else spaces.Box(0, max_age, (1,))
        self.action_space = spaces.Discrete(action_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.get_observation(), {}

    def step(self, action):
        is_sold = action == 0 or self.age == self.max_age
        self.age += action == 1 and not is_sold
        return self.get_observation(), is_sold * (1 + self.growth) ** self.age, is_sold, False, {}

    def get_observation(self):
        return self.age if self.is_discrete else np.float32([self.age])


class AliasedMaskEnv(gymnasium.Env):
    """Two states with one observation. Action 1 has reward 10 and is allowed only in the first. Action 0 has 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_first = True
        return 0, {"action_mask": np.array([1, 1], np.int8)}

    def step(self, action):
        assert self.is_first or action == 0, "a forbidden action was taken"
        terminated, self.is_first = not self.is_first, False
        return 0, 10.0 if action else 1.0, terminated, False, {"action_mask": np.array([1, 0], np.int8)}


SPECIAL_CHARACTER_NAMES = (
    'say "a" \'b\' """ \\',
    "*/ /* ??/",
    "<script>alert(1)</script>",
    "two\nlines $\\x$ é",
    "=1+1 {{ 7 }}",
)


class EdgeCaseEnv(gymnasium.Env):
    """Combines a Dict observation, `start` offsets, a category, action masks, and names that need escaping."""

    feature_names = SPECIAL_CHARACTER_NAMES[:4]
    action_names = SPECIAL_CHARACTER_NAMES[2:]

    def __init__(self, continuous=True):
        sizes = spaces.Box(1e6, 1e6 + 9, (2,), np.float64) if continuous else spaces.MultiDiscrete([9, 9], start=[5, 5])
        self.observation_space = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.Discrete(7, start=10), c=sizes)
        self.action_space = spaces.Discrete(3, start=-2)
        self.category_levels = {SPECIAL_CHARACTER_NAMES[0]: SPECIAL_CHARACTER_NAMES[1:4]}
        self.size_space = sizes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.sample_state()

    def step(self, action):
        assert self.mask[action + 2], "a forbidden action was taken"
        kind, count, (first, second) = self.state
        reward, self.time = [first + second - 9, count - 3, 3 * kind - 3][action + 2], self.time + 1
        observation, info = self.sample_state()
        return observation, float(reward), self.time == 10, False, info

    def sample_state(self):
        kind, count, masked_action, *sizes = self.np_random.random(5) * [3, 7, 6, 9, 9]
        self.state, self.mask = (int(kind), int(count), sizes), (np.arange(3) != int(masked_action)).astype(np.int8)
        sizes = self.size_space.low + sizes if isinstance(self.size_space, spaces.Box) else np.array(sizes, int) + 5
        return {"a": int(kind) - 1, "b": int(count) + 10, "c": sizes}, {"action_mask": self.mask}
