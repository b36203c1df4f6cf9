"""An environment for lost-sales inventory control, and its base-stock reference policy."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

HORIZON = 100
MAX_ORDER = 7
CAPACITY = 40
HOLDING_COST = 1.0
LOST_SALE_COST = 9.0
BASE_STOCK = 15  # the best level for a mean demand of 4, by exact evaluation of 11 to 20

Observation = dict[str, Any]


class Inventory(gymnasium.Env[Observation, Any]):
    """One product in one shop, with a lead time of two days.

    Each day an order of 0 to 7 units is placed, and the order of two days ago is delivered. Units that do not fit
    in the capacity of 40 are discarded. Poisson demand is served from stock, and the rest of it is lost.

    Observation: `on_hand`, the stock before today's delivery, and `pipeline`, the units due today and tomorrow.
    Action: the number of units to order.
    Reward: −1 for each unit left at the end of the day, and −9 for each sale lost.
    Episodes are truncated after 100 days, and never terminate.

    Parameters
    ----------
    mean_demand : float, default=4.0
        The mean of the daily Poisson demand.
    """

    feature_names = ("on_hand", "due_today", "due_tomorrow")

    def __init__(self, mean_demand: float = 4.0) -> None:
        self.mean_demand = mean_demand
        self.observation_space = spaces.Dict(
            on_hand=spaces.Discrete(CAPACITY + 1), pipeline=spaces.MultiDiscrete([MAX_ORDER + 1] * 2)
        )
        self.action_space = spaces.Discrete(MAX_ORDER + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._day = 0
        self._on_hand = int(self.np_random.integers(0, 9))
        self._due_today, self._due_tomorrow = self.np_random.integers(2, 7, 2).tolist()
        # Common random numbers: sampled at reset, so that they do not depend on the actions.
        self._demand = self.np_random.poisson(self.mean_demand, HORIZON).tolist()
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if action not in range(MAX_ORDER + 1):
            raise ValueError(f"action must be an integer in [0, {MAX_ORDER}], got {action!r}")
        stock = min(self._on_hand + self._due_today, CAPACITY)
        demand = self._demand[self._day]
        lost_sales = max(demand - stock, 0)
        self._on_hand = max(stock - demand, 0)
        self._due_today, self._due_tomorrow = self._due_tomorrow, int(action)
        self._day += 1
        cost = HOLDING_COST * self._on_hand + LOST_SALE_COST * lost_sales
        return self._get_observation(), -cost, False, self._day >= HORIZON, {"lost": lost_sales}

    def _get_observation(self) -> Observation:
        return {"on_hand": self._on_hand, "pipeline": np.array([self._due_today, self._due_tomorrow], np.int64)}


def reference_policy(observation: Observation, info: object = None) -> int:
    """Return the order of the base-stock policy, which raises the inventory position to `BASE_STOCK`.

    Parameters
    ----------
    observation : dict
        An observation of `Inventory`.
    info : object, optional
        Ignored.
    """
    position = int(observation["on_hand"] + sum(observation["pipeline"]))
    return min(max(BASE_STOCK - position, 0), MAX_ORDER)
