"""An environment for condition-based maintenance of one machine, and its control-limit reference policy."""

import math
from types import MappingProxyType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from qforest._core.arrays import Floats


class MachineType(NamedTuple):
    name: str
    wear_rate: float  # the mean, in meters per week
    wear_limit: float  # the wear at which a breakdown has probability one half
    service_cost: float
    replace_cost: float
    breakdown_cost: float


HORIZON = 104
RUN, SERVICE, REPLACE = range(3)
# Neither the best threshold nor the best action is monotone in the type's code.
MACHINES = (
    MachineType("pump", 50e-6, 600e-6, 1_500.0, 5_000.0, 25_000.0),
    MachineType("press", 70e-6, 1000e-6, 4_000.0, 4_500.0, 40_000.0),
    MachineType("fan", 25e-6, 300e-6, 1_000.0, 3_500.0, 18_000.0),
)
SERVICE_WEAR_FACTOR = 0.3
WEAR_SHAPE = 2.0  # of the gamma-distributed weekly increment
HAZARD_SLOPE = 12.0
RUNNING_COST = 400.0  # for a week at the wear limit, and in proportion below it
READING_MEANS = np.array([293.0, 6e5, 1e-6, 50.0, 1e9])
READING_STDS = np.array([5.0, 4e4, 2e-7, 0.02, 2e8])

# By machine type, the wear threshold and the action at it. Found by grid search in steps of 2.5% of the wear limit.
REFERENCE_RULES = ((285e-6, SERVICE), (550e-6, REPLACE), (135e-6, SERVICE))


class Maintenance(gymnasium.Env[Floats, Any]):
    """A pump, a press or a fan, sampled at reset, whose wear accumulates.

    Each week the machine is left to run, serviced (which removes 70% of its wear) or replaced. Its wear then grows
    by a random amount, and the probability of a breakdown rises steeply near its type's limit. A breakdown has a
    cost, and resets the wear to 0.

    Observation: an unbounded Box, as from a plant's records: the wear in meters, the type's code, and five
    irrelevant readings whose sizes range from 1e-6 to 1e9.
    Action: run, service or replace.
    Reward: minus the week's cost.
    Episodes are truncated after 104 weeks, and never terminate.
    """

    feature_names = ("wear_m", "machine_type", "ambient_k", "line_pressure_pa", "dust_kg_m3", "grid_hz", "bytes_logged")
    category_levels = MappingProxyType({"machine_type": tuple(machine.name for machine in MACHINES)})
    action_names = ("run", "service", "replace")

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self.feature_names),), np.float64)
        self.action_space = spaces.Discrete(len(self.action_names))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self._week = 0
        self._type = int(rng.integers(len(MACHINES)))
        machine = MACHINES[self._type]
        self._wear = rng.uniform(0.0, 0.5 * machine.wear_limit)
        # Common random numbers: sampled at reset, so that they do not depend on the actions.
        self._wear_increments = rng.gamma(WEAR_SHAPE, machine.wear_rate / WEAR_SHAPE, HORIZON).tolist()
        self._breakdown_noise = rng.random(HORIZON).tolist()
        self._readings = rng.normal(READING_MEANS, READING_STDS, (HORIZON + 1, len(READING_MEANS)))
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        machine = MACHINES[self._type]
        if action == RUN:
            cost = 0.0
        elif action == SERVICE:
            cost, self._wear = machine.service_cost, self._wear * SERVICE_WEAR_FACTOR
        elif action == REPLACE:
            cost, self._wear = machine.replace_cost, 0.0
        else:
            raise ValueError(f"action must be 0, 1 or 2, got {action!r}")
        self._wear += self._wear_increments[self._week]
        wear_ratio = self._wear / machine.wear_limit
        cost += RUNNING_COST * wear_ratio
        is_broken = self._breakdown_noise[self._week] < 1.0 / (1.0 + math.exp(HAZARD_SLOPE * (1.0 - wear_ratio)))
        if is_broken:
            cost, self._wear = cost + machine.breakdown_cost, 0.0
        self._week += 1
        return self._get_observation(), -cost, False, self._week >= HORIZON, {"breakdown": is_broken}

    def _get_observation(self) -> Floats:
        observation = np.empty(len(self.feature_names))
        observation[0], observation[1], observation[2:] = self._wear, self._type, self._readings[self._week]
        return observation


def reference_policy(observation: Floats, info: object = None) -> int:
    """Return the action of the control-limit policy, which intervenes at a wear threshold for each machine type.

    Parameters
    ----------
    observation : ndarray
        An observation of `Maintenance`.
    info : object, optional
        Ignored.
    """
    threshold, action = REFERENCE_RULES[int(observation[1])]
    return action if observation[0] >= threshold else RUN
