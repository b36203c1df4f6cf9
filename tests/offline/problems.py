"""Simulated problems that generate logs, and give the true score of a policy. `benchmarks.logs` adds three more.

A problem runs many episodes in parallel, so that a policy acts in all of them in one call.

Behavior policies
    habit      one suboptimal rule, with a random action with probability 0.1
    operators  a different deterministic rule in each episode
    expert     the deterministic reference policy
"""

import functools

import gymnasium
import numpy as np
import polars as pl

from qforest.envs import inventory
from qforest.spaces.introspection import describe_spaces

_EVALUATION_SEED = 10**6


class LoggedProblem:
    """A vectorized environment with a family of behavior policies. A state is a row of features.

    A subclass defines `feature_names`, `actions`, `horizon`, `min_mean_length` (of any policy's episodes), `reset`,
    `step`, `apply_reference_policy(states)` and `apply_rule(states, first, second)`. The rule's two parameters are in
    [0, 1], and `habit_parameters` are those of the "habit" policy.
    """

    levels = {}  # noqa: RUF012
    evaluation_episodes = 500

    def generate_steps(self, policy_function, episode_count, seed):
        """Yield each step's unfinished episodes, and their states, actions, rewards and terminal flags."""
        episodes, states = np.arange(episode_count), self.reset(episode_count, seed)
        for _ in range(self.horizon):
            actions = policy_function(states, episodes)
            next_states, rewards, terminated = self.step(episodes, states, actions)
            yield episodes, states, actions, rewards, terminated
            episodes, states = episodes[~terminated], next_states[~terminated]
            if not len(episodes):
                return

    def make_behavior_policy(self, name, episode_count, seed):
        """Return a function from states and their episode indices to actions."""
        rng = np.random.default_rng([seed, 1])
        shape = episode_count, 2
        parameters = rng.random(shape) if name == "operators" else np.broadcast_to(self.default_rule_parameters, shape)
        epsilon = {"habit": 0.1, "random": 1.0}.get(name, 0.0)

        def select_actions(states, episodes):
            if name == "expert":
                actions = self.apply_reference_policy(states)
            else:
                actions = self.apply_rule(states, *parameters[episodes].T)
            is_random = rng.random(len(states)) < epsilon
            return np.where(is_random, rng.integers(len(self.actions), size=len(states)), actions)

        return select_actions

    def compute_mean_return(self, policy_function, episode_count):
        steps = self.generate_steps(policy_function, episode_count, _EVALUATION_SEED)
        return sum(rewards.sum() for *_, rewards, _ in steps) / episode_count

    @functools.cached_property
    def return_cache(self):
        """The mean returns of the behavior policies, by name."""
        return {}

    def compute_behavior_return(self, name, is_paired=False):
        """With `is_paired`, use the same episodes as `compute_score`. Otherwise use 8 times as many."""
        key, count = (
            (f"{name}, paired", self.evaluation_episodes) if is_paired else (name, 8 * self.evaluation_episodes)
        )
        if key not in self.return_cache:
            behavior_policy = self.make_behavior_policy(name, count, _EVALUATION_SEED)
            self.return_cache[key] = self.compute_mean_return(behavior_policy, count)
        return self.return_cache[key]

    @property
    def return_range(self):
        """The return that corresponds to a score difference of 1."""
        return self.compute_behavior_return("expert") - self.compute_behavior_return("random")

    def compute_behavior_score(self, name):
        return (self.compute_behavior_return(name) - self.compute_behavior_return("random")) / self.return_range

    def compute_score(self, predict_actions):
        """Return the normalized score: 0 for random actions and 1 for the reference policy, on common seeds."""
        mean_return = self.compute_mean_return(lambda states, _: predict_actions(states), self.evaluation_episodes)
        return 1 + (mean_return - self.compute_behavior_return("expert", is_paired=True)) / self.return_range

    def adapt_policy(self, policy):
        """Return a fitted policy as a function from this problem's states to its action indices."""
        action_indices = np.array([self.actions.index(label) for label in policy.actions.choices])
        feature_indices = [self.feature_names.index(name) for name in policy.observations.names]

        def predict_actions(states):
            features = states[:, feature_indices]
            for index, feature in enumerate(policy.observations.features):
                if feature.levels:  # a level that the log lacks is mapped to the first
                    levels = self.levels[feature.name]
                    codes = [feature.levels.index(level) if level in feature.levels else 0 for level in levels]
                    features[:, index] = np.take(codes, features[:, index].astype(int))
            return action_indices[policy.values(features).argmax(axis=1)]

        return predict_actions

    def make_log(self, behavior, row_count, seed):
        """Return whole episodes with at least `row_count` rows, sorted by period as a database would export them."""
        count = -(-row_count // self.min_mean_length)
        steps = list(self.generate_steps(self.make_behavior_policy(behavior, count, seed), count, seed * 10**7))
        unit, states, actions, rewards, terminated = map(np.concatenate, zip(*steps, strict=True))
        columns = {"unit": unit, "period": np.repeat(np.arange(len(steps)), [len(step[0]) for step in steps])}
        for name, values in zip(self.feature_names, states.T, strict=True):
            columns[name] = np.take(self.levels[name], values.astype(int)) if name in self.levels else values
        columns |= {"decision": np.take(self.actions, actions), "cost": -rewards.round(2), "ended": terminated}
        log = pl.DataFrame(columns).filter(unit <= np.searchsorted(np.bincount(unit).cumsum(), row_count))
        return log.drop("unit", "period", "ended") if self.horizon == 1 else log

    @property
    def layout(self):
        """The column options of `qforest.fit` for a log from `make_log`."""
        episodic = {"episode": "unit", "order": "period", "terminal": "ended"}
        return {"action": "decision", "cost": "cost"} | ({"independent": True} if self.horizon == 1 else episodic)


class GymnasiumProblem(LoggedProblem):
    """Runs one instance of `env_class` for each episode."""

    def __init__(self):
        observations, actions = describe_spaces(self.env_class())
        self.feature_names, self.actions = observations.names, list(actions.names or range(actions.count))
        self.levels = {feature.name: feature.levels for feature in observations.features if feature.levels}

    def reset(self, episode_count, seed):
        self.envs = [self.env_class() for _ in range(episode_count)]
        return self.encode_states([env.reset(seed=seed + index)[0] for index, env in enumerate(self.envs)])

    def step(self, episodes, states, actions):
        pairs = zip(episodes.tolist(), actions.tolist(), strict=True)
        observations, rewards, terminated, *_ = zip(
            *(self.envs[index].step(action) for index, action in pairs), strict=True
        )
        return self.encode_states(observations), np.array(rewards), np.array(terminated)

    def encode_states(self, observations):
        return np.array(observations, float)


class InventoryProblem(GymnasiumProblem):
    """The behavior policies have base-stock levels from 9 to 22. That of "habit" is 19, and the optimum is 15."""

    env_class, default_rule_parameters, evaluation_episodes = inventory.Inventory, (0.75, 0), 300
    horizon = min_mean_length = inventory.HORIZON

    def encode_states(self, observations):
        return np.array([(state["on_hand"], *state["pipeline"].tolist()) for state in observations], float)

    def apply_rule(self, states, level, _):
        return np.clip(9 + np.floor(14 * level) - states.sum(axis=1), 0, 7).astype(int)

    def apply_reference_policy(self, states):
        return np.clip(inventory.BASE_STOCK - states.sum(axis=1), 0, 7).astype(int)


class DebtProblem(LoggedProblem):
    """Monthly debt collection until payment. The log truncates episodes at ten months, with no flag."""

    feature_names, actions = ["balance", "rating", "months"], ["wait", "remind", "settle"]
    horizon, min_mean_length, default_rule_parameters, evaluation_episodes = 10, 3, (0.5, 0.7), 20_000

    def reset(self, episode_count, seed):
        rng = np.random.default_rng(seed)
        self.noise = iter(rng.random((self.horizon, episode_count)))
        balances, ratings = rng.lognormal(6, 0.7, episode_count), rng.random(episode_count)
        return np.column_stack([balances, ratings, np.zeros(episode_count)])

    def step(self, episodes, states, actions):
        balance, rating, months = states.T
        logits = 2 * rating - 4 - months / 10 + np.choose(actions, [0, 1, 2.5])
        is_paid = next(self.noise)[episodes] < 1 / (1 + np.exp(-logits))
        rewards = is_paid * balance * np.where(actions == 2, 0.55, 1) - np.choose(actions, [0, 10, 10])
        return states + np.array([0, 0, 1]), rewards, is_paid

    def apply_rule(self, states, balance_threshold, month_threshold):
        return np.where(states[:, 2] >= 11 * month_threshold, 2, states[:, 0] > 1_000 * balance_threshold)

    def apply_reference_policy(self, states):
        return np.where(states[:, 2] >= 1 + 7 * states[:, 1], 2, states[:, 0] > 200)


class CartPoleProblem(LoggedProblem):
    """CartPole-v1 for up to 200 steps. The behavior policies hold the pole at a nonzero angle, so the cart drifts."""

    feature_names, actions = ["position", "velocity", "angle", "spin"], ["left", "right"]
    horizon, min_mean_length, default_rule_parameters = 200, 50, (0.8, 0.3)

    def reset(self, episode_count, seed):
        self.env = gymnasium.make_vec("CartPole-v1", episode_count, vectorization_mode="vector_entry_point")
        return self.env.reset(seed=seed)[0].astype(float)

    def step(self, episodes, states, actions):
        all_actions = np.zeros(self.env.num_envs, int)
        all_actions[episodes] = actions
        next_states, rewards, terminated, _, _ = self.env.step(all_actions)
        return next_states[episodes].astype(float), rewards[episodes].astype(float), terminated[episodes]

    def apply_rule(self, states, setpoint, damping):
        return (states[:, 2] + 0.4 * damping * states[:, 3] > 0.3 * (setpoint - 0.5)).astype(int)

    def apply_reference_policy(self, states):
        return (states @ [0.03, 0.1, 1, 0.3] > 0).astype(int)
