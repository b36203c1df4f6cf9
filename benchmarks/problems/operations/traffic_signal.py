"""Phase selection at a signalized intersection."""

import gymnasium
import numpy as np
from gymnasium import spaces

HORIZON, STEP_SECONDS = 360, 5
MIN_GREEN_SECONDS, MAX_GREEN_SECONDS = 10, 60
# Phase p serves movements 2p and 2p + 1. The phases are main left, main through, side left and side through.
PEAK_ARRIVALS = np.array([0.25, 0.2, 1.5, 1.2, 0.2, 0.15, 0.55, 0.45])  # vehicles a step
SATURATION_FLOWS = (2.25, 5.0, 2.25, 2.5)  # vehicles a step for each movement of a phase
MAX_QUEUES = (15.0, 15.0, 80.0, 80.0, 15.0, 15.0, 40.0, 40.0)
RULE_PARAMETERS = (2.19, 3.64, 2.44, 0.762, 3.51, 38.4)  # from rule_tuning.py


class TrafficSignal(gymnasium.Env):
    """A four-phase intersection with protected left turns, during the 30 minutes around a peak, in steps of 5 s.

    Arrivals are Poisson, at rates that vary by episode and rise by half towards the peak. Main-street through traffic
    arrives in platoons from upstream signals with a cycle of 90 s. Queues discharge at the saturation flow on green.
    A phase change loses 4 s of its first step. A phase lasts from 10 to 60 s.

    Observation: 8 queue lengths, 8 counts of vehicles that arrive within 5 s, the phase, its seconds so far, and the
    minutes since the start.
    Action: Discrete(4), the phase to serve. `info["action_mask"]` marks those that the duration limits permit. For a
    masked action the controller holds the phase before its minimum, and advances to the next one at its maximum.
    Reward: minus the delay in vehicle-minutes, and minus 3 for each vehicle that a full lane diverts.
    Episodes are truncated after 360 steps.
    """

    def __init__(self):
        high = np.array([*MAX_QUEUES, *[np.inf] * 8, 3, MAX_GREEN_SECONDS, 30])
        self.observation_space = spaces.Box(np.zeros(19), high, dtype=np.float64)
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, times = self.np_random, np.arange(HORIZON + 1)[:, None]
        rates = PEAK_ARRIVALS * rng.uniform(0.8, 1.2, 8) * (2 + np.sin(np.pi * times / HORIZON)) / 3
        rates[:, 2:4] *= 1 + 0.7 * np.sin(2 * np.pi * (times / 18 + rng.random(2)))
        self._arrivals = rng.poisson(rates).astype(float).tolist()
        self._queues = rng.poisson(4 * PEAK_ARRIVALS).astype(float).tolist()
        self._time, self._phase, self._phase_seconds = 0, 1, MIN_GREEN_SECONDS
        return self._get_observation(), self._get_info()

    def step(self, action):
        phase = self._phase if self._phase_seconds < MIN_GREEN_SECONDS else int(action)
        if phase == self._phase and self._phase_seconds >= MAX_GREEN_SECONDS:
            phase = (phase + 1) % 4
        discharge = SATURATION_FLOWS[phase]
        if phase != self._phase:
            self._phase, self._phase_seconds, discharge = phase, 0, 0.2 * discharge
        queues, diverted_count = self._queues, 0.0
        for index, arrival_count in enumerate(self._arrivals[self._time]):
            queue = queues[index] + arrival_count
            if index // 2 == phase:
                queue = max(0.0, queue - discharge)
            if queue > MAX_QUEUES[index]:
                diverted_count += queue - MAX_QUEUES[index]
                queue = MAX_QUEUES[index]
            queues[index] = queue
        self._time += 1
        self._phase_seconds += STEP_SECONDS
        reward = -sum(queues) * STEP_SECONDS / 60 - 3 * diverted_count
        return self._get_observation(), reward, False, self._time >= HORIZON, self._get_info()

    def _get_observation(self):
        minutes = self._time * STEP_SECONDS / 60
        return np.array([*self._queues, *self._arrivals[self._time], self._phase, self._phase_seconds, minutes])

    def _get_info(self):
        action_mask = [self._phase_seconds >= MIN_GREEN_SECONDS] * 4
        action_mask[self._phase] = self._phase_seconds < MAX_GREEN_SECONDS
        return {"action_mask": np.array(action_mask, np.int8)}

    @staticmethod
    def reference_policy(observation, info=None, parameters=RULE_PARAMETERS):
        """Apply fully actuated control: gap-out, max-out and phase skipping (Signal Timing Manual, NCHRP 812)."""
        left_gap, main_gap, side_gap, approach_weight, min_call, max_minor_seconds = parameters
        values = observation.tolist()
        phase, seconds = int(values[16]), values[17]
        calls = [values[i] + values[i + 1] + approach_weight * (values[i + 8] + values[i + 9]) for i in (0, 2, 4, 6)]
        is_maxed_out = seconds >= (MAX_GREEN_SECONDS if phase == 1 else min(max_minor_seconds, MAX_GREEN_SECONDS))
        is_gapped_out = calls[phase] < (left_gap, main_gap, left_gap, side_gap)[phase]
        if seconds < MIN_GREEN_SECONDS or not (is_maxed_out or is_gapped_out):
            return phase
        for offset in (1, 2, 3):
            if calls[(phase + offset) % 4] >= min_call:
                return (phase + offset) % 4
        return (phase + 1) % 4 if is_maxed_out else phase
