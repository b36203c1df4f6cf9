"""Horizontal autoscaling of a web service."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

HORIZON, STEP_SECONDS, HISTORY_LENGTH = 288, 300, 6
MAX_INSTANCES, SERVICE_RATE, LATENCY_TARGET_SECONDS = 40, 100.0, 0.25
INSTANCE_COST, LATE_REQUEST_COST = 0.03, 1e-5  # dollars for an instance-step, and for a request
RULE_PARAMETERS = (0.734, 0.101, 3.14, 0.617)  # from rule_tuning.py


class Autoscaling(gymnasium.Env):
    """A fleet of up to 40 instances that serve 100 requests a second each, for one day in steps of 5 minutes.

    The load has peaks at midday and in the evening, a daily level, autoregressive noise, and about three flash crowds
    a day with Pareto sizes and exponential decay. An instance is billed from its launch and serves two steps later.
    Scale-in is immediate, and cancels the newest launches first. A serving instance fails with probability 0.002 a
    step. Each instance is an M/M/1 queue, which gives the fraction of requests that are slower than 250 ms.

    Observation: the hour, the counts of instances that are serving, ready in one step and ready in two, the last
    step's utilization and fraction of late requests, and the last 6 request rates per second, newest first.
    Action: Discrete(40), the desired instance count minus 1.
    Reward: minus $0.03 for each instance, and minus $0.01 for each thousand late requests.
    Episodes are truncated after 288 steps.
    """

    def __init__(self):
        high = np.array([24, *[MAX_INSTANCES] * 3, 1, 1, *[np.inf] * HISTORY_LENGTH])
        self.observation_space = spaces.Box(np.zeros(12), high, dtype=np.float64)
        self.action_space = spaces.Discrete(MAX_INSTANCES)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, size = self.np_random, HORIZON + HISTORY_LENGTH
        hours = (np.arange(size) - HISTORY_LENGTH) / 12 % 24
        profile = 300 + 1100 * np.exp(-(((hours - 12) / 4) ** 2)) + 1300 * np.exp(-(((hours - 20) / 2.2) ** 2))
        noise = np.convolve(rng.normal(0, 0.035, size + 39), 0.9 ** np.arange(40), "valid")
        crowd_sizes = (rng.random(size) < 3 / HORIZON) * 0.25 * (1 + rng.pareto(2.0, size))
        crowds = np.convolve(crowd_sizes, [0.4, 0.8, *0.85 ** np.arange(30)])[:size]
        self._loads = (rng.lognormal(0, 0.2) * profile * np.exp(noise) * (1 + crowds)).tolist()
        self._failure_draws = rng.random(HORIZON).tolist()
        self._serving_count = min(MAX_INSTANCES, math.ceil(self._loads[HISTORY_LENGTH - 1] / (0.6 * SERVICE_RATE)))
        self._time, self._warming_count, self._booting_count = 0, 0, 0
        return self._get_observation(0.6, 0.0), {}

    def step(self, action):
        desired_count = int(action) + 1
        serving_count = min(self._serving_count + self._warming_count, desired_count)
        self._warming_count = min(self._booting_count, desired_count - serving_count)
        self._booting_count = desired_count - serving_count - self._warming_count
        self._serving_count = serving_count - (self._failure_draws[self._time] < 0.002 * serving_count)
        load, capacity = self._loads[self._time + HISTORY_LENGTH], self._serving_count * SERVICE_RATE
        utilization = load / capacity if load < capacity else 1.0
        late_fraction = math.exp(-SERVICE_RATE * (1 - utilization) * LATENCY_TARGET_SECONDS)
        cost = INSTANCE_COST * desired_count + LATE_REQUEST_COST * late_fraction * load * STEP_SECONDS
        self._time += 1
        return self._get_observation(utilization, late_fraction), -cost, False, self._time >= HORIZON, {}

    def _get_observation(self, utilization, late_fraction):
        counts = self._serving_count, self._warming_count, self._booting_count
        loads = reversed(self._loads[self._time : self._time + HISTORY_LENGTH])
        return np.array([self._time / 12 % 24, *counts, utilization, late_fraction, *loads])

    @staticmethod
    def reference_policy(observation, info=None, parameters=RULE_PARAMETERS):
        """Track a target utilization, with a tolerance and scale-in stabilization, as the Kubernetes HPA does."""
        target_utilization, tolerance, window_length, spare_count = parameters
        values = observation.tolist()
        current_count, target_rate = sum(values[1:4]), target_utilization * SERVICE_RATE
        required_count = values[6] / target_rate + spare_count
        if abs(required_count - current_count) <= tolerance * current_count:
            required_count = current_count
        elif required_count < current_count:
            peak_load = max(values[6 : 6 + max(1, round(window_length))])
            required_count = min(current_count, peak_load / target_rate + spare_count)
        return min(max(math.ceil(required_count), 1), MAX_INSTANCES) - 1
