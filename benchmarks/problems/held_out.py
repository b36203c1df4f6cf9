"""Held-out benchmark environments with reference policies. They must not be used to tune hyperparameters.

Battery is no longer blind: it showed that rewards of both signs need ForestQ's long horizon.
"""

import numpy as np

from benchmarks.problems.base import BenchmarkEnv


def _solve_battery(prices, market_transitions, capacity, efficiency):
    """Return the optimal actions, by backward induction over a week, indexed [hour, market, charge]."""
    values = np.zeros((len(market_transitions), capacity + 1))
    optimal_actions = np.zeros((*prices.shape, capacity + 1), int)
    charges = np.clip(np.arange(capacity + 1)[:, None] + [-1, 0, 1], 0, capacity)
    charge_delta = charges - np.arange(capacity + 1)[:, None]
    for hour in [*reversed(range(24))] * 7:
        gains = (market_transitions @ values)[:, charges] - prices[hour, :, None, None] * np.where(
            charge_delta < 0, -efficiency, charge_delta
        )
        optimal_actions[hour], values = gains.argmax(axis=2), gains.max(axis=2)
    return optimal_actions


class Battery(BenchmarkEnv):
    """A battery of 6 units sells, holds or buys one each hour, and loses 15% of what it sells.

    The price follows the time of day, times a market level (a random walk on five levels). The reference is exact.
    """

    feature_count, action_count, horizon = 3, 3, 168
    capacity, efficiency = 6, 0.85
    prices = np.outer(50 + 20 * np.sin(np.arange(24) * np.pi / 12), [0.6, 0.8, 1, 1.25, 1.6])
    market_transitions = np.array(
        [np.bincount(np.clip(level + np.array([-1, 0, 0, 1]), 0, 4), minlength=5) for level in range(5)]
    )
    optimal_actions = _solve_battery(prices, market_transitions / 4, capacity, efficiency)

    def sample_initial_state(self, rng):
        self.market, self.market_moves = int(rng.integers(5)), rng.choice([-1, 0, 0, 1], self.horizon).tolist()
        self.state = 0, self.prices[0, self.market], 0

    def apply_action(self, action):
        hour, price, charge = self.state
        charge_delta = min(max(charge + action - 1, 0), self.capacity) - charge
        self.market = min(max(self.market + self.market_moves[self.time], 0), 4)
        self.state = (hour + 1) % 24, self.prices[(hour + 1) % 24, self.market], charge + charge_delta
        return price * (self.efficiency if charge_delta < 0 else -charge_delta), False

    @classmethod
    def reference_policy(cls, observation, info):
        hour, price, charge = observation
        return int(cls.optimal_actions[int(hour), np.abs(cls.prices[int(hour)] - price).argmin(), int(charge)])


class Routing(BenchmarkEnv):
    """One job a step joins one of four queues of unequal speed, which hold 20 each. Every waiting job costs 1 a step.

    A job that finds its queue full costs 50. The reference is the rule of the shortest expected delay.
    """

    feature_count, action_count, horizon = 4, 4, 200
    service_rates = np.array([0.55, 0.3, 0.2, 0.1])

    def sample_initial_state(self, rng):
        self.state, self.completions = [0] * 4, (rng.random((self.horizon, 4)) < self.service_rates).tolist()

    def apply_action(self, action):
        is_full = self.state[action] == 20
        self.state[action] += not is_full
        self.state = [max(jobs - done, 0) for jobs, done in zip(self.state, self.completions[self.time], strict=True)]
        return -sum(self.state) - 50 * is_full, False

    @classmethod
    def reference_policy(cls, observation, info):
        return int(np.argmin((observation + 1) / cls.service_rates))


class Fishery(BenchmarkEnv):
    """A fraction of 0, 5%, ... or 95% of a stock is caught. The rest, s, grows to 2s / (1 + s / 1000), times a shock.

    Leaving a constant stock is optimal (Reed, 1979). Here that is 414, where the growth's slope is 1.
    """

    feature_count, action_count, horizon = 1, 20, 100

    def sample_initial_state(self, rng):
        self.state, self.shocks = (rng.uniform(100, 600),), rng.lognormal(-0.045, 0.3, self.horizon).tolist()

    def apply_action(self, action):
        catch = self.state[0] * action / 20
        escapement = self.state[0] - catch
        self.state = (self.shocks[self.time] * 2 * escapement / (1 + escapement / 1000),)
        return catch, False

    @staticmethod
    def reference_policy(observation, info):
        return min(max(round(20 * (1 - 414 / observation[0])), 0), 19)
