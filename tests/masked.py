"""Environments that provide random action masks by any of the three conventions, and reject a masked action."""

import gymnasium
import numpy as np
from gymnasium import spaces

CONVENTIONS = "info", "method", "observation"


class RandomMaskEnv(gymnasium.Env):
    """Each step forbids one value of each action component. The reward is the sum of the components.

    An episode terminates with probability 0.2 in each step, with an all-zero mask, or is truncated after 4 steps.
    `action_masks` raises after the last step, which sb3-contrib permits.
    """

    feature_names = ("lot",)

    def __init__(self, convention="info", sizes=(3,), is_strict=True):
        self.convention, self.sizes, self.is_strict = convention, sizes, is_strict
        self.action_space = spaces.MultiDiscrete(sizes) if len(sizes) > 1 else spaces.Discrete(sizes[0])
        self.observation_space = spaces.Dict(lot=spaces.Discrete(2))
        if convention == "observation":
            self.observation_space["action_mask"] = spaces.Box(0, 1, (sum(sizes),), np.float32)
        if convention == "method":
            self.action_masks = self._get_flat_mask
        self.masks = [np.zeros(size, np.int8) for size in sizes]  # updated in place

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.has_ended = 0, False
        return self._sample_state(terminated=False)

    def step(self, action):
        assert all(mask[index] for mask, index in zip(self.masks, np.ravel(action), strict=True)), (
            "a masked action was taken"
        )
        self.step_count += 1
        terminated, truncated = self.np_random.random() < 0.2, self.step_count == 4
        self.has_ended = terminated or truncated
        observation, info = self._sample_state(terminated)
        return observation, float(np.sum(action)), terminated, truncated, info

    def _sample_state(self, terminated):
        for mask in self.masks:
            mask[:] = (np.arange(len(mask)) != self.np_random.integers(len(mask))) & (not terminated)
        observation = {"lot": int(self.np_random.integers(2))}
        if self.convention == "observation":
            observation["action_mask"] = np.concatenate(self.masks).astype(np.float32)
        info_mask = tuple(self.masks) if len(self.masks) > 1 else self.masks[0]
        return observation, {"action_mask": info_mask} if self.convention == "info" else {}

    def _get_flat_mask(self):
        assert not (self.has_ended and self.is_strict), "the episode has ended"
        return np.concatenate(self.masks).astype(bool).tolist()


class MixedActionEnv(gymnasium.Env):
    """A Dict action with a Discrete `mode`, a continuous `power` and two binary `valves`, in episodes of 3 steps.

    Each step forbids one mode and one state of the first valve. The mask is a dict, or else its concatenation if the
    convention is "method". With no convention, nothing is forbidden. The reward is highest for mode 2, a power of 21.3
    and valves [1, 0].
    """

    feature_names = ("power",)  # also the name of an action component

    def __init__(self, convention="info"):
        self.convention = convention
        self.action_space = spaces.Dict(
            mode=spaces.Discrete(3, start=1), power=spaces.Box(10, 30, (1,)), valves=spaces.MultiBinary(2)
        )
        self.observation_space = spaces.Dict(power=spaces.Box(0, 3, ()))
        if convention == "observation":
            mask_space = spaces.Dict(mode=spaces.MultiBinary(3), valves=spaces.MultiBinary((2, 2)))
            self.observation_space["action_mask"] = mask_space
        if convention == "method":
            self.action_masks = lambda: np.concat([mask.ravel() for mask in self.masks.values()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_state()

    def step(self, action):
        assert self.action_space.contains(action)
        mode, (power,), (first, second) = action["mode"], action["power"].tolist(), action["valves"].tolist()
        is_allowed = self.masks["mode"][mode - 1] and self.masks["valves"][0, first]
        assert is_allowed or self.convention is None, "a masked action was taken"
        self.step_count += 1
        observation, info = self._sample_state()
        return observation, (mode == 2) - abs(power - 21.3) + first - second, False, self.step_count == 3, info

    def _sample_state(self):
        mode, valve = self.np_random.integers([3, 2])
        self.masks = {"mode": np.int8(np.arange(3) != mode), "valves": np.int8([np.arange(2) != valve, [1, 1]])}
        observation, entry = {"power": np.array(self.step_count, np.float32)}, {"action_mask": self.masks}
        if self.convention == "observation":
            observation |= entry
        return observation, entry if self.convention == "info" else {}
