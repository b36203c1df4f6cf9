"""An environment for dispatching jobs to parallel machines, and its earliest-completion-time reference policy."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qforest._core.exceptions import validate_count
from qforest.envs.arguments import validate_positive
from qforest.spaces.actions import MASK_KEY

HORIZON = 200
FAMILY_COUNT = 3
SETUP_TIME = 0.6
ELIGIBILITY_PROBABILITY = 0.75
MACHINE_ATTRIBUTES = ("backlog", "speed", "needs_setup")

Observation = dict[str, Any]


class Dispatch(gymnasium.Env[Observation, Any]):
    """Parallel machines whose speeds are sampled at reset, uniformly from 0.5 to 1.5, and a Poisson stream of jobs.

    A job has a gamma-distributed size with mean 1, and belongs to one of three families. It adds size / speed to its
    machine's backlog, and a setup time of 0.6 if that machine's previous job was of another family. One random
    machine is eligible for the job, and each of the others is eligible with probability 0.75.

    Observation: `job_size`, and `machines`, which has a row for each action: backlog, speed and needs_setup.
    Action: the machine, among those that `info["action_mask"]` allows.
    Reward: minus the job's flow time, which is the machine's backlog with the job included.
    Episodes are truncated after 200 jobs, and never terminate.

    Parameters
    ----------
    machine_count : int, default=8
        The number of machines.
    load : float, default=0.7
        The arrival rate of work as a fraction of the machines' total speed, without setup times.
    """

    def __init__(self, machine_count: int = 8, load: float = 0.7) -> None:
        self.machine_count = validate_count("machine_count", machine_count, 1)
        self.load = validate_positive("load", load)
        machines = range(self.machine_count)
        self.feature_names = ("job_size", *(f"{name}[{index}]" for index in machines for name in MACHINE_ATTRIBUTES))
        self.action_names = tuple(f"machine {index}" for index in machines)
        self.observation_space = spaces.Dict(
            job_size=spaces.Box(0, np.inf, (1,), np.float32),
            machines=spaces.Box(0, np.inf, (self.machine_count, len(MACHINE_ATTRIBUTES)), np.float32),
        )
        self.action_space = spaces.Discrete(self.machine_count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._job_count = 0
        self._speeds = self.np_random.uniform(0.5, 1.5, self.machine_count)
        self._backlogs = np.zeros(self.machine_count)
        self._last_families = self.np_random.integers(FAMILY_COUNT, size=self.machine_count)
        return self._sample_job()

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not (0 <= action < self.machine_count and self._is_eligible[action]):
            raise ValueError(f"action must be in {np.flatnonzero(self._is_eligible).tolist()}, got {action!r}")
        setup_time = SETUP_TIME * (self._last_families[action] != self._family)
        self._backlogs[action] += self._job_size / self._speeds[action] + setup_time
        self._last_families[action] = self._family
        flow_time = float(self._backlogs[action])
        interarrival_time = self.np_random.exponential(1 / (self.load * self._speeds.sum()))
        self._backlogs = np.maximum(self._backlogs - interarrival_time, 0)
        self._job_count += 1
        observation, info = self._sample_job()
        return observation, -flow_time, False, self._job_count >= HORIZON, info

    def _sample_job(self) -> tuple[Observation, dict[str, Any]]:
        """Sample the next job, and return the observation and the info that describe it."""
        rng = self.np_random
        self._job_size, self._family = rng.gamma(2, 0.5), rng.integers(FAMILY_COUNT)
        self._is_eligible = rng.random(self.machine_count) < ELIGIBILITY_PROBABILITY
        self._is_eligible[rng.integers(self.machine_count)] = True
        machines = np.column_stack([self._backlogs, self._speeds, self._last_families != self._family])
        observation = {"job_size": np.array([self._job_size], np.float32), "machines": machines.astype(np.float32)}
        return observation, {MASK_KEY: self._is_eligible.astype(np.int8)}


def reference_policy(observation: Observation, info: Mapping[str, Any]) -> int:
    """Return the eligible machine that would complete the job first.

    Parameters
    ----------
    observation : dict
        An observation of `Dispatch`.
    info : dict
        The info of the same step, which holds the action mask.
    """
    backlogs, speeds, needs_setup = observation["machines"].T
    completion_times = backlogs + observation["job_size"][0] / speeds + SETUP_TIME * needs_setup
    return int(np.argmin(np.where(info[MASK_KEY], completion_times, np.inf)))
