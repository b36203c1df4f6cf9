"""An environment for dynamic pricing of a fixed stock (Gallego and van Ryzin, 1994), and its optimal policy."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qforest._core.arrays import Ints

HORIZON = 50
INITIAL_STOCK = 15
PRICES = np.arange(1, 31)
SALE_PROBABILITIES = np.exp(-((PRICES / 14) ** 2))


class Pricing(gymnasium.Env[Ints, Any]):
    """Fifteen units to sell in fifty days. Those that are left are worth nothing.

    One customer comes each day, and buys a unit with probability exp(−(price / 14)²).

    Observation: the units left and the days left.
    Action: the day's price, from 1 to 30.
    Reward: the price, if the customer buys.
    Episodes terminate when the stock or the season runs out.
    """

    feature_names = ("units_left", "days_left")

    def __init__(self) -> None:
        self.observation_space = spaces.MultiDiscrete([INITIAL_STOCK + 1, HORIZON + 1])
        self.action_space = spaces.Discrete(len(PRICES), start=1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Ints, dict[str, Any]]:
        super().reset(seed=seed)
        self._units, self._days = INITIAL_STOCK, HORIZON
        # Common random numbers: sampled at reset, so that they do not depend on the actions.
        self._reservation_prices = (14 * self.np_random.weibull(2, HORIZON)).tolist()
        return np.array([self._units, self._days]), {}

    def step(self, action: int) -> tuple[Ints, float, bool, bool, dict[str, Any]]:
        if int(action) not in range(1, len(PRICES) + 1):
            raise ValueError(f"action must be an integer in [1, {len(PRICES)}], got {action!r}")
        self._days -= 1
        sold = int(action) <= self._reservation_prices[self._days]
        self._units -= sold
        return np.array([self._units, self._days]), float(sold * action), not (self._units and self._days), False, {}


def reference_policy(observation: Ints, info: object = None) -> int:
    """Return the optimal price, which maximizes the expected revenue of the remaining days.

    Parameters
    ----------
    observation : ndarray
        An observation of `Pricing`.
    info : object, optional
        Ignored.
    """
    return int(_compute_optimal_prices()[observation[0], observation[1]])


@functools.cache
def _compute_optimal_prices() -> Ints:
    """Return the optimal price as [units, days], by backward induction."""
    prices, values = np.ones((INITIAL_STOCK + 1, HORIZON + 1), np.int64), np.zeros(INITIAL_STOCK + 1)
    for days in range(1, HORIZON + 1):
        marginal_values = SALE_PROBABILITIES * (PRICES - np.diff(values)[:, None])
        prices[1:, days] = PRICES[marginal_values.argmax(axis=1)]
        values[1:] += marginal_values.max(axis=1)
    return prices
