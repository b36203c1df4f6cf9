"""Benchmark environments on which ForestQ's defaults were tuned, each with one source of difficulty."""

import math
from typing import ClassVar

import numpy as np

from benchmarks.problems.base import BenchmarkEnv


class Offers(BenchmarkEnv):
    """A category of 50 levels, and heavy tails. One of four offers is made to a customer of some segment and loyalty.

    The reward is the segment's effect, a slope on loyalty, and noise from Student's t with 2.5 degrees of freedom.
    """

    feature_count, action_count, horizon = 2, 4, 1
    feature_names = ("segment", "loyalty")
    category_levels: ClassVar = {"segment": [f"s{level}" for level in range(50)]}
    effects, slopes = np.random.default_rng(0).normal(size=(50, 4)), np.arange(4) - 1.5

    def sample_initial_state(self, rng):
        self.state, self.noise = (int(50 * rng.random()), rng.uniform(-1, 1)), rng.standard_t(2.5)

    def apply_action(self, action):
        return self.effects[self.state[0], action] + self.state[1] * self.slopes[action] + self.noise, True

    @classmethod
    def reference_policy(cls, observation, info):
        return int(np.argmax(cls.effects[int(observation[0])] + observation[1] * cls.slopes))


class Rooms(BenchmarkEnv):
    """A sparse reward. Steps of 0.05 cross a unit square, from the lower left to the lower right corner, for reward 1.

    A wall down the middle is open only at the top. The reference policy takes the shortest path around it.
    """

    feature_count, action_count, horizon = 2, 4, 150
    moves = (0.05, 0), (-0.05, 0), (0, 0.05), (0, -0.05)
    door = 0.7

    def sample_initial_state(self, rng):
        self.state = rng.uniform(0, 0.2, 2).tolist()
        self.position_noise = rng.normal(0, 0.01, (self.horizon, 2)).tolist()

    def apply_action(self, action):
        shifts = zip(self.state, self.moves[action], self.position_noise[self.time], strict=True)
        x, y = (min(max(sum(shift), 0), 1) for shift in shifts)
        if y > self.door or (x < 0.5) == (self.state[0] < 0.5):
            self.state = x, y
        is_at_goal = self.state[0] > 0.8 and self.state[1] < 0.2
        return is_at_goal, is_at_goal

    @classmethod
    def reference_policy(cls, observation, info):
        x, y = observation
        return 3 if x > 0.85 else 2 if x < 0.5 and y < cls.door + 0.03 else 0


class Orchard(BenchmarkEnv):
    """A delayed effect. Watering costs 1 on each of 150 days, and the crop is rewarded only on the last.

    A day's watering adds twice that day's dryness to the crop, so it is optimal where the dryness exceeds 0.5.
    """

    feature_count, action_count, horizon = 3, 2, 150

    def sample_initial_state(self, rng):
        self.dryness = rng.random(self.horizon + 1).tolist()
        self.state = self.horizon, self.dryness[0], 0.0

    def apply_action(self, action):
        days, dryness, crop = self.state
        self.state = days - 1, self.dryness[self.time + 1], crop + 2 * dryness * action
        return (days == 1) * self.state[2] - action, days == 1

    @staticmethod
    def reference_policy(observation, info):
        return int(observation[1] > 0.5)


def _solve_put(days, up, strike, discount):
    """Return where exercising is optimal, by backward induction on the tree, indexed [day, net rises + days]."""
    payoffs = np.maximum(strike - 100 * up ** np.arange(-days, days + 1), 0)
    values, should_exercise = np.zeros_like(payoffs), np.zeros((days, len(payoffs)), bool)
    for day in reversed(range(days)):
        continuation_values = discount * np.convolve(values, [0.5, 0, 0.5], "same")
        should_exercise[day], values = payoffs > continuation_values, np.maximum(payoffs, continuation_values)
    return should_exercise


class Put(BenchmarkEnv):
    """Optimal stopping. A put with a strike of 105 is exercisable on any of 40 days, and the stock moves 2% a day."""

    feature_count, action_count, horizon = 2, 2, 40
    up, strike, discount = 1.02, 105, 0.998
    should_exercise = _solve_put(horizon, up, strike, discount)

    def sample_initial_state(self, rng):
        self.state, self.up_moves = (0, 100.0), (rng.random(self.horizon) < 0.5).tolist()

    def apply_action(self, action):
        day, price = self.state
        self.state = day + 1, price * self.up if self.up_moves[day] else price / self.up
        return action * self.discount**day * max(self.strike - price, 0), action or day + 1 == self.horizon

    @classmethod
    def reference_policy(cls, observation, info):
        return int(
            cls.should_exercise[int(observation[0]), round(math.log(observation[1] / 100, cls.up)) + cls.horizon]
        )
