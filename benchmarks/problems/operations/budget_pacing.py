"""Bidding for advertising impressions under a weekly budget."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

HORIZON, MAX_BID = 168, 25.0
# For display, social and video: thousands of auctions an hour, and dollars for a thousand impressions.
MEAN_VOLUMES, MEAN_PRICES, MEAN_VALUES = np.array([30, 12, 5]), np.array([3, 7, 12]), np.array([6, 13, 20])
HOURS = np.arange(HORIZON + 1)
TRAFFIC = (1 + 0.7 * np.cos(2 * np.pi * (HOURS - 17) / 24)) * np.where(HOURS < 120, 1.0, 1.25)
# An hour's fraction of the forecast traffic from that hour to the end of the week.
PACING_FRACTIONS = (TRAFFIC[:-1] / np.cumsum(TRAFFIC[-2::-1])[::-1]).tolist()
RULE_PARAMETERS = (0.353, 0.0, 0.765, 0.859)  # from rule_tuning.py


class BudgetPacing(gymnasium.Env):
    """A campaign spends $6,000 to $14,000 in a week of second-price auctions on three channels, with hourly bids.

    Traffic has daily and weekly cycles. The highest competing bid is exponential, with a mean that has a weekly level,
    a peak in office hours, autoregressive noise and heavy-tailed surges. The predicted value of an impression drifts
    and peaks in the evening. The realized value is the prediction times gamma noise. Unspent budget expires.

    Observation: the hours left, the hour of the day and the budget left; the last hour's spend, its planned spend in
    proportion to forecast traffic, and its ratio of bids to values; and for each channel the predicted value, the
    last win rate and the last mean competing bid. Prices and values are in dollars for a thousand impressions.
    Action: a Box with the three channels' bids, from 0 to 25.
    Reward: the realized value of the impressions won, in dollars.
    Episodes terminate when the budget is spent, or after 168 hours.
    """

    def __init__(self):
        high = np.array([HORIZON, 23, 14_000, *[np.inf] * 6, 1, 1, 1, *[np.inf] * 3])
        self.observation_space = spaces.Box(np.zeros(15), high, dtype=np.float64)
        self.action_space = spaces.Box(0, MAX_BID, (3,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, shape, angles = self.np_random, (HORIZON + 1, 3), 2 * np.pi * HOURS[:, None] / 24
        innovations, kernel = rng.normal(0, 0.08, (6, HORIZON + 50)), 0.93 ** np.arange(50)
        drifts = np.exp([np.convolve(row, kernel, "valid") for row in innovations]).T * rng.lognormal(0, 0.2, 6)
        surge_sizes = (rng.random(HORIZON + 1) < 0.015) * 0.4 * (1 + rng.pareto(2.5, HORIZON + 1))
        surges = 1 + np.convolve(surge_sizes, np.ones(8))[: HORIZON + 1, None]
        self._prices = (MEAN_PRICES * drifts[:, :3] * surges * (1 + 0.2 * np.cos(angles - 13 * np.pi / 12))).tolist()
        self._values = (MEAN_VALUES * drifts[:, 3:] * (1 + 0.3 * np.cos(angles - 20 * np.pi / 12))).tolist()
        self._volumes = (MEAN_VOLUMES * TRAFFIC[:, None] * rng.lognormal(0, 0.2, shape)).tolist()
        self._value_factors = rng.gamma(5, 0.2, shape).tolist()
        self._time, self._budget = 0, float(rng.uniform(6_000, 14_000))
        return self._get_observation(0.0, 0.0, 0.0, [0.0] * 3, MEAN_PRICES), {}

    def step(self, action):
        time, spend, reward, bid_sum, win_rates = self._time, 0.0, 0.0, 0.0, []
        prices, values, volumes = self._prices[time], self._values[time], self._volumes[time]
        for index, bid in enumerate(np.asarray(action).tolist()):
            bid = 0.0 if bid < 0 else MAX_BID if bid > MAX_BID else bid
            win_rate = -math.expm1(-bid / prices[index])
            spend += volumes[index] * (prices[index] * win_rate - bid * (1 - win_rate))  # E[price; price < bid]
            reward += volumes[index] * win_rate * values[index] * self._value_factors[time][index]
            bid_sum += bid
            win_rates.append(win_rate)
        spend = max(spend, 0.0)  # rounding can make it negative at bids near 0
        if spend > self._budget:
            reward, spend = reward * self._budget / spend, self._budget
        planned_spend = self._budget * PACING_FRACTIONS[time]
        self._budget -= spend
        self._time += 1
        observation = self._get_observation(spend, planned_spend, bid_sum / sum(values), win_rates, prices)
        return observation, reward, self._budget <= 0 or self._time >= HORIZON, False, {}

    def _get_observation(self, spend, planned_spend, multiplier, win_rates, prices):
        campaign = HORIZON - self._time, self._time % 24, self._budget, spend, planned_spend, multiplier
        return np.array((*campaign, *self._values[self._time], *win_rates, *prices))

    @staticmethod
    def reference_policy(observation, info=None, parameters=RULE_PARAMETERS):
        """Bid the value times a multiplier that feedback on spend adjusts: adaptive pacing (Balseiro and Gur, 2019)."""
        initial_multiplier, base_gain, final_gain, budget_exponent = parameters
        hours_left, _, budget, spend, planned_spend, multiplier, *values = observation[:9].tolist()
        if hours_left == HORIZON:
            multiplier = initial_multiplier * (budget / 10_000) ** budget_exponent
        else:
            gain = base_gain + final_gain / math.sqrt(max(hours_left, 1))
            multiplier *= math.exp(gain * max(1 - spend / planned_spend, -2.0))
        return np.array([min(max(multiplier * value, 0.0), MAX_BID) for value in values], np.float32)
