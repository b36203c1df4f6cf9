"""A discrete-event simulation of a call center on SimPy, and its square-root staffing reference policy."""

import math
from collections import deque
from collections.abc import Generator
from typing import Any

import gymnasium
import numpy as np
import simpy
from gymnasium import spaces
from numpy.typing import NDArray

from qforest.envs.arguments import validate_positive

HORIZON = 24
STEP_MINUTES = 30
MIN_AGENT_COUNT, MAX_AGENT_COUNT = 6, 30
MEAN_HANDLE_MINUTES = 4.0
MAX_WAIT_MINUTES = 1 / 3  # a call that waits longer is late

Observation = NDArray[np.float32]


class Staffing(gymnasium.Env[Observation, Any]):
    """A call center that sets its number of agents for each half hour. A step takes about a millisecond.

    Calls arrive at 2 to 4.5 per minute, with a peak at midday, times a factor from 0.8 to 1.2 that is sampled at reset.
    Handling times are exponential with a mean of 4 minutes. Calls are answered in order, and are never abandoned.

    Observation: the index of the `interval`, its `forecast_rate` in calls per minute, and the `calls_in_system`.
    Action: the number of agents, from 6 to 30. An agent who is no longer scheduled finishes the current call.
    Reward: minus the number of agents, and minus `late_call_cost` for each call that waits over 20 seconds.
    Episodes terminate after 24 intervals.
    `info["service_level"]` is the fraction of the episode's calls so far that were not late.

    Parameters
    ----------
    late_call_cost : float, default=0.2
        The cost of one late call, in agent half-hours.
    """

    feature_names = ("interval", "forecast_rate", "calls_in_system")

    def __init__(self, late_call_cost: float = 0.2) -> None:
        self.late_call_cost = validate_positive("late_call_cost", late_call_cost)
        self.observation_space = spaces.Box(0, np.inf, (3,), np.float32)
        self.action_space = spaces.Discrete(MAX_AGENT_COUNT - MIN_AGENT_COUNT + 1, start=MIN_AGENT_COUNT)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._simulation, self._queue = simpy.Environment(), deque[simpy.Event]()
        self._interval = self._busy_count = self._agent_count = self._call_count = self._late_count = 0
        self._day_factor = self.np_random.uniform(0.8, 1.2)
        self._simulation.process(self._generate_calls())
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not MIN_AGENT_COUNT <= action <= MAX_AGENT_COUNT:
            raise ValueError(f"action must be in [{MIN_AGENT_COUNT}, {MAX_AGENT_COUNT}], got {action!r}")
        self._agent_count, previous_late_count = int(action), self._late_count
        self._assign_agents()
        self._simulation.run(until=self._simulation.now + STEP_MINUTES)
        self._interval += 1
        cost = self._agent_count + self.late_call_cost * (self._late_count - previous_late_count)
        info = {"service_level": 1 - self._late_count / max(self._call_count, 1)}
        return self._get_observation(), -cost, self._interval >= HORIZON, False, info

    def _generate_calls(self) -> Generator[simpy.Event, Any]:
        while True:
            yield self._simulation.timeout(self.np_random.exponential(1 / self._compute_arrival_rate()))
            self._call_count += 1
            self._simulation.process(self._handle_call(self.np_random.exponential(MEAN_HANDLE_MINUTES)))

    def _handle_call(self, minutes: float) -> Generator[simpy.Event, Any]:
        self._queue.append(answered := self._simulation.event())
        self._assign_agents()
        if answered not in (yield answered | self._simulation.timeout(MAX_WAIT_MINUTES)):
            self._late_count += 1
            yield answered
        yield self._simulation.timeout(minutes)
        self._busy_count -= 1
        self._assign_agents()

    def _assign_agents(self) -> None:
        while self._queue and self._busy_count < self._agent_count:
            self._busy_count += 1
            self._queue.popleft().succeed()

    def _compute_arrival_rate(self) -> float:
        """Return the calls per minute in the current interval."""
        return self._day_factor * (2.0 + 2.5 * math.sin(math.pi * min(self._interval, HORIZON - 1) / (HORIZON - 1)))

    def _get_observation(self) -> Observation:
        return np.array([self._interval, self._compute_arrival_rate(), self._busy_count + len(self._queue)], np.float32)


def reference_policy(observation: Observation, info: object = None) -> int:
    """Return the agent count of square-root staffing: the offered load plus its square root, rounded up.

    Parameters
    ----------
    observation : numpy.ndarray
        An observation of `Staffing`.
    info : object, optional
        Ignored.
    """
    offered_load = float(observation[1]) * MEAN_HANDLE_MINUTES
    return min(max(math.ceil(offered_load + math.sqrt(offered_load)), MIN_AGENT_COUNT), MAX_AGENT_COUNT)
