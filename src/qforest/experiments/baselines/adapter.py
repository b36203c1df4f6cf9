"""Present any supported environment to Stable-Baselines3 with a flat Box observation and a flat action."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from qforest._core.exceptions import QForestError
from qforest.experiments.baselines.action_heads import ActionHead
from qforest.experiments.baselines.base import Baseline
from qforest.spaces.introspection import describe_spaces
from qforest.training.env_calls import step_env
from qforest.training.evaluation.rollout import make_masked_decoder

_MAX_INPUTS = 4096


class FlatEnvAdapter(gymnasium.Env[NDArray[np.float32], Any]):
    """Reports each step to `baseline`. The library ignores masks, so a masked action becomes a random allowed one."""

    def __init__(self, baseline: Baseline[Any], head: ActionHead) -> None:
        self._baseline, self._head, self._is_one_hot = baseline, head, baseline.settings.one_hot
        self._original_space = baseline.env.observation_space
        self._observations, self._actions = describe_spaces(baseline.env)
        self._decode_action = make_masked_decoder(self._actions, baseline.seed)
        input_count = spaces.flatdim(self._original_space) if self._is_one_hot else len(self._observations.features)
        if input_count > _MAX_INPUTS:
            raise QForestError(
                f"{baseline.name} supports at most {_MAX_INPUTS:,} inputs, got {input_count:,}. Set one_hot=false."
            )
        self.observation_space = spaces.Box(-np.inf, np.inf, (input_count,))
        self.action_space = head.space

    def reset(self, **_: Any) -> tuple[NDArray[np.float32], dict[str, Any]]:
        observation, self._info = self._baseline.collector.start_episode()
        return self.encode_observation(observation), {}

    def step(self, action: Any) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        env_action = self._decode_action(self._head.encode_action(action), self._info)
        result = step_env(self._baseline.collector.env, env_action, self._baseline.steps + 1)
        self._baseline.observe(*result)
        observation, reward, terminated, truncated, self._info = result
        return self.encode_observation(observation), float(reward), bool(terminated), bool(truncated), {}

    def encode_observation(self, observation: Any) -> NDArray[np.float32]:
        """Validate an observation, and return the network's input."""
        features = self._observations.read_features(observation)
        if reason := self._observations.get_validation_error(features):
            raise QForestError(f"After step {self._baseline.steps:,}, {reason}.")
        return np.array(spaces.flatten(self._original_space, observation) if self._is_one_hot else features, np.float32)

    def select_greedy_action(self, outputs: NDArray[np.float32], info: Any) -> Any:
        """Return the best allowed action for the network's `outputs`, in the original action space."""
        return self._actions.decode_action(self._head.select_greedy_action(outputs, self._actions.read_mask(info)))
