"""Two-sided quoting in a limit order book."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

HORIZON, MAX_INVENTORY, WITHDRAWN = 390, 10, 7
FEE, RISK_AVERSION, LIQUIDATION_COST = 0.1, 0.01, 1.5
RULE_PARAMETERS = (2.48, 0.948, 0.16, 0.307, 1.75)  # from rule_tuning.py


class MarketMaking(gymnasium.Env):
    """A dealer quotes one lot of 100 shares on each side of a stock, every minute of a trading day. A tick is $0.01.

    In a minute, market orders reach each side with a probability that is highest at the open and the close and that
    rises with the book's imbalance towards that side. They sweep an exponential depth, with a mean of 1.5 ticks plus
    the volatility, and fill a quote within it. The mid-price moves by 0.3 × the net depth (adverse selection), by 0.5
    × the imbalance, and by Student's t noise with stochastic volatility. The inventory is limited to ±10 lots.

    Observation: the inventory in lots, the minutes to the close, the volatility in ticks, the imbalance in [-1, 1],
    and the last minute's price change and net sweep depth in ticks.
    Action: MultiDiscrete([8, 8]) for the bid and the ask: 0 to 6 quote 1 to 7 ticks from the mid-price, 7 withdraws.
    Reward: the mark-to-market profit in dollars, minus 0.1 a fill, minus 0.01 × (inventory × volatility)².
    Episodes terminate at the close, after 390 steps, where liquidation costs 1.5 a lot.
    """

    def __init__(self):
        low = np.array([-MAX_INVENTORY, 0, 0, -1, -np.inf, -np.inf])
        high = np.array([MAX_INVENTORY, HORIZON, np.inf, 1, np.inf, np.inf])
        self.observation_space = spaces.Box(low, high, dtype=np.float64)
        self.action_space = spaces.MultiDiscrete([WITHDRAWN + 1] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, size = self.np_random, HORIZON + 1
        activity = 0.8 + 0.6 * np.linspace(-1, 1, size) ** 2
        log_volatility = np.convolve(rng.normal(0, 0.08, size + 99), 0.97 ** np.arange(100), "valid")
        volatility = 1.2 * activity * np.exp(log_volatility)
        imbalance = np.tanh(np.convolve(rng.normal(0, 0.45, size + 9), 0.6 ** np.arange(10), "valid"))
        probabilities = 0.45 * activity * (1 + 0.5 * np.outer([-1, 1], imbalance))
        sell_depths, buy_depths = (rng.random((2, size)) < probabilities) * rng.exponential(1.5 + volatility, (2, size))
        noise = volatility * rng.standard_t(4, size) / math.sqrt(2)
        price_changes = 0.3 * (buy_depths - sell_depths) + 0.5 * imbalance + noise
        self._market = np.column_stack([volatility, imbalance, sell_depths, buy_depths, price_changes]).tolist()
        self._time, self._inventory = 0, 0
        return self._get_observation(0.0, 0.0), {}

    def step(self, action):
        bid_index, ask_index = int(action[0]), int(action[1])
        volatility, _, sell_depth, buy_depth, price_change = self._market[self._time]
        is_bid_filled = bid_index != WITHDRAWN and sell_depth >= bid_index + 1 and self._inventory < MAX_INVENTORY
        is_ask_filled = ask_index != WITHDRAWN and buy_depth >= ask_index + 1 and self._inventory > -MAX_INVENTORY
        self._inventory += is_bid_filled - is_ask_filled
        reward = is_bid_filled * (bid_index + 1 - FEE) + is_ask_filled * (ask_index + 1 - FEE)
        reward += self._inventory * price_change - RISK_AVERSION * (self._inventory * volatility) ** 2
        self._time += 1
        terminated = self._time >= HORIZON
        if terminated:
            reward -= LIQUIDATION_COST * abs(self._inventory)
        return self._get_observation(price_change, buy_depth - sell_depth), reward, terminated, False, {}

    def _get_observation(self, price_change, net_depth):
        volatility, imbalance = self._market[self._time][:2]
        return np.array((self._inventory, HORIZON - self._time, volatility, imbalance, price_change, net_depth))

    @staticmethod
    def reference_policy(observation, info=None, parameters=RULE_PARAMETERS):
        """Quote around a reservation price (Avellaneda and Stoikov, 2008), shifted by the book's imbalance.

        The inventory skew is linear in the volatility, as in Guéant, Lehalle and Fernandez-Tapia (2013).
        """
        base_half_spread, volatility_weight, volatility_skew, base_skew, imbalance_weight = parameters
        inventory, _, volatility, imbalance, _, _ = observation.tolist()
        half_spread = base_half_spread + volatility_weight * volatility
        shift = imbalance_weight * imbalance - inventory * (base_skew + volatility_skew * volatility)
        offsets = half_spread - shift, half_spread + shift
        return np.array([min(max(round(offset) - 1, 0), WITHDRAWN) for offset in offsets])
