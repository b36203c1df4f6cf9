"""An environment for admission control of a server pool (Sutton and Barto, example 10.2), and its optimal policy."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qforest._core.arrays import Ints

HORIZON = 200
SERVER_COUNT = 10
FINISH_PROBABILITY = 0.06  # for each busy server, in each step
PAYMENTS = (1, 2, 4, 8)
REJECT, ACCEPT = range(2)
MIN_FREE_SERVERS = (SERVER_COUNT + 1, 4, 1, 1)  # by priority. These thresholds maximize the average reward


class Admission(gymnasium.Env[Ints, Any]):
    """Ten servers, and one customer a step, whose priority is equally likely to be 0, 1, 2 or 3.

    An accepted customer takes a free server, if there is one. Each busy server then finishes with probability 0.06.

    Observation: the number of free servers, and the customer's priority.
    Action: reject or accept.
    Reward: 1, 2, 4 or 8, by priority, for a customer who gets a server.
    Episodes start with every server busy, are truncated after 200 steps, and never terminate.
    """

    feature_names = ("free_servers", "priority")
    action_names = ("reject", "accept")

    def __init__(self) -> None:
        self.observation_space = spaces.MultiDiscrete([SERVER_COUNT + 1, len(PAYMENTS)])
        self.action_space = spaces.Discrete(len(self.action_names))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Ints, dict[str, Any]]:
        super().reset(seed=seed)
        self._step_count = self._free_count = 0
        # Common random numbers: sampled at reset, so that they do not depend on the actions.
        self._priorities = self.np_random.integers(len(PAYMENTS), size=HORIZON + 1).tolist()
        self._has_finished = (self.np_random.random((HORIZON, SERVER_COUNT)) < FINISH_PROBABILITY).tolist()
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Ints, float, bool, bool, dict[str, Any]]:
        if action not in (REJECT, ACCEPT):
            raise ValueError(f"action must be 0 or 1, got {action!r}")
        is_served = bool(action == ACCEPT and self._free_count)
        payment = float(is_served * PAYMENTS[self._priorities[self._step_count]])
        self._free_count -= is_served
        self._free_count += sum(self._has_finished[self._step_count][self._free_count :])
        self._step_count += 1
        return self._get_observation(), payment, False, self._step_count >= HORIZON, {}

    def _get_observation(self) -> Ints:
        return np.array([self._free_count, self._priorities[self._step_count]])


def reference_policy(observation: Ints, info: object = None) -> int:
    """Return the action of the optimal threshold policy, which reserves the last servers for high priorities.

    Parameters
    ----------
    observation : ndarray
        An observation of `Admission`.
    info : object, optional
        Ignored.
    """
    return int(observation[0] >= MIN_FREE_SERVERS[observation[1]])
