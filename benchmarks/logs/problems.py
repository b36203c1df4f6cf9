"""Six offline RL simulators with three behavior policies each. Two, and the base class, are in `tests.offline`."""

import numpy as np

from qforest.envs import maintenance
from tests.offline.problems import CartPoleProblem, DebtProblem, GymnasiumProblem, InventoryProblem, LoggedProblem

BEHAVIORS = "habit", "operators", "expert"


class MaintenanceProblem(GymnasiumProblem):
    """The behavior policies intervene at one wear threshold for every machine type."""

    env_class, default_rule_parameters = maintenance.Maintenance, (1 / 6, 0)
    horizon = min_mean_length = maintenance.HORIZON

    def apply_rule(self, states, threshold, action_choice):
        return (states[:, 0] >= 80e-6 + 420e-6 * threshold) * (1 + (action_choice >= 0.5))

    def apply_reference_policy(self, states):
        threshold, action = np.array(maintenance.REFERENCE_RULES)[states[:, 1].astype(int)].T
        return (states[:, 0] >= threshold) * action.astype(int)


class SubscriptionProblem(LoggedProblem):
    """A customer pays monthly until they churn, which is likelier at low usage. A call or a gift raises usage."""

    feature_names, actions = ["use", "fee", "tickets", "age"], ["wait", "call", "gift"]
    horizon, min_mean_length, default_rule_parameters, evaluation_episodes = 36, 8, (0.1, 0), 6_000

    def reset(self, episode_count, seed):
        rng = np.random.default_rng(seed)
        self.noise = iter(rng.random((self.horizon, episode_count, 3)))
        return rng.uniform([0.3, 10, 0, 18], [1, 50, 1, 80], (episode_count, 4))

    def step(self, episodes, states, actions):
        (drift, churn_draws, tickets), next_states = next(self.noise)[episodes].T, states.copy()
        uplift = np.choose(actions, [0, 0.3 * states[:, 2], 0.3])
        next_states[:, 0], next_states[:, 2] = np.clip(states[:, 0] + uplift - 0.16 * drift, 0, 1), tickets
        terminated = churn_draws < 0.01 + 0.4 / (1 + np.exp(12 * (next_states[:, 0] - 0.2)))
        return next_states, states[:, 1] * ~terminated - np.choose(actions, [0, 15, 45]), terminated

    def apply_rule(self, states, threshold, action_choice):
        return (states[:, 0] < 0.3 + 0.6 * threshold) * (1 + (action_choice >= 0.5))

    def apply_reference_policy(self, states):
        usage, fee, tickets, _ = states.T
        return np.select([(usage < 0.8) & (tickets > 0.5), (usage < 0.5) & (fee > 20)], [1, 2], 0)


class OfferProblem(LoggedProblem):
    """A contextual bandit: a discount for each customer, who then buys or does not."""

    feature_names, actions = ["loyalty", "basket", "channel", "hour"], [0, 10, 25]
    levels = {"channel": ("shop", "web", "app")}  # noqa: RUF012
    horizon, min_mean_length, default_rule_parameters, evaluation_episodes = 1, 1, (0.5, 0.9), 100_000

    def reset(self, episode_count, seed):
        rng = np.random.default_rng(seed)
        states, self.noise = rng.uniform([0, 40, 0, 0], [1, 100, 3, 24], (episode_count, 4)), rng.random(episode_count)
        states[:, 2:] //= 1
        return states

    def _predict_purchase(self, states, actions):
        """Return the probability of a purchase, and its margin."""
        discount = np.take(self.actions, actions) / 100
        logits = 7 * (states[:, 0] - 0.6) + discount * np.choose(states[:, 2].astype(int), [2, 10, 18])
        return 1 / (1 + np.exp(-logits)), states[:, 1] * (0.45 - discount)

    def step(self, episodes, states, actions):
        probability, margin = self._predict_purchase(states, actions)
        return states, (self.noise < probability) * margin, np.ones(len(states), bool)

    def apply_rule(self, states, threshold, action_choice):
        return (states[:, 1] > 40 + 60 * threshold) * (1 + (action_choice >= 0.5))

    def apply_reference_policy(self, states):
        return np.argmax([np.multiply(*self._predict_purchase(states, action)) for action in range(3)], axis=0)


PROBLEMS = {
    "maintenance": MaintenanceProblem(),
    "inventory": InventoryProblem(),
    "cartpole": CartPoleProblem(),
    "subscriptions": SubscriptionProblem(),
    "debts": DebtProblem(),
    "offers": OfferProblem(),
}
