"""Weekly releases from a multipurpose reservoir."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

HORIZON = 156
CAPACITY, MAX_RELEASE, CHANNEL_CAPACITY, TURBINE_CAPACITY = 800.0, 120.0, 70.0, 35.0  # hm³, and hm³ a week
WEEKS = np.arange(HORIZON + 1) % 52
WET_SEASON = (0.5 + 0.5 * np.cos(2 * np.pi * (WEEKS - 16) / 52)).tolist()  # 1 in late January, 0 in late July
RULE_PARAMETERS = (447.0, 0.791, 0.0, 201.0, 0.605, 0.304)  # from rule_tuning.py


class Reservoir(gymnasium.Env):
    """A reservoir of 800 hm³ for water supply, flood control and hydropower, over three years from 1 October.

    Precipitation peaks in winter. It is log-normal, with an annual factor for droughts and autoregressive storms.
    Until week 26, 40% of it accumulates as snow, which melts from week 28. Demand peaks in summer, when evaporation
    also does. The release is chosen before the week's inflow is known. Water above the capacity spills.

    Observation: `storage`, `snowpack`, last week's `inflow` and this week's `demand` in hm³, and `week` of the year.
    Action: a Box with the release, from 0 to 120 hm³. It is limited to the available water.
    Reward: 0.05 for each hm³ through the turbines (at most 35) at full head, minus 20 × the squared fraction of
    demand that is unmet, minus 0.005 × the squared outflow above the channel capacity of 70 hm³.
    Episodes are truncated after 156 weeks.
    """

    feature_names = ("storage", "snowpack", "inflow", "demand", "week")

    def __init__(self):
        limits = zip(self.feature_names, (CAPACITY, np.inf, np.inf, np.inf, 51), strict=True)
        self.observation_space = spaces.Dict([(name, spaces.Box(0, high, (1,), np.float64)) for name, high in limits])
        self.action_space = spaces.Box(0, MAX_RELEASE, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, wet_season = self.np_random, np.array(WET_SEASON)
        storms = np.convolve(rng.normal(0, 0.6, HORIZON + 10), 0.5 ** np.arange(10), "valid")
        annual_factors = rng.lognormal(0, 0.35, 4).repeat(52)[: HORIZON + 1]
        self._precipitation = ((3 + 34 * wet_season) * annual_factors * np.exp(storms)).tolist()
        self._demands = ((30 - 18 * wet_season) * rng.lognormal(0, 0.07, HORIZON + 1)).tolist()
        self._time, self._storage, self._snowpack, self._inflow = 0, float(rng.uniform(200, 550)), 0.0, 10.0
        return self._get_observation(), {}

    def step(self, action):
        time, week = self._time, self._time % 52
        snowfall = 0.4 * self._precipitation[time] if week < 26 else 0.0
        snowmelt = self._snowpack * min(1.0, max(0.0, 0.04 * (week - 27)))
        self._snowpack += snowfall - snowmelt
        self._inflow = self._precipitation[time] - snowfall + snowmelt
        available = self._storage * (0.997 + 0.003 * WET_SEASON[time]) + self._inflow
        release = min(max(float(action[0]), 0.0), MAX_RELEASE, available)
        self._storage = min(available - release, CAPACITY)
        outflow = available - self._storage
        revenue = 0.05 * min(outflow, TURBINE_CAPACITY) * math.cbrt(self._storage / CAPACITY)
        shortage_cost = 20 * max(0.0, 1 - outflow / self._demands[time]) ** 2
        flood_cost = 0.005 * max(0.0, outflow - CHANNEL_CAPACITY) ** 2
        self._time += 1
        return self._get_observation(), revenue - shortage_cost - flood_cost, False, self._time >= HORIZON, {}

    def _get_observation(self):
        values = np.array((self._storage, self._snowpack, self._inflow, self._demands[self._time], self._time % 52))
        return dict(zip(self.feature_names, values[:, None], strict=True))

    @staticmethod
    def reference_policy(observation, info=None, parameters=RULE_PARAMETERS):
        """Follow a seasonal flood-control rule curve, with linear hedging in droughts (Draper and Lund, 2004)."""
        hedging_storage, min_supply_fraction, base_space, winter_space, snow_weight, drawdown_rate = parameters
        storage, snowpack, _, demand, week = (observation[name].item() for name in Reservoir.feature_names)
        supply = demand * min(1.0, min_supply_fraction + (1 - min_supply_fraction) * storage / hedging_storage)
        rule_curve = CAPACITY - base_space - winter_space * WET_SEASON[int(week)] - snow_weight * snowpack
        release = supply + max(0.0, drawdown_rate * (storage - rule_curve))
        return np.array([min(max(release, 0.0), CHANNEL_CAPACITY)], np.float32)
