"""The reward shaping under which the paper trains its agents."""

from typing import Any

import gymnasium

from qforest.envs.loading import Env


class PaperRewards(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Treats truncation as termination, and gives a terminal step `failure_reward`, if that is set."""

    def __init__(self, env: Env, failure_reward: float | None = None) -> None:
        super().__init__(env)
        self.failure_reward = failure_reward

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        shaped_reward = self.failure_reward if terminated and self.failure_reward is not None else reward
        return observation, shaped_reward, terminated or truncated, False, info
